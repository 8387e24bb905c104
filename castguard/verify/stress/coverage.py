"""Say how far a result holds, and warn of what breaks only on a variant."""

import math
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass

import onnx_graphsurgeon as gs

from castguard.analysis.ranges import Ranges
from castguard.analysis.stress.results import StressCase, StressTest
from castguard.analysis.stress.variants import SMALLEST_SCALE_EXPONENT
from castguard.base import dtypes
from castguard.base.dtypes import DType
from castguard.base.findings import Section
from castguard.base.text import error_text
from castguard.verify.stress.judge import BROKEN, Judge, RangeViolation, hazards

TITLE = "Holds"
# Up to this much work, every trial is simulated.
_SIMULATED_WORK = 2 * 10**10
_OTHER_INPUTS = {
    "silent": "silent inputs",
    "shifted": "shifted inputs",
    "masked": "fully masked inputs",
    "rows": "the largest rows of tables",
    "switched": "other branches",
}


def worth_simulating(survey: StressTest, found: Collection[RangeViolation]) -> list[StressCase]:
    """On a large model, only the trials on which some tensor leaves its type's range."""
    doubtful = {hazard.extent.label for hazard in found}
    is_cheap = survey.work_of_simulating <= _SIMULATED_WORK
    return [each for each in survey.trials if is_cheap or each.variant.label in doubtful]


@dataclass
class Coverage:
    survey: StressTest
    ranges: Ranges
    # The low-precision tensors, in the graph's order.
    low: Mapping[gs.Tensor, DType]
    masks: Collection[str]
    headroom: float
    judge: Judge
    # By label, for the trials that were simulated.
    errors: Mapping[str, float]

    def __post_init__(self) -> None:
        self._first: dict[str, RangeViolation] = {}
        found = hazards(self.low, self.ranges, self.masks)
        for hazard in sorted(found, key=lambda each: not each.overflows):
            self._first.setdefault(hazard.extent.label, hazard)
        # Far with nothing out of range, as among ties, is how the model is and not a fault.
        self._broken = [
            label
            for label in dict.fromkeys((*self.errors, *self._first))
            if self.errors.get(label) == math.inf
            or (label in self._first and self._gives_way(label))
        ]

    def warnings(self) -> Iterator[str]:
        """One for each node that gives way, with the first variant that shows it."""
        blamed: dict[str, str] = {}
        for label in (each for each in self._broken if self.survey.kinds[each] != "extreme"):
            place = ""
            if hazard := self._first.get(label):
                place = f" It gives way at {hazard.node.op} {hazard.node.name!r}: {hazard}."
            key = hazard.node.name if hazard else ""
            blamed.setdefault(key, f"On {label}, {self._outcome(label)}.{place}")
        yield from blamed.values()

    def section(self) -> Section:
        rows = [[label, self._outcome(label)] for label in self.survey.kinds]
        rows += [[label, f"left out: {why}"] for label, why in self.survey.dropped.items()]
        return Section(TITLE, self._summary(), ("variant", "result"), rows)

    def _gives_way(self, label: str) -> bool:
        if label in self.errors:
            return self.judge.exceeds(self.errors[label], BROKEN)
        return self._first[label].overflows

    def _outcome(self, label: str) -> str:
        if (error := self.errors.get(label)) is None:
            return "a tensor overflows" if label in self._broken else "every tensor is in range"
        if error == math.inf:
            return "an output is NaN or Inf, or the model stops"
        return f"the outputs are {error_text(error)} from FP32"

    def _holds(self, kind: str) -> bool:
        labels = [label for label, each in self.survey.kinds.items() if each == kind]
        return bool(labels) and not any(
            n in self._broken or self.errors.get(n, 0) > BROKEN for n in labels
        )

    def _summary(self) -> str:
        survey, held = self.survey, []
        least = f"2^{SMALLEST_SCALE_EXPONENT}" if self._holds("scaled down") else "1"
        most = f"{self.headroom:g}" if self._holds("scaled up") else "1"
        if least != most:
            held.append(f"inputs from {least} to {most} times the calibrated size")
        held += [words for kind, words in _OTHER_INPUTS.items() if self._holds(kind)]
        if self._holds("longer"):
            is_run = survey.longest_run >= survey.longest
            how = "" if is_run else f" (extrapolated from {survey.longest_run:,})"
            held.append(f"lengths up to {survey.longest:,}{how}")
        if not held:
            return "only the calibration data is known to hold"
        is_compared = bool(self.errors) and all(
            t.variant.label in self.errors for t in survey.trials
        )
        claim = "finite and close to FP32" if is_compared else "no overflow"
        inputs = " and ".join(filter(None, (", ".join(held[:-1]), held[-1])))
        return f"{claim} for {inputs}{self._beyond()}"

    def _beyond(self) -> str:
        """The first tensor to overflow as the inputs grow louder, and as they grow longer."""
        text = ""
        for kind, reached, unit in (
            ("scaled up", self.headroom, "{:.3g} times the size"),
            ("longer", self.survey.longest, "a length of {:.3g}"),
        ):
            limits = [
                (reached * (dtypes.limits(dtype)[1] / e.magnitude) ** (1 / e.power), tensor)
                for tensor, dtype in self.low.items()
                if tensor.name not in self.masks and (stats := self.ranges.tensors.get(tensor.name))
                for e in stats.stress_ranges
                if e.kind == kind and e.power >= 1 and e.magnitude
            ]
            if limits:
                limit, tensor = min(limits, key=lambda pair: pair[0])
                node = (*tensor.inputs, *tensor.outputs)[0]
                text += f"; {node.op} {node.name!r} overflows first, at about {unit.format(limit)}"
        return text
