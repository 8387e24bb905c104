"""Judge a typed graph on the stress inputs, with the same comparisons that give the verdict."""

import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

import onnx_graphsurgeon as gs

from castguard.analysis.effort import SIMULATED_WORK
from castguard.analysis.ranges import Ranges
from castguard.analysis.stress.results import StressCase, StressRange, StressTest
from castguard.base import dtypes
from castguard.base.dtypes import DType
from castguard.graph import ops
from castguard.verify.compare import Comparator
from castguard.verify.eval_set import DiskCache, EvalSet
from castguard.verify.evaluator import Evaluation, Evaluator

# An output is close to FP32 if it passes the verdict with this budget.
CLOSE = 1e-1
# An output that a stress input shrinks is measured against this share of its usual size.
_SMALLEST_OUTPUT = 2**-6
# An error within this many times that of a calibration sample is the model's own nature.
_BEYOND_USUAL = 10
_UNIT = "stress input"


class RangeViolation(NamedTuple):
    """A tensor that overflows or underflows its type on a stress input."""

    tensor: gs.Tensor
    range: StressRange

    @property
    def overflows(self) -> bool:
        return self.range.magnitude > 1

    def __str__(self) -> str:
        verb = "reaches" if self.overflows else "shrinks to"
        return f"{node_at(self.tensor)}: {self.tensor.name!r} {verb} {self.range.magnitude:.4g}"


def node_at(tensor: gs.Tensor) -> str:
    """Name the node that makes a tensor or, if that is a Cast, the first other that reads it."""
    node = min((*tensor.inputs, *tensor.outputs), key=ops.is_float_cast)
    return f"{node.op} {node.name!r}"


def range_violations(
    tensors: Mapping[gs.Tensor, DType], ranges: Ranges, masks: Collection[str]
) -> Iterator[RangeViolation]:
    """Yield the stress ranges that leave a type which fits the samples. A mask may saturate."""
    for tensor, dtype in tensors.items():
        if (stats := ranges.tensors.get(tensor.name)) is None:
            continue
        top, floor = dtypes.limits(dtype)[1], dtypes.smallest_normal(dtype)
        for each in stats.stress_ranges:
            peak = each.high if tensor.name in masks else each.magnitude
            # Much shrinks on a scaled-down input, and only what is magnified again is missed.
            is_missed = each.kind != "scaled down" or bool(stats.scaled_down_rms)
            vanishes = is_missed and 0 < each.magnitude < floor <= stats.magnitude
            if vanishes or peak > top >= stats.magnitude:
                yield RangeViolation(tensor, each)


class Outcome(NamedTuple):
    """How a graph did on one input."""

    is_close: bool
    # The relative error: at least CLOSE unless it is close, and infinite for NaN, Inf or a stop.
    error: float
    # Why it is not close.
    detail: str = ""

    @classmethod
    def of(cls, found: Evaluation) -> "Outcome":
        outputs = [output for verdict in found.verdicts for output in verdict.outputs]
        if found.worst is None or not all(output.is_finite for output in outputs):
            return cls(False, math.inf, "an output is NaN or Inf, or the model stops")
        # Other labels or another shape have no relative error.
        error = max(1.0 if output.error == math.inf else output.error for output in outputs)
        if found.worst.passed:
            return cls(True, error)
        detail = found.worst.detail.partition(", worst in ")[0].removesuffix(f" in {_UNIT} 0")
        return cls(False, max(error, CLOSE), f"{found.worst.name!r} is far from FP32 ({detail})")


class StressJudge:
    """Asks of each output whether it is still of use. The user's own budget does not apply."""

    def __init__(self, evaluator: Evaluator, test: StressTest) -> None:
        self._evaluator, self.test = evaluator, test
        self._eval_sets: dict[str, EvalSet] = {}

    def worth_simulating(self, violations: Collection[RangeViolation]) -> list[StressCase]:
        """Return all cases or, for a large model, those on which a tensor leaves its range."""
        suspects = {each.range.label for each in violations}
        is_cheap = self.test.work_of_simulating <= SIMULATED_WORK
        return [case for case in self.test.cases if is_cheap or case.label in suspects]

    def outcomes(self, graph: gs.Graph, cases: Sequence[StressCase]) -> list[Outcome]:
        return self._outcomes(graph, list(map(self._eval_set, cases))) if cases else []

    def is_unusual(self, graph: gs.Graph, outcome: Outcome) -> bool:
        """Whether an error is far beyond that of the same graph on a calibration sample."""
        if outcome.error == math.inf:
            return True
        return outcome.error > _BEYOND_USUAL * self._outcomes(graph, [self._sample])[0].error

    def _outcomes(self, graph: gs.Graph, eval_sets: Sequence[EvalSet]) -> list[Outcome]:
        return list(map(Outcome.of, self._evaluator.simulate(graph, eval_sets, self._comparator)))

    @cached_property
    def _comparator(self) -> Comparator:
        options = replace(self._evaluator.options, max_error=None, criteria=(), metric=None)
        calibration = self._evaluator.reference.eval_sets[:1]
        return self._evaluator.new_comparator(options, CLOSE, calibration)

    @cached_property
    def _sample(self) -> EvalSet:
        return self._evaluator.reference.eval_sets[0].subset([0])

    def _eval_set(self, case: StressCase) -> EvalSet:
        _, label, feed, expected = case
        if label not in self._eval_sets:
            (stored := DiskCache(self._evaluator.scratch)).put(0, expected)
            self._eval_sets[label] = EvalSet(_UNIT, [0], lambda _: [feed], stored)
            self._comparator.add_set(self._eval_sets[label], self._sample, _SMALLEST_OUTPUT)
        return self._eval_sets[label]
