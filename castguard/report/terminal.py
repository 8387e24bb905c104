"""Print a report's summary in the terminal."""

import re
from collections.abc import Iterable, Sequence
from typing import Any

import rich.box
import rich.table
from rich.console import Console
from rich.text import Text

from castguard.base.text import one_line, printable
from castguard.report.view import Facts, Form, Line, Marked, Table, Tone, marked
from castguard.report.views import Document, view_of

COLOURS: dict[Tone, str] = {"": "", "good": "green", "warn": "yellow", "bad": "red"}
# The length of the summary of a model that passed.
MOST_LINES = 10
# Where lines with these labels would pass that length, the last ones share a line, in brief.
_REMARKS = ("Warning", "Kept", "Note", "Task")
_MOST_IN_BRIEF = 8


def print_view(
    document: Document, console: Console, last_lines: Sequence[Line] = (), verbose: bool = True
) -> None:
    """Print the verdict and the warnings, with every block for the terminal or the summary."""
    view = view_of(document)
    tone: Tone = "bad" if not view.passed else "good" if view.gained else "warn"
    print_lines(console, [(Marked(view.headline.upper(), tone), view.verdict)])
    alerts: list[Line] = [("Warning", text) for text in view.alerts]
    rest = [*(("Warning", text) for text in view.warnings if text not in view.alerts), *last_lines]
    if not verbose:
        lines = [*alerts, *view.summary.items, *rest]
        print_lines(console, _shortened(lines) if view.passed else lines)
        return
    print_lines(console, alerts)
    for section in view.sections_in(Form.TERMINAL):
        for block in section.blocks:
            if isinstance(block, Table):
                console.print(_table(block))
            elif isinstance(block, Facts):
                print_lines(console, block.items)
    print_lines(console, rest)


def _shortened(lines: list[Line]) -> list[Line]:
    """Return the lines that follow a passing verdict: `MOST_LINES` at most, with it."""
    excess = 1 + len(lines) - MOST_LINES
    remarks = [line for label in _REMARKS for line in lines if line[0] == label][-excess - 1 :]
    if excess <= 0 or not remarks:
        return lines
    texts = (text if label == remarks[0][0] else f"{label}: {text}" for label, text in remarks)
    starts = [one_line(re.split(r"\.(?: |$)", text)[0], 120) for text in texts]
    brief = f"{'; '.join(starts[:_MOST_IN_BRIEF])} (--verbose has all {len(remarks)} in full)"
    return [*(line for line in lines if line not in remarks), (remarks[0][0], brief)]


def print_lines(console: Console, lines: Iterable[Line]) -> None:
    """Print each line through `Text`, so that a node's name is never read as markup."""
    for label, text in lines:
        name, tone, _ = marked(label)
        colour = COLOURS["warn" if name == "Warning" else tone]
        head = (f"{printable(name):<11} ", f"bold {colour}")
        console.print(Text.assemble(head, printable(text)), soft_wrap=True)


def _table(table: Table[Any]) -> rich.table.Table:
    drawn = rich.table.Table(box=rich.box.SIMPLE_HEAD)
    for title, *_ in table.columns:
        drawn.add_column(title.lower(), overflow="fold")
    for row in table.rows:
        drawn.add_row(*(Text(printable(text), COLOURS[tone]) for text, tone, _ in map(marked, row)))
    return drawn
