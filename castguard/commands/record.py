"""Record the feeds that an application gives to ONNX Runtime, as data for `run`."""

import contextlib
import json
import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import castguard.data.recording
from castguard.base.errors import InputError, explaining_disk_faults
from castguard.base.files import StagedFolder
from castguard.base.formats.recording import RECORDING, SAVED_MODEL, Recording, load_recording
from castguard.base.options import FilePath, RecordOptions
from castguard.base.text import counted, path_argument, printable
from castguard.data.recording import journal, startup
from castguard.data.recording.journal import Sample, choose
from castguard.data.recording.tap import Tap
from castguard.graph.edit import Names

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

    @property
    def command(self) -> str | None:
        """The `castguard run` line, for the working folder."""
        if self.calib is None:
            return None
        words = ["castguard", "run", _shown(self.model), "--calib", _shown(self.calib)]
        if self.calib.name != self.model.stem:
            # Or models whose files share a name would replace each other's results.
            words += ["-o", f"{self.calib.name}.castguard"]
        return shlex.join(words)


class _Merged(NamedTuple):
    opened: float
    recording: Recording
    # Where each of its files lies now.
    files: dict[str, Path]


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
        content = {"package": castguard.data.recording.__file__, "tap": settings}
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
    """Yield the list of results, a scratch folder and a Tap's arguments. Then publish."""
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
                    models += _publish(journals, output, *bounds)
                print(*_summary(models, place), sep="\n", file=sys.stderr)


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


def _publish(
    journals: Path, output: StagedFolder, most: int, most_bytes: float
) -> list[RecordedModel]:
    """Put a subfolder for each model in `output`. They replace all earlier recordings there.

    If no feed was kept, the folder stays as it was. Other files in it are never touched.
    """
    folder = output.path
    by_model = defaultdict(list)
    for path in sorted(journals.glob(f"*/*/{journal.JOURNAL}")):
        by_model[path.parent.name].append(path.parent)
    merged = [_merge(parts, most, most_bytes) for parts in by_model.values()]
    merged.sort(key=lambda each: each.opened)
    earlier = _earlier_files(folder, {each.recording.model for each in merged})
    taken = (p for p in folder.glob("*") if not p.is_dir() or set(p.iterdir()) - set(earlier))
    names = Names(path.name.lower() for path in taken)
    stems = [Path(each.recording.model or SAVED_MODEL).stem for each in merged]
    models = []
    for each, stem in zip(merged, stems, strict=True):
        recording, place = each.recording, None
        if recording.samples:
            place = folder / _folder_name(recording.model, stem, stems.count(stem) > 1, names)
            (staged := output.staging / place.name).mkdir()
            (staged / RECORDING).write_text(recording.model_dump_json(indent=1), "utf-8")
            for name, file in each.files.items():
                file.replace(staged / name)
        model = Path(recording.model or (place or Path()) / SAVED_MODEL)
        samples = len(recording.samples)
        models.append(RecordedModel(model, place, recording.calls, samples, recording.warnings))
    # An index arrives after the arrays that it lists.
    if new := sorted(output.staged(), key=lambda name: Path(name).name == RECORDING):
        output.replace_files([file.relative_to(folder).as_posix() for file in earlier], new)
    return models


def _summary(models: list[RecordedModel], folder: Path) -> Iterator[str]:
    """Yield the summary. Each command has a line to itself, so that it can be pasted."""
    if not any(model.calls for model in models):
        yield _NOTHING
        return
    recorded = [model for model in models if model.command]
    yield printable(f"castguard: recorded {counted(len(recorded), 'model')} in {_shown(folder)}")
    for model in models:
        name = model.calib.name if model.calib else model.model.name
        kept = f"kept {model.samples} of {counted(model.calls, 'feed')}"
        yield printable(f"# {name}: {kept if model.calls else 'opened, but never run'}")
        yield from (printable(f"# {warning}") for warning in model.warnings)
        if model.command:
            yield printable(model.command)


def _merge(parts: list[Path], most: int, most_bytes: float) -> _Merged:
    """Merge one model's journals, which are in the folders `parts`, within the limits."""
    entries = [json.loads((part / journal.JOURNAL).read_bytes()) for part in parts]
    distinct = {}
    places: dict[str, Path] = {}
    for part, entry in zip(parts, entries, strict=True):
        for sample in (Sample(**fields) for fields in entry["samples"]):
            distinct[frozenset(sample.files.items())] = sample
            places |= {file: part / file for file in sample.files.values()}
    model = entries[0]["model"]
    warnings = list(dict.fromkeys(text for entry in entries for text in entry["warnings"]))
    if model and journal.stamp_of(Path(model)) != entries[0]["stamp"]:
        warnings.append("The model's file has changed or gone since the application opened it.")
    recording = Recording(
        model=model,
        calls=sum((part / journal.CALLS).stat().st_size for part in parts),
        samples=[sample.files for sample in choose(distinct.values(), most, most_bytes)],
        warnings=warnings,
    )
    files = {name: places[name] for name in recording.array_files}
    if model is None:
        files[SAVED_MODEL] = parts[0] / journal.MODEL
    return _Merged(min(entry["opened"] for entry in entries), recording, files)


def _earlier_files(folder: Path, models_in_use: set[str | None]) -> list[Path]:
    """Return the files of the recordings in `folder`, each index before its arrays."""
    files = []
    for index in folder.glob(f"*/{RECORDING}"):
        with contextlib.suppress(InputError):
            recording = load_recording(index)
            is_in_use = str(index.parent / SAVED_MODEL) in models_in_use
            is_spare = recording.model is None and not is_in_use
            names = [RECORDING, *recording.array_files, *([SAVED_MODEL] if is_spare else [])]
            files += [index.parent / name for name in names if (index.parent / name).exists()]
    return files


def _folder_name(model: str | None, stem: str, is_shared: bool, names: Names) -> str:
    """Return a free subfolder name: the model's, or its folder's if models share a name."""
    name = Path(model).parent.name if model and is_shared else stem
    name = re.sub(r"[^\w.-]", "_", name).lstrip(".-") or "model"
    # Some file systems ignore case.
    return name + names.fresh(name.lower()).removeprefix(name.lower())


def _shown(path: Path) -> str:
    return path_argument(path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path)
