"""Held-out samples: a search may not fit its plan to them, so they tell how new data will do."""

import math
import statistics
from collections.abc import Collection, Sequence

# One sample in so many is held out, but never the worst few, which show what to fix.
_ONE_IN, _ALWAYS_SEEN = 3, 2
# The 99th percentile of a normal distribution, in standard deviations.
_TAIL = 2.33
# A few samples say little of the tail, so it is put no further than this beyond their worst.
_FURTHEST_TAIL = 2.0


def hold_out(ranked: Sequence[int]) -> set[int]:
    """Return the samples to hold out. They come `ranked` with the worst first."""
    others = sorted(ranked[_ALWAYS_SEEN:])
    count = min(math.ceil(len(ranked) / _ONE_IN), len(others))
    return {others[place * len(others) // count] for place in range(count)}


def ratio_to_expect(held_out: Collection[float], seen: Collection[float]) -> float:
    """Return the budget ratio that one new sample in a hundred should reach.

    Errors spread like a log-normal distribution, and widely where a model is sensitive. The level
    comes from the held-out samples alone, since the plan was fitted to the others.
    """
    logs = [math.log(ratio) for ratio in held_out if 0 < ratio < math.inf]
    every = logs + [math.log(ratio) for ratio in seen if 0 < ratio < math.inf]
    worst = max(held_out, default=0.0)
    if not logs or len(every) < 3:
        return worst
    tail = math.exp(statistics.mean(logs) + _TAIL * statistics.stdev(every))
    return max(worst, min(tail, _FURTHEST_TAIL * max(worst, *seen)))
