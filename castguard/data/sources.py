"""Read data in any of its forms: a folder, a file, a script, or a program's own objects."""

import base64
import codecs
import io
import logging
import os
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import InitVar, dataclass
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
from castguard.base.user_code import explaining_user_errors, load_function, running_from
from castguard.data import stored
from castguard.data.stored import UNNAMED, DataRecord, StoredArray, index_npy, index_npz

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


@dataclass
class DataSet:
    """The records of some data, for a model with these inputs, or these outputs.

    What cannot be read piecewise from where it is gets spooled to `scratch`.
    """

    data: InitVar[Data]
    names: Sequence[str]
    scratch: Path
    side: Literal["input", "output"] = "input"
    # The inputs that the data may lack.
    optional: Sequence[str] = ()

    def __post_init__(self, data: Data) -> None:
        self.warnings: list[str] = []
        self._unread: dict[str, None] = {}
        self.records = list(self._read(data))
        if unread := listed(self._unread):
            self.warnings.append(f"The data's {unread} is no input and no array; it is not used.")

    def _read(self, data: Any) -> Iterable[DataRecord]:
        if isinstance(data, str | os.PathLike):
            path, function = _path_and_function(data)
            if path.is_dir():
                return self._folder(path)
            return self._script(path, function) if function else self._file(path)
        if _is_feed(data):
            return [DataRecord("the data", self._arrays(data, "the data"))]
        return self._iterable(data, "the data")

    def _folder(self, folder: Path) -> Iterator[DataRecord]:
        if index := _recording_in(folder):
            yield from self._recording(index)
            return
        used, test_sets = _files_in(folder), _test_sets(folder)
        if test_sets:
            yield from map(self._test_set, test_sets)
            # The model and the other side's tensors are a part of this layout.
            used += [*test_sets, *folder.glob("*.onnx")]
        else:
            groups = _named_for(used, self.names, self.optional)
            for group in groups:
                origin = folder if len(groups) == 1 else group[self.names[0]]
                yield DataRecord(str(origin), {n: index_npy(path) for n, path in group.items()})
            used = [path for path in used if not groups or path.suffix.lower() != ".npy"]
            for path in used:
                yield from self._file(path, may_be_targets=bool(_TARGET.search(path.stem)))
            used += [path for group in groups for path in group.values()]
        self._warn_of_skipped([folder, *test_sets], set(used))

    def _warn_of_skipped(self, folders: list[Path], used: set[Path]) -> None:
        """Name the unused entries of `folders`. The first contains the rest."""
        home, entries = folders[0], (p for each in dict.fromkeys(folders) for p in _entries(each))
        if names := [path.relative_to(home).as_posix() for path in entries if path not in used]:
            self.warnings += [f"Skipped in {home}, as no {self.side}'s data: {listed(names, 20)}."]
        for name in names:
            log.info("skipped %s", home / name)

    def _recording(self, index: Path) -> Iterator[DataRecord]:
        recording = load_recording(index)
        self.warnings += [f"When it was recorded: {text}" for text in recording.warnings]
        arrays = {file: index_npy(index.parent / file) for file in recording.array_files}
        for number, files in enumerate(recording.samples):
            feed = {name: arrays[file] for name, file in files.items()}
            yield DataRecord(f"{index.parent}, feed {number}", feed)

    def _test_set(self, folder: Path) -> DataRecord:
        """Read one test set. Tensors go by their names where those fit, and else by number."""
        tensors = {
            int(match[2]): _read_tensor_proto(path, self.scratch)
            for path in _entries(folder)
            if (match := _TEST_TENSOR.fullmatch(path.name)) and match[1] == self.side
        }
        names, by_name = self.names, dict(tensors.values())
        if set(names) <= by_name.keys() or (tensors and by_name.keys() <= set(names)):
            return DataRecord(str(folder), by_name)
        if list(tensors) != list(range(len(names))):
            cause = f"{folder} has {counted(len(tensors), f'{self.side}_N.pb file')}"
            raise InputError(cause, f"Give one for each of {listed(names, 12)}, numbered from 0.")
        return DataRecord(str(folder), {names[n]: array for n, (_, array) in tensors.items()})

    def _file(self, path: Path, may_be_targets: bool = False) -> Iterator[DataRecord]:
        require_file(path, "data file")
        match suffix := path.suffix.lower():
            case ".npz":
                yield DataRecord(str(path), index_npz(path), may_be_targets)
            case ".npy":
                yield DataRecord(str(path), {UNNAMED: index_npy(path)}, may_be_targets)
            case ".pb":
                _, array = _read_tensor_proto(path, self.scratch)
                yield DataRecord(str(path), {UNNAMED: array}, may_be_targets)
            case ".json":
                yield from self._iterable(_json_feeds(path), str(path), may_be_targets)
            case _:
                cause = f"the data file {path} is of a kind that castguard does not read"
                raise InputError(cause, _NEXT_STEPS.get(suffix, _FORMS))

    def _script(self, path: Path, function: str) -> list[DataRecord]:
        """Run a data loader script of Polygraphy's kind. It may import the modules beside it."""
        with explaining_user_errors(f"the data loader {path}"), running_from(path.resolve().parent):
            name = f"{path}:{function}"
            return list(self._iterable(load_function(name, "the data loader"), name))

    def _iterable(self, data: Any, origin: str, targets: bool = False) -> Iterator[DataRecord]:
        """Go once through an iterable, or what a function returns. Entries may reuse a buffer."""
        if callable(data) and not isinstance(data, Iterable):
            data = [result] if _is_feed(result := data()) else result
        if not isinstance(data, Iterable) and not hasattr(data, "__getitem__"):
            cause = f"{origin} is of type {type(data).__name__}, which has no samples"
            raise InputError(cause, "Give a path, an array, a mapping, or an iterable of feeds.")
        for number, entry in enumerate(data):
            most, step = limits.MOST_SAMPLES, "Make it end sooner."
            limits.require_at_most(f"{origin} has", number + 1, most, "entries", step)
            arrays = self._arrays(entry, f"entry {number} of {origin}")
            on_disk = {name: stored.spooled(x, self.scratch) for name, x in arrays.items()}
            yield DataRecord(f"{origin}, entry {number}", on_disk, targets)
            is_positional = isinstance(entry, tuple | list) and not isinstance(entry[0], Mapping)
            if not number and len(self.names) > 1 and is_positional:
                order = listed(self.names)
                self.warnings.append(f"Each entry's items are taken for {order}, in order.")

    def _arrays(self, entry: Any, origin: str) -> dict[str, Array]:
        """Return an entry's arrays by name. Beside the inputs, it may have any other values."""
        values, arrays = _named(entry, self.names, origin), {}
        for name, value in values.items():
            try:
                arrays[name] = _plain_array(name, value)
            except InputError:
                if name in self.names or not values.keys() >= set(self.names):
                    raise
                self._unread[name] = None
        return arrays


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


def _entries(folder: Path) -> list[Path]:
    # Files that start with a dot are macOS's and editors' companions of the real ones.
    return sorted((p for p in folder.iterdir() if p.name[0] != "."), key=_natural_order)


def _natural_order(path: Path) -> list[str]:
    return [part.zfill(20) if part.isdigit() else part for part in re.split(r"(\d+)", path.name)]


def _named_for(
    files: list[Path], names: Sequence[str], optional: Sequence[str]
) -> list[dict[str, Path]]:
    """Return the files of each record, if they are INPUT.npy, INPUT_7.npy or 7_INPUT.npy."""
    choices = "|".join(map(re.escape, sorted([*names, *optional], key=len, reverse=True)))
    pattern = re.compile(rf"(\d*?)[-_.]?({choices})(?:[-_.]?(\d+))?")
    groups: dict[tuple[str, str], dict[str, Path]] = defaultdict(dict)
    for path in files:
        if path.suffix.lower() == ".npy" and (match := pattern.fullmatch(path.stem)):
            groups[match[1], match[3] or ""][match[2]] = path
    if not names or not set().union(*groups.values()) >= set(names):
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


def _test_sets(folder: Path) -> list[Path]:
    """Return the folders that have the layout of ONNX's tests and its model zoo."""
    entries = _entries(folder)
    if any(_TEST_TENSOR.fullmatch(path.name) for path in entries):
        return [folder]
    return [path for path in entries if _TEST_SET.fullmatch(path.name) and path.is_dir()]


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
            file.seek(len(codecs.BOM_UTF8) if file.peek().startswith(codecs.BOM_UTF8) else 0)
            prefix = "" if file.peek().lstrip().startswith(b"{") else "item"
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


def _is_feed(value: object) -> bool:
    """Whether this is a mapping, or one array of NumPy, PyTorch or another library."""
    return isinstance(value, Mapping) or hasattr(value, "__array__")


def _named(entry: Any, names: Sequence[str], origin: str) -> dict[str, Any]:
    """Name the values of `x`, `{...}`, `(x1, x2, y)`, `((x1, x2), y)` or `({...}, y)`."""
    if hasattr(entry, "_asdict") and set(names) <= set(entry._fields):
        entry = entry._asdict()
    if _is_feed(entry):
        return dict(entry.items()) if isinstance(entry, Mapping) else {UNNAMED: entry}
    if not isinstance(entry, tuple | list) or not entry:
        raise InputError(f"{origin} is of type {type(entry).__name__}, and no feed", _AN_ENTRY)
    first, used = entry[0], 1
    if isinstance(first, tuple | list) and len(first) == len(names) and all(map(_is_feed, first)):
        first = dict(zip(names, first, strict=True))
    elif not isinstance(first, Mapping):
        first, used = dict(zip(names, entry, strict=False)), len(names)
    if used > len(entry):
        raise InputError(f"{origin} has too few items for the inputs {listed(names)}", _AN_ENTRY)
    return {**first, **{f"item {index}": entry[index] for index in range(used, len(entry))}}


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
