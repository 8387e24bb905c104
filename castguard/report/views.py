"""Choose the view of a report by its type."""

from castguard.base.formats.audit import CheckReport, ScanReport
from castguard.base.formats.report import Report
from castguard.report.audit_view import check_view, scan_view
from castguard.report.run_view import run_view
from castguard.report.view import View

Document = Report | ScanReport | CheckReport | View


def view_of(document: Document) -> View:
    if isinstance(document, Report):
        return run_view(document)
    if isinstance(document, ScanReport):
        return scan_view(document)
    if isinstance(document, CheckReport):
        return check_view(document)
    return document
