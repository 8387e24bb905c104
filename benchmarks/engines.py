"""Compare the engines of castguard's plans with those of --plain, in TensorRT-RTX.

It fails if an engine has fewer fused attentions, or is over 5% larger or moves over 5% more, or if
the predicted bytes moved are over 25% off.
"""

import itertools
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Any

import castguard
from benchmarks.bench import Bench, Kept, Key, Table
from benchmarks.compiled import Figures, engine_cell, figures_of, first_feed, one_run
from castguard.commands.output import MODEL, REJECTED_MODEL
from castguard.graph.model_file import ModelFile
from models.zoo import COMPARED, MODEL_FILE, ZOO, ModelPaths, paths

_SLACK, _PREDICTION_SLACK = 1.05, 0.25
# The models of each kind of row.
_KINDS = {"default": tuple(COMPARED), "dynamo": ("t5-small", "minilm")}


def compare(files: ModelPaths, scratch: Path) -> dict[str, Any]:
    """The row's cells, and whether it shows a fault."""
    feed = first_feed(files, scratch)

    def convert(**options: Any) -> tuple[castguard.Report, Figures | None]:
        quick = {"backends": ["simulate"], "verify": "final", "probes": False}
        out = Path(tempfile.mkdtemp(dir=scratch))
        options |= {"converter": "builtin", **quick}
        report = castguard.run(files.model, files.calib, out, **options).report
        graph = ModelFile(out / (MODEL if report.passed else REJECTED_MODEL)).graph
        return report, figures_of(graph, feed, one_run(graph, feed), scratch)

    (_, theirs), (report, ours) = convert(plain=True), convert()
    cells = [engine_cell(each and each.compiled) for each in (theirs, ours)]
    if ours is None or theirs is None:
        return {"cells": [*cells, "", ""], "fault": theirs is not None}
    new, old = ours.compiled, theirs.compiled
    moved, size = (
        new.moved_bytes / old.moved_bytes,
        (new.engine_bytes or 0) / (old.engine_bytes or 1),
    )
    predicted = [each.predicted.moved_bytes / each.compiled.moved_bytes for each in (theirs, ours)]
    as_good = new.fused_attentions >= old.fused_attentions and max(moved, size) <= _SLACK
    is_predicted = all(abs(ratio - 1) <= _PREDICTION_SLACK for ratio in predicted)
    cells += [f"{moved:.2f}, {size:.2f}", ", ".join(f"{ratio:.2f}" for ratio in predicted)]
    is_well = report.passed and as_good and is_predicted
    return {"cells": cells, "fault": not is_well}


def rows(bench: Bench) -> list[Key]:
    return [(name, kind) for kind in _KINDS for name in _KINDS[kind] if name in bench.models]


def measure(bench: Bench, key: Key, folder: Path) -> dict[str, Any]:
    name, kind = key
    files = paths(name)
    with tempfile.TemporaryDirectory() as scratch:
        if kind == "dynamo":
            from benchmarks.dynamo import export  # It imports PyTorch.

            files = replace(files, model=Path(scratch, MODEL_FILE))
            export(name, files.model)
        return compare(files, Path(scratch))


def tables(kept: Kept) -> dict[str, Table]:
    columns = [
        "plain FP16",
        "default",
        "moved and size, relative",
        "predicted bytes moved, relative",
    ]
    found = [["model", *columns]]
    for name, kind in itertools.product(ZOO, _KINDS):
        if row := kept.get((name, kind)):
            label = f"{name}-dynamo" if kind == "dynamo" else name
            found.append([f"**{label}**" if row["fault"] else label, *row["cells"]])
    return {"engines": found}
