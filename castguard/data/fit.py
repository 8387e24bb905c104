"""Match a record's arrays to a model's inputs: names, types, and how samples are stacked."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence, Set
from dataclasses import dataclass, field, replace

import numpy as np
import onnx_graphsurgeon as gs

from castguard.base import dtypes
from castguard.base.dtypes import Array
from castguard.base.errors import InputError, suggest
from castguard.base.text import listed
from castguard.data.stored import UNNAMED, AnyArray, DataRecord, Reader
from castguard.graph import ir
from castguard.runtime.batching import Feed

Shape = Sequence[int | str | None]
# TensorRT's limit. A Pad of five axes already takes ten.
_MOST_SHAPE_ELEMENTS = 64


@dataclass(frozen=True, eq=False)
class SampleLayout:
    """How a record divides into `count` samples. An array that is not stacked is in every one."""

    origin: str
    inputs: Mapping[str, gs.Tensor]
    arrays: Mapping[str, AnyArray]
    count: int = 1
    on_batch_axis: Mapping[str, int] = field(default_factory=dict)  # rows in a sample
    on_extra_axis: Set[str] = frozenset()

    @property
    def batched(self) -> list[str]:
        """The inputs of a single feed that share a free leading dimension above one."""
        inputs = self.inputs.values()
        free = (t.name for t in inputs if t.shape is None or any(map(is_dynamic, t.shape[:1])))
        lengths = {name: math.prod(self.arrays[name].shape[:1]) for name in free}
        first = next((length for length in lengths.values() if length > 1), None)
        return [name for name, length in lengths.items() if length == first and self.count == 1]

    def feeds(self, indices: Iterable[int], with_unused: bool = False) -> Iterator[Feed]:
        """Yield these samples, and on request their parts of the arrays that are no inputs."""
        unused = [name for name in self.arrays if with_unused and name not in self.inputs]
        with Reader() as reader:
            for index in indices:
                yield {name: self._part(reader, index, name) for name in (*unused, *self.inputs)}

    def _part(self, reader: Reader, index: int, name: str) -> Array:
        array, like = self.arrays[name], name
        if name not in self.inputs:
            # It is split like an input of the same length.
            stacked = (*self.on_batch_axis, *sorted(self.on_extra_axis))
            like = next((n for n in stacked if self.arrays[n].shape[:1] == array.shape[:1]), name)
        rows = 1 if like in self.on_extra_axis else self.on_batch_axis.get(like)
        values = reader.read(array, slice(index * rows, (index + 1) * rows) if rows else None)
        values = values.reshape(array.shape[1:]) if like in self.on_extra_axis else values
        return _as_input(values, self.inputs[name], self.origin) if name in self.inputs else values

    def sample_bytes(self, name: str) -> int:
        array = self.arrays[name]
        is_divided = name in self.on_extra_axis or name in self.on_batch_axis
        return math.prod(array.shape) * array.dtype.itemsize // (self.count if is_divided else 1)

    def in_batches(self, rows: int) -> "SampleLayout":
        if not (names := self.batched):
            return self
        count = -(-self.arrays[names[0]].shape[0] // rows)
        return replace(self, count=count, on_batch_axis=dict.fromkeys(names, rows))


def is_dynamic(dimension: int | str | None) -> bool:
    return not isinstance(dimension, int) or dimension < 0


def stated_size(dimension: int | str | None) -> int | None:
    """Return an axis's fixed size, or the number that it is named by, as Transformers writes it."""
    return int(text) if (text := str(dimension)).isdecimal() and dimension != "0" else None


def fit_record(
    record: DataRecord, inputs: Sequence[gs.Tensor], batch_size: int | None
) -> SampleLayout:
    """Return how a record divides into samples. Inputs of a fixed size decide their number."""
    defaults = {t.name: value for t in inputs if (value := ir.notes_of(t).default) is not None}
    required = [tensor.name for tensor in inputs if tensor.name not in defaults]
    arrays = {**defaults, **_match_names(record, required)}
    counts: dict[str, int] = {}
    on_batch_axis, on_extra_axis = {}, set()
    for tensor in inputs:
        shape, declared = arrays[tensor.name].shape, tensor.shape
        if declared is None or fits(shape, declared) or (not shape and set(declared) == {1}):
            continue
        batch, rows = declared[0] if declared else None, shape[0] if shape else 0
        is_multiple = isinstance(batch, int) and 0 < batch < rows and not rows % batch
        if rows and fits(shape[1:], declared):
            on_extra_axis.add(tensor.name)
            counts[tensor.name] = shape[0]
        elif isinstance(batch, int) and is_multiple and fits(shape[1:], declared[1:]):
            on_batch_axis[tensor.name] = batch
            counts[tensor.name] = shape[0] // batch
        else:
            raise _wrong_shape(record, tensor, shape)
    if len(set(counts.values())) > 1:
        found = ", ".join(f"{count} of {name!r}" for name, count in counts.items())
        cause = f"{record.origin} has different numbers of samples: {found}"
        raise InputError(cause, "Stack the same number for every input.")
    whole = SampleLayout(record.origin, {tensor.name: tensor for tensor in inputs}, arrays)
    count, rows = next(iter(counts.values()), 1), batch_size or 1
    for name in whole.batched:
        if count > 1 and name not in counts and -(-arrays[name].shape[0] // rows) == count:
            on_batch_axis[name] = rows
    return replace(whole, count=count, on_batch_axis=on_batch_axis, on_extra_axis=on_extra_axis)


def fits(shape: Sequence[int], declared: Shape) -> bool:
    return len(shape) == len(declared) and all(
        is_dynamic(wanted) or size == wanted for size, wanted in zip(shape, declared, strict=True)
    )


def may_be_a_shape(dtype: dtypes.DType | None, shape: Shape) -> bool:
    is_short = all(isinstance(size, int) and 0 <= size <= _MOST_SHAPE_ELEMENTS for size in shape)
    return dtype in {dtypes.INT32, dtypes.INT64} and len(shape) <= 1 and is_short


def is_given_by_value(tensor: gs.Tensor, dims: Sequence[int]) -> bool:
    """Whether `dims` are a shape tensor's values and not its shape, as in trtexec."""
    shape = tensor.shape
    return (
        shape is not None
        and may_be_a_shape(tensor.dtype, shape)
        and len(dims) == (shape[0] if shape else 1)
    )


def dims_text(dims: Shape) -> str:
    """Return the dimensions as trtexec writes them, such as 1x3x224."""
    return "x".join("?" if size is None else str(size) for size in dims) or "scalar"


def shape_text(shape: Shape | None) -> str:
    if shape is None:
        return "[any shape]"
    return f"[{', '.join('?' if size is None else str(size) for size in shape)}]"


def _wrong_shape(record: DataRecord, tensor: gs.Tensor, shape: tuple[int, ...]) -> InputError:
    declared = tensor.shape or ()
    cause = (
        f"input {tensor.name!r} has shape {shape_text(shape)} in {record.origin}, "
        f"but the model takes {shape_text(declared)}"
    )
    if len(shape) == 4 and fits((shape[3], *shape[1:3]), declared[1:]):
        return InputError(cause, "The channels seem to come last: transpose by (0, 3, 1, 2).")
    if fits((1, *shape), declared):
        return InputError(cause, "Add the batch axis.")
    step = "Give it that shape; samples may be stacked on the first or a new axis."
    return InputError(cause, step)


def _match_names(record: DataRecord, names: list[str]) -> Mapping[str, AnyArray]:
    if list(record.arrays) == [UNNAMED] and len(names) == 1:
        return {names[0]: record.arrays[UNNAMED]}
    missing = [name for name in names if name not in record.arrays]
    if not missing:
        return record.arrays
    cause = f"{record.origin} has no array for input {listed(missing)}"
    unused = [name for name in record.arrays if name not in names]
    if not unused or UNNAMED in unused:
        step = f"Save an .npz with an array named for each of {listed(names, 12)}."
        raise InputError(cause, step)
    cause += f"; it has {listed(unused)}, which the model does not take"
    raise InputError(cause, f"Rename {unused[0]!r}. {suggest(unused[0], missing)}")


def _as_input(values: Array, tensor: gs.Tensor, origin: str) -> Array:
    """Return the values in the input's type, and a scalar in its rank."""
    values = values if values.ndim else values.reshape((1,) * len(tensor.shape or ()))
    if (wanted := tensor.dtype) is None or values.dtype == wanted:
        return np.asarray(values, order="C")
    cause = (
        f"input {tensor.name!r} takes {dtypes.name_of(wanted)}, "
        f"but {origin} has {dtypes.name_of(values.dtype)}"
    )
    if wanted.kind == "O" and values.dtype.kind in "US":
        return np.asarray(values.astype(str), object, order="C")
    if wanted.kind == "O" or not (values.dtype.kind in "biuf" or values.dtype == dtypes.BF16):
        raise InputError(cause, f"Save it as {dtypes.name_of(wanted)}.")
    converted = dtypes.convert(values, wanted)
    if dtypes.is_float(wanted):
        lost = np.isfinite(values) & ~np.isfinite(converted)
    else:
        lost = converted != values
    if np.any(lost):
        cause += f" with values that do not fit, such as {values[lost][0]}"
        raise InputError(cause, "Check that this is the right array for that input.")
    return np.asarray(converted, order="C")
