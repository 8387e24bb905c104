"""A unified diff that `git apply` and `patch -p1` take."""

import difflib
import io
import os
import re


def unified_diff(name: str, old: bytes, new: bytes) -> bytes:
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
