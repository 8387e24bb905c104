"""Judge a model whose outputs are fed back: a greedy decode, or a stream that carries state."""

import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np
import onnx_graphsurgeon as gs

from castguard.analysis.state import find_updates
from castguard.base.errors import GraphError
from castguard.base.formats.report import DecodeRow
from castguard.base.text import counted, one_line
from castguard.data.rollout import Decoder, StateRollout
from castguard.data.samples import Samples
from castguard.runtime.batching import Feed, Run
from castguard.runtime.session import Session
from castguard.verify.compare import Comparator, Verdict
from castguard.verify.error import energy
from castguard.verify.eval_set import EvalSet, record_rollout

_MOST_ADDED_STEPS = 4
# The assumed length of a stream, in steps. Sums and counters start at a quarter of that.
_LIFE = 2**14
# An error rises if two doublings of the steps add this much, and steadily if each of them does.
_GROWTH, _FEWEST_STEPS = 1.2, 16


def judge(comparator: Comparator, eval_set: EvalSet, run: Run) -> Verdict:
    """Return the verdict on any set, be it of samples or of steps."""
    if isinstance(eval_set, Decode | Stream):
        return eval_set.judged(comparator, run)
    return comparator.compare(eval_set, run)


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

    def judged(self, comparator: Comparator, run: Run) -> Verdict:
        """Return the verdict, with a count of the tokens that agree."""
        decoder, steps, row = self.decoder, enumerate(self.chosen), DecodeRow()

        def counting(feed: Feed) -> dict[str, Any]:
            outputs, (step, chosen) = run(feed), next(steps)
            pairs = zip(chosen, decoder.choices(outputs).flat, strict=False)
            for place, (wanted, got) in enumerate(pairs):
                row.tokens += 1
                row.agreeing += int(wanted == got)
                if wanted != got and row.first_difference is None:
                    logits = decoder.last_logits(self.expected.get(step))[place]
                    row.first_difference, row.lead = step, float(logits[wanted] - logits[got])
            row.longest_cache = decoder.cached(feed) + decoder.new(feed)
            return outputs

        return replace(comparator.compare(self, counting), decode=row)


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

    stored = record_rollout("decode step", decoder, decoded(), scratch)
    decode = Decode(**vars(replace(stored, state=decoder.caches)), decoder=decoder, chosen=chosen)
    return (decode if len(chosen) > 1 else None), warnings


@dataclass(frozen=True, eq=False)
class Stream(EvalSet):
    """Steps that carry a state, and of which more are judged for as long as the error grows."""

    steps: int = field(kw_only=True)
    # Returns the same stream with so many steps, unless that is too costly or does not run.
    longer: Callable[[int], EvalSet | None] = field(kw_only=True)

    def judged(self, comparator: Comparator, run: Run) -> Verdict:
        """Return the verdict on these steps, and on more while they could end over the budget."""
        verdict = latest = comparator.compare(self, run)
        while latest.passed and len(verdict.sample_ratios) > self.steps:
            steps = len(latest.sample_ratios) - 1
            trends = {name: _trend(each) for name, each in latest.by_output.items()}
            if not any(rises for rises, _ in trends.values()):
                break
            if (longer := self.longer(4 * steps)) is not None:
                latest = comparator.compare(longer, run)
                continue
            ratio, name = max((at_the_end, name) for name, (_, at_the_end) in trends.items())
            if ratio <= 1:
                break
            detail = f"its error still grows at step {steps:,}, and would reach"
            detail += f" {ratio:.2g} times its limit by step {_LIFE:,}"
            failed = partial(replace, budget_ratio=ratio, detail=detail, worst_sample=steps)
            outputs = [failed(o) if o.name == name else o for o in latest.outputs]
            latest = replace(latest, outputs=outputs)
        if latest is verdict:
            return verdict
        # The last of these steps takes the budget ratio of all later ones.
        outputs = [replace(o, worst_sample=min(o.worst_sample, self.steps)) for o in latest.outputs]
        return Verdict(outputs, [*verdict.sample_ratios[:-1], latest.budget_ratio])


def _trend(ratios: Sequence[float]) -> tuple[bool, float]:
    """Return whether an error may be on its way over the budget, and where a steady one ends."""
    if (steps := len(ratios)) < _FEWEST_STEPS:
        return False, 0.0
    early, middle, late = (float(np.mean(ratios[steps // (2 * n) : steps // n])) for n in (4, 2, 1))
    rises = late > _GROWTH * early and late * _LIFE / steps > 1
    growth = min(middle / early, late / middle, 2) if early and middle else 0
    return rises, late * (_LIFE / steps) ** math.log2(growth) if growth >= _GROWTH else 0.0


def record_stream(
    graph: gs.Graph,
    samples: Samples,
    state: Mapping[str, str],
    steps: int,
    most_steps: float,
    scratch: Path,
) -> EvalSet:
    """Run a sample with a well-filled state and `steps` steps, or later up to `most_steps`.

    Raises GraphError if the model does not take its state back.
    """
    run, names = Session(graph).run, state.values()
    filled = (feed for feed in samples if all(feed[name].size for name in names))
    first = next(filled, None) or next(iter(samples))

    def record(start: Feed, count: int) -> EvalSet:
        endless = itertools.chain.from_iterable(itertools.repeat(samples))
        rollout = StateRollout(samples.inputs, state, itertools.islice(endless, 1, None))
        taken = itertools.islice(rollout.steps(start, run), count + 1)
        return replace(record_rollout("fed-back step", rollout, taken, scratch), state=state)

    results = run(first)
    is_fixed = all(results[output].shape == first[name].shape for output, name in state.items())
    if is_fixed:
        first = max(samples, key=lambda feed: sum(energy(feed[name]) for name in names))
        results = run(first)
    sums = {each.names for each in find_updates(graph) if each.is_sum}
    pairs = [pair for pair in state.items() if pair in sums and is_fixed]
    aged = {n: np.asarray(first[n] + _LIFE // 4 * (results[o] - first[n])) for o, n in pairs}
    try:
        start, recorded = first | aged, record(first | aged, steps)
    except GraphError:  # A counter may be an index into a short table.
        start, recorded = first, record(first, steps)

    @cache
    def longer(count: int) -> EvalSet | None:
        try:
            return record(start, count) if count <= min(most_steps, _LIFE // 8) else None
        except GraphError:
            return None

    # A cache that grows only keeps its errors, and does not add them up.
    return Stream(**vars(recorded), steps=steps, longer=longer) if is_fixed else recorded
