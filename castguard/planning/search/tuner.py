"""Change a plan until it meets the budget: in simulation first, then on each real backend."""

from collections.abc import Collection

from castguard.analysis.limits import Limits
from castguard.base import dtypes
from castguard.graph import ops, walk
from castguard.graph.weights import holding_weights
from castguard.planning.costs import Costs
from castguard.planning.planner import BEFORE_AN_OUTPUT, PROMOTED, Planner
from castguard.planning.search.accumulators import AccumulatorTuner
from castguard.planning.search.bisect import MARGIN
from castguard.planning.search.driver import SearchDriver
from castguard.planning.search.plans import Plans
from castguard.planning.search.tiers import tail
from castguard.targets.backend import Backend
from castguard.targets.simulate import SimulateFp16Sums
from castguard.transforms.lowering import Lowering
from castguard.verify.evaluator import Evaluation, Evaluator

_NEARLY_FREE = 1.02


class Tuner:
    """Its decisions go into the planner's `kept` and `wide_sums`."""

    def __init__(
        self,
        planner: Planner,
        lowering: Lowering,
        evaluator: Evaluator,
        limits: Limits,
        seconds: float,
    ) -> None:
        self._planner, self._lowering, self._evaluator = planner, lowering, evaluator
        # Where the plan that it started from missed the budget.
        self.first_miss: str | None = None
        self.driver = SearchDriver(evaluator, lowering.ranges, seconds)
        self._accumulators = AccumulatorTuner(planner, lowering, evaluator, self.driver, limits)
        options = evaluator.options
        self._accumulate = options.accumulate if options.precision == "fp16" else None
        self._fuses = evaluator.target.builds_engines and not planner.on_dla
        samples = len(evaluator.reference.samples)
        self._costs = Costs(planner.fp32.graph, lowering.ranges, samples, self._fuses)

    def prepare(self) -> None:
        """The decisions that need no trial."""
        if self._accumulate == "fp32":
            self._accumulators.widen_all()
        if self._fuses and self._evaluator.target.computes_fp32:
            self._promote_the_tail()

    def _promote_the_tail(self) -> None:
        """An FP32 output needs a Cast anyway, and it may as well follow the last heavy op."""
        planner, before = self._planner, self._planner.plan({})
        low_io = {n for n, t in planner.fp32.interface.items() if t in dtypes.LOW_PRECISION} | set(
            before.io_types
        )
        ends = tail(planner.fp32.graph, low_io)
        last = [node for node in planner.candidates if node in ends]
        reasons = {node.name: BEFORE_AN_OUTPUT for node in last}
        if self._costs.most_added_by(last) > _NEARLY_FREE - 1:
            old, new = (
                self._costs.moved(self._lowering.draft(p)) for p in (before, planner.plan(reasons))
            )
            if new > _NEARLY_FREE * old:
                return
        planner.kept |= reasons

    def tune(self, needs_margin: bool = True) -> None:
        """Keep more in FP32 until the budget is met, if it is not already."""
        simulator = self._evaluator.backends.simulator
        first = self._try(simulator)
        if first.budget_ratio > 1:
            worst = max(first.verdicts, key=lambda each: each.budget_ratio, default=None)
            self.first_miss = worst.worst.text if worst else first.detail
        if first.budget_ratio <= 1 and not needs_margin:
            return
        has_margin = first.verdicts and all(each.has_margin(MARGIN) for each in first.verdicts)
        if not has_margin and (first.budget_ratio <= 1 or self._is_met_in_fp32(simulator, first)):
            self._promote(simulator, first)
        self._accumulators.prevent_overflow()
        if self._accumulate == "fp16":
            self._close_the_loop(SimulateFp16Sums(self._evaluator.target), Plans.good_enough)
        for backend in self._evaluator.backends.real:
            if backend.runs:
                self._close_the_loop(backend)

    def _try(self, backend: Backend) -> Evaluation:
        return self.driver.trial(self._lowering.shipped(self._planner.plan({})), backend)

    def _close_the_loop(self, backend: Backend, allowed: float = 1.0) -> None:
        """A refusal is left to the check after the pass, which gives its cause."""
        found = self._try(backend)
        if self._evaluator.target.falls_back_to_cpu and self._keep_off_the_cpu(backend, found):
            found = self._try(backend)
        if (
            found.budget_ratio <= allowed
            or found.is_refused
            or not self._is_met_in_fp32(backend, found)
        ):
            return
        if self._accumulators.can_widen_any():
            space = self._space(backend)
            light = space.light_ops()
            lightened = found
            if light:
                lightened = self.driver.trial(space.without(light, as_shipped=True), backend)
            if lightened.budget_ratio > space.good_enough:
                self._accumulators.widen_until_met(backend, lightened, space.settled(light))
                found = self._try(backend)
        if found.budget_ratio > allowed:
            self._promote(backend, found)

    def _space(self, backend: Backend) -> Plans:
        return Plans(self._planner, self._lowering, backend, self._costs)

    def _is_met_in_fp32(self, backend: Backend, missed: Evaluation) -> bool:
        planner, driver = self._planner, self.driver
        safest = planner.plan({node.name: (PROMOTED, "") for node in planner.candidates})
        found = driver.trial(self._lowering.draft(safest), backend, driver.worst(missed, 1))
        if found.budget_ratio <= 1:
            return True
        miss = f"{backend.name} misses the budget in FP32 too"
        if safest.low_precision_nodes or safest.io_types:
            miss += ", with only what the options ask for lowered"
        planner.warnings.append(f"{miss}; no plan helps.")
        return False

    def _keep_off_the_cpu(self, backend: Backend, found: Evaluation) -> bool:
        """There a low-precision node is computed in FP32 anyway, between two more Casts."""
        on_cpu = {kernel.node for kernel in found.kernels if kernel.provider.startswith("CPU")}
        reasons = {
            node.name: ("not supported", f"{backend.name} leaves this {node.op} to the CPU")
            for node in self._planner.candidates
            if node.name in on_cpu
        }
        self._planner.kept |= reasons
        return bool(reasons)

    def _promote(self, backend: Backend, first: Evaluation) -> None:
        space = self._space(backend)
        with holding_weights(self._planner.fp32.graph):
            promoted, found = self.driver.promote(space, backend, first)
        is_better = found.budget_ratio < first.budget_ratio
        if is_better and (first.budget_ratio > 1 or self._leaves_heavy_work(promoted)):
            self._planner.kept |= space.settled(promoted) | promoted

    def _leaves_heavy_work(self, promoted: Collection[str]) -> bool:
        candidates = self._planner.candidates
        heavy = [node for node in candidates if walk.op_of(node) in ops.HEAVY]
        return any(node.name not in promoted for node in heavy or candidates)
