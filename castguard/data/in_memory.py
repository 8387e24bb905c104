"""Read data that a program passes or yields: arrays, tensors, mappings, a DataLoader's tuples."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from castguard.base import limits
from castguard.base.dtypes import Array
from castguard.base.errors import InputError
from castguard.base.text import listed, one_line
from castguard.base.user_code import explaining_user_errors, function_in_file, running_from
from castguard.data.stored import UNNAMED, DataRecord, DataSet, spooled

_AN_ENTRY = "Give a mapping from input names to arrays, or a tuple that starts with the inputs."


def _is_array(value: object) -> bool:
    """Whether this is one array, of NumPy, PyTorch or another library, and not a collection."""
    return hasattr(value, "__array__") and not isinstance(value, Mapping)


def read_object(data: Any, names: Sequence[str], scratch: Path) -> DataSet:
    """Read an array or a mapping of arrays in place, or else a function or an iterable of feeds."""
    if _is_array(data) or isinstance(data, Mapping):
        arrays, unread = _arrays_of(data, names, "the data")
        return DataSet([DataRecord("the data", arrays)], _unread_warnings(unread))
    if callable(data) and not isinstance(data, Iterable):
        data = _entries_from(data)
    return read_entries(data, names, "the data", scratch)


def read_entries(entries: Any, names: Sequence[str], origin: str, scratch: Path) -> DataSet:
    """Go through an iterable once. Each entry is copied to `scratch`, since it may be reused."""
    if not isinstance(entries, Iterable) and not hasattr(entries, "__getitem__"):
        cause = f"{origin} is of type {type(entries).__name__}, which has no samples"
        raise InputError(cause, "Give a path, an array, a mapping, or an iterable of feeds.")
    found = DataSet()
    unread: dict[str, None] = {}
    for number, entry in enumerate(entries):
        step = "Make it end sooner."
        limits.require_at_most(f"{origin} has", number + 1, limits.MOST_SAMPLES, "entries", step)
        arrays, others = _arrays_of(entry, names, f"entry {number} of {origin}")
        unread |= dict.fromkeys(others)
        stored = {name: spooled(values, scratch) for name, values in arrays.items()}
        found.records.append(DataRecord(f"{origin}, entry {number}", stored))
        if not number and len(names) > 1 and _is_positional(entry):
            found.warnings.append(f"Each entry's items are taken for {listed(names)}, in order.")
    found.warnings += _unread_warnings(unread)
    return found


def _entries_from(function: Callable[[], Any]) -> Any:
    data = function()
    return [data] if _is_array(data) or isinstance(data, Mapping) else data


def read_script(path: Path, function: str, names: Sequence[str], scratch: Path) -> DataSet:
    """Run a data loader script of Polygraphy's kind. It may import the modules beside it."""
    with explaining_user_errors(f"the data loader {path}"), running_from(path.resolve().parent):
        entries = _entries_from(function_in_file(path, function))
        return read_entries(entries, names, f"{path}:{function}", scratch)


def _is_positional(entry: Any) -> bool:
    return isinstance(entry, tuple | list) and not (entry and isinstance(entry[0], Mapping))


def _arrays_of(entry: Any, names: Sequence[str], origin: str) -> tuple[dict[str, Array], list[str]]:
    """Return an entry's arrays by name, and the names of its other values that are no arrays."""
    values = dict(_named(entry, names, origin))
    has_inputs = all(name in values for name in names)
    arrays, unread = {}, []
    for name, value in values.items():
        try:
            arrays[name] = plain_array(name, value)
        except InputError:
            if name in names or not has_inputs:
                raise
            unread.append(name)
    return arrays, unread


def _named(entry: Any, names: Sequence[str], origin: str) -> Iterator[tuple[str, Any]]:
    """Name the values of `x`, `{...}`, `(x1, x2, y)`, `((x1, x2), y)` or `({...}, y)`."""
    if hasattr(entry, "_asdict") and set(names) <= set(entry._fields):
        entry = entry._asdict()
    if isinstance(entry, Mapping):
        yield from entry.items()
        return
    if _is_array(entry):
        yield UNNAMED, entry
        return
    if not isinstance(entry, tuple | list) or not entry:
        raise InputError(f"{origin} is of type {type(entry).__name__}, and no feed", _AN_ENTRY)
    first, used = entry[0], 1
    if isinstance(first, Mapping):
        yield from first.items()
    elif (
        isinstance(first, tuple | list) and len(first) == len(names) and all(map(_is_array, first))
    ):
        yield from zip(names, first, strict=True)
    elif (used := len(names)) <= len(entry):
        yield from zip(names, entry, strict=False)
    else:
        cause = f"{origin} has too few items for the inputs {listed(names)}"
        raise InputError(cause, _AN_ENTRY)
    yield from ((f"item {index}", entry[index]) for index in range(used, len(entry)))


def _unread_warnings(names: Iterable[str]) -> list[str]:
    text = listed(names)
    return [f"The data's {text} is no input and no array; it is not used."] if text else []


def plain_array(name: str, value: Any) -> Array:
    """Return `value` as an array that NumPy can save. Raises InputError if it is none."""
    step = "Give one array per input, and a list of feeds for samples of different shapes."
    try:
        array = _from_torch(value) if hasattr(value, "is_quantized") else np.asarray(value)
    except ValueError as error:
        raise InputError(f"the data for {name!r} is ragged", step) from error
    except (TypeError, RuntimeError) as error:
        cause = f"the data for {name!r} gives no NumPy array ({one_line(error, 120)})"
        raise InputError(cause, step) from error
    if not array.dtype.hasobject:
        return array
    if all(isinstance(item, str) for item in array.flat):
        return array.astype(str)
    raise InputError(f"the data for {name!r} is not an array of numbers", step)


def _from_torch(tensor: Any) -> Array:
    tensor = tensor.detach().cpu()
    tensor = tensor.dequantize() if tensor.is_quantized else tensor.to_dense()
    if tensor.is_floating_point() and tensor.element_size() < 4:
        # NumPy lacks BF16 and FP8, and FP32 represents them exactly.
        tensor = tensor.float()
    return np.asarray(tensor.numpy(force=True))
