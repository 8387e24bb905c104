"""ModelOpt AutoCast's options in castguard's terms, for the command line and for `convert`."""

from collections.abc import Iterable, Mapping
from typing import Any

from castguard.base.patterns import matching

# The node lists: each one's short flag, and the option that it adds to.
LISTS = {
    "nodes_to_exclude": ("-ne", "exclude"),
    "op_types_to_exclude": ("-ope", "exclude_op"),
    "nodes_to_include": ("-ni", "include"),
    "op_types_to_include": ("-opi", "include_op"),
}
# The plugins' lists, and the options that they are.
PLUGINS = {"trt_plugins": "plugins", "trt_plugins_precision": "plugin_precision"}
# Those that have no meaning here: argparse's settings for each, and the reason.
IDLE: dict[str, tuple[dict[str, Any], str]] = {
    "providers": (
        {"nargs": "+"},
        "the reference runs on the CPU, and --backend chooses where the result is checked",
    ),
    "max_depth_of_reduction": (
        {"type": int},
        "long sums are measured instead, and --exclude keeps any node in FP32",
    ),
    "init_conversion_max_bytes": ({"type": int}, "weights are converted one at a time"),
    "calibrate_per_node": ({"action": "store_true"}, "calibration always goes node by node"),
    "use_standalone_type_inference": ({"action": "store_true"}, "the plan gives the types"),
}


def add_lists(given: Mapping[str, Any], nodes: Iterable[Any], options: dict[str, Any]) -> list[str]:
    """Add AutoCast's node lists to `options`. As there, what matches nothing only gets a note."""
    op_types, notes = {node.name: node.op for node in nodes}, []
    for name, (_, option) in LISTS.items():
        for pattern in as_list(given.get(name)):
            if option.endswith("_op"):
                found = matching(f"^(?:{pattern})$", sorted({*op_types.values()}), f"--{name}")
            else:
                found = matching(pattern, list(op_types), f"--{name}")
            if found:
                options[option] = [*as_list(options.get(option)), pattern]
            else:
                notes.append(f"--{name} {pattern!r} matches nothing in the model.")
    return notes


def as_list(patterns: str | Iterable[str] | None) -> list[str]:
    return [patterns] if isinstance(patterns, str) else list(patterns or ())
