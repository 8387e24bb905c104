"""What a pass tells the report."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Finding:
    """Something that a pass did or noticed. Warnings also reach the summary."""

    message: str
    node: str | None = None
    severity: Literal["info", "warning"] = "info"


@dataclass(frozen=True)
class Section:
    """A part of the report. `summary` also gets a line in the terminal. All of it is plain text."""

    title: str
    summary: str = ""
    columns: Sequence[str] = ()
    rows: Sequence[Sequence[object]] = ()
