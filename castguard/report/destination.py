"""Write a rendered report whole or not at all."""

import contextlib
import os
import uuid
from pathlib import Path

from castguard.errors import InputError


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


def write_text(path: Path, text: str) -> None:
    try:
        if path.is_symlink() or (path.exists() and not path.is_file()):
            # Such as /dev/stdout, which a rename would replace.
            path.write_text(text, "utf-8")
        else:
            _replace(path, text)
    except OSError as error:
        cause = f"cannot write {path}: {error.strerror}"
        raise InputError(cause, "Check the space and permissions of its folder.") from error


def _replace(path: Path, text: str) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".castguard-{uuid.uuid4().hex[:12]}")
    try:
        draft.write_text(text, "utf-8")
        draft.replace(path)
    finally:
        with contextlib.suppress(OSError):
            draft.unlink()
