"""Write a plan into a graph: types and Casts, FP32 accumulators, guards, and Q/DQ pairs."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, replace

import numpy as np
import onnx_graphsurgeon as gs

from castguard.analysis.casts import CastScan
from castguard.analysis.ranges import Ranges
from castguard.base import dtypes
from castguard.base.errors import ConversionError
from castguard.base.formats.plan import Plan
from castguard.base.text import listed
from castguard.graph import edit, ir, ops, plugins, retype, walk
from castguard.graph.schemas import Slots, float_tensors, is_planned, slots_of
from castguard.transforms.fp32_graph import Fp32Graph
from castguard.transforms.guards import GuardPolicy, Guards
from castguard.transforms.masks import saturate_masks
from castguard.transforms.qdq import Storage, insert_pairs
from castguard.transforms.workarounds import sink_casts, sink_nan_guards, unfuse_mixed_norms

Converter = Callable[[gs.Graph, Collection[str], dtypes.DType], None]

# Not UINT8, which TensorRT cannot convert to BF16.
_DIRECTLY_CAST = frozenset({dtypes.BOOL, dtypes.INT32, dtypes.INT64})
_SAME_INTEGERS = [{dtype} for dtype in (*dtypes.INTEGERS, dtypes.BOOL)]


def lower(graph: gs.Graph, low_precision_nodes: Collection[str], precision: dtypes.DType) -> None:
    """The built-in converter: lower the named nodes of an all-FP32 graph, with Casts around them.

    Every graph's inputs and outputs stay FP32.
    """
    lowered_copy: dict[gs.Tensor, gs.Tensor] = {}
    for editor, (scope, node) in edit.editing(graph, walk.scoped_nodes(graph)):
        if walk.op_of(node) in ops.SHAPE_READERS:
            continue
        is_lowered = node.name in low_precision_nodes
        slots = slots_of(node, precision, graph.opset) if is_lowered else Slots()
        for index, tensor in enumerate(list(node.inputs)):
            if index in slots.inputs:
                wanted = editor.converted(scope, lowered_copy.get(tensor, tensor), precision)
            elif tensor.dtype in dtypes.LOW_PRECISION:
                wanted = editor.converted(scope, tensor, dtypes.FP32)
            else:
                continue
            if wanted is not tensor:
                node.inputs[index] = wanted
        for index in slots.outputs:
            output = node.outputs[index]
            if output in editor.interface:
                name = f"{output.name}_{dtypes.name_of(precision)}"
                lowered_copy[output] = editor.replace_output(node, index, name, precision)
                editor.cast(scope, lowered_copy[output], output)
            else:
                output.dtype = precision


@dataclass(frozen=True)
class LoweredGraph:
    graph: gs.Graph
    guards: Guards
    # The Casts that need a guard, whether or not --overflow lets them have one.
    risky_casts: list[CastScan]
    saturated_masks: list[str]


@dataclass
class Lowering:
    """Applies plans to copies of one FP32 graph, and keeps `ranges` up to date with them."""

    fp32: Fp32Graph
    ranges: Ranges
    guard_policy: GuardPolicy
    storage: Storage
    # The built-in converter's last result, with its plan less the reasons.
    _last: tuple[object, LoweredGraph] | None = None

    def apply(self, plan: Plan, converter: Converter = lower) -> LoweredGraph:
        """Lower, tidy and guard. Raises ConversionError unless the converter followed the plan."""
        key = plan.model_dump(exclude={"nodes": {"__all__": {"reason", "evidence"}}})
        if converter is lower and self._last and self._last[0] == key:
            return self._last[1]
        graph, saturated = _convert(self.fp32, plan, converter)
        _check_against_plan(graph, self.fp32, plan)
        plugins.type_ports(graph)
        sink_casts(graph)
        remove_needless_casts(graph, self.fp32.narrowing_casts)
        sink_nan_guards(graph)
        after_sums = accumulate_in_fp32(graph, plan.wide_sums)
        unfuse_mixed_norms(graph)
        self.ranges.follow(self.fp32.graph, graph)
        # These only round a product's result, as the plain product does without a guard.
        trusted = {*self.guard_policy.trusted_casts, *after_sums}
        guards, risky = replace(self.guard_policy, trusted_casts=trusted).apply(graph, self.ranges)
        fold_casts_into_sources(graph)
        insert_pairs(graph, plan.quantized, self.storage)
        lowered = LoweredGraph(graph, guards, risky, saturated)
        self._last = (key, lowered) if converter is lower else None
        return lowered

    def shipped(self, plan: Plan) -> gs.Graph:
        """Return the graph that this plan would ship as. Do not edit it."""
        return self.apply(plan).graph


def draft(fp32: Fp32Graph, plan: Plan) -> gs.Graph:
    """Lower a plan quickly, for a trial: without guards, and with needless Casts."""
    graph, _ = _convert(fp32, plan, lower)
    plugins.type_ports(graph)
    accumulate_in_fp32(graph, plan.wide_sums)
    unfuse_mixed_norms(graph)
    insert_pairs(graph, plan.quantized)
    return graph


def _convert(fp32: Fp32Graph, plan: Plan, converter: Converter) -> tuple[gs.Graph, list[str]]:
    graph = edit.clone(fp32.graph)
    saturated = saturate_masks(graph, plan)
    converter(graph, plan.low_precision_nodes, plan.dtype)
    changed = {name: dtypes.BY_NAME[kind] for name, kind in plan.io_types.items()}
    retype.set_interface_types(graph, fp32.interface | changed)
    return graph, saturated


def _check_against_plan(graph: gs.Graph, fp32: Fp32Graph, plan: Plan) -> None:
    nodes = {node.name: node for node in walk.all_nodes(graph)}
    wrong = []
    for original in filter(is_planned, walk.all_nodes(fp32.graph)):
        node, decision = nodes.get(original.name), plan.nodes[original.name]
        tensors = float_tensors(node) if node else []
        if node and decision.type != "fp32":
            tensors = slots_of(original, plan.dtype, graph.opset).tensors(node)
        if not node or any(dtypes.name_of(tensor.dtype) != decision.type for tensor in tensors):
            wrong.append(original.name)
    if wrong:
        raise ConversionError(f"it did not give {listed(wrong)} the planned type")


def remove_needless_casts(graph: gs.Graph, stand_ins: Collection[str]) -> None:
    """Remove the Casts that a converter leaves without need. No value changes.

    1. A Cast of a constant becomes a constant.
    2. A Cast to the type it is given goes, and so does a Cast down that undoes a Cast up.
    3. Shape and Size read through a Cast.
    4. An Identity in `stand_ins` goes, and gives its name to the Cast that feeds it.
    """
    for editor, (scope, node) in edit.editing(graph, walk.scoped_nodes(graph)):
        if not node.inputs:
            continue
        op, producer = walk.op_of(node), walk.producer(node.inputs[0])
        feeding_cast = producer if producer is not None and ops.is_float_cast(producer) else None
        if op in ops.SHAPE_READERS and feeding_cast:
            node.inputs[0] = feeding_cast.inputs[0]
        elif node.name in stand_ins and node.op == "Identity":
            if isinstance(feeding_cast, ir.Node) and feeding_cast.name not in stand_ins:
                feeding_cast.name, node.name = node.name, feeding_cast.name
                feeding_cast.notes = ir.notes_of(node)
            editor.bypass(node)
        elif op == "Cast" and {node.inputs[0].dtype, node.outputs[0].dtype} in _SAME_INTEGERS:
            editor.bypass(node)
        elif ops.is_float_cast(node):
            target = np.dtype(node.outputs[0].dtype)
            if isinstance(node.inputs[0], gs.Constant):
                node.inputs[0] = editor.converted(scope, node.inputs[0], target)
            elif feeding_cast and feeding_cast.inputs[0].dtype in dtypes.LOW_PRECISION & {target}:
                node.inputs[0] = feeding_cast.inputs[0]
            if node.inputs[0].dtype == target:
                editor.bypass(node)


def fold_casts_into_sources(graph: gs.Graph) -> None:
    """Make a fill, or a Cast from integers, produce FP16 or BF16 itself if only that is used."""
    for editor, node in edit.editing(graph, filter(ops.is_float_cast, walk.all_nodes(graph))):
        source, target = node.inputs[0], np.dtype(node.outputs[0].dtype)
        if len(source.outputs) > 1 or source in editor.interface or target == dtypes.FP32:
            continue
        fill, cast = (walk.producer_if(source, op) for op in ("ConstantOfShape", "Cast"))
        if (fill and "value" in fill.attrs) or (cast and cast.inputs[0].dtype in _DIRECTLY_CAST):
            retype.set_float_type([source], target)
            editor.bypass(node)


def accumulate_in_fp32(graph: gs.Graph, names: Collection[str]) -> set[str]:
    """Ask for FP32 accumulators: Cast the named nodes' operands up and their results down.

    TensorRT's compiler folds these Casts into a low-precision kernel. Return the names of the
    Casts down. Nothing may come between such a Cast and its product: with a guard's Clip there,
    the kernel is all FP32, and an attention loses its fusion.
    """
    wanted, casts_down = set(names), set()
    nodes = (node for node in walk.all_nodes(graph) if node.name in wanted) if wanted else ()
    for editor, node in edit.editing(graph, nodes):
        if node.op == "Gemm":
            _strip_gemm(editor, node)
        for index, tensor in enumerate(list(node.inputs)):
            if tensor.dtype in dtypes.LOW_PRECISION:
                node.inputs[index] = editor.variable(f"{tensor.name}_wide", dtypes.FP32)
                editor.cast(node, tensor, node.inputs[index])
        result = node.outputs[0]
        total = editor.replace_output(node, 0, f"{result.name}_sum", dtypes.FP32)
        casts_down.add(editor.cast(node, total, result).name)
    return casts_down


def _strip_gemm(editor: edit.Editor, gemm: gs.Node) -> None:
    """Move a Gemm's bias and `alpha` out, as they would make it an FP32 kernel."""
    result, bias = gemm.outputs[0], walk.operand(gemm, 2)

    def scaled(tensor: gs.Tensor, attribute: str) -> gs.Tensor:
        if (value := gemm.attrs.pop(attribute, 1.0)) == 1:
            return tensor
        name = f"{gemm.name}_{attribute}"
        factor = editor.constant(name, value, result.dtype)
        return editor.compute(gemm, "Mul", [tensor, factor], name, result.dtype)

    gemm.inputs = [scaled(gemm.inputs[0], "alpha"), gemm.inputs[1]]
    if bias is not None:
        product = editor.replace_output(gemm, 0, f"{result.name}_product", result.dtype)
        editor.connect(gemm, "Add", [product, scaled(bias, "beta")], result)
