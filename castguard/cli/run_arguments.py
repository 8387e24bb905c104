"""The flags of `castguard run`. Nothing heavy is imported here, so that --help is quick."""

import argparse
from typing import Any, get_args

from castguard.cli import report_flags
from castguard.cli.shared_arguments import add_backends, add_budget
from castguard.options import CHOICES, DEFAULT_PASSES, DEFAULTS, Quantize

# AutoCast's own spellings, each with the option that it stands for.
_AUTOCAST_LISTS = {
    "--nodes_to_exclude": "exclude",
    "--op_types_to_exclude": "exclude_op",
    "--nodes_to_include": "include",
    "--op_types_to_include": "include_op",
}


def add_to(commands: "argparse._SubParsersAction[argparse.ArgumentParser]") -> None:
    # A flag that is not given stays out of the namespace, so the library's defaults apply.
    parser = commands.add_parser(
        "run",
        help="convert a model and check the result",
        description=(
            "Convert MODEL to mixed precision, and check each pass against the FP32 original."
        ),
        usage="%(prog)s MODEL --calib DATA [-o DIR] [options]",
        epilog=(
            "AutoCast's spellings work too: --onnx_path, --nodes_to_exclude A B, "
            "--data_max and so on."
        ),
        argument_default=argparse.SUPPRESS,
        allow_abbrev=False,
    )
    parser.add_argument("model", nargs="?", default=None, metavar="MODEL", help="the ONNX model")
    parser.add_argument("--onnx_path", default=None, help=argparse.SUPPRESS)
    parser.add_argument(
        "--calib",
        "--calibration_data",
        default=None,
        metavar="DATA",
        help=(
            "an .npz, an .npy, Polygraphy's .json, or a folder of them (default: random inputs, "
            "which prove little)"
        ),
    )
    parser.add_argument(
        "-o",
        "--output",
        default=None,
        metavar="DIR",
        help="the output folder (default: MODEL's name plus .castguard, in this folder)",
    )
    parser.add_argument("--output_path", dest="output", help=argparse.SUPPRESS)
    parser.add_argument(
        "--precision",
        "--low_precision_type",
        "-t",
        choices=CHOICES["precision"],
        help="default: fp16",
    )
    parser.add_argument(
        "--converter",
        choices=CHOICES["converter"],
        help="default: auto, which is ModelOpt's AutoCast where it can serve, else builtin",
    )
    parser.add_argument(
        "--target", choices=CHOICES["target"], help="where the model will run (default: tensorrt)"
    )
    parser.add_argument(
        "--target_dla",
        dest="target",
        action="store_const",
        const="dla-orin",
        help=argparse.SUPPRESS,
    )
    parser.add_argument(
        "--quantize",
        choices=get_args(Quantize),
        help="also add Q/DQ pairs, with ModelOpt's quantizer",
    )
    add_budget(
        parser.add_argument_group("budget", "OUTPUT= limits a criterion to the outputs that match")
    )
    backends = parser.add_argument_group("backends")
    add_backends(backends)
    backends.add_argument(
        "--build", action="store_true", help="also build an engine, into DIR/bundle"
    )
    backends.add_argument("--builder", choices=CHOICES["builder"], help="default: tensorrt")
    report_flags.add_to(parser)
    _add_plan(parser.add_argument_group("plan"))
    _add_interface(parser.add_argument_group("inputs and outputs"))
    _add_pipeline(parser.add_argument_group("pipeline"))


def _add_plan(group: Any) -> None:
    group.add_argument(
        "--exclude", action="append", metavar="REGEX", help="keep these nodes in FP32"
    )
    group.add_argument(
        "--exclude-op", action="append", metavar="OP", help="keep this op type in FP32"
    )
    group.add_argument(
        "--include", action="append", metavar="REGEX", help="lower these nodes, whatever else says"
    )
    group.add_argument(
        "--include-op", action="append", metavar="OP", help="lower this op type, whatever else says"
    )
    for flag, option in _AUTOCAST_LISTS.items():
        group.add_argument(flag, dest=option, action="extend", nargs="*", help=argparse.SUPPRESS)
    group.add_argument(
        "--data-max",
        "--data_max",
        type=float,
        metavar="X",
        help="keep nodes in FP32 whose activations pass X",
    )
    group.add_argument(
        "--init-max",
        "--init_max",
        type=float,
        metavar="X",
        help="keep nodes in FP32 whose weights pass X",
    )
    group.add_argument(
        "--headroom",
        type=float,
        metavar="X",
        help=f"leave room for values X times those seen (default: {DEFAULTS.headroom:g})",
    )
    group.add_argument(
        "--search-time",
        type=float,
        metavar="SECONDS",
        help=f"0 turns the search off (default: {DEFAULTS.search_time:g})",
    )
    group.add_argument("--plan", metavar="FILE", help="replay an earlier plan.json, with no search")
    group.add_argument(
        "--overflow", choices=CHOICES["overflow"], help="what a guard does (default: saturate)"
    )
    group.add_argument(
        "--assert-integers",
        action=argparse.BooleanOptionalAction,
        help="guards of integer Casts assert (default: for --target onnxruntime)",
    )
    group.add_argument(
        "--trust",
        action="append",
        metavar="NODE",
        help="leave this Cast alone: its wrap is deliberate",
    )


def _add_interface(group: Any) -> None:
    group.add_argument(
        "--opset", type=int, metavar="N", help="default: the model's, but at least 13 (bf16: 22)"
    )
    group.add_argument(
        "--low-precision-io", action="store_true", help="lower all float inputs and outputs"
    )
    group.add_argument(
        "--keep_io_types", dest="low_precision_io", action="store_false", help=argparse.SUPPRESS
    )
    group.add_argument(
        "--io-type",
        action="append",
        metavar="REGEX=TYPE",
        help="the type of some inputs and outputs",
    )
    group.add_argument(
        "--state",
        action="append",
        metavar="OUT=IN",
        help="an output that is fed back, such as a KV cache; * pairs many",
    )
    group.add_argument(
        "--state-steps",
        type=int,
        metavar="N",
        help=f"fed-back steps to check (default: {DEFAULTS.state_steps})",
    )
    group.add_argument(
        "--save-outputs",
        metavar="PATH",
        help="save the outputs as data for the next model: an .npz or a folder",
    )
    group.add_argument(
        "--save-as", action="append", metavar="OLD=NEW", help="rename an array in the saved data"
    )


def _add_pipeline(group: Any) -> None:
    group.add_argument(
        "--passes", default=",".join(DEFAULT_PASSES), metavar="A,B,...", help="default: %(default)s"
    )
    group.add_argument(
        "--keep-passes", action="store_true", help="save the model after each pass that changed it"
    )
    group.add_argument(
        "--verify",
        choices=CHOICES["verify"],
        help="check after each pass (default) or only at the end",
    )
    group.add_argument(
        "--no-probes", dest="probes", action="store_false", help="skip the per-tensor measurements"
    )
    printed = group.add_mutually_exclusive_group()
    printed.add_argument(
        "--json", action="store_true", default=False, help="print the report, not the summary"
    )
    printed.add_argument(
        "--print-exclusions",
        action="store_true",
        default=False,
        help="print the plan as flags for plain AutoCast",
    )
    group.add_argument("--debug", action="store_true", default=False, help="show tracebacks")
