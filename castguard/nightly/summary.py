"""The summary that ends a nightly run in the terminal."""

from pathlib import Path

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from castguard.nightly.schema import Nightly
from castguard.nightly.view import findings, link_of, overview
from castguard.report.summary import printable
from castguard.report.view import marked

_COLOURS = {"good": "green", "bad": "red"}


def print_summary(nightly: Nightly, dashboard: Path, console: Console) -> None:
    """Everything goes through Text, so that a model's name is never read as markup."""

    def line(label: str, text: str, style: str = "bold") -> None:
        console.print(
            Text.assemble((printable(label), style), " ", printable(text)), soft_wrap=True
        )

    if nightly.passed:
        line("PASSED", f"run {nightly.run}: {nightly.verdict}", "bold green")
    else:
        line("FAILED", f"run {nightly.run}: {nightly.verdict}", "bold red")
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
            line(name, model.status, "bold red")
            for label, text in findings(model):
                line(f"  {label}:", text)
            if link := link_of(model.latest):
                line("  See:", str(dashboard.parent / link))
    if any(model.status == "regressed" for model in nightly.models.values()):
        line("Next:", "if a regression is intended, --accept --only NAME makes it the baseline.")
    line("Dashboard:", str(dashboard))
