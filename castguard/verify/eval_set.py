"""Samples with the reference's outputs for them, against which any runner can be judged."""

import itertools
import pickle
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from castguard.base.pace import paced
from castguard.data.rollout import next_feed
from castguard.data.samples import Samples
from castguard.runtime.batching import Batching, Feed, Run


class DiskCache:
    """Values kept in a private temporary folder, so that memory does not grow with the samples."""

    def __init__(self, scratch: Path) -> None:
        self._folder = Path(tempfile.mkdtemp(dir=scratch))

    def put(self, index: int, values: Mapping[str, Any]) -> None:
        with (self._folder / str(index)).open("wb") as file:
            pickle.dump(values, file, pickle.HIGHEST_PROTOCOL)

    def get(self, index: int) -> dict[str, Any]:
        with (self._folder / str(index)).open("rb") as file:
            values: dict[str, Any] = pickle.load(file)
        return values


@dataclass(frozen=True, eq=False)
class EvalSet:
    """With `state`, the samples are consecutive steps, and a runner gets its own state back."""

    unit: str
    indices: Sequence[int]
    read_feeds: Callable[[Sequence[int]], Iterable[Feed]]
    expected: DiskCache
    state: Mapping[str, str] = field(default_factory=dict)
    batching: Batching = field(default_factory=Batching)

    def feeds(self) -> Iterator[Feed]:
        return iter(self.read_feeds(self.indices))

    def subset(self, indices: Iterable[int]) -> "EvalSet":
        chosen = sorted(indices)
        return replace(self, indices=range(chosen[-1] + 1) if self.state else chosen)

    def results(self, run: Run) -> Iterator[dict[str, Any]]:
        """A runner's outputs for each sample."""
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


def record_steps(
    samples: Samples, state: Mapping[str, str], steps: int, run: Run, scratch: Path
) -> EvalSet:
    """Run one sample, with state in it if any has some, and `steps` fed-back steps after it."""
    feeds, expected = DiskCache(scratch), DiskCache(scratch)
    filled = (feed for feed in samples if all(feed[name].size for name in state.values()))
    feed = next(filled, None) or next(iter(samples))
    others = itertools.chain.from_iterable(itertools.repeat(samples))
    for step, fresh in zip(range(steps + 1), itertools.islice(others, 1, None), strict=False):
        outputs = run(feed)
        feeds.put(step, feed)
        expected.put(step, outputs)
        feed = next_feed(samples.inputs, state, feed, outputs, fresh)
    return EvalSet(
        "fed-back step", range(steps + 1), lambda chosen: map(feeds.get, chosen), expected, state
    )
