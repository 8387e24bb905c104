"""Write a plan into a graph: types and Casts, FP32 accumulators, guards, and Q/DQ pairs."""

import copy
from collections.abc import Callable, Collection
from dataclasses import dataclass

import onnx_graphsurgeon as gs

from castguard.analysis.casts import CastScan
from castguard.analysis.ranges import Ranges
from castguard.base import dtypes
from castguard.base.dtypes import DType
from castguard.base.errors import ConversionError
from castguard.base.formats.plan import Plan
from castguard.base.text import listed
from castguard.graph import edit, plugins, retype, walk
from castguard.graph.edit import Editor
from castguard.graph.products import is_bare
from castguard.graph.schemas import float_tensors, is_planned, slots_of
from castguard.transforms import builtin
from castguard.transforms.fp32_graph import Fp32Graph
from castguard.transforms.guards import GuardPolicy, Guards
from castguard.transforms.masks import saturate_masks
from castguard.transforms.qdq import FoldedWeights, insert_pairs
from castguard.transforms.tidy import fold_casts_into_sources, remove_needless_casts
from castguard.transforms.workarounds.branches import sink_casts
from castguard.transforms.workarounds.onnxruntime import unfuse_mixed_norms

Converter = Callable[[gs.Graph, Collection[str], DType], None]


@dataclass(frozen=True)
class LoweredGraph:
    graph: gs.Graph
    guards: Guards
    # The Casts that need a guard, whether or not --overflow lets them have one.
    risky_casts: list[CastScan]
    saturated_masks: list[str]


class Lowering:
    """Applies plans to copies of one FP32 graph."""

    def __init__(self, fp32: Fp32Graph, ranges: Ranges, guard_policy: GuardPolicy) -> None:
        self.fp32, self.ranges, self._guard_policy = fp32, ranges, guard_policy
        self._last: tuple[Plan, LoweredGraph] | None = None

    def following(self, ranges: Ranges) -> "Lowering":
        """Return the same lowering, which keeps this later copy of its ranges up to date."""
        later = copy.copy(self)
        later.ranges = ranges
        return later

    def apply(self, plan: Plan, converter: Converter = builtin.lower) -> LoweredGraph:
        """Lower, tidy and guard. Raises ConversionError unless the converter followed the plan."""
        graph, saturated = _convert(self.fp32, plan, converter)
        _check_against_plan(graph, self.fp32, plan)
        plugins.type_ports(graph)
        sink_casts(graph)
        remove_needless_casts(graph, self.fp32.narrowing_casts)
        _accumulate_in_fp32(graph, plan.wide_sums)
        unfuse_mixed_norms(graph)
        self.ranges.follow(self.fp32.graph, graph)
        guards, risky = self._guard_policy.apply(graph, self.ranges)
        fold_casts_into_sources(graph)
        insert_pairs(graph, plan.quantized)
        lowered = LoweredGraph(graph, guards, risky, saturated)
        self._last = (plan, lowered) if converter is builtin.lower else None
        return lowered

    def applied(self, plan: Plan) -> LoweredGraph | None:
        """Return the built-in converter's result if this was the last plan. Do not edit it."""
        return self._last[1] if self._last and self._last[0] == plan else None

    def shipped(self, plan: Plan) -> gs.Graph:
        """Return the graph that this plan would ship as. Do not edit it."""
        return (self.applied(plan) or self.apply(plan)).graph

    def draft(self, plan: Plan) -> gs.Graph:
        return draft(self.fp32, plan)


def draft(fp32: Fp32Graph, plan: Plan, folded: FoldedWeights | None = None) -> gs.Graph:
    """Lower a plan quickly, for a trial: without guards, and with needless Casts."""
    graph, _ = _convert(fp32, plan, builtin.lower)
    plugins.type_ports(graph)
    _accumulate_in_fp32(graph, plan.wide_sums)
    unfuse_mixed_norms(graph)
    insert_pairs(graph, plan.quantized, folded)
    return graph


def _convert(fp32: Fp32Graph, plan: Plan, converter: Converter) -> tuple[gs.Graph, list[str]]:
    graph, low_precision_nodes = edit.clone(fp32.graph), plan.low_precision_nodes
    saturated = saturate_masks(
        graph, set(plan.masks), plan.mask_floor, plan.dtype, low_precision_nodes
    )
    converter(graph, low_precision_nodes, plan.dtype)
    changed = {name: dtypes.BY_NAME[kind] for name, kind in plan.io_types.items()}
    if (wanted := fp32.interface | changed) != retype.interface_types(graph):
        retype.set_interface_types(graph, wanted)
    return graph, saturated


def _check_against_plan(graph: gs.Graph, fp32: Fp32Graph, plan: Plan) -> None:
    nodes = {node.name: node for node in walk.all_nodes(graph)}
    wrong = []
    for original in walk.all_nodes(fp32.graph):
        if (decision := plan.nodes.get(original.name)) is None:
            if is_planned(original):
                raise ConversionError(f"the plan does not know the node {original.name!r}")
            continue
        if (node := nodes.get(original.name)) is None:
            wrong.append(original.name)
            continue
        tensors = float_tensors(node)
        if decision.type != "fp32":
            tensors = slots_of(original, plan.dtype, graph.opset).tensors(node)
        if any(dtypes.name_of(tensor.dtype) != decision.type for tensor in tensors):
            wrong.append(node.name)
    if wrong:
        raise ConversionError(f"it did not give {listed(wrong)} the planned type")


def _accumulate_in_fp32(graph: gs.Graph, names: Collection[str]) -> None:
    """Ask TensorRT for FP32 accumulators: Cast the nodes' operands up and their results down."""
    if not names:
        return
    editor, wanted = Editor(graph), set(names)
    for scope, node in list(walk.scoped_nodes(graph)):
        if node.name not in wanted:
            continue
        if not is_bare(node):
            _strip_gemm(editor, scope, node)
        for index, tensor in enumerate(list(node.inputs)):
            if tensor.dtype in dtypes.LOW_PRECISION:
                node.inputs[index] = editor.variable(f"{tensor.name}_wide", dtypes.FP32)
                editor.cast(scope, tensor, node.inputs[index])
        result = node.outputs[0]
        editor.cast(
            scope, editor.replace_output(node, 0, f"{result.name}_sum", dtypes.FP32), result
        )
    editor.finish()


def _strip_gemm(editor: Editor, scope: gs.Graph, gemm: gs.Node) -> None:
    """Move a Gemm's bias and `alpha` out, as they would make it an FP32 kernel."""
    result, bias = gemm.outputs[0], walk.operand(gemm, 2)

    def scaled(tensor: gs.Tensor, attribute: str) -> gs.Tensor:
        if (value := gemm.attrs.pop(attribute, 1.0)) == 1:
            return tensor
        name = f"{gemm.name}_{attribute}"
        factor = editor.constant(name, value, result.dtype)
        return editor.compute(scope, "Mul", [tensor, factor], name, result.dtype)

    gemm.inputs = [scaled(gemm.inputs[0], "alpha"), gemm.inputs[1]]
    if bias is not None:
        product = editor.replace_output(gemm, 0, f"{result.name}_product", result.dtype)
        editor.connect(scope, "Add", [product, scaled(bias, "beta")], result)
