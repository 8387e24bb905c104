"""Decide by experiment whether the rows of a feed are independent samples."""

import math
from typing import Any

import numpy as np
import onnx_graphsurgeon as gs

from castguard.base import dtypes
from castguard.base.errors import GraphError
from castguard.data.fit import SampleLayout
from castguard.data.samples import Samples
from castguard.graph import walk
from castguard.graph.weights import weight_bytes
from castguard.runtime.batching import Batching
from castguard.runtime.kernels import release_memory
from castguard.runtime.stepper import Stepper

# Below these sizes all rows are tried; above them, the first and the last.
_SMALL_WEIGHT_BYTES = 2**22
_SMALL_FEED_ELEMENTS = 2**18
_FEW_ROWS = 1024
# Kernels sum in another order at another batch size.
_AGREEMENT = 1e-3
# Running samples together saves reading the weights for each. It may cost this share of their size.
_BATCH_MEMORY = 1 / 6
_LARGEST_BATCH = 8
# With these, two rows say too little about the rest to run them together.
_DATA_DEPENDENT = ("If", "Loop", "NonZero", "NonMaxSuppression", "Compress", "Unique")


def try_splitting(
    graph: gs.Graph, inputs: list[gs.Tensor], layout: SampleLayout, batched: list[str]
) -> Batching | None:
    """Return how rows may be batched, or None if they give other results alone than together."""
    split, weights = layout.in_batches(batched, 1), weight_bytes(graph)
    elements = sum(math.prod(layout.arrays[name].shape) for name in batched)
    is_small = (
        split.count <= _FEW_ROWS
        and elements <= _SMALL_FEED_ELEMENTS
        and weights <= _SMALL_WEIGHT_BYTES
    )
    tried = range(split.count) if is_small else (0, split.count - 1)
    rows = list(Samples(inputs, [(split, index) for index in tried]))
    stepper = Stepper(graph)
    try:
        alone = [stepper.run(row) for row in rows]
        affordable = int(max(weights * _BATCH_MEMORY, 2**20) / max(stepper.peak_bytes, 1))
        # The arena cannot join the buffers of single rows into larger ones.
        release_memory()
        joined = {name: np.concatenate([row[name] for row in rows]) for name in batched}
        together = stepper.run(rows[0] | joined)
    except GraphError:
        return None
    axes = {}
    for name, whole in together.items():
        if not _is_made_of(whole, [part[name] for part in alone]):
            return None
        if differing := _differing_axes(whole, alone[0][name]):
            axes[name] = differing[0]
    is_regular = all(
        together[name].shape[axis] == len(rows) * alone[0][name].shape[axis]
        for name, axis in axes.items()
    )
    if not is_regular or any(node.op in _DATA_DEPENDENT for node in walk.all_nodes(graph)):
        return Batching()
    return Batching(min(max(affordable, 1), _LARGEST_BATCH), batched, axes)


def _differing_axes(whole: dtypes.Array, part: dtypes.Array) -> list[int]:
    return [axis for axis, size in enumerate(whole.shape) if size != part.shape[axis]]


def _is_made_of(whole: Any, parts: list[Any]) -> bool:
    if not isinstance(whole, np.ndarray) or any(part.ndim != whole.ndim for part in parts):
        return False
    if all(part.shape == whole.shape for part in parts):
        return all(_agree(whole, part) for part in parts)
    try:
        joined = np.concatenate(parts, (*_differing_axes(whole, parts[0]), 0)[0])
    except ValueError:
        return False
    return joined.shape == whole.shape and _agree(whole, joined)


def _agree(first: dtypes.Array, second: dtypes.Array) -> bool:
    if first.dtype not in dtypes.FLOATS:
        return bool(np.array_equal(first, second))
    finite = np.abs(first[np.isfinite(first)])
    slack = _AGREEMENT * float(finite.mean(dtype=np.float64)) if finite.size else 0.0
    return bool(np.allclose(first, second, rtol=_AGREEMENT, atol=slack, equal_nan=True))
