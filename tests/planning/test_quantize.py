"""--quantize: the search, the formats, plans and old caches."""

import itertools
import json
import struct
import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import onnx
import pytest

import castguard
from castguard.report.short_form import render_markdown
from graphs import (
    FP16,
    FP32,
    LINEAR,
    error,
    model_of,
    node_types,
    ops_of,
    quantized_layers,
    rows,
    run_ort,
    run_truly,
    types_of,
    weights,
)

X = rows(shape=(6, 4, 32))
CHAIN = "(float[N,4,32] x) => (float[N,4,32] y) { [first] a = MatMul(x, W) [second] b = MatMul(a, V) [third] y = MatMul(b, U) }"
CODES = {"int8": onnx.TensorProto.INT8, "fp8": onnx.TensorProto.FLOAT8E4M3FN}


def chain(**constants):
    return model_of(CHAIN, 17, **{"U": weights(3)} | constants)


def true_error(original, model, x):
    return max(
        error(run_ort(original, {"x": one})[0], run_truly(model, {"x": one})[0])
        for one in np.split(x, len(x))
    )


@pytest.mark.parametrize("mode", CODES)
def test_pairs_have_fp16_around_them_and_the_error_is_true(convert, mode):
    run = convert(chain(), X, quantize=mode, max_error=0.15)
    model, result, types = run.model, run.report.quantization, types_of(run.model)
    assert quantized_layers(model) == {"first", "second", "third"}
    for node in model.graph.node:
        if node.op_type == "QuantizeLinear":
            assert [types[n] for n in (*node.input[:2], *node.output)] == [FP16, FP16, CODES[mode]]
    assert (
        sum(t.data_type == CODES[mode] and len(t.dims) == 2 for t in model.graph.initializer) == 3
    )
    assert (result.pairs, result.quantized_share, result.trials) == (6, 1, 0)
    assert run.report.error == pytest.approx(true_error(chain(), model, X), rel=0.15)
    assert run.report.error > 1e-2


def test_a_channel_that_dwarfs_the_others_is_smoothed_away(convert):
    gain = np.where(np.arange(32) == 0, 40, 1).astype(np.float32)
    model = chain(W=weights(10) * gain, V=weights(11) / gain[:, None])
    run = convert(model, X, quantize="int8")
    assert quantized_layers(run.model) == {"first", "second", "third"}
    assert true_error(model, run.model, rows(9, shape=(6, 4, 32))) < 0.1


def spiked():
    """`a` has a heavy tail in every channel, and the Tanh after it reads only small values."""
    text = """(float[N,4,32] x) => (float[N,4,32] y) { [first] h = MatMul(x, W) e = Mul(h, h) f = Mul(e, e) a = Mul(f, h)
        [second] b = MatMul(a, I) c = Tanh(b) [third] y = MatMul(c, U) }"""
    return model_of(text, 17, U=weights(3), I=np.eye(32, dtype=np.float32))


def test_the_harmful_layer_is_taken_out(convert):
    run = convert(spiked(), X, quantize="int8")
    assert quantized_layers(run.model) == {"first", "third"}
    assert true_error(spiked(), run.model, X) < 0.1 < run.report.quantization.full_error
    assert "taken out for the budget ('second'" in render_markdown(run.report)
    assert not convert(spiked(), X, quantize="int8", search_time=0).result.passed
    by_rank = convert(spiked(), X, quantize="int8", criteria=[castguard.TopK(1, 0.7)])
    assert quantized_layers(by_rank.model) == {"first", "third"}


def cancelling():
    """FP16 rounds `far` to whole numbers. The trials of pairs run in FP32, and do not show that."""
    text = """(float[N,4,32] x) => (float[N,4,32] y) { [first] h = MatMul(x, W)
        [up] far = Add(h, C) [down] near = Sub(far, C) [second] y = MatMul(near, V) }"""
    return model_of(text, 17, C=np.array(1500, np.float32))


def test_pairs_stay_where_fp16_causes_the_miss_as_shipped(convert, caplog):
    caplog.set_level("INFO", "castguard")
    run = convert(cancelling(), X, quantize="int8", max_error=0.15)
    assert caplog.text.count("as it would ship, it misses") == 1
    assert quantized_layers(run.model) == {"first", "second"}
    assert [node_types(run.model)[name] for name in ("up", "down")] == [FP32, FP32]
    assert run.report.passed and true_error(cancelling(), run.model, X) < 0.15


def test_pairs_go_where_they_miss_as_shipped_and_the_fp16_plan_is_fixed(convert, caplog):
    caplog.set_level("INFO", "castguard")
    report = convert(cancelling(), X, quantize="int8", max_error=0.15, plain=True).report
    assert "as it would ship, it misses" in caplog.text
    assert not report.passed and not report.quantization.pairs


def test_a_busy_machine_gives_the_same_plan(convert, monkeypatch):
    idle, ticks = convert(spiked(), X, quantize="int8", search_time=45), itertools.count(0, 1000)
    monkeypatch.setattr("castguard.analysis.effort.time", SimpleNamespace(monotonic=ticks.__next__))
    assert convert(spiked(), X, quantize="int8", search_time=45).model == idle.model


def test_scales_are_judged_on_samples_that_did_not_set_them(convert):
    """Each sample fits scales from all of them, but the quiet half's would clip the loud half."""
    x = np.concatenate([X[:3] / 4, X[3:]])
    failed = convert(chain(), x, quantize="int8", search_time=0).report
    assert not failed.passed and "samples that set no scale" in failed.verdict
    assert failed.stages[-1].checks[0].passed
    assert not convert(chain(), x, quantize="int8").report.gained


def test_copies_of_one_sample_are_too_little_to_tell(convert):
    report = convert(chain(), X[[0, 0, 0]], quantize="int8").report
    assert report.quantization.pairs and report.quantization.held_out is None
    assert any("too little to tell" in each for each in report.warnings)


def test_a_budget_that_only_fp16_meets_is_no_gain(convert):
    run = convert(chain(), X, quantize="int8", max_error=3e-3)
    assert "QuantizeLinear" not in ops_of(run.model)
    assert not run.report.gained and "no MatMul, Gemm or Conv is in INT8" in run.report.verdict


def test_an_excluded_layer_is_not_quantized(convert):
    run = convert(chain(), X, quantize="int8", exclude="second")
    assert quantized_layers(run.model) == {"first", "third"}
    assert run.report.quantization.layers[1].reason == "FP32 in the plan"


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


def test_int8_for_orin_stays_on_the_dla(convert):
    model = model_of(
        "(float[N,4,8,8] x) => (float[N,4,8,8] y) { [first] a = Conv(x, K) b = Relu(a) [last] y = Conv(b, K) }",
        K=rows(2, 0.5, (4, 4, 1, 1)),
    )
    images = rows(shape=(4, 4, 8, 8))
    run = convert(model, images, quantize="int8", target="dla-orin")
    assert quantized_layers(run.model) == {"first", "last"}
    assert not {"Sub", "Mul"} & {*ops_of(run.model)}
    assert (run.report.dla.totals.loadables, run.report.dla.totals.dla_share) == (1, 1)


@pytest.mark.needs("tensorrt_rtx")
def test_int8_builds_in_tensorrt_rtx(convert):
    run = convert(chain(), X, quantize="int8", backends=["tensorrt-rtx"], verify="final")
    checks = next(stage.checks for stage in reversed(run.report.stages) if stage.checks)
    assert quantized_layers(run.model) and checks[-1].status in ("built", "ran")


@pytest.mark.parametrize(
    ("model", "options", "words"),
    [
        (model_of(LINEAR), {"precision": "bf16"}, "in FP16"),
        (model_of(LINEAR), {"opset": 17}, "--opset 19"),
        (model_of(LINEAR), {"passes": ["quantize"]}, "needs 'plan'"),
    ],
)
def test_what_cannot_be_quantized_is_refused(convert, model, options, words):
    with pytest.raises(castguard.InputError, match=words):
        convert(model, rows(), quantize="int8", **options)


@pytest.mark.parametrize("mode", CODES)
def test_a_plan_replays_its_quantization(convert, mode):
    first = convert(chain(), X, quantize=mode, no_quantize="second", max_error=0.15)
    assert quantized_layers(first.model) == {"first", "third"}
    assert node_types(first.model)["second"] == FP16
    for options in ({"max_error": 0.15}, {"quantize": mode, "max_error": 0.15}):
        again = convert(chain(), X * 0.9, plan=first.result.folder / "plan.json", **options)
        assert again.model == first.model and again.report.plan == first.report.plan
        reasons = [layer.reason for layer in again.report.quantization.layers]
        assert reasons == ["", "excluded from quantization", ""]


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
        ("0", {"centres": "ADw="}, "one for each input channel"),
        ("0", {"factors": "AAA="}, "factors must be finite and above 0"),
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


def test_a_quantized_node_keeps_the_option_that_included_it(convert):
    decision = convert(chain(), X, quantize="int8", include="first").report.plan.nodes["first"]
    assert decision.quantized
    assert (decision.reason, decision.evidence) == ("included", "--include first")


def test_no_quantize_needs_a_node_and_quantize(convert):
    with pytest.raises(castguard.InputError, match="--no-quantize 'fourth' matches no node"):
        convert(chain(), X, no_quantize="fourth")
    warnings = convert(chain(), X, no_quantize="second").report.warnings
    assert "--no-quantize has no effect without --quantize." in warnings


def test_neither_modelopt_nor_pytorch_is_loaded(tmp_path):
    onnx.save(chain(), tmp_path / "m.onnx")
    np.savez(tmp_path / "x.npz", x=X)
    code = (
        "import castguard, sys; r = castguard.run('m.onnx', 'x.npz', quantize='int8', backends=['simulate']).report;"
        "print(r.quantization.pairs, r.conversion.converter, {'torch', 'modelopt'} & {*sys.modules})"
    )
    done = subprocess.run(
        [sys.executable, "-c", code], cwd=tmp_path, capture_output=True, text=True
    )
    assert done.stdout == "6 builtin set()\n", done.stderr


def test_each_converter_writes_the_pairs(convert, converter):
    run = convert(chain(), X, quantize="int8", converter=converter)
    assert len(quantized_layers(run.model)) == 3 and run.report.conversion.converter == converter


def test_a_layer_with_an_fp32_accumulator_is_quantized_too(convert):
    run = convert(chain(), X, quantize="int8", accumulate="fp32", no_quantize="third")
    assert run.report.plan.wide_sums == ["third"] and quantized_layers(run.model) == {
        "first",
        "second",
    }


WIDE = model_of(
    "(float[N,16,256] x) => (float[N,16,256] y) { [first] a = MatMul(x, W) b = Relu(a) [second] y = MatMul(b, W) }",
    W=weights(shape=(256, 256)),
)


@pytest.mark.parametrize(
    ("gpu", "batch", "chosen", "others"),
    [
        ("A10", 1, "fp16", ["INT8"]),
        ("A10", 2048, "int8", ["FP16"]),
        ("L4", 2048, "int8", ["FP8", "FP16"]),
    ],
)
def test_auto_takes_the_fastest_format_that_the_gpu_has(convert, gpu, batch, chosen, others):
    shapes = {"x": (batch, 16, 256)}
    run = convert(WIDE, rows(shape=(4, 16, 256)), quantize="auto", gpu=gpu, opt_shapes=shapes)
    assert run.report.quantization.format == chosen and "no MatMul" not in run.report.verdict
    assert bool(quantized_layers(run.model)) == (chosen != "fp16")
    assert [each.name for each in run.report.speed.choices[: len(others)]] == others
    assert f"of FLOPs in {chosen.upper()}" in render_markdown(run.report)


def test_auto_stays_in_fp16_where_no_format_passes(convert):
    options = {"opt_shapes": {"x": (2048, 16, 256)}, "max_error": 4e-3}
    report = convert(WIDE, rows(shape=(4, 16, 256)), quantize="auto", **options).report
    assert report.passed and report.gained and report.quantization.format == "fp16"
    assert report.speed.choices[0].passed is False


def test_auto_needs_a_target_with_an_estimate(convert):
    with pytest.raises(castguard.InputError, match="Name the format"):
        convert(chain(), X, quantize="auto", target="onnxruntime")


def cache(tmp_path, ranges, ending="\n", start=""):
    lines = [f"{name}: {struct.pack('>f', top / 127).hex()}" for name, top in ranges.items()]
    text = start + ending.join(["TRT-8601-EntropyCalibration2", *lines, ""])
    (path := tmp_path / "old.cache").write_bytes(text.encode())
    return path


def scale_of(run, node):
    return float(run.report.plan.nodes[node].quantized[0].scale_values()[0])


@pytest.mark.parametrize(("ending", "start"), [("\n", ""), ("\r\n", "\ufeff")])
def test_a_caches_scales_are_taken_and_its_gaps_named(convert, tmp_path, ending, start):
    ranges = {"x": 127 / 32, "a": 127 / 16, "(Unnamed Layer* 4) [Shuffle]_output": 1}
    run = convert(chain(), X, calibration_cache=cache(tmp_path, ranges, ending, start))
    assert len(quantized_layers(run.model)) == 3
    assert (scale_of(run, "first"), scale_of(run, "second")) == (1 / 32, 1 / 16)
    assert any("lacks 1 tensor" in each and "'b'" in each for each in run.report.warnings)


def test_a_scale_of_the_cache_that_does_harm_is_replaced(convert, tmp_path):
    run = convert(chain(), X, calibration_cache=cache(tmp_path, {"x": 127 / 32, "a": 0.1}))
    assert len(quantized_layers(run.model)) == 3 and true_error(chain(), run.model, X) < 0.1
    assert scale_of(run, "first") == 1 / 32 and scale_of(run, "second") > 1 / 127


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (b"PK\x03\x04\xff", "is no calibration cache"),
        (b"TRT-8601-MinMaxCalibration\nx: 3c01\na: scale\n", "line 3"),
        (b"TRT-8601-MinMaxCalibration\nimages: 3c010a14\n", "names no tensor of this model"),
    ],
)
def test_a_bad_cache_is_refused(convert, tmp_path, content, words):
    (path := tmp_path / "old.cache").write_bytes(content)
    with pytest.raises(castguard.InputError, match=words):
        convert(chain(), X, calibration_cache=path)


def test_a_plan_does_not_give_a_lone_sample_away(convert):
    model = model_of("(float[N,32] x) => (float[N,32] y) { [it] y = MatMul(x, W) }")
    run = convert(model, rows()[:1], quantize="int8", opt_shapes={"x": (64, 32)})
    assert run.report.plan.nodes["it"].quantized[0].vectors() == {}
