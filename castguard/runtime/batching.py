"""Run several samples at once, where that is known to change nothing and it saves time."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from castguard.base.dtypes import Array

Feed = dict[str, Array]
Run = Callable[[Feed], dict[str, Any]]


@dataclass(frozen=True)
class Batching:
    """Up to `size` feeds are joined along axis 0 of `inputs`. Outputs are split along `axes`."""

    size: int = 1
    inputs: Sequence[str] = ()
    axes: Mapping[str, int] = field(default_factory=dict)

    def joined(self, feeds: Iterable[Feed]) -> Iterator[tuple[Feed, int]]:
        """Yield each joined feed, with the number of samples in it."""
        group: list[Feed] = []
        for feed in feeds:
            if group and not self._can_join(group[0], feed):
                yield self._join(group)
            group.append(feed)
            if len(group) == self.size:
                yield self._join(group)
        if group:
            yield self._join(group)

    def run_each(self, run: Run, feeds: Iterable[Feed]) -> Iterator[dict[str, Any]]:
        """Yield the outputs for each of `feeds`, in order."""
        for feed, count in self.joined(feeds):
            outputs = run(feed)
            axes = self.axes if count > 1 else {}
            parts = {
                name: np.array_split(outputs[name], count, axis) for name, axis in axes.items()
            }
            for index in range(count):
                yield outputs | {name: pieces[index] for name, pieces in parts.items()}

    def _can_join(self, first: Feed, other: Feed) -> bool:
        return all(
            values.shape == other[name].shape and len(values) == 1
            if name in self.inputs
            else np.array_equal(values, other[name])
            for name, values in first.items()
        )

    def _join(self, group: list[Feed]) -> tuple[Feed, int]:
        feeds = group.copy()
        group.clear()
        batched = self.inputs if len(feeds) > 1 else ()
        joined = {name: np.concatenate([feed[name] for feed in feeds]) for name in batched}
        return feeds[0] | joined, len(feeds)
