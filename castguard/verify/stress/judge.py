"""How far a typed graph is from FP32 on each variant, and which node gives way."""

import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import onnx_graphsurgeon as gs

from castguard.analysis.ranges import Ranges
from castguard.analysis.stress.results import StressCase, StressRange, StressTest
from castguard.base import dtypes
from castguard.base.dtypes import Array, DType
from castguard.base.errors import GraphError
from castguard.graph import walk
from castguard.runtime.session import Session
from castguard.runtime.simulate.rewrite import simulated

# An output that a variant shrinks is judged against this share of its usual size.
_FAINTEST_OUTPUT = 2**-6
# The errors from which an output has drifted, and is broken,
DRIFTED, BROKEN = 1e-2, 1e-1
# unless they are within this many times the error on the calibration sample.
_BEYOND_USUAL = 10


class RangeViolation(NamedTuple):
    """A tensor that its type does not hold on a variant."""

    tensor: gs.Tensor
    extent: StressRange
    dtype: DType

    @property
    def overflows(self) -> bool:
        return self.extent.magnitude > 1

    @property
    def node(self) -> gs.Node:
        """The node that makes it, or else the first that reads it."""
        return (*self.tensor.inputs, *self.tensor.outputs)[0]

    def __str__(self) -> str:
        verb = "reaches" if self.overflows else "shrinks to"
        return f"{self.tensor.name!r} {verb} {self.extent.magnitude:.4g}"


def hazards(
    tensors: Mapping[gs.Tensor, DType], ranges: Ranges, masks: Collection[str] = ()
) -> Iterator[RangeViolation]:
    """Those of `tensors`, in their order, that the calibration data fits. A mask may saturate."""
    for tensor, dtype in tensors.items():
        if (stats := ranges.tensors.get(tensor.name)) is None:
            continue
        top, floor = dtypes.limits(dtype)[1], dtypes.smallest_normal(dtype)
        for extent in stats.stress_ranges:
            peak = extent.high if tensor.name in masks else extent.magnitude
            # Much shrinks on a quiet input, and only what is magnified again is missed.
            is_missed = extent.kind != "scaled down" or bool(stats.scaled_down_rms)
            vanishes = is_missed and 0 < extent.magnitude < floor <= stats.magnitude
            if vanishes or peak > top >= stats.magnitude:
                yield RangeViolation(tensor, extent, dtype)


def low_precision_tensors(typed: gs.Graph) -> dict[gs.Tensor, DType]:
    """The low-precision variables that a node reads or makes, in the graph's order."""
    return {
        tensor: tensor.dtype
        for node in walk.all_nodes(typed)
        for tensor in (*node.inputs, *node.outputs)
        if isinstance(tensor, gs.Variable) and tensor.dtype in dtypes.LOW_PRECISION and tensor.dtype
    }


class Judge:
    """Holds the variants to no budget: it asks only whether an output is still of use."""

    def __init__(self, survey: StressTest, fp32: gs.Graph, typed: gs.Graph) -> None:
        self._survey, self._fp32 = survey, fp32
        self._typed = typed

    def errors(self, typed: gs.Graph, trials: Sequence[StressCase]) -> dict[str, float]:
        """By label: the worst relative error of an output. NaN, Inf and a stop are infinite."""
        if not trials:
            return {}
        session = Session(simulated(typed))
        return {label: self._error(session, feed, wanted) for (_, label, feed), wanted in trials}

    def exceeds(self, error: float, limit: float) -> bool:
        return error == math.inf or (error > limit and error > _BEYOND_USUAL * self._usual_error)

    @cached_property
    def _usual_error(self) -> float:
        seed = self._survey.seed
        return self._error(Session(simulated(self._typed)), seed, Session(self._fp32).run(seed))

    def _error(self, session: Session, feed: Mapping[str, Any], wanted: Mapping[str, Any]) -> float:
        try:
            got = session.run(feed)
        except GraphError:
            return math.inf
        usual = self._survey.usual
        return max(
            (
                _distance(values, got[name], usual.get(name, 0))
                for name, values in wanted.items()
                if name in got and getattr(values, "dtype", None) in dtypes.FLOATS
            ),
            default=0.0,
        )


def _distance(expected: Array, got: Array, usual: float) -> float:
    """Where the shapes differ, a threshold fell the other way, which is no measure of harm."""
    is_finite = np.isfinite(expected)
    if got.shape != expected.shape:
        return math.inf if is_finite.all() and not np.isfinite(got).all() else 0.0
    if not is_finite.all():
        expected, got = expected[is_finite], got[is_finite]
    if not np.isfinite(got).all():
        return math.inf
    exact = expected.astype(np.float64).ravel()
    size = max(float(np.linalg.norm(exact)), _FAINTEST_OUTPUT * usual * math.sqrt(exact.size))
    return float(np.linalg.norm(got.ravel() - exact)) / size if size else 0.0
