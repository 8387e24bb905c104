"""`castguard nightly`: run a config, or accept its results, and print the summary."""

import argparse
import contextlib
import functools
import logging
import math
import sys
from collections.abc import Iterator
from pathlib import Path

from rich.console import Console

from castguard.base.errors import InputError
from castguard.base.text import printable
from castguard.commands.cli import report_flags
from castguard.commands.cli.main import INTERRUPTED
from castguard.commands.cli.parser import DEFAULT_WAIT
from castguard.commands.nightly.config import Entry, load_config
from castguard.commands.nightly.history import DASHBOARD, HISTORY, open_history
from castguard.commands.nightly.job import Executor, connect, run_locally
from castguard.commands.nightly.runner import NightlyRunner
from castguard.commands.nightly.view import nightly_view, print_summary

_GIVE_DATA = "Give it `calib`, which `castguard record` can make, or `random_inputs = true`."


def execute(arguments: argparse.Namespace) -> bool:
    """Return whether every model passed, with no regression."""
    if arguments.jobs < 1:
        raise InputError(f"--jobs is {arguments.jobs}", "Give 1 or more.")
    if not 0 < arguments.wait < math.inf:
        raise InputError(f"--wait is {arguments.wait}", "Give a number of seconds above 0.")
    report_flags.check(arguments)
    config = load_config(Path(arguments.config))
    entries, folder = config.select(arguments.only), Path(arguments.output or config.output)
    for warning in _warnings(arguments, entries):
        _say(f"castguard: warning: {warning}")
    if arguments.accept:
        if not (folder / HISTORY).exists():
            raise InputError(f"there is no history in {folder}", "Run without --accept first.")
        with open_history(folder) as history:
            nightly = NightlyRunner(config, history, _say).accept(entries)
    else:
        for entry in entries:
            if not (entry.settings.get("calib") or entry.settings.get("random_inputs")):
                raise InputError(f"{config.path}, model {entry.name!r} has no data", _GIVE_DATA)
        with _executor(arguments) as run, open_history(folder) as history:
            runner = NightlyRunner(config, history, _say)
            try:
                nightly = runner.run(entries, run, resume=not arguments.fresh)
            except KeyboardInterrupt:
                _say("castguard: interrupted. Finished models are saved; the same command resumes.")
                sys.exit(INTERRUPTED)
    if arguments.json:
        print(nightly.model_dump_json(indent=1, ensure_ascii=True))
    print_summary(nightly, folder / DASHBOARD, Console(stderr=arguments.json))
    report_flags.write(arguments, nightly_view(nightly))
    return nightly.passed


def _warnings(arguments: argparse.Namespace, entries: list[Entry]) -> Iterator[str]:
    if arguments.fresh and arguments.accept:
        yield "--fresh does nothing with --accept, which runs no model."
    if arguments.wait != DEFAULT_WAIT and arguments.scheduler is None:
        yield "--wait does nothing without --scheduler. A model's time limit is its `timeout`."
    yield from dict.fromkeys(text for entry in entries for text in entry.tolerances.warnings())


def _executor(arguments: argparse.Namespace) -> contextlib.AbstractContextManager[Executor]:
    if arguments.scheduler is None:
        return contextlib.nullcontext(functools.partial(run_locally, most=arguments.jobs))
    if not arguments.debug:
        # Dask logs a traceback for each fault that is reported here in a sentence.
        logging.getLogger("distributed.client").setLevel(logging.CRITICAL)
    return connect(arguments.scheduler, arguments.wait)


def _say(text: str) -> None:
    print(printable(text), file=sys.stderr, flush=True)
