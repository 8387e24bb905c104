"""Check and write the files of `--markdown` and `--junit`."""

import argparse
from pathlib import Path

from castguard.base.errors import InputError
from castguard.base.files import check_destination, write_text
from castguard.report.short_form import render_junit, render_markdown
from castguard.report.views import Document

# Each flag's renderer, and a file name to suggest.
_FORMS = {"markdown": (render_markdown, "summary.md"), "junit": (render_junit, "junit.xml")}
# What castguard reads, or writes as its own results. A report under such a name is a slip.
_OTHER_KINDS = {".onnx", ".data", ".npz", ".npy", ".json", ".html", ".toml", ".sqlite", ".py"}
_PATH_OPTIONS = ("model", "onnx_path", "reference", "candidate", "config", "output", "output_path")


def check(arguments: argparse.Namespace) -> None:
    """Refuse a bad destination before the long work."""
    others = (getattr(arguments, name, None) for name in _PATH_OPTIONS)
    taken = {Path(other).resolve() for other in others if other}
    for name, path in _destinations(arguments).items():
        check_destination(path, f"--{name}")
        step = f"Give it a file of its own, such as {_FORMS[name][1]}."
        if path.suffix.lower() in _OTHER_KINDS:
            raise InputError(f"--{name} cannot write a {path.suffix} file like {path}", step)
        if any(other.is_relative_to(path.resolve()) for other in taken):
            raise InputError(f"--{name} {path} is named by another argument too", step)
        taken.add(path.resolve())


def write(arguments: argparse.Namespace, document: Document) -> None:
    for name, path in _destinations(arguments).items():
        render, _ = _FORMS[name]
        write_text(path, render(document))


def _destinations(arguments: argparse.Namespace) -> dict[str, Path]:
    given = {name: getattr(arguments, name) for name in _FORMS}
    return {name: Path(value) for name, value in given.items() if value is not None}
