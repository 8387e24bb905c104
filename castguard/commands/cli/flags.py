"""Flags made from the options' declarations and AutoCast's spellings, and keywords from flags."""

import argparse
import re
from functools import partial
from typing import Any

from castguard.base.declare import Declaration, Group, declarations
from castguard.base.errors import InputError

_SHAPE = re.compile(r"""\s*(?:'([^']+)'|"([^"]+)"|([^,]+)):(\d+(?:x\d+)*|scalar)\s*(?:,|$)""")
# AutoCast's node lists: each flag's short form, and the option that it adds to.
AUTOCAST_LISTS = {
    "--nodes_to_exclude": ("-ne", "exclude"),
    "--op_types_to_exclude": ("-ope", "exclude_op"),
    "--nodes_to_include": ("-ni", "include"),
    "--op_types_to_include": ("-opi", "include_op"),
}
# AutoCast's flags that have no meaning here: argparse's settings for each, and the reason.
AUTOCAST_IDLE: dict[str, tuple[dict[str, Any], str]] = {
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


def add_options(parser: argparse.ArgumentParser, *groups: type[Group]) -> dict[type, Any]:
    """Add a section of --help for each basic group in these. Returns the sections."""
    sections = {}
    for group in (base for each in groups for base in each.__mro__ if base.__bases__ == (Group,)):
        sections[group] = parser.add_argument_group(group.__doc__)
        for declared in declarations(group).values():
            if declared.help is not None:
                flags = declared.flags or [declared.flag]
                sections[group].add_argument(*flags, **_settings(declared))
    return sections


def _settings(declared: Declaration) -> dict[str, Any]:
    """Return argparse's settings. An absent flag sets nothing, so its default applies."""
    default, kind = declared.default, declared.kind
    settings: dict[str, Any] = {
        "dest": declared.name,
        "default": argparse.SUPPRESS,
        "help": declared.help,
    }
    if kind == "switch":
        actions = {None: argparse.BooleanOptionalAction, False: "store_true", True: "store_false"}
        return settings | {"action": actions[default]}
    if isinstance(default, str | int | float):
        shown = default.replace("%", "%%") if isinstance(default, str) else f"{default:g}"
        settings["help"] = f"{declared.help} (default: {shown})"
    by_kind: dict[str, dict[str, Any]] = {
        "whole": {"type": int, "metavar": "N"},
        "number": {"type": float, "metavar": "X"},
        "list": {"action": "append"},
        "pairs": {"action": "append", "choices": None},
        "shapes": {"action": _MergeShapes, "metavar": "NAME:1x3x224x224"},
    }
    settings |= {"choices": declared.choices or None, **by_kind.get(kind, {})}
    return settings | ({"metavar": declared.metavar} if declared.metavar else {})


def keywords_from(arguments: argparse.Namespace, group: type[Group]) -> dict[str, Any]:
    """Return the options of `group` that were given by their own flags."""
    given = vars(arguments)
    return {
        name: _pairs(declared, given[name]) if declared.kind == "pairs" else given[name]
        for name, declared in declarations(group).items()
        if name in given and declared.help is not None
    }


def _pairs(declared: Declaration, texts: list[str]) -> dict[str, str]:
    pairs = {}
    for text in texts:
        key, _, value = text.rpartition("=")
        if not key or not value:
            cause = f"{declared.flag} cannot be {text!r}"
            raise InputError(cause, f"Write it like {declared.example}.")
        pairs[key] = value
    return pairs


class _MergeShapes(argparse.Action):
    """Parses shapes in trtexec's syntax. A name may contain colons, and commas if it is quoted."""

    def __call__(
        self,
        parser: argparse.ArgumentParser,
        namespace: argparse.Namespace,
        text: Any,
        _: Any = None,
    ) -> None:
        shapes, position = dict(getattr(namespace, self.dest, None) or {}), 0
        while position < len(text) or not position:
            if not (match := _SHAPE.match(text, position)):
                raise argparse.ArgumentError(
                    self, f"cannot read {text!r}. Write it like images:1x3x224x224,mask:1x224."
                )
            name, position = match[1] or match[2] or match[3], match.end()
            shapes[name] = tuple(map(int, re.findall(r"\d+", match[4])))
        setattr(namespace, self.dest, shapes)


def add_autocast_flags(parser: argparse.ArgumentParser) -> None:
    """Add the spellings of ModelOpt's AutoCast that are not plain aliases of an option."""
    add = partial(parser.add_argument, help=argparse.SUPPRESS, default=argparse.SUPPRESS)
    add("--onnx_path", default=None)
    add("--output_path", default=None)
    add("-d", dest="calib")
    add("--log_level", type=str.upper, choices=("DEBUG", "INFO", "WARNING", "ERROR", "CRITICAL"))
    add("--target_dla", dest="target", action="store_const", const="dla-orin")
    add("--keep_io_types", dest="low_precision_io", action="store_false")
    add("--trt_plugins", dest="plugins", action="extend", nargs="+")
    add("--trt_plugins_precision", dest="plugin_precision", action="extend", nargs="+")
    for flag, (short, _) in AUTOCAST_LISTS.items():
        add(flag, short, action="extend", nargs="*")
    for flag, (settings, _) in AUTOCAST_IDLE.items():
        add(flag, **settings)
