"""Turn the journals of an application's processes into a recording for each model."""

import contextlib
import filecmp
import hashlib
import itertools
import json
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import onnx

from castguard.base.dtypes import Array
from castguard.base.errors import InputError
from castguard.base.files import EARLIER, StagedFolder, next_numbered
from castguard.base.formats.recording import RECORDING, SAVED_MODEL, Recording, load_recording
from castguard.base.text import one_line
from castguard.data.recording import journal
from castguard.data.recording.journal import Sample, choose
from castguard.graph.edit import Names
from castguard.graph.model_file import ModelFile

# The subfolder for what a failed application recorded, where a fuller recording is in its place.
_UNFINISHED = "unfinished"
_SAVED_FILES = (SAVED_MODEL, f"{SAVED_MODEL}.data")


@dataclass
class Merged:
    """One model's recording. `folder` has its files, and is None if no feed was kept."""

    recording: Recording
    folder: Path | None
    opened: float
    # What the summary says of it, beside its warnings.
    notes: list[str] = field(default_factory=list)
    is_readable: bool = True

    @property
    def model(self) -> Path:
        return Path(self.recording.model or (self.folder or Path()) / SAVED_MODEL)


class RecordingFolder(StagedFolder):
    """The folder of `record`, with a subfolder for each model."""

    # Not hidden, since after SIGKILL it has feeds.
    prefix, mode = _UNFINISHED, 0o700

    def publish(self, merged: list[Merged], has_failed: bool) -> None:
        """Replace the earlier recordings of these models, and leave all others as they are."""
        earlier = dict(_recordings_in(self.path))
        names = Names([EARLIER, _UNFINISHED, *(p.name.lower() for p in self.path.iterdir())])
        stems = [each.model.stem for each in merged]
        replaced: list[str] = []
        for each in merged:
            if (draft := each.folder) is None:
                continue
            place = next((p for p, old in earlier.items() if _same_model(each, p, old)), None)
            if place is None:
                stem = each.model.stem
                is_shared = stems.count(stem) > 1 or self.path / stem in earlier
                place = self.path / _folder_name(each, is_shared, names)
            elif has_failed and _extent(each.recording) <= _extent(earlier[place]):
                each.notes.append("The application failed, so the earlier recording stays.")
                place = next_numbered(self.path / _UNFINISHED) / place.name
            else:
                old = earlier.pop(place)
                # An index leaves before the arrays that it lists, and arrives after them.
                files = [RECORDING, *old.array_files, *(() if old.model else _SAVED_FILES)]
                replaced += [f"{place.name}/{file}" for file in files]
            staged = self.staging / place.relative_to(self.path)
            staged.parent.mkdir(self.mode, parents=True, exist_ok=True)
            draft.replace(staged)
            each.folder = place
        self.keep(replaced)
        self.replace_files(replaced, sorted(self.staged(), key=lambda n: n.endswith(RECORDING)))


def merge_journals(journals: Path, most: int, most_bytes: float) -> list[Merged]:
    """Merge each model's journals within the limits, in the order in which they were opened."""
    parts = sorted(path.parent for path in journals.glob(f"*/{journal.JOURNAL}"))
    models = itertools.groupby(parts, lambda part: part.name.partition("-")[0])
    merged = [_merge(list(own), journals / key, most, most_bytes) for key, own in models]
    return sorted(merged, key=lambda each: each.opened)


def _merge(parts: list[Path], folder: Path, most: int, most_bytes: float) -> Merged:
    entries = [json.loads((part / journal.JOURNAL).read_bytes()) for part in parts]
    model = entries[0].get("model")
    warnings = list(dict.fromkeys(text for entry in entries for text in entry["warnings"]))
    if model and journal.stamp_of(Path(model)) != entries[0]["stamp"]:
        warnings.append("The model's file has changed or gone since the application opened it.")
    calls = sum((part / journal.CALLS).stat().st_size for part in parts)
    recording = Recording(model=model, calls=calls, samples=[], warnings=warnings)
    samples = (Sample.open(path) for part in parts for path in part.glob(f"*{journal.FEED}"))
    distinct = {tuple(map(_file_name, each.arrays().values())): each for each in samples}
    merged = Merged(recording, folder if distinct else None, min(e["opened"] for e in entries))
    if not distinct:
        return merged
    folder.mkdir(0o700)
    chosen = choose(distinct.values(), most, most_bytes)
    try:
        if model is None:
            (parts[0] / journal.MODEL).replace(merged.model)
        if _is_in_ort_format(merged.model):
            raise ValueError("it is in the .ort format, and castguard reads ONNX")
        if model is None:
            _save_external_weights(merged.model, entries[0]["weights"])
        ModelFile(merged.model)
        defaults = _defaults(merged.model, chosen)
    except Exception as error:  # ONNX's errors share no other base.
        cause = one_line(getattr(error, "cause", error)).replace(f"{folder}/", "")
        merged.notes.append(f"Give `castguard run` this data and the model's ONNX file: {cause}.")
        merged.is_readable, defaults = False, {}
    for sample in chosen:
        arrays = defaults | sample.arrays()
        recording.samples.append({name: _file_name(values) for name, values in arrays.items()})
        for name, file in recording.samples[-1].items():
            np.save(folder / file, arrays[name], allow_pickle=False)
        sample.file.unlink()
    (folder / RECORDING).write_text(recording.model_dump_json(indent=1), "utf-8")
    for path in folder.iterdir():
        path.chmod(0o600)
    return merged


def _file_name(values: Array) -> str:
    digest = hashlib.sha256(f"{values.dtype}{values.shape}".encode() + values.tobytes())
    return f"{digest.hexdigest()[:24]}.npy"


def _is_in_ort_format(model: Path) -> bool:
    with model.open("rb") as file:
        return file.read(8)[4:] == b"ORTM"


def _save_external_weights(path: Path, weights: str) -> None:
    """Put the external weights of a model that was opened from memory beside it."""
    if b"location" in (content := path.read_bytes()):
        onnx.load_external_data_for_model(model := onnx.load_from_string(content), weights)
        onnx.save(model, path, save_as_external_data=True, location=_SAVED_FILES[1])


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


def _same_model(new: Merged, place: Path, old: Recording) -> bool:
    if new.recording.model and old.model:
        return new.model.resolve() == Path(old.model).resolve()
    return bool(filecmp.cmpfiles(place, new.folder or place, [SAVED_MODEL], shallow=False)[0])


def _extent(recording: Recording) -> tuple[int, int]:
    return len(recording.samples), recording.calls


def _folder_name(merged: Merged, is_shared: bool, names: Names) -> str:
    """Return a free subfolder name: the model's, or its folder's if models share a name."""
    model = merged.model
    name = model.parent.name if merged.recording.model and is_shared else model.stem
    name = re.sub(r"[^\w.-]", "_", name).lstrip(".-") or "model"
    # Some file systems ignore case.
    return name + names.fresh(name.lower()).removeprefix(name.lower())
