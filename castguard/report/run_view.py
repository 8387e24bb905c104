"""What the report of `castguard run` says."""

from castguard.report.schema import Report
from castguard.report.view import Case, View


def run_view(report: Report) -> View:
    verdict = Case("model", "verdict", "passed" if report.passed else "failure", report.verdict)
    subject = report.input.path or "the model"
    return View("run", subject, report.passed, report.verdict, report.warnings, cases=[verdict])
