"""The summary that ends a nightly run in the terminal."""

from pathlib import Path

from rich.console import Console

from castguard.base.formats.nightly import Nightly
from castguard.commands.nightly.view import findings, link_of, overview
from castguard.report.terminal import print_view
from castguard.report.view import Line, Marked, View, ViewSection


def print_summary(nightly: Nightly, dashboard: Path, console: Console) -> None:
    """Print the dashboard's overview and the findings of each model that did not pass."""
    lines: list[Line] = []
    for name, model in nightly.models.items():
        if not model.passed:
            lines.append((Marked(model.status.capitalize(), "bad"), name))
            lines += [("", f"{label}: {text}") for label, text in findings(model)]
            if link := link_of(model.latest):
                lines.append(("", f"See {dashboard.parent / link}"))
    if any(model.status == "regressed" for model in nightly.models.values()):
        step = "If a regression is intended, --accept --only NAME makes it the baseline."
        lines.append(("Next", step))
    verdict = f"Run {nightly.run}: {nightly.verdict}"
    models = ViewSection("Models", [overview(nightly.models)])
    view = View("nightly", nightly.config, nightly.passed, verdict, sections=[models])
    print_view(view, console, [*lines, ("Dashboard", str(dashboard))])
