"""The short form of a report, for CI: GitHub's Markdown, and JUnit XML."""

import html
import io
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any
from xml.etree.ElementTree import Element, SubElement, indent, tostring

from rich.console import Console

from castguard.base.text import printable
from castguard.report.terminal import print_view
from castguard.report.view import Cell, Facts, Form, Style, Table, ViewSection, marked
from castguard.report.views import Document, view_of

# GitHub refuses a comment of more than 65,536 characters.
_MOST_CHARACTERS = 60_000
_MOST_ROWS = 20
_MOST_IN_CELL = 1000
_MARKUP = re.compile(
    r"""[\\`*\[\]|~$#]
    | (?<![^\W_])_ | _(?![^\W_])  # An underscore inside a word is not emphasis.
    | :(?=//) | (?<=www)\.        # These would start a link.
    | ^[-+=] """,
    re.VERBOSE,
)
_SAFE_IN_BACKTICKS = re.compile(r"[\w/.:-]+")


def render_markdown(document: Document) -> str:
    view = view_of(document)
    parts = [
        f"## {view.headline}: castguard {view.command} {_code(view.subject)}",
        _text(view.verdict),
        " · ".join(f"{_text(label)}: **{_text(value)}**" for label, value, _ in view.figures),
        _list([f"**Warning:** {_text(warning)}" for warning in view.warnings]),
        *("\n\n".join(_section(section)) for section in view.sections_in(Form.SHORT)),
    ]
    while sum(map(len, parts)) > _MOST_CHARACTERS:
        longest = max(parts, key=len)
        parts[parts.index(longest)] = "A part that is too long for a comment is left out here."
    return "\n\n".join(filter(None, parts)) + "\n"


def _section(section: ViewSection) -> Iterator[str]:
    yield f"### {_text(section.title)}"
    if section.note:
        yield _text(section.note)
    for block in section.blocks:
        if isinstance(block, Table):
            yield from _table(block)
        elif isinstance(block, Facts):
            yield _list([_label(k) + _cell(text, block.style) for k, text in block.items])


def _label(label: Cell) -> str:
    return f"**{_text(marked(label).text)}:** " if label else ""


def _table(table: Table[Any]) -> Iterator[str]:
    styles = table.styles
    rows = [
        [_text(title) for title, *_ in table.columns],
        ["---:" if style == "number" else "---" for style in styles],
        *(list(map(_cell, row, styles)) for row in table.rows[:_MOST_ROWS]),
    ]
    if table.caption:
        yield f"**{_text(table.caption)}**"
    yield "\n".join(f"| {' | '.join(row)} |" for row in rows)
    if len(table.items) > _MOST_ROWS:
        yield f"And {len(table.items) - _MOST_ROWS:,} more."


def _list(items: Sequence[str]) -> str:
    rest = [f"And {len(items) - _MOST_ROWS:,} more."] if len(items) > _MOST_ROWS else []
    return "\n".join(f"- {item}" for item in (*items[:_MOST_ROWS], *rest))


def _cell(cell: Cell, style: Style) -> str:
    text, tone, _ = marked(cell)
    if not text.strip():
        return ""
    shown = _code(text) if style == "name" else _text(text)
    return f"**{shown}**" if tone == "bad" else shown


def _code(name: str) -> str:
    is_plain = len(name) <= _MOST_IN_CELL and _SAFE_IN_BACKTICKS.fullmatch(name)
    return f"`{name}`" if is_plain else f"<code>{_text(name)}</code>"


def _text(text: str) -> str:
    text = printable(text).strip()
    if len(text) > _MOST_IN_CELL:
        text = f"{text[:_MOST_IN_CELL]}..."
    escaped = html.escape(_MARKUP.sub(r"\\\g<0>", text), quote=False)
    # GitHub notifies whoever follows an @, even an escaped one.
    return escaped.replace("@", "@<!-- -->")


def render_junit(document: Document) -> str:
    view = view_of(document)
    counts = Counter(case.outcome for case in view.cases)
    totals = {
        "name": f"castguard {view.command} {view.subject}",
        "tests": str(len(view.cases)),
        "failures": str(counts["failure"]),
        "errors": str(counts["error"]),
        "time": f"{sum(case.seconds for case in view.cases):.3f}",
    }
    root = Element("testsuites", totals)
    suite = SubElement(root, "testsuite", totals, skipped=str(counts["skipped"]))
    for group, name, outcome, message, seconds in view.cases:
        classname = f"castguard.{view.command}.{group}"
        test = SubElement(suite, "testcase", classname=classname, name=name, time=f"{seconds:.3f}")
        if outcome == "passed":
            SubElement(test, "system-out").text = printable(message)
        else:
            SubElement(test, outcome, message=message).text = printable(message)
    # XML has no way at all to write most control characters.
    for element in root.iter():
        element.attrib = {key: printable(text) for key, text in element.items()}
    print_view(view, Console(file=(log := io.StringIO()), width=120, color_system=None))
    SubElement(suite, "system-out").text = log.getvalue()
    indent(root)
    return f'<?xml version="1.0" encoding="utf-8"?>\n{tostring(root, encoding="unicode")}\n'
