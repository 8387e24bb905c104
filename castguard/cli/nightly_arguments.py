"""The flags of `castguard nightly`. Nothing heavy is imported here, so that --help is quick."""

import argparse

from castguard.cli import report_flags

DEFAULT_WAIT = 60


def add_to(commands: "argparse._SubParsersAction[argparse.ArgumentParser]") -> None:
    parser = commands.add_parser(
        "nightly",
        help="convert many models, and compare each with its history",
        description=(
            "Convert each model of CONFIG in a process of its own, record the results, and "
            "compare them with each model's baseline. An interrupted run resumes."
        ),
        usage="%(prog)s CONFIG [--jobs N | --scheduler ADDRESS] [options]",
        epilog=(
            'The least config is two lines: [models.NAME] and model = "model.onnx". '
            "A model's other keys are calib and the keywords of castguard.run, such as max_error."
        ),
        allow_abbrev=False,
    )
    parser.add_argument("config", metavar="CONFIG", help="a TOML file that lists the models")
    parser.add_argument(
        "-o",
        "--output",
        metavar="DIR",
        help="the folder of the history and the dashboard (default: the config's `output`)",
    )
    parser.add_argument(
        "--only", action="append", default=[], metavar="NAME", help="just this model; repeatable"
    )
    how = parser.add_mutually_exclusive_group()
    how.add_argument(
        "-j", "--jobs", type=int, default=1, metavar="N", help="models at a time (default: 1)"
    )
    how.add_argument("--scheduler", metavar="ADDRESS", help="run on this Dask cluster")
    how.add_argument(
        "--accept",
        action="store_true",
        help="run nothing; make the latest results the baselines, where they are within budget",
    )
    parser.add_argument(
        "--wait",
        type=float,
        default=DEFAULT_WAIT,
        metavar="SECONDS",
        help="how long to wait for the scheduler, or for a fitting worker (default: %(default)g)",
    )
    parser.add_argument("--fresh", action="store_true", help="do not resume an interrupted run")
    report_flags.add_to(parser)
    parser.add_argument("--json", action="store_true", help="print the results, not the summary")
    parser.add_argument("--debug", action="store_true", help="show tracebacks")
