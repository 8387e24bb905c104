"""Models that arrive with Q/DQ."""

import ml_dtypes
import numpy as np
import pytest
from onnx import numpy_helper

import castguard
from castguard.runtime.session import Session
from castguard.runtime.simulate.rounding_model import simulated
from graphs import (
    FP16,
    FP32,
    graph_of,
    model_of,
    node_types,
    ops_of,
    quantized_layers,
    rows,
    run_truly,
    weights,
)

PAIRED = """(float[N,32] x) => (float[N,32] y) { [before] h = MatMul(x, V)
    [q] q = QuantizeLinear(h, k, z) [dq] d = DequantizeLinear(q, k, z)
    [wq] wq = QuantizeLinear(W, j, z) [wdq] wd = DequantizeLinear(wq, j, z)
    [layer] m = MatMul(d, wd) [after] y = MatMul(m, V) }"""


def arriving(k, opset=19):
    return model_of(PAIRED, opset, k=np.float32(k), j=np.float32(2**-8), z=np.int8(0))


@pytest.mark.parametrize("opset", [19, 21, 23])
def test_arriving_pairs_with_exact_scales_are_lowered_together(convert, converter, opset):
    run = convert(arriving(2**-5, opset), rows(), converter=converter, max_error=0.1)
    assert quantized_layers(run.model) == {"layer"} and not run.kept


@pytest.mark.parametrize(
    ("k", "options", "reason"),
    [
        (0.03, {}, "already quantized"),
        (1e-9, {}, "scale beyond fp16"),
        (1e5, {}, "scale beyond fp16"),
        (3e-6, {"target": "dla-orin"}, "scale beyond fp16"),
        (2**-5, {"exclude": "wdq"}, "saves Casts"),
        (2**-5, {"data_max": 1, "include": "after"}, "above --data-max"),
    ],
)
def test_arriving_pairs_stay_fp32_together(convert, k, options, reason):
    run = convert(arriving(k), rows(), max_error=0.1, **options)
    assert quantized_layers(run.model) == {"layer"} and run.kept["q"] == reason
    assert node_types(run.model)["layer"] == FP32
    scales = [numpy_helper.to_array(t) for t in run.model.graph.initializer if t.name == "k"]
    assert scales == [np.float32(k)]


def test_including_a_quantized_layer_takes_its_pairs_along(convert):
    run = convert(arriving(0.03), rows(), include="layer", max_error=0.1)
    assert quantized_layers(run.model) == {"layer"} and node_types(run.model)["layer"] == FP16


def test_rescaling_puts_nothing_between_a_pair_and_its_layer(convert):
    model = model_of(
        PAIRED, W=weights() * 1e-7, k=np.float32(2**-5), j=np.float32(2**-31), z=np.int8(0)
    )
    assert quantized_layers(convert(model, rows(), max_error=0.1).model) == {"layer"}


def test_no_guard_lands_between_q_and_dq(convert):
    model = model_of(
        "(float[N,32] x) => (float[N,32] y) { q = QuantizeLinear(x, k) c = Cast<to=3>(q) y = DequantizeLinear(c, k) }",
        k=np.float32(0.3),
    )
    assert ops_of(convert(model, rows()).model) == ops_of(model)


def test_quantize_refuses_them(convert):
    with pytest.raises(castguard.InputError, match="already has Q/DQ"):
        convert(arriving(1), rows(), quantize="int8")


@pytest.mark.parametrize("zero", [np.int8(0), np.uint8(7), np.zeros((), ml_dtypes.float8_e4m3fn)])
def test_the_simulator_quantizes_as_onnx_defines_it(zero):
    text = "(float16[N,32] x) => (float16[N,32] y) { q = QuantizeLinear(x, s, z) y = DequantizeLinear(q, s, z) }"
    constants = {"s": np.float16(2**-7), "z": zero}
    x = rows(scale=2).astype(np.float16)
    (expected,) = run_truly(model_of(text, **constants), {"x": x})
    got = Session(simulated(graph_of(text, **constants))).run({"x": x})["y"]
    assert np.array_equal(got, expected) and not np.array_equal(got, x)
