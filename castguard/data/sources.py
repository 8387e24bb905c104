"""Read data in any of its forms. In a folder, work out which files make up each sample."""

import logging
import os
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import Any, Literal, TypeAlias

from castguard.base.dtypes import Array
from castguard.base.errors import InputError
from castguard.base.files import require_file
from castguard.base.formats.recording import RECORDING, load_recording
from castguard.base.text import counted, listed
from castguard.data.file_forms import FORMS, NEXT_STEPS, read_file, read_tensor_proto
from castguard.data.in_memory import read_object, read_script
from castguard.data.stored import DataRecord, DataSet, StoredArray, index_npy, index_npz

Data: TypeAlias = (
    str | os.PathLike[str] | Array | Mapping[str, Any] | Iterable[Any] | Callable[[], Iterable[Any]]
)

# As Polygraphy's --data-loader-script takes it.
_SCRIPT = re.compile(r"(?P<file>.+\.py)(?::(?P<function>\w+))?", re.DOTALL)
log = logging.getLogger(__name__)

_TEST_SET = re.compile(r"test_data_set_\d+")
_TEST_TENSOR = re.compile(r"(input|output)_(\d+)\.pb")
# What people call the files with a model's answers, or the right ones.
_TARGET = re.compile(
    r"(?:^|[\W_\d])(?:y|gt|(?:label|target|output|logit|pred|prediction)s?|expected)(?:$|[\W_\d])",
    re.IGNORECASE,
)


def data_files(data: Data | None) -> list[Path]:
    """Return the files that `data` names, in the order in which they are read."""
    if not isinstance(data, str | os.PathLike):
        return []
    path, _ = _path_and_function(data)
    return _files_in(path) if path.is_dir() else [path]


def read_data(
    data: Data, names: Sequence[str], scratch: Path, side: Literal["input", "output"] = "input"
) -> DataSet:
    """Read `data` for a model with these inputs, or these outputs.

    What cannot be read piecewise from where it is gets spooled to `scratch`.
    """
    if not isinstance(data, str | os.PathLike):
        return read_object(data, names, scratch)
    path, function = _path_and_function(data)
    if path.is_dir():
        return _read_folder(path, names, scratch, side)
    if function:
        return read_script(path, function, names, scratch)
    return read_file(path, names, scratch)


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
    kinds = [path.suffix.lower() for path in entries if path.suffix.lower() in NEXT_STEPS]
    if not kinds:
        raise InputError(f"the data folder {folder} has no data files", FORMS)
    commonest = max(dict.fromkeys(kinds), key=kinds.count)
    cause = f"the data folder {folder} has {commonest} files, which castguard does not read"
    raise InputError(cause, NEXT_STEPS[commonest])


def _read_folder(folder: Path, names: Sequence[str], scratch: Path, side: str) -> DataSet:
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
    groups = _named_for(arrays, names)
    for group in groups:
        origin = folder if len(groups) == 1 else group[names[0]]
        found.records.append(DataRecord(str(origin), {n: index_npy(p) for n, p in group.items()}))
    if groups:
        files = [path for path in files if path.suffix.lower() != ".npy"]
    if side == "input" and (groups or not all(_TARGET.search(path.stem) for path in files)):
        files = [path for path in files if not _has_targets(path, names)]
    for path in files:
        part = read_file(path, names, scratch)
        found.records += part.records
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


def _has_targets(path: Path, names: Sequence[str]) -> bool:
    if not _TARGET.search(path.stem):
        return False
    # An archive's own names outrank the name of its file.
    if path.suffix.lower() == ".npz":
        return not set(names) <= index_npz(path).keys()
    return path.suffix.lower() in (".npy", ".pb")


def _named_for(files: list[Path], names: Sequence[str]) -> list[dict[str, Path]]:
    """Return the files of each record, if they are INPUT.npy, INPUT_7.npy or 7_INPUT.npy."""
    if not names:
        return []
    choices = "|".join(map(re.escape, sorted(names, key=len, reverse=True)))
    pattern = re.compile(rf"(\d*?)[-_.]?({choices})(?:[-_.]?(\d+))?")
    groups: dict[tuple[str, str], dict[str, Path]] = defaultdict(dict)
    for path in files:
        if match := pattern.fullmatch(path.stem):
            groups[match[1], match[3] or ""][match[2]] = path
    if {name for group in groups.values() for name in group} != set(names):
        return []
    # A file without a number, such as a fixed mask, serves each sample that lacks its own.
    shared = groups.get(("", ""), {})
    if len(shared) < len(names):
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
    records = [
        DataRecord(
            f"{path.parent}, feed {number}", {name: array(file) for name, file in feed.items()}
        )
        for number, feed in enumerate(recording.samples)
    ]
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
        int(match[2]): read_tensor_proto(path, scratch)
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
