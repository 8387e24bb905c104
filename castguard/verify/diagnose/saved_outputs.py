"""Outputs that were saved earlier, such as an old engine's, as the reference of a verdict."""

import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import ijson
import numpy as np
import onnx_graphsurgeon as gs

from castguard.base import dtypes
from castguard.base.dtypes import Array
from castguard.base.errors import InputError, suggest
from castguard.base.files import require_file
from castguard.base.text import counted, listed, one_line
from castguard.data.samples import Samples
from castguard.data.sources import Data, DataSet, data_files, json_array, json_items
from castguard.data.stored import DataRecord, Reader
from castguard.graph import ir
from castguard.verify.error import is_numeric
from castguard.verify.eval_set import DiskCache, EvalSet
from castguard.verify.evaluator import Evaluator

_SAME_DATA = "Give the outputs for exactly the data in --calib, in the same order."


def judge_by_saved(saved: Data, evaluator: Evaluator, graph: gs.Graph, warnings: list[str]) -> bool:
    """Make the evaluator expect the saved outputs. Returns whether the FP32 run matches them."""
    eval_set, samples = evaluator.reference.eval_sets[0], evaluator.reference.samples
    inner, scratch = ir.notes_of(evaluator.original).inner_outputs, evaluator.scratch
    names = [name for name in evaluator.comparator.criteria if name not in inner]
    records = DataSet(_polygraphy_runs(saved) or saved, names, scratch, "output").records
    keys = _keys_by_output(records, names)
    expected = DiskCache(scratch)
    given = samples.subset(range(len(samples) - samples.derived))
    for index in range(len(given), len(samples)):
        expected.put(index, eval_set.expected.get(index))
    for record, indices in zip(records, _groups(given, len(records)), strict=True):
        with Reader() as reader:
            arrays = {name: reader.read(record.arrays[key]) for name, key in keys.items()}
        parts = {name: _divided(whole, name, eval_set, indices) for name, whole in arrays.items()}
        for place, index in enumerate(indices):
            saved_parts = {name: each[place] for name, each in parts.items()}
            expected.put(index, eval_set.expected.get(index) | saved_parts)
    evaluator.replace_expected(saved_set := replace(eval_set, expected=expected))
    renamed = [(key, name) for name, key in keys.items() if key != name]
    warnings += (f"The saved array {key!r} is taken for the output {n!r}." for key, n in renamed)
    if lacking := [name for name in names if name not in keys]:
        warnings.append(f"Nothing is saved for {listed(lacking)}; the FP32 run stands in there.")
    fp32_outputs = map(eval_set.expected.get, eval_set.indices)
    verdict = evaluator.comparator_for(graph).compare_outputs(saved_set, fp32_outputs)
    if not verdict.passed:
        warnings.append(
            f"The FP32 run misses the saved outputs too (output {verdict.worst.name!r}: "
            f"{verdict.worst.detail}). They may be wrong themselves, or come from other data."
        )
    return verdict.passed


def _polygraphy_runs(saved: Data) -> Iterable[Mapping[str, Any]] | None:
    """Return the first runner's results, if this is from `polygraphy run --save-outputs`."""
    files = data_files(saved)
    if len(files) != 1 or files[0].suffix.lower() != ".json":
        return None
    require_file(files[0], "outputs file")
    with files[0].open("rb") as file:
        return _iterations(files[0]) if b'"lst"' in file.read(256) else None


def _iterations(path: Path) -> Iterator[Mapping[str, Any]]:
    try:
        with path.open("rb") as file:
            runs = json_items(file, "lst.item.item.item")
            by_runner = itertools.groupby(runs, key=lambda run: run["runner_name"])
            for run in next(by_runner, ("", ()))[1]:
                outputs = run["outputs"].items()
                yield {n: json_array(n, each.get("values", each), path) for n, each in outputs}
    except (ijson.JSONError, LookupError, ValueError, TypeError, AttributeError) as error:
        cause = f"{path} is truncated or is not Polygraphy's JSON ({one_line(error, 120)})"
        raise InputError(cause, "Write it again with `polygraphy run --save-outputs`.") from error


def _keys_by_output(records: list[DataRecord], names: Sequence[str]) -> dict[str, str]:
    if not records:
        raise InputError("--reference-outputs contains no outputs", _SAME_DATA)
    common = [key for key in records[0].arrays if all(key in record.arrays for record in records)]
    if keys := {name: name for name in names if name in common}:
        return keys
    if len(common) == len(names) == 1:
        return {names[0]: common[0]}
    raise InputError(
        f"{records[0].origin} contains {listed(common) or 'nothing'}, and no output of the model",
        f"Name each array after its output. {suggest(common[0] if common else '', names)}",
    )


def _groups(samples: Samples, records: int) -> list[list[int]]:
    """Return the samples of each saved record: one, those of one data record, or all."""
    indices = range(len(samples))
    by_origin = itertools.groupby(indices, key=lambda index: id(samples.places[index][0]))
    for groups in ([[i] for i in indices], [list(group) for _, group in by_origin], [[*indices]]):
        if len(groups) == records:
            return groups
    cause = (
        f"--reference-outputs has {counted(records, 'record')}, "
        f"but the data has {counted(len(samples), 'sample')}"
    )
    raise InputError(cause, _SAME_DATA)


def _typed_like(own: Any, saved: Array, name: str) -> Array:
    """Convert saved integers to the model's floats, which need not match exactly."""
    if not is_numeric(own):
        return saved
    if not is_numeric(saved):
        cause = f"the saved output {name!r} has {saved.dtype} values, and the model gives numbers"
        raise InputError(cause, "Save it as FP32.")
    needs_floats = dtypes.is_float(own.dtype) and not dtypes.is_float(saved.dtype)
    return saved.astype(own.dtype) if needs_floats else saved


def _divided(whole: Array, name: str, data: EvalSet, indices: list[int]) -> list[Array]:
    """Split a saved output among samples, by the shapes that the model gives for them."""
    own = data.expected.get(indices[0])[name]
    whole = _typed_like(own, whole, name)
    shapes = [np.shape(data.expected.get(index)[name]) for index in indices]
    # One sample's output stands for all only if the data makes no difference to it.
    others = (data.expected.get(index)[name] for index in indices[1:])
    if whole.shape == shapes[0] and all(np.array_equal(own, other) for other in others):
        return [whole] * len(shapes)
    if len(whole.shape) == len(shapes[0]) + 1 and len(whole) == len(shapes):
        return [whole[index, ...] for index in range(len(shapes))]
    if whole.ndim == len(shapes[0]):
        for axis in range(whole.ndim):
            parts = np.split(whole, np.cumsum([shape[axis] for shape in shapes])[:-1], axis)
            if [part.shape for part in parts] == shapes:
                return parts
    each = "each of " if len(shapes) > 1 else ""
    cause = (
        f"the saved output {name!r} has shape {list(whole.shape)}, but the model gives "
        f"{list(shapes[0])} for {each}{counted(len(shapes), 'sample')}"
    )
    raise InputError(cause, _SAME_DATA)
