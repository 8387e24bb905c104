"""Judge a stream of candidate outputs against the reference's, one sample at a time.

An output is judged by the budgets that the user stated for it, else by its task, else as a tensor.
"""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, TypeVar

import numpy as np
import onnx_graphsurgeon as gs

from castguard.base import dtypes
from castguard.base.dtypes import Array
from castguard.base.errors import InputError
from castguard.base.options import Options
from castguard.base.patterns import select
from castguard.base.text import listed
from castguard.runtime.batching import Feed, Run
from castguard.verify.criteria import Criterion, MaxError
from castguard.verify.eval_set import EvalSet
from castguard.verify.meters import Meter, Outputs, OutputVerdict, StatedMeter, as_array
from castguard.verify.parts import PartMaps, meaning_of
from castguard.verify.selections import Selections
from castguard.verify.tasks.base import Evidence, Task, TaskMeter, Tolerances
from castguard.verify.tasks.select import choose_tasks
from castguard.verify.tensor import Scales, ScaleSurvey, TensorMeter

T = TypeVar("T")

# Tasks are chosen from as many samples as these allow, spread over the data.
_MOST_EXAMPLES, _EXAMPLE_BYTES = 64, 2**26
# A decoder's caches are read only through its tokens, so they are held to this many budgets.
_CARRIED_FACTOR = 10
# Each element of a sequence is a part, unless there are more.
_MOST_ELEMENTS = 64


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
        """A task's limits have their margin in them already."""
        return all(each.budget_ratio <= (1 if each.task else margin) for each in self.outputs)


class Comparator:
    """How each output is judged. Raises InputError for an option that names no output."""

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
        self.tasks: list[Task] = []
        # What the user should know about how the outputs are judged.
        self.notes: list[str] = []

    @property
    def tightest_error(self) -> float:
        every = (criterion for criteria in self.criteria.values() for criterion in criteria)
        return min((c.limit for c in every if isinstance(c, MaxError)), default=self.default.limit)

    def survey(
        self, reference: gs.Graph, eval_sets: Sequence[EvalSet], caches: Collection[str] = ()
    ) -> None:
        """Learn what the outputs hold. Tasks are chosen from the calibration data alone."""
        self.notes = []
        outputs = {t.name: t for t in reference.outputs if t.name in self.criteria}
        self._meanings = {name: meaning_of(tensor) for name, tensor in outputs.items()}
        self._maps, self._caches = PartMaps(reference, self._default_only(self._meanings)), caches
        self._scales: dict[object, dict[str, Scales]] = {}
        surveys = [self._survey_scales(each, warns=each is eval_sets[0]) for each in eval_sets]
        for eval_set, survey in zip(eval_sets, surveys, strict=True):
            scales = {name: each.scales(surveys[0][name]) for name, each in survey.items()}
            self._scales[eval_set.expected] = scales
        self.tasks = list(self._choose_tasks(reference, eval_sets[0]))

    def add_set(self, eval_set: EvalSet, like: EvalSet, share: float) -> None:
        """Admit a set whose small outputs are measured against a `share` of those in `like`."""
        self._scales[eval_set.expected] = {
            name: {part: power * share**2 for part, power in scales.items()}
            for name, scales in self._scales[like.expected].items()
        }

    def _default_only(self, by_output: dict[str, T]) -> dict[str, T]:
        asked = {name for names in self._stated_tasks.values() for name in names}
        return {n: x for n, x in by_output.items() if not self.criteria[n] or n in asked}

    def _survey_scales(self, eval_set: EvalSet, warns: bool) -> dict[str, ScaleSurvey]:
        surveys = {n: ScaleSurvey(m) for n, m in self._default_only(self._meanings).items()}
        # By output: its first values, until it has shown that it varies.
        unvarying: dict[str, Array | None] = dict.fromkeys(self.criteria if warns else ())
        for index in eval_set.indices if surveys or unvarying else ():
            expected = eval_set.expected.get(index)
            for name, survey in surveys.items():
                if (values := as_array(expected[name])).dtype in dtypes.FLOATS:
                    survey.add(values, self._numbers(eval_set, name, index, expected[name]))
            for name, first in list(unvarying.items()):
                if (values := as_array(expected[name]).reshape(-1)).size:
                    unvarying[name] = first = values[:1] if first is None else first
                    if (values != first).any() or len(eval_set.indices) * values.size == 1:
                        del unvarying[name]
        for how, is_empty in (("empty", True), ("constant", False)):
            if names := [n for n, first in unvarying.items() if (first is None) == is_empty]:
                self.notes.append(
                    f"The output {listed(names)} was {how} on every sample, so it was not checked. "
                    "Add data that fills it, or --ignore-output it."
                )
        return surveys

    def _numbers(self, eval_set: EvalSet, name: str, index: int, value: Any) -> Array | None:
        """The part of each element of an output's `value`, or None if it has only one."""
        if isinstance(value, list) and 1 < len(value) <= _MOST_ELEMENTS:
            return np.repeat(np.arange(len(value)), [as_array(item).size for item in value])

        def feed() -> Feed:
            return next(iter(eval_set.read_feeds([index])))

        return self._maps.of(name, value.shape, feed) if isinstance(value, np.ndarray) else None

    def _choose_tasks(self, graph: gs.Graph, data: EvalSet) -> Iterable[Task]:
        first = data.expected.get(data.indices[0])
        names = [
            name
            for name in self._default_only(self._meanings)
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
            self._meanings,
            [examples[index] for index in order],
            next(iter(data.read_feeds(order[:1]))),
            lambda name: self._numbers(data, name, order[0], examples[order[0]][name]),
            self._selections,
            Tolerances(self.default.limit),
        )
        free = [n for n in names if not self.criteria[n] and n not in self._caches]
        # Under a stated budget, integers must match as they always had to.
        if any(self.criteria.values()):
            free = [name for name in free if first[name].dtype in dtypes.FLOATS]
        stated = {
            task: [n for n in each if n in names] for task, each in self._stated_tasks.items()
        }
        return choose_tasks(evidence, free, stated, self.notes)

    def compare(self, eval_set: EvalSet, run: Run) -> Verdict:
        """Run the candidate on each sample of the set."""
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
        verdicts = [_merged([v for v in found if v.name == name]) for name in self.criteria]
        for place, each in enumerate(verdicts):
            if each.name in reordered and each.task is None:
                detail = f"{each.detail}, matched as a set since rows changed places"
                verdicts[place] = replace(each, detail=detail)
        return Verdict(verdicts, ratios)

    def _meters(self, eval_set: EvalSet) -> list[Meter]:
        unit, scales = eval_set.unit, self._scales[eval_set.expected]
        meters: list[Meter] = [TaskMeter(task, unit) for task in self.tasks]
        factors = {name: task.tensor_factor for task in self.tasks for name in task.outputs}
        has_tokens = any(task.name == "tokens" for task in self.tasks)
        for name, criteria in self.criteria.items():
            if criteria:
                meters.append(StatedMeter(name, criteria, unit))
                continue
            factor = (
                _CARRIED_FACTOR if has_tokens and name in self._caches else factors.get(name, 1)
            )
            is_asked = name in self._stated_tasks.get("tensor", ())
            meters.append(
                TensorMeter(
                    name,
                    unit,
                    self._meanings[name],
                    partial(self._numbers, eval_set, name),
                    scales[name],
                    Tolerances(self.default.limit * (factor or 1)),
                    decides=factor is not None and (is_asked or self.options.metric is None),
                )
            )
        return meters


def _overrides(new: Criterion, old: Criterion) -> bool:
    return type(new) is type(old) and new.output is not None and old.output is None


def _merged(verdicts: list[OutputVerdict]) -> OutputVerdict:
    """One output's verdicts as one. A task's comes first."""
    worst, task = max(verdicts, key=lambda each: each.budget_ratio), verdicts[0]
    details = dict.fromkeys(each.detail for each in verdicts if each.detail)
    error = max(each.error for each in verdicts)
    merged = replace(worst, error=error, is_finite=all(each.is_finite for each in verdicts))
    return replace(merged, detail="; ".join(details), task=task.task, figure=task.figure)
