"""Every tool's conversion of the zoo, as TensorRT-RTX compiles it."""

import tempfile
from pathlib import Path
from typing import Any

from benchmarks import accuracy
from benchmarks.bench import Bench, Kept, Key, Table, grid
from benchmarks.compiled import engine_cell, figures_of, first_feed, one_run
from castguard.base.errors import CastguardError
from castguard.graph.model_file import ModelFile
from models.zoo import paths

rows = accuracy.rows


def measure(bench: Bench, key: Key, folder: Path) -> dict[str, Any]:
    model, ending = accuracy.conversion(bench, key)
    if model is None:
        return {"cell": ending["failure"]}
    with tempfile.TemporaryDirectory() as scratch:
        feed = first_feed(paths(key[0]), Path(scratch))
        try:
            ranges = one_run(graph := ModelFile(model).graph, feed)
        except CastguardError as error:
            return {"cell": "invalid", "detail": str(error)}
        figures = figures_of(graph, feed, ranges, Path(scratch))
    return {"cell": engine_cell(figures and figures.compiled)}


def tables(kept: Kept) -> dict[str, Table]:
    return {"peer-engines": grid(kept, accuracy.TOOLS, lambda row: row["cell"])}


def headline(kept: Kept) -> None:
    return None
