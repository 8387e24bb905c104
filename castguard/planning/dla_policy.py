"""How a plan for a DLA differs from one for a GPU."""

from collections.abc import Iterator

import onnx_graphsurgeon as gs

from castguard.base.formats.plan import Plan
from castguard.base.formats.target import Dla
from castguard.base.schemes import Reason
from castguard.graph import ops, walk
from castguard.graph.canonicalize import canonicalize
from castguard.planning.planner import Planner, Promotion
from castguard.targets.dla.building import DlaSettings
from castguard.targets.dla.placement import Placement
from castguard.transforms.lowering import Lowering
from castguard.transforms.qdq import is_quantizer


def placement_of(lowering: Lowering, plan: Plan, dla: DlaSettings) -> Placement:
    lowered = lowering.apply(plan)
    return Placement(canonicalize(lowered.graph), dla, lowered.guards)


def stranded(planner: Planner, dla: DlaSettings) -> Iterator[Promotion]:
    """Keep in FP32, and so off the DLA, the memory-bound ops between GPU nodes.

    A loadable and two transitions would cost more than the DLA saves on them.
    """
    placement = placement_of(planner.lowering, planner.plan(), dla)
    idle = [n for n, nodes in enumerate(placement.subgraphs) if not any(map(_gains_on_dla, nodes))]
    if len(idle) == len(placement.subgraphs) or not dla.gpu_fallback:
        return
    crossings, original = placement.crossings(), {n.name: n for n in planner.fp32.graph.nodes}
    for index in idle:
        before = [source.device for _, source, sink in crossings if sink.subgraph == index]
        after = [sink.device for _, source, sink in crossings if source.subgraph == index]
        if set(before) == set(after) == {"GPU"}:
            count = len(before) + len(after)
            why = f"alone on the DLA, it would cost a loadable and {count} transitions"
            nodes = (original[n.name] for n in placement.subgraphs[index] if n.name in original)
            yield from (Promotion(node, Reason.SAVES_TRANSITIONS, why) for node in nodes)


def _gains_on_dla(node: gs.Node) -> bool:
    return walk.op_of(node) in ops.HEAVY or any(map(is_quantizer, walk.producers(node)))


def side_by_side(lowering: Lowering, plan: Plan, for_gpu: Plan, dla: DlaSettings) -> Dla:
    """Return the placement of a plan for a DLA, beside that of the plan for a GPU."""
    flops = lowering.ranges.flops
    prediction = placement_of(lowering, plan.unquantized(), dla).describe(flops)
    prediction.without_policy = placement_of(lowering, for_gpu, dla).describe(flops).totals
    for name, new in plan.nodes.items():
        if (old := for_gpu.nodes[name]).type != new.type:
            stays = f"FP16 here, to stay on the DLA. FP32 for a GPU: {old.reason}."
            leaves = f"FP32 here: {new.reason}."
            prediction.policy_changes[name] = leaves if new.type == "fp32" else stays
    return prediction
