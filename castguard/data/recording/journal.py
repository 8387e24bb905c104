"""Store one process's feeds for one model. The files are complete after each call."""

from __future__ import annotations

import hashlib
import json
import random
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from .selection import Sample, choose

JOURNAL, CALLS, MODEL = "journal.json", "calls", "model.onnx"
_MOST_WARNINGS = 5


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
