"""Which node `check` names, and what it calls a follower or harmless."""

import numpy as np
import onnx
import pytest
from candidates import lowered, renumbered

from castguard.commands.check import check
from graphs import BF16, LINEAR, model_of, rows, weights
from hard_cases import AXES, CASES, ROW, keep_first

# For each hard case that a plain conversion breaks: the node at fault, and how.
AT_FAULT = {
    "squares overflow into quiet zeros": ("Mul_s", "overflow"),
    "residual beyond the format": ("MatMul_h", "overflow"),
    "the author's Cast overflows": ("x_in", "overflow"),
    "zero times a mask constant": ("Mul_bias", "overflow"),
    "an epsilon and an unseen zero row": ("Max_d", "underflow"),
    "weights below the subnormals": ("MatMul_h", "underflow"),
    "a length through floats": ("Cast_f", "lost-resolution"),
    "angles at late positions": ("Cast_p", "lost-resolution"),
    "a variance that cancels": ("Sub_v", "divergence"),
    "an outlier in the last sample": ("Mul_s", "overflow"),
    "an overflow inside a branch": ("Mul_s", "overflow"),
    "ids wrap in INT32": ("Cast_n", "integer-wrap"),
}
MASKED = "(float[N,32] x, bool[N,32] keep) => (float[N,32] y)"


@pytest.fixture
def judged(tmp_path):
    def run(reference, candidate, data, **options):
        onnx.save(reference, tmp_path / "reference.onnx")
        onnx.save(candidate, tmp_path / "candidate.onnx")
        paths = tmp_path / "reference.onnx", tmp_path / "candidate.onnx"
        report = check(*paths, data, backends=["simulate"], **options)
        assert not any("search for the node" in warning for warning in report.warnings)
        return report

    return run


def roles(report):
    return {(fault.node, fault.kind): fault.role for fault in report.faults}


def culprit(report):
    assert not report.passed
    assert repr(report.culprit.node or report.culprit.tensor) in report.verdict
    assert report.culprit.advice
    return report.culprit.node, report.culprit.kind


@pytest.mark.parametrize("name", AT_FAULT)
def test_names_the_node_at_fault_whatever_its_name(name, judged, tmp_path):
    case, (node, kind) = CASES[name], AT_FAULT[name]
    model = model_of(case.text, **case.constants)
    report = judged(model, lowered(model), case.unseen, reproducer=tmp_path / "cut")
    assert culprit(report) == (node, kind)
    again = judged(model, renumbered(lowered(model)), case.unseen).culprit
    assert (again.kind, again.op, again.sample) == (kind, report.culprit.op, report.culprit.sample)
    assert again.reference_node == (None if node == "x_in" else node)

    cut = report.reproducer
    assert node in cut.nodes and len(cut.nodes) <= 4
    files = [tmp_path / "cut" / each for each in (cut.model, cut.inputs, cut.expected)]
    onnx.checker.check_model(files[0], full_check=True)
    assert not check(None, *files[:2], reference_outputs=files[2], backends=["simulate"]).passed


@pytest.mark.parametrize(
    "name",
    [
        "residual beyond the format",
        "zero times a mask constant",
        "weights below the subnormals",
        "ids wrap in INT32",
    ],
)
def test_castguards_own_result_is_clean(name, judged, convert):
    case = CASES[name]
    model = model_of(case.text, **case.constants)
    converted = convert(model, case.calibration, **case.options).model
    report = judged(model, renumbered(converted), case.calibration, **case.options)
    assert report.passed and set(roles(report).values()) <= {"harmless"}
    assert max(report.probes.errors.columns[0].errors) < 1e-2


def test_gives_the_values_and_the_sample(judged):
    model = model_of(f"{ROW} {{ [square] s = Mul(x, x) y = Sqrt(s) }}")
    x = np.ones((6, 32), np.float32)
    x[4, 7] = 512
    report = judged(model, lowered(model), {"x": x})
    fault = report.culprit
    assert report.probes.errors.columns[0].errors == [0, np.inf, np.inf]
    assert (fault.sample, fault.index, fault.expected, fault.got) == (
        "sample 4",
        [0, 7],
        260_000,
        np.inf,
    )
    assert (fault.affected, fault.size, fault.type) == (1, 32, "fp16")


def test_the_first_overflow_may_be_in_another_sample_than_the_worst(judged):
    model = model_of(
        f"{ROW} {{ [early] s = Mul(x, x) r = Sqrt(s) g = Mul(x, gain) [late] t = Mul(g, g) u = Sqrt(t) y = Add(r, u) }}",
        gain=np.float32([0, *[100] * 31]),
    )
    x = np.ones((6, 32), np.float32)
    x[1, 1:], x[5, 0] = 10, 300
    report = judged(model, lowered(model), {"x": x})
    assert [(f.node, f.sample) for f in report.faults] == [
        ("early", "sample 5"),
        ("late", "sample 1"),
    ]


def test_a_mask_is_harmless_even_beside_a_real_fault(judged):
    text = f"{MASKED} {{ [mask] bias = Where(keep, zero, big) [scores] s = MatMul(x, W) [square] q = Mul(s, s) r = Sqrt(q) t = Add(r, bias) [soft] p = Softmax(t) y = MatMul(p, V) }}"
    model = model_of(text, zero=np.float32(0), big=np.float32(-3e38))
    keep = keep_first([3, 5, 9, 20, 31, 32]) > 0
    stressed = judged(model, lowered(model), {"x": rows(), "keep": keep})
    assert not stressed.passed and "On masks that are all 0" in stressed.verdict
    small = judged(model, lowered(model), {"x": rows(), "keep": keep}, stress="off")
    assert small.passed and roles(small) == {("mask", "overflow"): "harmless"}
    assert "'soft' absorbs it" in small.faults[0].effect
    assert max(small.probes.errors.columns[0].errors) < 1e-2
    large = judged(model, lowered(model), {"x": rows(1, 200), "keep": keep})
    assert culprit(large) == ("square", "overflow")
    assert roles(large).get(("mask", "overflow"), "harmless") == "harmless"
    keep[2] = False
    assert culprit(judged(model, lowered(model), {"x": rows(), "keep": keep})) == (
        "mask",
        "overflow",
    )


def test_scores_that_overflow_beside_a_mask(judged):
    text = f"{MASKED} {{ [mask] bias = Where(keep, zero, big) [scores] s = MatMul(x, W) t = Add(s, bias) y = Softmax(t) }}"
    model = model_of(text, zero=np.float32(0), big=np.float32(-3e38), W=weights(scale=300))
    report = judged(model, lowered(model), {"x": rows(1, 200), "keep": keep_first([24] * 6) > 0})
    assert culprit(report) == ("scores", "overflow")
    assert roles(report)["mask", "overflow"] == "harmless"


def test_an_fp32_node_only_shows_the_rounding_before_it(judged):
    text = (
        ROW + " {{ a = Mul(x, k) [narrow] h = Cast<to={}>(a) w = Cast<to=1>(h) [sine] y = Sin(w) }}"
    )
    models = [model_of(text.format(code), k=np.float32(500)) for code in (1, 10)]
    report = judged(*models, {"x": rows()})
    assert culprit(report) == ("narrow", "divergence") and "'sine'" in report.culprit.effect


def test_an_overflow_that_a_sigmoid_absorbs_is_harmless(judged):
    model = model_of(
        f"{ROW} {{ n = Neg(x) [exp] e = Exp(n) d = Add(e, one) y = Div(one, d) }}",
        one=np.float32(1),
    )
    report = judged(model, lowered(model), {"x": rows(1, 8)})
    assert report.passed and roles(report) == {("exp", "overflow"): "harmless"}


def test_tells_followers_from_a_second_cause(judged):
    model = model_of(
        f"{ROW} {{ [square] s = Mul(x, x) m = ReduceMean(s, axes) r = Sqrt(m) n = Div(x, r) [norm] l = ReduceL2(n, axes) [divide] u = Div(n, l)"
        " [gain] g = Mul(u, k) [again] h = Mul(g, k) y = Div(h, k) }",
        axes=AXES,
        k=np.float32(1000),
    )
    report = judged(model, lowered(model), {"x": rows(1, 400)})
    assert roles(report) == {
        ("square", "overflow"): "cause",
        ("again", "overflow"): "cause",
        ("divide", "nan"): "follower",
    }
    assert report.faults[-1].follows == "square"


def test_an_overflow_is_not_lost_behind_error_that_builds_up(judged):
    steps = " ".join(f"[add{i}] x{i + 1} = Add(x{i}, tiny)" for i in range(60))
    text = f"(float[N,32] x0) => (float[N,32] y) {{ {steps} b = Mul(x60, big) [square] s = Mul(b, b) y = Sqrt(s) }}"
    model = model_of(text, tiny=np.float32(4e-4), big=np.float32(200))
    report = judged(model, lowered(model), {"x0": np.float32([[1.0, 1.5] * 16])})
    assert culprit(report) == ("square", "overflow")
    assert report.faults[1].node.startswith("add") and report.faults[1].role == "cause"


def test_a_small_early_overflow_comes_first_and_an_absorbed_one_stays_harmless(judged):
    model = model_of(
        f"{ROW} {{ [early] s = Mul(x, x) r = Sqrt(s) n = Div(x, r) h = MatMul(n, W)"
        " q = Mul(h, h) [cube] c = Mul(q, h) d = Mul(c, k) e = Add(d, h) f = Mul(e, k) t = Tanh(f) [late] g = Mul(t, big) u = Mul(g, big) y = Div(u, big) }",
        W=weights(scale=30),
        k=np.float32(0.01),
        big=np.float32(300),
    )
    x = rows(shape=(1, 32))
    x[0, 0] = 300
    report = judged(model, lowered(model), {"x": x})
    assert culprit(report) == ("early", "overflow")
    assert roles(report)["cube", "overflow"] == "harmless"


def test_a_probability_that_vanishes_before_a_log(judged):
    model = model_of(f"{ROW} {{ [soft] p = Softmax(x) y = Log(p) }}")
    assert culprit(judged(model, lowered(model), {"x": rows(1, 8)})) == ("soft", "underflow")


@pytest.mark.parametrize("loop", ["Loop", "Scan"])
@pytest.mark.parametrize("rename", [lambda model: model, renumbered])
def test_inside_a_loop(loop, rename, judged):
    step = "[grow] b = Mul(a, k) [mix] d = Add(b, x)"
    body = {
        "Loop": f'z = Loop(turns, "", x) <body = g (int64 i, bool c, float[N,32] a) => (bool e, float[N,32] d) {{ e = Identity(c) {step} }}>',
        "Scan": f"z = Scan(x, ticks) <num_scan_inputs = 1, body = g (float[N,32] a, int64 i) => (float[N,32] d) {{ {step} }}>",
    }[loop]
    model = model_of(
        f"{ROW} {{ [repeat] {body} y = Sqrt(z) }}",
        k=np.float32(16),
        turns=np.array(6),
        ticks=np.arange(6),
    )
    fault = judged(model, rename(lowered(model)), {"x": np.full((2, 32), 2, np.float32)}).culprit
    assert (fault.reference_node or fault.node, fault.kind) == ("grow", "overflow")
    assert fault.inside[0].endswith("iteration 3")


def test_a_branch_that_goes_the_other_way(judged):
    model = model_of(
        f"{ROW} {{ top = ReduceMax<keepdims=0>(x) [test] c = Greater(top, one)"
        " y = If(c) <then_branch = t () => (float[N,32] a) { a = MatMul(x, W) }, else_branch = e () => (float[N,32] b) { b = MatMul(x, V) }> }",
        one=np.float32(1),
    )
    report = judged(model, lowered(model), {"x": np.full((1, 32), 1.0001, np.float32)})
    assert culprit(report) == ("test", "divergence")


def test_a_wrap_that_crashes_a_later_node(judged):
    text = "(int64[N] ids) => (float[N,32] y) { [narrow] n = Cast<to=3>(ids) w = Cast<to=7>(n) [look] y = Gather(E, w) }"
    wide = model_of(text.replace("to=3", "to=7"), E=weights(shape=(130, 32)))
    model = model_of(text, E=weights(shape=(130, 32))[:100])
    report = judged(wide, model, {"ids": np.array([1, 2, 129])})
    assert culprit(report) == ("narrow", "integer-wrap")
    assert report.culprit.sample == "sample 2"
    assert roles(report)["look", "crash"] == "follower"


@pytest.mark.parametrize(
    "old, new, constants, expected, word",
    [
        ("", "", {"V": weights(99)}, ("second", "divergence"), "constant 'V' differs"),
        ("Relu", "Abs", {}, ("act", "divergence"), "other values"),
        ("", "", {"W": weights(10, 4)}, ("first", "divergence"), "2^2 times"),
        (
            "[act] a = Relu(h)",
            "[act] r = Relu(h) [guard] a = Min(r, top)",
            {"top": np.float32(1)},
            ("guard", "saturation"),
            "bounds",
        ),
    ],
)
def test_faults_that_are_not_rounding(old, new, constants, expected, word, judged):
    candidate = lowered(model_of(LINEAR.replace(old, new), **constants))
    report = judged(model_of(LINEAR), candidate, {"x": rows()})
    assert culprit(report) == expected
    assert word in report.culprit.detail


def test_like_nodes_are_told_apart_by_their_weights(judged):
    heads = ["[q] a = MatMul(x, W)", "[k] b = MatMul(x, V)", "[v] c = MatMul(x, U)"]
    text = ROW + " {{ {} s = Add(a, b) t = Add(s, c) y = Tanh(t) }}"
    model = model_of(text.format(" ".join(heads)), U=weights(3))
    shuffled = renumbered(lowered(model_of(text.format(" ".join(heads[::-1])), U=weights(3))))
    report = judged(renumbered(model), shuffled, {"x": rows()})
    assert report.paired_tensors == report.total_tensors
    assert max(report.probes.errors.columns[0].errors) < 2e-3


def test_a_fault_after_nodes_that_the_candidate_has_fused(judged):
    tail = "[grow] h = MatMul(n, W) [square] s = Mul(h, h) y = Sqrt(s)"
    norm = "m = ReduceMean(x, axes) c = Sub(x, m) q = Mul(c, c) v = ReduceMean(q, axes) r = Sqrt(v) n = Div(c, r)"
    model = model_of(f"{ROW} {{ {norm} {tail} }}", axes=AXES, W=weights(scale=300))
    fused = model_of(
        f"{ROW} {{ n = LayerNormalization(x, g) {tail} }}",
        g=np.ones(32, np.float32),
        W=weights(scale=300),
    )
    fault = judged(model, renumbered(lowered(fused)), {"x": rows()}).culprit
    assert (fault.reference_node, fault.kind) == ("square", "overflow")


def test_inputs_of_another_type(judged):
    model = model_of(LINEAR)
    assert judged(model, lowered(model, keep_io=False), {"x": rows()}).passed
    report = judged(model, lowered(model, keep_io=False), {"x": rows(1, 1e5)})
    assert culprit(report) == (None, "overflow") and report.culprit.tensor == "x"


def test_bf16_has_its_own_budget_and_a_tight_one_blames_the_largest_error(judged):
    model = model_of(f"{ROW} {{ h = MatMul(x, W) [narrow] b = Cast<to=1>(h) y = MatMul(b, V) }}")
    report = judged(model, lowered(model, BF16), {"x": rows()})
    assert report.passed and report.precision == "bf16" and "0.05" in report.verdict
    mixed = model_of(
        f"{ROW} {{ h = MatMul(x, W) [narrow] l = Cast<to=16>(h) b = Cast<to=1>(l) y = MatMul(b, V) }}"
    )
    assert culprit(judged(model, mixed, {"x": rows()}, max_error=1e-4)) == ("narrow", "divergence")


@pytest.mark.parametrize(
    "scale, expected", [(0.02, None), (0.004, "saturation"), (2, "lost-resolution")]
)
def test_a_quantized_candidate(scale, expected, judged):
    # As quantizers do, it leaves the Relu to a Q whose range starts at zero.
    text = f"{ROW} {{ [first] a = MatMul(x, W) [quantize] q = QuantizeLinear(a, s, z) d = DequantizeLinear(q, s, z) [second] y = MatMul(d, V) }}"
    report = judged(
        model_of(LINEAR), model_of(text, s=np.float32(scale), z=np.uint8(0)), {"x": rows()}
    )
    assert report.precision == "int8"
    assert (
        report.probes.scales[0].fit
        == {None: "fits", "saturation": "clips", "lost-resolution": "wastes"}[expected]
    )
    assert culprit(report) == ("quantize", expected) if expected else report.passed


def test_a_result_that_underflows_is_not_laid_to_the_rounding_of_its_weights(judged):
    model = model_of(f"{ROW} {{ [small] y = MatMul(x, W) }}", W=weights(scale=3e-3))
    report = judged(model, lowered(model), {"x": np.sign(rows()) * np.float32(2**-14)})
    assert culprit(report) == ("small", "underflow")
    assert "Its result" in report.culprit.detail


def test_a_rounded_constant_is_not_called_another_constant(judged):
    model = model_of(f"{ROW} {{ [centre] y = Sub(x, mean) }}", mean=np.float32(1000.2))
    report = judged(model, lowered(model), {"x": np.rint(rows()) + 1000})
    assert culprit(report) == ("centre", "lost-resolution")
    assert "FP32" in report.culprit.advice


def test_an_input_that_underflows_gets_a_reproducer(judged, tmp_path):
    model, data = model_of(LINEAR), {"x": rows(1, 1e-9)}
    report = judged(model, lowered(model, keep_io=False), data, reproducer=tmp_path / "cut")
    assert culprit(report) == (None, "underflow")
    cut = report.reproducer
    files = [tmp_path / "cut" / each for each in (cut.model, cut.inputs, cut.expected)]
    assert not check(None, *files[:2], reference_outputs=files[2], backends=["simulate"]).passed


def test_a_fault_among_integer_nodes_is_said_to_be_uncertain(judged):
    text = f"""{ROW} {{ q = QuantizeLinear(x, s, z) p = QLinearMatMul(q, s, z, Q, s, z, s, z)
        y = DequantizeLinear(p, s, z) }}"""
    eye = np.eye(32, dtype=np.int8)
    candidate = model_of(text, s=np.float32(0.01), z=np.int8(0), Q=eye * 100)
    reference = model_of(f"{ROW} {{ y = MatMul(x, W) }}", W=eye.astype(np.float32))
    report = judged(reference, candidate, {"x": rows(1, 9)})
    assert not report.passed and "Integer tensors are not compared" in " ".join(report.warnings)


SUMMED = "(float[N,4096] x) => (float[N,2] y) { [sum] h = MatMul(x, K) [half] y = Mul(h, half) }"


@pytest.mark.parametrize(
    ("row", "kind", "words"),
    [
        (np.full(4096, 1.001), "divergence", "partial sums are rounded"),
        (np.repeat([128, -127], 2048), "overflow", "result fits, but a partial sum passes"),
        (np.full(4096, 128), "overflow", "Its result passes FP16's limit"),
    ],
)
def test_an_fp16_accumulator_is_blamed_only_for_its_own_fault(row, kind, words, judged, tmp_path):
    model = model_of(SUMMED, K=np.full((4096, 2), 1.1, np.float32), half=np.float32(0.3))
    report = judged(model, lowered(model), {"x": np.float32([row])}, reproducer=tmp_path / "cut")
    assert culprit(report) == ("sum", kind) and words in report.culprit.detail
    assert ("FP32 accumulator" in report.culprit.advice) == ("partial" in words)
    assert report.reproducer.nodes == ["sum"]


def test_an_fp16_accumulator_is_blamed_behind_another_fault_too(judged):
    text = "(float[N,40000] x) => (float[N,2] y) { [scale] s = Mul(x, k) [sum] y = MatMul(s, K) }"
    model, other = (
        model_of(text, K=np.ones((40000, 2), np.float32), k=np.float32(k)) for k in (0.5, 1.5)
    )
    report = judged(model, lowered(other), {"x": np.ones((1, 40000), np.float32)})
    assert culprit(report) == ("scale", "divergence")
    assert roles(report)["sum", "divergence"] == "cause"
