"""A report as one HTML file that needs no network."""

import base64
import hashlib
import json
import math
from functools import cache
from importlib import resources
from typing import Any, NamedTuple

import jinja2
from markupsafe import Markup

from castguard.base.text import printable
from castguard.report.view import Cell, Form, Point, Table, Trend, marked
from castguard.report.views import Document, view_of

# A longer table goes into the page as JSON, and the page draws this many rows of it at a time.
PAGE_ROWS = 12
_SCRIPTS = ("dom.js", "bars.js", "heat.js", "table.js")
# The size of a trend's line chart.
WIDTH, HEIGHT = 320, 110
_MARGIN = 12
# An error that grows by more than this is drawn on a logarithmic axis.
_LINEAR_RATIO = 30


class Chart(NamedTuple):
    # Each point after its x and y.
    dots: list[tuple[float, float, Point]]
    # An SVG path through the measured points, broken at the others.
    line: str
    baseline_y: float | None
    is_logarithmic: bool


def render_html(document: Document) -> str:
    view = view_of(document)
    return _template().render(view=view, sections=view.sections_in(Form.PAGE))


@cache
def _template() -> jinja2.Template:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("castguard.report", "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=lambda value: printable(value) if type(value) is str else value,
    )
    script = "\n".join(map(_asset, _SCRIPTS))
    environment.globals.update(
        style=Markup(_asset("page.css")),
        script=Markup(script),
        # The page's policy lets this script run, and no other.
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
        page_rows=PAGE_ROWS,
        chart_of=chart_of,
        chart_size=(WIDTH, HEIGHT),
        marked=marked,
        table_data=_table_data,
        kind_of=lambda block: type(block).__name__,
    )
    return environment.get_template("page.html.jinja")


def _asset(name: str) -> str:
    return resources.files("castguard.report").joinpath(name).read_text("utf-8")


def _table_data(table: Table[Any]) -> Markup | None:
    """Return the table as JSON for the page's script, or None if it needs no script."""
    if len(table.items) <= PAGE_ROWS and not {"heat", "bars"} & set(table.styles):
        return None
    data = {
        "styles": table.styles,
        "limits": table.limits,
        "pageRows": PAGE_ROWS,
        "rows": [list(map(_plain, row)) for row in table.rows],
    }
    text = json.dumps(data, separators=(",", ":"), allow_nan=False)
    # Without a "<", nothing in the data can end its element.
    return Markup(text.replace("<", r"\u003c"))


def _plain(cell: Cell) -> Any:
    if isinstance(cell, str):
        return printable(cell)
    return [_plain(cell.text), cell.tone, cell.link]


def chart_of(trend: Trend) -> Chart:
    """Lay out the points. A missing value lies on the bottom edge, an infinite one on the top."""
    values = [trend.baseline, *(point.value for point in trend.points)]
    finite = [value for value in values if value is not None and math.isfinite(value)]
    low, high = min(finite, default=0), max(finite, default=0)
    is_logarithmic = low > 0 and high > low * _LINEAR_RATIO

    def height(value: float | None) -> float:
        if value is None or not math.isfinite(value):
            return HEIGHT - _MARGIN if value is None else _MARGIN / 2
        # A linear axis starts at zero, so that noise looks as small as it is.
        part = math.log(value / low, high / low) if is_logarithmic else value / (high or 1)
        return round(HEIGHT - _MARGIN * 1.5 - part * (HEIGHT - 3 * _MARGIN), 1)

    step = (WIDTH - 2 * _MARGIN) / max(len(trend.points) - 1, 1)
    dots, line, pen = [], "", "M"
    for index, point in enumerate(trend.points, 1 - len(trend.points)):
        x, y = round(WIDTH - _MARGIN + index * step, 1), height(point.value)
        dots.append((x, y, point))
        if point.value is not None:
            line += f"{pen}{x} {y}"
        pen = "M" if point.value is None else "L"
    baseline_y = None if trend.baseline is None else height(trend.baseline)
    return Chart(dots, line, baseline_y, is_logarithmic)
