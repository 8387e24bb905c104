"""The simulator and the speed estimate beside real kernels on an NVIDIA GPU, without TensorRT.

Each model is converted with the simulator alone. The kernels are PyTorch's and WebGPU's. There are
rows only where PyTorch sees a GPU.
"""

import fcntl
import importlib.util
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import onnx

import castguard
from benchmarks import kernels
from benchmarks.bench import Bench, Kept, Key, Table, measure_row
from castguard.analysis.cost import roofline
from castguard.base.options import Options
from castguard.base.text import error_text, latency_text, percent
from castguard.graph.model_file import ModelFile
from castguard.runtime.batching import Batching, Feed
from castguard.targets.base import target_for
from castguard.verify.evaluator import open_evaluator
from models.zoo import ZOO, paths

_MODELS = ("t5-small", "minilm", "whisper-tiny", "yolo", "ocr-det", "ocr-rec", "vad")
_SAMPLES, _SEARCH_SECONDS, _BATCHES = 4, 60, {"batch-1": 1, "batch-32": 32}
# Each converted graph that is timed, and what it is compared with.
_GAINS = (("fp16", "fp32"), ("bf16", "fp32"), ("fp16", "tf32"))


def _has_gpu() -> bool:
    """Asked in another process, since this one's size counts toward each timed command's."""
    question = [sys.executable, "-c", "import torch; exit(not torch.cuda.is_available())"]
    return bool(importlib.util.find_spec("torch")) and not subprocess.run(question).returncode


def rows(bench: Bench) -> list[Key]:
    names = [name for name in _MODELS if name in bench.models] if _has_gpu() else []
    kinds = ("fp16", "bf16", "webgpu", *_BATCHES)
    # A state's batch axis is not its first.
    return [(n, kind) for n in names for kind in kinds if kind != "batch-32" or not ZOO[n].state]


@contextmanager
def _using_gpu(bench: Bench, alone: bool = False) -> Iterator[None]:
    """Rows can run at once, but none uses the GPU while another is timed."""
    with (bench.out / "gpu.lock").open("w") as file:
        fcntl.flock(file, fcntl.LOCK_EX if alone else fcntl.LOCK_SH)
        yield


def _convert(name: str, folder: Path, **options: Any) -> castguard.Result:
    files = paths(name)
    quick: dict[str, Any] = {"converter": "builtin", "backends": ["simulate"], "verify": "final"}
    return castguard.run(files.model, files.calib, folder, probes=False, **quick, **options)


def errors(name: str, precision: str, scratch: Path, device: str = "cuda") -> dict[str, Any]:
    from benchmarks.torch_graph import TorchGraph
    from benchmarks.torch_timing import choose_arithmetic

    files, result = (
        paths(name),
        _convert(name, scratch / "out", precision=precision, search_time=_SEARCH_SECONDS),
    )
    if result.model_path is None:
        return {"failure": "the conversion does not pass", "detail": result.report.verdict}
    original, converted = ModelFile(files.model).graph, ModelFile(result.model_path).graph
    chosen: dict[str, Any] = {"precision": precision}
    target = target_for(Options(backends=["simulate"], state_steps=1, **chosen))
    with open_evaluator(original, files.test, target, scratch) as evaluator:
        sets = evaluator.reference.eval_sets
        sets[0] = sets[0].subset(sets[0].indices[:_SAMPLES])

        def real(model: Path, adds_in_fp16: bool = False) -> dict[str, Any]:
            choose_arithmetic(adds_in_fp16=adds_in_fp16)
            run = TorchGraph(onnx.load(model), device).run
            verdict = evaluator.comparator.compare(replace(sets[0], batching=Batching()), run)
            return {"error": verdict.error, "passed": verdict.passed, "detail": verdict.worst.text}

        simulated = evaluator.evaluate(converted, sets[:1]).verdicts[0]
        row = {
            "share": result.report.low_precision_share,
            "simulated": {"error": simulated.error, "passed": simulated.passed},
            "fp32": real(files.model),
            "real": real(result.model_path),
        }
        if precision == "fp16":
            prediction = evaluator.evaluate_fp16_accumulation(converted, 0)
            row["pessimistic"] = max(
                simulated.error, prediction.error if prediction.verdicts else 0
            )
            row["fp16_sums"] = real(result.model_path, adds_in_fp16=True)
    return row


def batch_of(name: str, size: int) -> Feed:
    """The first unseen sample, repeated."""
    test = paths(name).test
    if test.is_dir():
        sample = dict(np.load(min(test.iterdir())))
    else:
        sample = {key: values[:1] for key, values in np.load(test).items()}
    return {key: np.repeat(x, size, 0) if x.ndim else x for key, x in sample.items()}


def _speeds(bench: Bench, name: str, batch: int, gpu: str, scratch: Path) -> dict[str, Any]:
    from benchmarks.torch_timing import Replay

    feed, estimates = batch_of(name, batch), {}
    shapes = {key: list(x.shape) for key, x in feed.items() if x.ndim}
    known = roofline.find_gpu(gpu)
    options = {"gpu": known.name if known else None, "opt_shapes": shapes}
    models = dict.fromkeys(("fp32", "tf32"), paths(name).model)
    for low, base in _GAINS:
        if "failure" in measure_row(bench, "gpu", (name, low)):
            continue
        plan, tf32 = bench.folder("gpu", (name, low)) / "plan.json", base == "tf32"
        result = _convert(
            name, scratch / (low + base), precision=low, plan=plan, tf32=tf32, **options
        )
        if result.model_path and result.report.speed:
            estimates[f"{low}/{base}"] = result.report.speed.model_dump(exclude={"choices"})
            models[f"{low}/{base}"] = result.model_path
    with _using_gpu(bench):
        replays = {k: Replay(onnx.load(path), feed, "tf32" in k) for k, path in models.items()}
    with _using_gpu(bench, alone=True):
        times = {kind: [replay.milliseconds()] for kind, replay in replays.items()}
        # A second round shows the noise.
        for kind, replay in replays.items():
            times[kind].append(replay.milliseconds())
        ran = {kind: replay.kernels() for kind, replay in replays.items()}
    apart = {
        kind: max(
            float(np.linalg.norm(replay.outputs[key] - x) / np.linalg.norm(x))
            for key, x in replays["fp32"].outputs.items()
        )
        for kind, replay in replays.items()
    }
    return {"estimates": estimates, "milliseconds": times, "kernels": ran, "errors": apart}


def measure(bench: Bench, key: Key, folder: Path) -> dict[str, Any]:
    import torch

    (name, kind), gpu = key, torch.cuda.get_device_name()
    # After `make webgpu`, make names the software adapter as Vulkan's only one.
    if "lvp_icd" in os.environ.get("VK_DRIVER_FILES", ""):
        del os.environ["VK_DRIVER_FILES"]
    with tempfile.TemporaryDirectory() as path:
        if kind in _BATCHES:
            row = _speeds(bench, name, _BATCHES[kind], gpu, Path(path))
        elif kind == "webgpu":
            with _using_gpu(bench):
                row = kernels.compare(name, Path(path), _SAMPLES)
        else:
            with _using_gpu(bench):
                row = errors(name, kind, Path(path))
            # The timed rows replay it.
            if (plan := Path(path, "out", "plan.json")).exists():
                shutil.copy(plan, folder)
    return row | {"gpu": gpu, "torch": str(torch.__version__)}


def _judged(found: dict[str, Any]) -> str:
    return error_text(found["error"]) + ("" if found["passed"] else " **fail**")


def _error_cells(kept: Kept, name: str, precision: str) -> list[str]:
    if "failure" in (row := kept[name, precision]):
        return [row["failure"], *[""] * 5]
    cells = [percent(row["share"]), _judged(row["simulated"]), _judged(row["real"])]
    if precision != "fp16":
        return [*cells, "", "", ""]
    webgpu = kept.get((name, "webgpu"), {"failure": "not run"})
    return [
        *cells,
        error_text(row["pessimistic"]),
        _judged(row["fp16_sums"]),
        webgpu.get("failure") or _judged(webgpu | {"error": webgpu["errors"][-1]}),
    ]


def _gain(row: dict[str, Any], low: str, base: str) -> tuple[float, float, float] | None:
    """The measured gain, and the ends of the estimate."""
    if (estimate := row["estimates"].get(kind := f"{low}/{base}")) is None:
        return None
    least, most = estimate["estimated_gain"]
    return min(row["milliseconds"][base]) / min(row["milliseconds"][kind]), least, most


def _gain_text(gain: tuple[float, float, float] | None) -> str:
    return "{:.2f} ({:.2f} to {:.2f})".format(*gain) if gain else ""


def tables(kept: Kept) -> dict[str, Table]:
    by_torch = ["model", "type", "FLOPs in it", "simulated", "PyTorch"]
    accuracy = [[*by_torch, "pessimistic", "PyTorch, FP16 sums", "WebGPU"]]
    speed = [["model", "batch", "FP32", *(f"{a.upper()} over {b.upper()}" for a, b in _GAINS)]]
    for name in _MODELS:
        for low in ("fp16", "bf16"):
            if (name, low) in kept:
                accuracy.append([name, low.upper(), *_error_cells(kept, name, low)])
        for kind, batch in _BATCHES.items():
            if row := kept.get((name, kind)):
                gains = (_gain_text(_gain(row, *pair)) for pair in _GAINS)
                speed.append(
                    [name, str(batch), latency_text(min(row["milliseconds"]["fp32"])), *gains]
                )
    return {"gpu-errors": accuracy, "gpu-speed": speed}


def headline(kept: Kept) -> str:
    runs = [row["real"]["passed"] for row in kept.values() if "real" in row]
    timed = [row for (_, kind), row in kept.items() if kind in _BATCHES]
    gains = [gain for row in timed for pair in _GAINS if (gain := _gain(row, *pair))]
    below = sum(measured < least for measured, least, _ in gains)
    above = sum(measured > most for measured, _, most in gains)
    gpus = " and ".join(sorted({row["gpu"] for row in kept.values()}))
    return (
        f"**On an {gpus}**, with PyTorch's kernels and not TensorRT's, {sum(runs)} of {len(runs)} "
        f"FP16 and BF16 conversions pass on {_SAMPLES} unseen samples. Of {len(gains)} measured "
        f"speed-ups, {below} are below the estimated range and {above} above it."
    )
