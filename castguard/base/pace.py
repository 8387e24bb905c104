"""How far a long loop has come. The command's progress display shows this logger's messages."""

import logging
import time
from collections.abc import Iterable, Iterator
from typing import TypeVar

loops = logging.getLogger("castguard.loops")

_Item = TypeVar("_Item")


def paced(items: Iterable[_Item], total: int, unit: str) -> Iterator[_Item]:
    """The items, with a count and an estimate of the time left as each arrives."""
    start = time.monotonic()
    for done, item in enumerate(items, 1):
        left = (time.monotonic() - start) / done * (total - done)
        estimate = f", about {left:.0f} s left" if left >= 1 else ""
        loops.info("%s %d of %d%s", unit, done, total, estimate)
        yield item
