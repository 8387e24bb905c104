"""The `castguard` command."""

import atexit
import contextlib
import errno
import gc
import io
import logging
import os
import signal
import sys
import traceback
from collections.abc import Callable, Iterator, Sequence
from pkgutil import resolve_name
from typing import IO, Any

from castguard.base.errors import CastguardError, InputError, explain_os_error, is_full_disk
from castguard.base.process import STOPS, handling
from castguard.base.text import printable, printable_lines
from castguard.commands.cli.parser import MODEL_COMMANDS
from castguard.commands.cli.parser import build_parser as build_parser

PASSED, NOT_PASSED, BAD_INPUT, INTERRUPTED = 0, 1, 2, 130
# A reader that has left: `head` on POSIX and on Windows, and a terminal that was closed.
_READER_IS_GONE = (errno.EPIPE, errno.EINVAL, errno.EIO)


def main(argv: Sequence[str] | None = None) -> int:
    # Otherwise each process that imports ONNX Runtime leaves a log in the temporary folder.
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    # Graphs are many small linked objects, which the default threshold scans over and over.
    gc.set_threshold(1_000_000, 2, 2)
    if argv is None:
        # Nor is there any point in collecting them as the process ends. A caller's process is left
        # alone: its extension modules, such as ModelOpt's LIEF, would print pages of leaks.
        atexit.register(gc.freeze)
    with _forgiving_streams():
        return _status_of(argv)


def _status_of(argv: Sequence[str] | None) -> int:
    arguments = None
    try:
        with _interrupted_by_signals():
            arguments = build_parser().parse_args(argv)
            if arguments.log_level:
                _trace(arguments.log_level)
            name = arguments.command
            place = f"model_commands:{name}" if name in MODEL_COMMANDS else f"{name}:execute"
            has_passed = resolve_name(f"castguard.commands.cli.{place}")(arguments)
            sys.stdout.flush()
            return PASSED if has_passed else NOT_PASSED
    except KeyboardInterrupt:
        print("castguard: interrupted; earlier results are whole.", file=sys.stderr)
        return INTERRUPTED
    except Exception as error:
        if arguments.debug if arguments else not isinstance(error, InputError):
            print(printable_lines(traceback.format_exc()), file=sys.stderr)
        print(f"castguard: error: {printable(_explain(error))}", file=sys.stderr)
        if is_full_disk(error):
            _abandon(sys.stdout)
        return BAD_INPUT if isinstance(error, InputError | OSError) else NOT_PASSED


def _trace(level: str) -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(_Printable("%(relativeCreated)8.0f ms %(name)s: %(message)s"))
    logging.basicConfig(handlers=[handler])
    logging.getLogger("castguard").setLevel(level)


class _Printable(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return printable_lines(super().format(record))


def _explain(error: Exception) -> str:
    if isinstance(error, CastguardError):
        return str(error)
    if isinstance(error, OSError) and (error.filename or is_full_disk(error)):
        return str(explain_os_error(error))
    if isinstance(error, MemoryError):
        return "out of memory. Use smaller samples, or a machine with more."
    return f"unexpected {type(error).__name__}: {error}. Run with --debug and report the traceback."


@contextlib.contextmanager
def _interrupted_by_signals() -> Iterator[None]:
    """Turn SIGTERM and SIGHUP into KeyboardInterrupt, so that they clean up as Ctrl-C does."""
    received = []

    def interrupt(number: int, frame: object) -> None:
        received.append(number)
        raise KeyboardInterrupt

    heeded = [n for n in STOPS if n.name != "SIGQUIT" and signal.getsignal(n) != signal.SIG_IGN]
    try:
        with handling(heeded, interrupt):
            yield
    except Exception as error:
        # An extension module that is interrupted while it loads raises ImportError.
        if received:
            raise KeyboardInterrupt from error
        raise


@contextlib.contextmanager
def _forgiving_streams() -> Iterator[None]:
    """Escape what the console cannot encode, and drop output whose reader has gone."""
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")
    with open(os.devnull, "w", errors="ignore") as nowhere:  # noqa: PTH123
        output, errors = (_Forgiving(stream or nowhere) for stream in (sys.stdout, sys.stderr))
        with contextlib.redirect_stdout(output), contextlib.redirect_stderr(errors):
            try:
                yield
            finally:
                with contextlib.suppress(OSError):
                    output.flush()


def _abandon(stream: IO[Any]) -> None:
    """Point a broken stream at the null device, or Python would flush it again at exit."""
    with contextlib.suppress(OSError):
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


class _Forgiving:
    def __init__(self, stream: Any) -> None:
        self._stream = stream

    def __getattr__(self, name: str) -> Any:
        found = getattr(self._stream, name)
        return _Forgiving(found) if name == "buffer" else found

    def write(self, text: Any) -> int:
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
            _abandon(self._stream)
