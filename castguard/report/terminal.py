"""Print a report's summary in the terminal."""

from collections.abc import Iterable

import rich.box
import rich.table
from rich.console import Console
from rich.text import Text

from castguard.base.text import printable
from castguard.report.view import Facts, Form, Line, Marked, Table, Tone, marked
from castguard.report.views import Document, view_of

COLOURS: dict[Tone, str] = {"": "", "good": "green", "warn": "yellow", "bad": "red"}


def print_view(document: Document, console: Console, last_lines: Iterable[Line] = ()) -> None:
    """Print the verdict, the alerts, the blocks for the terminal, and the other warnings."""
    view = view_of(document)
    verdict = Marked(view.headline.upper(), "good" if view.gained else "warn")
    verdict = verdict if view.passed else verdict._replace(tone="bad")
    print_lines(console, [(verdict, view.verdict), *(("Warning", text) for text in view.alerts)])
    for section in view.sections_in(Form.TERMINAL):
        for block in section.blocks:
            if isinstance(block, Table):
                console.print(_table(block))
            elif isinstance(block, Facts):
                print_lines(console, block.items)
    print_lines(console, (("Warning", text) for text in view.warnings if text not in view.alerts))
    print_lines(console, last_lines)


def print_lines(console: Console, lines: Iterable[Line]) -> None:
    """Print each line through `Text`, so that a node's name is never read as markup."""
    for label, text in lines:
        name, tone, _ = marked(label)
        colour = COLOURS["warn" if name == "Warning" else tone]
        head = (f"{printable(name):<11} ", f"bold {colour}")
        console.print(Text.assemble(head, printable(text or "")), soft_wrap=True)


def _table(table: Table) -> rich.table.Table:
    drawn = rich.table.Table(box=rich.box.SIMPLE_HEAD)
    for title in table.columns:
        drawn.add_column(title.lower(), overflow="fold")
    for row in table.rows:
        drawn.add_row(*(Text(printable(text), COLOURS[tone]) for text, tone, _ in map(marked, row)))
    return drawn
