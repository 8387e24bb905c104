"""Decide by experiment whether the rows of a feed are independent samples."""

from typing import Any

import numpy as np
import onnx_graphsurgeon as gs

from castguard import dtypes
from castguard.data.fit import Layout
from castguard.data.samples import Samples
from castguard.errors import GraphError
from castguard.graph.save import weight_bytes
from castguard.runtime.session import Session

# Below these sizes all rows are tried; above them, the first and the last.
_SMALL_WEIGHT_BYTES = 2**22
_SMALL_FEED_ELEMENTS = 2**18
_FEW_ROWS = 1024
# Kernels sum in another order at another batch size.
_AGREEMENT = 1e-3


def rows_are_independent(
    graph: gs.Graph, layout: Layout, batched: list[str], inputs: list[gs.Tensor]
) -> bool:
    """Whether running rows one by one gives what running them together does."""
    split = layout.in_batches(batched, 1)
    elements = sum(np.prod(layout.arrays[name].shape) for name in batched)
    is_small = (
        split.count <= _FEW_ROWS
        and elements <= _SMALL_FEED_ELEMENTS
        and weight_bytes(graph) <= _SMALL_WEIGHT_BYTES
    )
    tried = range(split.count) if is_small else (0, split.count - 1)
    rows = list(Samples(inputs, [(split, index) for index in tried]))
    whole = rows[0] | {name: np.concatenate([row[name] for row in rows]) for name in batched}
    try:
        session = Session(graph, arena=False)
        together = session.run(whole)
        alone = [session.run(row) for row in rows]
    except GraphError:
        return False
    return all(
        _is_made_of(value, [part[name] for part in alone]) for name, value in together.items()
    )


def _is_made_of(whole: Any, parts: list[Any]) -> bool:
    if not isinstance(whole, np.ndarray) or any(part.ndim != whole.ndim for part in parts):
        return False
    if all(part.shape == whole.shape for part in parts):
        return all(_agree(whole, part) for part in parts)
    axes = [axis for axis, size in enumerate(whole.shape) if size != parts[0].shape[axis]]
    try:
        joined = np.concatenate(parts, axes[0] if axes else 0)
    except ValueError:
        return False
    return joined.shape == whole.shape and _agree(whole, joined)


def _agree(first: dtypes.Array, second: dtypes.Array) -> bool:
    if first.dtype not in dtypes.FLOATS:
        return bool(np.array_equal(first, second))
    finite = np.abs(first[np.isfinite(first)])
    slack = _AGREEMENT * float(finite.mean(dtype=np.float64)) if finite.size else 0.0
    return bool(np.allclose(first, second, rtol=_AGREEMENT, atol=slack, equal_nan=True))
