"""How much CPU work each optional step may take: the stress test, its simulation, and searches.

Work is counted in FLOPs and not timed, so that a busy machine gives the same result.
"""

import time
from collections.abc import Callable

import onnx_graphsurgeon as gs

from castguard.graph import walk
from castguard.graph.weights import weight_bytes

# About what one idle core does in a second.
SECOND = 6 * 10**10
# What an element and a node cost beside the compute-heavy ops' FLOPs, in an FP32 run,
ELEMENT_WORK, NODE_WORK = 50, 10**6
# and what an element, a node and a byte of weights cost in a trial, which lowers and loads a graph.
_TRIAL_ELEMENT_WORK, _TRIAL_NODE_WORK, _TRIAL_BYTE_WORK = 120, 15 * 10**6, 30

# The stress test may take this share of the work of one run over the calibration data,
SHARE_OF_DATA = 0.5
# but no more than that of so many samples,
MOST_SAMPLES = 16
# and always this much, shared by about so many stress inputs.
FREE_WORK, USUAL_INPUTS = 10**10, 16
# A run is stopped at this many times a sample's work.
RUNAWAY = 8
# Loading a node into the simulator takes as long as this many runs of it.
LOADING_RUNS = 8
# The simulator runs each case again, more slowly, and perhaps for a repair too.
RUNS_OF_A_CASE = 4
# Up to the first, every stress input is simulated. Up to the second, any drift is looked into.
SIMULATED_WORK, SMALL_WORK = 2 * 10**10, 4 * 10**9
# A first look at a graph, which may make a run on all samples needless.
GLANCE_WORK = SECOND / 10
# Fed-back steps whose error still grows go on for up to this much.
STREAM_WORK = 2 * SECOND

_WORK_OF_A_SEARCH, _WORK_OF_ALL_SEARCHES = 40 * SECOND, 80 * SECOND
# Where trials are this cheap, a search that gains little is still made: it names the culprit.
_LEAST_WORK = SECOND / 2


def ranking_runs(flops: float, elements: float, samples: int, seconds: float) -> int:
    """Return how many runs of a sample may rank quantized layers. Half of each is cached."""
    work = min(_WORK_OF_A_SEARCH, seconds * SECOND)
    return int(2 * work * samples / (flops + ELEMENT_WORK * elements or 1))


class Effort:
    """What the trials of one pass have cost. The clock is only a backstop."""

    def __init__(self, flops: float, elements: float, samples: int, seconds: float) -> None:
        """`flops` and `elements` are the totals of a run over that many `samples`."""
        self._work_of_a_sample = (flops + _TRIAL_ELEMENT_WORK * elements) / samples
        self._start = time.monotonic()
        self._deadline = self._start + seconds
        self.spent = self._limit = 0.0
        self.ran_out_of_time = False

    def add_trial(self, graph: gs.Graph, samples: int) -> None:
        self.spent += _TRIAL_NODE_WORK * len(walk.all_nodes(graph))
        self.spent += _TRIAL_BYTE_WORK * weight_bytes(graph) + samples * self._work_of_a_sample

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
