"""A sequence of feeds: the user's data, or seeded random inputs where there is none."""

import itertools
import math
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
import onnx_graphsurgeon as gs

from castguard.base import dtypes, limits
from castguard.base.declare import Shapes
from castguard.base.dtypes import Array
from castguard.base.errors import InputError
from castguard.base.text import counted, listed
from castguard.data.fit import SampleLayout, batched_inputs, fit_record, is_dynamic
from castguard.data.sources import Data, read_data
from castguard.data.stored import UNNAMED, Reader
from castguard.graph import ir, walk
from castguard.graph.weights import weight_of
from castguard.runtime.batching import Batching, Feed

# Gives None unless the rows of a feed, along these inputs' first axis, are independent samples.
SplitTest = Callable[[SampleLayout, list[str]], Batching | None]
_RANDOM_WARNING = (
    "No calibration data was given. Random inputs prove little: real data has other ranges "
    "and can overflow where these do not. Pass --calib."
)
_RANDOM_SAMPLES = 4
# Long enough to survive the strides of most convolutional networks.
_FREE_LENGTH = 32


@dataclass(frozen=True)
class Samples:
    """Feeds in the model's input types, read from their files on each visit."""

    inputs: Sequence[gs.Tensor]
    places: Sequence[tuple[SampleLayout, int]]
    description: str = ""
    warnings: list[str] = field(default_factory=list)
    is_random: bool = False
    batching: Batching = field(default_factory=Batching)
    # How many samples, at the end, castguard derived from the user's data.
    derived: int = 0

    def __len__(self) -> int:
        return len(self.places)

    def __iter__(self) -> Iterator[Feed]:
        for layout, reader, index in self._visit():
            yield {tensor.name: layout.read(reader, index, tensor) for tensor in self.inputs}

    def with_unused_arrays(self) -> Iterator[Feed]:
        """Yield each feed, with its part of the arrays that the model does not take."""
        for layout, reader, index in self._visit():
            feed = {tensor.name: layout.read(reader, index, tensor) for tensor in self.inputs}
            unused = [name for name in layout.arrays if name not in feed]
            yield {name: layout.read_unused(reader, index, name) for name in unused} | feed

    def _visit(self) -> Iterator[tuple[SampleLayout, Reader, int]]:
        for _, run in itertools.groupby(self.places, key=lambda place: id(place[0])):
            with Reader() as reader:
                yield from ((layout, reader, index) for layout, index in run)

    def subset(self, indices: Iterable[int]) -> "Samples":
        return replace(self, places=[self.places[index] for index in indices], derived=0)


def open_samples(
    data: Data,
    inputs: Sequence[gs.Tensor],
    scratch: Path,
    batch_size: int | None,
    can_split: SplitTest,
) -> Samples:
    """Return `data` as samples. It is read through once, so that errors come before any work."""
    _require_tensor_inputs(inputs)
    names = [tensor.name for tensor in inputs]
    found = read_data(data, names, scratch)
    if not (records := found.records):
        raise InputError("the data has no samples", "Give at least one.")
    layouts = [fit_record(record, inputs, batch_size) for record in records]
    if names and not any(layout.sample_bytes(name) for layout in layouts for name in names):
        raise InputError("every array in the data is empty", "Give at least one sample.")
    layouts, how, batching = _divide(layouts, inputs, batch_size, can_split)
    _require_within_limits(layouts, names)
    places = [(layout, index) for layout in layouts for index in range(layout.count)]
    source = records[0].origin if len(records) == 1 else counted(len(records), "record")
    description = f"{counted(len(places), 'sample')} from {source}, {how}"
    samples = Samples(inputs, places, description, found.warnings, batching=batching or Batching())
    unused = {name: None for r in records for name in r.arrays if name not in (*names, UNNAMED)}
    if unused:
        samples.warnings.append(f"The model has no input {listed(unused)}; that data is not used.")
    samples.warnings.extend(_check_values(samples))
    return samples


def _require_within_limits(layouts: list[SampleLayout], names: list[str]) -> None:
    count, step = sum(layout.count for layout in layouts), "Use fewer, or a larger --batch-size."
    limits.require_at_most("the data has", count, limits.MOST_SAMPLES, "samples", step)
    for layout in layouts:
        for name in names:
            limits.require_possible_sample(name, layout.sample_bytes(name))


def _require_tensor_inputs(inputs: Sequence[gs.Tensor]) -> None:
    for tensor in inputs:
        if ir.container_type_of(tensor) is not None or tensor.dtype is None:
            cause = f"input {tensor.name!r} is not a plain tensor, and data files have only those"
            raise InputError(cause, "Export the model with one tensor input for each element.")


def _divide(
    layouts: list[SampleLayout],
    inputs: Sequence[gs.Tensor],
    batch_size: int | None,
    can_split: SplitTest,
) -> tuple[list[SampleLayout], str, Batching | None]:
    batched = [batched_inputs(layout, inputs) for layout in layouts]
    fixed = {rows for layout in layouts for rows in layout.on_batch_axis.values()}
    if batch_size is not None and fixed and batch_size not in fixed:
        raise _unusable_batch_size(layouts, inputs, batch_size, max(fixed))
    if any(layout.on_extra_axis for layout in layouts):
        return layouts, "stacked on an extra axis", None
    if fixed:
        return layouts, f"in batches of {max(fixed)}, as the model takes them", None
    first = next((pair for pair in zip(layouts, batched, strict=True) if pair[1]), None)
    if first is None:
        return layouts, "read as it is", None
    how, batching = f"in batches of {batch_size}", None
    if batch_size is None:
        # The test reads rows, so their size is checked first.
        _require_within_limits([first[0].in_batches(first[1], 1)], first[1])
        how, batching = "split along the batch axis", can_split(*first)
        if batching is None:
            how = "not split, since rows run alone do not give the results of the whole"
            return layouts, how, None
    divided = [
        layout.in_batches(names, batch_size or 1) if names else layout
        for layout, names in zip(layouts, batched, strict=True)
    ]
    return divided, how, batching


def _unusable_batch_size(
    layouts: list[SampleLayout], inputs: Sequence[gs.Tensor], batch_size: int, fixed: int
) -> InputError:
    layout = next(each for each in layouts if each.on_batch_axis)
    if free := batched_inputs(replace(layout, count=1), inputs):
        cause = (
            f"--batch-size is {batch_size}, but {layout.origin} has "
            f"{counted(layout.arrays[free[0]].shape[0], 'row')} of {free[0]!r} for the "
            f"{layout.count} samples of {listed(n for n in layout.on_batch_axis if n not in free)}"
        )
        return InputError(cause, "Give one batch for each sample, or leave the option out.")
    cause = f"--batch-size is {batch_size}, but the model's batch is fixed at {fixed}"
    return InputError(cause, "Leave the option out.")


def _check_values(samples: Samples) -> list[str]:
    first_seen: dict[tuple[str, str], int] = {}
    for index, feed in enumerate(samples):
        for name, values in feed.items():
            for kind, test in (("NaN", np.isnan), ("Inf", np.isinf)):
                if values.dtype in dtypes.FLOATS and test(values).any():
                    first_seen.setdefault((name, kind), index)
    return [
        f"Input {name!r} has {kind}, first in sample {index}. Results there check little."
        for (name, kind), index in first_seen.items()
    ]


def random_samples(inputs: Sequence[gs.Tensor], seed: int, shapes: Shapes) -> Samples:
    """Return random feeds. A size in `shapes` applies to every axis of the same name."""
    _require_tensor_inputs(inputs)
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
        for _ in range(_RANDOM_SAMPLES)
    ]
    places = [(SampleLayout("the random data", feed), 0) for feed in feeds]
    description = f"{_RANDOM_SAMPLES} random samples (seed {seed}), which prove little"
    return Samples(inputs, places, description, [_RANDOM_WARNING], is_random=True)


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
