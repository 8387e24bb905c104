"""Change a plan until it meets the budget: in simulation first, then on each real backend."""

from castguard.analysis.limits import Limits
from castguard.base import dtypes
from castguard.base.reasons import Reason
from castguard.base.schemes import Rung
from castguard.graph import ops, walk
from castguard.planning.accumulators import accumulate_all_in_fp32, prevent_overflowing_sums
from castguard.planning.cast_minimizer import tail
from castguard.planning.planner import Planner, Promotion
from castguard.planning.search.driver import GOOD_ENOUGH, SearchDriver
from castguard.planning.search.tier_search import MARGIN
from castguard.targets.backend import Backend
from castguard.transforms.lowering import Lowering
from castguard.verify.evaluator import Evaluation, Evaluator

_NEARLY_FREE = 1.02


class Tuner:
    """Raises a planner's floors where trials, or the cost of an engine, call for it."""

    def __init__(self, planner: Planner, lowering: Lowering, evaluator: Evaluator) -> None:
        self._planner, self._lowering, self._evaluator = planner, lowering, evaluator
        # Where the plan that it started from missed the budget.
        self.first_miss: str | None = None
        self.driver = SearchDriver(planner, lowering, evaluator)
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
        if costs.most_added_by(last) > _NEARLY_FREE - 1:
            plans = before, planner.plan(promotions)
            old, new = (costs.moved(self._lowering.draft(plan)) for plan in plans)
            if new > _NEARLY_FREE * old:
                return
        planner.promote(promotions)

    def tune(self, limits: Limits, needs_margin: bool = True) -> None:
        """Promote nodes until the budget is met, if it is not already."""
        evaluator, simulate = self._evaluator, self._evaluator.backends.simulate
        first = self.driver.trial(self._planner.plan(), simulate)
        if first.budget_ratio > 1:
            self.first_miss = first.worst.text if first.worst else first.detail
        if first.budget_ratio <= 1 and not needs_margin:
            return
        has_margin = first.verdicts and all(each.has_margin(MARGIN) for each in first.verdicts)
        if not has_margin and (first.budget_ratio <= 1 or self._is_met_in_fp32(simulate, first)):
            self._search(simulate, first)
        prevent_overflowing_sums(self._planner, self._lowering, evaluator, limits)
        if self._accumulate == "fp16":
            self._tune_on_backend(evaluator.fp16_accumulation, GOOD_ENOUGH)
        for backend in evaluator.backends.real:
            if backend.runs:
                self._tune_on_backend(backend)

    def _tune_on_backend(self, backend: Backend, allowed: float = 1.0) -> None:
        """Search with `backend` as the judge. A refusal is left to the check after the pass."""
        found = self.driver.trial(self._planner.plan(), backend)
        if self._evaluator.target.falls_back_to_cpu and self._keep_off_the_cpu(backend, found):
            found = self.driver.trial(self._planner.plan(), backend)
        is_missed = found.budget_ratio > allowed and not found.is_refused
        if is_missed and self._is_met_in_fp32(backend, found):
            self._search(backend, found)

    def _is_met_in_fp32(self, backend: Backend, missed: Evaluation) -> bool:
        planner, driver = self._planner, self.driver
        safest = planner.plan(Promotion(node, Reason.BUDGET, "") for node in planner.candidates)
        if driver.trial(safest, backend, driver.ranked(missed)[:1]).budget_ratio <= 1:
            return True
        miss = f"{backend.name} misses the budget in FP32 too"
        if safest.low_precision_nodes or safest.io_types:
            miss += ", with only what the options ask for lowered"
        planner.warnings.append(f"{miss}; no plan helps.")
        return False

    def _keep_off_the_cpu(self, backend: Backend, found: Evaluation) -> bool:
        """Keep in FP32 the nodes that fell back to the CPU, which computes them in FP32 anyway."""
        on_cpu = {kernel.node for kernel in found.kernels if kernel.provider.startswith("CPU")}
        promotions = [
            Promotion(
                node, Reason.NOT_SUPPORTED, f"{backend.name} leaves this {node.op} to the CPU"
            )
            for node in self._planner.candidates
            if node.name in on_cpu
        ]
        self._planner.promote(promotions)
        return bool(promotions)

    def _search(self, backend: Backend, first: Evaluation) -> None:
        """Take the search's result if it is better, but never give up all gain for the margin."""
        promotions, found = self.driver.search(backend, first)
        candidates = self._planner.candidates
        heavy = {node for node in candidates if walk.op_of(node) in ops.HEAVY} or set(candidates)
        gains = heavy - {each.node for each in promotions if each.rung == Rung.FP32}
        if found.budget_ratio < first.budget_ratio and (first.budget_ratio > 1 or gains):
            self._planner.promote(promotions)
