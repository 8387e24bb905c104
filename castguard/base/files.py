"""Check the paths that a user names, write files whole or not at all, and lock them."""

import contextlib
import os
import shutil
import uuid
from collections.abc import Iterator
from pathlib import Path

from castguard.base.errors import InputError, explaining_disk_faults, suggest

_LFS_POINTER = b"version https://git-lfs"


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
    import filelock  # Here, because --help imports this module.

    try:
        until.enter_context(filelock.FileLock(path, timeout=0))
    except filelock.Timeout:
        return False
    return True
