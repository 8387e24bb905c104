"""The spellings of ModelOpt's AutoCast that are not plain aliases of an option."""

import argparse
from functools import partial
from typing import Any

# Each flag's short form, and the option that it adds to.
LISTS = {
    "--nodes_to_exclude": ("-ne", "exclude"),
    "--op_types_to_exclude": ("-ope", "exclude_op"),
    "--nodes_to_include": ("-ni", "include"),
    "--op_types_to_include": ("-opi", "include_op"),
}
# The flags that have no meaning here: argparse's settings for each, and the reason.
IDLE: dict[str, tuple[dict[str, Any], str]] = {
    "--providers": (
        {"nargs": "+"},
        "the reference runs on the CPU, and --backend chooses where the result is checked",
    ),
    "--max_depth_of_reduction": (
        {"type": int},
        "long sums are measured instead, and --exclude keeps any node in FP32",
    ),
    "--init_conversion_max_bytes": ({"type": int}, "weights are converted one at a time"),
    "--calibrate_per_node": ({"action": "store_true"}, "calibration always goes node by node"),
    "--use_standalone_type_inference": ({"action": "store_true"}, "the plan gives the types"),
}


def add_to(parser: argparse.ArgumentParser) -> None:
    add = partial(parser.add_argument, help=argparse.SUPPRESS, default=argparse.SUPPRESS)
    add("--onnx_path", default=None)
    add("--output_path", default=None)
    add("-d", dest="calib")
    add("--log_level", type=str.upper, choices=("DEBUG", "INFO", "WARNING", "ERROR", "CRITICAL"))
    add("--target_dla", dest="target", action="store_const", const="dla-orin")
    add("--keep_io_types", dest="low_precision_io", action="store_false")
    add("--trt_plugins", dest="plugins", action="extend", nargs="+")
    add("--trt_plugins_precision", dest="plugin_precision", action="extend", nargs="+")
    for flag, (short, _) in LISTS.items():
        add(flag, short, action="extend", nargs="*")
    for flag, (settings, _) in IDLE.items():
        add(flag, **settings)
