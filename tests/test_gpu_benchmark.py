"""The GPU benchmark: its tables from made-up rows, and its measurements on the CPU."""

from types import SimpleNamespace

import numpy as np
import onnx
import pytest

from benchmarks import gpu, kernels
from graphs import model_of, rows


def test_tables_show_failures():
    good, bad = {"error": 1e-3, "passed": True}, {"error": 2e-2, "passed": False}
    sound, unsound = ({"simulated": good, "real": real} for real in (good, bad))
    measured = {
        ("yolo", "fp16"): {"fp32": sound, "fp16": unsound},
        ("yolo", "bf16"): {"failure": "the conversion does not pass"},
        ("yolo", "webgpu"): {"simulated": 5e-3} | good,
        ("vad", "bf16"): {"fp32": sound},
        ("8x4096x64", "product"): {"simulated": 2e-3, "real": 1e-3, "block": 8, "same": 0.25},
    }
    kept = {key: row | {"gpu": "NVIDIA L4"} for key, row in measured.items()}
    errors, products = gpu.tables(kept).values()
    assert errors[1:] == [
        ["yolo", "1.0e-03, 1.0e-03", "1.0e-03, 2.0e-02 **fail**", "the conversion does not pass",
         "5.0e-03, 1.0e-03"],
        ["vad", "not run", "not run", "1.0e-03, 1.0e-03", "not run"],
    ]  # fmt: skip
    assert products[1:] == [["8, 4096, 64", "8", "2.0e-03", "1.0e-03", "25.0%"]]


@pytest.mark.needs("torch")
def test_each_accumulator_is_simulated_apart(monkeypatch, tmp_path):
    data = tmp_path / "data.npz"
    files = SimpleNamespace(model=tmp_path / "model.onnx", calib=data, test=data)
    text = "(float[N,512] x) => (float[N,64] y) { y = MatMul(x, W) }"
    onnx.save(model_of(text, W=rows(1, 0.3, (512, 64))), files.model)
    np.savez(data, x=rows(shape=(4, 512)))
    for module in (gpu, kernels):
        monkeypatch.setattr(module, "paths", lambda name: files)
    row = gpu.errors("yolo", "fp16", tmp_path, "cpu")
    once, in_blocks = (row[sums]["simulated"]["error"] for sums in ("fp32", "fp16"))
    assert in_blocks > 2 * once
    # The CPU accumulates in FP32.
    assert row["fp32"]["real"]["error"] == pytest.approx(once, rel=0.2)


@pytest.mark.needs("torch")
def test_a_product_of_one_block_is_rounded_once():
    assert gpu.product("8x16x64", 16, "cpu")["same"] > 0.99
    assert gpu.product("8x1024x64", 16, "cpu")["same"] < 0.5
