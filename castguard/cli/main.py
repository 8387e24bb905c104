"""The `castguard` command."""

import argparse
import gc
import sys
import traceback
from collections.abc import Sequence
from importlib import metadata

from castguard.cli import run_arguments
from castguard.errors import CastguardError, InputError

PASSED, NOT_PASSED, BAD_INPUT, INTERRUPTED = 0, 1, 2, 130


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
    run_arguments.add_to(commands)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    arguments = build_parser().parse_args(argv)
    # Graphs are many small linked objects, which the default threshold scans over and over.
    gc.set_threshold(200_000, 2, 2)
    try:
        from castguard.cli.run_command import execute

        return PASSED if execute(arguments) else NOT_PASSED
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
