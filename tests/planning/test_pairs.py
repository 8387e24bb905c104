"""Where Q/DQ pairs go, and that centring and smoothing keep what a layer computes."""

import tracemalloc

import numpy as np
import pytest

from castguard.planning.quantize.calibration import merged, observe, rounded_up, specs_of
from castguard.planning.quantize.placement import Method, dla_sites
from castguard.runtime.session import Session, Stepper
from castguard.transforms.qdq import insert_pairs
from graphs import (
    error,
    graph_of,
    model_of,
    ops_of,
    quantized_layers,
    rows,
    run_ort,
    run_truly,
    weights,
)

# Each has its input's shape with 8 channels, its weights' shape, and the axis of the channels.
LAYERS = {
    "Conv<pads=[1,0,2,1]>(x, K, B)": ((2, 8, 9, 9), (6, 8, 3, 3), 1),
    "Conv<pads=[1,1], strides=[2], dilations=[2]>(x, K)": ((2, 8, 40), (6, 8, 3), 1),
    "Conv<group=2, pads=[1,1,1,1]>(x, K, B)": ((2, 8, 9, 9), (6, 4, 3, 3), 1),
    'Conv<auto_pad="SAME_UPPER">(x, K, B)': ((2, 8, 9, 9), (6, 8, 3, 3), 1),
    "ConvTranspose<strides=[2,2]>(x, K, B)": ((2, 8, 9, 9), (8, 6, 3, 3), 1),
    "MatMul(x, K)": ((2, 30, 8), (8, 6), -1),
    "MatMul(x, T)": ((2, 30, 8), (6, 8), -1),
    "Gemm<transB=1, alpha=2.0, beta=3.0>(x, K, B)": ((60, 8), (6, 8), -1),
}


def lowered(call, method, storage):
    shape, weight, axis = LAYERS[call]
    laid_out = [-1 if i == axis % len(shape) else 1 for i in range(len(shape))]
    x = rows(shape=shape) * np.geomspace(0.5, 2, 8).reshape(laid_out) + np.linspace(
        6, 9, 8
    ).reshape(laid_out)
    text = f"(float{list(shape)} x) => (float[{','.join('?' * len(shape))}] y) {{ T = Transpose(K) [it] y = {call} }}"
    graph, feed = (
        graph_of(text, K=weights(shape=weight), B=rows(2, shape=(6,))),
        {"x": x.astype("f")},
    )
    exact, (site,) = Session(graph).run(feed)["y"], dla_sites(graph, set(graph.nodes))
    seen = observe(Stepper(graph), [site], [feed])
    insert_pairs(graph, specs_of(site, seen, "int8", method, {}), storage)
    return exact, Session(graph).run(feed)["y"]


@pytest.mark.parametrize("call", LAYERS)
@pytest.mark.parametrize("method", Method)
def test_a_quantized_layer_computes_the_same_however_it_is_stored(call, method):
    exact, folded = lowered(call, method, "folded")
    assert 0 < error(exact, folded) < 0.02
    for storage in ("narrow", "paired"):
        np.testing.assert_allclose(lowered(call, method, storage)[1], folded, atol=1e-4)


@pytest.mark.parametrize("call", ["MatMul(x, K)", "Gemm<transB=1, alpha=2.0, beta=3.0>(x, K, B)"])
def test_centring_an_offset_input_lessens_the_error(call):
    plain, careful = (error(*lowered(call, method, "narrow")) for method in Method)
    assert careful < 0.85 * plain


def test_scales_never_round_down_or_to_zero():
    scales = np.float32([0.1, 1e-9, 3e-6, 0.5])
    rounded = rounded_up(scales)
    assert rounded.dtype == np.float16
    assert (rounded >= scales).all() and (np.nextafter(rounded, 0) < scales).all()


def test_calibration_needs_no_more_memory_for_more_samples():
    graph = graph_of("(float[256,32] x) => (float[256,32] y) { y = MatMul(x, W) }")
    stepper, sites, peaks = Stepper(graph), dla_sites(graph, set(graph.nodes)), []
    for count in (1, 4, 200):
        tracemalloc.start()
        seen = observe(stepper, sites, ({"x": rows(n, shape=(256, 32))} for n in range(count)))
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[2] < 1.5 * peaks[1] and next(iter(merged(seen, {}).values())).rows == 200 * 256


IMAGES, LARGE = rows(shape=(4, 64, 8, 8)), {"opt_shapes": {"x": (1024, 64, 8, 8)}}


def cnn(body):
    text = f"(float[N,64,8,8] x) => (float[N,?,8,8] y) {{ {body} }}"
    return model_of(
        text,
        K=rows(1, 0.04, (64, 64, 3, 3)),
        D=rows(2, 0.3, (64, 1, 3, 3)),
        P=rows(3, 0.1, (64, 64, 1, 1)),
    )


def test_a_residual_add_reads_the_pair_of_its_shortcut(convert):
    model = cnn(
        """[stem] s = Conv<pads=[1,1,1,1]>(x, K) r = Relu(s) [inner] a = Conv<pads=[1,1,1,1]>(r, K)
        [add] b = Add(a, r) c = Relu(b) [last] y = Conv<pads=[1,1,1,1]>(c, K)"""
    )
    run = convert(model, IMAGES, quantize="int8", **LARGE)
    nodes = {node.name: node for node in run.model.graph.node}
    assert quantized_layers(run.model) == {"stem", "inner", "last"}
    assert nodes["add"].input[1] == nodes["inner"].input[0] and "Pad" not in ops_of(run.model)
    assert min(run.report.speed.quantization_gain) > 0.9
    assert error(run_ort(model, {"x": IMAGES})[0], run_truly(run.model, {"x": IMAGES})[0]) < 0.05


def test_a_depthwise_conv_stays_in_fp16(convert):
    model = cnn(
        "[wide] a = Conv<pads=[1,1,1,1]>(x, K) [depthwise] y = Conv<group=64, pads=[1,1,1,1]>(a, D)"
    )
    run = convert(model, IMAGES, quantize="int8", **LARGE)
    assert [each.reason for each in run.report.quantization.layers] == ["", "no faster in 8 bits"]


def test_one_row_is_quantized_only_for_a_larger_batch(convert):
    model = model_of("(float[N,32] x) => (float[N,32] y) { [it] y = MatMul(x, W) }")
    x = rows(shape=(64, 32))
    assert not quantized_layers(convert(model, x, quantize="int8").model)
    assert quantized_layers(convert(model, x, quantize="int8", opt_shapes={"x": (64, 32)}).model)


def test_an_input_with_nan_gets_no_scale(convert):
    model = model_of("(float[N,4,32] x) => (float[N,4,32] y) { [it] y = MatMul(x, W) }")
    x = rows(shape=(4, 4, 32))
    x[1, 0, 0] = np.nan
    assert (
        convert(model, x, quantize="int8").report.quantization.layers[0].reason == "no scale fits"
    )


def test_a_concat_between_int8_layers_on_a_dla_loads_in_onnx_runtime(convert):
    model = cnn(
        "[one] a = Conv(x, P) s = Sigmoid(a) c = Concat<axis=1>(a, s) y = MaxPool<kernel_shape=[1,1]>(c)"
    )
    assert quantized_layers(convert(model, IMAGES, quantize="int8", target="dla-orin").model) == {
        "one"
    }


@pytest.mark.needs("tensorrt_rtx")
@pytest.mark.parametrize("scheme", ["int8", "fp8"])
def test_a_quantized_attention_is_fused(convert, scheme):
    heads = " ".join(
        f"{n}0 = MatMul(x, {n.upper()}) {n}2 = Add({n}0, B) {n}1 = Reshape({n}2, split) {n} = Transpose<perm={perm}>({n}1)"
        for n, perm in (("q", [0, 2, 1, 3]), ("k", [0, 2, 3, 1]), ("v", [0, 2, 1, 3]))
    )
    model = model_of(
        f"""(float[N,64,128] x) => (float[N,64,128] y) {{ {heads} [scores] s = MatMul(q, k) t = Mul(s, eighth)
        p = Softmax(t) [sum] o = MatMul(p, v) u = Transpose<perm=[0,2,1,3]>(o) j = Reshape(u, join) y = MatMul(j, V) }}""",
        B=rows(4, 0.1, (128,)),
        split=np.int64([0, 0, 2, 64]),
        join=np.int64([0, 0, 128]),
        eighth=np.float32(1 / 8),
        **{name: weights(seed, shape=(128, 128)) for seed, name in enumerate("QKV")},
    )
    options = {"opt_shapes": {"x": (512, 64, 128)}, "max_error": 0.5, "verify": "final"}
    run = convert(
        model, rows(shape=(4, 64, 128)), quantize=scheme, backends=["tensorrt-rtx"], **options
    )
    engine = run.report.speed.engine
    assert {"scores", "sum"} <= quantized_layers(run.model)
    assert (engine.source, engine.fused_attentions, engine.attentions) == ("compiled", 1, 1)
    assert run.report.speed.rtx_quantization_gain
