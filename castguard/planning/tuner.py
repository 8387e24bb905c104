"""Change a plan until it meets the budget: in simulation first, then on each real backend."""

from collections.abc import Iterator

import onnx_graphsurgeon as gs

from castguard.analysis.ranges import Limits, Ranges
from castguard.base import dtypes
from castguard.base.schemes import Reason, Rung
from castguard.base.text import listed, where
from castguard.graph import ops, walk
from castguard.graph.products import find_attentions
from castguard.planning.cast_minimizer import tail
from castguard.planning.planner import Planner, Promotion
from castguard.planning.search.driver import SearchDriver
from castguard.planning.search.ladder import NEARLY_FREE, fp32_accumulator_candidates
from castguard.planning.search.tier_search import MARGIN
from castguard.targets.backend import Backend
from castguard.targets.base import Target
from castguard.transforms.lowering import draft
from castguard.verify.evaluator import Evaluation, Evaluator

# An overflow hides those after it, so each round can find more.
_MOST_ROUNDS = 8
_FP16_MAX = dtypes.limits(dtypes.FP16)[1]


class Tuner:
    """Raises a planner's floors where trials, or the cost of an engine, call for it."""

    def __init__(self, planner: Planner, evaluator: Evaluator) -> None:
        self._planner, self._evaluator = planner, evaluator
        # Where the plan that it started from missed the budget.
        self.first_miss: str | None = None
        self.driver = SearchDriver(planner, evaluator)
        options = evaluator.options
        self._accumulate = options.accumulate if options.precision == "fp16" else None

    def prepare(self) -> None:
        """Make the decisions that need no trial."""
        if self._accumulate == "fp32":
            accumulate_all_in_fp32(self._planner, self._evaluator.target)
        if self.driver.fuses and self._evaluator.target.computes_fp32:
            self._promote_the_tail()

    def _promote_the_tail(self) -> None:
        """Keep in FP32 what follows the last compute-heavy op: the output needs a Cast anyway."""
        planner, before, costs = self._planner, self._planner.plan(), self.driver.costs
        declared = (n for n, t in planner.fp32.interface.items() if t in dtypes.LOW_PRECISION)
        ends = tail(planner.fp32.graph, {*declared, *before.io_types})
        last = [node for node in planner.candidates if node in ends]
        promotions = [Promotion(node, Reason.BEFORE_OUTPUT, "") for node in last]
        if costs.most_added_by(last) > NEARLY_FREE:
            plans = before, planner.plan(promotions)
            old, new = (costs.moved(draft(planner.fp32, plan)) for plan in plans)
            if new > (1 + NEARLY_FREE) * old:
                return
        planner.promote(promotions)

    def tune(self, limits: Limits, needs_margin: bool = True) -> None:
        """Promote nodes until the budget is met, if it is not already."""
        evaluator, simulate = self._evaluator, self._evaluator.backends.simulate
        first = self.trial_without_overflows(limits)
        if first.budget_ratio > 1:
            self.first_miss = first.worst.text if first.worst else first.detail
        if first.budget_ratio <= 1 and not needs_margin:
            return
        has_margin = first.verdicts and all(each.has_margin(MARGIN) for each in first.verdicts)
        if not has_margin:
            self._search(simulate, first)
            # The failure may have hidden an overflow.
            self.trial_without_overflows(limits)
        for backend in evaluator.backends.real:
            if backend.runs:
                self._tune_on_backend(backend)

    def trial_without_overflows(self, limits: Limits) -> Evaluation:
        """Simulate the plan, after promoting each product whose partial sums may not fit FP16."""
        planner, ranges = self._planner, self._planner.lowering.ranges
        fuses = self._evaluator.target.fuses_fp32_accumulators
        if fuses:
            planner.promote(_long_attentions(planner, ranges))
        for _ in range(_MOST_ROUNDS):
            floors = planner.floors
            found = self.driver.trial(planner.plan(), self._evaluator.backends.simulate)
            can_ask = set(fp32_accumulator_candidates(planner) if fuses else ())
            planner.promote(
                _fp32_sums(n, f"a partial sum reaches {peak:.2g}", n in can_ask, Reason.TOO_LARGE)
                for n in planner.nodes
                if _lacks_headroom(n, peak := found.partial_sums.get(n.name, 0), ranges, limits)
            )
            if planner.floors == floors:
                break
        return found

    def _tune_on_backend(self, backend: Backend) -> None:
        """Search with `backend` as the judge. A refusal is left to the check after the pass."""
        found = self.driver.trial(self._planner.plan(), backend)
        if self._evaluator.target.falls_back_to_cpu and self._keep_off_the_cpu(backend, found):
            found = self.driver.trial(self._planner.plan(), backend)
        # Each trial is a build here, so one that may spare the search comes first.
        if found.budget_ratio > 1 and not (
            found.is_refused or self._misses_in_fp32(backend, found)
        ):
            self._search(backend, found)

    def _misses_in_fp32(self, backend: Backend, missed: Evaluation) -> bool:
        planner, driver = self._planner, self.driver
        safest = planner.plan(Promotion(node, Reason.BUDGET, "") for node in planner.candidates)
        if driver.trial(safest, backend, driver.ranked(missed)[:1]).budget_ratio <= 1:
            return False
        miss = f"The model misses the budget {where(backend.name)} in FP32 too"
        if safest.low_precision_nodes or safest.io_types:
            miss += ", with only what the options ask for lowered"
        planner.warnings.append(f"{miss}; no plan helps.")
        return True

    def _keep_off_the_cpu(self, backend: Backend, found: Evaluation) -> bool:
        """Keep in FP32 the nodes that fell back to the CPU, which computes them in FP32 anyway."""
        on_cpu = {kernel.node for kernel in found.kernels if kernel.provider.startswith("CPU")}
        nodes = [node for node in self._planner.candidates if node.name in on_cpu]
        self._planner.promote(
            Promotion(n, Reason.NOT_SUPPORTED, f"{backend.name} leaves this {n.op} to the CPU")
            for n in nodes
        )
        return bool(nodes)

    def _search(self, backend: Backend, first: Evaluation) -> None:
        """Take the search's result if it is better, but never give up all gain for the margin."""
        promotions, found = self.driver.search(backend, first)
        is_in_vain = backend.simulator and min(first.budget_ratio, found.budget_ratio) > 1
        if is_in_vain and self._misses_in_fp32(backend, first):
            return
        candidates = self._planner.candidates
        heavy = {node for node in candidates if walk.op_of(node) in ops.HEAVY} or set(candidates)
        gains = heavy - {each.node for each in promotions if each.rung == Rung.FP32}
        if found.budget_ratio < first.budget_ratio and (first.budget_ratio > 1 or gains):
            self._planner.promote(promotions)


def accumulate_all_in_fp32(planner: Planner, target: Target) -> None:
    """Apply `--accumulate fp32`. Where the target fuses no Casts, that takes FP32 nodes."""
    asked, fuses = "--accumulate fp32", target.fuses_fp32_accumulators

    def with_fp16_sums() -> list[gs.Node]:
        names = target.arithmetic.accumulators(draft(planner.fp32, planner.plan()))
        return [node for node in planner.nodes if node.name in names]

    nodes = fp32_accumulator_candidates(planner) if fuses else with_fp16_sums()
    planner.promote(_fp32_sums(node, asked, fuses, Reason.EXCLUDED) for node in nodes)
    if left := [node.name for node in with_fp16_sums()]:
        planner.warnings.append(
            f"{asked} cannot reach {listed(left, 3)}: a convolution cannot ask for its "
            "accumulator. The verdict assumes an FP16 one; --exclude keeps the node in FP32."
        )


def _fp32_sums(node: gs.Node, evidence: str, can_ask: bool, reason: Reason) -> Promotion:
    """Return a promotion to an FP32 accumulator if the node `can_ask` for one, else to FP32."""
    if can_ask:
        return Promotion(node, Reason.FP32_ACCUMULATOR, evidence, Rung.FP32_ACCUMULATOR)
    return Promotion(node, reason, evidence)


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
                evidence = f"fused, its sum over {keys:.0f} keys may reach {bound:.2g}"
                yield Promotion(node, Reason.FP32_ACCUMULATOR, evidence, Rung.FP32_ACCUMULATOR)


def _lacks_headroom(node: gs.Node, peak: float, ranges: Ranges, limits: Limits) -> bool:
    """Whether a partial sum needs headroom beyond what the node's result has already."""
    if peak <= limits.largest:
        return False
    result = ranges.of(node.outputs[0])
    return peak > min(_FP16_MAX, 2 * result.magnitude if result else 0)
