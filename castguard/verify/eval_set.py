"""Samples with the reference's outputs for them, against which any runner can be judged."""

import pickle
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from castguard.base.pace import paced
from castguard.data.rollout import Rollout
from castguard.data.samples import Samples
from castguard.runtime.batching import Batching, Feed, Run


class DiskCache:
    """Values kept in a private temporary folder, so that memory does not grow with the samples."""

    def __init__(self, scratch: Path) -> None:
        self._folder = Path(tempfile.mkdtemp(dir=scratch))

    def __contains__(self, index: int | str) -> bool:
        return (self._folder / str(index)).exists()

    def put(self, index: int | str, values: Mapping[str, Any]) -> None:
        # Arrays go beside the pickle, since NumPy's memory fills twice as fast as a bytearray's.
        arrays: list[pickle.PickleBuffer] = []
        outline = pickle.dumps(values, pickle.HIGHEST_PROTOCOL, buffer_callback=arrays.append)
        with (self._folder / str(index)).open("wb") as file:
            pickle.dump((outline, [each.raw().nbytes for each in arrays]), file)
            file.writelines(each.raw() for each in arrays)

    def get(self, index: int | str) -> dict[str, Any]:
        with (self._folder / str(index)).open("rb") as file:
            outline, sizes = pickle.load(file)
            arrays = [np.empty(size, np.uint8).data for size in sizes]
            for array in arrays:
                file.readinto(array)
        return dict(pickle.loads(outline, buffers=arrays))


@dataclass(frozen=True, eq=False)
class EvalSet:
    """Feeds and expected outputs. With `state`, they are steps that carry a runner's state."""

    unit: str
    indices: Sequence[int]
    read_feeds: Callable[[Sequence[int]], Iterable[Feed]]
    expected: DiskCache
    state: Mapping[str, str] = field(default_factory=dict)
    batching: Batching = field(default_factory=Batching)
    # For a stress input: small outputs are measured against this share of their usual size.
    least_size: float = 0.0

    def feeds(self) -> Iterator[Feed]:
        return iter(self.read_feeds(self.indices))

    def feed(self, index: int) -> Feed:
        return next(iter(self.read_feeds([index])))

    def subset(self, indices: Iterable[int]) -> "EvalSet":
        chosen = sorted(indices)
        return replace(self, indices=range(chosen[-1] + 1) if self.state else chosen)

    def results(self, run: Run) -> Iterator[dict[str, Any]]:
        """Yield a runner's outputs for each sample."""
        carried: Feed = {}
        results = self.batching.run_each(lambda feed: run(feed | carried), self.feeds())
        for outputs in paced(results, len(self.indices), self.unit):
            carried.update({name: outputs[output] for output, name in self.state.items()})
            yield outputs


def record_samples(unit: str, samples: Samples, run: Run, scratch: Path) -> EvalSet:
    expected = DiskCache(scratch)
    for index, outputs in enumerate(
        paced(samples.batching.run_each(run, samples), len(samples), unit)
    ):
        expected.put(index, outputs)
    return EvalSet(unit, range(len(samples)), samples.subset, expected, batching=samples.batching)


def record_rollout(
    unit: str, rollout: Rollout, steps: Iterable[tuple[Feed, dict[str, Any]]], scratch: Path
) -> EvalSet:
    """Store the feeds and outputs of consecutive steps. The caller sets the result's `state`."""
    changes, expected, known, count = DiskCache(scratch), DiskCache(scratch), Feed(), 0
    for feed, outputs in steps:
        # Inputs that are carried or unchanged are stored once: an encoder's caches are large.
        changes.put(count, {name: v for name, v in feed.items() if v is not known.get(name)})
        expected.put(count, outputs)
        known, count = feed | rollout.next_state(feed, outputs), count + 1

    def read_feeds(indices: Sequence[int]) -> Iterator[Feed]:
        feed = Feed()
        for step in range(max(indices, default=-1) + 1):
            state = rollout.next_state(feed, expected.get(step - 1)) if step else {}
            feed = feed | state | changes.get(step)
            if step in indices:
                yield feed

    return EvalSet(unit, range(count), read_feeds, expected)
