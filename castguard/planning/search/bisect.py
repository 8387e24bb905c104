"""Find a cheap set of nodes to promote so that a plan meets its budget.

1. Rank. Lower one region at a time, with all else in FP32, to measure the error that it adds.
   Errors add in squares, which predicts the regions to promote; halve the costliest of those.
2. Promote. Take regions by error per cost, and bisect for the shortest list that really passes.
3. Lower again. Try each promoted region in low precision, the costliest first.

Trials are bounded by their work, so the result is repeatable unless the time runs out.
"""

from collections.abc import Callable
from dataclasses import dataclass, field

from castguard.planning.search.effort import Effort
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

Trial = Callable[[frozenset[str]], float]


@dataclass
class Search:
    """`alone(names)` is the budget ratio with only those low; `without`, with those promoted."""

    regions: Regions
    alone: Trial
    without: Trial
    effort: Effort
    # The share of a search's work that these regions are worth.
    stake: float = 1.0
    # The budget ratio to reach, and what of it the low nodes outside the regions use.
    aim: float = MARGIN
    floor: float = 0.0
    # Whether promoting all the regions would leave nothing low.
    is_last_resort: bool = True
    ratios: dict[range, float] = field(default_factory=dict)

    def run(self, start_ratio: float) -> dict[range, float]:
        """The regions to promote, each with its ratio alone. Promoting all must be enough."""
        has_work = self.effort.allowance(self.stake)
        self._rank(start_ratio)
        order = self._by_benefit()
        promoted = order[: self._shortest_passing(order, start_ratio)]
        for region in sorted(promoted[:-1], key=self.regions.cost, reverse=True)[
            :_MOST_RELOWERINGS
        ]:
            rest = [other for other in promoted if other != region]
            if has_work() and self._ratio_without(rest) <= self.aim:
                promoted = rest
        return {region: self.ratios[region] for region in promoted}

    def _ratio_without(self, promoted: list[range]) -> float:
        return self.without(frozenset(name for r in promoted for name in self.regions.names(r)))

    def _rank(self, start_ratio: float) -> None:
        regions, has_work = self.regions, self.effort.allowance(self.stake, _SHARE_FOR_RANKING)
        total = regions.work(regions.whole)

        def is_worth_halving(region: range) -> bool:
            least = _DOMINANT_ATTENTION if regions.is_one_attention(region) else _NEGLIGIBLE_WORK
            return len(region) > 1 and regions.work(region) > least * total

        self.ratios = {regions.whole: min(start_ratio, _RATIO_CAP)}
        for _ in range(_MOST_HALVINGS):
            chosen = list(filter(is_worth_halving, self._predicted(self._by_benefit())))
            if not chosen or not has_work():
                return
            region = max(chosen, key=regions.work)
            whole_ratio = self.ratios.pop(region)
            halves = regions.halves(region)
            ratios = [min(self.alone(frozenset(regions.names(h))), _RATIO_CAP) for h in halves]
            # A failure that needs both halves is still their doing.
            if whole_ratio > 1 and max(ratios) < min(whole_ratio / 4, MARGIN):
                ratios = [whole_ratio, whole_ratio]
            self.ratios.update(zip(halves, ratios, strict=True))

    def _by_benefit(self) -> list[range]:
        return sorted(
            self.ratios, key=lambda r: (-(self.ratios[r] ** 2) / self.regions.cost(r), r.start)
        )

    def _predicted(self, order: list[range]) -> list[range]:
        """The shortest start of `order` that should leave the rest within the margin."""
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
            ratio = self._ratio_without(order[:guess])
            if ratio <= 1:
                within_budget = min(within_budget, guess)
            if ratio <= self.aim:
                passing = guess
            else:
                failing = guess
            guess = (failing + passing) // 2
        # Some low precision inside the budget is better than none inside the margin.
        return within_budget if passing == len(order) and self.is_last_resort else passing
