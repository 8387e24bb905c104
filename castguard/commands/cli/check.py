"""`castguard check`: from parsed flags to the library, and from its report to the screen."""

import argparse
from pathlib import Path

from castguard.base.options import CheckOptions
from castguard.commands.check import check
from castguard.commands.cli import report_flags
from castguard.commands.cli.criteria_flags import criteria_from
from castguard.commands.cli.flags import keywords_from
from castguard.commands.cli.progress import Progress
from castguard.commands.output import PAGE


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
    with Progress(arguments.debug) as display:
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
    pages = {Path(folder, PAGE): None for folder in (arguments.output, reproducer) if folder}
    report_flags.deliver(arguments, report, [("Wrote", str(page)) for page in pages])
    return report.passed
