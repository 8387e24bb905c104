"""Time one inference."""

import statistics
import time
from collections.abc import Callable

_LEAST_RUNS, _MOST_RUNS, _SECONDS = 3, 200, 0.5


def median_milliseconds(infer: Callable[[], object]) -> float:
    """From host to host, after a run that warms up."""
    infer()
    times: list[float] = []
    while len(times) < _LEAST_RUNS or (len(times) < _MOST_RUNS and sum(times) < _SECONDS):
        start = time.perf_counter()
        infer()
        times.append(time.perf_counter() - start)
    return statistics.median(times) * 1000
