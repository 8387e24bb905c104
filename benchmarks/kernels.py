"""The simulator beside WebGPU's real kernels, for each core model of the zoo.

Each model is converted for `--target webgpu` with the simulator alone, as on a machine without an
adapter. So no plan is fitted to the real backend.
"""

import tempfile
from pathlib import Path
from typing import Any

import castguard
from benchmarks.bench import Bench, Kept, Key, Table
from castguard.base.options import Options
from castguard.base.text import error_text, percent
from castguard.graph.model_file import ModelFile
from castguard.targets.base import target_for
from castguard.verify.evaluator import open_evaluator
from models.zoo import CORE, paths

_BACKEND, _SAMPLES = "ort-webgpu", 2


def convert(name: str, scratch: Path, **options: Any) -> castguard.Result:
    """Convert a model of the zoo with the simulator alone, so that no real kernel fits its plan."""
    files = paths(name)
    quick: dict[str, Any] = {"converter": "builtin", "backends": ["simulate"], "verify": "final"}
    return castguard.run(
        files.model, files.calib, scratch / "out", probes=False, **quick, **options
    )


def compare(name: str, scratch: Path, samples: int = _SAMPLES) -> dict[str, Any]:
    files, result = paths(name), convert(name, scratch, target="webgpu")
    if result.model_path is None:
        return {"failure": "the conversion does not pass", "detail": result.report.verdict}
    original, converted = ModelFile(files.model).graph, ModelFile(result.model_path).graph
    target = target_for(Options(target="webgpu", backends=[_BACKEND], state_steps=1))
    with open_evaluator(original, files.test, target, scratch) as evaluator:
        sets = evaluator.reference.eval_sets
        sets[0] = sets[0].subset(sets[0].indices[:samples])
        found = evaluator.evaluate(converted, None, evaluator.backends.real[0])
        if found.is_refused:
            return {"failure": "does not run", "detail": found.detail}
        simulated = evaluator.evaluate(converted).error
    return {
        "share": result.report.low_precision_share,
        "simulated": simulated,
        "error": found.error,
        "passed": all(verdict.passed for verdict in found.verdicts),
        "detail": found.worst and found.worst.text,
    }


def rows(bench: Bench) -> list[Key]:
    return [(name,) for name in CORE if name in bench.models]


def measure(bench: Bench, key: Key, folder: Path) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as scratch:
        return compare(key[0], Path(scratch))


def _cells(row: dict[str, Any]) -> list[str]:
    if "failure" in row:
        return ["", "", "", "", row["failure"]]
    errors = row["simulated"], row["error"]
    ratio = f"{errors[0] / errors[1]:.2f}" if errors[1] else ""
    verdict = "pass" if row["passed"] else "**fail**"
    return [percent(row["share"]), *map(error_text, errors), ratio, verdict]


def tables(kept: Kept) -> dict[str, Table]:
    header = ["model", "FLOPs in FP16", "simulated", "WebGPU", "ratio", "verdict on WebGPU"]
    return {"kernels": [header, *([n, *_cells(kept[n,])] for n in CORE if (n,) in kept)]}
