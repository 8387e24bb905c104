"""The `castguard` command."""

import argparse
import contextlib
import gc
import importlib
import os
import signal
import sys
import threading
import traceback
from collections.abc import Iterator, Sequence
from importlib import metadata

from castguard.errors import CastguardError, InputError, printable

PASSED, NOT_PASSED, BAD_INPUT, INTERRUPTED = 0, 1, 2, 130
# Each has NAME_arguments.py, which imports nothing heavy, and NAME_command.py.
COMMANDS = ("run", "scan", "check", "build", "nightly", "migrate", "doctor")


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="castguard",
        description=(
            "Convert FP32 ONNX models to strongly typed FP16 or BF16, and check the result."
        ),
        epilog="Exit status: 0 passed, 1 ran and did not pass, 2 bad input or usage.",
    )
    parser.add_argument(
        "--version", action="version", version=f"castguard {metadata.version('castguard')}"
    )
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name in COMMANDS:
        importlib.import_module(f"castguard.cli.{name}_arguments").add_to(commands)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    arguments = build_parser().parse_args(argv)
    # Graphs are many small linked objects, which the default threshold scans over and over.
    gc.set_threshold(200_000, 2, 2)
    try:
        with _interrupted_by_termination():
            command = importlib.import_module(f"castguard.cli.{arguments.command}_command")
            return PASSED if command.execute(arguments) else NOT_PASSED
    except KeyboardInterrupt:
        print("castguard: interrupted; earlier results are whole.", file=sys.stderr)
        return INTERRUPTED
    except BrokenPipeError:
        # The reader has left, as `head` does. Python would try again at its exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return NOT_PASSED
    except Exception as error:
        if arguments.debug:
            traceback.print_exc()
        print(f"castguard: error: {printable(_explain(error))}", file=sys.stderr)
        return BAD_INPUT if isinstance(error, InputError) else NOT_PASSED


def _explain(error: Exception) -> str:
    if isinstance(error, CastguardError):
        return str(error)
    if isinstance(error, MemoryError):
        return "out of memory. Use smaller samples, or a machine with more."
    return f"unexpected {type(error).__name__}: {error}. Run with --debug and report the traceback."


@contextlib.contextmanager
def _interrupted_by_termination() -> Iterator[None]:
    """A plain `kill`, or a CI job's time-out, cleans up as Ctrl-C does."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    earlier = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, earlier)
