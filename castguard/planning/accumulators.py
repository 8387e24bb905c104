"""The rules for sums that must not be left to an FP16 accumulator."""

from collections.abc import Iterator

import onnx_graphsurgeon as gs

from castguard.analysis.limits import Limits
from castguard.analysis.ranges import Ranges
from castguard.base import dtypes
from castguard.base.reasons import Reason
from castguard.base.schemes import Rung
from castguard.base.text import listed
from castguard.graph import ops, walk
from castguard.graph.products import find_attentions
from castguard.planning.planner import Planner, Promotion
from castguard.planning.search.ladder import fp32_accumulator_candidates
from castguard.targets.base import Target
from castguard.transforms.lowering import Lowering
from castguard.verify.evaluator import Evaluator

# An overflow hides those after it, so each round can find more.
_MOST_ROUNDS = 8
_FP16_MAX = dtypes.limits(dtypes.FP16)[1]


def prevent_overflowing_sums(
    planner: Planner, lowering: Lowering, evaluator: Evaluator, limits: Limits
) -> None:
    """Promote each product whose result fits FP16, but whose partial sums may not."""
    ranges, target = lowering.ranges, evaluator.target
    if target.fuses_fp32_accumulators:
        planner.promote(_long_attentions(planner, ranges))
    for _ in range(_MOST_ROUNDS):
        if not (nodes := _fp16_products(planner)):
            return
        graph, floors = lowering.shipped(planner.plan()), planner.floors
        peaks = evaluator.evaluate_fp16_accumulation(graph, ranges.flops.total()).partial_sums
        can_ask = set(
            fp32_accumulator_candidates(planner) if target.fuses_fp32_accumulators else ()
        )
        planner.promote(
            _fp32_sums(node, f"a partial sum reaches {peak:.4g}", node in can_ask, Reason.TOO_LARGE)
            for node in nodes
            if _lacks_headroom(node, peak := peaks.get(node.name, 0), ranges, limits)
        )
        if planner.floors == floors:
            return


def accumulate_all_in_fp32(planner: Planner, target: Target) -> None:
    """Apply `--accumulate fp32`. Where the target fuses no Casts, that takes FP32 nodes."""
    asked, fuses = "--accumulate fp32", target.fuses_fp32_accumulators
    nodes = fp32_accumulator_candidates(planner) if fuses else _fp16_products(planner)
    planner.promote(_fp32_sums(node, asked, fuses, Reason.EXCLUDED) for node in nodes)
    if left := [n.name for n in planner.below(Rung.FP32_ACCUMULATOR) if walk.op_of(n) in ops.HEAVY]:
        planner.warnings.append(
            f"{asked} cannot reach {listed(left, 3)}: only a MatMul or Gemm for TensorRT on a "
            "GPU can ask for its accumulator. --accumulate fp16 plans for the worst."
        )


def _fp32_sums(node: gs.Node, evidence: str, can_ask: bool, reason: Reason) -> Promotion:
    """Return a promotion to an FP32 accumulator if the node `can_ask` for one, else to FP32."""
    if can_ask:
        return Promotion(node, Reason.FP32_ACCUMULATOR, evidence, Rung.FP32_ACCUMULATOR)
    return Promotion(node, reason, evidence)


def _fp16_products(planner: Planner) -> list[gs.Node]:
    """Return the nodes that a GPU may accumulate in FP16. Nothing is known of a DLA's sums."""
    nodes = planner.below(Rung.FP32_ACCUMULATOR)
    return [n for n in nodes if walk.op_of(n) in ops.PRODUCTS and n.name not in planner.on_dla]


def _long_attentions(planner: Planner, ranges: Ranges) -> Iterator[Promotion]:
    """Give an FP32 accumulator, which keeps the fusion, to attentions that could overflow.

    A fused attention adds up its values before it divides, and flat scores weigh them all at 1.
    No sample has to show that.
    """
    lowered, can_ask = set(planner.below(Rung.FP32)), set(fp32_accumulator_candidates(planner))
    for each in find_attentions(walk.all_nodes(planner.fp32.graph)):
        node = each.weighted_sum
        if each.is_p_times_v and lowered.issuperset(each.products) and node in can_ask:
            keys = ranges.flops[node.name] / (ranges.elements[node.outputs[0].name] or 1) / 2
            values = ranges.of(node.inputs[1])
            if values and (bound := keys * values.magnitude) > _FP16_MAX:
                evidence = f"fused, its sum over {keys:.0f} keys may reach {bound:.4g}"
                yield Promotion(node, Reason.FP32_ACCUMULATOR, evidence, Rung.FP32_ACCUMULATOR)


def _lacks_headroom(node: gs.Node, peak: float, ranges: Ranges, limits: Limits) -> bool:
    """Whether a partial sum needs headroom beyond what the node's result has already."""
    if peak <= limits.largest:
        return False
    result = ranges.of(node.outputs[0])
    return peak > min(_FP16_MAX, 2 * result.magnitude if result else 0)
