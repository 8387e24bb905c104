"""Checks shared by every file that a user hands in."""

from pathlib import Path

from castguard.errors import InputError, suggest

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
