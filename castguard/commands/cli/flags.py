"""Flags made from the options' declarations, and the library's keywords made from those flags."""

import argparse
import re
from typing import Any

from castguard.base.declare import Declaration, Group, declarations
from castguard.base.errors import InputError

_SHAPE = re.compile(r"""\s*(?:'([^']+)'|"([^"]+)"|([^,]+)):(\d+(?:x\d+)*|scalar)\s*(?:,|$)""")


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
