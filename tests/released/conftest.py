"""What the manual of release be0b9f2 shows. These tests use nothing else, and pass on it too."""

from pathlib import Path

import numpy as np
import onnx
import onnx.parser
import pytest

MODEL = """<ir_version: 9, opset_import: ["": 19]> graph (float[N,32] x) => (float[N,32] y) {
    [first] h = MatMul(x, W) [act] a = Relu(h) [drop] d = Dropout(a) [second] y = MatMul(d, V) }"""
WRAPPING = """<ir_version: 9, opset_import: ["": 19]> graph (int64[N] ids) => (int8[N] y) {
    [narrow] y = Cast<to=3>(ids) }"""


def linear(dtype):
    model, random = onnx.parser.parse_model(MODEL), np.random.default_rng(0)
    for name in "WV":
        values = (random.standard_normal((32, 32)) / 6).astype(dtype)
        model.graph.initializer.append(onnx.numpy_helper.from_array(values, name))
    return model


def in_fp16():
    """As another converter would give it, with FP16 inputs and outputs."""
    model = linear(np.float16)
    for end in (*model.graph.input, *model.graph.output):
        end.type.tensor_type.elem_type = onnx.TensorProto.FLOAT16
    return model


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(linear(np.float32), "model.onnx")
    onnx.save(in_fp16(), "fp16.onnx")
    onnx.save(onnx.parser.parse_model(WRAPPING), "wrapping.onnx")
    w, v = map(onnx.numpy_helper.to_array, linear(np.float32).graph.initializer)
    calib, unseen = np.random.default_rng(1).standard_normal((2, 6, 32)).astype(np.float32)
    np.savez("calib.npz", x=calib)
    np.savez("unseen.npz", x=unseen)
    np.savez("expected.npz", y=np.maximum(calib @ w, 0) @ v)
    np.savez("ids.npz", ids=np.array([1, 2, 50, 60]))
    np.savez("large_ids.npz", ids=np.array([1, 300]))
    Path("checks.py").write_text("def is_close(a, b):\n    return abs(a - b).max() < 0.5\n")
