"""The flags of `castguard doctor`."""

import argparse


def add_to(commands: "argparse._SubParsersAction[argparse.ArgumentParser]") -> None:
    parser = commands.add_parser(
        "doctor",
        help="list the converters and backends that work here",
        description="Start each converter and backend, and say how to get those that do not work.",
    )
    parser.add_argument("--json", action="store_true", help="print the list as JSON")
    parser.add_argument("--debug", action="store_true", help="show tracebacks")
