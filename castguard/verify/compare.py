"""Judge a stream of candidate outputs against the reference's, one sample at a time.

An output is judged by the budgets that the user stated for it, else by its task, else as a tensor.
Its task is chosen from the graph and the data, and never from a name.
"""

import itertools
import logging
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import onnx_graphsurgeon as gs

from castguard.analysis.meaning import PartMaps, as_array
from castguard.base import dtypes
from castguard.base.errors import InputError
from castguard.base.formats.report import DecodeRow
from castguard.base.options import DEFAULT_MAX_ERROR, Options
from castguard.base.patterns import select
from castguard.graph import ir
from castguard.runtime.batching import Run
from castguard.verify.criteria import Criterion, MaxError
from castguard.verify.error import is_float_array, is_numeric
from castguard.verify.eval_set import EvalSet
from castguard.verify.meters import (
    Meter,
    Outputs,
    OutputVerdict,
    StatedMeter,
    TensorMeter,
    Tolerances,
)
from castguard.verify.near_ties import Flips, NearTies
from castguard.verify.scales import Scales
from castguard.verify.selections import Selections
from castguard.verify.tasks.base import Evidence, Task, TaskMeter, TooLittleData
from castguard.verify.tasks.choices import Classify, Ctc, Tokens
from castguard.verify.tasks.detect import Detect
from castguard.verify.tasks.segment import Segment
from castguard.verify.tasks.signals import Audio, Embed

log = logging.getLogger(__name__)

# Tasks are chosen from as many samples as these allow, spread over the data.
_MOST_EXAMPLES, _EXAMPLE_BYTES = 64, 2**26
# A decoder's caches are read only through its tokens, so they get this many times the budget.
_CARRIED_FACTOR = 10
# Beside a pooled task that is in doubt, the worst sample as a tensor may use so many budgets.
_POOLED_FACTOR = 3
# After this many failed samples, near-ties are no longer looked for, since that takes reruns.
_ENOUGH_MISSES = 32
# Tasks are tried in this order, the more particular first.
_TASKS: tuple[type[Task], ...] = (Detect, Tokens, Segment, Ctc, Classify, Audio, Embed)


@dataclass(frozen=True)
class Verdict:
    outputs: list[OutputVerdict]
    # The budget ratio of each sample, in the order of arrival.
    sample_ratios: list[float]
    # The same for each output alone.
    by_output: Mapping[str, list[float]] = field(default_factory=dict)
    decode: DecodeRow | None = None

    @property
    def worst(self) -> OutputVerdict:
        return max(self.outputs, key=lambda o: (o.budget_ratio, bool(o.detail), o.error))

    @property
    def budget_ratio(self) -> float:
        return self.worst.budget_ratio

    @property
    def error(self) -> float:
        return max(output.error for output in self.outputs)

    @property
    def passed(self) -> bool:
        return self.budget_ratio <= 1

    def has_margin(self, margin: float) -> bool:
        """Whether each output uses at most `margin` of its budget. A task's limits include one."""
        return all(each.budget_ratio <= (1 if each.task else margin) for each in self.outputs)


class Comparator:
    """Judges outputs as the options ask. Raises InputError for an option that names no output."""

    def __init__(self, graph: gs.Graph, options: Options, limits: Tolerances | None = None) -> None:
        """`limits` are the default budget, if not that of the options' precision."""
        self.tolerances = limits or Tolerances(DEFAULT_MAX_ERROR[options.precision])
        self._inner = ir.notes_of(graph).inner_outputs
        every = list(dict.fromkeys(t.name for t in graph.outputs if t.name not in self._inner))
        ignored = select(options.ignore_output, every, "--ignore-output", "output")
        if not (names := [name for name in every if name not in ignored]):
            raise InputError("--ignore-output leaves no output to judge", "Keep at least one.")
        exact = {t.name for t in graph.outputs if t.dtype in {*dtypes.INTEGERS, dtypes.BOOL}}
        limit = [] if options.max_error is None else [MaxError(options.max_error)]
        stated = [*limit, *options.criteria]
        self.criteria: dict[str, list[Criterion]] = {name: [] for name in names}
        for criterion in sorted(stated, key=lambda c: c.output is not None):
            # An integer output must match exactly, unless a criterion names it.
            chosen = [name for name in names if name not in exact]
            if criterion.output is not None:
                chosen = select([criterion.output], names, "a criterion", "output")
            for name in chosen:
                # One that names its output replaces those of its type that name none.
                replaced = (type(criterion), None) if criterion.output is not None else None
                others = [c for c in self.criteria[name] if (type(c), c.output) != replaced]
                self.criteria[name] = [*others, criterion]
        # Other criteria and tasks were stated with the real outputs in mind.
        general = [c for c in stated if isinstance(c, MaxError) and not c.output]
        self.criteria |= {name: [*general[-1:]] for name in self._inner}
        # Under a stated budget, integers must match exactly.
        self._exact = exact if stated else set()
        self.default, self.options = MaxError(self.tolerances.error), options
        # By output. A task for some outputs comes before one for all.
        self._stated_tasks: dict[str, str] = {}
        for pattern, _, task in sorted((t.rpartition("=") for t in options.task), reverse=True):
            for name in select([pattern], names, "--task", "output") if pattern else names:
                self._stated_tasks.setdefault(name, task)
        self._selections = Selections(graph)
        # What the user should know about how the outputs are judged.
        self.notes: list[str] = []

    @property
    def tightest_error(self) -> float:
        every = (criterion for criteria in self.criteria.values() for criterion in criteria)
        return min((c.limit for c in every if isinstance(c, MaxError)), default=self.default.limit)

    def learn_outputs(
        self, reference: gs.Graph, eval_sets: Sequence[EvalSet], caches: Collection[str] = ()
    ) -> None:
        """Learn the outputs' parts, sizes and tasks. Only sizes are taken from the later sets."""
        data, limits, asked = eval_sets[0], self.tolerances, self._stated_tasks
        judged = {name for name, stated in self.criteria.items() if not stated or name in asked}
        self._maps, self.notes = PartMaps(reference, judged), []
        self._scales, examples = Scales(self._maps, eval_sets), _examples(data)
        has_tasks = asked or self.options.metric is None
        self.tasks = [*self._fitting_tasks(reference, data, examples, caches)] if has_tasks else []
        self._near_ties = NearTies(reference, data, self._selections, limits)
        # By output that is judged as a tensor: its limit, or None if that does not decide.
        factors = {name: task.tensor_factor for task in self.tasks for name in task.outputs}
        if any(task.name == "tokens" for task in self.tasks):
            factors |= dict.fromkeys(caches, _CARRIED_FACTOR)
        self._limits: dict[str, float | None] = {}
        for name in (name for name, stated in self.criteria.items() if not stated):
            is_asked = asked.get(name) == "tensor" or self.options.metric is None
            factor = factors.get(name, 1) if is_asked else None
            is_probability = name not in caches and self._maps.meanings[name].is_probability
            if factor and limits.is_pooled and name in factors and name not in caches:
                factor = None if is_probability else max(factor, _POOLED_FACTOR)
            elif factor and is_probability:
                factor = 1
            self._limits[name] = factor and factor * self.default.limit
        first = examples[data.indices[0]]
        inexact = {name for name in self._limits.keys() - self._exact if is_numeric(first[name])}
        self._may_flip = [name for name in self._near_ties.decided if name in inexact]
        labels = {name for task in self.tasks if task.has_labels for name in task.outputs}
        self._lists = [task for task in self.tasks if isinstance(task, Detect) and task.selection]
        rows = {name for task in self._lists for name in task.followers}
        self._flipping = [
            n for n in self._may_flip if (self._limits[n] or n in labels) and n not in rows
        ]
        for name in (name for name, limit in self._limits.items() if limit and name not in caches):
            arrays = {index: each[name] for index, each in examples.items()}
            has_level = not self._maps.meanings[name].is_probability
            if has_level and all(map(is_float_array, arrays.values())):
                self._scales.add_level(reference, name, arrays)

    def _fitting_tasks(
        self, graph: gs.Graph, data: EvalSet, examples: Mapping[int, Outputs], caches: Iterable[str]
    ) -> Iterator[Task]:
        """Yield a task for each output that suits one, the stated first. Fallbacks get a note."""
        first = examples[data.indices[0]]
        names = [name for name in self._maps.meanings if is_numeric(first[name])]
        # The first example shows the layout, which an empty output would not.
        order = sorted(examples, key=lambda i: sum(not examples[i][name].size for name in names))
        outputs, feed = [examples[index] for index in order], data.feed(order[0])
        evidence = Evidence(graph, self._maps, outputs, feed, self._selections, self.tolerances)
        barred = {*caches, *(self._exact if any(self.criteria.values()) else ())}
        free = [name for name in names if not self.criteria[name] and name not in barred]
        stated = {name: task for name, task in self._stated_tasks.items() if name in names}
        taken = {name for name in stated if stated[name] == "tensor"}
        for is_stated, kind in itertools.product((True, False), _TASKS):
            offered = [name for name in stated if stated[name] == kind.name] if is_stated else free
            before = len(taken)
            for name in (name for name in offered if name not in taken):
                left = [other for other in dict.fromkeys([*offered, *free]) if other not in taken]
                try:
                    task = kind.fit(name, replace(evidence, free=left), is_stated)
                except TooLittleData as why:
                    taken.add(name)
                    self.notes.append(f"{name!r} is judged as a tensor, not by {kind.name}: {why}.")
                    continue
                if task is not None:
                    log.info("%s is judged by %s", ", ".join(task.outputs), task.name)
                    taken.update(task.outputs)
                    yield task
            if is_stated and offered and len(taken) == before:
                shapes = (f"{name!r} is {list(outputs[0][name].shape)}" for name in offered[:4])
                cause = f"--task {kind.name} suits no output ({', '.join(shapes)})"
                raise InputError(cause, "Name another task, or state a budget such as --max-error.")

    def compare(self, eval_set: EvalSet, run: Run) -> Verdict:
        """Run the candidate on each sample of the set, and judge its outputs."""
        return self.compare_outputs(eval_set, eval_set.results(run))

    def compare_outputs(self, eval_set: EvalSet, results: Iterable[Outputs]) -> Verdict:
        meters, ratios = self._meters(eval_set), {name: list[float]() for name in self.criteria}
        reordered: set[str] = set()
        flips, misses = dict.fromkeys(self._flipping, Flips()), 0
        for index, outputs in zip(eval_set.indices, results, strict=True):
            expected = eval_set.expected.get(index)
            # The model that ships lacks them.
            inner = {name: expected[name] for name in self._inner}
            matched, moved = self._selections.match(expected, {**inner, **outputs})
            # A task that matches its own rows needs the reruns only where that fails.
            failing = (t for t in self._lists if not t.passes(expected, matched))
            rows = [n for task in failing for n in task.followers if n in self._may_flip]
            names = [*self._flipping, *rows] if misses < _ENOUGH_MISSES else []
            undone, more = self._near_ties.undone(names, eval_set, index, expected, matched)
            for task in self._lists:
                aligned = task.aligned(expected, matched | undone).items()
                undone |= {name: each for name, each in aligned if not self.criteria.get(name)}
            flips |= {name: flips.get(name, Flips()).joined(each) for name, each in more.items()}
            reordered |= moved
            shares = {name: each.ratio for name, each in more.items()}
            for meter in meters:
                ratio = meter.add(index, expected, matched | undone, matched)
                shares |= {name: max(ratio, shares.get(name, 0)) for name in meter.names}
            for name, ratio in shares.items():
                ratios[name].append(ratio)
            misses += bool(more) and max(shares.values()) > 1
            # The next sample's run needs the memory.
            del expected, inner, matched, undone
        found = [verdict for meter in meters for verdict in meter.verdicts()]
        failed = {verdict.name for verdict in found if not verdict.passed}
        for name in (name for name, each in flips.items() if name in failed or each.flipped):
            found.append(self._near_ties.verdict(name, flips[name], name in failed))
        verdicts = [_merged(name, found, name in reordered) for name in self.criteria]
        return Verdict(verdicts, list(map(max, zip(*ratios.values(), strict=True))), ratios)

    def _meters(self, data: EvalSet) -> list[Meter]:
        meters: list[Meter] = [TaskMeter(task, data) for task in self.tasks]
        for name, criteria in self.criteria.items():
            if criteria:
                meters.append(StatedMeter(name, criteria, data))
            else:
                scale = self._scales.of(data, name)
                meters.append(TensorMeter(name, data, self._maps, scale, self._limits[name]))
        return meters


def _examples(data: EvalSet) -> dict[int, Outputs]:
    """Return the outputs for some samples that are spread over the data, by their index."""
    first, indices = data.expected.get(data.indices[0]), np.array(data.indices)
    size = sum(as_array(values).nbytes for values in first.values()) or 1
    count = min(max(_EXAMPLE_BYTES // size, 1), _MOST_EXAMPLES, len(indices))
    others = indices[np.linspace(0, len(indices) - 1, count).astype(int)[1:]].tolist()
    return {data.indices[0]: first} | {index: data.expected.get(index) for index in others}


def _merged(name: str, found: list[OutputVerdict], is_reordered: bool) -> OutputVerdict:
    """Merge one output's verdicts, of which a task's comes first."""
    verdicts = [verdict for verdict in found if verdict.name == name]
    worst, task = max(verdicts, key=lambda each: each.budget_ratio), verdicts[0]
    details = dict.fromkeys(each.detail for each in verdicts if each.detail)
    detail = "; ".join(each for each in details if each != "equal" or len(details) == 1)
    if is_reordered and task.task is None:
        detail += ", matched as a set since rows changed places"
    error = max(each.error for each in verdicts)
    merged = replace(worst, error=error, is_finite=all(each.is_finite for each in verdicts))
    figure = "; ".join(each.figure for each in verdicts if each.figure)
    return replace(merged, detail=detail, task=task.task, figure=figure, too_few=task.too_few)
