"""`castguard scan`: from parsed flags to the library, and from its report to the screen."""

import argparse
from pathlib import Path

from rich.console import Console

from castguard.base.formats.audit import CheckReport, ScanReport
from castguard.base.options import ScanOptions
from castguard.commands.cli import report_flags
from castguard.commands.cli.flags import keywords_from
from castguard.commands.cli.progress import Progress
from castguard.commands.scan import scan
from castguard.report.audit_summary import print_scan


def execute(arguments: argparse.Namespace) -> bool:
    """Returns whether no Cast is at risk."""
    report_flags.check(arguments)
    options = keywords_from(arguments, ScanOptions)
    display = Progress(Console(stderr=True), arguments.debug)
    with display.status:
        report = scan(
            arguments.model, arguments.calib, arguments.output, progress=display.progress, **options
        )
    folders = [] if arguments.output is None else [Path(arguments.output)]
    print_scan(report, folders, deliver(report, arguments))
    return report.passed


def deliver(report: ScanReport | CheckReport, arguments: argparse.Namespace) -> Console:
    """Write the report in the forms that were asked for. Returns where the summary goes."""
    report_flags.write(arguments, report)
    if arguments.json:
        print(report.model_dump_json(indent=1, ensure_ascii=True))
    return Console(stderr=arguments.json)
