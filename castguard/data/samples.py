"""A sequence of feeds: the user's data divided into samples, or else seeded random inputs."""

import itertools
import math
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import onnx_graphsurgeon as gs

from castguard.base import dtypes, limits
from castguard.base.declare import Shapes
from castguard.base.dtypes import Array
from castguard.base.errors import GraphError, InputError
from castguard.base.text import counted, listed
from castguard.data.fit import SampleLayout, fit_record, stated_size
from castguard.data.sources import Data, DataSet
from castguard.data.stored import UNNAMED
from castguard.graph import ir, walk
from castguard.graph.canonicalize import restore_inputs
from castguard.graph.weights import weight_bytes, weight_of
from castguard.runtime.batching import Batching, Feed
from castguard.runtime.kernels import release_memory
from castguard.runtime.session import Stepper

_RANDOM_WARNING = (
    "Random inputs prove little: real data has other ranges, and can overflow where these do not. "
    "Give --calib."
)
_RANDOM_SAMPLES = 4
# A fixed vector of so few numbers, beside larger inputs, is a setting such as a temperature.
MOST_SETTINGS = 4
# The hashes of larger arrays that hold one value throughout, as dummies do, or count positions.
FLAT, COUNTING = 0, 1
# Long enough to survive the strides of most convolutional networks.
_FREE_LENGTH = 32

# Below these sizes all rows are tried; above them, the first and the last.
_SMALL_WEIGHT_BYTES = 2**22
_SMALL_FEED_ELEMENTS = 2**18
_FEW_ROWS = 1024
# Kernels sum in another order at another batch size.
_AGREEMENT = 1e-3
# Running samples together saves reading the weights for each. It may cost this share of their size.
_BATCH_MEMORY = 1 / 6
_LARGEST_BATCH = 8
# The values decide what these compute, or how much of it.
DATA_DEPENDENT = ("If", "Loop", "NonZero", "NonMaxSuppression", "Compress", "Unique")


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
    # For each sample, a hash of each input's values, so that copies count once.
    digests: Sequence[tuple[int, ...]] = ()

    def __len__(self) -> int:
        return len(self.places)

    def __iter__(self) -> Iterator[Feed]:
        return self.feeds()

    def feeds(self, with_unused: bool = False) -> Iterator[Feed]:
        """Yield each feed, and on request its part of the arrays that the model does not take."""
        for layout, places in itertools.groupby(self.places, key=lambda place: place[0]):
            yield from layout.feeds((index for _, index in places), with_unused)

    def subset(self, indices: Iterable[int]) -> "Samples":
        places = [self.places[index] for index in indices]
        return replace(self, places=places, derived=0, digests=())


def read_inputs(data: Data, graph: gs.Graph, scratch: Path) -> DataSet:
    """Read a model's data. An input with a default becomes an input of `graph` if it is fed."""
    _require_tensor_inputs(graph.inputs)
    required = [tensor.name for tensor in graph.inputs if ir.notes_of(tensor).default is None]
    optional = [info.name for info in ir.notes_of(graph).optional_inputs]
    found = DataSet(data, required, scratch, optional=optional)
    restore_inputs(graph, {name for record in found.records for name in record.arrays})
    return found


def open_samples(
    found: DataSet,
    inputs: Sequence[gs.Tensor],
    batch_size: int | None,
    graph: gs.Graph | None,
) -> Samples:
    """Return the data as samples. It is read through once, so that errors come before any work.

    Without a `batch_size`, a batch is split if `graph` gives the same results for each row alone.
    """
    names = [tensor.name for tensor in inputs]
    layouts = _fitting(found, inputs, batch_size)
    if names and not any(layout.sample_bytes(name) for layout in layouts for name in names):
        raise InputError("every array in the data is empty", "Give at least one sample.")
    layouts, how, batching = _divide(layouts, batch_size, graph)
    _require_within_limits(layouts, names)
    places = [(layout, index) for layout in layouts for index in range(layout.count)]
    source = layouts[0].origin if len(layouts) == 1 else counted(len(layouts), "record")
    digests = list(map(_digest, Samples(inputs, places)))
    copies = "" if len(set(digests)) == len(places) else f" ({len(set(digests)):,} distinct)"
    description = f"{counted(len(places), 'sample')}{copies} from {source}, {how}"
    if unused := {n: None for each in layouts for n in each.arrays if n not in (*names, UNNAMED)}:
        found.warnings.append(f"The model has no input {listed(unused)}; that data is not used.")
    batching = batching or Batching()
    return Samples(inputs, places, description, found.warnings, False, batching, digests=digests)


def _fitting(
    found: DataSet, inputs: Sequence[gs.Tensor], batch_size: int | None
) -> list[SampleLayout]:
    """Return the records' layouts, less those of labels or answers that lie among the samples."""
    layouts, misfits = [], dict[str, InputError]()
    for record in found.records:
        try:
            layouts.append(fit_record(record, inputs, batch_size))
        except InputError as error:
            if not record.may_be_targets:
                raise
            misfits[record.origin] = error
    if not layouts:
        empty = InputError("the data has no samples", "Give at least one.")
        raise next(iter(misfits.values()), empty)
    if misfits:
        found.warnings.append(f"Skipped, as labels that fit no input: {listed(misfits, 20)}.")
    return layouts


def _digest(feed: Feed) -> tuple[int, ...]:
    return tuple(_hash(x.astype(str) if x.dtype.hasobject else x) for x in feed.values())


def _hash(values: Array) -> int:
    if values.size > MOST_SETTINGS:
        if (values == values.flat[0]).all():
            return FLAT
        if values.dtype.kind == "i" and (values == np.arange(values.shape[-1])).all():
            return COUNTING
    return hash((values.shape, values.tobytes()))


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
    layouts: list[SampleLayout], batch_size: int | None, graph: gs.Graph | None
) -> tuple[list[SampleLayout], str, Batching | None]:
    """Return the layouts divided into samples, how in words, and how samples may run together."""
    fixed = {rows for layout in layouts for rows in layout.on_batch_axis.values()}
    if batch_size is not None and fixed and batch_size not in fixed:
        raise _unusable_batch_size(layouts, batch_size, max(fixed))
    if any(layout.on_extra_axis for layout in layouts):
        return layouts, "stacked on an extra axis", None
    if fixed:
        return layouts, f"in batches of {max(fixed)}, as the model takes them", None
    if (first := next((layout for layout in layouts if layout.batched), None)) is None:
        return layouts, "read as it is", None
    if batch_size is not None:
        divided = [layout.in_batches(batch_size) for layout in layouts]
        return divided, f"in batches of {batch_size}", None
    # The test reads rows, so their size is checked first.
    _require_within_limits([first.in_batches(1)], first.batched)
    if graph is None or (batching := _try_splitting(graph, first)) is None:
        return layouts, "not split, since rows run alone do not give the results of the whole", None
    return [each.in_batches(1) for each in layouts], "split along the batch axis", batching


def _unusable_batch_size(layouts: list[SampleLayout], batch_size: int, fixed: int) -> InputError:
    layout = next(each for each in layouts if each.on_batch_axis)
    if free := replace(layout, count=1).batched:
        cause = (
            f"--batch-size is {batch_size}, but {layout.origin} has "
            f"{counted(layout.arrays[free[0]].shape[0], 'row')} of {free[0]!r} for the "
            f"{layout.count} samples of {listed(n for n in layout.on_batch_axis if n not in free)}"
        )
        return InputError(cause, "Give one batch for each sample, or leave the option out.")
    cause = f"--batch-size is {batch_size}, but the model's batch is fixed at {fixed}"
    return InputError(cause, "Leave the option out.")


def random_samples(inputs: Sequence[gs.Tensor], seed: int, shapes: Shapes) -> Samples:
    """Return random feeds. A size in `shapes` applies to every axis of the same name."""
    _require_tensor_inputs(inputs)
    generator = np.random.default_rng(seed)
    sizes = {
        _key_of(tensor, axis): size
        for tensor in inputs
        for axis, size in enumerate(shapes.get(tensor.name, ()))
    }
    chosen = [(t, _shape_of(t, sizes, len(shapes.get(t.name, (1,))))) for t in inputs]
    feeds = [{t.name: _draw(t, s, generator) for t, s in chosen} for _ in range(_RANDOM_SAMPLES)]
    places = [(SampleLayout("the random data", {t.name: t for t in inputs}, x), 0) for x in feeds]
    description = f"{_RANDOM_SAMPLES} random samples (seed {seed}), which prove little"
    digests = list(map(_digest, feeds))
    return Samples(inputs, places, description, [_RANDOM_WARNING], True, digests=digests)


def _key_of(tensor: gs.Tensor, axis: int) -> Hashable:
    symbol = tensor.shape[axis] if axis < len(tensor.shape or ()) and tensor.shape else None
    return symbol if isinstance(symbol, str) else (tensor.name, axis)


def _shape_of(tensor: gs.Tensor, sizes: Mapping[Hashable, int], rank: int) -> list[int]:
    """Return the input's shape with a size for each axis. `rank` serves if it declares none."""
    declared = [None] * rank if tensor.shape is None else tensor.shape
    return [
        sizes.get(_key_of(tensor, axis), 1 if axis == 0 and len(declared) > 1 else _FREE_LENGTH)
        if (stated := stated_size(size)) is None
        else sizes.get(size, stated)
        for axis, size in enumerate(declared)
    ]


def _draw(tensor: gs.Tensor, shape: list[int], generator: "np.random.Generator") -> Array:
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


def _try_splitting(graph: gs.Graph, layout: SampleLayout) -> Batching | None:
    """Return how rows may be batched, or None if they give other results alone than together."""
    batched, split, weights = layout.batched, layout.in_batches(1), weight_bytes(graph)
    elements = sum(math.prod(layout.arrays[name].shape) for name in batched)
    is_small_feed = split.count <= _FEW_ROWS and elements <= _SMALL_FEED_ELEMENTS
    is_small = is_small_feed and weights <= _SMALL_WEIGHT_BYTES
    tried = range(split.count) if is_small else (0, split.count - 1)
    rows = list(split.feeds(tried))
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
    axes, is_regular = {}, True
    for name, whole in together.items():
        if not _is_made_of(whole, [part[name] for part in alone]):
            return None
        if differing := _differing_axes(whole, alone[0][name]):
            axes[name] = axis = differing[0]
            is_regular &= whole.shape[axis] == len(rows) * alone[0][name].shape[axis]
    # With such ops, two rows say too little about the rest to run them together.
    if not is_regular or any(node.op in DATA_DEPENDENT for node in walk.all_nodes(graph)):
        return Batching()
    return Batching(min(max(affordable, 1), _LARGEST_BATCH), batched, axes)


def _differing_axes(whole: Array, part: Array) -> list[int]:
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


def _agree(first: Array, second: Array) -> bool:
    if (is_equal := bool(np.array_equal(first, second))) or first.dtype not in dtypes.FLOATS:
        return is_equal
    finite = np.abs(first[np.isfinite(first)])
    slack = _AGREEMENT * float(finite.mean(dtype=np.float64)) if finite.size else 0.0
    return bool(np.allclose(first, second, rtol=_AGREEMENT, atol=slack, equal_nan=True))
