"""`castguard check`: from parsed flags to the library, and from its report to the screen."""

import argparse
from pathlib import Path

from rich.console import Console

from castguard.base.options import CheckOptions
from castguard.commands.check import check
from castguard.commands.cli import report_flags
from castguard.commands.cli.criteria_flags import criteria_from
from castguard.commands.cli.flags import keywords_from
from castguard.commands.cli.progress import Progress
from castguard.commands.cli.scan import deliver
from castguard.report.audit_summary import print_check


def execute(arguments: argparse.Namespace) -> bool:
    """Returns whether the candidate passed."""
    report_flags.check(arguments)
    reference, candidate = arguments.reference, arguments.candidate
    if candidate is None:
        reference, candidate = None, reference
    reproducer = arguments.reproducer
    if reproducer == "":
        reproducer = arguments.output or f"{Path(candidate).stem}.check"
    options = keywords_from(arguments, CheckOptions)
    options["criteria"] = list(criteria_from(arguments))
    display = Progress(Console(stderr=True), arguments.debug)
    with display.status:
        report = check(
            reference,
            candidate,
            arguments.calib,
            arguments.output,
            reference_outputs=arguments.reference_outputs,
            reproducer=reproducer,
            progress=display.progress,
            **options,
        )
    folders = {Path(folder): None for folder in (arguments.output, reproducer) if folder}
    print_check(report, list(folders), deliver(report, arguments))
    return report.passed
