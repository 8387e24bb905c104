"""Every tool's conversion of the zoo, judged on unseen data by the simulator."""

import math
import tempfile
from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import onnx_graphsurgeon as gs

from benchmarks import time
from benchmarks.bench import Bench, Kept, Key, Table, grid
from benchmarks.compiled import one_run
from castguard.base import dtypes
from castguard.base.errors import CastguardError
from castguard.base.options import Options
from castguard.base.text import error_text
from castguard.commands.output import MODEL, REJECTED_MODEL
from castguard.graph import ops, walk
from castguard.graph.model_file import ModelFile
from castguard.graph.products import fused_operands
from castguard.targets.base import target_for
from castguard.verify.checks import Checker
from castguard.verify.evaluator import Evaluator, open_evaluator
from models.zoo import paths

# Takes the evaluator of the test data, the converted graph, and its nodes' FLOPs on one sample.
Judge = Callable[[Evaluator, gs.Graph, Counter[str]], dict[str, Any]]

TOOLS = {
    "default": "castguard",
    "autocast": "AutoCast",
    "ort-float16": "ORT `float16`",
}


def rows(bench: Bench) -> list[Key]:
    # Tool by tool, so that a run that is cut short has whole columns.
    return [(name, tool) for tool in TOOLS for name in bench.models]


def conversion(bench: Bench, key: Key) -> tuple[Path | None, dict[str, Any]]:
    """A tool's model, if it wrote one, and how it ended. A timed conversion is not repeated."""
    section = "time" if bench.record("time", key).exists() else "conversions"
    usage = bench.keep(section, key, partial(time.measure, bench, key))
    model = bench.folder(section, key) / "out" / (REJECTED_MODEL if usage["status"] else MODEL)
    if "failure" in usage or not model.exists():
        return None, {"failure": usage.get("failure", "fails")}
    return model, {"status": usage["status"]}


def measure(bench: Bench, key: Key, folder: Path) -> dict[str, Any]:
    model, ending = conversion(bench, key)
    if model is None:
        return ending
    with tempfile.TemporaryDirectory() as scratch:
        return ending | on_unseen_data(key[0], model, Path(scratch), _judge)


def on_unseen_data(name: str, model: Path, scratch: Path, judge: Judge) -> dict[str, Any]:
    """The row that `judge` gives a conversion of a zoo model, unless that does not load or run."""
    files, target = paths(name), target_for(Options(backends=["simulate"]))
    with open_evaluator(ModelFile(files.model).graph, files.test, target, scratch) as evaluator:
        try:
            converted = ModelFile(model).graph
            flops = one_run(converted, next(iter(evaluator.reference.samples))).flops
        except CastguardError as error:
            return {"failure": "invalid", "detail": str(error)}
        return judge(evaluator, converted, flops)


def _judge(evaluator: Evaluator, converted: gs.Graph, flops: Counter[str]) -> dict[str, Any]:
    check = Checker(evaluator).check(converted, evaluator.backends.simulate)
    if check.status != "ran":
        return {"failure": "invalid", "detail": check.detail}
    products = [n for n in walk.all_nodes(converted) if n.op in ops.PRODUCTS and n.name in flops]
    low = sum(
        flops[node.name]
        for node in products
        if fused_operands(node)[0].dtype in dtypes.LOW_PRECISION
    )
    total = sum(flops[node.name] for node in products)
    return {
        "passed": check.passed,
        "error": check.error,
        "share": low / total if total else None,
        "figures": check.sets[0].figures,
        "detail": check.detail,
    }


def _cell(row: dict[str, Any]) -> str:
    if "failure" in row:
        return str(row["failure"])
    parts = ["pass" if row["passed"] else "**fail**"]
    parts.append(error_text(row["error"]))
    if row["share"] is not None:
        parts.append(f"{math.floor(row['share'] * 100)}%")
    return ", ".join(parts) + (" (exit 1)" if row["status"] else "")


def tables(kept: Kept) -> dict[str, Table]:
    ours = grid(kept, {"default": "castguard's result"}, lambda r: "; ".join(r.get("figures", ())))
    return {"accuracy": grid(kept, TOOLS, _cell), "tasks": [row for row in ours if row[-1]]}


def _ships(row: dict[str, Any]) -> bool:
    return bool(row.get("passed")) and not row["status"]


def headline(kept: Kept) -> str | None:
    def passes(tool: str) -> Sequence[bool]:
        return [_ships(row) for key, row in kept.items() if key[1] == tool]

    if not passes("default"):
        return None
    counts = [f"{TOOLS[t]}: {sum(found)} of {len(found)}" for t in TOOLS if (found := passes(t))]
    low = sum(
        _ships(row) and (row["share"] or 0) >= 0.9
        for key, row in kept.items()
        if key[1] == "default"
    )
    return (
        "**Real models that still do their job** on unseen data, simulated and judged by "
        f"castguard's own default verdict. {'; '.join(counts)}. "
        f"{low} of castguard's passes have 90% or more of their FLOPs in FP16."
    )
