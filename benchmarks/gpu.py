"""The simulator beside real kernels on an NVIDIA GPU, without TensorRT.

Each model is converted with the simulator alone. The kernels are PyTorch's and WebGPU's. There are
rows only where PyTorch sees a GPU.

"gpu-products" multiplies random normal matrices in cuBLAS with an FP16 accumulator, and in the
simulator, against FP64. In "gpu-errors", a cell is the worst relative L2 error on four unseen
samples, simulated and then real. PyTorch runs the converted graph node by node, each in its own
type, with TF32 off. "FP16 sums" lets cuBLAS accumulate in FP16, and leaves convolutions alone.
"""

import os
import tempfile
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any, cast

import numpy as np
import onnx

from benchmarks import kernels
from benchmarks.bench import Bench, Kept, Key, Table
from benchmarks.gpu_speed import has_gpu
from castguard.analysis.cost.roofline import require_gpu
from castguard.base.options import Options, Precision
from castguard.base.text import error_text
from castguard.graph.model_file import ModelFile
from castguard.runtime.batching import Batching, Run
from castguard.runtime.simulate.simulator import Simulator
from castguard.targets.base import target_for
from castguard.verify.evaluator import open_evaluator
from models.zoo import paths

_MODELS = ("t5-small", "minilm", "whisper-tiny", "yolo", "ocr-det", "ocr-rec", "vad")
_SAMPLES, _SEARCH_SECONDS = 4, 60
# Matrix products, as rows, terms and columns. The last two invite cuBLAS to split the sums.
_PRODUCTS = (
    "48x512x2048",
    "384x768x768",
    "384x4096x768",
    "2048x2048x2048",
    "48x2048x512",
    "8x4096x64",
)


def rows(bench: Bench) -> list[Key]:
    names = [name for name in _MODELS if name in bench.models]
    models = [(name, kind) for name in names for kind in ("fp16", "bf16", "webgpu")]
    return [*models, *((shape, "product") for shape in _PRODUCTS)] if has_gpu() else []


def errors(name: str, precision: str, scratch: Path, device: str = "cuda") -> dict[str, Any]:
    """Run the default plan with each accumulator, in the simulator and in PyTorch."""
    from benchmarks.torch_graph import TorchGraph
    from benchmarks.torch_timing import choose_arithmetic

    files, low = paths(name), cast(Precision, precision)
    result = kernels.convert(name, scratch, precision=low, search_time=_SEARCH_SECONDS)
    if result.model_path is None:
        return {"failure": "the conversion does not pass", "detail": result.report.verdict}
    original, converted = ModelFile(files.model).graph, ModelFile(result.model_path).graph
    target = target_for(Options(precision=low, backends=["simulate"], state_steps=1))
    with open_evaluator(original, files.test, target, scratch) as evaluator:
        data, comparator = evaluator.reference.eval_sets[0], evaluator.comparator
        data = replace(data.subset(data.indices[:_SAMPLES]), batching=Batching())

        def judged(run: Run) -> dict[str, Any]:
            verdict = comparator.compare(data, run)
            return {"error": verdict.error, "passed": verdict.passed, "detail": verdict.worst.text}

        row: dict[str, Any] = {"share": result.report.low_precision_share}
        for sums, simulator in {"fp32": Simulator(), "fp16": evaluator.simulator}.items():
            if sums in ("fp32", precision):
                choose_arithmetic(adds_in_fp16=sums == "fp16")
                real = TorchGraph(onnx.load(result.model_path), device).run
                row[sums] = {
                    "simulated": judged(simulator.load(converted).run),
                    "real": judged(real),
                }
    return row


def product(shape: str, block: int, device: str = "cuda") -> dict[str, float]:
    """Multiply random matrices with an FP16 accumulator, in the simulator and in cuBLAS."""
    import torch

    from benchmarks.torch_timing import choose_arithmetic
    from castguard.runtime.simulate.block_sums import add_products

    (height, terms, width), random = map(int, shape.split("x")), np.random.default_rng(0)
    a, b = (random.standard_normal(s).astype(np.float16) for s in ((height, terms), (terms, width)))
    choose_arithmetic(adds_in_fp16=True)
    real = (torch.tensor(a, device=device) @ torch.tensor(b, device=device)).cpu().numpy()
    simulated, exact = np.zeros(real.shape, np.float32), a.astype(float) @ b.astype(float)
    add_products(simulated, a.astype(np.float32), b.astype(np.float32), block)
    found = {"simulated": simulated, "real": real}
    row = {k: float(np.linalg.norm(x - exact) / np.linalg.norm(exact)) for k, x in found.items()}
    return row | {"block": block, "same": float(np.mean(simulated == real))}


def measure(bench: Bench, key: Key, folder: Path) -> dict[str, Any]:
    import torch

    (name, kind), gpu = key, torch.cuda.get_device_name()
    # After `make webgpu`, make names the software adapter as Vulkan's only one.
    if "lvp_icd" in os.environ.get("VK_DRIVER_FILES", ""):
        del os.environ["VK_DRIVER_FILES"]
    with tempfile.TemporaryDirectory() as path:
        if kind == "product":
            row: dict[str, Any] = product(name, require_gpu(gpu).block)
        elif kind == "webgpu":
            row = kernels.compare(name, Path(path), _SAMPLES)
        else:
            row = errors(name, kind, Path(path))
    return row | {"gpu": gpu, "torch": str(torch.__version__)}


def _pair(simulated: float, real: dict[str, Any]) -> str:
    text = f"{error_text(simulated)}, {error_text(real['error'])}"
    return text if real["passed"] else f"{text} **fail**"


def _error_cells(kept: Kept, name: str) -> Iterator[str]:
    for kind, sums in (("fp16", "fp32"), ("fp16", "fp16"), ("bf16", "fp32"), ("webgpu", None)):
        row = kept.get((name, kind), {"failure": "not run"})
        if "failure" in row:
            yield row["failure"]
        elif sums:
            yield _pair(row[sums]["simulated"]["error"], row[sums]["real"])
        else:
            yield _pair(row["simulated"], row)


def tables(kept: Kept) -> dict[str, Table]:
    ran = {name for name, _ in kept}
    models = [["model", "FP16, FP32 sums", "FP16, FP16 sums", "BF16", "WebGPU"]]
    models += [[name, *_error_cells(kept, name)] for name in _MODELS if name in ran]
    products = [["rows, terms, columns", "block", "simulated", "cuBLAS", "identical elements"]]
    for shape in (each for each in _PRODUCTS if each in ran):
        row = kept[shape, "product"]
        found = error_text(row["simulated"]), error_text(row["real"])
        products.append([shape.replace("x", ", "), str(row["block"]), *found, f"{row['same']:.1%}"])
    return {"gpu-errors": models, "gpu-products": products}
