"""Choose a bounded, varied set of feeds from a stream of any length."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field


@dataclass(eq=False)
class Sample:
    """What is known of one feed. Tables are by input name."""

    shapes: dict[str, list[int]]
    # The greatest magnitude of each float input.
    peaks: dict[str, float]
    bytes: int
    time: float
    # A random draw. Keeping the least gives a fair sample, also when streams are merged.
    lot: float
    files: dict[str, str] = field(default_factory=dict)

    def length(self, name: str, axis: int) -> int:
        shape = self.shapes.get(name, [])
        return shape[axis] if axis < len(shape) else 0


def choose(samples: Iterable[Sample], most: int, most_bytes: float) -> list[Sample]:
    """Return at most `most` samples within `most_bytes`, in order. The largest is always kept.

    Next come the longest along each axis, then the shortest and those of the largest magnitude,
    and then a random draw that takes each shape in turn.
    """
    drawn = sorted(samples, key=lambda sample: (sample.lot, sample.time))
    if not drawn:
        return []
    longest, shortest = [max(drawn, key=lambda sample: sample.bytes)], []
    axes = {(n, a): None for s in drawn for n, shape in s.shapes.items() for a in range(len(shape))}
    for name, axis in axes:
        lengths = [sample.length(name, axis) for sample in drawn]
        if min(lengths) < max(lengths):
            longest.append(drawn[lengths.index(max(lengths))])
            shortest.append(drawn[lengths.index(min(lengths))])
    floats = {name: None for sample in drawn for name in sample.peaks}
    peaking = [max(drawn, key=lambda sample: sample.peaks.get(name, 0)) for name in floats]
    # A decoder has dozens of caches, whose extremes must leave room for ordinary feeds.
    extremes = [*longest, *list(dict.fromkeys([*shortest, *peaking]))[: most // 2]]
    seen: Counter[str] = Counter()
    turns = {}
    for sample in dict.fromkeys([*extremes, *drawn]):
        shapes = str(sorted(sample.shapes.items()))
        turns[sample] = seen[shapes]
        seen[shapes] += 1
    kept: list[Sample] = []
    for sample in dict.fromkeys([*extremes, *sorted(drawn, key=turns.__getitem__)]):
        if not kept or (len(kept) < most and sample.bytes <= most_bytes):
            kept.append(sample)
            most_bytes -= sample.bytes
    return sorted(kept, key=lambda sample: sample.time)
