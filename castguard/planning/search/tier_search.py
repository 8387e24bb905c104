"""Find a cheap set of nodes in one tier to promote, so that a plan meets its budget.

1. Rank. Lower one region at a time, with all else promoted, to measure the error that it adds.
   Errors add in squares, which predicts the regions to promote; halve the costliest of those.
2. Promote. Take regions by error per cost, and bisect for the shortest list that really passes.
3. Lower again. Try each promoted region without its promotion, the costliest first.

Trials are bounded by their work, so the result is repeatable unless the time runs out.
"""

from collections.abc import Callable
from dataclasses import dataclass, field

import onnx_graphsurgeon as gs

from castguard.analysis.effort import Effort
from castguard.planning.search.regions import Regions

# The share of the budget to aim for. The rest is for data that calibration did not see.
MARGIN = 0.7
_MOST_HALVINGS = 24
_MOST_RELOWERINGS = 12
# Regions that cost less than this share of the whole are not worth more trials.
_NEGLIGIBLE_WORK = 0.004
# An attention is cut open, and so no longer fusable, only if it is this much of the whole.
_DOMINANT_ATTENTION = 0.1
_SHARE_FOR_RANKING = 0.6
# Beyond this, a ratio says only that something broke.
_RATIO_CAP = 1e4


@dataclass
class TierSearch:
    regions: Regions
    # The budget ratio with only these nodes lowered, and with these promoted.
    ratio_alone: Callable[[frozenset[gs.Node]], float]
    ratio_with: Callable[[frozenset[gs.Node]], float]
    effort: Effort
    # The share of the search budget that these regions are worth.
    budget_share: float = 1.0
    # The budget ratio to reach, and what of it the nodes outside the regions use.
    aim: float = MARGIN
    floor: float = 0.0
    # Whether promoting all the regions would leave nothing in low precision.
    is_last_resort: bool = True
    ratios: dict[range, float] = field(default_factory=dict)

    def run(self, start_ratio: float) -> list[tuple[list[gs.Node], float]]:
        """Return the regions to promote, each with its ratio alone. All of them must suffice."""
        has_work = self.effort.allowance(self.budget_share)
        self._rank(start_ratio)
        order = self._by_benefit()
        promoted = order[: self._shortest_passing(order, start_ratio)]
        costliest = sorted(promoted[:-1], key=self.regions.cost, reverse=True)
        for region in costliest[:_MOST_RELOWERINGS]:
            rest = [other for other in promoted if other != region]
            if has_work() and self._ratio_with_regions(rest) <= self.aim:
                promoted = rest
        return [(self.regions.nodes_in(region), self.ratios[region]) for region in promoted]

    def _ratio_with_regions(self, promoted: list[range]) -> float:
        return self.ratio_with(frozenset(n for r in promoted for n in self.regions.nodes_in(r)))

    def _rank(self, start_ratio: float) -> None:
        regions, has_work = (
            self.regions,
            self.effort.allowance(self.budget_share, _SHARE_FOR_RANKING),
        )
        total = regions.work(regions.whole)

        def is_worth_halving(region: range) -> bool:
            least = _DOMINANT_ATTENTION if regions.is_one_attention(region) else _NEGLIGIBLE_WORK
            return bool(regions.cuts_in(region)) and regions.work(region) > least * total

        self.ratios = {regions.whole: min(start_ratio, _RATIO_CAP)}
        for _ in range(_MOST_HALVINGS):
            chosen = list(filter(is_worth_halving, self._predicted(self._by_benefit())))
            if not chosen or not has_work():
                return
            region = max(chosen, key=regions.work)
            whole_ratio = self.ratios.pop(region)
            halves = regions.halves(region)
            alone = (self.ratio_alone(frozenset(regions.nodes_in(half))) for half in halves)
            ratios = [min(ratio, _RATIO_CAP) for ratio in alone]
            # A failure that needs both halves is still their doing.
            if whole_ratio > 1 and max(ratios) < min(whole_ratio / 4, MARGIN):
                ratios = [whole_ratio, whole_ratio]
            self.ratios.update(zip(halves, ratios, strict=True))

    def _by_benefit(self) -> list[range]:
        return sorted(
            self.ratios, key=lambda r: (-(self.ratios[r] ** 2) / self.regions.cost(r), r.start)
        )

    def _predicted(self, order: list[range]) -> list[range]:
        """Return the shortest start of `order` that should leave the rest within the margin."""
        remaining = self.floor**2
        for kept, region in enumerate(reversed(order)):
            remaining += self.ratios[region] ** 2
            if remaining > self.aim**2:
                return order[: len(order) - kept]
        return order[:1]

    def _shortest_passing(self, order: list[range], start_ratio: float) -> int:
        failing, passing, guess = 0, len(order), min(len(self._predicted(order)), len(order) - 1)
        within_budget = 0 if start_ratio <= 1 else len(order)
        while passing - failing > 1 and self.effort.has_time():
            ratio = self._ratio_with_regions(order[:guess])
            if ratio <= 1:
                within_budget = min(within_budget, guess)
            if ratio <= self.aim:
                passing = guess
            else:
                failing = guess
            guess = (failing + passing) // 2
        # Some low precision inside the budget is better than none inside the margin.
        return within_budget if passing == len(order) and self.is_last_resort else passing
