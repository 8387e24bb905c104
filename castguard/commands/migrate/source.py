"""A source file's bytes as text and back without loss, and their diff and replacement."""

import codecs
import difflib
import errno
import io
import os
import re
import shutil
import tokenize
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from castguard.base.files import atomic_write

_MARKS = {
    codecs.BOM_UTF8: "utf-8",
    codecs.BOM_UTF16_LE: "utf-16-le",
    codecs.BOM_UTF16_BE: "utf-16-be",
}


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
    """Swap in the new content at once, with the file's mode and, where allowed, its owner."""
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
