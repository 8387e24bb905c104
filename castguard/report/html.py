"""A report as one HTML file that needs no network."""

import base64
import hashlib
import json
from functools import cache
from importlib import resources
from typing import Any

import jinja2
from markupsafe import Markup

from castguard.base.text import printable
from castguard.report import chart
from castguard.report.view import Cell, Form, Table, marked
from castguard.report.views import Document, view_of

# A longer table goes into the page as JSON, and the page draws this many rows of it at a time.
PAGE_ROWS = 12
_SCRIPTS = ("dom.js", "bars.js", "heat.js", "table.js")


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
        chart=chart,
        marked=marked,
        table_data=_table_data,
        kind_of=lambda block: type(block).__name__,
    )
    return environment.get_template("page.html.jinja")


def _asset(name: str) -> str:
    return resources.files("castguard.report").joinpath(name).read_text("utf-8")


def _table_data(table: Table) -> Markup | None:
    """Return the table as JSON for the page's script, or None if it needs no script."""
    styles = list(table.columns.values())
    if len(table.rows) <= PAGE_ROWS and not {"heat", "bars"} & set(styles):
        return None
    data = {
        "styles": styles,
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
