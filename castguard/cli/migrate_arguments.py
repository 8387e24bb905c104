"""The flags of `castguard migrate`. Nothing heavy is imported here, so that --help is quick."""

import argparse


def add_to(commands: "argparse._SubParsersAction[argparse.ArgumentParser]") -> None:
    parser = commands.add_parser(
        "migrate",
        help="move weakly typed TensorRT build code to strong typing",
        description=(
            "Print the diff that moves Python, C++ and trtexec build code to strong typing, the "
            "`castguard run` line that keeps each build's precision, and what is left."
        ),
        allow_abbrev=False,
    )
    parser.add_argument("paths", nargs="+", metavar="PATH", help="a file, or a folder to search")
    parser.add_argument("--write", action="store_true", help="change the files")
    parser.add_argument("--check", action="store_true", help="exit with 1 while anything is left")
    parser.add_argument(
        "--trt-version",
        default="11.0",
        metavar="VERSION",
        help=(
            "the TensorRT being moved to: at least 10.12, and for DLA builds 11.4.1 "
            "(default: %(default)s)"
        ),
    )
    parser.add_argument(
        "--skip",
        action="append",
        default=[],
        metavar="GLOB",
        help="in a folder, leave out the files and folders with this name or path; repeatable",
    )
    parser.add_argument("--json", action="store_true", help="print the report as JSON")
    parser.add_argument("--debug", action="store_true", help="show tracebacks")
