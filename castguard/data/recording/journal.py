"""Keep a bounded, varied set of one process's feeds for a model, complete after each call.

A feed is one file: a line of JSON, and then the bytes of its arrays. That is cheap to write while
the application waits.
"""

from __future__ import annotations

import itertools
import json
import os
import random
import time
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

JOURNAL, CALLS, MODEL, FEED = "journal.json", "calls", "model.onnx", ".feed"
_DRAFT = "partial"
_MOST_WARNINGS = 5
_NO_AXES = (0,) * 8
# No measurement has magnitudes beyond this and below its inverse in one array.
_ABSURD = 1e15


class Unreadable(Exception):
    """A feed cannot be saved. The message completes "Some feeds were left out, because"."""


class Sample:
    """What is known of one feed. It has an entry for each input of the model, given or not."""

    file: Path

    def __init__(
        self, inputs: Sequence[Sequence[Any]], peaks: Sequence[float], time: float, lot: float
    ) -> None:
        # The name, type, shape and bytes of each input, and each float's greatest magnitude.
        self.inputs, self.peaks, self.time = inputs, np.array(peaks), time
        # A random draw. Keeping the least gives a fair sample, also when streams are merged.
        self.lot = lot
        self.lengths = np.array([n for _, _, shape, _ in inputs for n in (*shape, *_NO_AXES)[:8]])
        self.shapes = self.lengths.tobytes()
        self.bytes = sum(size for _, _, _, size in inputs)

    @classmethod
    def open(cls, path: Path) -> Sample:
        with path.open("rb") as file:
            sample = cls(*json.loads(file.readline()))
        sample.file = path
        return sample

    def holds(self, parts: Iterable[bytes]) -> bool:
        with self.file.open("rb") as file:
            file.readline()
            return all(file.read(len(part)) == part for part in parts)

    def arrays(self) -> dict[str, np.ndarray[Any, Any]]:
        with self.file.open("rb") as file:
            file.readline()
            return {
                name: np.frombuffer(file.read(size), kind).reshape(shape)
                for name, kind, shape, size in self.inputs
                if kind
            }


def choose(samples: Iterable[Sample], most: int, most_bytes: float) -> list[Sample]:
    """Return at most `most` samples within `most_bytes`, in order. The largest is always kept.

    Next come the longest along each axis, then the shortest and those of the largest magnitude,
    and then a random draw that takes each shape in turn.
    """
    drawn = sorted(samples, key=lambda sample: (sample.lot, sample.time))
    if not drawn:
        return []

    def first_at(rows: np.ndarray[Any, Any]) -> list[Sample]:
        return [drawn[row] for row in dict.fromkeys(rows.tolist())]

    lengths, peaks = np.array([s.lengths for s in drawn]), np.array([s.peaks for s in drawn])
    lengths, peaks = lengths[:, (lengths != lengths[0]).any(0)], peaks[:, peaks.any(0)]
    longest = [max(drawn, key=lambda sample: sample.bytes), *first_at(lengths.argmax(0))]
    # A decoder has dozens of caches, whose extremes must leave room for ordinary feeds.
    others = first_at(np.concatenate([lengths.argmin(0), peaks.argmax(0)]))[: most // 2]
    seen: Counter[bytes] = Counter()
    turns = {}
    for sample in dict.fromkeys([*longest, *others, *drawn]):
        turns[sample] = seen[sample.shapes]
        seen[sample.shapes] += 1
    kept: list[Sample] = []
    for sample in dict.fromkeys([*longest, *others, *sorted(drawn, key=turns.__getitem__)]):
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
    """The feeds kept for a model, which is the path that the application opened, or its bytes.

    `weights` is the folder in which a model from memory has its external weights.
    """

    def __init__(
        self, folder: Path, model: Path | bytes, weights: str, most: int, most_bytes: float
    ) -> None:
        self._folder, self._bounds = folder, (most, most_bytes)
        # Each with a hash of some of its bytes.
        self._samples: dict[Sample, int] = {}
        # The application's own random numbers must not change.
        self._lots = random.Random(0)
        self._about: dict[str, Any] = {"opened": time.time(), "weights": weights, "warnings": []}
        # Not its parents: once the recording has ended, nothing may be written.
        folder.mkdir(0o700)
        if isinstance(model, Path):
            self._about.update(model=str(model), stamp=stamp_of(model))
        else:
            self._write(MODEL, model)
        self._write(CALLS)
        self._write(JOURNAL, json.dumps(self._about).encode())

    def count_call(self) -> None:
        # The count is the file's size, which costs less than a new journal.
        with _open_private(self._folder / CALLS, "ab") as file:
            file.write(b".")

    def offer(self, feed: Mapping[str, np.ndarray[Any, Any] | None]) -> None:
        """Keep `feed` if it is new and the selection takes it. None stands for a default."""
        inputs = [
            (name, "", (), 0) if v is None else (name, _type_code(v.dtype), v.shape, v.nbytes)
            for name, v in feed.items()
        ]
        fields = inputs, list(map(_peak, feed.values())), time.time(), self._lots.random()
        sample = Sample(*fields)
        chosen = choose([*self._samples, sample], *self._bounds)
        if sample not in chosen:
            return
        parts = [values.tobytes() for values in feed.values() if values is not None]
        mark = hash((sample.shapes, *fields[1], *[part[:: len(part) >> 6 | 1] for part in parts]))
        if any(other.holds(parts) for other, its in self._samples.items() if its == mark):
            return
        # Only magnitudes unlike those so far are worth a closer look.
        usual = np.max([np.zeros(len(feed)), *(other.peaks for other in self._samples)], axis=0)
        is_odd = (sample.peaks / 2 > usual) | ((sample.peaks > 0) & (sample.peaks < 1 / _ABSURD))
        for name, values in itertools.compress(feed.items(), is_odd):
            if values is not None and _is_uninitialised(values):
                raise Unreadable(f"{name!r} held uninitialised memory, as in a warm-up")
        for dropped in self._samples.keys() - chosen:
            del self._samples[dropped]
            # Writing over a file costs less than writing a new one.
            dropped.file.replace(self._folder / _DRAFT)
        sample.file = self._write(f"{sample.lot}{FEED}", f"{json.dumps(fields)}\n".encode(), *parts)
        self._samples[sample] = mark

    def warn(self, text: str) -> None:
        warnings = self._about["warnings"]
        if text not in warnings and len(warnings) < _MOST_WARNINGS:
            warnings.append(text)
            self._write(JOURNAL, json.dumps(self._about).encode())

    def _write(self, name: str, *parts: bytes) -> Path:
        with _open_private(draft := self._folder / _DRAFT, "wb") as file:
            file.write(b"".join(parts))
            file.truncate()
        return draft.replace(self._folder / name)


def _open_private(path: Path, mode: str) -> Any:
    return open(path, mode, opener=lambda name, flags: os.open(name, flags & ~os.O_TRUNC, 0o600))


def _type_code(dtype: np.dtype[Any]) -> str:
    # NumPy knows the types of ml_dtypes only as raw bytes.
    return f"V{dtype.itemsize}" if dtype.isbuiltin == 2 else dtype.str


def _peak(values: np.ndarray[Any, Any] | None) -> float:
    if values is None or not values.size or "float" not in values.dtype.type.__name__:
        return 0.0
    peak = float(np.fmax.reduce(np.abs(values), axis=None))
    # fmax skips only quiet NaN.
    return peak if peak == peak else _peak(values[values == values])


def _is_uninitialised(values: np.ndarray[Any, Any]) -> bool:
    """Whether floats look like other bytes: pointers, integers, text or noise."""
    nans = values[values != values].view(f"u{values.itemsize}")
    sizes = np.abs(values[np.isfinite(values) & (values != 0)]).astype(np.float64)
    subnormal = sizes < np.finfo(np.float64 if values.itemsize > 4 else np.float32).tiny
    # A mask, or a mark for missing data, has one or two such values, many times over.
    is_wild = np.unique(sizes[sizes > _ABSURD]).size > 2 and sizes.min() < 1 / _ABSURD
    return bool(np.unique(nans).size > 3 or is_wild or subnormal.sum() > sizes.size / 4)
