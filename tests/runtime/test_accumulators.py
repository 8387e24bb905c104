"""Which products get an FP16 accumulator, and what is done about one that overflows."""

import json

import numpy as np
import onnx
import pytest
from candidates import lowered

from castguard import InputError
from castguard.graph.canonicalize import canonicalize
from castguard.graph.protobuf import import_model
from castguard.runtime.simulate.fp16_accumulation import Fp16Accumulation
from castguard.runtime.simulate.simulator import Simulator
from graphs import BF16, FP16, FP32, model_of, node_types, rows, weights

PRODUCT = "(float[N,K] x) => (float[N,M] y) { [dot] y = MatMul(x, W) }"
# Each result is small, but the first half of its terms alone passes 65504.
CANCELLING = np.repeat([[4], [-4]], 256, axis=0).astype(np.float32) * np.ones(16, np.float32)
CANCELLING[0] = 24
LARGE_ROWS = np.float32([[200], [192]]).repeat(512, 1)
# Rows of one value would be dummy samples.
LARGE_ROWS[:, [1, -1]] = 196
# A sum of so many ones stalls at 2048 if they are added one by one.
ONES = np.ones((1, 3000), np.float32)


def loaded(model, block=8):
    return Simulator(Fp16Accumulation(block)).load(canonicalize(import_model(model)))


@pytest.mark.parametrize(
    ("steps", "total"),
    [
        ("y = MatMul(x, L)", 2048),
        ("a = Cast<to=1>(x) b = Cast<to=1>(L) s = MatMul(a, b) y = Cast<to=10>(s)", 3000),
        ("b = DequantizeLinear(Q, scale) y = MatMul(x, b)", 3000),
        ('y = Einsum<equation="ij,jk,kl->il">(x, L, unit)', 3000),
    ],
    ids=["fp16", "between Casts", "quantized", "three operands"],
)
def test_only_a_product_of_two_fp16_operands_adds_in_fp16(steps, total):
    model = model_of(
        f"(float16[1,3000] x) => (float16[1,1] y) {{ {steps} }}",
        L=ONES.T.astype(np.float16),
        Q=ONES.T.astype(np.int8),
        scale=np.float16(1),
        unit=np.float16([[1]]),
    )
    assert loaded(model, block=1).run({"x": ONES})["y"] == total


def test_a_bf16_product_adds_in_fp32():
    model = lowered(model_of(PRODUCT, W=ONES.T), BF16)
    assert loaded(model, block=1).run({"x": ONES})["y"] == 3008


@pytest.mark.parametrize(("block", "narrow"), [(1, {"dense", "depthwise"}), (8, {"dense"})])
def test_a_depthwise_conv_does_not_run_on_tensor_cores(block, narrow):
    text = """(float[1,4,9] x) => (float[1,4,5] y) {
        [dense] h = Conv<group=2>(x, K) [depthwise] y = Conv<group=4>(h, D) }"""
    model = model_of(text, K=weights(shape=(4, 2, 3)), D=weights(shape=(4, 1, 3)))
    assert set(loaded(lowered(model), block).partial_sums) == narrow


@pytest.mark.parametrize(
    ("steps", "total"),
    [
        (
            """y = If(go) <then_branch = a () => (float[1,1] t) { [dot] t = MatMul(x, W) },
                           else_branch = b () => (float[1,1] e) { e = Identity(zero) }>""",
            2048,
        ),
        (
            """y = Loop(twice, go, zero) <body = b (int64 i, bool c, float[1,1] s) => (bool d, float[1,1] t) {
                d = Identity(c) [dot] p = MatMul(x, W) t = Add(s, p) }>""",
            4096,
        ),
    ],
    ids=["If", "Loop"],
)
def test_a_product_inside_a_body_adds_in_fp16_too(steps, total):
    text = f"(float[1,3000] x, bool go) => (float[1,1] y) {{ {steps} }}"
    model = model_of(text, W=ONES.T, zero=np.float32([[0]]), twice=np.int64(2))
    simulation = loaded(lowered(model), block=1)
    assert simulation.run({"x": ONES, "go": np.array(True)})["y"] == total
    assert simulation.partial_sums == {"dot": 2048}


def test_a_run_leaves_its_inputs_alone_and_can_be_repeated():
    text = """(float16[6,6] x, float[6,6] z) => (float16[6,6] y) {
        h = Cast<to=10>(z) s = MatMul(x, h) y = Max(s, x) }"""
    simulation, x = loaded(model_of(text)), rows(shape=(6, 6))
    first = simulation.run({"x": x, "z": x})["y"].copy()
    simulation.run({"x": 3 * x, "z": x})
    np.testing.assert_array_equal(x, rows(shape=(6, 6)))
    np.testing.assert_array_equal(simulation.run({"x": x, "z": x})["y"], first)


@pytest.mark.parametrize("block", [1, 8, 16])
def test_a_partial_sum_that_overflows_is_measured_and_remembered(block):
    simulation = loaded(lowered(model_of(PRODUCT, W=CANCELLING)), block)
    assert np.isinf(simulation.run({"x": LARGE_ROWS})["y"]).all()
    assert np.isfinite(simulation.run({"x": LARGE_ROWS / 8})["y"]).all()
    assert simulation.partial_sums["dot"] == pytest.approx(
        200 * CANCELLING[:256, 0].sum(), rel=0.05
    )


def test_an_operand_that_is_already_infinite_is_no_overflow_of_the_sum():
    simulation, x = loaded(lowered(model_of(PRODUCT))), rows()
    x[0, 0] = 1e6
    assert np.isinf(simulation.run({"x": x})["y"][0]).all()
    assert simulation.partial_sums["dot"] < 10


def test_an_overflow_in_one_sum_of_the_last_sample_fails_a_plain_conversion(convert):
    x, matrix = rows(shape=(40, 512)), weights(shape=(512, 100))
    x[-1], matrix[:, 77] = 200, CANCELLING[:, 0]
    model = model_of(PRODUCT, W=matrix)
    assert convert(model, {"x": x}, plain=True).report.error == np.inf
    assert convert(model, {"x": x}, plain=True, target="onnxruntime").report.passed


def test_a_sum_that_overflows_on_its_way_gets_an_fp32_accumulator(convert, converter):
    run = convert(model_of(PRODUCT, W=CANCELLING), {"x": LARGE_ROWS}, converter=converter)
    assert run.report.plan.wide_sums == ["dot"] and run.report.low_precision_share == 1
    assert not any("accumulate" in warning for warning in run.report.warnings)
    makers = {node.output[0]: node for node in run.model.graph.node}
    (dot,) = (node for node in run.model.graph.node if node.name == "dot")
    assert [makers[name].op_type for name in dot.input] == ["Cast", "Cast"]
    assert node_types(run.model)["dot"] == FP32
    assert [t.data_type for t in run.model.graph.initializer if len(t.dims) == 2] == [FP16]


@pytest.mark.parametrize(
    ("target", "kept"), [("webgpu", {"dot": "too large"}), ("onnxruntime", {})]
)
def test_that_node_stays_fp32_for_webgpu_and_needs_nothing_for_cuda(convert, target, kept):
    run = convert(model_of(PRODUCT, W=CANCELLING), {"x": LARGE_ROWS}, target=target)
    assert run.report.passed and run.kept == kept and not run.report.plan.wide_sums


def test_a_plan_with_wide_sums_replays_and_is_checked(convert, tmp_path):
    model, data = model_of(PRODUCT, W=CANCELLING), {"x": LARGE_ROWS}
    first = convert(model, data)
    plan = first.result.folder / "plan.json"
    assert convert(model, data, plan=plan).model == first.model
    content = json.loads(plan.read_text())
    assert (content["format_version"], content["nodes"]["dot"]["accumulator"]) == (3, "fp32")
    content["nodes"]["dot"]["type"] = "fp32"
    plan.write_text(json.dumps(content))
    assert convert(model, data, plan=plan).report.low_precision_share == 0
    content["nodes"]["dot"]["op"] = "Conv"
    plan.write_text(json.dumps(content))
    with pytest.raises(InputError, match="'dot' has an accumulator, but is no matrix product"):
        convert(model, data, plan=plan)


def test_the_stored_plan_of_version_2_replays(convert, request):
    plan = request.path.parents[1] / "formats" / "plan-2.json"
    run = convert(model_of(PRODUCT, W=CANCELLING), {"x": LARGE_ROWS}, plan=plan)
    onnx.checker.check_model(run.model)
    assert node_types(run.model)["dot"] == FP32 and run.report.low_precision_share == 1


@pytest.mark.needs("tensorrt_rtx")
def test_tensorrt_parses_the_pattern_with_fp16_operands(convert):
    report = convert(
        model_of(PRODUCT, W=CANCELLING), {"x": LARGE_ROWS}, backends=["tensorrt-rtx"]
    ).report
    assert "heavy layers 1 FP16 with FP32 sums" in report.stages[-1].checks[1].detail
