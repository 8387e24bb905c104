"""Record the feeds that an application gives to ONNX Runtime, as data for `run`."""

import contextlib
import filecmp
import hashlib
import json
import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import numpy as np
import onnx

import castguard.data.recording
from castguard.base.dtypes import Array
from castguard.base.errors import InputError, explaining_disk_faults
from castguard.base.files import EARLIER, StagedFolder, next_numbered
from castguard.base.formats.recording import RECORDING, SAVED_MODEL, Recording, load_recording
from castguard.base.options import FilePath, RecordOptions
from castguard.base.process import STOPS, handling
from castguard.base.text import counted, one_line, printable, shown
from castguard.data.recording import journal, startup
from castguard.data.recording.journal import Sample, choose
from castguard.data.recording.tap import Tap
from castguard.graph.edit import Names
from castguard.graph.model_file import ModelFile
from castguard.graph.walk import all_constants
from castguard.graph.weights import weight_of

# The subfolder for what a failed application recorded, where a fuller recording is in its place.
_UNFINISHED = "unfinished"
# A model from memory and its weights. ONNX refuses a name that the working folder has too.
_SAVED = (SAVED_MODEL, "recorded-weights.bin")
_EXAMPLE = "Write it like `castguard record -o DIR -- python app.py`."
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
        words = ["castguard", "run", shown(self.model), "--calib", shown(self.calib)]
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
    fatal = [number for number in STOPS if signal.getsignal(number) == signal.SIG_DFL]
    models: list[RecordedModel] = []
    with handling(fatal, stop), _RecordingFolder(Path(output), options) as folder:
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
                models += folder.finish(has_failed)


def record_command(command: Sequence[str], output: FilePath, **options: Any) -> int:
    """Run `command` and record each Python process that it starts. Returns its exit status."""
    if not command:
        raise InputError("there is no application to record", _EXAMPLE)
    with _RecordingFolder(Path(output), options) as folder:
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
            folder.finish(has_failed=status != 0)
    # As a shell reports a death by a signal.
    return status if status >= 0 else 128 - status


class _RecordingFolder(StagedFolder):
    """The folder of `record`, with a subfolder for each model. `settings` are those of a Tap."""

    # Not hidden, since after SIGKILL it has feeds.
    prefix, mode = _UNFINISHED, 0o700

    def __init__(self, folder: Path, keywords: dict[str, Any]) -> None:
        RecordOptions.require_known(keywords)
        options = RecordOptions(**keywords)
        self._bounds = options.max_samples, float(options.max_size) * 2**20
        # The application may change the working folder.
        super().__init__(folder.absolute())

    def __enter__(self) -> Self:
        if not self.path.exists():
            with explaining_disk_faults():
                self.path.mkdir(self.mode, parents=True)
            self._cleanup.callback(self._remove_if_empty)
        (journals := super().__enter__().scratch / "journals").mkdir(self.mode)
        self.settings = (str(journals), *self._bounds)
        return self

    def _remove_if_empty(self) -> None:
        with contextlib.suppress(OSError):
            self.path.rmdir()

    def finish(self, has_failed: bool) -> list[RecordedModel]:
        """Publish the feeds, and print the summary."""
        with explaining_disk_faults():
            models = self._publish(has_failed)
        with contextlib.suppress(OSError):  # The terminal may be closed.
            print(*map(printable, _summary(models, self)), sep="\n", file=sys.stderr)
        return models

    def _publish(self, has_failed: bool) -> list[RecordedModel]:
        """Replace the earlier recordings of the models that ran, and leave all others."""
        # A process that is still running can then write nothing more.
        journals = Path(self.settings[0]).replace(self.scratch / "closed")
        models = [_merge(parts, *self._bounds) for parts in _by_model(journals)]
        earlier, stems = dict(_recordings_in(self.path)), [each.model.stem for each in models]
        names = Names([EARLIER, _UNFINISHED, *(p.name.lower() for p in self.path.iterdir())])
        replaced: list[str] = []
        for index, (each, stem) in enumerate(zip(models, stems, strict=True)):
            if (draft := each.calib) is None:
                continue
            is_saved = each.model.parent == draft
            place, old = next((p for p in earlier.items() if _is_of(each, *p)), (self.path, None))
            if old is None:
                is_shared = not is_saved and (stems.count(stem) > 1 or self.path / stem in earlier)
                place = self.path / _free_name(each.model.parent.name if is_shared else stem, names)
            elif has_failed and (each.samples, each.calls) <= (len(old.samples), old.calls):
                each.warnings.append("The application failed, so the earlier recording stays.")
                place = next_numbered(self.path / _UNFINISHED) / place.name
            else:
                # An index leaves before the arrays that it lists, and arrives after them.
                files = [RECORDING, *earlier.pop(place).array_files, *(_SAVED if is_saved else ())]
                replaced += [f"{place.name}/{file}" for file in files]
            os.renames(draft, self.staging / place.relative_to(self.path))
            model = place / SAVED_MODEL if is_saved else each.model
            models[index] = replace(each, model=model, calib=place)
        self.keep(replaced)
        self.replace_files(replaced, sorted(self.staged(), key=lambda n: n.endswith(RECORDING)))
        return models


def _summary(models: list[RecordedModel], folder: _RecordingFolder) -> Iterator[str]:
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


def _by_model(journals: Path) -> Iterable[dict[Path, Any]]:
    """Return each model's journals by their folders, in the order in which they were opened."""
    found = {p.parent: json.loads(p.read_bytes()) for p in journals.glob(f"*/{journal.JOURNAL}")}
    models: dict[str, dict[Path, Any]] = defaultdict(dict)
    for part in sorted(found, key=lambda part: found[part]["opened"]):
        models[part.name.partition("-")[0]][part] = found[part]
    return models.values()


def _merge(parts: dict[Path, Any], most: int, most_bytes: float) -> RecordedModel:
    """Merge one model's journals within the limits, to a recording in a folder among them."""
    first, about = next(iter(parts.items()))
    folder, source = first / "merged", about.get("model")
    model = Path(source or folder / SAVED_MODEL)
    warnings = list(dict.fromkeys(text for entry in parts.values() for text in entry["warnings"]))
    if source and journal.stamp_of(model) != about["stamp"]:
        warnings.append("The model's file has changed or gone since the application opened it.")
    calls = sum((part / journal.CALLS).stat().st_size for part in parts)
    recording = Recording(model=source, calls=calls, samples=[], warnings=warnings)
    samples = (Sample.open(path) for part in parts for path in part.glob(f"*{journal.FEED}"))
    distinct = {tuple(map(_file_name, each.arrays().values())): each for each in samples}
    if not (chosen := choose(distinct.values(), most, most_bytes)):
        return RecordedModel(Path(source or SAVED_MODEL), None, calls, 0, warnings)
    folder.mkdir(0o700)
    faults, defaults = [], {}
    try:
        if source is None:
            _save_model((first / journal.MODEL).read_bytes(), model, about["weights"])
        defaults = _defaults(ModelFile(model), chosen)
    except Exception as error:  # ONNX's errors share no other base.
        cause = one_line(getattr(error, "cause", error)).replace(f"{folder}{os.sep}", "")
        with contextlib.suppress(OSError), model.open("rb") as content:
            cause = "it is in the .ort format" if content.read(8)[4:] == b"ORTM" else cause
        faults.append(f"castguard cannot open the model: {cause}. Use the ONNX original.")
    for sample in chosen:
        arrays = defaults | sample.arrays()
        recording.samples.append({name: _file_name(values) for name, values in arrays.items()})
        for name, file in recording.samples[-1].items():
            np.save(folder / file, arrays[name], allow_pickle=False)
        sample.file.unlink()
    (folder / RECORDING).write_text(recording.model_dump_json(indent=1), "utf-8")
    for path in folder.iterdir():
        path.chmod(0o600)
    return RecordedModel(model, folder, calls, len(chosen), [*warnings, *faults], not faults)


def _file_name(values: Array) -> str:
    digest = hashlib.sha256(f"{values.dtype}{values.shape}".encode() + values.tobytes())
    return f"{digest.hexdigest()[:24]}.npy"


def _save_model(content: bytes, path: Path, weights: str) -> None:
    """Save a model that was opened from memory, with any external weights in `weights`."""
    path.write_bytes(content)
    if b"location" in content:
        onnx.load_external_data_for_model(model := onnx.load_from_string(content), weights)
        onnx.save(model, path, save_as_external_data=True, location=_SAVED[1])


def _defaults(model: ModelFile, samples: Iterable[Sample]) -> dict[str, Array]:
    """Return the default of each input that only some of the feeds give."""
    given = [{name for name, kind, _, _ in sample.inputs if kind} for sample in samples]
    names = set.union(*given) - set.intersection(*given)
    arrays = {c.name: weight_of(c).read() for c in all_constants(model.graph) if c.name in names}
    return {n: v.astype(str) if v.dtype.hasobject else v for n, v in arrays.items()}


def _recordings_in(folder: Path) -> Iterator[tuple[Path, Recording]]:
    for index in sorted(folder.glob(f"*/{RECORDING}")):
        with contextlib.suppress(InputError):
            yield index.parent, load_recording(index)


def _is_of(new: RecordedModel, place: Path, old: Recording) -> bool:
    """Whether the recording at `place` is of this file, or of a model from memory just like it."""
    if old.model:
        return new.model.resolve() == Path(old.model).resolve()
    return bool(filecmp.cmpfiles(place, str(new.calib), [SAVED_MODEL], shallow=False)[0])


def _free_name(name: str, names: Names) -> str:
    name = re.sub(r"[^\w.-]", "_", name).lstrip(".-") or "model"
    # Some file systems ignore case.
    return name + names.fresh(name.lower()).removeprefix(name.lower())
