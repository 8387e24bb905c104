"""Bound a search by the work of its trials, which a busy machine does not change."""

import time
from collections.abc import Callable

import onnx_graphsurgeon as gs

from castguard.analysis.ranges import Ranges
from castguard.graph import walk
from castguard.graph.weights import weight_bytes

# Work is counted in the seconds that one idle core takes, by these rates.
_NODES, _WEIGHT_BYTES, _FLOPS, _ELEMENTS = 4e3, 2e9, 6e10, 5e8
_WORK_OF_A_SEARCH, _WORK_OF_ALL_SEARCHES = 40.0, 80.0
# Where trials are this cheap, a search that gains little is still made: it names the culprit.
_LEAST_WORK = 0.5


class Effort:
    """What the trials of one pass have cost. The clock is only a backstop."""

    def __init__(self, ranges: Ranges, samples: int, seconds: float) -> None:
        """`ranges` were observed over that many `samples`."""
        work = ranges.flops.total() / _FLOPS + ranges.elements.total() / _ELEMENTS
        self._work_of_a_sample = work / samples
        self._start = time.monotonic()
        self._deadline = self._start + seconds
        self.spent = self._limit = 0.0
        self.ran_out_of_time = False

    def add_trial(self, graph: gs.Graph, samples: int) -> None:
        self.spent += len(walk.all_nodes(graph)) / _NODES + weight_bytes(graph) / _WEIGHT_BYTES
        self.spent += samples * self._work_of_a_sample

    def has_time(self) -> bool:
        self.ran_out_of_time |= time.monotonic() >= self._deadline
        return not self.ran_out_of_time

    def seconds_left(self) -> float:
        """Return the time until the latest allowance is spent, at the pace so far."""
        now = time.monotonic()
        pace = (now - self._start) / self.spent if self.spent else 0.0
        return min((self._limit - self.spent) * pace, self._deadline - now)

    def allowance(self, budget_share: float, part: float = 1.0) -> Callable[[], bool]:
        """Start a search, and return a test of whether work is left of that `part` of it."""
        work = min(budget_share * _WORK_OF_A_SEARCH, _WORK_OF_ALL_SEARCHES - self.spent)
        self._limit = limit = self.spent + part * max(work, _LEAST_WORK)
        return lambda: self.spent < limit and self.has_time()
