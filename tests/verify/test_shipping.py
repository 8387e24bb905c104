"""What the default command passes, and what its exit status promises."""

import subprocess
import sys

import numpy as np
import onnx
import onnxruntime
import pytest
from candidates import lowered

import castguard
from castguard.planning.search.driver import hold_out, ratio_to_expect
from castguard.verify import saved_file
from graphs import LINEAR, error, model_of, ops_of, rows, run_truly, weights

F = np.float32
# Adding and subtracting a large constant stands for any step that FP16 harms.
HARMED = "h = MatMul(x, W) a = Add(h, big) b = Sub(a, big)"
TWO = (
    "(float[N,32] x) => (float[N,32] y, float[N,32] z) { y = MatMul(x, V) "
    + HARMED
    + " z = MatMul(b, V) }"
)


def both(model, run, feed):
    return run_truly(model, feed)[0], run_truly(run.model, feed)[0]


def test_a_scalar_near_zero_costs_nothing(convert):
    model = model_of(
        "(float[N,32] x) => (float[N,1] y) { y = MatMul(x, V) }", V=weights(shape=(32, 1))
    )
    data = rows(shape=(256, 32))
    assert convert(model, data).report.low_precision_share == 1
    assert convert(model, data, max_error=1e-2).report.low_precision_share == 0


def test_a_blank_sample_costs_nothing(convert):
    model = model_of(
        "(float[N,32] x) => (float[N,32] y) { l = MatMul(x, W) m = Add(l, low) y = Sigmoid(m) }",
        W=weights(scale=8),
        low=F(-17),
    )
    report = convert(model, rows() * F([[0.01], [1], [1], [1], [1], [1]])).report
    assert report.low_precision_share == 1 and "after 1 trial" in str(report.stages)


def test_a_small_output_is_still_judged(convert):
    model = model_of(
        f"(float[N,32] x) => (float[N,32] y) {{ {HARMED} y = Mul(b, tiny) }}",
        big=F(500),
        tiny=F(1e-3),
    )
    assert error(*both(model, convert(model, rows()), {"x": rows(2)})) < 1e-2


@pytest.mark.parametrize(
    "masking",
    ["m = Add(l, first) y = Add(m, second)", "m = Where(keep, l, low) y = Add(m, second)"],
)
@pytest.mark.parametrize("level", [-1e4, -300])
def test_logits_are_judged_beside_their_masks(convert, masking, level):
    first, second = np.zeros((2, 5000), F)
    first[:40], second[20:60] = level, level
    model = model_of(
        f"(float[N,32] x) => (float[N,5000] y) {{ {HARMED} l = MatMul(b, V) {masking} }}",
        **{
            "V": weights(shape=(32, 5000)),
            "big": F(500),
            "first": first,
            "second": second,
            "keep": first == 0,
            "low": F(level),
        },
    )
    assert error(*(y[:, 60:] for y in both(model, convert(model, rows()), {"x": rows()}))) < 1e-2


def test_ids_in_a_float_table_stay_whole(convert):
    model = model_of(
        "(float[N,32] x) => (float[N] y) { l = MatMul(x, W) i = ArgMax<axis=1, keepdims=0>(l) y = Gather(ids, i) }",
        ids=np.arange(32, dtype=F) + 5001,
    )
    np.testing.assert_array_equal(*both(model, convert(model, rows()), {"x": rows()}))


def test_outputs_that_nobody_reads(convert):
    model = model_of(TWO, big=F(500))
    assert convert(model, rows(), stress="off").kept
    ignored, dropped = (
        convert(model, rows(), stress="off", **{key: "z"})
        for key in ("ignore_output", "drop_output")
    )
    assert not ignored.kept and len(ignored.model.graph.output) == 2
    assert [o.name for o in dropped.model.graph.output] == ["y"] and "Sub" not in ops_of(
        dropped.model
    )
    assert castguard.check(
        model, dropped.model, rows(), backends=["simulate"], drop_output="z"
    ).passed


def test_a_simulated_session_stands_in_for_onnx_runtime_and_rounds(tmp_path):
    model = lowered(
        model_of(f"(float[N,32] x) => (float[N,32] y) {{ {HARMED} y = Neg(b) }}", big=F(500)),
        keep_io=False,
    )
    onnx.helper.set_model_props(model, {"character": "abc"})
    onnx.save(model, path := tmp_path / "half.onnx")
    real, feed = (
        onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"]),
        {"x": rows().astype("e")},
    )
    for ours in (
        castguard.SimulatedSession(path, providers=["CUDAExecutionProvider"]),
        castguard.SimulatedSession(path.read_bytes()),
    ):
        assert [tuple(a) for a in ours.get_inputs()] == [
            (a.name, a.shape, a.type) for a in real.get_inputs()
        ]
        assert ours.get_modelmeta().custom_metadata_map == real.get_modelmeta().custom_metadata_map
        (got,) = ours.run(None, feed)
        assert got.dtype == np.float16 and error(run_truly(model, feed)[0], got) < 0.02 < error(
            real.run(None, feed)[0], got
        )


@pytest.mark.parametrize(("drop", "is_searched"), [("0.001", True), ("50%", False)])
def test_a_metric_decides_and_guides_the_search(cli, workspace, drop, is_searched):
    onnx.save(model_of(TWO, big=F(500)), "model.onnx")
    (workspace / "mine.py").write_text(
        "import numpy as np\nX = np.load('calib.npz')['x']\nfirst = []\n"
        "def closeness(session):\n"
        "    first.extend(z := session.run(['z'], {'x': X}))\n"
        "    return 1 - abs(z[0] - first[0]).mean()\n"
    )
    status, out, _ = cli(
        "--metric", "mine.py:closeness", "--metric-drop", drop, "--stress=off", "-v"
    )
    assert (
        status == 0 and "against 1 in FP32" in out and ("add too much error" in out) == is_searched
    )
    assert (
        cli(
            "--metric",
            "mine.py:closeness",
            "--metric-drop",
            "0.001",
            "--search-time",
            "0",
            "--stress",
            "off",
        )[0]
        == 1
    )
    assert cli("--metric", "mine.py:absent")[0] == 2


def test_the_summary_says_what_unseen_samples_show(cli):
    np.savez("many.npz", x=rows(shape=(59, 32)))
    assert (
        "59 samples that no search has seen passed, which rules out a miss rate above 5%"
        in cli("-v", calib="many.npz")[1]
    )
    onnx.save(model_of(TWO, big=F(500)), "model.onnx")
    assert (
        "2 samples that no search has seen passed: too few to tell" in cli("--stress=off", "-v")[1]
    )


def test_held_out_samples_are_never_the_worst_and_a_wide_spread_is_feared():
    assert hold_out([4, 0, 1, 2, 3, 5]) == {1, 3} and hold_out([0, 1]) == set()
    assert (
        ratio_to_expect([0.6, 0.62], [0.61, 0.63]) < 0.7
        and ratio_to_expect([0.6, 0.2], [0.1, 0.65]) > 1
    )


def test_when_only_validation_data_misses_it_says_so(cli):
    np.savez("loud.npz", x=rows(scale=1e6))
    status, out, _ = cli("--validation", "loud.npz")
    assert status == 1 and "Only the validation data misses" in out and "into --calib" in out


def test_no_gain_is_the_first_word_and_min_share_a_gate(cli):
    status, out, _ = cli("--max-error", "1e-6")
    assert (
        status == 0
        and out.startswith("NO GAIN")
        and "output 'y'" in out.splitlines()[0]
        and "sample" in out.splitlines()[0]
    )
    status, out, _ = cli("--max-error", "1e-6", "--min-share", "90%")
    assert status == 1 and "--min-share asks for 90%" in out and "rejected.onnx" in out
    assert cli("--min-share", "1")[0] == 0


@pytest.mark.parametrize("product", ["MatMul(t, S)", "MatMul(S, t)"])
@pytest.mark.parametrize("perm", ["1,0,2", "1,2,0"])
def test_the_result_loads_in_onnx_runtime_at_its_defaults(convert, perm, product):
    model = model_of(
        f"(float[8,8,8] x) => (float[8,8,8] y) {{ t = Transpose<perm=[{perm}]>(x) y = {product} }}",
        S=weights(shape=(8, 8)),
    )
    feed = {"x": rows(shape=(8, 8, 8))}
    run = convert(model, [feed], target="onnxruntime")
    load = "import onnxruntime as o, sys; o.InferenceSession(sys.argv[1], providers=['CPUExecutionProvider'])"
    assert subprocess.run([sys.executable, "-c", load, run.result.model_path]).returncode == 0
    assert run.report.low_precision_share == 1 and error(*both(model, run, feed)) < 1e-2


def test_a_file_that_does_not_load_is_rejected(convert, monkeypatch):
    monkeypatch.setattr(
        "castguard.verify.saved_file._load_fault",
        lambda graph, scratch, path=None: "died" if path else None,
    )
    result = convert(model_of(LINEAR), rows()).result
    assert not result.passed and "does not load" in result.report.verdict
    assert "rejected.onnx" in result.report.files and "model.onnx" not in result.report.files


@pytest.mark.parametrize(
    "has_builder", [False, pytest.param(True, marks=pytest.mark.needs("tensorrt_rtx"))]
)
def test_a_graph_that_the_target_cannot_parse_fails(convert, monkeypatch, has_builder):
    if not has_builder:
        monkeypatch.setattr(
            "castguard.targets.tensorrt.backend.TensorRTBackend.is_installed", False
        )
    model = model_of("(float[1,32,32] x) => (float[1] y) { h = MatMul(x, W) y = Det(h) }")
    report = convert(
        model, [{"x": np.eye(32, dtype=F)[None]}], backends=[], verify="final", max_error=1
    ).report
    assert not report.passed and "Det" in report.verdict


@pytest.mark.needs("tensorrt_rtx")
def test_a_gap_of_tensorrt_rtx_alone_is_a_warning(convert, no_gpu):
    model = model_of(
        "(float[1,32] x) => (float[1,32] y, int64[2,K] z) { y = MatMul(x, W) z = NonZero(x) }"
    )
    report = convert(model, rows(), backends=[], verify="final").report
    assert report.passed and any("No engine was built" in warning for warning in report.warnings)


@pytest.mark.parametrize("stale", ["h", "y"])
def test_check_fails_a_model_whose_declared_type_is_stale(stale):
    model = model_of(LINEAR)
    candidate = onnx.shape_inference.infer_shapes(lowered(model))
    wrong = {1: 10, 10: 1}
    info = next(
        i for i in (*candidate.graph.value_info, *candidate.graph.output) if i.name == stale
    )
    info.type.tensor_type.elem_type = wrong[info.type.tensor_type.elem_type]
    report = castguard.check(model, candidate, rows(), backends=["simulate"])
    assert not report.passed and (report.culprit.kind, report.culprit.tensor) == (
        "wrong-type",
        stale,
    )


def test_a_graph_too_large_to_load_quickly_passes_and_says_so(convert, monkeypatch):
    monkeypatch.setattr("castguard.verify.saved_file.MOST_LOW_PRECISION_TENSORS", 1)
    report = convert(model_of(LINEAR), rows()).report
    assert report.passed and any("was not loaded in ONNX Runtime" in w for w in report.warnings)


def test_a_large_model_is_loaded_without_its_matrices(convert, monkeypatch):
    monkeypatch.setattr(saved_file, "MOST_LOADED_BYTES", 0)
    loaded, load = [], saved_file.LOADER.call
    monkeypatch.setattr(
        saved_file.LOADER, "call", lambda *a: loaded.append(onnx.load(a[1])) or load(*a)
    )
    model = model_of(LINEAR, W=weights(shape=(32, 16384)), V=weights(shape=(16384, 32)))
    converted = convert(model, rows())
    assert len(converted.model.graph.input) == 1 and not converted.report.warnings
    assert len(loaded[0].graph.input) == 3 and not loaded[0].graph.initializer
