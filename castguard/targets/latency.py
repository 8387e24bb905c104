"""Time one inference."""

import statistics
from collections.abc import Callable

_LEAST_RUNS, _MOST_RUNS, _SECONDS = 3, 200, 0.5


def median_milliseconds(timed: Callable[[], float]) -> float:
    """Return the median of `timed`, which infers once and returns seconds, after a warm-up."""
    timed()
    times: list[float] = []
    while len(times) < _LEAST_RUNS or (len(times) < _MOST_RUNS and sum(times) < _SECONDS):
        times.append(timed())
    return statistics.median(times) * 1000
