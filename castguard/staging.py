"""Results are written to a hidden folder beside their place, so that publishing is a rename."""

import contextlib
import ctypes
import os
import platform
import shutil
import sys
import time
import uuid
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path

from castguard.errors import InputError

_AT_FDCWD, _RENAME_EXCHANGE = -100, 2
# A folder this young may be one that its maker has yet to lock.
_YOUNG_SECONDS = 10


@contextlib.contextmanager
def staging_folder(near: Path) -> Iterator[Path]:
    """A new folder in `near`, or in the nearest folder above it that exists."""
    home = next(folder for folder in (near.absolute(), *near.absolute().parents) if folder.exists())
    # A lock may not reach other machines, so each clears away only its own.
    prefix = f".castguard-{zlib.crc32(platform.node().encode()):08x}-"
    staging = home / f"{prefix}{uuid.uuid4().hex[:12]}"
    try:
        staging.mkdir()
    except OSError as error:
        cause = f"cannot write in {home}: {error.strerror}"
        raise InputError(cause, "Choose another folder with -o.") from error
    try:
        with _locking(staging):
            _clear_abandoned(home.glob(prefix + "[0-9a-f]" * 12))
            yield staging
    finally:
        shutil.rmtree(staging, ignore_errors=True)


def _clear_abandoned(folders: Iterable[Path]) -> None:
    """A run that was killed left its folder, but not its lock."""
    for folder in folders:
        with contextlib.suppress(OSError):
            if time.time() - folder.stat().st_mtime > _YOUNG_SECONDS:
                with _locking(folder) as is_abandoned:
                    if is_abandoned:
                        shutil.rmtree(folder)


@contextlib.contextmanager
def _locking(folder: Path) -> Iterator[bool]:
    """Yields whether it got the lock. Windows has none for folders."""
    if sys.platform == "win32":
        yield False
        return
    import fcntl

    descriptor, is_locked = os.open(folder, os.O_RDONLY), False
    try:
        with contextlib.suppress(OSError):
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            is_locked = True
        yield is_locked
    finally:
        os.close(descriptor)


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
