"""The progress display, on standard error."""

import argparse
import threading
import time
import traceback
from typing import Self

from rich.console import Console
from rich.status import Status
from rich.text import Text

from castguard.base.formats.report import Stage
from castguard.base.text import printable, printable_lines
from castguard.pipeline.base import Hook
from castguard.report.shared_view import result_text

# In a log, a step that takes longer than this says so, and again after each such time.
QUIET_SECONDS = 15.0


class Progress(Hook):
    """On stderr: a spinner in a terminal, or signs of life in a log. --verbose logs each pass."""

    def __init__(self, arguments: argparse.Namespace) -> None:
        self._console = Console(stderr=True, quiet=arguments.quiet)
        self._debug, self._verbose = arguments.debug, arguments.verbose
        self._prefix, self._text = "", "reading the model"
        self._last_line = time.monotonic()
        self._spinner = Status(self._text, console=self._console)
        self._done = threading.Event()
        self._heartbeat = threading.Thread(target=self._beat, daemon=True)

    def __enter__(self) -> Self:
        self._heartbeat.start()
        self._spinner.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._spinner.stop()
        self._done.set()
        self._heartbeat.join()

    def _show(self, text: str) -> None:
        self._text = text
        self._spinner.update(Text(printable(text)))

    def _beat(self) -> None:
        start = time.monotonic()
        while not self._console.is_terminal and not self._done.wait(QUIET_SECONDS / 10):
            if (now := time.monotonic()) - self._last_line >= QUIET_SECONDS:
                self._line(f"after {now - start:.0f} s, still working: {self._text}")

    def _line(self, text: str) -> None:
        self._last_line = time.monotonic()
        self._console.print(Text(printable(text)), soft_wrap=True)

    def before(self, stage: Stage) -> None:
        self._prefix = f"{stage.name}: "
        self._show(stage.name)

    def progress(self, text: str) -> None:
        self._show(self._prefix + text)

    def after(self, stage: Stage) -> None:
        self._prefix = ""
        if self._verbose and not self._console.is_terminal:
            checks = [f"{check.backend} {result_text(check)}" for check in stage.checks]
            self._line(", ".join([f"{stage.name}: {stage.seconds:.1f} s", *checks]))

    def failed(self, stage: Stage, error: Exception) -> None:
        if self._debug:
            text = printable_lines("".join(traceback.format_exception(error)))
            Console(stderr=True).print(Text(text), soft_wrap=True)
