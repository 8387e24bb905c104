"""Decide which sums must not be left to an FP16 accumulator."""

from contextlib import suppress
from dataclasses import dataclass

import onnx_graphsurgeon as gs

from castguard.analysis.limits import Limits
from castguard.base import dtypes
from castguard.base.errors import GraphError
from castguard.base.formats.plan import WIDE_SUM_OPS
from castguard.base.text import listed
from castguard.graph import ops, walk
from castguard.graph.attention import find_attentions
from castguard.planning.planner import Planner, Reasons
from castguard.planning.search.bisect import MARGIN
from castguard.planning.search.driver import SearchDriver
from castguard.targets.backend import Backend
from castguard.transforms.lowering import Lowering
from castguard.verify.evaluator import Evaluation, Evaluator

# An overflow hides those after it, so each round can find more.
_MOST_ROUNDS = 8


@dataclass
class AccumulatorTuner:
    planner: Planner
    lowering: Lowering
    evaluator: Evaluator
    driver: SearchDriver
    limits: Limits

    def prevent_overflow(self) -> None:
        """A result that fits FP16 may be reached through partial sums that do not."""
        planner, flops = self.planner, self.lowering.ranges.flops.total()
        self._widen_long_attention()
        for _ in range(_MOST_ROUNDS):
            # A node that the user has included stays low, but may still get a wide accumulator.
            open_nodes = set(planner.candidates)
            nodes = [
                node
                for node in planner.low
                if self._may_add_in_fp16(node) and (node in open_nodes or self._can_widen(node))
            ]
            peaks: dict[str, float] = {}
            with suppress(GraphError):
                graph = self.lowering.shipped(planner.plan({})) if nodes else None
                if graph and (prediction := self.evaluator.predict(graph, flops)):
                    peaks = prediction.peaks
            at_risk = [n for n in nodes if self._lacks_headroom(n, peaks.get(n.name, 0))]
            for node in at_risk:
                evidence = f"a partial sum reaches {peaks[node.name]:.4g}"
                if self._can_widen(node):
                    planner.wide_sums[node.name] = evidence
                else:
                    planner.kept[node.name] = ("too large", evidence)
            if not at_risk:
                return

    def _widen_long_attention(self) -> None:
        """A fused attention adds up its values before it divides, and flat scores weigh all at 1.

        No sample has to show that: an FP32 accumulator keeps the fusion.
        """
        ranges, low = self.lowering.ranges, set(self.planner.low)
        for each in find_attentions(walk.all_nodes(self.planner.fp32.graph)):
            node = each.weighted_sum
            if each.is_p_times_v and low.issuperset(each.products) and self._can_widen(node):
                keys, values = self._length(node) / 2, ranges.of(node.inputs[1])
                if values and (bound := keys * values.magnitude) > dtypes.limits(dtypes.FP16)[1]:
                    evidence = f"fused, its sum over {keys:.0f} keys may reach {bound:.4g}"
                    self.planner.wide_sums[node.name] = evidence

    def widen_all(self) -> None:
        """For `--accumulate fp32`. Where the target fuses no Casts, that takes FP32 nodes."""
        planner, asked = self.planner, "--accumulate fp32"
        open_nodes = set(planner.candidates)
        for node in filter(self._may_add_in_fp16, planner.low):
            if self._can_widen(node):
                planner.wide_sums[node.name] = asked
            elif node in open_nodes and not self.evaluator.target.fuses_fp32_accumulators:
                planner.kept[node.name] = ("excluded", asked)
        left = [
            n.name
            for n in planner.low
            if walk.op_of(n) in ops.HEAVY and n.name not in planner.wide_sums
        ]
        if left:
            planner.warnings.append(
                f"{asked} cannot reach {listed(left, 3)}: only a MatMul or Gemm for TensorRT on a "
                "GPU can ask for its accumulator. --accumulate fp16 plans for the worst."
            )

    def can_widen_any(self) -> bool:
        planner = self.planner
        return any(self._can_widen(n) and n.name not in planner.wide_sums for n in planner.low)

    def widen_until_met(self, backend: Backend, missed: Evaluation, promoted: Reasons) -> None:
        """Give FP32 accumulators to the longest sums, and to as few as meet the budget.

        `missed` is the trial with `promoted` in FP32 too.
        """
        planner, earlier = self.planner, dict(self.planner.wide_sums)
        nodes = [n for n in planner.low if self._can_widen(n) and n.name not in earlier]
        names = [node.name for node in sorted(nodes, key=self._length, reverse=True)]
        used = min(missed.budget_ratio, 99)
        evidence = f"{backend.name} used {used:.0%} of the budget without that"

        def widen(count: int) -> None:
            planner.wide_sums = earlier | dict.fromkeys(names[:count], evidence)

        def trial_with(count: int) -> Evaluation:
            widen(count)
            return self.driver.trial(self.lowering.shipped(planner.plan(promoted)), backend)

        failing, enough = 0, len(names)
        if (best := trial_with(enough)).budget_ratio >= missed.budget_ratio:
            widen(0)
            return
        while best.budget_ratio <= MARGIN and enough - failing > 1:
            if not self.driver.effort.has_time():
                break
            if (found := trial_with(middle := (failing + enough) // 2)).budget_ratio <= MARGIN:
                enough, best = middle, found
            else:
                failing = middle
        widen(enough)

    def _may_add_in_fp16(self, node: gs.Node) -> bool:
        """What is known of FP16 accumulators is known of GPUs."""
        return walk.op_of(node) in ops.PRODUCTS and node.name not in self.planner.on_dla

    def _can_widen(self, node: gs.Node) -> bool:
        is_fused = self.evaluator.target.fuses_fp32_accumulators
        return is_fused and self._may_add_in_fp16(node) and node.op in WIDE_SUM_OPS

    def _lacks_headroom(self, node: gs.Node, peak: float) -> bool:
        """The result has its headroom already, so only sums well beyond it need their own."""
        if peak <= self.limits.largest:
            return False
        result = self.lowering.ranges.of(node.outputs[0])
        return peak > min(dtypes.limits(dtypes.FP16)[1], 2 * result.magnitude if result else 0)

    def _length(self, node: gs.Node) -> float:
        ranges = self.lowering.ranges
        return ranges.flops[node.name] / (ranges.elements[node.outputs[0].name] or 1)
