"""The records that data is read into. Their arrays stay on disk, and are never unpickled."""

import io
import math
import tempfile
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import IO, NamedTuple

import numpy as np
from numpy.lib import format as npy

from castguard.base.dtypes import BF16, Array, DType
from castguard.base.errors import InputError
from castguard.base.files import require_file
from castguard.base.text import one_line

_DAMAGE = (zipfile.BadZipFile, zlib.error, EOFError, ValueError, SyntaxError, OSError)
# The name that numpy.savez gives its first unnamed array.
UNNAMED = "arr_0"


class StoredArray(NamedTuple):
    """Where an array lies: in the file `path`, or in its `member` if that is an archive."""

    path: Path
    member: str | None
    offset: int
    shape: tuple[int, ...]
    dtype: DType
    fortran_order: bool


# On disk, or in the memory of the program that passed it.
AnyArray = StoredArray | Array


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except _DAMAGE as error:
        cause = f"{path} is truncated or is not NumPy data ({one_line(error)})"
        raise InputError(cause, "Write it again with numpy.savez or numpy.save.") from error


def index_npy(path: Path) -> StoredArray:
    require_file(path, "data file")
    with _reading(path), path.open("rb") as file:
        return _read_header(file, path, None, path.stat().st_size)


def index_npz(path: Path) -> dict[str, StoredArray]:
    arrays = {}
    with _reading(path), zipfile.ZipFile(path) as archive:
        for entry in archive.infolist():
            with archive.open(entry) as file:
                array = _read_header(file, path, entry.filename, entry.file_size)
            arrays[entry.filename.removesuffix(".npy")] = array
    return arrays


def spooled(values: Array, scratch: Path) -> StoredArray:
    """Save `values` to a new file in `scratch`, to be read from there."""
    with tempfile.NamedTemporaryFile(dir=scratch, suffix=".npy", delete=False) as file:
        np.save(file, values, allow_pickle=False)
    return index_npy(Path(file.name))


def read_npy(file: io.BytesIO, path: Path, member: str) -> Array:
    """Return the array in an .npy file that `path` embeds."""
    with _reading(path):
        array = _read_header(file, path, member, len(file.getbuffer()))
        values = np.frombuffer(file.read(), array.dtype, math.prod(array.shape))
        return values.reshape(array.shape, order="F" if array.fortran_order else "C")


def _read_header(file: IO[bytes], path: Path, member: str | None, size: int) -> StoredArray:
    is_first_version = npy.read_magic(file) == (1, 0)
    read = npy.read_array_header_1_0 if is_first_version else npy.read_array_header_2_0
    shape, fortran_order, dtype = read(file)
    if dtype.hasobject:
        cause = f"{member or 'the array'} in {path} has pickled objects, which could run code"
        step = "Save one plain array per input; samples of different shapes go in a folder of .npz."
        raise InputError(cause, step)
    if dtype == np.dtype("V2"):
        # NumPy saves the types of ml_dtypes as raw bytes, and only BF16 has two.
        dtype = BF16
    if file.tell() + math.prod(shape) * dtype.itemsize > size:
        raise EOFError(f"it is too short for an array of shape {shape}")
    return StoredArray(path, member, file.tell(), shape, dtype, fortran_order)


class Reader(ExitStack):
    """Reads arrays, keeping files open, since a compressed one can only be read from its start."""

    def __init__(self) -> None:
        super().__init__()
        self._files: dict[StoredArray, IO[bytes]] = {}
        self._archives: dict[Path, zipfile.ZipFile] = {}
        self._column_major: dict[StoredArray, Array] = {}

    def read(self, array: AnyArray, rows: slice | None = None) -> Array:
        if isinstance(array, StoredArray) and array.fortran_order:
            if array not in self._column_major:
                transposed = array._replace(shape=array.shape[::-1], fortran_order=False)
                self._column_major[array] = self.read(transposed).T
            array = self._column_major[array]
        if isinstance(array, np.ndarray):
            return array if rows is None else array[rows]
        shape, position = array.shape, array.offset
        if rows is not None:
            start, stop, _ = rows.indices(shape[0])
            shape = (stop - start, *shape[1:])
            position += start * math.prod(shape[1:]) * array.dtype.itemsize
        with _reading(array.path):
            if array not in self._files:
                self._files[array] = self.enter_context(self._open(array))
            if (file := self._files[array]).tell() != position:
                file.seek(position)
            raw = file.read(math.prod(shape) * array.dtype.itemsize)
            return np.frombuffer(raw, array.dtype).reshape(shape)

    def _open(self, array: StoredArray) -> IO[bytes]:
        if array.member is None:
            return array.path.open("rb")
        if array.path not in self._archives:
            self._archives[array.path] = self.enter_context(zipfile.ZipFile(array.path))
        return self._archives[array.path].open(array.member)


class DataRecord(NamedTuple):
    """One file's arrays, or one entry of a list: one or more samples."""

    origin: str
    arrays: Mapping[str, AnyArray]
    # Its file is named like labels or answers, so it is skipped if it does not fit the model.
    may_be_targets: bool = False
