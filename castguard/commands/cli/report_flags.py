"""`--markdown` and `--junit`, for every command that gives a verdict. --help imports this."""

import argparse
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING

from castguard.base.errors import InputError
from castguard.base.files import check_destination, write_text

if TYPE_CHECKING:
    from castguard.base.formats.audit import CheckReport, ScanReport
    from castguard.base.formats.report import Report
    from castguard.report.view import Line
    from castguard.report.views import Document

_FLAGS = {
    "markdown": ("also write a short report for a pull request", "summary.md"),
    "junit": ("also write the verdict as JUnit XML", "junit.xml"),
}
# What castguard reads, or writes as its own results. A report under such a name is a slip.
_OTHER_KINDS = {".onnx", ".data", ".npz", ".npy", ".json", ".html", ".toml", ".sqlite", ".py"}
_PATH_ARGUMENTS = (
    "model",
    "onnx_path",
    "reference",
    "candidate",
    "config",
    "output",
    "output_path",
)


def add_to(parser: "argparse._ActionsContainer") -> None:
    for name, (text, _) in _FLAGS.items():
        parser.add_argument(f"--{name}", default=None, metavar="FILE", help=text)


def check(arguments: argparse.Namespace) -> None:
    """Refuse a bad destination before the long work."""
    others = (getattr(arguments, name, None) for name in _PATH_ARGUMENTS)
    taken = {Path(other).resolve() for other in others if other}
    for name, path in _destinations(arguments).items():
        check_destination(path, f"--{name}")
        step = f"Give it a file of its own, such as {_FLAGS[name][1]}."
        if path.suffix.lower() in _OTHER_KINDS:
            raise InputError(f"--{name} cannot write a {path.suffix} file like {path}", step)
        if any(other.is_relative_to(path.resolve()) for other in taken):
            raise InputError(f"--{name} {path} is named by another argument too", step)
        taken.add(path.resolve())


def write(arguments: argparse.Namespace, document: "Document") -> None:
    from castguard.report.junit import render_junit
    from castguard.report.markdown import render_markdown

    renderers = {"markdown": render_markdown, "junit": render_junit}
    for name, path in _destinations(arguments).items():
        write_text(path, renderers[name](document))


def deliver(
    arguments: argparse.Namespace,
    report: "Report | ScanReport | CheckReport",
    last_lines: "Iterable[Line]",
    is_piped: bool = False,
) -> None:
    """Write and print the report in each form. If stdout has data, the summary goes to stderr."""
    from rich.console import Console

    from castguard.report.terminal import print_view

    write(arguments, report)
    if arguments.json:
        print(report.model_dump_json(indent=1, ensure_ascii=True))
    print_view(report, Console(stderr=arguments.json or is_piped), last_lines)


def _destinations(arguments: argparse.Namespace) -> dict[str, Path]:
    given = {name: getattr(arguments, name) for name in _FLAGS}
    return {name: Path(value) for name, value in given.items() if value is not None}
