"""The content of a report, which the terminal, HTML, Markdown and JUnit renderers all draw.

Every string is raw text that may come from a user's model. Escaping is the renderers' job.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import Flag, auto
from typing import Any, Generic, Literal, NamedTuple, Self, TypeVar

Item = TypeVar("Item")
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
# A label and its text. An empty label continues the line before.
Line = tuple[Cell, str]
# A title, a style, and a cell for each row.
Column = tuple[str, Style, list[Cell]]


class FormatLimits(NamedTuple):
    """The magnitudes that a number format can represent."""

    name: str
    smallest: float
    smallest_normal: float
    largest: float


@dataclass
class Table(Generic[Item]):
    """A table with a row for each item."""

    items: Sequence[Item]
    caption: str = ""
    forms: Form = Form.PAGE
    # What a column of bars is drawn against.
    limits: FormatLimits | None = None
    columns: list[Column] = field(default_factory=list)

    def column(self, title: str, style: Style, cell_of: Callable[[Item], Cell | None]) -> None:
        self.columns.append((title, style, [cell_of(item) or "" for item in self.items]))

    @property
    def styles(self) -> list[Style]:
        return [style for _, style, _ in self.columns]

    @property
    def rows(self) -> list[tuple[Cell, ...]]:
        return list(zip(*(cells for *_, cells in self.columns), strict=True))

    def shown_in(self, form: Form) -> Self:
        """Return the table without its empty columns, and in the short form without asides."""
        kept = [
            (title, style, cells)
            for title, style, cells in self.columns
            if any(marked(cell).text for cell in cells) and (style, form) != ("aside", Form.SHORT)
        ]
        return replace(self, columns=kept)


@dataclass
class Facts:
    """Labelled lines."""

    forms: Form = Form.PAGE
    style: Style = "text"
    items: list[Line] = field(default_factory=list)

    def add(self, label: Cell, *texts: str | None) -> None:
        """Add a line for each text that is not empty, with the label on the first alone."""
        for index, text in enumerate(filter(None, texts)):
            self.items.append(("" if index else label, text))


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


@dataclass
class Trends:
    items: Sequence[Trend]
    forms: Form = Form.PAGE


@dataclass
class ViewSection:
    """Blocks under a heading. The terminal prints the blocks alone."""

    title: str
    note: str = ""
    badge: Marked | None = None
    blocks: list[Table[Any] | Facts | Trends] = field(default_factory=list)

    def facts(self, forms: Form = Form.PAGE, style: Style = "text") -> Facts:
        """Add a list of lines, for the caller to fill."""
        self.blocks.append(facts := Facts(forms, style))
        return facts

    def table(
        self, items: Sequence[Item], caption: str = "", forms: Form = Form.PAGE
    ) -> Table[Item]:
        """Add a table, to which the caller adds the columns."""
        self.blocks.append(table := Table(items, caption, forms))
        return table


class Case(NamedTuple):
    """One test, for a CI system."""

    group: str
    name: str
    outcome: CaseOutcome
    message: str
    seconds: float = 0.0


@dataclass
class View:
    command: str
    subject: str
    passed: bool
    verdict: str
    warnings: Sequence[str] = ()
    # The warnings that the terminal prints first. The others come last.
    alerts: Sequence[str] = ()
    gained: bool = True
    # The headline numbers: a label, a value and a note for each.
    figures: list[tuple[str, str, str]] = field(default_factory=list)
    sections: list[ViewSection] = field(default_factory=list)
    cases: list[Case] = field(default_factory=list)
    # What the terminal prints after the verdict, in place of the sections, without --verbose.
    summary: Facts = field(default_factory=Facts)

    @property
    def headline(self) -> str:
        if not self.passed:
            return "Failed"
        return "Passed" if self.gained else "No gain"

    def figure(self, label: str, value: str, note: str = "") -> None:
        """Add a headline number, unless it is empty."""
        if value:
            self.figures.append((label, value, note))

    def section(self, title: str, note: str = "", badge: Marked | None = None) -> ViewSection:
        """Add a section, for the caller to fill."""
        self.sections.append(section := ViewSection(title, note, badge))
        return section

    def sections_in(self, form: Form) -> list[ViewSection]:
        """Return the sections as `form` shows them, without empty blocks and sections."""
        sections = []
        for section in self.sections:
            blocks = [block for block in section.blocks if form in block.forms and block.items]
            # The terminal keeps its columns, so that the logs of two runs line up.
            if form is not Form.TERMINAL:
                blocks = [b.shown_in(form) if isinstance(b, Table) else b for b in blocks]
            if blocks:
                sections.append(replace(section, blocks=blocks))
        return sections


def marked(cell: Cell) -> Marked:
    return Marked(cell) if isinstance(cell, str) else cell


def warned(text: str, is_suspect: bool = True) -> Cell:
    return Marked(text, "warn") if is_suspect else text


def bars_of(*histograms: Mapping[int, int]) -> str:
    """Encode histograms over binary exponents as `FIRST:DIGITS`; a digit is a count's log2."""

    def encoded(counts: Mapping[int, int]) -> str:
        exponents = range(min(counts, default=0), max(counts, default=-1) + 1)
        digits = [_DIGITS[min(counts.get(each, 0).bit_length(), 35)] for each in exponents]
        return f"{exponents.start}:{''.join(digits)}"

    return " ".join(map(encoded, histograms))
