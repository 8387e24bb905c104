"""Runs of consecutive nodes, as the search promotes them: what they cost and where to cut them."""

import itertools
from collections.abc import Collection, Sequence
from typing import Self

import onnx_graphsurgeon as gs

from castguard.base import dtypes
from castguard.base.schemes import Rung
from castguard.graph import ops, walk
from castguard.graph.products import find_attentions
from castguard.planning.costs import Costs

# Costs are in bytes moved.
_BYTES_PER_CAST_ELEMENT = 6
# A tensor that leaves or enters a DLA is also reformatted, and each side waits for the other.
_BYTES_PER_TRANSITION_ELEMENT = 4
_BYTES_PER_TRANSITION = 2**20


class Regions:
    """A region is a `range` of positions in `nodes`, which are in execution order."""

    def __init__(
        self, nodes: Sequence[gs.Node], costs: Costs, rung: Rung, on_dla: Collection[str] = ()
    ) -> None:
        """The nodes would be promoted to `rung`. Those in `on_dla` would leave the DLA."""
        self.nodes = nodes
        self._cuts: Sequence[int] = range(1, len(nodes))
        place = {node: index for index, node in enumerate(nodes)}
        self._cost_before = [0.0, *itertools.accumulate(costs.of_promoting(n, rung) for n in nodes)]
        # At position i: what crosses the cut between nodes i - 1 and i.
        crossing, elements, attention = ([0] * (len(nodes) + 1) for _ in range(3))
        for index, node in enumerate(nodes):
            for tensor in node.outputs:
                last = max(
                    (place.get(consumer, index) for consumer in tensor.outputs), default=index
                )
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
        """Return regions that go to FP32, and that are never cut inside a group."""
        regions = cls([node for group in groups for node in group], costs, Rung.FP32)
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
        ends = min(self._elements[region.start], self.work(region)) + min(
            self._elements[region.stop], self.work(region)
        )
        transitions = self._transition(region.start) + self._transition(region.stop)
        return self.work(region) + _BYTES_PER_CAST_ELEMENT * ends / 2 + transitions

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
