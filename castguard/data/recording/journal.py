"""Keep a bounded, varied set of one process's feeds for a model, complete after each call."""

from __future__ import annotations

import hashlib
import json
import random
import time
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

JOURNAL, CALLS, MODEL = "journal.json", "calls", "model.onnx"
_MOST_WARNINGS = 5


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


def stamp_of(path: Path) -> str:
    """Return text that changes when the file does."""
    try:
        status = path.stat()
    except OSError:
        return ""
    return f"{status.st_size} {status.st_mtime_ns}"


class Journal:
    """The feeds kept for a model, which is the path that the application opened, or its bytes."""

    def __init__(self, folder: Path, model: Path | bytes, most: int, most_bytes: float) -> None:
        self._folder, self._bounds = folder, (most, most_bytes)
        self._samples: list[Sample] = []
        self._warnings: list[str] = []
        # The application's own random numbers must not change.
        self._lots = random.Random(0)
        self._about: dict[str, Any] = {"opened": time.time(), "model": None, "stamp": ""}
        folder.mkdir(parents=True)
        if isinstance(model, Path):
            self._about.update(model=str(model), stamp=stamp_of(model))
        else:
            (folder / MODEL).write_bytes(model)
        (folder / CALLS).touch()
        self._write()

    def count_call(self) -> None:
        # The count is the file's size, which costs less than a new journal.
        with (self._folder / CALLS).open("ab") as file:
            file.write(b".")

    def offer(self, feed: Mapping[str, np.ndarray[Any, Any]]) -> None:
        """Keep `feed` if it is new and the selection takes it."""
        sample = Sample(
            {name: list(values.shape) for name, values in feed.items()},
            {name: _peak(v) for name, v in feed.items() if "float" in v.dtype.name and v.size},
            sum(values.nbytes for values in feed.values()),
            time.time(),
            self._lots.random(),
        )
        chosen = choose([*self._samples, sample], *self._bounds)
        if sample not in chosen:
            return
        sample.files = {name: f"{_digest(values)}.npy" for name, values in feed.items()}
        if any(other.files == sample.files for other in self._samples):
            return
        saved = self._files()
        for name, file in sample.files.items():
            if file not in saved:
                np.save(self._folder / file, np.asarray(feed[name], order="C"), allow_pickle=False)
                saved.add(file)
        self._samples = chosen
        self._write()
        for file in saved - self._files():
            (self._folder / file).unlink()

    def warn(self, text: str) -> None:
        if text not in self._warnings and len(self._warnings) < _MOST_WARNINGS:
            self._warnings.append(text)
            self._write()

    def _files(self) -> set[str]:
        return {file for sample in self._samples for file in sample.files.values()}

    def _write(self) -> None:
        samples = [vars(sample) for sample in self._samples]
        draft = self._folder / f"{JOURNAL}.partial"
        draft.write_text(
            json.dumps({**self._about, "samples": samples, "warnings": self._warnings})
        )
        draft.replace(self._folder / JOURNAL)


def _peak(values: np.ndarray[Any, Any]) -> float:
    # These skip NaN, and raise no warning in the application's output.
    with np.errstate(all="ignore"):
        ends = np.fmin.reduce(values, axis=None), np.fmax.reduce(values, axis=None)
    return max((abs(float(end)) for end in ends if end == end), default=0.0)


def _digest(values: np.ndarray[Any, Any]) -> str:
    digest = hashlib.sha256(f"{values.dtype}{values.shape}".encode())
    digest.update(np.ascontiguousarray(values).reshape(-1).view(np.uint8).data)
    return digest.hexdigest()[:24]
