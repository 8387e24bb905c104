"""What a pass adds to the report."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from operator import attrgetter
from typing import Literal, TypeVar

_Row = TypeVar("_Row")


@dataclass(frozen=True)
class Finding:
    """Something that a pass did or noticed. Warnings also reach the summary."""

    message: str
    node: str | None = None
    severity: Literal["info", "warning"] = "info"


@dataclass(frozen=True)
class Section:
    """A part of the report. `--verbose` prints its `summary` too. All of it is plain text."""

    title: str
    summary: str = ""
    columns: Sequence[str] = ()
    rows: Sequence[Sequence[object]] = ()


def by_reason(rows: Iterable[_Row]) -> list[tuple[str, list[_Row]]]:
    """Group the rows by their `reason`, the commonest first."""
    groups = defaultdict(list)
    for row in rows:
        groups[attrgetter("reason")(row)].append(row)
    return sorted(groups.items(), key=lambda group: -len(group[1]))
