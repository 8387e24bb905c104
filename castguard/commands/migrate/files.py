"""Find source files, decode them without loss, and diff or replace them."""

import codecs
import difflib
import errno
import io
import os
import re
import shutil
import subprocess
import tokenize
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from fnmatch import fnmatch
from pathlib import Path

from castguard.base.errors import InputError, suggest
from castguard.base.files import atomic_write

_SKIPPED_FOLDERS = {".git", ".hg", ".svn", ".tox", "__pycache__", "node_modules", "site-packages"}
# A folder that contains one of these is an environment or a build tree.
_GENERATED_SIGNS = {"pyvenv.cfg", "conda-meta", "CMakeCache.txt"}
_MARKS = {
    codecs.BOM_UTF8: "utf-8",
    codecs.BOM_UTF16_LE: "utf-16-le",
    codecs.BOM_UTF16_BE: "utf-16-be",
}


def find_files(paths: Sequence[Path], skipped: Sequence[str]) -> dict[Path, bool]:
    """Return each file's real path, and whether the user named it."""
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


@dataclass(frozen=True)
class Source:
    data: bytes
    text: str
    mark: bytes
    encoding: str
    ends_lines_with_cr: bool

    @classmethod
    def decode(cls, data: bytes, is_python: bool) -> "Source":
        """Decode reversibly: bytes that are not UTF-8 pass through, whatever their encoding."""
        mark = next((mark for mark in _MARKS if data.startswith(mark)), b"")
        encoding = _MARKS.get(mark, "utf-8")
        if is_python and not mark:
            with suppress(SyntaxError):
                encoding = tokenize.detect_encoding(io.BytesIO(data).readline)[0]
        text = data[len(mark) :].decode(encoding, "surrogateescape")
        uses_cr = "\r" in text and "\n" not in text
        return cls(data, text.replace("\r", "\n") if uses_cr else text, mark, encoding, uses_cr)

    def encode(self, text: str) -> bytes:
        text = text.replace("\n", "\r") if self.ends_lines_with_cr else text
        return self.mark + text.encode(self.encoding, "surrogateescape")


def replace_file(path: Path, old: bytes, new: bytes) -> None:
    """Replace a file's content atomically, keeping its mode and, where allowed, its owner."""
    if not os.access(path, os.W_OK):
        raise OSError(errno.EACCES, "it is read-only")
    if path.read_bytes() != old:
        raise OSError(errno.EAGAIN, "it changed while castguard ran")
    with atomic_write(path, durable=True) as draft:
        # The source may be private.
        draft.touch(0o600, exist_ok=False)
        draft.write_bytes(new)
        if hasattr(os, "chown"):
            with suppress(PermissionError):
                os.chown(draft, path.stat().st_uid, path.stat().st_gid)
        shutil.copymode(path, draft)


def unified_diff(name: str, old: bytes, new: bytes) -> bytes:
    """Return a diff that `git apply` and `patch -p1` take."""
    before, after = (io.BytesIO(data).readlines() for data in (old, new))
    lines = difflib.diff_bytes(
        difflib.unified_diff, before, after, _header(f"a/{name}"), _header(f"b/{name}")
    )
    no_line_end = b"\n\\ No newline at end of file\n"
    return b"".join(line if line.endswith(b"\n") else line + no_line_end for line in lines)


def _header(name: str) -> bytes:
    raw = os.fsencode(name)
    escaped = re.sub(rb'[\x00-\x1f\x7f"\\]', lambda found: b"\\%03o" % found[0][0], raw)
    if escaped != raw:
        return b'"%s"' % escaped
    # The tab tells `patch` where a name with spaces ends.
    return raw + b"\t" if b" " in raw else raw
