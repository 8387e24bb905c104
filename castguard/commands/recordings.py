"""Turn the journals of an application's processes into a recording for each model."""

import contextlib
import filecmp
import hashlib
import json
import os
import re
import shlex
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import numpy as np
import onnx

from castguard.base.dtypes import Array
from castguard.base.errors import InputError, explaining_disk_faults
from castguard.base.files import EARLIER, StagedFolder, next_numbered, remove_if_empty
from castguard.base.formats.recording import RECORDING, SAVED_MODEL, Recording, load_recording
from castguard.base.options import RecordOptions
from castguard.base.text import one_line, shown
from castguard.data.recording import journal
from castguard.data.recording.journal import Sample, choose
from castguard.graph.edit import Names
from castguard.graph.model_file import ModelFile

# The subfolder for what a failed application recorded, where a fuller recording is in its place.
_UNFINISHED = "unfinished"
# A model from memory and its weights. ONNX refuses a name that the working folder has too.
_SAVED = (SAVED_MODEL, "recorded-weights.bin")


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


class RecordingFolder(StagedFolder):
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
            self._cleanup.callback(remove_if_empty, self.path)
        (journals := super().__enter__().scratch / "journals").mkdir(self.mode)
        self.settings = (str(journals), *self._bounds)
        return self

    def publish(self, has_failed: bool) -> list[RecordedModel]:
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
            place = next((p for p, old in earlier.items() if _is_of(each, p, old)), None)
            if place is None:
                is_shared = not is_saved and (stems.count(stem) > 1 or self.path / stem in earlier)
                place = self.path / _free_name(each.model.parent.name if is_shared else stem, names)
            elif has_failed and (each.samples, each.calls) <= _extent(earlier[place]):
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
        ModelFile(model)
        defaults = _defaults(model, chosen)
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


def _defaults(model: Path, samples: Iterable[Sample]) -> dict[str, Array]:
    """Return the default of each input that only some of the feeds give."""
    given = [{name for name, kind, _, _ in sample.inputs if kind} for sample in samples]
    if not (names := set.union(*given) - set.intersection(*given)):
        return {}
    weights = onnx.load(model, load_external_data=False).graph.initializer
    arrays = {
        t.name: onnx.numpy_helper.to_array(t, str(model.parent)) for t in weights if t.name in names
    }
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


def _extent(recording: Recording) -> tuple[int, int]:
    return len(recording.samples), recording.calls


def _free_name(name: str, names: Names) -> str:
    name = re.sub(r"[^\w.-]", "_", name).lstrip(".-") or "model"
    # Some file systems ignore case.
    return name + names.fresh(name.lower()).removeprefix(name.lower())
