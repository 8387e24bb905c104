"""`castguard scan`: from parsed flags to the library, and from its report to the screen."""

import argparse
from pathlib import Path

from castguard.base.options import ScanOptions
from castguard.commands.cli import report_flags
from castguard.commands.cli.flags import keywords_from
from castguard.commands.cli.progress import Progress
from castguard.commands.output import PAGE
from castguard.commands.scan import scan


def execute(arguments: argparse.Namespace) -> bool:
    """Returns whether no Cast is at risk."""
    report_flags.check(arguments)
    options = keywords_from(arguments, ScanOptions)
    with Progress(arguments.debug) as display:
        report = scan(
            arguments.model, arguments.calib, arguments.output, display.progress, **options
        )
    pages = [] if arguments.output is None else [("Wrote", str(Path(arguments.output, PAGE)))]
    report_flags.deliver(arguments, report, pages)
    return report.passed
