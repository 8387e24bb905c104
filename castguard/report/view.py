"""The content of a report, which the terminal, HTML, Markdown and JUnit renderers all draw.

Every string is raw text that may come from a user's model. Escaping is the renderers' job.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from enum import Flag, auto
from itertools import compress
from typing import Literal, NamedTuple, Self

Tone = Literal["", "good", "warn", "bad"]
# A `name` is code. A `label` is one of a few values, so a table can be filtered by it. `heat`
# is a relative error, which the page also draws in a heat map. `bars` comes from `bars_of`.
# An `aside` is text that the short form leaves out.
Style = Literal["text", "aside", "name", "label", "number", "heat", "bars"]
CaseOutcome = Literal["passed", "failure", "error", "skipped"]

_DIGITS = "0123456789abcdefghijklmnopqrstuvwxyz"


class Form(Flag):
    """The outputs in which a block appears."""

    # With --verbose, and the text of a JUnit file.
    TERMINAL = auto()
    # Markdown.
    SHORT = auto()
    PAGE = auto()
    BRIEF = SHORT | PAGE
    ALL = TERMINAL | SHORT | PAGE


class Marked(NamedTuple):
    """A cell that is coloured, or that links to a file beside the page."""

    text: str
    tone: Tone = ""
    link: str = ""


Cell = str | Marked
# A label and its text. An empty label continues the line before. A line without text is left out.
Line = tuple[Cell, str | None]
# A row of a table: each column's title and style, and this row's cell.
Row = Sequence[tuple[str, Style, Cell]]


class Figure(NamedTuple):
    """A headline number."""

    label: str
    value: str
    note: str = ""


class FormatLimits(NamedTuple):
    """The magnitudes that a number format can represent."""

    name: str
    smallest: float
    smallest_normal: float
    largest: float


@dataclass(frozen=True)
class Table:
    columns: Mapping[str, Style]
    rows: Sequence[Sequence[Cell]]
    caption: str = ""
    forms: Form = Form.PAGE
    # What a column of bars is drawn against.
    limits: FormatLimits | None = None

    @classmethod
    def of(cls, rows: Sequence[Row], caption: str = "", forms: Form = Form.PAGE) -> Self:
        """Return a table whose columns are those of the first row."""
        columns = {title: style for row in rows[:1] for title, style, _ in row}
        return cls(columns, [[cell for *_, cell in row] for row in rows], caption, forms)


@dataclass(frozen=True)
class Facts:
    """Labelled lines."""

    items: Sequence[Line]
    forms: Form = Form.PAGE
    style: Style = "text"


class Point(NamedTuple):
    label: str
    value: float | None
    text: str
    status: Marked


class Trend(NamedTuple):
    title: str
    points: Sequence[Point]
    baseline: float | None
    baseline_text: str


@dataclass(frozen=True)
class Trends:
    charts: Sequence[Trend]
    forms: Form = Form.PAGE


Block = Table | Facts | Trends


@dataclass(frozen=True)
class ViewSection:
    """Blocks under a heading. The terminal prints the blocks alone."""

    title: str
    blocks: Sequence[Block]
    note: str = ""
    badge: Marked | None = None


@dataclass(frozen=True)
class Case:
    """One test, for a CI system."""

    group: str
    name: str
    outcome: CaseOutcome
    message: str
    seconds: float = 0.0


@dataclass(frozen=True)
class View:
    command: str
    subject: str
    passed: bool
    verdict: str
    warnings: Sequence[str] = ()
    figures: Sequence[Figure] = ()
    sections: Sequence[ViewSection] = ()
    cases: Sequence[Case] = ()
    gained: bool = True
    # The warnings that the terminal prints first. The others come last.
    alerts: Sequence[str] = ()
    # What the terminal prints after the verdict, in place of the sections, without --verbose.
    summary: Sequence[Line] = ()

    @property
    def headline(self) -> str:
        if not self.passed:
            return "Failed"
        return "Passed" if self.gained else "No gain"

    def sections_in(self, form: Form) -> list[ViewSection]:
        """Return the sections as `form` shows them, without empty lines, blocks and sections."""
        sections = []
        for each in self.sections:
            blocks = (_trimmed(block, form) for block in each.blocks if form in block.forms)
            sections.append(replace(each, blocks=[block for block in blocks if block]))
        return [each for each in sections if each.blocks]


def labelled(label: str, texts: Sequence[str]) -> list[Line]:
    """Return a line for each text, with the label on the first alone."""
    return [("" if index else label, text) for index, text in enumerate(texts)]


def marked(cell: Cell) -> Marked:
    return Marked(cell) if isinstance(cell, str) else cell


def bars_of(*histograms: Mapping[int, int]) -> str:
    """Encode histograms over binary exponents as `FIRST:DIGITS`; a digit is a count's log2."""

    def encoded(counts: Mapping[int, int]) -> str:
        exponents = range(min(counts, default=0), max(counts, default=-1) + 1)
        digits = [_DIGITS[min(counts.get(each, 0).bit_length(), 35)] for each in exponents]
        return f"{exponents.start}:{''.join(digits)}"

    return " ".join(map(encoded, histograms))


def filled(table: Table) -> Table:
    """Return the table without the columns that are empty in every row."""
    places = range(len(table.columns))
    return _with_columns(table, [any(marked(row[at]).text for row in table.rows) for at in places])


def _with_columns(table: Table, kept: Sequence[bool]) -> Table:
    if all(kept):
        return table
    rows = [list(compress(row, kept)) for row in table.rows]
    return replace(table, columns=dict(compress(table.columns.items(), kept)), rows=rows)


def _trimmed(block: Block, form: Form) -> Block | None:
    """Return what `form` shows of the block, or None if that is nothing."""
    if isinstance(block, Facts):
        lines = [(label, text) for label, text in block.items if text]
        return replace(block, items=lines) if lines else None
    if isinstance(block, Trends):
        return block if block.charts else None
    if not block.rows:
        return None
    if form is Form.SHORT:
        block = _with_columns(block, [style != "aside" for style in block.columns.values()])
    # The terminal keeps its columns, so that the logs of two runs line up.
    return block if form is Form.TERMINAL else filled(block)
