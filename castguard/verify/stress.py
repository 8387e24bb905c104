"""Judge a typed graph on the stress inputs, and say on which it passes and what breaks."""

import contextlib
import itertools
import math
from collections.abc import Collection, Iterator, Mapping, Sequence, Set
from dataclasses import replace
from functools import cache, cached_property, partial
from typing import NamedTuple

import onnx_graphsurgeon as gs

from castguard.analysis.effort import SIMULATED_WORK, SMALL_WORK
from castguard.analysis.ranges import RangeObserver, Ranges
from castguard.analysis.stress.inputs import SMALLEST_SCALE_EXPONENT, scaled
from castguard.analysis.stress.results import MASKING, SENT, StressCase, StressRange, StressTest
from castguard.analysis.stress.runner import run_stress_test
from castguard.base import dtypes
from castguard.base.errors import GraphError
from castguard.base.findings import Section
from castguard.base.text import error_text, joined, peak_text
from castguard.graph import edit, ops, retype, walk
from castguard.runtime.batching import Feed
from castguard.runtime.session import Session
from castguard.transforms.masks import find_masks
from castguard.verify.compare import Comparator
from castguard.verify.eval_set import DiskCache, EvalSet
from castguard.verify.evaluator import Evaluation, Evaluator
from castguard.verify.meters import Tolerances

# An output is close to FP32 if it passes the verdict with this budget.
CLOSE = 1e-1
# An output that a stress input shrinks is measured against this share of its usual size.
_SMALLEST_OUTPUT = 2**-6
# An error within this many times that of a calibration sample is the model's own nature.
_BEYOND_USUAL = 10
_UNIT = "stress input"
# The first overflow is looked for up to this many times the size, and found to this factor.
_LARGEST_SIZE, _RESOLUTION = 2.0**20, 1.15
# How many times the size it takes, and the tensor.
_Overflow = tuple[float, gs.Tensor]

_OTHER_INPUTS = {
    "silent": "silent inputs",
    "shifted": "shifted inputs",
    "masked": "fully masked inputs",
    "rows": "the largest rows of tables",
    "switched": "other branches",
}


class RangeViolation(NamedTuple):
    """A tensor that overflows or underflows its type on a stress input."""

    tensor: gs.Tensor
    range: StressRange

    @property
    def overflows(self) -> bool:
        return self.range.magnitude > 1

    def __str__(self) -> str:
        verb = "reaches" if self.overflows else "shrinks to"
        peak = peak_text(self.range.magnitude)
        return f"{node_at(self.tensor)}: {self.tensor.name!r} {verb} {peak}"


def node_at(tensor: gs.Tensor) -> str:
    """Name the node that makes a tensor, or else the first that reads it."""
    node = (*tensor.inputs, *tensor.outputs)[0]
    return f"{node.op} {node.name!r}"


def range_violations(
    tensors: Mapping[gs.Tensor, dtypes.DType], ranges: Ranges, masks: Collection[str]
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

    def __init__(
        self, evaluator: Evaluator, test: StressTest, is_of_the_reference: bool = True
    ) -> None:
        """Unless the `test` ran on the reference, that has to run again for the right outputs."""
        self.evaluator, self.test, self._is_of_the_reference = evaluator, test, is_of_the_reference
        self._reference = cache(partial(Session, evaluator.reference.graph))
        self._eval_sets: dict[str, EvalSet] = {}

    def worth_simulating(
        self, graph: gs.Graph, violations: Collection[RangeViolation]
    ) -> list[StressCase]:
        """Return all cases or, for a large model, those that ranges alone do not clear."""
        suspects = {*self.test.reached, *(each.range.label for each in violations)}
        is_cheap = self.test.work_of_simulating <= SIMULATED_WORK
        suspects |= self.masked(graph)
        return [case for case in self.test.cases if is_cheap or case.label in suspects]

    def masked(self, graph: gs.Graph) -> set[str]:
        """Return the inputs on which a rounded mask can spoil a Softmax, with no overflow.

        Inside a fused op, only its kernel knows how a mask is rounded.
        """
        if not any(node.op == "Softmax" for node in walk.all_nodes(graph)):
            return set()
        # Integers that are compared, as lengths and padding tokens are, make a mask.
        integers = (tensor for tensor in graph.inputs if tensor.dtype in dtypes.INTEGERS)
        readers = (n for t in integers for n in walk.readers(t, ops.CASTS | ops.SELECTING))
        kinds = MASKING if any(ops.traits_of(node).compares for node in readers) else ("masked",)
        return {label for label, kind in self.test.kinds.items() if kind in kinds}

    def is_sent(self, label: str) -> bool:
        """Whether users really send such an input, so that a model must not break on it."""
        kind = self.test.kinds[label]
        return kind in SENT or (kind == "longer" and bool(self.evaluator.options.max_shapes))

    def budget_miss(self, graph: gs.Graph, case: StressCase) -> str | None:
        """Return how a graph misses the user's own budget on an input, if it does."""
        comparator, data = self.evaluator.comparator_for(graph), self._eval_set(case)
        (found,) = self.evaluator.simulate(graph, [data], comparator)
        if found.budget_ratio <= 1:
            return None
        return found.worst.text.partition(", worst in ")[0] if found.worst else found.detail

    def outcomes(self, graph: gs.Graph, cases: Sequence[StressCase]) -> list[Outcome]:
        sets = list(map(self._eval_set, cases))
        found = self.evaluator.simulate(graph, sets, self._comparator) if sets else []
        return list(map(Outcome.of, found))

    def is_unusual(self, graph: gs.Graph, outcome: Outcome) -> bool:
        """Whether an error is far beyond that of the same graph on a calibration sample."""
        if outcome.error == math.inf:
            return True
        sample = self.evaluator.reference.eval_sets[0].subset([0])
        (usual,) = self.evaluator.simulate(graph, [sample], self._comparator)
        return outcome.error > _BEYOND_USUAL * Outcome.of(usual).error

    @cached_property
    def _comparator(self) -> Comparator:
        options = replace(self.evaluator.options, max_error=None, criteria=(), metric=None)
        calibration = self.evaluator.reference.eval_sets[:1]
        return self.evaluator.new_comparator(options, Tolerances(CLOSE), calibration)

    def _eval_set(self, case: StressCase) -> EvalSet:
        _, label, feed, expected = case
        if label not in self._eval_sets:
            if not self._is_of_the_reference:
                with contextlib.suppress(GraphError):
                    expected = self._reference().run(feed)
            (stored := DiskCache(self.evaluator.scratch)).put(0, expected)
            data = EvalSet(_UNIT, [0], lambda _: [feed], stored, least_size=_SMALLEST_OUTPUT)
            self._eval_sets[label] = data
        return self._eval_sets[label]


class StressSummary:
    """The stress test's result for a typed graph, whose tensors `ranges` knows by name."""

    def __init__(
        self, graph: gs.Graph, judge: StressJudge, ranges: Ranges, masks: Set[str]
    ) -> None:
        self._graph, self._judge, self._ranges, self._masks = graph, judge, ranges, masks
        self._test, self._headroom = judge.test, judge.evaluator.options.headroom
        nodes = walk.all_nodes(graph)
        used = (tensor for node in nodes for tensor in (*node.inputs, *node.outputs))
        variables: Iterator[gs.Tensor] = (t for t in used if isinstance(t, gs.Variable))
        self._tensors = {t: t.dtype for t in variables if t.dtype in dtypes.LOW_PRECISION}
        # A Q/DQ pair saturates far inside FP16's range, so ranges alone prove nothing there.
        self._saturates = any(node.op == "QuantizeLinear" for node in nodes)
        violations = list(range_violations(self._tensors, ranges, masks))
        # By label: the first violation, and the outcome if that input was simulated.
        self._first: dict[str, RangeViolation] = {}
        for each in sorted(violations, key=lambda each: not each.overflows):
            self._first.setdefault(each.range.label, each)
        cases = judge.worth_simulating(graph, violations)
        labels = [case.label for case in cases]
        self._outcomes = dict(zip(labels, judge.outcomes(graph, cases), strict=True))
        masked = judge.masked(graph)
        # Far with nothing out of range, as among ties, is how the model is and not a fault.
        self._broken = [
            label
            for label, outcome in self._outcomes.items()
            if not outcome.is_close
            and (outcome.error == math.inf or label in self._first or label in masked)
            and judge.is_unusual(graph, outcome)
        ]
        self._broken += [n for n, each in self._first.items() if each.overflows and n not in labels]
        # A converter may have renamed the nodes, so a branch counts unless it is seen to be FP32.
        lowered = {node for tensor in self._tensors for node in tensor.inputs}
        in_fp32 = {node.name for node in nodes if node not in lowered}
        branches = {label for label, names in judge.test.reached.items() if not names <= in_fp32}
        self._branching = [case for case in cases if case.label in branches]

    def faults(self, are_sent: bool) -> Iterator[str]:
        """Yield each node's first failure, on the inputs that users send or on the others."""
        blamed: dict[str, str] = {}
        for label in self._broken:
            if self._test.kinds[label] != "extreme" and self._judge.is_sent(label) == are_sent:
                violation = self._first.get(label)
                place = f". It fails at {violation}" if violation else ""
                node = node_at(violation.tensor) if violation else ""
                blamed.setdefault(node, f"On {label}, {self._result(label)}{place}")
        yield from blamed.values()
        for case in self._branching if are_sent and not blamed else ():
            if miss := self._judge.budget_miss(self._graph, case):
                branch = f"a branch that only a stress input takes ({case.label})"
                yield f"Over budget in {branch}; {miss}"
                return

    def section(self) -> Section:
        rows = [[label, self._result(label)] for label in self._test.kinds]
        rows += [[label, f"left out: {why}"] for label, why in self._test.dropped.items()]
        return Section("Holds", self._claim(), ("stress input", "result"), rows)

    def _result(self, label: str) -> str:
        if (outcome := self._outcomes.get(label)) is None:
            in_range = "not simulated" if self._saturates else "every tensor is in range"
            return "a tensor overflows" if label in self._broken else in_range
        return outcome.detail or f"the outputs are {error_text(outcome.error)} from FP32"

    def _passed_inputs(self) -> Iterator[tuple[str, Collection[str]]]:
        """Yield the words for each group of stress inputs that passed, and its kinds."""
        test, failed = self._test, {n for n, each in self._outcomes.items() if not each.is_close}
        # An overflow may leave one input's outputs right by luck.
        failed |= {label for label, each in self._first.items() if each.overflows}
        passed = {*test.kinds.values()} - {test.kinds.get(label) for label in failed}
        sizes = passed & {"scaled down", "scaled up"}
        least = f"2^{SMALLEST_SCALE_EXPONENT}" if "scaled down" in sizes else "1"
        most = f"{self._headroom:g}" if "scaled up" in sizes else "1"
        if least != most:
            yield f"inputs from {least} to {most} times the calibrated size", sizes
        yield from ((words, [kind]) for kind, words in _OTHER_INPUTS.items() if kind in passed)
        if "longer" in passed:
            is_run = test.longest_run >= test.longest
            how = "" if is_run else f" (extrapolated from {test.longest_run:,})"
            yield f"lengths up to {test.longest:,}{how}", ["longer"]

    def _claim(self) -> str:
        """Say what passed. Only an input whose outputs were compared is called close."""
        ranges_only = {kind for n, kind in self._test.kinds.items() if n not in self._outcomes}
        passed = dict(self._passed_inputs())
        compared = [words for words, kinds in passed.items() if ranges_only.isdisjoint(kinds)]
        claims = [f"finite and close to FP32 for {joined(compared)}"] if compared else []
        if passed and not self._saturates:
            if in_range := [words for words in passed if words not in compared]:
                claims.append(f"no overflow for {joined(in_range)}")
            for unit, first in (
                ("{:.3g} times the size", self._measured_overflow()),
                ("a length of {:.3g}", self._extrapolated_overflow("longer", self._test.longest)),
            ):
                if first:
                    about = unit.format(first[0])
                    claims.append(f"{node_at(first[1])} overflows first, at about {about}")
        return "; ".join(claims) or "only the calibration data is known to pass"

    def _extrapolated_overflow(self, kind: str, reached: float) -> _Overflow | None:
        """Return the first overflow, as inputs of this kind grow beyond what they have reached."""
        found = []
        for tensor, dtype in self._tensors.items():
            stats, top = self._ranges.tensors.get(tensor.name), dtypes.limits(dtype)[1]
            for each in stats.stress_ranges if stats and tensor.name not in self._masks else ():
                if each.kind == kind and each.magnitude > (0 if each.power >= 1 else top):
                    growth = (top / each.magnitude) ** (1 / max(each.power, 1))
                    found.append((reached * growth, tensor))
        return min(found, key=lambda pair: pair[0], default=None)

    def _measured_overflow(self) -> _Overflow | None:
        """Try the size that linear growth gives, and bisect if a tensor overflows sooner."""
        test, samples = self._test, self._judge.evaluator.reference.samples
        if "scaled up" not in test.kinds.values() or test.work_of_simulating > SIMULATED_WORK:
            return None
        retype.widen_floats(widened := edit.clone(self._graph))
        observer = RangeObserver(widened)
        usual = self._masks | {name for name, stats in self._ranges.tensors.items() if stats.infs}
        tops = {t: dtypes.limits(d)[1] for t, d in self._tensors.items() if t.name not in usual}

        def overflow(feed: Feed, size: float) -> _Overflow | None:
            seen = observer.run_min_max(scaled(feed, test.signals, size), math.inf)
            return next(((size, t) for t, top in tops.items() if seen.overflows(t.name, top)), None)

        first = self._extrapolated_overflow("scaled up", self._headroom)
        more = int(SMALL_WORK / test.work_of_simulating)
        largest = next(case.feed for case in test.cases if case.kind == "scaled up")
        feeds = [scaled(largest, test.signals, 1 / self._headroom)]
        feeds += (feed for feed, _ in itertools.islice(samples.batching.joined(samples), more))
        for feed in feeds:
            if found := overflow(feed, (first[0] if first else _LARGEST_SIZE) / _RESOLUTION):
                low = 1.0
                while found[0] > _RESOLUTION * low:
                    sooner = overflow(feed, middle := math.sqrt(low * found[0]))
                    low, found = (low, sooner) if sooner else (middle, found)
                first = low, found[1]
        return first


def stress_candidate(candidate: gs.Graph, evaluator: Evaluator, ranges: Ranges) -> StressSummary:
    """Run the stress test for somebody else's conversion, and add to the reference's `ranges`."""
    fp32, samples = evaluator.reference.graph, evaluator.reference.samples
    judge = StressJudge(evaluator, run_stress_test(fp32, samples, ranges, evaluator.options))
    for cast in filter(ops.is_float_cast, walk.all_nodes(candidate)):
        ends = cast.inputs[0].name, cast.outputs[0].name
        for name, other in (ends, ends[::-1]):
            if other in ranges.tensors:
                ranges.tensors.setdefault(name, ranges.tensors[other])
    masks = find_masks(fp32, ranges, dtypes.FP16, dtypes.limits(dtypes.FP16)[1]).tensors
    return StressSummary(candidate, judge, ranges, masks)
