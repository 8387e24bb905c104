"""--quantize, and models that arrive with Q/DQ."""

import json

import ml_dtypes
import numpy as np
import onnx
import pytest
from onnx import numpy_helper

import castguard
from castguard.base.formats.plan import QuantSpec
from castguard.base.schemes import QUANTIZATION_SCHEMES, QuantizationScheme
from castguard.graph.weights import weight_of
from castguard.planning.quantization import CALIBRATORS, Calibration, read_pairs
from castguard.report.short_form import render_markdown
from castguard.runtime.session import Session
from castguard.runtime.simulate.rounding_model import simulated
from castguard.transforms.qdq import insert_pairs
from graphs import (
    FP16,
    FP32,
    LINEAR,
    error,
    graph_of,
    model_of,
    node_types,
    ops_of,
    rows,
    run_ort,
    run_truly,
    types_of,
    weights,
)

needs_modelopt = pytest.mark.needs("modelopt")
X = rows(shape=(6, 4, 32))
CHAIN = "(float[N,4,32] x) => (float[N,4,32] y) { [first] a = MatMul(x, W) [second] b = MatMul(a, V) [third] y = MatMul(b, U) }"
CODES = {"int8": onnx.TensorProto.INT8, "fp8": onnx.TensorProto.FLOAT8E4M3FN}
PAIRED = """(float[N,32] x) => (float[N,32] y) { [before] h = MatMul(x, V)
    [q] q = QuantizeLinear(h, k, z) [dq] d = DequantizeLinear(q, k, z)
    [wq] wq = QuantizeLinear(W, j, z) [wdq] wd = DequantizeLinear(wq, j, z)
    [layer] m = MatMul(d, wd) [after] y = MatMul(m, V) }"""


def chain(**constants):
    return model_of(CHAIN, 17, **{"U": weights(3)} | constants)


def quantized_layers(model):
    """The nodes whose first two inputs come straight from a DQ, which a Q feeds straight."""
    makers = {name: node for node in model.graph.node for name in node.output}

    def is_paired(name):
        dq = makers.get(name)
        return (
            dq
            and dq.op_type == "DequantizeLinear"
            and makers[dq.input[0]].op_type == "QuantizeLinear"
        )

    heavy = [node for node in model.graph.node if node.op_type in ("MatMul", "Conv")]
    return {node.name for node in heavy if all(map(is_paired, node.input[:2]))}


def true_error(original, model, x):
    return max(
        error(run_ort(original, {"x": one})[0], run_truly(model, {"x": one})[0])
        for one in np.split(x, len(x))
    )


@needs_modelopt
@pytest.mark.parametrize("mode", CODES)
def test_pairs_have_fp16_around_them_and_the_error_is_true(convert, mode):
    run = convert(chain(), X, quantize=mode)
    model, result, types = run.model, run.report.quantization, types_of(run.model)
    assert quantized_layers(model) == {"first", "second", "third"}
    for node in model.graph.node:
        if node.op_type == "QuantizeLinear":
            assert [types[n] for n in (*node.input[:2], *node.output)] == [FP16, FP16, CODES[mode]]
    assert (result.pairs, result.quantized_share, result.trials) == (6, 1, 0)
    assert run.report.error == pytest.approx(true_error(chain(), model, X), rel=0.15)
    assert run.report.error > 1e-2


@needs_modelopt
def test_the_harmful_layer_is_taken_out(convert):
    """One large channel of `a` sets its scale, and the next weights undo that channel."""
    gain = np.where(np.arange(32) == 0, 300, 1).astype(np.float32)
    model = chain(W=weights(10) * gain, V=weights(11) / gain[:, None])
    run = convert(model, X, quantize="int8")
    assert quantized_layers(run.model) == {"first", "third"}
    assert true_error(model, run.model, X) < 0.1 < run.report.quantization.full_error
    assert "taken out for the budget ('second'" in render_markdown(run.report)
    assert not convert(model, X, quantize="int8", search_time=0).result.passed
    by_rank = convert(model, X, quantize="int8", criteria=[castguard.TopK(1, 0.8)])
    assert quantized_layers(by_rank.model) == {"first", "third"}


@needs_modelopt
def test_a_budget_that_only_fp16_meets_is_no_gain(convert):
    run = convert(chain(), X, quantize="int8", max_error=3e-3)
    assert "QuantizeLinear" not in ops_of(run.model)
    assert not run.report.gained and "no MatMul, Gemm or Conv is in INT8" in run.report.verdict


@needs_modelopt
def test_an_excluded_layer_is_not_quantized(convert):
    run = convert(chain(), X, quantize="int8", exclude="second")
    assert quantized_layers(run.model) == {"first", "third"}
    assert run.report.quantization.layers[1].reason == "FP32 in the plan"


@needs_modelopt
def test_top_1_agreement_is_measured_on_validation_data(convert):
    model = model_of(
        "(float[N,4,32] x) => (float[N,128] y) { a = MatMul(x, W) b = MatMul(a, V) y = Flatten(b) }"
    )
    unseen = rows(5, shape=(60, 4, 32)).clip(-2, 2)
    run = convert(model, X, quantize="fp8", validation=unseen, max_error=0.5)
    old, new = run_ort(model, {"x": unseen})[0], run_truly(run.model, {"x": unseen})[0]
    result = run.report.quantization
    assert result.top1_data == "60 validation samples" and result.top1_agreement["y"] < 1
    assert result.top1_agreement["y"] == pytest.approx(
        (old.argmax(1) == new.argmax(1)).mean(), abs=0.04
    )


@needs_modelopt
def test_int8_for_orin_also_quantizes_what_a_gpu_would_not(convert):
    model = model_of(
        "(float[N,4,8,8] x) => (float[N,4,8,8] y) { [first] a = Conv(x, K) b = Relu(a) [last] y = Conv(b, K) }",
        K=rows(2, 0.5, (4, 4, 1, 1)),
    )
    images = rows(shape=(4, 4, 8, 8))
    assert not quantized_layers(convert(model, images, quantize="int8").model)
    run = convert(model, images, quantize="int8", target="dla-orin")
    assert quantized_layers(run.model) == {"first", "last"}
    assert (run.report.dla.totals.loadables, run.report.dla.totals.dla_share) == (1, 1)


@needs_modelopt
@pytest.mark.needs("tensorrt_rtx")
def test_int8_builds_in_tensorrt_rtx(convert):
    run = convert(chain(), X, quantize="int8", backends=["tensorrt-rtx"], verify="final")
    checks = next(stage.checks for stage in reversed(run.report.stages) if stage.checks)
    assert quantized_layers(run.model) and checks[-1].status in ("built", "ran")


@needs_modelopt
@pytest.mark.parametrize(
    ("model", "options", "words"),
    [
        (model_of(LINEAR), {"precision": "bf16"}, "in FP16"),
        (model_of(LINEAR), {"opset": 17}, "--opset 19"),
        (model_of(LINEAR), {"passes": ["quantize"]}, "needs 'autocast'"),
        (model_of(PAIRED, k=np.float32(1), j=np.float32(1), z=np.int8(0)), {}, "already has Q/DQ"),
    ],
)
def test_what_cannot_be_quantized_is_refused(convert, model, options, words):
    with pytest.raises(castguard.InputError, match=words):
        convert(model, rows(), quantize="int8", **options)


def test_quantize_without_modelopt_is_refused(convert, monkeypatch):
    monkeypatch.setattr("castguard.transforms.modelopt.installed_version", lambda: None)
    with pytest.raises(castguard.InputError, match="needs ModelOpt"):
        convert(chain(), X, quantize="int8")


@needs_modelopt
@pytest.mark.parametrize("mode", CODES)
def test_a_plan_replays_its_quantization_without_modelopt(convert, monkeypatch, mode):
    first = convert(chain(), X, quantize=mode, no_quantize="second")
    assert quantized_layers(first.model) == {"first", "third"}
    assert node_types(first.model)["second"] == FP16
    monkeypatch.setattr("castguard.transforms.modelopt.installed_version", lambda: None)
    for options in ({}, {"quantize": mode}):
        again = convert(chain(), X * 0.9, plan=first.result.folder / "plan.json", **options)
        assert again.model == first.model and again.report.plan == first.report.plan
        reasons = [layer.reason for layer in again.report.quantization.layers]
        assert reasons == ["", "excluded from quantization", ""]


@needs_modelopt
def test_a_replayed_plan_is_calibrated_anew_for_another_format(convert):
    for first in (convert(chain(), X), convert(chain(), X, quantize="int8")):
        run = convert(chain(), X, plan=first.result.folder / "plan.json", quantize="fp8")
        assert run.model == convert(chain(), X, quantize="fp8").model


def edited_plan(tmp_path, request, edit):
    content = json.loads((request.path.parents[1] / "formats/plan-3.json").read_text())
    edit(content["nodes"])
    (path := tmp_path / "edited.json").write_text(json.dumps(content))
    return path


def test_a_layer_leaves_int8_by_an_edit_of_the_plan(convert, tmp_path, request):
    def edit(nodes):
        del nodes["first"]["quantized"]
        nodes["second"]["type"] = "fp32"

    model = convert(chain(), X, plan=edited_plan(tmp_path, request, edit)).model
    assert quantized_layers(model) == {"third"}
    assert [node_types(model)[name] for name in ("first", "second")] == [FP16, FP32]


@pytest.mark.parametrize(
    ("operand", "change", "words"),
    [
        ("0", {"scales": "AAA="}, "finite and above 0"),
        ("0", {"scales": "not Base64"}, "not a castguard plan"),
        ("0", {"scheme": "int3"}, "no quantization scheme 'int3'"),
        ("1", {"scales": "ADwAPA=="}, "weight of another shape"),
        ("0", {"scales": "ADwAPA==", "axis": 2}, "tensor of another shape"),
        ("7", {"scheme": "int8", "scales": "ADw="}, "no such FP16 operand"),
    ],
)
def test_a_plan_with_impossible_pairs_is_refused(
    convert, tmp_path, request, operand, change, words
):
    def edit(nodes):
        nodes["first"]["quantized"].setdefault(operand, {}).update(change)

    with pytest.raises(castguard.InputError, match=words):
        convert(chain(), X, plan=edited_plan(tmp_path, request, edit))


@needs_modelopt
def test_a_quantized_node_keeps_the_option_that_included_it(convert):
    decision = convert(chain(), X, quantize="int8", include="first").report.plan.nodes["first"]
    assert decision.quantized
    assert (decision.reason, decision.evidence) == ("included", "--include first")


def test_no_quantize_needs_a_node_and_quantize(convert):
    with pytest.raises(castguard.InputError, match="--no-quantize 'fourth' matches no node"):
        convert(chain(), X, no_quantize="fourth")
    warnings = convert(chain(), X, no_quantize="second").report.warnings
    assert "--no-quantize has no effect without --quantize." in warnings


def test_a_new_scheme_needs_only_its_entry_and_its_calibrator(convert, monkeypatch):
    """Weights alone, in blocks of INT4. The second layer's are spoiled by a large row."""

    def blocks_of_weights(fp32, samples, scheme, for_dla):
        operands = {}
        for node in (each for each in fp32.graph.nodes if each.op == "MatMul"):
            peaks = np.abs(weight_of(node.inputs[1]).read()).reshape(-1, 8, 32).max(1)
            operands[node.name] = {1: QuantSpec.of(scheme, peaks / 7, axis=0, block_size=8)}
        return Calibration(operands, "the test", "block maxima")

    scheme = QuantizationScheme("int4", "blocks", operands=(1,), opset=21, max_error=0.25)
    monkeypatch.setitem(QUANTIZATION_SCHEMES, "int4", scheme)
    monkeypatch.setitem(CALIBRATORS, "blocks", blocks_of_weights)
    gain = np.where(np.arange(32) % 8, 1, 100).astype(np.float32)
    model = chain(W=weights(10) / gain, V=weights(11) * gain[:, None])
    run = convert(model, X, quantize="int4")
    assert run.report.plan.quantized.keys() == {"first", "third"}
    assert run.report.error == pytest.approx(true_error(model, run.model, X), rel=0.15)
    assert 0.05 < run.report.error < 0.25 < run.report.quantization.full_error
    assert convert(model, X, plan=run.result.folder / "plan.json").model == run.model


def test_new_scales_never_round_down_or_to_zero():
    scales = np.float32([0.1, 1e-9, 3e-6, 0.5])
    model = model_of(
        "(float[2,4] x) => (float[2,4] y) { q = QuantizeLinear(x, s) d = DequantizeLinear(q, s) [act] y = Relu(d) }",
        s=scales,
    )
    pair = read_pairs(model, "int8")["act"][0]
    rounded = pair.scale_values()
    assert pair.axis == 1 and rounded.dtype == np.float16
    assert (rounded >= scales).all() and (np.nextafter(rounded, 0) < scales).all()


@pytest.mark.parametrize("zero", [np.int8(0), np.uint8(7), np.zeros((), ml_dtypes.float8_e4m3fn)])
def test_the_simulator_quantizes_as_onnx_defines_it(zero):
    text = "(float16[N,32] x) => (float16[N,32] y) { q = QuantizeLinear(x, s, z) y = DequantizeLinear(q, s, z) }"
    constants = {"s": np.float16(2**-7), "z": zero}
    x = rows(scale=2).astype(np.float16)
    (expected,) = run_truly(model_of(text, **constants), {"x": x})
    got = Session(simulated(graph_of(text, **constants))).run({"x": x})["y"]
    assert np.array_equal(got, expected) and not np.array_equal(got, x)


@pytest.mark.parametrize("axis", [None, 0, -1])
@pytest.mark.parametrize("mode", CODES)
def test_a_trial_computes_what_the_shipped_pairs_do(mode, axis):
    text = "(float16[6,32] x) => (float16[6,32] y) { [it] y = MatMul(x, W) }"
    scale = np.float16(0.003) if axis is None else np.linspace(0.002, 0.01, 32, dtype=np.float16)
    outputs = []
    for folded in (None, {}):
        graph = graph_of(text, W=weights().astype(np.float16))
        insert_pairs(graph, {"it": {1: QuantSpec.of(mode, scale, axis=axis)}}, folded)
        outputs.append(Session(simulated(graph)).run({"x": rows()})["y"])
    assert len(graph.nodes) == 1 and np.array_equal(*outputs)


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
