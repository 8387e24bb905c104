"""Standard output and error, made unable to change a command's result."""

import contextlib
import errno
import os
import sys
from collections.abc import Callable, Iterator
from typing import IO, Any

# A reader that has left: `head` on POSIX and on Windows, and a terminal that was closed.
_READER_IS_GONE = (errno.EPIPE, errno.EINVAL, errno.EIO)


@contextlib.contextmanager
def forgiving_streams() -> Iterator[None]:
    """Text that nobody reads is dropped, and what the console cannot encode is escaped."""
    with open(os.devnull, "w") as nowhere:  # noqa: PTH123
        output, errors = (_Forgiving(stream or nowhere) for stream in (sys.stdout, sys.stderr))
        with contextlib.redirect_stdout(output), contextlib.redirect_stderr(errors):
            try:
                yield
            finally:
                with contextlib.suppress(OSError):
                    output.flush()


def abandon(stream: IO[Any]) -> None:
    """For a stream that takes no more, and that Python would try again at its exit."""
    with contextlib.suppress(OSError):
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


class _Forgiving:
    def __init__(self, stream: Any) -> None:
        self._stream = stream

    def __getattr__(self, name: str) -> Any:
        found = getattr(self._stream, name)
        return _Forgiving(found) if name == "buffer" else found

    def write(self, text: Any) -> int:
        if isinstance(text, str):
            encoding = self._stream.encoding or "utf-8"
            text = text.encode(encoding, "backslashreplace").decode(encoding)
        self._try(self._stream.write, text)
        return len(text)

    def flush(self) -> None:
        self._try(self._stream.flush)

    def _try(self, action: Callable[..., object], *arguments: Any) -> None:
        try:
            action(*arguments)
        except OSError as error:
            if error.errno not in _READER_IS_GONE:
                raise
            abandon(self._stream)
