"""The GPU speed benchmark, with a stand-in for the compiler and the GPU."""

import pickle
from types import SimpleNamespace

import numpy as np
import onnx
import pytest

from benchmarks import gpu_speed
from benchmarks.bench import Bench, measure_row
from graphs import model_of, rows

MODEL = model_of("(float[N,8] x) => (float[N,8] y) { y = MatMul(x, W) }", W=rows(1, 0.3, (8, 8)))


def test_the_table_shows_failures_and_misses():
    estimate = {"estimate": {"estimated_gain": [2, 3]}}
    measured = {
        ("batch-1", "fp32"): {"milliseconds": {"fp32": [6, 5], "tf32": [3, 4]}},
        ("batch-1", "fp16"): {"milliseconds": {"fp16": [2]}} | estimate,
        ("batch-1", "bf16"): {"milliseconds": {"bf16": [1]}, "failure": "wrong outputs"} | estimate,
        ("batch-32", "fp16"): {"milliseconds": {"fp16": [7]}} | estimate,
    }
    kept = {("yolo", *key): row | {"gpu": "NVIDIA L4"} for key, row in measured.items()}
    assert gpu_speed.tables(kept)["gpu-speed"][1:] == [
        ["yolo", "1", "5 ms", "3 ms", "2 ms", "wrong outputs", "1.50 (2.00 to 3.00)", ""],
        ["yolo", "32", "not run", "not run", "7 ms", "not run", "", ""],
    ]


def test_a_model_with_a_state_has_no_batch(monkeypatch):
    monkeypatch.setattr(gpu_speed, "has_gpu", lambda: True)
    cases = {key[:2] for key in gpu_speed.rows(Bench(models=["vad", "yolo", "vit"]))}
    assert cases == {("vad", "batch-1"), ("yolo", "batch-1"), ("yolo", "batch-32")}


@pytest.mark.needs("torch")
@pytest.mark.parametrize(
    ("precision", "factor", "kinds"),
    [("fp32", 1, ["fp32", "tf32"]), ("bf16", 1, ["bf16"]), ("fp16", np.nan, ["fp16"])],
)
def test_a_row_is_a_fault_only_if_compiling_spoils_its_outputs(
    monkeypatch, tmp_path, precision, factor, kinds
):
    from benchmarks import torch_timing

    def compile_(module, inputs, options):
        return lambda *xs: [y * factor for y in module(*xs)]

    def cuda_graph(compiled, tf32):
        outputs = compiled.runner.arrays(compiled())
        return SimpleNamespace(outputs=outputs, milliseconds=lambda: 1.0, kernels=dict)

    files = SimpleNamespace(model=tmp_path / "model.onnx", test=tmp_path / "test.npz")
    onnx.save(MODEL, files.model)
    np.savez(files.test, x=rows(shape=(2, 8)))
    on_the_cpu = torch_timing.Compiled
    monkeypatch.setattr(gpu_speed, "paths", lambda name: files)
    monkeypatch.setattr("torch.cuda.get_device_name", lambda: "NVIDIA H200")
    monkeypatch.setattr("torch._inductor.compile", compile_)
    monkeypatch.setattr(torch_timing, "Compiled", lambda *given: on_the_cpu(*given, "cpu"))
    monkeypatch.setattr(torch_timing, "CudaGraph", cuda_graph)
    row = measure_row(Bench(tmp_path), "gpu-speed", ("yolo", "batch-32", precision))
    assert list(row["milliseconds"]) == kinds and row.get("fault", False) == (factor != 1)
    if precision != "fp32":
        assert (row["estimate"]["gpu"], row["estimate"]["shapes"]) == ("H200", {"x": [32, 8]})


@pytest.mark.needs("torch")
def test_the_compilers_failure_can_leave_the_process(monkeypatch):
    from benchmarks.torch_timing import Compiled

    def compile_(*_):
        raise ValueError("no kernel", pickle)

    monkeypatch.setattr("torch._inductor.compile", compile_)
    with pytest.raises(RuntimeError, match="no kernel") as raised:
        Compiled(MODEL, {"x": rows(shape=(2, 8))}, "cpu")
    assert raised.value.__context__ is None and pickle.dumps(raised.value)
