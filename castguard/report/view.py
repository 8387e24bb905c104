"""What a report says, apart from how it is drawn. HTML, Markdown and JUnit all render this.

Every string is raw text that may come from a user's model. Escaping is the renderers' job.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

Tone = Literal["", "good", "warn", "bad"]
# A `name` is code, a `label` is one of a few values that a table can be filtered by.
Style = Literal["text", "name", "label", "number"]


class Marked(NamedTuple):
    """A cell that stands out, or that links to a file beside the page."""

    text: str
    tone: Tone = ""
    link: str = ""


Cell = str | Marked


class Figure(NamedTuple):
    """A headline number."""

    label: str
    value: str
    note: str = ""


@dataclass(frozen=True)
class Table:
    columns: dict[str, Style]
    rows: Sequence[Sequence[Cell]]
    caption: str = ""
    # Whether it belongs in the short form, for a pull request.
    is_brief: bool = False


@dataclass(frozen=True)
class Facts:
    items: Sequence[tuple[str, str]]
    style: Style = "text"
    is_brief: bool = False


@dataclass(frozen=True)
class HeatMap:
    """`errors` has a row for each pass or backend, and in it a relative error for each tensor."""

    tensors: Sequence[str]
    errors: dict[str, Sequence[float | None]]
    marked: str | None = None


class Span(NamedTuple):
    """The magnitudes in one tensor. `exponents` counts those in each [2^e, 2^(e+1))."""

    tensor: str
    least: str
    greatest: str
    largest: float
    remark: Marked
    exponents: dict[int, int]


@dataclass(frozen=True)
class RangeChart:
    format: str
    # The smallest subnormal, the smallest normal and the largest finite number.
    limits: tuple[float, float, float]
    spans: Sequence[Span]


class Point(NamedTuple):
    label: str
    value: float | None
    text: str
    tone: Tone
    link: str


class Trend(NamedTuple):
    title: str
    points: Sequence[Point]
    baseline: float | None


@dataclass(frozen=True)
class Trends:
    charts: Sequence[Trend]


Block = Table | Facts | HeatMap | RangeChart | Trends


@dataclass(frozen=True)
class Section:
    title: str
    note: str
    blocks: Sequence[Block]
    badge: Marked | None = None


@dataclass(frozen=True)
class Case:
    """One test, for a CI system."""

    group: str
    name: str
    outcome: Literal["passed", "failure", "error", "skipped"]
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
    sections: Sequence[Section] = ()
    cases: Sequence[Case] = ()

    @property
    def headline(self) -> str:
        return "Passed" if self.passed else "Failed"


def marked(cell: Cell) -> Marked:
    return Marked(cell) if isinstance(cell, str) else cell


def filled(table: Table) -> Table:
    """The table without the columns that are empty in every row."""
    used = [
        index
        for index in range(len(table.columns))
        if any(marked(row[index]).text for row in table.rows)
    ]
    if len(used) == len(table.columns):
        return table
    columns = list(table.columns.items())
    rows = [[row[index] for index in used] for row in table.rows]
    return Table(dict(columns[index] for index in used), rows, table.caption, table.is_brief)


def section(title: str, note: str, *blocks: Block | None) -> list[Section]:
    """A section of the blocks that have something to show, or no section at all."""
    shown = [
        filled(block) if isinstance(block, Table) else block
        for block in blocks
        if block is not None
        and not (isinstance(block, Table) and not block.rows)
        and not (isinstance(block, Facts) and not block.items)
    ]
    return [Section(title, note, shown)] if shown else []
