"""Progress reporting: a command's steps, and how far the loops within a step have come."""

import time
from collections.abc import Callable, Iterable, Iterator
from contextvars import ContextVar
from typing import Self, TypeVar

# A loop reports at most this often, so that a callback which prints is not flooded.
INTERVAL_SECONDS = 1.0

_Item = TypeVar("_Item")
_active: ContextVar["Steps | None"] = ContextVar("steps", default=None)


class Steps:
    """Passes each step to `callback`, and within its `with` block the progress of loops too."""

    def __init__(self, callback: Callable[[str], None]) -> None:
        self.callback, self.reported = callback, time.monotonic()
        self.current = ""

    def __enter__(self) -> Self:
        self._token = _active.set(self)
        return self

    def __exit__(self, *_: object) -> None:
        _active.reset(self._token)

    def begin(self, step: str) -> None:
        self.current = step
        self.callback(step)


def advance(detail: str) -> None:
    """Report how far a loop has come, if a command is listening."""
    steps, now = _active.get(), time.monotonic()
    if steps is not None and now - steps.reported >= INTERVAL_SECONDS:
        steps.reported = now
        steps.callback(f"{steps.current}, {detail}" if steps.current else detail)


def paced(items: Iterable[_Item], total: int, unit: str) -> Iterator[_Item]:
    """Yield the items, and report their count and the time left."""
    start = time.monotonic()
    for done, item in enumerate(items, 1):
        left = (time.monotonic() - start) / done * (total - done)
        advance(f"{unit} {done} of {total}" + (f", about {left:.0f} s left" if left >= 1 else ""))
        yield item


def current_step() -> str:
    """Return the step that a command last reported, or nothing."""
    return steps.current if (steps := _active.get()) else ""
