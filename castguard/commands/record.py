"""Record the feeds that an application gives to ONNX Runtime, as data for `run`."""

import contextlib
import json
import os
import shlex
import shutil
import signal
import subprocess
import sys
import threading
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import castguard.data.recording
from castguard.base.errors import InputError, explaining_disk_faults
from castguard.base.files import remove_if_empty
from castguard.base.options import FilePath, RecordOptions
from castguard.base.text import counted, path_argument, printable
from castguard.commands.recordings import RecordingFolder, merge_journals
from castguard.data.recording import startup
from castguard.data.recording.tap import Tap

_STOPS = [n for n in signal.Signals if n.name in ("SIGINT", "SIGTERM", "SIGHUP", "SIGQUIT")]
_NOTHING = (
    "castguard: nothing was recorded, since no model ran. Only ONNX Runtime's Python package is "
    "watched, and Python must heed PYTHONPATH, which -E, -I and -S prevent."
)


@dataclass(frozen=True)
class RecordedModel:
    """A model and its recorded data for `castguard.run`. `calib` is None if no feed was kept."""

    model: Path
    calib: Path | None
    calls: int
    samples: int
    warnings: list[str]
    # False where `model` is no ONNX file that castguard can open.
    is_readable: bool = True

    @property
    def command(self) -> str | None:
        """The `castguard run` line, for the working folder, if there is one that works."""
        if self.calib is None or not self.is_readable:
            return None
        words = ["castguard", "run", _shown(self.model), "--calib", _shown(self.calib)]
        if self.calib.name != self.model.stem:
            # Or models whose files share a name would replace each other's results.
            words += ["-o", f"{self.calib.name}.castguard"]
        return shlex.join(words)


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
    fatal = [number for number in _STOPS if signal.getsignal(number) == signal.SIG_DFL]
    with _handling(fatal, stop), _Recorder(Path(output), options) as recorder:
        tap = Tap(*recorder.settings)
        tap.attach(onnxruntime)
        has_failed = True
        try:
            yield recorder.models
            has_failed = False
        except SystemExit as ending:
            has_failed = bool(ending.code)
            raise
        finally:
            tap.detach()
            with _handling(fatal, signal.SIG_IGN):
                recorder.finish(has_failed)


def record_command(command: Sequence[str], output: FilePath, **options: Any) -> int:
    """Run `command` and record each Python process that it starts. Returns its exit status."""
    with _Recorder(Path(output), options) as recorder:
        (site := recorder.scratch / "site").mkdir()
        if os.pathsep in str(site):
            cause = f"the folder {site.parent.parent} has {os.pathsep!r} in its path"
            raise InputError(cause, "PYTHONPATH cannot contain that: choose another with -o.")
        shutil.copyfile(startup.__file__, site / "sitecustomize.py")
        content = {"package": castguard.data.recording.__file__, "tap": recorder.settings}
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

        def pass_on(number: int, frame: object) -> None:
            # A terminal sends Ctrl-C to both processes itself.
            if number != signal.SIGINT or not any(map(os.isatty, range(3))):
                child.send_signal(number)

        with _handling(_STOPS, pass_on):
            status = child.wait()
            recorder.finish(has_failed=status != 0)
    # As a shell reports a death by a signal.
    return status if status >= 0 else 128 - status


@contextlib.contextmanager
def _handling(numbers: Sequence[int], handler: Any) -> Iterator[None]:
    """Handle these signals within the block. Only the main thread can."""
    is_main = threading.current_thread() is threading.main_thread()
    with contextlib.ExitStack() as stack:
        for number in numbers if is_main else ():
            stack.callback(signal.signal, number, signal.signal(number, handler))
        yield


class _Recorder(RecordingFolder):
    """An output folder while it is being recorded to. `settings` are a Tap's arguments."""

    def __init__(self, folder: Path, keywords: dict[str, Any]) -> None:
        RecordOptions.require_known(keywords)
        options = RecordOptions(**keywords)
        self._bounds = options.max_samples, float(options.max_size) * 2**20
        self.models: list[RecordedModel] = []
        # The application may change the working folder.
        super().__init__(folder.absolute())

    def __enter__(self) -> Self:
        if not self.path.exists():
            with explaining_disk_faults():
                self.path.mkdir(self.mode, parents=True)
            self._cleanup.callback(remove_if_empty, self.path)
        super().__enter__()
        (journals := self.scratch / "journals").mkdir(self.mode)
        self.settings = (str(journals), *self._bounds)
        return self

    def finish(self, has_failed: bool) -> None:
        """Publish the feeds, fill `models`, and print the summary."""
        with explaining_disk_faults():
            # A process that is still running can then write nothing more.
            journals = Path(self.settings[0]).replace(self.scratch / "closed")
            merged = merge_journals(journals, *self._bounds)
            self.publish(merged, has_failed)
        for each in merged:
            calls, count = each.recording.calls, len(each.recording.samples)
            warnings = [*each.recording.warnings, *each.notes]
            self.models.append(
                RecordedModel(each.model, each.folder, calls, count, warnings, each.is_readable)
            )
        with contextlib.suppress(OSError):  # The terminal may be closed.
            print(*map(printable, self._summary()), sep="\n", file=sys.stderr)

    def _summary(self) -> Iterator[str]:
        """Yield the summary. Each command has a line to itself, so that it can be pasted."""
        if not any(model.calls for model in self.models):
            yield _NOTHING
            return
        recorded = [model for model in self.models if model.calib]
        yield f"castguard: recorded {counted(len(recorded), 'model')} in {_shown(self.path)}"
        if self.kept:
            yield f"# The recordings that this one replaced are kept in {_shown(self.kept)}"
        for model in self.models:
            name = model.calib.name if model.calib else model.model.name
            kept = f"kept {model.samples} of {counted(model.calls, 'feed')}"
            yield f"# {name}: {kept if model.calls else 'opened, but never run'}"
            yield from (f"# {warning}" for warning in model.warnings)
            yield from filter(None, [model.command])


def _shown(path: Path) -> str:
    return path_argument(path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path)
