"""A greedy decode by the reference, which any runner repeats with caches of its own."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import onnx_graphsurgeon as gs

from castguard.base.errors import GraphError
from castguard.base.formats.report import DecodeRow
from castguard.base.text import counted, one_line
from castguard.data.rollout import Decoder
from castguard.data.samples import Samples
from castguard.runtime.batching import Feed, Run
from castguard.runtime.session import Session
from castguard.verify.compare import Comparator, Verdict
from castguard.verify.eval_set import EvalSet, record_rollout
from castguard.verify.streams import Stream

_MOST_ADDED_STEPS = 4


@dataclass(frozen=True)
class DecodeVerdict(Verdict):
    row: DecodeRow = field(kw_only=True)


@dataclass(frozen=True, eq=False)
class Decode(EvalSet):
    """A decode in which each step gets the reference's token, whatever the runner chose."""

    decoder: Decoder = field(kw_only=True)
    # The reference's choice at each step, for each row of the batch.
    chosen: Sequence[list[int]] = field(kw_only=True)

    def results(self, run: Run) -> Iterator[dict[str, Any]]:
        carried = Feed()
        for feed in self.feeds():
            outputs = run(feed | carried)
            carried |= self.decoder.next_state(feed, outputs)
            yield outputs


def judge(comparator: Comparator, eval_set: EvalSet, run: Run) -> Verdict:
    """Return the comparator's verdict. For a decode, it also counts the tokens that agree."""
    if isinstance(eval_set, Stream):
        return eval_set.judged(comparator, run)
    if not isinstance(eval_set, Decode):
        return comparator.compare(eval_set, run)
    decoder, steps, row = eval_set.decoder, enumerate(eval_set.chosen), DecodeRow()

    def counting(feed: Feed) -> dict[str, Any]:
        outputs, (step, chosen) = run(feed), next(steps)
        pairs = zip(chosen, decoder.choices(outputs).flat, strict=False)
        for place, (wanted, got) in enumerate(pairs):
            row.tokens += 1
            row.agreeing += int(wanted == got)
            if wanted != got and row.first_difference is None:
                logits = decoder.last_logits(eval_set.expected.get(step))[place]
                row.first_difference, row.lead = step, float(logits[wanted] - logits[got])
        row.longest_cache = decoder.cached(feed) + decoder.new(feed)
        return outputs

    return DecodeVerdict(**vars(comparator.compare(eval_set, counting)), row=row)


def with_both_branches(
    decoder: Decoder, samples: Samples, graph: gs.Graph, read: Callable[[list[Feed]], Samples]
) -> Samples:
    """If a merged decoder's data is all prompts, add steps, so that its cached branch is seen."""
    if decoder.branch is None or any(map(decoder.cached, samples)):
        return samples
    run, prompts = Session(graph).run, itertools.islice(samples, _MOST_ADDED_STEPS)
    try:
        steps = read([decoder.next_feed(feed, run(feed)) for feed in prompts])
    except ValueError:  # The decode warns of it.
        return samples
    description = f"{samples.description}, and the next step of {len(steps)}"
    places, digests = [*samples.places, *steps.places], [*samples.digests, *steps.digests]
    joined = replace(samples, places=places, digests=digests)
    return replace(joined, description=description, derived=len(steps))


def record_decode(
    decoder: Decoder, samples: Samples, steps: int, most: int | None, run: Run, scratch: Path
) -> tuple[Decode | None, list[str]]:
    """Decode `steps` tokens, or up to `most` in all, after the sample with the shortest cache.

    Also returns warnings. There is no decode if the model does not take its own caches back.
    """
    first = min(samples, key=decoder.cached)
    chosen: list[list[int]] = []
    warnings = []

    def decoded() -> Iterator[tuple[Feed, dict[str, Any]]]:
        try:
            for feed, outputs in itertools.islice(decoder.steps(first, run), steps + 1):
                chosen.append(decoder.choices(outputs).ravel().tolist())
                yield feed, outputs
                if decoder.cached(feed) + decoder.new(feed) == most:
                    return
        except (GraphError, ValueError) as error:
            done = counted(max(len(chosen) - 1, 0), "step")
            problem = one_line(error)
            warnings.append(f"The FP32 model stops after {done} of a greedy decode: {problem}")

    stored = replace(
        record_rollout("decode step", decoder, decoded(), scratch), state=decoder.caches
    )
    decode = Decode(**vars(stored), decoder=decoder, chosen=chosen)
    return (decode if len(chosen) > 1 else None), warnings
