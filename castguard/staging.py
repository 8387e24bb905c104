"""Results are written to a hidden folder beside their place, so that publishing is a rename."""

import ctypes
import os
import sys
import uuid
from pathlib import Path

from castguard.errors import InputError

_AT_FDCWD, _RENAME_EXCHANGE = -100, 2


def create_staging(near: Path) -> Path:
    """A new folder in `near`, or in the nearest folder above it that exists."""
    home = next(folder for folder in (near.absolute(), *near.absolute().parents) if folder.exists())
    staging = home / f".castguard-{uuid.uuid4().hex[:12]}"
    try:
        staging.mkdir()
    except OSError as error:
        cause = f"cannot write in {home}: {error.strerror}"
        raise InputError(cause, "Choose another folder with -o.") from error
    return staging


def swap_folders(staging: Path, target: Path) -> None:
    """Put `staging` in the place of `target`. What was there is then at `staging`."""
    if not target.exists():
        target.parent.mkdir(parents=True, exist_ok=True)
        staging.rename(target)
    elif not _exchange(staging, target):
        earlier = target.rename(staging.with_name(f"{staging.name}-earlier"))
        try:
            staging.rename(target)
        except BaseException:
            earlier.rename(target)
            raise
        earlier.rename(staging)


def _exchange(first: Path, second: Path) -> bool:
    """Linux swaps two names in one step, on most file systems."""
    rename = getattr(ctypes.CDLL(None), "renameat2", None) if sys.platform == "linux" else None
    names = (_AT_FDCWD, os.fsencode(first), _AT_FDCWD, os.fsencode(second))
    return rename is not None and rename(*names, _RENAME_EXCHANGE) == 0
