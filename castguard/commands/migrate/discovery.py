"""Find the files to look at."""

import os
import subprocess
from collections.abc import Iterator, Sequence
from fnmatch import fnmatch
from pathlib import Path

from castguard.base.errors import InputError, suggest

_SKIPPED_FOLDERS = {".git", ".hg", ".svn", ".tox", "__pycache__", "node_modules", "site-packages"}
# A folder that holds one of these is an environment or a build tree.
_GENERATED_SIGNS = {"pyvenv.cfg", "conda-meta", "CMakeCache.txt"}


def find_files(paths: Sequence[Path], skipped: Sequence[str]) -> dict[Path, bool]:
    """Each file's real path, and whether the user named it."""
    files: dict[Path, bool] = {}
    for path in paths:
        if path.is_dir():
            for file in _walk(path.resolve(), skipped):
                files.setdefault(file, False)
        elif path.is_file():
            files[path.resolve()] = True
        elif path.is_symlink() and not path.exists():
            raise InputError(f"{path} is a link that leads nowhere", "Check its target.")
        elif path.exists():
            raise InputError(f"{path} is neither a file nor a folder", "Name source files.")
        else:
            siblings = [sibling.name for sibling in path.parent.glob("*")]
            hint = suggest(path.name, siblings) if siblings else "Check the path."
            raise InputError(f"{path} does not exist", hint)
    return files


def _walk(root: Path, skipped: Sequence[str]) -> Iterator[Path]:
    ignored = _ignored_by_git(root)

    def is_wanted(path: Path) -> bool:
        spellings = path.name, path.relative_to(root).as_posix()
        is_skipped = any(fnmatch(s, glob.rstrip("/")) for glob in skipped for s in spellings)
        # A link's target is reached by its own name, or is not part of the tree.
        return not (is_skipped or path in ignored or path.is_symlink())

    for parent, folders, files in os.walk(root, onerror=_refuse):
        folder = Path(parent)
        if folder != root and _GENERATED_SIGNS & {*folders, *files}:
            folders.clear()
            continue
        folders[:] = [
            f for f in sorted(folders) if f not in _SKIPPED_FOLDERS and is_wanted(folder / f)
        ]
        yield from (p for name in sorted(files) if is_wanted(p := folder / name) and p.is_file())


def _refuse(error: OSError) -> None:
    cause = f"cannot read the folder {error.filename}: {error.strerror}"
    raise InputError(cause, "Check its permissions, or leave it out with --skip.")


def _ignored_by_git(root: Path) -> set[Path]:
    listing = ["ls-files", "-z", "--others", "--ignored", "--exclude-standard", "--directory"]
    try:
        done = subprocess.run(
            ["git", "-c", "core.fsmonitor=false", *listing],
            cwd=root,
            capture_output=True,
            check=True,
        )
    except (OSError, subprocess.CalledProcessError):
        return set()  # There is no git, or no repository.
    return {root / os.fsdecode(name) for name in done.stdout.split(b"\0") if name}
