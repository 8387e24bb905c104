"""The forms in which people hold data, each as a list of named arrays."""

import os
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, TypeAlias

from castguard.base.dtypes import Array
from castguard.base.errors import InputError
from castguard.data import in_memory
from castguard.data.file_forms import read_file
from castguard.data.folders import files_in, read_folder
from castguard.data.records import DataSet

Data: TypeAlias = (
    str | os.PathLike[str] | Array | Mapping[str, Any] | Iterable[Any] | Callable[[], Iterable[Any]]
)

# As Polygraphy's --data-loader-script takes it.
_SCRIPT = re.compile(r"(?P<file>.+\.py)(?::(?P<function>\w+))?", re.DOTALL)


def data_files(data: Data | None) -> list[Path]:
    """The files that `data` names, in the order in which they are read."""
    if not isinstance(data, str | os.PathLike):
        return []
    path, _ = _path_and_function(data)
    return files_in(path) if path.is_dir() else [path]


def read_data(
    data: Data, names: Sequence[str], scratch: Path, side: Literal["input", "output"] = "input"
) -> DataSet:
    """Read `data` for a model with these inputs, or these outputs.

    What cannot be read piecewise from where it is gets spooled to `scratch`.
    """
    if isinstance(data, str | os.PathLike):
        path, function = _path_and_function(data)
        if path.is_dir():
            return read_folder(path, names, scratch, side)
        if function:
            return in_memory.read_script(path, function, names, scratch)
        return read_file(path, names, scratch)
    if in_memory.is_array(data) or isinstance(data, Mapping):
        return in_memory.read_one(data, names)
    if callable(data) and not isinstance(data, Iterable):
        return in_memory.read_called(data, names, "the data", scratch)
    return in_memory.read_entries(data, names, "the data", scratch)


def _path_and_function(text: str | os.PathLike[str]) -> tuple[Path, str | None]:
    if text == "":
        # As from a shell variable that is not set. Path would read it as the working folder.
        raise InputError("the path of the data is empty", "Name a file or a folder.")
    if script := _SCRIPT.fullmatch(os.fspath(text)):
        return Path(script["file"]), script["function"] or "load_data"
    return Path(text), None
