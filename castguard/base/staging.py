"""Results are written to a hidden folder beside their place, so that publishing is a rename."""

import contextlib
import ctypes
import os
import platform
import shutil
import sys
import tempfile
import uuid
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path

from castguard.base.errors import InputError
from castguard.base.files import try_lock

_AT_FDCWD, _RENAME_EXCHANGE = -100, 2


def staging_folder(near: Path) -> contextlib.AbstractContextManager[Path]:
    """Yield a new folder in `near`, or in the nearest folder above it that exists.

    It is removed afterwards, and those that killed runs left there are removed at once.
    """
    home = next(folder for folder in (near.absolute(), *near.absolute().parents) if folder.exists())
    return _locked_folder(home, ".castguard", 0o777, "Choose another folder with -o.")


def temporary_folder() -> contextlib.AbstractContextManager[Path]:
    """The same among the system's temporary files, where only its owner may read it."""
    step = "Make room there, or set TMPDIR to another folder."
    return _locked_folder(Path(tempfile.gettempdir()), "castguard", 0o700, step)


@contextlib.contextmanager
def _locked_folder(home: Path, name: str, mode: int, next_step: str) -> Iterator[Path]:
    # A lock may not reach other machines, so each clears away only its own.
    prefix = f"{name}-{zlib.crc32(platform.node().encode()):08x}-"
    staging = home / f"{prefix}{uuid.uuid4().hex[:12]}"
    with contextlib.ExitStack() as stack:
        stack.callback(remove, staging)
        try:
            # The lock comes first, so a folder whose lock is free has been abandoned.
            try_lock(_lock_of(staging), stack)
            staging.mkdir(mode)
        except OSError as error:
            raise InputError(f"cannot write in {home}: {error.strerror}", next_step) from error
        for folder in home.glob(prefix + "[0-9a-f]" * 12):
            if folder != staging and _is_abandoned(folder):
                remove(folder)
        yield staging


def _lock_of(staging: Path) -> Path:
    # Beside the folder, which may be published whole.
    return staging.with_suffix(".lock")


def _is_abandoned(staging: Path) -> bool:
    with contextlib.suppress(OSError), contextlib.ExitStack() as stack:
        return _lock_of(staging).exists() and try_lock(_lock_of(staging), stack)
    return False


def remove(staging: Path) -> None:
    """Remove one of this module's folders, with its lock."""
    shutil.rmtree(staging, ignore_errors=True)
    with contextlib.suppress(OSError):
        _lock_of(staging).unlink()


def move_all(moves: Iterable[tuple[Path, Path]]) -> None:
    """Rename in order. On any fault or interruption, undo what was done."""
    begun = []
    try:
        for source, target in moves:
            target.parent.mkdir(parents=True, exist_ok=True)
            begun.append((source, target))
            source.replace(target)
    except BaseException:
        for source, target in reversed(begun):
            if not source.exists():
                target.replace(source)
        raise


def swap_folders(staging: Path, target: Path) -> None:
    """Put `staging` in the place of `target`. What was there is then at `staging`."""
    if not target.exists():
        move_all([(staging, target)])
    elif not _exchange(staging, target):
        earlier = staging.with_name(f"{staging.name}-earlier")
        move_all([(target, earlier), (staging, target), (earlier, staging)])


def _exchange(first: Path, second: Path) -> bool:
    """Linux swaps two names in one step, on most file systems."""
    rename = getattr(ctypes.CDLL(None), "renameat2", None) if sys.platform == "linux" else None
    names = (_AT_FDCWD, os.fsencode(first), _AT_FDCWD, os.fsencode(second))
    return rename is not None and rename(*names, _RENAME_EXCHANGE) == 0
