"""The summary that ends a nightly run in the terminal."""

from functools import partial
from pathlib import Path

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from castguard.base.formats.nightly import Nightly
from castguard.base.text import printable
from castguard.commands.nightly.view import findings, link_of, overview
from castguard.report.audit_summary import print_verdict
from castguard.report.summary import print_line
from castguard.report.view import marked

_COLOURS = {"good": "green", "bad": "red"}


def print_summary(nightly: Nightly, dashboard: Path, console: Console) -> None:
    line = partial(print_line, console)
    print_verdict(console, nightly.passed, f"Run {nightly.run}: {nightly.verdict}")
    rows = overview(nightly.models)
    table = Table(box=box.SIMPLE_HEAD)
    for title in rows.columns:
        table.add_column(title.lower(), overflow="fold")
    for row in rows.rows:
        cells = map(marked, row)
        table.add_row(*(Text(printable(text), _COLOURS.get(tone, "")) for text, tone, _ in cells))
    console.print(table)
    for name, model in nightly.models.items():
        if not model.passed:
            line(model.status.capitalize(), name, "bold red")
            for label, text in findings(model):
                line("", f"{label}: {text}")
            if link := link_of(model.latest):
                line("", f"See {dashboard.parent / link}")
    if any(model.status == "regressed" for model in nightly.models.values()):
        line("Next", "If a regression is intended, --accept --only NAME makes it the baseline.")
    line("Dashboard", str(dashboard))
