"""Merge the journals of an application's processes into one recording for each model."""

import contextlib
import json
import re
import shlex
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from castguard.base.errors import InputError
from castguard.base.formats.recording import RECORDING, SAVED_MODEL, Recording, load_recording
from castguard.base.staging import StagedFolder
from castguard.base.text import counted, printable
from castguard.data.recording import journal
from castguard.data.recording.selection import Sample, choose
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


@dataclass(frozen=True)
class _Merged:
    opened: float
    recording: Recording
    # Where each of its files lies now.
    files: dict[str, Path]


def publish(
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


def summary_of(models: list[RecordedModel], folder: Path) -> Iterator[str]:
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
            is_spare = (
                recording.model is None and str(index.parent / SAVED_MODEL) not in models_in_use
            )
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
    if not path.is_relative_to(Path.cwd()):
        return str(path)
    text = str(path.relative_to(Path.cwd()))
    return f"./{text}" if text.startswith("-") else text
