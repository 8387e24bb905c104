"""A report as JUnit XML, which most CI systems display."""

from collections import Counter
from collections.abc import Iterator
from xml.etree import ElementTree

from castguard.base.text import printable
from castguard.report.view import Case, Facts, Form, Table, View, marked
from castguard.report.views import Document, view_of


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
    root = _element(None, "testsuites", **totals)
    suite = _element(root, "testsuite", **totals, skipped=str(counts["skipped"]))
    for case in view.cases:
        _add_case(suite, view.command, case)
    _element(suite, "system-out").text = "\n".join(map(printable, _lines(view)))
    ElementTree.indent(root)
    body = ElementTree.tostring(root, encoding="unicode")
    return f'<?xml version="1.0" encoding="utf-8"?>\n{body}\n'


def _lines(view: View) -> Iterator[str]:
    """Yield the short form, as plain text."""
    yield view.verdict
    yield from (f"Warning: {warning}" for warning in view.warnings)
    for section in view.sections_in(Form.SHORT):
        for block in section.blocks:
            yield ""
            if isinstance(block, Table):
                yield block.caption or section.title
                for row in (block.columns, *block.rows):
                    yield " | ".join(marked(cell).text for cell in row)
            elif isinstance(block, Facts):
                yield section.title
                for label, text in block.items:
                    yield f"{marked(label).text}: {text}" if label else str(text)


def _add_case(suite: ElementTree.Element, command: str, case: Case) -> None:
    group = f"castguard.{command}.{case.group}"
    test = _element(suite, "testcase", classname=group, name=case.name, time=f"{case.seconds:.3f}")
    if case.outcome == "passed":
        result = _element(test, "system-out")
    else:
        result = _element(test, case.outcome, message=case.message)
    result.text = printable(case.message)


def _element(
    parent: ElementTree.Element | None, tag: str, **attributes: str
) -> ElementTree.Element:
    # XML has no way at all to write most control characters.
    element = ElementTree.Element(tag, {key: printable(text) for key, text in attributes.items()})
    if parent is not None:
        parent.append(element)
    return element
