"""Record the feeds that an application gives to ONNX Runtime, as data for `run`."""

import contextlib
import json
import os
import shutil
import signal
import subprocess
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import castguard.data.recording
from castguard.base.errors import InputError, explaining_disk_faults
from castguard.base.options import FilePath
from castguard.base.process import STOPS, handling
from castguard.base.text import counted, printable, shown
from castguard.commands.recordings import RecordedModel as RecordedModel
from castguard.commands.recordings import RecordingFolder
from castguard.data.recording import startup
from castguard.data.recording.tap import Tap

_EXAMPLE = "Write it like `castguard record -o DIR -- python app.py`."
_NOTHING = (
    "castguard: nothing was recorded, since no model ran. Only ONNX Runtime's Python package is "
    "watched, and Python must heed PYTHONPATH, which -E, -I and -S prevent."
)


@contextlib.contextmanager
def record(output: FilePath, **options: Any) -> Iterator[list[RecordedModel]]:
    """Record what this process feeds its ONNX Runtime sessions, for the length of a `with` block.

    The list that it gives is filled when the block ends, even by an exception, and each model's
    `castguard run` line goes to standard error. The keywords are `max_samples` and `max_size`.
    """
    import onnxruntime

    def stop(number: int, frame: object) -> None:
        raise SystemExit(128 + number)

    # These would end the process at once, before its feeds are published.
    fatal = [number for number in STOPS if signal.getsignal(number) == signal.SIG_DFL]
    models: list[RecordedModel] = []
    with handling(fatal, stop), RecordingFolder(Path(output), options) as folder:
        tap, has_failed = Tap(*folder.settings), False
        tap.attach(onnxruntime)
        try:
            yield models
        except BaseException as error:
            has_failed = not isinstance(error, SystemExit) or bool(error.code)
            raise
        finally:
            tap.detach()
            with handling(fatal, signal.SIG_IGN):
                models += _finish(folder, has_failed)


def record_command(command: Sequence[str], output: FilePath, **options: Any) -> int:
    """Run `command` and record each Python process that it starts. Returns its exit status."""
    if not command:
        raise InputError("there is no application to record", _EXAMPLE)
    with RecordingFolder(Path(output), options) as folder:
        (site := folder.scratch / "site").mkdir()
        if os.pathsep in str(site):
            cause = f"the folder {site.parent.parent} has {os.pathsep!r} in its path"
            raise InputError(cause, "PYTHONPATH cannot contain that: choose another with -o.")
        shutil.copyfile(startup.__file__, site / "sitecustomize.py")
        content = {"package": castguard.data.recording.__file__, "tap": folder.settings}
        (site / startup.SETTINGS).write_text(json.dumps(content))
        search_path = os.pathsep.join(filter(None, [str(site), os.environ.get("PYTHONPATH")]))
        try:
            # A shell or make may have opened more descriptors for the application.
            child = subprocess.Popen(
                command, env=os.environ | {"PYTHONPATH": search_path}, close_fds=False
            )
        except OSError as error:
            cause = f"cannot start {command[0]!r}: {error.strerror}"
            raise InputError(cause, _EXAMPLE) from error

        def pass_on(number: int, frame: object) -> None:
            # A terminal sends Ctrl-C to both processes itself.
            if number != signal.SIGINT or not any(map(os.isatty, range(3))):
                child.send_signal(number)

        with handling(STOPS, pass_on):
            status = child.wait()
            _finish(folder, has_failed=status != 0)
    # As a shell reports a death by a signal.
    return status if status >= 0 else 128 - status


def _finish(folder: RecordingFolder, has_failed: bool) -> list[RecordedModel]:
    """Publish the feeds, and print the summary."""
    with explaining_disk_faults():
        models = folder.publish(has_failed)
    with contextlib.suppress(OSError):  # The terminal may be closed.
        print(*map(printable, _summary(models, folder)), sep="\n", file=sys.stderr)
    return models


def _summary(models: list[RecordedModel], folder: RecordingFolder) -> Iterator[str]:
    """Yield the summary. Each command has a line to itself, so that it can be pasted."""
    if not any(model.calls for model in models):
        yield _NOTHING
        return
    recorded = [model for model in models if model.calib]
    yield f"castguard: recorded {counted(len(recorded), 'model')} in {shown(folder.path)}"
    if folder.kept:
        yield f"# What this replaced is kept in {shown(folder.kept)}"
    for model in models:
        name = shown(model.calib.relative_to(folder.path)) if model.calib else model.model.name
        kept = f"kept {model.samples} of {counted(model.calls, 'feed')}"
        yield f"# {name}: {kept if model.calls else 'opened, but never run'}"
        yield from (f"# {warning}" for warning in model.warnings)
        yield from filter(None, [model.command])
