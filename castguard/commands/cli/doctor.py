"""`castguard doctor`: try each converter, and a tiny model on each backend."""

import argparse
import json
from pathlib import Path
from typing import NamedTuple

from rich.console import Console
from rich.text import Text

from castguard.base.errors import GraphError
from castguard.base.options import BACKENDS, DEFAULTS
from castguard.base.text import printable
from castguard.commands.job import scratch_folder
from castguard.runtime.worker import Worker
from castguard.targets.backend import Unavailable
from castguard.targets.backends import create_backend
from castguard.targets.base import target_for
from castguard.transforms import modelopt

_COLOURS = {"works": "green", "builds only": "yellow", "unavailable": "red"}


class Row(NamedTuple):
    kind: str
    name: str
    status: str
    detail: str
    remedy: str = ""


def execute(arguments: argparse.Namespace) -> bool:
    """Print each tool's status. Returns whether the simulator works, which is all `run` needs."""
    with scratch_folder() as scratch, Console(stderr=True).status("starting each"):
        backends = [_backend(name, scratch) for name in BACKENDS]
        rows = [Row("converter", "builtin", "works", "needs nothing else"), _modelopt(), *backends]
    if arguments.json:
        header = {"format": "castguard-doctor", "format_version": 1}
        print(json.dumps({**header, "tools": [row._asdict() for row in rows]}, indent=1))
    else:
        console = Console()
        for row in rows:
            status = (f"{row.status:<13}", _COLOURS[row.status])
            head = Text.assemble(f"{row.kind:<11}", (f"{row.name:<14}", "bold"), status)
            # Unwrapped, so that a command can be copied.
            console.print(head + printable(row.detail), soft_wrap=True)
            if row.remedy:
                console.print(Text(" " * len(head) + printable(row.remedy)), soft_wrap=True)
    return backends[0].status == "works"


def _backend(name: str, scratch: Path) -> Row:
    backend = create_backend(name, target_for(DEFAULTS), scratch)
    try:
        version = backend.start()
        backend.run_trial()
    except Unavailable as error:
        return Row("backend", name, "unavailable", str(error), error.remedy)
    except GraphError as error:
        return Row("backend", name, "unavailable", f"a trial failed: {error}", "Install it anew.")
    finally:
        backend.stop()
    if backend.runs:
        return Row("backend", name, "works", version)
    fault = backend.gpu_fault or Unavailable("there is no NVIDIA GPU to run an engine", "")
    return Row("backend", name, "builds only", f"{version}; {fault}", fault.remedy)


def _modelopt() -> Row:
    """Return ModelOpt's status. It is imported, since a broken install shows only then."""
    if (version := modelopt.installed_version()) is None:
        problem = "ModelOpt is not installed"
        return Row("converter", "autocast", "unavailable", problem, modelopt.INSTALL)
    try:
        with Worker("modelopt.onnx.autocast") as worker:
            worker.call("__repr__")
    except GraphError as error:
        problem = f"ModelOpt {version} does not import: {error}"
        return Row("converter", "autocast", "unavailable", problem, modelopt.INSTALL)
    return Row("converter", "autocast", "works", f"ModelOpt {version}")
