"""The flags of `castguard scan`. Nothing heavy is imported here, so that --help is quick."""

import argparse
from typing import Any

from castguard.cli import report_flags
from castguard.options import DEFAULTS


def add_to(commands: "argparse._SubParsersAction[argparse.ArgumentParser]") -> None:
    parser = commands.add_parser(
        "scan",
        help="audit a model's Casts",
        description="Rate each Cast of MODEL. Exits with 1 on a real risk, and changes nothing.",
        usage="%(prog)s MODEL [--calib DATA] [options]",
        argument_default=argparse.SUPPRESS,
        allow_abbrev=False,
    )
    parser.add_argument("model", metavar="MODEL", help="the ONNX model")
    add_calib(parser, "without it, only proofs can clear a Cast")
    parser.add_argument("--batch-size", type=int, metavar="N", help="feed N rows at a time")
    parser.add_argument(
        "--headroom",
        type=float,
        metavar="X",
        help=f"a risk if X times the values seen would not fit (default: {DEFAULTS.headroom:g})",
    )
    add_trust(parser)
    add_results(parser.add_argument_group("results"))


def add_calib(parser: argparse.ArgumentParser, otherwise: str) -> None:
    text = f"an .npz, an .npy, Polygraphy's .json, or a folder of them; {otherwise}"
    parser.add_argument("--calib", default=None, metavar="DATA", help=text)


def add_trust(parser: argparse.ArgumentParser) -> None:
    text = "a Cast of the original model whose wrap or rounding is deliberate"
    parser.add_argument("--trust", action="append", metavar="NODE", help=text)


def add_results(group: Any) -> None:
    group.add_argument(
        "-o", "--output", default=None, metavar="DIR", help="write report.json and report.html here"
    )
    report_flags.add_to(group)
    group.add_argument(
        "--json", action="store_true", default=False, help="print the report, not the summary"
    )
    group.add_argument("--debug", action="store_true", default=False, help="show tracebacks")
