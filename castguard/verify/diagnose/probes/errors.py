"""The error of each tensor, for the map over tensors and passes or backends."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
import onnx_graphsurgeon as gs

from castguard.analysis.masks import is_mask_constant
from castguard.base import dtypes
from castguard.base.dtypes import Array
from castguard.base.formats.probes import ErrorColumn, ErrorMap, TensorRow
from castguard.graph import ops, walk
from castguard.verify.diagnose.lockstep import Step
from castguard.verify.diagnose.pairing import Pairing
from castguard.verify.error import (
    TensorError,
    error_between,
    fit_scale,
    is_numeric,
    relative_error,
    scaled,
)


@dataclass
class Column:
    """Errors by the candidate's tensor names, in the order in which they were made."""

    pairing: Pairing
    backend: str
    stage: str | None
    against: str = "reference"
    errors: dict[str, float] = field(default_factory=dict)

    def add(self, name: str, error: float) -> None:
        """In a loop, the worst iteration counts."""
        self.errors[name] = max(error, self.errors.get(name, 0.0))


class SimulatedErrors:
    def __init__(self, pairing: Pairing, stage: str | None) -> None:
        self.column = Column(pairing, "simulate", stage)
        # Of the main graph's tensors that are worth a look on another backend.
        self.sizes: dict[str, int] = {}

    def see(self, step: Step) -> None:
        node, errors = step.node, self.column.errors
        for output in step.outputs:
            if (
                output.counterpart is None
                or not _is_float(output.value)
                or not _is_float(output.counterpart)
            ):
                continue
            name = output.tensor.name
            if node and walk.op_of(node) in ops.REARRANGING and node.inputs[0].name in errors:
                self.column.add(name, errors[node.inputs[0].name])
                continue
            exponent, diff = fit_scale(output.counterpart, output.value)
            self.column.add(name, _shown(scaled(output.counterpart, exponent), output.value, diff))
            if node and not step.iterations:
                self.sizes[name] = output.value.size


class BackendErrors:
    """A real backend's exposed tensors, against the reference and against the simulator."""

    def __init__(self, like: Column, backend: str, values: Mapping[str, Array]) -> None:
        self._values = values
        self.columns = [
            Column(like.pairing, backend, like.stage, against)
            for against in ("reference", like.backend)
        ]

    def see(self, step: Step) -> None:
        for output in step.outputs:
            name = output.tensor.name
            if name in self._values and output.counterpart is not None:
                exponent, _ = fit_scale(output.counterpart, output.exact)
                others = scaled(output.counterpart, exponent), output.value
                for column, other in zip(self.columns, others, strict=True):
                    got = self._values[name]
                    column.add(name, _shown(other, got, error_between(other, got)))


def _shown(expected: Array, got: Array, diff: TensorError) -> float:
    """Saturated values count, unless they are a mask's."""
    if diff.saturated is None or is_mask_constant(expected[diff.saturated]):
        return diff.error
    with np.errstate(all="ignore"):
        error = relative_error(expected.astype(float), got.astype(float))
    return error if math.isfinite(error) else math.inf


def _is_float(values: Array) -> bool:
    return is_numeric(values) and values.dtype in dtypes.FLOATS


def error_map(reference: gs.Graph, columns: Sequence[Column]) -> ErrorMap:
    by_counterpart = list(map(_by_counterpart, columns))
    every = [TensorRow(name=tensor.name) for tensor in reference.inputs] + [
        TensorRow(name=tensor.name, node=node.name, op=node.op)
        for node in walk.all_nodes(reference)
        for tensor in node.outputs
    ]
    rows = [row for row in every if any(row.name in errors for errors in by_counterpart)]
    return ErrorMap(
        tensors=rows,
        columns=[
            ErrorColumn(
                stage=column.stage,
                backend=column.backend,
                against=column.against,
                errors=[errors.get(row.name) for row in rows],
            )
            for column, errors in zip(columns, by_counterpart, strict=True)
        ],
    )


def _by_counterpart(column: Column) -> dict[str, float]:
    """Where Casts or a Q/DQ pair hand a tensor on, its last form counts: that is what is read."""
    counterparts = column.pairing.tensors
    return {counterparts[name].name: float(f"{error:.3g}") for name, error in column.errors.items()}
