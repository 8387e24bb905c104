"""The simulator's two predictions beside real kernels, for each model of the zoo.

Each model is converted with the simulator alone, so no plan is fitted to the real backend. As in
any run on that backend, an op whose low-precision kernel is known to be broken there stays in FP32.
"""

import tempfile
from pathlib import Path
from typing import Any

import castguard
from benchmarks.bench import Bench, Kept, Key, Table
from castguard.base.options import Options
from castguard.base.text import error_text
from castguard.graph import walk
from castguard.graph.model_file import ModelFile
from castguard.targets.base import target_for
from castguard.verify.evaluator import open_evaluator
from models.zoo import CORE, paths

_BACKEND, _SAMPLES = "ort-webgpu", 2


def compare(name: str, scratch: Path, samples: int = _SAMPLES) -> dict[str, Any]:
    files, target = paths(name), target_for(Options(backends=[_BACKEND], state_steps=1))
    original = ModelFile(files.model).graph
    broken = [n for n in walk.all_nodes(original) if target.unsupported_reason(n, original.opset)]
    result = castguard.run(
        files.model,
        files.calib,
        scratch / "out",
        converter="builtin",
        backends=["simulate"],
        exclude_op=sorted({each.op for each in broken}),
        verify="final",
        probes=False,
    )
    if result.model_path is None:
        return {"failure": "the conversion does not pass", "detail": result.report.verdict}
    converted = ModelFile(result.model_path).graph
    with open_evaluator(original, files.test, target, scratch) as evaluator:
        sets = evaluator.reference.eval_sets
        sets[0] = sets[0].subset(sets[0].indices[:samples])
        found = evaluator.evaluate(converted, None, evaluator.backends.real[0])
        if found.is_refused:
            return {"failure": "does not run", "detail": found.detail}
        plain, real = evaluator.evaluate(converted).error, found.error
        prediction = evaluator.evaluate_fp16_accumulation(converted, 0)
    pessimistic = prediction.error if prediction.verdicts else plain
    passed = all(verdict.passed for verdict in found.verdicts)
    detail = max(found.verdicts, key=lambda verdict: verdict.budget_ratio).worst.text
    return {"errors": [plain, pessimistic, real], "passed": passed, "detail": detail}


def rows(bench: Bench) -> list[Key]:
    return [(name,) for name in CORE if name in bench.models]


def measure(bench: Bench, key: Key, folder: Path) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as scratch:
        return compare(key[0], Path(scratch))


def _cells(row: dict[str, Any]) -> list[str]:
    if "failure" in row:
        return ["", "", "", "", row["failure"]]
    _, pessimistic, real = row["errors"]
    ratio = f"{pessimistic / real:.2f}" if real else ""
    return [*map(error_text, row["errors"]), ratio, "pass" if row["passed"] else "**fail**"]


def tables(kept: Kept) -> dict[str, Table]:
    header = ["model", "simulated", "pessimistic", "WebGPU", "ratio", "verdict on WebGPU"]
    return {"kernels": [header, *([n, *_cells(kept[n,])] for n in CORE if (n,) in kept)]}


def headline(kept: Kept) -> str:
    passed = sum(bool(row.get("passed")) for row in kept.values())
    return (
        f"**On real FP16 kernels** (WebGPU on a software adapter, {_SAMPLES} unseen samples), "
        f"{passed} of {len(kept)} models pass with a plan that was fitted to the simulator alone."
    )
