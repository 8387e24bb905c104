"""Check the paths that a user names, and write files and folders whole or not at all."""

import contextlib
import ctypes
import filecmp
import hashlib
import os
import platform
import shutil
import sys
import tempfile
import uuid
import zlib
from collections.abc import Collection, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Self

from castguard.base.errors import InputError, explaining_disk_faults, suggest
from castguard.base.text import listed

_LFS_POINTER = b"version https://git-lfs"
_AT_FDCWD, _RENAME_EXCHANGE = -100, 2
_ANOTHER_FOLDER = "Choose another folder with -o."
# The folder, or the ending of its name, that has the files which a command has replaced.
EARLIER = "earlier"


def require_file(path: Path, role: str) -> None:
    """Raise InputError unless `path` is a readable file with real content."""
    if path.is_dir():
        raise InputError(f"the {role} {path} is a folder", "Name the file itself.")
    if not path.exists():
        siblings = [p.name for p in path.parent.glob(f"*{path.suffix}") if p.is_file()]
        hint = suggest(path.name, siblings) if siblings and path.suffix else "Check the path."
        raise InputError(f"the {role} {path} does not exist", hint)
    try:
        with path.open("rb") as file:
            start = file.read(len(_LFS_POINTER))
    except OSError as error:
        cause = f"cannot read the {role} {path}: {error.strerror}"
        raise InputError(cause, "Check its permissions.") from error
    if not start:
        raise InputError(f"the {role} {path} is empty", "Download or write it again.")
    if start == _LFS_POINTER:
        cause = f"the {role} {path} is a Git LFS pointer, not the file itself"
        raise InputError(cause, "Run `git lfs pull` in its repository.")


def check_destination(path: Path, flag: str) -> None:
    """Raise InputError if `path` could not be written. Missing folders are made later."""
    if os.path.isdir(path):  # noqa: PTH112 (Path.is_dir raises on a name that is too long.)
        raise InputError(f"{flag} {path} is a folder", "Name a file.")
    places = (path.absolute(), *path.absolute().parents)
    nearest = next(place for place in places if os.path.lexists(place))
    if nearest != places[0] and not nearest.is_dir():
        raise InputError(f"{flag} {path} lies under the file {nearest}", "Choose another path.")
    if nearest.is_file() and not nearest.is_symlink():
        nearest = nearest.parent
    if not os.access(nearest, os.W_OK):
        raise InputError(f"{flag} cannot write in {nearest}", "Check its permissions.")


@contextlib.contextmanager
def atomic_write(path: Path, *, durable: bool = False) -> Iterator[Path]:
    """Yield a free name for a file or a folder, which replaces `path` if the block succeeds.

    That is safe against a kill. `durable` makes a file safe against a power cut too, but waits for
    the disk: it is for content that cannot be made again.
    """
    draft = path.parent / f".castguard-{uuid.uuid4().hex[:12]}.partial"
    try:
        yield draft
        if durable:
            with draft.open("r+b") as file:
                os.fsync(file)
        draft.replace(path)
    except BaseException:
        with contextlib.suppress(OSError):
            (shutil.rmtree if draft.is_dir() else os.unlink)(draft)
        raise


def write_text(path: Path, text: str) -> None:
    """Write `text` atomically, making any missing folders. A failure raises InputError."""
    with explaining_disk_faults(path):
        if path.is_symlink() or (path.exists() and not path.is_file()):
            # Such as /dev/stdout, which a rename would replace.
            path.write_text(text, "utf-8")
            return
        path.parent.mkdir(parents=True, exist_ok=True)
        with atomic_write(path) as draft:
            draft.write_text(text, "utf-8")


def try_lock(path: Path, until: contextlib.ExitStack) -> bool:
    """Lock the file `path` until the stack closes or the process dies. False if it is taken."""
    import filelock  # Here, because it is slow to import.

    try:
        until.enter_context(filelock.FileLock(path, timeout=0))
    except filelock.Timeout:
        return False
    return True


def checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def next_numbered(home: Path) -> Path:
    """Return the path of a new subfolder of `home`: 1, or the number after its highest."""
    taken = (int(path.name) for path in home.glob("*") if path.name.isdecimal())
    return home / str(max(taken, default=0) + 1)


class StagedFolder:
    """An output folder in which castguard replaces files without losing any.

    Inside the `with` block, write the files to `staging`, then call `keep` and `replace_files`.
    A fault or an interruption at any point leaves the folder as it was.
    """

    # Whether to swap the whole folder, for one that may contain nothing but castguard's files.
    is_swapped = False
    # The start of the scratch folder's name, and the mode of new folders.
    prefix, mode = ".castguard", 0o777

    def __init__(self, path: Path, inputs: Iterable[Path] = (), of: Path | None = None) -> None:
        """`inputs` are the files that the command reads, which are never replaced.

        Earlier files are kept inside the folder, or else beside the file or folder `of`.
        """
        self.path, self._cleanup = path, contextlib.ExitStack()
        self._inputs = {file.resolve() for file in inputs}
        self._archive = path / EARLIER if of is None else Path(f"{of}.{EARLIER}")
        self._keeping: dict[str, Path] = {}
        self.kept: Path | None = None
        if path.exists() and not path.is_dir():
            raise InputError(f"the output folder {path} is a file", _ANOTHER_FOLDER)

    def __enter__(self) -> Self:
        near = (self.path.resolve().parent if self.is_swapped else self.path).absolute()
        home = next(folder for folder in (near, *near.parents) if folder.exists())
        # On the output's file system, so that publishing needs no copy.
        hidden = _locked_folder(home, self.prefix, self.mode, _ANOTHER_FOLDER)
        self.scratch = self._cleanup.enter_context(hidden)
        self.staging = self.scratch / "new"
        self.staging.mkdir(self.mode)
        return self

    def __exit__(self, *_: object) -> None:
        self._cleanup.close()

    def staged(self) -> list[str]:
        """Return the relative paths of the files in `staging`."""
        files = (file for file in self.staging.rglob("*") if file.is_file())
        return sorted(file.relative_to(self.staging).as_posix() for file in files)

    def require_free(self, earlier: Collection[str], new: Collection[str]) -> None:
        """Raise InputError if replacing `earlier` by `new` would lose an input or a user's file."""
        for name in (*new, *earlier):
            if (self.path / name).resolve() in self._inputs:
                cause = f"the output would replace the input {self.path / name}"
                raise InputError(cause, _ANOTHER_FOLDER)
        if self.is_swapped and self.path.exists():
            foreign = [f.name for f in self.path.iterdir() if f.name not in earlier or f.is_dir()]
        else:
            foreign = [name for name in new if name not in earlier and (self.path / name).exists()]
        if foreign:
            cause = f"{self.path} holds {listed(sorted(foreign))}, which castguard did not write"
            them = "it" if len(foreign) == 1 else "them"
            raise InputError(cause, f"Move {them} away, or choose another folder with -o.")

    def keep(self, earlier: Iterable[str], disposable: Collection[str] = ()) -> None:
        """Have `replace_files` move `earlier` files to a new folder, which is then `kept`.

        A subfolder, and a model with its weights, is kept whole, unless its replacement is
        identical. The `disposable` files are kept only along with others.
        """

        def unit_of(name: str) -> str:
            return "" if self.is_swapped else name.partition("/")[0].removesuffix(".data")

        present = [name for name in earlier if (self.path / name).exists()]
        valuable = {name for name in present if name not in disposable}
        same, _, _ = filecmp.cmpfiles(self.path, self.staging, valuable, shallow=False)
        if changed := set(map(unit_of, valuable.difference(same))):
            self.kept = next_numbered(self._archive)
            names = (name for name in present if unit_of(name) in changed or name in disposable)
            self._keeping = {name: self.kept / name for name in names}

    def replace_files(self, earlier: Sequence[str], new: Sequence[str]) -> None:
        """Take the `earlier` files out, then move the `new` ones in from `staging`, in order."""
        self.require_free(earlier, new)
        if not self.path.exists():
            _move_all([(self.staging, self.path.resolve())])
        elif self.is_swapped:
            # The swap leaves the earlier folder where the new one was.
            _move_all([(self.staging, self.kept)] if self.kept else [])
            swap_folders(self.kept or self.staging, self.path.resolve())
        else:
            discarded = self.scratch / "discarded"
            moves = [(self.path / n, self._keeping.get(n, discarded / n)) for n in earlier]
            moves += [(self.staging / name, self.path / name) for name in new]
            _move_all((move for move in moves if move[0].exists()), self.mode)


def temporary_folder() -> contextlib.AbstractContextManager[Path]:
    """Yield a new folder among the system's temporary files, which only its owner may read."""
    step = "Make room there, or set TMPDIR to another folder."
    return _locked_folder(Path(tempfile.gettempdir()), "castguard", 0o700, step)


@contextlib.contextmanager
def _locked_folder(home: Path, name: str, mode: int, next_step: str) -> Iterator[Path]:
    """Yield a new folder in `home` and remove it afterwards. Also clear those of killed runs."""
    # A lock may not reach other machines, so each clears away only its own.
    prefix = f"{name}-{zlib.crc32(platform.node().encode()):08x}-"
    staging = home / f"{prefix}{uuid.uuid4().hex[:12]}"
    with contextlib.ExitStack() as stack:
        stack.callback(_remove_with_lock, staging)
        try:
            # The lock comes first, so a folder whose lock is free has been abandoned.
            try_lock(staging.with_suffix(".lock"), stack)
            staging.mkdir(mode)
        except OSError as error:
            raise InputError(f"cannot write in {home}: {error.strerror}", next_step) from error
        for folder in home.glob(prefix + "[0-9a-f]" * 12):
            with contextlib.suppress(OSError), contextlib.ExitStack() as attempt:
                lock = folder.with_suffix(".lock")
                if folder != staging and lock.exists() and try_lock(lock, attempt):
                    _remove_with_lock(folder)
        yield staging


def _remove_with_lock(folder: Path) -> None:
    shutil.rmtree(folder, ignore_errors=True)
    with contextlib.suppress(OSError):
        folder.with_suffix(".lock").unlink()


def make_parents(path: Path, mode: int) -> None:
    """Make the missing folders above `path`. Unlike `mkdir`, give the mode to each of them."""
    for folder in reversed(path.parents):
        folder.mkdir(mode, exist_ok=True)


def _move_all(moves: Iterable[tuple[Path, Path]], mode: int = 0o777) -> None:
    """Rename in order, making and removing folders. On any fault, undo what was done."""

    def move(source: Path, target: Path) -> None:
        source, target = source.absolute(), target.absolute()
        make_parents(target, mode)
        source.replace(target)
        # What the two have in common is the user's. `os.renames` would unlink it on Windows.
        for folder in (each for each in source.parents if each not in target.parents):
            with contextlib.suppress(OSError):
                folder.rmdir()

    begun = []
    try:
        for source, target in moves:
            begun.append((source, target))
            move(source, target)
    except BaseException:
        for source, target in reversed(begun):
            if not source.exists():
                move(target, source)
        raise


def swap_folders(staging: Path, target: Path) -> None:
    """Put `staging` in the place of `target`. What was there is then at `staging`."""
    if not _exchange(staging, target):
        earlier = staging.with_name(f"{staging.name}-earlier")
        _move_all([(target, earlier), (staging, target), (earlier, staging)])


def _exchange(first: Path, second: Path) -> bool:
    """Swap two names in one step, and return whether that worked. It takes Linux."""
    rename = getattr(ctypes.CDLL(None), "renameat2", None) if sys.platform == "linux" else None
    names = (_AT_FDCWD, os.fsencode(first), _AT_FDCWD, os.fsencode(second))
    return rename is not None and rename(*names, _RENAME_EXCHANGE) == 0
