"""Share a loop between the CPU's cores. Its body has to release the GIL to gain."""

import itertools
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import TypeVar

T = TypeVar("T")
_THREADS = min(os.cpu_count() or 1, 16)


def in_parts(work: Callable[[slice], T], count: int, most_parts: int) -> list[T]:
    """Call `work` on equal slices of `range(count)`, each in a thread, and return the results."""
    parts = min(most_parts, count, _THREADS)
    if parts < 2:
        return [work(slice(0, count))]
    ends = itertools.pairwise(count * part // parts for part in range(parts + 1))
    first, *others = itertools.starmap(slice, ends)
    futures = [_pool(os.getpid()).submit(work, each) for each in others]
    return [work(first), *(each.result() for each in futures)]


@cache
def _pool(process: int) -> ThreadPoolExecutor:
    """Return this process's thread pool. A fork does not inherit its parent's threads."""
    return ThreadPoolExecutor(_THREADS)
