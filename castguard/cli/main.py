"""The `castguard` command."""

import argparse
import gc
import importlib
import importlib.util
import sys
import traceback
from collections.abc import Sequence
from importlib import metadata

from castguard.errors import CastguardError, InputError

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
        if importlib.util.find_spec(module := f"castguard.cli.{name}_arguments"):
            importlib.import_module(module).add_to(commands)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    arguments = build_parser().parse_args(argv)
    # Graphs are many small linked objects, which the default threshold scans over and over.
    gc.set_threshold(200_000, 2, 2)
    try:
        command = importlib.import_module(f"castguard.cli.{arguments.command}_command")
        return PASSED if command.execute(arguments) else NOT_PASSED
    except KeyboardInterrupt:
        print("castguard: interrupted; nothing was written.", file=sys.stderr)
        return INTERRUPTED
    except Exception as error:
        if arguments.debug:
            traceback.print_exc()
        message = str(error)
        if not isinstance(error, CastguardError):
            message = (
                f"unexpected {type(error).__name__}: {error}. "
                "Run with --debug and report the traceback."
            )
        print(f"castguard: error: {message}", file=sys.stderr)
        return BAD_INPUT if isinstance(error, InputError) else NOT_PASSED
