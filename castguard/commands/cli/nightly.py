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
from castguard.base.formats.nightly import Nightly
from castguard.base.text import printable
from castguard.commands.cli import report_flags
from castguard.commands.cli.main import INTERRUPTED
from castguard.commands.cli.parser import DEFAULT_WAIT
from castguard.commands.nightly.config import Config, load_config
from castguard.commands.nightly.history import Folder
from castguard.commands.nightly.job import Executor, connect, run_locally
from castguard.commands.nightly.runner import open_runner
from castguard.commands.nightly.view import nightly_view, print_summary


def execute(arguments: argparse.Namespace) -> bool:
    """Return whether every model passed, with no regression."""
    if arguments.jobs < 1:
        raise InputError(f"--jobs is {arguments.jobs}", "Give 1 or more.")
    if not 0 < arguments.wait < math.inf:
        raise InputError(f"--wait is {arguments.wait}", "Give a number of seconds above 0.")
    report_flags.check(arguments)
    config = load_config(Path(arguments.config))
    for warning in _warnings(arguments, config):
        _say(f"castguard: warning: {warning}")
    folder = Folder(Path(arguments.output or config.output))
    nightly = (_accept if arguments.accept else _run)(arguments, config, folder)
    if arguments.json:
        print(nightly.model_dump_json(indent=1, ensure_ascii=True))
    print_summary(nightly, folder.dashboard, Console(stderr=arguments.json))
    report_flags.write(arguments, nightly_view(nightly))
    return nightly.passed


def _warnings(arguments: argparse.Namespace, config: Config) -> Iterator[str]:
    if arguments.fresh and arguments.accept:
        yield "--fresh does nothing with --accept, which runs no model."
    if arguments.wait != DEFAULT_WAIT and arguments.scheduler is None:
        yield "--wait does nothing without --scheduler. A model's time limit is its `timeout`."
    entries = config.select(arguments.only)
    yield from dict.fromkeys(text for entry in entries for text in entry.tolerances.warnings())


def _run(arguments: argparse.Namespace, config: Config, folder: Folder) -> Nightly:
    entries = config.select(arguments.only)
    for entry in entries:
        if not (entry.settings.get("calib") or entry.settings.get("random_inputs")):
            step = "Give it `calib`, which `castguard record` can make, or `random_inputs = true`."
            raise InputError(f"{config.path}, model {entry.name!r} has no data", step)
    with contextlib.ExitStack() as stack:
        executor: Executor = functools.partial(run_locally, most=arguments.jobs)
        if arguments.scheduler is not None:
            executor = stack.enter_context(connect(arguments.scheduler, arguments.wait))
            if not arguments.debug:
                # Dask logs a traceback for each fault that is reported here in a sentence.
                logging.getLogger("distributed.client").setLevel(logging.CRITICAL)
        runner = stack.enter_context(open_runner(config, folder))
        try:
            return runner.run(entries, executor, not arguments.fresh, _say)
        except KeyboardInterrupt:
            _say("castguard: interrupted. Finished models are saved; the same command resumes.")
            sys.exit(INTERRUPTED)


def _accept(arguments: argparse.Namespace, config: Config, folder: Folder) -> Nightly:
    entries = config.select(arguments.only)
    if not folder.history.exists():
        raise InputError(f"there is no history in {folder.path}", "Run without --accept first.")
    with open_runner(config, folder) as runner:
        return runner.accept(entries, _say)


def _say(text: str) -> None:
    print(printable(text), file=sys.stderr, flush=True)
