"""Judge a stream of candidate outputs against the reference's, one sample at a time.

An output is judged by the budgets that the user stated for it, else by its task, else as a tensor.
"""

import math
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
import onnx_graphsurgeon as gs

from castguard.base import dtypes
from castguard.base.dtypes import Array
from castguard.base.errors import InputError
from castguard.base.options import Options
from castguard.base.patterns import select
from castguard.base.text import listed
from castguard.runtime.batching import Run
from castguard.verify.criteria import Criterion, MaxError
from castguard.verify.error import energy
from castguard.verify.eval_set import DiskCache, EvalSet
from castguard.verify.meters import (
    Meter,
    Outputs,
    OutputVerdict,
    Scales,
    StatedMeter,
    TensorMeter,
    Tolerances,
)
from castguard.verify.parts import PartMaps, as_array
from castguard.verify.selections import Selections
from castguard.verify.tasks.base import Evidence, Task, TaskMeter
from castguard.verify.tasks.select import choose_tasks

# Tasks are chosen from as many samples as these allow, spread over the data.
_MOST_EXAMPLES, _EXAMPLE_BYTES = 64, 2**26
# A decoder's caches are read only through its tokens, so they get this many times the budget.
_CARRIED_FACTOR = 10
# A part's scale is this quantile over the samples. Blank samples may be many, and outliers few.
_TYPICAL = 0.75


@dataclass(frozen=True)
class Verdict:
    outputs: list[OutputVerdict]
    # The budget ratio of each sample, in the order of arrival.
    sample_ratios: list[float]

    @property
    def worst(self) -> OutputVerdict:
        return max(self.outputs, key=lambda output: (output.budget_ratio, output.error))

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

    def __init__(self, graph: gs.Graph, options: Options, max_error: float | None = None) -> None:
        """`max_error` is the default budget, if not that of the options."""
        every = list(dict.fromkeys(tensor.name for tensor in graph.outputs))
        ignored = select(options.ignore_output, every, "--ignore-output", "output")
        if not (names := [name for name in every if name not in ignored]):
            raise InputError("--ignore-output leaves no output to judge", "Keep at least one.")
        exact = {t.name for t in graph.outputs if t.dtype in {*dtypes.INTEGERS, dtypes.BOOL}}
        stated = [] if options.max_error is None else [MaxError(options.max_error)]
        self.criteria: dict[str, list[Criterion]] = {name: [] for name in names}
        for criterion in sorted([*stated, *options.criteria], key=lambda c: c.output is not None):
            # An integer output must match exactly, unless a criterion names it.
            chosen = [name for name in names if name not in exact]
            if criterion.output is not None:
                chosen = select([criterion.output], names, "a criterion", "output")
            for name in chosen:
                others = [c for c in self.criteria[name] if not _overrides(criterion, c)]
                self.criteria[name] = [*others, criterion]
        self.default, self.options = MaxError(max_error or options.default_max_error), options
        self._stated_tasks: dict[str, list[str]] = {}
        # A task for some outputs comes before one for all.
        for pattern, _, task in sorted((t.rpartition("=") for t in options.task), reverse=True):
            chosen = select([pattern], names, "--task", "output") if pattern else names
            taken = {name for each in self._stated_tasks.values() for name in each}
            self._stated_tasks.setdefault(task, []).extend(n for n in chosen if n not in taken)
        self._selections = Selections(graph)
        self._added: set[DiskCache] = set()
        self.tasks: list[Task] = []
        # What the user should know about how the outputs are judged.
        self.notes: list[str] = []

    @property
    def tightest_error(self) -> float:
        every = (criterion for criteria in self.criteria.values() for criterion in criteria)
        return min((c.limit for c in every if isinstance(c, MaxError)), default=self.default.limit)

    def learn_outputs(
        self, reference: gs.Graph, eval_sets: Sequence[EvalSet], caches: Collection[str] = ()
    ) -> None:
        """Learn the outputs' parts, scales and tasks. Only the calibration data chooses tasks."""
        asked = {name for names in self._stated_tasks.values() for name in names}
        judged = {name for name, stated in self.criteria.items() if not stated or name in asked}
        self._maps, self._caches = PartMaps(reference, judged), caches
        self.notes = list(self._unvarying_outputs(eval_sets[0]))
        self._scales: dict[object, Scales] = {}
        powers = list(map(self._part_powers, eval_sets))
        for eval_set, own in zip(eval_sets, powers, strict=True):
            self._scales[eval_set.expected] = {
                part: float(np.quantile(own[part] + powers[0][part], _TYPICAL, method="higher"))
                for part in {*own, *powers[0]}
                if own[part] or powers[0][part]
            }
        self.tasks = list(self._choose_tasks(reference, eval_sets[0]))

    def add_set(self, eval_set: EvalSet, like: EvalSet, share: float) -> None:
        """Admit a set whose small outputs are measured against a `share` of those in `like`.

        Its channels are not judged apart, since that measure has no such floor.
        """
        self._added.add(eval_set.expected)
        scales = self._scales[like.expected].items()
        self._scales[eval_set.expected] = {part: power * share**2 for part, power in scales}

    def _part_powers(self, data: EvalSet) -> dict[tuple[str, int], list[float]]:
        """Return each part's mean square in each sample in which it is not all zeros."""
        powers = defaultdict(list)
        for sample in data.indices if self._maps.meanings else ():
            expected = data.expected.get(sample)
            for name, meaning in self._maps.meanings.items():
                if (values := as_array(expected[name])).dtype not in dtypes.FLOATS:
                    continue
                numbers = self._maps.numbers(name, expected[name], data, sample)
                for key, index in meaning.split(values, numbers):
                    if not math.isfinite(total := energy(part := values[index])):
                        total = energy(part[np.isfinite(part)])
                    if total:
                        powers[name, key].append(total / part.size)
        return powers

    def _unvarying_outputs(self, data: EvalSet) -> Iterator[str]:
        """Yield warnings of the outputs that are empty or constant on all samples."""
        # By output: its first value, until it has shown that it varies.
        unvarying: dict[str, Array | None] = dict.fromkeys(self.criteria)
        for expected in (data.expected.get(index) for index in data.indices if unvarying):
            for name, first in list(unvarying.items()):
                if (values := as_array(expected[name]).reshape(-1)).size:
                    unvarying[name] = first = values[:1] if first is None else first
                    if (values != first).any() or len(data.indices) * values.size == 1:
                        del unvarying[name]
        for how, is_empty in (("empty", True), ("constant", False)):
            if names := [n for n, first in unvarying.items() if (first is None) == is_empty]:
                yield (
                    f"The output {listed(names)} was {how} on every sample, so it was not checked. "
                    "Add data that fills it, or --ignore-output it."
                )

    def _choose_tasks(self, graph: gs.Graph, data: EvalSet) -> Iterable[Task]:
        first = data.expected.get(data.indices[0])
        names = [
            name
            for name in self._maps.meanings
            if isinstance(first[name], np.ndarray) and first[name].dtype in dtypes.NUMBERS
        ]
        if self.options.metric is not None and not self._stated_tasks:
            return []
        size = sum(first[name].nbytes for name in names) or 1
        count = min(max(_EXAMPLE_BYTES // size, 1), _MOST_EXAMPLES, len(data.indices))
        spread = np.linspace(0, len(data.indices) - 1, count).astype(int)
        examples = {index: data.expected.get(index) for index in (data.indices[p] for p in spread)}
        # The first example shows the layout, which an empty output would not.
        order = sorted(examples, key=lambda i: sum(not examples[i][name].size for name in names))
        evidence = Evidence(
            graph,
            self._maps.meanings,
            [examples[index] for index in order],
            next(iter(data.read_feeds(order[:1]))),
            lambda name: self._maps.numbers(name, examples[order[0]][name], data, order[0]),
            self._selections,
            Tolerances(self.default.limit),
        )
        free = [n for n in names if not self.criteria[n] and n not in self._caches]
        # Under a stated budget, integers must match exactly.
        if any(self.criteria.values()):
            free = [name for name in free if first[name].dtype in dtypes.FLOATS]
        stated = {
            task: [n for n in each if n in names] for task, each in self._stated_tasks.items()
        }
        return choose_tasks(evidence, free, stated, self.notes)

    def compare(self, eval_set: EvalSet, run: Run) -> Verdict:
        """Run the candidate on each sample of the set, and judge its outputs."""
        return self.compare_outputs(eval_set, eval_set.results(run))

    def compare_outputs(self, eval_set: EvalSet, results: Iterable[Outputs]) -> Verdict:
        meters, ratios = self._meters(eval_set), []
        reordered: set[str] = set()
        for index, outputs in zip(eval_set.indices, results, strict=True):
            expected = eval_set.expected.get(index)
            matched, moved = self._selections.match(expected, outputs)
            for task in self.tasks:
                aligned = task.aligned(expected, matched).items()
                matched |= {name: each for name, each in aligned if not self.criteria.get(name)}
            reordered |= moved
            ratios.append(max(meter.add(index, expected, matched) for meter in meters))
        found = [verdict for meter in meters for verdict in meter.verdicts()]
        verdicts = [_merged(name, found, name in reordered) for name in self.criteria]
        return Verdict(verdicts, ratios)

    def _meters(self, eval_set: EvalSet) -> list[Meter]:
        unit, scales = eval_set.unit, self._scales[eval_set.expected]
        pools = eval_set.expected not in self._added
        meters: list[Meter] = [TaskMeter(task, unit) for task in self.tasks]
        factors = {name: task.tensor_factor for task in self.tasks for name in task.outputs}
        if any(task.name == "tokens" for task in self.tasks):
            factors |= dict.fromkeys(self._caches, _CARRIED_FACTOR)
        for name, criteria in self.criteria.items():
            if criteria:
                meters.append(StatedMeter(name, criteria, unit))
                continue
            factor = factors.get(name, 1)
            is_asked = name in self._stated_tasks.get("tensor", ())
            decides = factor is not None and (is_asked or self.options.metric is None)
            limit = self.default.limit * (factor or 1)
            meters.append(TensorMeter(name, eval_set, self._maps, scales, limit, decides, pools))
        return meters


def _overrides(new: Criterion, old: Criterion) -> bool:
    return type(new) is type(old) and new.output is not None and old.output is None


def _merged(name: str, found: list[OutputVerdict], is_reordered: bool) -> OutputVerdict:
    """Merge one output's verdicts, of which a task's comes first."""
    verdicts = [verdict for verdict in found if verdict.name == name]
    worst, task = max(verdicts, key=lambda each: each.budget_ratio), verdicts[0]
    detail = "; ".join(dict.fromkeys(each.detail for each in verdicts if each.detail))
    if is_reordered and task.task is None:
        detail += ", matched as a set since rows changed places"
    error = max(each.error for each in verdicts)
    merged = replace(worst, error=error, is_finite=all(each.is_finite for each in verdicts))
    return replace(merged, detail=detail, task=task.task, figure=task.figure)
