"""Write the manual's tables of options and reasons from their declarations.

Run `python -m docs.tables` after a change to one. A test checks that the pages are current.
"""

import argparse
import re
from pathlib import Path

from benchmarks import pages
from castguard.base.schemes import Reason
from castguard.commands.cli.parser import build_parser

DOCS = Path(__file__).parent


def blocks() -> dict[Path, dict[str, str]]:
    """Return each page's tables, by the name in their markers."""
    reasons = [[reason, _sentence(reason.explanation)] for reason in Reason]
    return {
        DOCS / "command.md": _option_tables(),
        DOCS / "rules.md": {"reasons": pages.markdown([["Reason", "Meaning"], *reasons])},
    }


def _option_tables() -> dict[str, str]:
    """A marker names sections of `castguard run --help` by their first words, joined by `+`."""
    commands = next(each for each in build_parser()._actions if each.dest == "command")
    groups = {g.title.split()[0].rstrip(","): g for g in commands.choices["run"]._action_groups}
    del groups["positional"]
    tables = {}
    for name in re.findall(r"<!-- figures: (\S+) -->", (DOCS / "command.md").read_text("utf-8")):
        actions = [each for word in name.split("+") for each in groups.pop(word)._group_actions]
        rows = [_row(a) for a in actions if a.help != argparse.SUPPRESS and a.dest != "help"]
        tables[name] = pages.markdown([["Option", "Meaning"], *rows])
    if groups:
        raise LookupError(f"command.md has no marker for {', '.join(groups)}")
    return tables


def _row(action: argparse.Action) -> list[str]:
    value = "" if action.nargs == 0 else f" {action.metavar or '|'.join(action.choices)}"
    first, *others = action.option_strings
    flags = ", ".join(f"`{flag}`" for flag in (first + value, *others))
    return [flags, _sentence(action.help % vars(action))]


def _sentence(text: str) -> str:
    """Return the text with a capital, and with its flags and patterns as code."""
    text = re.sub(r"(?<![\w-])--\w[\w-]*|\S*[*[]\S*(?<![,;.])", r"`\g<0>`", text)
    return text[0].upper() + text[1:]


if __name__ == "__main__":
    for page, tables in blocks().items():
        pages.write(page, tables)
