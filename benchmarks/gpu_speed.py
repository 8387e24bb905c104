"""The speed estimate beside latencies on an NVIDIA GPU. The kernels are PyTorch's, not TensorRT's.

A row is one graph at one batch size. Nearly all of its time is compilation on one core, so run many
rows at once. There are rows only where PyTorch sees a GPU.

The plans are the rules' alone, with --tf32. Inductor compiles each graph for one shape, with its
low-precision attentions fused, and it is replayed as a CUDA graph without transfers. A time is the
least of five medians, and the estimate is in brackets. cuBLAS accumulates in FP32.
"""

import importlib.util
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from filelock import FileLock

import castguard
from benchmarks.bench import Bench, Kept, Key, Table
from castguard.analysis.cost import roofline
from castguard.base.text import latency_text
from castguard.runtime.batching import Feed
from castguard.runtime.kernels import open_session
from models.zoo import ZOO, paths

# The slowest to compile first, so that rows that run side by side end together.
_MODELS = ("yolo", "ocr-rec", "ocr-det", "t5-small", "minilm", "whisper-tiny", "vad")
_BATCHES, _LOW, _ROUNDS = {"batch-1": 1, "batch-32": 32}, ("fp16", "bf16"), 5
# Compiling may make the error this many times larger, and TF32 may add this much.
_ERROR_GROWTH, _TF32_ERROR = 3, 0.02


def has_gpu() -> bool:
    """Asked in another process, since this one's size counts toward each timed command's."""
    question = [sys.executable, "-c", "import torch; exit(not torch.cuda.is_available())"]
    return bool(importlib.util.find_spec("torch")) and not subprocess.run(question).returncode


def rows(bench: Bench) -> list[Key]:
    return [
        (name, batch, precision)
        for name in (_MODELS if has_gpu() else ())
        for batch, size in _BATCHES.items()
        for precision in ("fp32", *_LOW)
        # A state's batch axis is not its first.
        if name in bench.models and (size == 1 or not ZOO[name].state)
    ]


def _first_sample(name: str) -> Feed:
    test = paths(name).test
    if test.is_dir():
        return dict(np.load(min(test.iterdir())))
    return {key: values[:1] for key, values in np.load(test).items()}


def _convert(
    path: Path, sample: Feed, feed: Feed, precision: str, gpu: str
) -> tuple[onnx.ModelProto | None, dict[str, Any]]:
    """By the rules alone, on the sample that is timed: only the estimate is on trial here."""
    known = roofline.find_gpu(gpu)
    with tempfile.TemporaryDirectory() as folder:
        result = castguard.run(
            path,
            [sample],
            folder,
            precision=precision,
            converter="builtin",
            backends=["simulate"],
            verify="final",
            probes=False,
            search_time=0,
            tf32=True,
            gpu=known.name if known else None,
            opt_shapes={key: list(x.shape) for key, x in feed.items() if x.ndim},
        )
        if result.model_path is None or (speed := result.report.speed) is None:
            return None, {"failure": "does not pass", "detail": result.report.verdict}
        estimate = speed.model_dump(mode="json", exclude={"choices"})
        share = result.report.low_precision_share
        return onnx.load(result.model_path), {"share": share, "estimate": estimate}


def _error(outputs: Feed, expected: Feed) -> float:
    """The worst relative L2 error. `expected` is of the one sample that a batch repeats."""
    errors = [
        np.linalg.norm(outputs[key] - x) / np.linalg.norm(np.broadcast_to(x, outputs[key].shape))
        for key, x in expected.items()
    ]
    return float(np.max(errors))


def measure(bench: Bench, key: Key, folder: Path) -> dict[str, Any]:
    import torch

    from benchmarks.torch_timing import Compiled, CudaGraph

    (name, batch, precision), gpu = key, torch.cuda.get_device_name()
    path, sample = paths(name).model, _first_sample(name)
    feed = {k: np.repeat(x, _BATCHES[batch], 0) if x.ndim else x for k, x in sample.items()}
    original = onnx.load(path)
    names = [each.name for each in original.graph.output]
    expected = dict(zip(names, open_session(original, 1).run(names, sample), strict=True))
    is_low = precision in _LOW
    model, row = _convert(path, sample, feed, precision, gpu) if is_low else (original, {})
    row |= {"gpu": gpu, "torch": str(torch.__version__)}
    if model is None:
        return row
    compiled = Compiled(model, feed)
    uses_tf32 = {precision: True} if is_low else {"fp32": False, "tf32": True}
    graphs = {kind: CudaGraph(compiled, tf32) for kind, tf32 in uses_tf32.items()}
    # One row is timed at a time. Those that compile use the GPU only in short bursts, which the
    # medians leave out: a lock that they shared would never be free.
    with FileLock(bench.out / "gpu-speed.lock"):
        times = {kind: [g.milliseconds() for _ in range(_ROUNDS)] for kind, g in graphs.items()}
    errors = {kind: _error(graph.outputs, expected) for kind, graph in graphs.items()}
    uncompiled = _error(compiled.uncompiled_outputs, expected)
    if not all(error <= _ERROR_GROWTH * uncompiled + _TF32_ERROR for error in errors.values()):
        row |= {"fault": True, "failure": "wrong outputs"}
    return row | {
        "milliseconds": times,
        "errors": errors | {"uncompiled": uncompiled},
        "fused_attentions": compiled.fused_attentions,
        "kernels": {kind: graph.kernels() for kind, graph in graphs.items()},
    }


def _time(kept: Kept, key: Key, kind: str) -> float | str:
    """Milliseconds, or why there are none."""
    row = kept.get(key, {"failure": "not run"})
    return str(row["failure"]) if "failure" in row else float(min(row["milliseconds"][kind]))


def _gain(kept: Kept, name: str, batch: str, low: str) -> tuple[float, float, float] | None:
    """The measured gain over FP32 with TF32, and the ends of the estimate."""
    before, after = _time(kept, (name, batch, "fp32"), "tf32"), _time(kept, (name, batch, low), low)
    if isinstance(before, str) or isinstance(after, str):
        return None
    least, most = kept[name, batch, low]["estimate"]["estimated_gain"]
    return before / after, least, most


def _cases(kept: Kept) -> list[tuple[str, str]]:
    ran = {key[:2] for key in kept}
    return [(name, batch) for name in ZOO for batch in _BATCHES if (name, batch) in ran]


def _cells(kept: Kept, name: str, batch: str) -> Iterator[str]:
    for kind in ("fp32", "tf32", *_LOW):
        time = _time(kept, (name, batch, kind if kind in _LOW else "fp32"), kind)
        yield time if isinstance(time, str) else latency_text(time)
    for low in _LOW:
        gain = _gain(kept, name, batch, low)
        yield "{:.2f} ({:.2f} to {:.2f})".format(*gain) if gain else ""


def tables(kept: Kept) -> dict[str, Table]:
    header = ["model", "batch", "FP32", "TF32", "FP16", "BF16", "FP16 over TF32", "BF16 over TF32"]
    body = [[name, str(_BATCHES[b]), *_cells(kept, name, b)] for name, b in _cases(kept)]
    return {"gpu-speed": [header, *body]}
