"""Every document that can be rendered, and the way to its view."""

from castguard.report.run_view import run_view
from castguard.report.schema import Report
from castguard.report.view import View

Document = Report | View


def view_of(document: Document) -> View:
    if isinstance(document, Report):
        return run_view(document)
    return document
