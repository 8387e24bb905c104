"""INT8 from castguard, ModelOpt and ONNX Runtime, judged on unseen data by the simulator.

Some rows take one of castguard's methods away, with no search, to show what it is worth.
"""

import contextlib
import math
import sys
import tempfile
from collections import Counter
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import onnx_graphsurgeon as gs

import castguard
from benchmarks.accuracy import on_unseen_data
from benchmarks.bench import Bench, Kept, Key, Table, grid
from benchmarks.usage import compile_castguard, usage_of
from castguard.commands.output import MODEL, REJECTED_MODEL
from castguard.graph import ops, walk
from castguard.graph.products import dequantized_from
from castguard.planning.quantize import calibration
from castguard.transforms import qdq
from castguard.transforms.qdq import Layer
from castguard.verify.evaluator import Evaluator, default_limits
from models.zoo import paths

_TOOLS = {"castguard": "castguard", "modelopt-int8": "ModelOpt", "ort-int8": "ONNX Runtime"}
_METHODS = {
    "all": "all methods",
    "no-centring": "without centring",
    "no-smoothing": "without smoothing",
    "no-bias": "without bias correction",
    "no-widening": "without widened ranges",
}
_FOR_METHODS = ("minilm", "resnet-50", "vit", "yolo", "ocr-det", "ocr-rec")
_THROUGH = ops.CASTS | ops.REARRANGING


def rows(bench: Bench) -> list[Key]:
    methods = [(name, each) for name in bench.models if name in _FOR_METHODS for each in _METHODS]
    return [*((name, tool) for name in bench.models for tool in _TOOLS), *methods]


def measure(bench: Bench, key: Key, folder: Path) -> dict[str, Any]:
    (name, tool), out, log = key, folder / "out", folder / "log.txt"
    files, row = paths(name), dict[str, Any]()
    if tool in _METHODS:
        with _without(tool):
            quick: Any = {"backends": ["simulate"], "search_time": 0, "probes": False}
            castguard.run(files.model, files.calib, out, quantize="int8", stress="off", **quick)
    elif tool == "castguard":
        compile_castguard()
        run = ["castguard", "run", files.model, "--calib", files.calib, "--quantize", "int8"]
        command = [sys.executable, "-m", *map(str, run), "-o", str(out)]
        row = usage_of(command, log, bench.timeout, out / "report.json")
        row |= {} if "failure" in row else _engine(castguard.load_report(out / "report.json"))
    else:
        out.mkdir()
        run = ["benchmarks.peers", tool, files.model, files.calib, out / MODEL]
        row = usage_of([sys.executable, "-m", *map(str, run)], log, bench.timeout)
    model = next((out / each for each in (MODEL, REJECTED_MODEL) if (out / each).exists()), None)
    if "failure" in row or model is None:
        return {"failure": "fails"} | row
    with tempfile.TemporaryDirectory() as scratch:
        return row | on_unseen_data(name, model, Path(scratch), _judge)


def _without(method: str) -> contextlib.AbstractContextManager[Any]:
    correction = qdq._bias_correction

    def uncorrected(layer: Any, exact: Any, rounded: Any, vectors: Any) -> Any:
        return correction(layer, rounded, rounded, vectors)

    patches: dict[str, Any] = {
        "no-centring": mock.patch.object(Layer, "pads", None),
        "no-smoothing": mock.patch.object(calibration, "_factors", lambda x, *_: np.ones_like(x)),
        "no-bias": mock.patch.object(qdq, "_bias_correction", uncorrected),
        "no-widening": mock.patch.object(calibration, "_widened", lambda *ends: ends[:2]),
    }
    context: contextlib.AbstractContextManager[Any] = patches.get(method, contextlib.nullcontext())
    return context


def _engine(report: castguard.Report) -> dict[str, Any]:
    if (speed := report.speed) is None or speed.quantization_gain is None:
        return {}
    rtx, engine = speed.rtx_quantization_gain, speed.engine
    return {
        "gain": sum(speed.quantization_gain) / 2,
        "rtx_gain": rtx and sum(rtx) / 2,
        "attentions": [engine.fused_attentions, engine.attentions],
    }


def _judge(evaluator: Evaluator, graph: gs.Graph, flops: Counter[str]) -> dict[str, Any]:
    comparator = evaluator.comparator_with(default_limits("fp16", is_quantized=True))
    found = evaluator.evaluate(graph, comparator=comparator)
    if found.worst is None:
        return {"failure": "invalid", "detail": found.detail}
    heavy = (node for node in walk.all_nodes(graph) if node.name in flops)
    narrow = (n for n in heavy if all(dequantized_from(t, _THROUGH) for t in n.inputs[:2]))
    share = sum(flops[node.name] for node in narrow) / (flops.total() or 1)
    return {"ratio": found.budget_ratio, "share": share, "detail": found.worst.detail}


def _ratio(row: dict[str, Any]) -> str:
    if "failure" in row:
        return str(row["failure"])
    text = f"{row['ratio']:.2f}" if row["ratio"] < 100 else "broken"
    return text if row["ratio"] <= 1 else f"**{text}**"


def _cell(row: dict[str, Any]) -> str:
    if "failure" in row:
        return _ratio(row)
    text = f"{math.floor(row['share'] * 100)}%, {_ratio(row)}, {row['seconds']:.0f} s"
    return text + " (exit 1)" * bool(row["status"])


def tables(kept: Kept) -> dict[str, Table]:
    ours = {
        name: row for (name, tool), row in kept.items() if tool == "castguard" and "gain" in row
    }
    gaining = {key: row for key, row in kept.items() if key[0] in ours}
    engines = [["model", "on unseen data", "over FP16", "with RTX's kernels", "attentions fused"]]
    for name, *_ in grid(gaining, _TOOLS, _cell)[1:]:
        row, (fused, attentions) = ours[name], ours[name]["attentions"]
        gains = (f"{x:.2f}" if x else "not built" for x in (row["gain"], row["rtx_gain"]))
        figure = row["detail"].partition(" (")[0]
        engines.append([name, figure, *gains, f"{fused} of {attentions}" if attentions else ""])
    return {
        "quantize": grid(gaining, _TOOLS, _cell),
        "quantize-engines": engines,
        "quantize-methods": grid(kept, _METHODS, _ratio),
    }
