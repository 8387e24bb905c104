"""The space of precision plans, as the search sees it."""

from collections.abc import Collection

from castguard.base.formats.plan import Plan
from castguard.base.text import counted
from castguard.planning.costs import Costs
from castguard.planning.planner import PROMOTED, SAVES_CASTS, Planner, Reasons
from castguard.planning.search.bisect import MARGIN
from castguard.planning.search.driver import Candidate, SearchSpace
from castguard.planning.search.regions import Regions
from castguard.planning.search.segments import Draft, Segments
from castguard.planning.search.tiers import PromotionTiers
from castguard.targets.backend import Backend
from castguard.targets.simulate import Simulate
from castguard.transforms.lowering import Lowering
from castguard.verify.criteria import REFUSED


class Plans(SearchSpace):
    deciding_samples = 2
    # The margin has done its job if samples that the search never saw stay in budget.
    good_enough = (MARGIN + 1) / 2

    def __init__(
        self, planner: Planner, lowering: Lowering, backend: Backend, costs: Costs
    ) -> None:
        self.planner, self.lowering, self.backend, self._costs = (
            planner,
            lowering,
            backend.name,
            costs,
        )
        self._segments = Segments(planner.fp32) if type(backend) is Simulate else None
        self._repairs = PromotionTiers(planner.candidates, planner.fp32.graph)

    def light_ops(self) -> list[str]:
        return [] if self.planner.on_dla else [node.name for node in self._repairs.light]

    def tiers(self, promoted: Collection[str]) -> list[Regions]:
        """On a DLA a light op in FP32 costs two transitions, so no kind comes before another."""
        planner, repairs = self.planner, self._repairs
        kinds = [repairs.light, repairs.heavy, repairs.attention]
        return [
            Regions([n for n in kind if n.name not in promoted], self._costs, planner.on_dla)
            for kind in ([planner.candidates] if planner.on_dla else kinds)
        ]

    def stake(self, promoted: Collection[str], tier: Collection[str]) -> float:
        """Light ops are worth a whole search if they would add half to the engine's cost."""
        if not set(tier) <= set(self.light_ops()):
            return 1.0
        plans = (self.planner.plan(self.settled(n)) for n in (promoted, {*promoted, *tier}))
        low, high = (self._costs.of_graph(self.lowering.draft(plan)) for plan in plans)
        return min(2 * max(high / low - 1, 0), 1) ** 2

    def settled(self, promoted: Collection[str]) -> Reasons:
        """These nodes, and those that follow them to FP32."""
        reasons = dict.fromkeys(promoted, (PROMOTED, ""))
        if self.planner.on_dla or not promoted:
            return reasons
        low = self.planner.low_without(reasons)
        return reasons | dict.fromkeys(self._repairs.followers(low), SAVES_CASTS)

    def only(self, low: Collection[str]) -> Candidate:
        return self._draft(self.planner.plan_of_only(low))

    def without(self, promoted: Collection[str], as_shipped: bool = False) -> Candidate:
        plan = self.planner.plan(self.settled(promoted))
        return self.lowering.shipped(plan) if as_shipped else self._draft(plan)

    def _draft(self, plan: Plan) -> Candidate:
        return Draft(self._segments, plan) if self._segments else self.lowering.draft(plan)

    def reason(self, region: frozenset[str], harm: float) -> tuple[str, str]:
        effect = "breaks an output" if harm >= REFUSED else f"uses {harm:.0%} of the budget"
        size = counted(len(region), "node")
        return PROMOTED, f"on {self.backend}, lowering its region of {size} {effect}"
