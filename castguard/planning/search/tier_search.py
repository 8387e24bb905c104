"""Find a cheap set of nodes in one tier to promote, so that a plan meets its budget.

1. Rank. Lower one region at a time, with all else promoted, to measure the error that it adds.
   Errors add in squares, which predicts the regions to promote; halve the costliest of those.
2. Promote. Take regions by error per cost, and bisect for the shortest list that really passes.
3. Lower again. Try each promoted region without its promotion, the costliest first.

Trials are bounded by their work, so the result is repeatable unless the time runs out.
"""

import itertools
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from typing import Self

import onnx_graphsurgeon as gs

from castguard.analysis.effort import Effort
from castguard.base import dtypes
from castguard.graph import ops, walk
from castguard.graph.products import find_attentions
from castguard.planning.costs import Costs

# Costs are in bytes moved.
_BYTES_PER_CAST_ELEMENT = 6
# A tensor that leaves or enters a DLA is also reformatted, and each side waits for the other.
_BYTES_PER_TRANSITION_ELEMENT = 4
_BYTES_PER_TRANSITION = 2**20

# The share of the budget to aim for. The rest is for data that calibration did not see.
MARGIN = 0.7
_MOST_HALVINGS = 24
_MOST_RELOWERINGS = 12
# Regions that cost less than this share of the whole are not worth more trials.
_NEGLIGIBLE_WORK = 0.004
# An attention is cut open, and so no longer fusable, only if it is this much of the whole.
_DOMINANT_ATTENTION = 0.1
_RANKING_SHARE = 0.6
# Beyond this, a ratio says only that something broke.
_RATIO_CAP = 1e4


class Regions:
    """What runs of `nodes` cost, and where to cut them. A region is a `range` of positions."""

    def __init__(
        self, nodes: Sequence[gs.Node], costs: Costs, on_dla: Collection[str] = ()
    ) -> None:
        """The nodes are in execution order. Those in `on_dla` would leave the DLA."""
        self.nodes = nodes
        self._cuts: Sequence[int] = range(1, len(nodes))
        place = {node: index for index, node in enumerate(nodes)}
        self._cost_before = [0.0, *itertools.accumulate(costs.of_promoting(n) for n in nodes)]
        # At position i: what crosses the cut between nodes i - 1 and i.
        crossing, elements, attention = ([0] * (len(nodes) + 1) for _ in range(3))
        for index, node in enumerate(nodes):
            for tensor in node.outputs:
                last = max((place.get(reader, index) for reader in tensor.outputs), default=index)
                if tensor.dtype in dtypes.PLANNED and last > index:
                    _add_between(crossing, index, last, 1)
                    _add_between(elements, index, last, round(costs.sizes.elements(tensor)))
        softmaxes = walk.reachable(
            [node for node in nodes if walk.op_of(node) in ops.HEAVY],
            lambda node: (n for n in walk.consumers(node) if walk.op_of(n) not in ops.HEAVY),
        )
        for each in find_attentions(softmaxes):
            if each.scores in place and each.weighted_sum in place:
                _add_between(attention, place[each.scores], place[each.weighted_sum], 1)
        self._crossing = list(itertools.accumulate(crossing))
        self._elements = list(itertools.accumulate(elements))
        self._inside_attention = list(itertools.accumulate(attention))
        self._is_on_dla = [node.name in on_dla for node in nodes]

    @classmethod
    def of_groups(cls, groups: Sequence[Sequence[gs.Node]], costs: Costs) -> Self:
        """Return regions that are never cut inside a group."""
        regions = cls([node for group in groups for node in group], costs)
        regions._cuts = list(itertools.accumulate(map(len, groups)))
        return regions

    @property
    def whole(self) -> range:
        return range(len(self.nodes))

    def nodes_in(self, region: range) -> list[gs.Node]:
        return list(self.nodes[region.start : region.stop])

    def cuts_in(self, region: range) -> list[int]:
        """Return the positions at which a region may be cut in two."""
        return [cut for cut in self._cuts if region.start < cut < region.stop]

    def work(self, region: range) -> float:
        return self._cost_before[region.stop] - self._cost_before[region.start]

    def cost(self, region: range) -> float:
        """Return what promoting a region adds, with the Casts and transitions at its ends."""
        work, ends = self.work(region), (region.start, region.stop)
        cast = sum(min(self._elements[end], work) for end in ends)
        return work + _BYTES_PER_CAST_ELEMENT * cast / 2 + sum(map(self._transition, ends))

    def _transition(self, cut: int) -> float:
        """Return the cost of parting two nodes that would both be on the DLA."""
        if not 0 < cut < len(self.nodes) or not all(self._is_on_dla[cut - 1 : cut + 1]):
            return 0.0
        return _BYTES_PER_TRANSITION + _BYTES_PER_TRANSITION_ELEMENT * self._elements[cut]

    def halves(self, region: range) -> tuple[range, range]:
        """Cut near the middle, where few tensors cross, and outside attention if possible."""
        middle, slack = (region.start + region.stop) / 2, max(len(region) / 4, 1)

        def badness(cut: int) -> tuple[int, bool, int, float]:
            distance = abs(cut - middle)
            return self._inside_attention[cut], distance > slack, self._crossing[cut], distance

        cut = min(self.cuts_in(region), key=badness)
        return range(region.start, cut), range(cut, region.stop)

    def is_one_attention(self, region: range) -> bool:
        return all(self._inside_attention[cut] for cut in region[1:])


def _add_between(differences: list[int], first: int, last: int, amount: int) -> None:
    differences[first + 1] += amount
    differences[last + 1] -= amount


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
        regions, has_work = self.regions, self.effort.allowance(self.budget_share, _RANKING_SHARE)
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
        ratios, cost = self.ratios, self.regions.cost
        return sorted(ratios, key=lambda each: (-(ratios[each] ** 2) / cost(each), each.start))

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
