"""`castguard record`: run an application, and end with its status."""

import argparse

from castguard.base.options import RecordOptions
from castguard.commands.cli.parser import keywords_from
from castguard.commands.record import record_command


def execute(arguments: argparse.Namespace) -> bool:
    command = arguments.application
    if command[:1] == ["--"]:
        command = command[1:]
    options = keywords_from(arguments, RecordOptions)
    if status := record_command(command, arguments.output, **options):
        raise SystemExit(status)
    return True
