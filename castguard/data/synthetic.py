"""Seeded random inputs, for a run without calibration data."""

import math
from collections.abc import Hashable, Mapping, Sequence

import numpy as np
import onnx_graphsurgeon as gs

from castguard.base import dtypes, limits
from castguard.base.declare import Shapes
from castguard.base.dtypes import Array
from castguard.data.fit import SampleLayout, is_dynamic
from castguard.data.samples import Samples, require_tensor_inputs
from castguard.graph import walk
from castguard.graph.weights import weight_of

WARNING = (
    "No calibration data was given. Random inputs prove little: real data has other ranges "
    "and can overflow where these do not. Pass --calib."
)
_SAMPLES = 4
# Long enough to survive the strides of most convolutional networks.
_FREE_LENGTH = 32


def random_samples(inputs: Sequence[gs.Tensor], seed: int, shapes: Shapes) -> Samples:
    """Return random feeds. A size in `shapes` applies to every axis of the same name."""
    require_tensor_inputs(inputs)
    generator = np.random.default_rng(seed)
    sizes = {
        _key_of(tensor, axis): size
        for tensor in inputs
        for axis, size in enumerate(shapes.get(tensor.name, ()))
    }
    feeds = [
        {
            t.name: _draw(t, _shape_of(t, sizes, len(shapes.get(t.name, (1,)))), generator)
            for t in inputs
        }
        for _ in range(_SAMPLES)
    ]
    places = [(SampleLayout("the random data", feed), 0) for feed in feeds]
    description = f"{_SAMPLES} random samples (seed {seed}), which prove little"
    return Samples(inputs, places, description, [WARNING], is_random=True)


def _key_of(tensor: gs.Tensor, axis: int) -> Hashable:
    symbol = tensor.shape[axis] if axis < len(tensor.shape or ()) and tensor.shape else None
    return symbol if isinstance(symbol, str) else (tensor.name, axis)


def _shape_of(tensor: gs.Tensor, sizes: Mapping[Hashable, int], rank: int) -> list[int]:
    """Return the input's shape with a size for each axis. `rank` serves if it declares none."""
    declared = [None] * rank if tensor.shape is None else tensor.shape
    return [
        sizes.get(_key_of(tensor, axis), 1 if axis == 0 and len(declared) > 1 else _FREE_LENGTH)
        if is_dynamic(size)
        else int(size or 0)
        for axis, size in enumerate(declared)
    ]


def _draw(tensor: gs.Tensor, shape: list[int], generator: np.random.Generator) -> Array:
    limits.require_possible_sample(tensor.name, math.prod(shape) * dtypes.INT64.itemsize)
    if tensor.dtype in dtypes.FLOATS:
        return np.asarray(generator.standard_normal(shape, np.float32))
    if tensor.dtype is not None and tensor.dtype.kind == "O":
        return np.asarray(generator.integers(0, 10, shape)).astype(str)
    if tensor.dtype == np.uint8:
        return np.asarray(generator.integers(0, 256, shape))
    if rows := _table_rows(tensor):
        return np.asarray(generator.integers(0, rows, shape))
    # One is a valid mask, length and index alike.
    return np.ones(shape, np.int64)


def _table_rows(tensor: gs.Tensor) -> int | None:
    """Return the length of the shortest table that `tensor` indexes, directly or reshaped."""
    reshaped = [n.outputs[0] for n in tensor.outputs if walk.op_of(n) in ("Reshape", "Cast")]
    lengths = [
        weight_of(table).shape[node.attrs.get("axis", 0)]
        for index in (tensor, *reshaped)
        for node in index.outputs
        if walk.op_of(node) == "Gather" and isinstance(table := node.inputs[0], gs.Constant)
    ]
    return min(lengths, default=None)
