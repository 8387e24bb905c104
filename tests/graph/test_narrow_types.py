"""Weights in FP8 and 4-bit types."""

import ml_dtypes
import numpy as np
import onnx
import pytest
from onnx import numpy_helper

from castguard import InputError
from castguard.base import dtypes
from castguard.graph import model_file, walk
from castguard.graph.model_file import ModelFile
from castguard.graph.protobuf import export_without_weights
from castguard.graph.weights import weight_of
from castguard.runtime.session import Session, Stepper
from graphs import model_of

BITS = {ml_dtypes.int4: 4, ml_dtypes.uint4: 4, ml_dtypes.float8_e4m3fn: 8, ml_dtypes.float8_e5m2: 8}
# An odd count leaves half of the last byte empty.
VALUES = np.random.default_rng(0).integers(0, 8, (65, 63)).astype(np.float32)
TEXT = """(float[65,63] x) => (float[65,63] y) { w = DequantizeLinear(Q, scale) y = Add(x, w) }"""

each_type = pytest.mark.parametrize("dtype", BITS)


def quantized(dtype):
    return model_of(TEXT, opset=21, Q=VALUES.astype(dtype), scale=np.float32(0.5))


def test_each_type_has_its_bits():
    expected = BITS | {np.int8: 8, np.bool_: 8, ml_dtypes.bfloat16: 16, np.float32: 32}
    assert {kind: dtypes.bits(np.dtype(kind)) for kind in expected} == expected


@each_type
def test_a_narrow_weight_stays_out_of_the_protobuf(dtype):
    exported = export_without_weights(ModelFile(quantized(dtype)).graph)
    assert weight_of(exported.set_aside["Q"]).nbytes == np.ceil(VALUES.size * BITS[dtype] / 8)
    assert exported.model.ByteSize() < 1000


@each_type
@pytest.mark.parametrize("executor", [Session, Stepper])
def test_a_narrow_weight_reaches_the_runtime(dtype, executor):
    outputs = executor(ModelFile(quantized(dtype)).graph).run({"x": VALUES})
    np.testing.assert_array_equal(outputs["y"], 1.5 * VALUES)


@each_type
@pytest.mark.parametrize("files", [1, 2])
def test_a_narrow_weight_is_saved_packed(dtype, files, tmp_path, monkeypatch):
    if files == 2:
        monkeypatch.setattr(model_file, "SINGLE_FILE_BYTES", 0)
    path = tmp_path / "model.onnx"
    assert len(model_file.save_model(ModelFile(quantized(dtype)).graph, path)) == files
    stored = {tensor.name: tensor for tensor in onnx.load(path).graph.initializer}
    assert stored["Q"].raw_data == numpy_helper.from_array(VALUES.astype(dtype)).raw_data
    again = {each.name: each for each in walk.all_constants(ModelFile(path).graph)}
    np.testing.assert_array_equal(weight_of(again["Q"]).read().astype(np.float32), VALUES)


@each_type
def test_a_narrow_weight_that_is_cut_short_is_refused(dtype, tmp_path):
    model = quantized(dtype)
    (weight,) = (each for each in model.graph.initializer if each.name == "Q")
    weight.raw_data = weight.raw_data[:-1]
    onnx.save(model, tmp_path / "model.onnx")
    with pytest.raises(InputError, match="truncated"):
        ModelFile(tmp_path / "model.onnx")
