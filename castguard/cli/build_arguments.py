"""The flags of `castguard build`."""

import argparse

from castguard.cli.shared_arguments import add_engine_settings
from castguard.engines.request import PRECISIONS
from castguard.options import BUILDERS, CHOICES


def add_to(commands: "argparse._SubParsersAction[argparse.ArgumentParser]") -> None:
    parser = commands.add_parser(
        "build",
        help="build TensorRT engines and publish them as a bundle",
        description=(
            "Build a strongly typed engine of each MODEL. With --calib, an FP32 model is converted "
            "first, and the data sets the profile."
        ),
        usage="%(prog)s MODEL... -o BUNDLE [--calib DATA]... [options]",
        argument_default=argparse.SUPPRESS,
        allow_abbrev=False,
    )
    parser.add_argument("models", nargs="+", metavar="MODEL", help="the ONNX models")
    parser.add_argument("-o", "--output", required=True, metavar="BUNDLE", help="a folder")
    parser.add_argument(
        "--calib", action="append", metavar="DATA", help="once for all models, or once for each"
    )
    parser.add_argument("--precision", choices=PRECISIONS, help="default: what the graph carries")
    parser.add_argument("--builder", choices=BUILDERS, help="default: tensorrt")
    parser.add_argument("--target", choices=CHOICES["target"], help="default: tensorrt")
    add_engine_settings(
        parser.add_argument_group("engines", "a shape holds for each model with that input")
    )
    parser.add_argument(
        "--json", action="store_true", default=False, help="print the bundle's report"
    )
    parser.add_argument("--debug", action="store_true", default=False, help="show tracebacks")
