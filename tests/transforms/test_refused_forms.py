"""Models that TensorRT or ONNX Runtime refuses as they are, through a whole run."""

import ml_dtypes
import numpy as np
import onnx
import pytest
from onnxruntime import quantization

import castguard
from castguard.report.short_form import render_markdown
from graphs import LINEAR, error, model_of, ops_of, rows, run_ort

ORT = ', "com.microsoft": 1'
BUILT = {"backends": ["tensorrt-rtx"], "verify": "final", "probes": False, "stress": "off"}
rtx = pytest.mark.needs("tensorrt_rtx")


def attention(call="Attention(q, k, k)", heads=4, queries=16, size=32):
    """The model has a Reshape that hides the head size from ONNX's inference."""
    text = f"""(float[1,{heads},S,{size}] x, float[1,{heads},16,{size}] k, bool[1,1,S,16] m,
        bool[1,1,1,16] row, int64[1] n) => (float[1,{heads},S,{size}] y) {{
        s = Shape(x) q = Reshape(x, s) [op] a = {call} y = MatMul(a, W) }}"""
    mask = np.broadcast_to(np.arange(16) < 12, (1, 1, queries, 16)).copy()
    feed = {"x": rows(1, shape=(1, heads, queries, size)), "k": rows(2, shape=(1, heads, 16, size))}
    feed |= {"m": mask, "row": mask[:, :, :1], "n": np.array([9])}
    return model_of(text, 24, W=rows(3, 0.2, (size, size))), feed


@rtx
@pytest.mark.parametrize(
    ("form", "stays"),
    [
        ({"call": "Attention(q, k, k, m)"}, True),
        ({"queries": 1}, True),
        ({"queries": 1, "size": 20}, False),
        ({"queries": 1, "heads": 3}, False),
        ({"heads": 1}, False),
        ({"size": 8}, False),
        ({"call": "Attention<softcap=5.0>(q, k, k)"}, False),
        ({"call": "Attention<is_causal=1>(q, k, k, m)"}, False),
        ({"call": "Attention(q, k, k, row)"}, False),
        ({"call": 'Attention(q, k, k, "", "", "", n)'}, False),
    ],
)
def test_an_attention_stays_whole_only_where_it_builds(convert, form, stays):
    run = convert(*attention(**form), **BUILT)
    assert ("Attention" in ops_of(run.model)) == stays and run.report.low_precision_share == 1


@rtx
def test_an_attention_that_is_left_in_fp32_builds_and_counts(convert):
    model, feed = attention("Attention(q, k, k, m)")
    run = convert(model, feed, exclude=["op"], **BUILT)
    assert "Attention" not in ops_of(run.model) and run.report.low_precision_share == 0.5
    assert error(run_ort(model, feed)[0], run_ort(run.model, feed)[0]) < 2e-3


@rtx
def test_build_spells_out_the_attention_of_an_fp32_engine(tmp_path):
    model, feed = attention()
    options = {"precision": "fp32", "builder": "tensorrt-rtx", "calib": feed}
    (engine,) = castguard.build(
        castguard.BuildRequest(model, tmp_path / "b", **options)
    ).report.engines
    assert engine.run.error < 1e-5


def test_an_attention_without_a_bias_gets_zeros(convert, check_pair):
    text = (
        "(float[B,S,32] x) => (float[B,S,32] y) { y = com.microsoft.Attention<num_heads=2>(x, Q) }"
    )
    model, feed = (
        model_of(text, domains=ORT, Q=rows(1, 0.2, (32, 96))),
        {"x": rows(shape=(2, 4, 32))},
    )
    for target in ("tensorrt", "onnxruntime"):
        assert check_pair(model, convert(model, feed, target=target).model, feed).passed
    assert castguard.scan(model, feed).casts == []


class Reader(quantization.CalibrationDataReader):
    def __init__(self, feed):
        self._feeds = iter([feed])

    def get_next(self):
        return next(self._feeds, None)


def quantized(folder, **options):
    text = "(float[N,4,8,8] x) => (float[N,8,6,6] y) { y = Conv(x, K, B) }"
    feed = {"x": rows(shape=(4, 4, 8, 8))}
    onnx.save(
        model_of(text, K=rows(1, 0.2, (8, 4, 3, 3)), B=rows(2, shape=(8,))), folder / "a.onnx"
    )
    quantization.quantize_static(folder / "a.onnx", folder / "q.onnx", Reader(feed), **options)
    return onnx.load(folder / "q.onnx"), feed


@rtx
@pytest.mark.parametrize("per_channel", [False, True])
def test_the_int32_bias_of_onnx_runtimes_quantizer_builds(convert, tmp_path, per_channel):
    symmetric = {"ActivationSymmetric": True}
    model, feed = quantized(tmp_path, per_channel=per_channel, extra_options=symmetric)
    run = convert(model, feed, **BUILT)
    assert "1 INT8" in run.report.stages[-1].checks[1].detail
    assert "beside the layers that were quantized already" in render_markdown(run.report)
    assert error(run_ort(model, feed)[0], run_ort(run.model, feed)[0]) < 2e-3


def test_a_zero_point_is_named_without_a_builder(convert, tmp_path):
    (warning,) = (w for w in convert(*quantized(tmp_path)).report.warnings if "TensorRT" in w)
    assert "no zero point but 0" in warning and "'x_QuantizeLinear'" in warning


def test_a_dynamically_quantized_export_is_asked_for_in_fp32(convert, tmp_path):
    onnx.save(model_of(LINEAR), tmp_path / "a.onnx")
    quantization.quantize_dynamic(tmp_path / "a.onnx", tmp_path / "q.onnx")
    warnings = convert(onnx.load(tmp_path / "q.onnx"), {"x": rows()}).report.warnings
    (warning,) = (text for text in warnings if "TensorRT" in text)
    assert "dynamic INT8" in warning and "the FP32 export" in warning


@rtx
@pytest.mark.parametrize(("bits", "is_symmetric"), [(4, True), (4, False), (8, True)])
def test_matmul_n_bits_builds_with_its_small_weights(convert, bits, is_symmetric):
    pytest.importorskip("onnx_ir")
    from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

    text = "(float[N,1000] x) => (float[N,1024] y) { y = MatMul(x, W) }"
    model = model_of(text, 17, W=rows(1, 0.03, (1000, 1024)))
    options = {"bits": bits, "block_size": 32, "is_symmetric": is_symmetric, "accuracy_level": 4}
    (quantizer := MatMulNBitsQuantizer(model, **options)).process()
    report = convert(quantizer.model.model, {"x": rows(shape=(4, 1000))}, **BUILT).report
    assert report.passed and report.low_precision_share == 1 and report.error < 4e-3
    assert report.speed.engine.weight_bytes < 2**20 * (bits + 2) / 8


@rtx
@pytest.mark.parametrize(
    ("dtype", "axis", "zero"), [(ml_dtypes.int4, 0, ""), (np.int8, -2, ", Z"), (np.int8, 1, "")]
)
def test_a_weight_with_a_partial_last_block_builds_and_stays_small(convert, dtype, axis, zero):
    text = f"""(float[N,1000] x) => (float[N,1000] y) {{
        w = DequantizeLinear<axis={axis}, block_size=32>(Q, S{zero}) y = MatMul(x, w) }}"""
    steps = rows(1, 3, (1000, 1000)).clip(-8, 7).astype(dtype)
    scales = abs(rows(2, 0.01, (1000, 32) if axis == 1 else (32, 1000))) + np.float32(0.01)
    model = model_of(text, 21, Q=steps, S=scales, Z=np.zeros(scales.shape, dtype))
    report = convert(model, {"x": rows(shape=(4, 1000))}, **BUILT).report
    assert report.passed and report.low_precision_share == 1 and report.error < 4e-3
    assert report.speed.engine.weight_bytes < 1.3 * 2**20


@pytest.mark.parametrize("before", ["Concat<axis=0>(r, r)", "Reshape(r, shape)"])
@pytest.mark.parametrize("accumulate", [{}, {"accumulate": "fp32"}])
def test_onnx_runtime_loads_a_product_of_a_transposed_batch(convert, before, accumulate):
    text = f"""(float[T,4,32] x, int64[N] shape) => (float[4,U,32] y) {{
        r = MatMul(x, V) a = {before} t = Transpose<perm=[1,0,2]>(a) y = MatMul(t, W) }}"""
    model, feed = model_of(text), {"x": rows(shape=(3, 4, 32)), "shape": np.array([3, 4, 32])}
    run = convert(model, [feed], probes=False, stress="off", **accumulate)
    assert run.report.passed and run.report.low_precision_share == 1


@rtx
@pytest.mark.parametrize(("lengths", "precision"), [("n", "fp16"), ('""', "bf16")])
def test_a_recurrent_op_that_builds_only_in_fp32_stays_so(convert, lengths, precision):
    text = f"""(float[5,2,32] x, int32[2] n) => (float[5,1,2,32] y) {{ h = MatMul(x, W)
        [gru] s = GRU<hidden_size=32>(h, R, R, "", {lengths}) y = MatMul(s, V) }}"""
    feed = {"x": rows(shape=(5, 2, 32)), "n": np.int32([5, 3])}
    model = model_of(text, R=rows(1, 0.2, (1, 96, 32)))
    run = convert(model, [feed], precision=precision, **BUILT)
    assert run.report.passed and run.kept.keys() == {"gru"}


@pytest.mark.parametrize("declared", ["1,T", "1,B,7", "B"])
@pytest.mark.parametrize("opset", [11, 13, 17])
def test_a_wrong_declared_shape_does_not_stop_an_upgrade(convert, declared, opset):
    text = f"""(float[B,32] x) => (float[{declared}] y) {{
        h = MatMul(x, W) y = Reshape(h, shape) }}"""
    run = convert(
        model_of(text, opset, shape=np.array([1, -1, 32])), {"x": rows()}, precision="bf16"
    )
    assert run.model.opset_import[0].version == 22 and run.report.low_precision_share == 1
