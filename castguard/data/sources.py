"""Read data in any of its forms: a folder, a file, a script, or a program's own objects."""

import base64
import codecs
import io
import logging
import os
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import IO, Any, Literal, TypeAlias

import ijson
import numpy as np
import onnx
from google.protobuf.message import DecodeError

from castguard.base import limits
from castguard.base.dtypes import Array
from castguard.base.errors import InputError
from castguard.base.files import require_file
from castguard.base.formats.recording import RECORDING, load_recording
from castguard.base.text import counted, listed, one_line
from castguard.base.user_code import explaining_user_errors, function_in_file, running_from
from castguard.data import stored
from castguard.data.stored import UNNAMED, DataRecord, DataSet, StoredArray, index_npy, index_npz

log = logging.getLogger(__name__)

Data: TypeAlias = (
    str | os.PathLike[str] | Array | Mapping[str, Any] | Iterable[Any] | Callable[[], Iterable[Any]]
)

# As Polygraphy's --data-loader-script takes it.
_SCRIPT = re.compile(r"(?P<file>.+\.py)(?::(?P<function>\w+))?", re.DOTALL)
_TEST_SET = re.compile(r"test_data_set_\d+")
_TEST_TENSOR = re.compile(r"(input|output)_(\d+)\.pb")
# What people call the files with a model's answers, or the right ones.
_TARGET = re.compile(
    r"(?:^|[\W_\d])(?:y|gt|(?:label|target|output|logit|pred|prediction)s?|expected)(?:$|[\W_\d])",
    re.IGNORECASE,
)

_FORMS = (
    "Use an .npz, an .npy, Polygraphy's .json, a folder of them, a data loader script, "
    "or `castguard record -o DIR -- python app.py`."
)
_RECORD = (
    "Only your application knows how they are prepared, so record what it feeds the model: "
    "`castguard record -o DIR -- python app.py`, then --calib DIR. Or give --calib a script "
    "whose load_data() yields {input name: array}."
)
_TORCH = (
    "Loading a pickle can run code, so convert it yourself: "
    "numpy.savez('calib.npz', INPUT=torch.load(FILE).numpy())."
)
_RAW = (
    "Raw bytes have no shape or type. Add them: "
    "numpy.savez('calib.npz', INPUT=numpy.fromfile(FILE, 'float32').reshape(SHAPE))."
)
# How to get from files that castguard does not read to data that it does.
_NEXT_STEPS = {
    **dict.fromkeys((".jpg", ".jpeg", ".png", ".bmp", ".webp", ".tif", ".tiff", ".gif"), _RECORD),
    **dict.fromkeys((".ppm", ".wav", ".flac", ".mp3", ".mp4", ".txt", ".jsonl", ".csv"), _RECORD),
    **dict.fromkeys((".pt", ".pth", ".pkl"), _TORCH),
    **dict.fromkeys((".bin", ".raw", ".dat"), _RAW),
}
# An array of NumPy's greatest rank, 64, inside Polygraphy's deepest wrapping.
_DEEPEST_JSON = 80
_JSON_NESTING = {"start_array": 1, "start_map": 1, "end_array": -1, "end_map": -1}

_AN_ENTRY = "Give a mapping from input names to arrays, or a tuple that starts with the inputs."


def data_files(data: Data | None) -> list[Path]:
    """Return the files that `data` names, in the order in which they are read."""
    if not isinstance(data, str | os.PathLike):
        return []
    path, _ = _path_and_function(data)
    return _files_in(path) if path.is_dir() else [path]


def read_data(
    data: Data,
    names: Sequence[str],
    scratch: Path,
    side: Literal["input", "output"] = "input",
    optional: Sequence[str] = (),
) -> DataSet:
    """Read `data` for a model with these inputs, or these outputs. It may lack the `optional` ones.

    What cannot be read piecewise from where it is gets spooled to `scratch`.
    """
    if not isinstance(data, str | os.PathLike):
        return _read_object(data, names, scratch)
    path, function = _path_and_function(data)
    if path.is_dir():
        return _read_folder(path, names, scratch, side, optional)
    if function:
        return _read_script(path, function, names, scratch)
    return _read_file(path, names, scratch)


def _path_and_function(text: str | os.PathLike[str]) -> tuple[Path, str | None]:
    if text == "":
        # As from a shell variable that is not set. Path would read it as the working folder.
        raise InputError("the path of the data is empty", "Name a file or a folder.")
    if script := _SCRIPT.fullmatch(os.fspath(text)):
        return Path(script["file"]), script["function"] or "load_data"
    return Path(text), None


def _files_in(folder: Path) -> list[Path]:
    """Return every file that reading `folder` may open, whatever the model."""
    if recording := _recording_in(folder):
        return [recording, *(recording.parent / f for f in load_recording(recording).array_files)]
    if test_sets := _test_sets(folder):
        return [p for each in test_sets for p in _entries(each) if _TEST_TENSOR.fullmatch(p.name)]
    entries = _entries(folder)
    for suffixes in ((".npz", ".npy"), (".json",), (".pb",)):
        if found := [path for path in entries if path.suffix.lower() in suffixes]:
            return found
    kinds = [path.suffix.lower() for path in entries if path.suffix.lower() in _NEXT_STEPS]
    if not kinds:
        raise InputError(f"the data folder {folder} has no data files", _FORMS)
    commonest = max(dict.fromkeys(kinds), key=kinds.count)
    cause = f"the data folder {folder} has {commonest} files, which castguard does not read"
    raise InputError(cause, _NEXT_STEPS[commonest])


def _read_folder(
    folder: Path, names: Sequence[str], scratch: Path, side: str, optional: Sequence[str]
) -> DataSet:
    """Read a folder. `names` are the model's inputs, or its outputs if `side` is "output"."""
    if recording := _recording_in(folder):
        return _read_recording(recording)
    if test_sets := _test_sets(folder):
        records = [_read_test_set(each, names, scratch, side) for each in test_sets]
        # The model and the other side's tensors are a part of this layout.
        own = [*test_sets, *_files_in(folder), *folder.glob("*.onnx")]
        return DataSet(records, _skipped([folder, *test_sets], own, side))
    files, found = _files_in(folder), DataSet()
    for path in files:
        require_file(path, "data file")
    arrays = [path for path in files if path.suffix.lower() == ".npy"]
    groups = _named_for(arrays, names, optional)
    for group in groups:
        origin = folder if len(groups) == 1 else group[names[0]]
        found.records.append(DataRecord(str(origin), {n: index_npy(p) for n, p in group.items()}))
    if groups:
        files = [path for path in files if path.suffix.lower() != ".npy"]
    for path in files:
        part, may_be_targets = _read_file(path, names, scratch), bool(_TARGET.search(path.stem))
        found.records += (replace(each, may_be_targets=may_be_targets) for each in part.records)
        found.warnings += part.warnings
    used = [*files, *(path for group in groups for path in group.values())]
    found.warnings += _skipped([folder], used, side)
    return found


def _skipped(folders: list[Path], used: list[Path], side: str) -> list[str]:
    """Return a warning that names the unused entries of `folders`. The first contains the rest."""
    home, known = folders[0], set(used)
    entries = (path for folder in dict.fromkeys(folders) for path in _entries(folder))
    names = [path.relative_to(home).as_posix() for path in entries if path not in known]
    for name in names:
        log.info("skipped %s", home / name)
    return [f"Skipped in {home}, as no {side}'s data: {listed(names, 20)}."] if names else []


def _entries(folder: Path) -> list[Path]:
    # Files that start with a dot are macOS's and editors' companions of the real ones.
    return sorted((p for p in folder.iterdir() if p.name[0] != "."), key=_natural_order)


def _natural_order(path: Path) -> list[str]:
    return [part.zfill(20) if part.isdigit() else part for part in re.split(r"(\d+)", path.name)]


def _named_for(
    files: list[Path], names: Sequence[str], optional: Sequence[str]
) -> list[dict[str, Path]]:
    """Return the files of each record, if they are INPUT.npy, INPUT_7.npy or 7_INPUT.npy."""
    if not names:
        return []
    choices = "|".join(map(re.escape, sorted([*names, *optional], key=len, reverse=True)))
    pattern = re.compile(rf"(\d*?)[-_.]?({choices})(?:[-_.]?(\d+))?")
    groups: dict[tuple[str, str], dict[str, Path]] = defaultdict(dict)
    for path in files:
        if match := pattern.fullmatch(path.stem):
            groups[match[1], match[3] or ""][match[2]] = path
    if not {name for group in groups.values() for name in group} >= set(names):
        return []
    # A file without a number, such as a fixed mask, serves each sample that lacks its own.
    shared = groups.get(("", ""), {})
    if not shared.keys() >= set(names):
        groups.pop(("", ""), None)
    for group in groups.values():
        if lacking := [name for name in names if name not in group | shared]:
            cause = f"{next(iter(group.values()))} has no companion for {listed(lacking)}"
            raise InputError(cause, "Save one file for each input of each sample.")
    return [shared | group for group in groups.values()]


def _recording_in(folder: Path) -> Path | None:
    if (folder / RECORDING).is_file():
        return folder / RECORDING
    entries = _entries(folder)
    found = [path for path in entries if (path / RECORDING).is_file()]
    # The folder's own data files outrank a recording that happens to lie in it.
    if not found or any(path.suffix.lower() in (".npz", ".npy") for path in entries):
        return None
    if len(found) > 1:
        cause = f"{folder} has the recordings of {counted(len(found), 'model')}"
        raise InputError(cause, f"Give this model's own: one of {listed(map(str, found), 12)}.")
    return found[0] / RECORDING


def _read_recording(path: Path) -> DataSet:
    @cache
    def array(name: str) -> StoredArray:
        require_file(path.parent / name, "recorded array")
        return index_npy(path.parent / name)

    recording = load_recording(path)
    feeds = ({name: array(file) for name, file in feed.items()} for feed in recording.samples)
    records = [DataRecord(f"{path.parent}, feed {n}", feed) for n, feed in enumerate(feeds)]
    return DataSet(records, [f"When it was recorded: {text}" for text in recording.warnings])


def _test_sets(folder: Path) -> list[Path]:
    """Return the folders that have the layout of ONNX's tests and its model zoo."""
    entries = _entries(folder)
    if any(_TEST_TENSOR.fullmatch(path.name) for path in entries):
        return [folder]
    return [path for path in entries if _TEST_SET.fullmatch(path.name) and path.is_dir()]


def _read_test_set(folder: Path, names: Sequence[str], scratch: Path, side: str) -> DataRecord:
    """Read one test set. Tensors go by their names where those fit, and else by number."""
    tensors = {
        int(match[2]): _read_tensor_proto(path, scratch)
        for path in _entries(folder)
        if (match := _TEST_TENSOR.fullmatch(path.name)) and match[1] == side
    }
    by_name = dict(tensors.values())
    if set(names) <= by_name.keys() or (tensors and by_name.keys() <= set(names)):
        return DataRecord(str(folder), by_name)
    if list(tensors) != list(range(len(names))):
        cause = f"{folder} has {counted(len(tensors), f'{side}_N.pb file')}"
        raise InputError(cause, f"Give one for each of {listed(names, 12)}, numbered from 0.")
    return DataRecord(str(folder), {names[number]: array for number, (_, array) in tensors.items()})


def _read_file(path: Path, names: Sequence[str], scratch: Path) -> DataSet:
    require_file(path, "data file")
    suffix = path.suffix.lower()
    if suffix == ".npz":
        return DataSet([DataRecord(str(path), index_npz(path))])
    if suffix in (".npy", ".pb"):
        array = index_npy(path) if suffix == ".npy" else _read_tensor_proto(path, scratch)[1]
        return DataSet([DataRecord(str(path), {UNNAMED: array})])
    if suffix == ".json":
        return _read_entries(_json_feeds(path), names, str(path), scratch)
    cause = f"the data file {path} is of a kind that castguard does not read"
    raise InputError(cause, _NEXT_STEPS.get(suffix, _FORMS))


def _read_tensor_proto(path: Path, scratch: Path) -> tuple[str, StoredArray]:
    """Return the name, which may be empty, and the values of a serialized TensorProto."""
    require_file(path, "data file")
    try:
        proto = onnx.TensorProto.FromString(path.read_bytes())
        if proto.external_data or proto.data_location:
            raise ValueError("its values lie in another file")
        values = _plain_array(path.name, onnx.numpy_helper.to_array(proto))
    except (DecodeError, ValueError, TypeError, LookupError) as error:
        cause = f"{path} is truncated or is not an ONNX tensor ({one_line(error, 120)})"
        raise InputError(cause, "Write it again with onnx.save_tensor.") from error
    return proto.name, stored.spooled(values, scratch)


def json_items(file: IO[bytes], prefix: str) -> Iterator[Any]:
    """Yield what `ijson.items` does, but raise JSONError where the nesting is too deep.

    ijson keeps a path for each level, so its memory grows with the square of the depth.
    """

    def shallow(events: Iterable[tuple[str, Any]]) -> Iterator[tuple[str, Any]]:
        depth = 0
        for event in events:
            depth += _JSON_NESTING.get(event[0], 0)
            if depth > _DEEPEST_JSON:
                raise ijson.JSONError(f"it nests more than {_DEEPEST_JSON} levels deep")
            yield event

    yield from ijson.items(ijson.parse(shallow(ijson.basic_parse(file, use_float=True))), prefix)


def _json_feeds(path: Path) -> Iterator[dict[str, Any]]:
    try:
        with path.open("rb") as file:
            head = file.read(4096)
            start = len(codecs.BOM_UTF8) if head.startswith(codecs.BOM_UTF8) else 0
            file.seek(start)
            prefix = "" if head[start:].lstrip().startswith(b"{") else "item"
            for number, feed in enumerate(json_items(file, prefix)):
                if not isinstance(feed, Mapping):
                    cause = f"entry {number} of {path} is not a mapping from input names to arrays"
                    raise InputError(cause, "Give a list of such mappings.")
                yield {name: json_array(name, value, path) for name, value in feed.items()}
    except (ijson.JSONError, ValueError) as error:
        cause = f"{path} is truncated or is not Polygraphy's JSON ({one_line(error, 120)})"
        raise InputError(cause, "Write it again with `polygraphy run --save-inputs`.") from error


def json_array(name: str, value: Any, path: Path) -> Array:
    """Decode nested lists, or the .npy file that Polygraphy embeds, without unpickling."""
    if not isinstance(value, Mapping):
        return _plain_array(name, value)
    if not isinstance(value.get("array"), str):
        cause = f"{name!r} in {path} is not a NumPy array"
        raise InputError(cause, "Save the inputs as NumPy arrays; castguard never unpickles.")
    return stored.read_npy(io.BytesIO(base64.b64decode(value["array"], validate=True)), path, name)


def _is_array(value: object) -> bool:
    """Whether this is one array, of NumPy, PyTorch or another library, and not a collection."""
    return hasattr(value, "__array__") and not isinstance(value, Mapping)


def _read_object(data: Any, names: Sequence[str], scratch: Path) -> DataSet:
    """Read an array or a mapping of arrays in place, or else a function or an iterable of feeds."""
    if _is_array(data) or isinstance(data, Mapping):
        arrays, unread = _arrays_of(data, names, "the data")
        return DataSet([DataRecord("the data", arrays)], _unread_warnings(unread))
    if callable(data) and not isinstance(data, Iterable):
        data = _entries_from(data)
    return _read_entries(data, names, "the data", scratch)


def _read_entries(entries: Any, names: Sequence[str], origin: str, scratch: Path) -> DataSet:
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
        on_disk = {name: stored.spooled(values, scratch) for name, values in arrays.items()}
        found.records.append(DataRecord(f"{origin}, entry {number}", on_disk))
        if not number and len(names) > 1 and _is_positional(entry):
            found.warnings.append(f"Each entry's items are taken for {listed(names)}, in order.")
    found.warnings += _unread_warnings(unread)
    return found


def _entries_from(function: Callable[[], Any]) -> Any:
    data = function()
    return [data] if _is_array(data) or isinstance(data, Mapping) else data


def _read_script(path: Path, function: str, names: Sequence[str], scratch: Path) -> DataSet:
    """Run a data loader script of Polygraphy's kind. It may import the modules beside it."""
    with explaining_user_errors(f"the data loader {path}"), running_from(path.resolve().parent):
        entries = _entries_from(function_in_file(path, function))
        return _read_entries(entries, names, f"{path}:{function}", scratch)


def _is_positional(entry: Any) -> bool:
    return isinstance(entry, tuple | list) and not (entry and isinstance(entry[0], Mapping))


def _arrays_of(entry: Any, names: Sequence[str], origin: str) -> tuple[dict[str, Array], list[str]]:
    """Return an entry's arrays by name, and the names of its other values that are no arrays."""
    values = dict(_named(entry, names, origin))
    has_inputs = all(name in values for name in names)
    arrays, unread = {}, []
    for name, value in values.items():
        try:
            arrays[name] = _plain_array(name, value)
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
    is_nested = isinstance(first, tuple | list) and len(first) == len(names)
    if isinstance(first, Mapping):
        yield from first.items()
    elif is_nested and all(map(_is_array, first)):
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


def _plain_array(name: str, value: Any) -> Array:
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
