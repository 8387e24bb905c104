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

from castguard.base.errors import InputError, explaining_disk_faults
from castguard.base.options import FilePath, RecordOptions
from castguard.base.staging import StagedFolder
from castguard.commands.recordings import RecordedModel, publish, summary_of
from castguard.data import recording
from castguard.data.recording import startup
from castguard.data.recording.tap import Tap


@contextlib.contextmanager
def record(output: FilePath, **options: Any) -> Iterator[list[RecordedModel]]:
    """Record what this process feeds its ONNX Runtime sessions, for the length of a `with` block.

    The list that it gives is filled when the block ends, even by an exception, and each model's
    `castguard run` line goes to standard error. The keywords are `max_samples` and `max_size`.
    """
    import onnxruntime

    with _recording(Path(output), options) as (models, _, settings):
        tap = Tap(*settings)
        tap.attach(onnxruntime)
        try:
            yield models
        finally:
            tap.detach()


def record_command(command: Sequence[str], output: FilePath, **options: Any) -> int:
    """Run `command` and record each Python process that it starts. Returns its exit status."""
    with _recording(Path(output), options) as (_, scratch, settings):
        (site := scratch / "site").mkdir()
        if os.pathsep in str(site):
            cause = f"the folder {site.parent.parent} has {os.pathsep!r} in its path"
            raise InputError(cause, "PYTHONPATH cannot contain that: choose another with -o.")
        shutil.copyfile(startup.__file__, site / "sitecustomize.py")
        content = {"package": recording.__file__, "tap": settings}
        (site / startup.SETTINGS).write_text(json.dumps(content))
        search_path = os.pathsep.join(filter(None, [str(site), os.environ.get("PYTHONPATH")]))
        try:
            # A shell or make may have opened more descriptors for the application.
            child = subprocess.Popen(
                command, env=os.environ | {"PYTHONPATH": search_path}, close_fds=False
            )
        except OSError as error:
            cause = f"cannot start {command[0]!r}: {error.strerror}"
            step = "Write it like `castguard record -o DIR -- python app.py`."
            raise InputError(cause, step) from error
        with _passing_signals_to(child):
            status = child.wait()
    # As a shell reports a death by a signal.
    return status if status >= 0 else 128 - status


@contextlib.contextmanager
def _recording(
    folder: Path, keywords: dict[str, Any]
) -> Iterator[tuple[list[RecordedModel], Path, tuple[str, int, float]]]:
    """Yields the list of results, a scratch folder and a Tap's arguments. Then it publishes."""
    RecordOptions.require_known(keywords)
    options = RecordOptions(**keywords)
    bounds = options.max_samples, float(options.max_size) * 2**20
    # The application may change the working folder.
    place = folder.absolute()
    models: list[RecordedModel] = []
    with StagedFolder(place) as output:
        journals, has_run = output.scratch / "journals", True
        try:
            yield models, output.scratch, (str(journals), *bounds)
        except InputError:
            has_run = journals.exists()
            raise
        finally:
            if has_run:
                with explaining_disk_faults():
                    models += publish(journals, output, *bounds)
                print(*summary_of(models, place), sep="\n", file=sys.stderr)


@contextlib.contextmanager
def _passing_signals_to(child: subprocess.Popen[bytes]) -> Iterator[None]:
    """Forward SIGINT and SIGTERM to the application, so that its feeds are still published."""

    def pass_on(number: int, frame: object) -> None:
        # A terminal sends Ctrl-C to both processes itself.
        if number != signal.SIGINT or not any(map(os.isatty, range(3))):
            child.send_signal(number)

    earlier = {each: signal.signal(each, pass_on) for each in (signal.SIGINT, signal.SIGTERM)}
    try:
        yield
    finally:
        for number, handler in earlier.items():
            signal.signal(number, handler)
