"""The `castguard` command."""

import atexit
import contextlib
import gc
import importlib
import logging
import os
import signal
import sys
import threading
import traceback
from collections.abc import Iterator, Sequence

from castguard.base.errors import CastguardError, InputError, explain_os_error, is_full_disk
from castguard.base.text import printable, printable_lines
from castguard.commands.cli.parser import build_parser as build_parser
from castguard.commands.cli.streams import abandon, forgiving_streams

PASSED, NOT_PASSED, BAD_INPUT, INTERRUPTED = 0, 1, 2, 130


def main(argv: Sequence[str] | None = None) -> int:
    # Otherwise each process that imports ONNX Runtime leaves a log in the temporary folder.
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    # Graphs are many small linked objects, which the default threshold scans over and over.
    gc.set_threshold(1_000_000, 2, 2)
    # Nor is there any point in collecting them as the process ends.
    atexit.register(gc.freeze)
    with forgiving_streams():
        return _status_of(argv)


def _status_of(argv: Sequence[str] | None) -> int:
    arguments = None
    try:
        with _interrupted_by_signals():
            arguments = build_parser().parse_args(argv)
            if arguments.log_level:
                _trace(arguments.log_level)
            command = importlib.import_module(f"castguard.commands.cli.{arguments.command}")
            has_passed = command.execute(arguments)
            sys.stdout.flush()
            return PASSED if has_passed else NOT_PASSED
    except KeyboardInterrupt:
        print("castguard: interrupted; earlier results are whole.", file=sys.stderr)
        return INTERRUPTED
    except Exception as error:
        if arguments is None or arguments.debug:
            print(printable_lines(traceback.format_exc()), file=sys.stderr)
        print(f"castguard: error: {printable(_explain(error))}", file=sys.stderr)
        if is_full_disk(error):
            abandon(sys.stdout)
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
    """A plain `kill`, or a CI job's time-out, cleans up as Ctrl-C does."""
    received = []

    def interrupt(number: int, frame: object) -> None:
        received.append(number)
        raise KeyboardInterrupt

    is_main = threading.current_thread() is threading.main_thread()
    numbers = (signal.SIGINT, signal.SIGTERM) if is_main else ()
    heeded = [n for n in numbers if signal.getsignal(n) != signal.SIG_IGN]
    earlier = {number: signal.signal(number, interrupt) for number in heeded}
    try:
        yield
    except Exception as error:
        # An extension module that is interrupted while it loads raises ImportError.
        if received:
            raise KeyboardInterrupt from error
        raise
    finally:
        for number, handler in earlier.items():
            signal.signal(number, handler)
