"""From a plan to a typed graph, by either converter."""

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
from castguard.graph.slots import float_tensors, is_planned, slots_of
from castguard.transforms import builtin
from castguard.transforms.fp32_graph import Fp32Graph
from castguard.transforms.guards import GuardPolicy, Guards
from castguard.transforms.masks import saturate_masks
from castguard.transforms.sums import accumulate_in_fp32
from castguard.transforms.tidy import fold_casts_into_sources, remove_needless_casts
from castguard.transforms.workarounds.branches import sink_casts
from castguard.transforms.workarounds.norms import unfuse_mixed_norms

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
        """The same, but it keeps these, a later copy of its ranges, up to date."""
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
        accumulate_in_fp32(graph, plan.wide_sums)
        unfuse_mixed_norms(graph)
        self.ranges.follow(self.fp32.graph, graph)
        guards, risky = self._guard_policy.apply(graph, self.ranges)
        fold_casts_into_sources(graph)
        lowered = LoweredGraph(graph, guards, risky, saturated)
        self._last = (plan, lowered) if converter is builtin.lower else None
        return lowered

    def applied(self, plan: Plan) -> LoweredGraph | None:
        """What the built-in converter made of this plan, if it was the last. Not to be edited."""
        if self._last is None:
            return None
        last, lowered = self._last
        # The scales are in the graph already, and only the final plan records them.
        return lowered if last.model_copy(update={"scales": plan.scales}) == plan else None

    def shipped(self, plan: Plan) -> gs.Graph:
        return (self.applied(plan) or self.apply(plan)).graph

    def draft(self, plan: Plan) -> gs.Graph:
        return draft(self.fp32, plan)


def draft(fp32: Fp32Graph, plan: Plan) -> gs.Graph:
    """Quickly, for a trial: without guards, and with needless Casts."""
    graph, _ = _convert(fp32, plan, builtin.lower)
    plugins.type_ports(graph)
    accumulate_in_fp32(graph, plan.wide_sums)
    unfuse_mixed_norms(graph)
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
