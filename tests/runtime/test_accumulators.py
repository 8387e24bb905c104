"""The pessimistic simulator, and what the plan does about sums."""

import json

import numpy as np
import onnx
import pytest

from castguard import InputError
from castguard.runtime.kernels import Kernels
from castguard.runtime.simulate.fp16_accumulation import accumulate_in_fp16, halfway_sums, terms_of
from graphs import FP16, FP32, LINEAR, error, graph_of, model_of, node_types, rows, run_ort, weights

PRODUCT = "(float[N,K] x) => (float[N,M] y) { [dot] y = MatMul(x, W) }"
# Each result is small, but the first half of its terms alone passes 65504.
CANCELLING = np.repeat([[4], [-4]], 256, axis=0).astype(np.float32) * np.ones(16, np.float32)
CANCELLING[0] = 24
LARGE_ROWS = np.full((2, 512), 200, np.float32)


def node_for(op, a, b):
    text = f"(float{list(a.shape)} a, float{list(b.shape)} b) => (float y) {{ y = {op}(a, b) }}"
    model = model_of(text)
    model.graph.output[0].type.tensor_type.ClearField("shape")
    return graph_of(text).nodes[0], run_ort(model, {"a": a, "b": b})[0]


def kernels():
    return Kernels(graph_of(LINEAR))


def added_one_by_one(a, b):
    total = np.zeros((len(a), b.shape[1]), np.float16)
    for column, row in zip(a.T, b, strict=True):
        total += np.outer(column, row).astype(np.float16)
    return total


@pytest.mark.parametrize(
    ("op", "left", "right"),
    [
        ("MatMul", (2, 1, 3, 5), (4, 5, 6)),
        ("MatMul", (5,), (2, 5, 3)),
        ("MatMul", (2, 3, 5), (5,)),
        ("Gemm<transA=1>", (5, 3), (5, 4)),
        ("Gemm<transB=1>", (3, 5), (4, 5)),
        (
            "Conv<pads=[1,0,2,1], strides=[2,1], dilations=[1,2], group=2>",
            (2, 4, 7, 8),
            (6, 2, 3, 2),
        ),
        ('Conv<auto_pad="SAME_LOWER", strides=[2]>', (1, 3, 9), (2, 3, 4)),
        ('Conv<auto_pad="SAME_UPPER">', (1, 2, 4, 4, 4), (2, 2, 2, 2, 2)),
        ("ConvTranspose<pads=[1,0,0,1], strides=[2,3], group=2>", (1, 4, 4, 3), (4, 3, 3, 2)),
        ('ConvTranspose<auto_pad="SAME_UPPER", strides=[2]>', (1, 2, 5), (2, 3, 3)),
    ],
)
def test_the_terms_add_up_to_the_result(op, left, right):
    a, b = rows(1, shape=left), rows(2, shape=right)
    node, result = node_for(op, a, b)
    terms = terms_of(node, a, b, result.shape, np.arange(result.size))
    np.testing.assert_allclose(terms.sum(1), result.ravel(), atol=1e-5)
    first_half = terms[:, : -(-terms.shape[1] // 2)].sum(1)
    np.testing.assert_allclose(halfway_sums(node, a, b, kernels()).ravel(), first_half, atol=1e-5)


def test_a_small_product_is_repeated_exactly():
    a, b = (each.astype(np.float16).astype(np.float32) for each in (rows(), weights()))
    node, result = node_for("MatMul", a, b)
    accumulate_in_fp16(node, [a, b], result, kernels())
    assert (result.astype(np.float16) == added_one_by_one(a, b)).mean() > 0.99


@pytest.mark.parametrize("kind", ["mixed signs", "like signs", "one large row"])
def test_a_large_product_gets_an_error_of_the_right_size(kind):
    a, b = rows(shape=(24, 6000)), weights(shape=(6000, 40))
    if kind == "like signs":
        a, b = np.abs(a), np.abs(b)
    a[0] *= 100 if kind == "one large row" else 1
    node, exact = node_for("MatMul", a, b)
    result = exact.copy()
    accumulate_in_fp16(node, [a, b], result, kernels())
    assert 0.6 < error(exact, result) / error(exact, added_one_by_one(a, b)) < 1.6


def test_an_outlier_keeps_its_error_to_itself_whichever_elements_are_sampled():
    a, b = rows(shape=(48, 1536)), weights(shape=(1536, 64))
    a[0, 700], b[700] = 300, 0
    b[700, :16] = 1
    node, exact = node_for("MatMul", a, b)
    real = error(exact[1:], added_one_by_one(a, b)[1:])
    for seed in range(20):
        node.name, result = str(seed), exact.copy()
        accumulate_in_fp16(node, [a, b], result, kernels())
        assert 0.6 < error(exact[1:], result[1:]) / real < 1.6


def test_the_pessimistic_figure_warns_and_does_not_decide(convert):
    model = model_of(PRODUCT, W=np.ones((6000, 4), np.float32))
    report = convert(model, {"x": np.ones((1, 6000), np.float32)}).report
    check = report.stages[-1].checks[0]
    # Such a sum stops growing at 2048.
    assert report.passed and check.error == 0
    assert check.pessimistic_error == pytest.approx(1 - 2048 / 6000)
    assert any("accumulate in FP16 would miss the budget" in text for text in report.warnings)


def test_short_sums_give_no_warning_and_bf16_no_figure(convert):
    report = convert(model_of(LINEAR), {"x": rows()}).report
    check = report.stages[-1].checks[0]
    assert check.error < check.pessimistic_error < 1e-2 and not report.warnings
    bf16 = convert(model_of(LINEAR), {"x": rows()}, precision="bf16").report
    assert bf16.stages[-1].checks[0].pessimistic_error is None


def test_a_sum_that_overflows_on_its_way_gets_an_fp32_accumulator(convert, converter):
    run = convert(model_of(PRODUCT, W=CANCELLING), {"x": LARGE_ROWS}, converter=converter)
    assert run.report.plan.wide_sums == ["dot"] and run.report.low_precision_share == 1
    assert not any("accumulate" in warning for warning in run.report.warnings)
    makers = {node.output[0]: node for node in run.model.graph.node}
    (dot,) = (node for node in run.model.graph.node if node.name == "dot")
    assert [makers[name].op_type for name in dot.input] == ["Cast", "Cast"]
    assert node_types(run.model)["dot"] == FP32
    assert [t.data_type for t in run.model.graph.initializer if len(t.dims) == 2] == [FP16]


def test_for_onnx_runtime_that_node_stays_fp32(convert):
    run = convert(model_of(PRODUCT, W=CANCELLING), {"x": LARGE_ROWS}, target="onnxruntime")
    assert run.kept == {"dot": "too large"} and not run.report.plan.wide_sums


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
    with pytest.raises(InputError, match="'dot' has an accumulator, but is no MatMul"):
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
