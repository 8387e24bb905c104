"""`castguard scan`: which Casts are a real risk, with and without data."""

import json
from pathlib import Path

import numpy as np
import onnx
import pytest

from castguard.base.errors import InputError
from castguard.base.formats.audit import load_scan
from castguard.commands.cli.main import main
from castguard.commands.scan import scan
from graphs import model_of

TO_FP16 = "(float[N] x) => (float16[N] y) { [cast] y = Cast<to=10>(x) }"
TO_INT32 = "(int64[N] x) => (int32[N] y) { [cast] y = Cast<to=6>(x) }"
BUCKET = "(float[N] x) => (int64[N] y) {{ l = Log(x) [cast] b = Cast<to=7>(l) c = Add(b, one) {} }}"


@pytest.fixture
def scanned(tmp_path):
    def run(text, x=None, domains="", **options):
        constants = {"one": np.array(1), "zero": np.float32(0), "big": np.float32(1e6)}
        onnx.save(model_of(text, domains=domains, **constants), tmp_path / "model.onnx")
        return scan(tmp_path / "model.onnx", None if x is None else {"x": x}, **options)

    return run


@pytest.mark.parametrize(
    "text, x, level, risk",
    [
        (TO_FP16, None, "risk", "float-overflow"),
        (TO_FP16, np.float32([1, -300]), "safe", "float-overflow"),
        (TO_FP16, np.float32([1, 30000]), "risk", "float-overflow"),
        (TO_FP16, np.float32([1, 70000]), "fault", "float-overflow"),
        (TO_FP16, np.float32([1e-9, 1e-8]), "fault", "float-underflow"),
        (TO_INT32, None, "risk", "integer-wrap"),
        (TO_INT32, np.array([1, 2**31]), "fault", "integer-wrap"),
        (
            "(int64[N] x) => (float16[N] y) { [cast] y = Cast<to=10>(x) }",
            np.array([2049]),
            "fault",
            "integer-resolution",
        ),
        (
            "(int64[N] x) => (float[N] y) { [cast] y = Cast<to=1>(x) }",
            None,
            "safe",
            "integer-resolution",
        ),
        (
            "(float[N] x) => (float16[N] y) { s = Sigmoid(x) [cast] y = Cast<to=10>(s) }",
            None,
            "safe",
            "float-underflow",
        ),
        (
            "(float[N] x) => (int32[1] y) { s = Shape(x) [cast] y = Cast<to=6>(s) }",
            None,
            "safe",
            "harmless",
        ),
        (
            "(float16[N] x) => (float16[N] y) { [cast] k = Cast<to=10>(big) y = Mul(x, k) }",
            None,
            "fault",
            "float-overflow",
        ),
        (BUCKET.format("y = Identity(c)"), np.float32([0, 5]), "fault", "float-to-int-range"),
        (
            BUCKET.format("p = Greater(x, zero) y = Where(p, c, one)"),
            np.float32([0, 5]),
            "note",
            "float-to-int-range",
        ),
    ],
)
def test_levels(text, x, level, risk, scanned):
    report = scanned(text, x)
    (cast,) = report.casts
    assert (cast.node, cast.level, cast.risk) == ("cast", level, risk)
    assert report.passed == (level in ("safe", "note"))
    assert bool(cast.advice) == (level != "safe")


def test_a_cast_in_a_branch_that_no_sample_takes(scanned):
    text = (
        "(float[N] x) => (float[N] y) { top = ReduceMax<keepdims=0>(x) c = Greater(top, big) y = If(c) <"
        " then_branch = t () => (float[N] a) { [inner] h = Cast<to=10>(x) a = Cast<to=1>(h) },"
        " else_branch = e () => (float[N] b) { b = Neg(x) }> }"
    )
    first = scanned(text, np.float32([1, 2])).casts[0]
    assert (first.node, first.level, first.evidence) == ("inner", "risk", "unknown")
    assert "No sample reaches it" in first.detail


def test_an_earlier_overflow_does_not_spoil_a_later_cast(scanned):
    text = "(float[N] x) => (int32[N] y) { [first] h = Cast<to=10>(x) r = Sqrt(h) [second] y = Cast<to=6>(r) }"
    levels = {cast.node: cast.level for cast in scanned(text, np.float32([1e6])).casts}
    assert levels == {"first": "fault", "second": "safe"}


def test_trust_and_headroom(scanned):
    assert scanned(TO_INT32, np.array([2**31]), trust="cast").casts[0].level == "note"
    assert scanned(TO_FP16, np.float32([30000]), headroom=2).passed
    with pytest.raises(InputError, match="Did you mean 'headroom'"):
        scanned(TO_FP16, headrom=2)


def test_without_data_the_model_need_not_run(scanned):
    text = "(float[N] x) => (float[N] y) { [cast] h = Cast<to=10>(x) y = my.Plugin(h) }"
    assert scanned(text, domains=', "my": 1').casts[0].level == "risk"


def test_command(workspace, capsys):
    assert main(["scan", "model.onnx"]) == 0
    assert "no Casts" in capsys.readouterr().out
    model = model_of(TO_FP16)
    model.graph.node[0].name = name = "</script><b>[red]\x1b[2J"
    onnx.save(model, "model.onnx")
    np.savez("calib.npz", x=np.float32([1, 7e4]))
    assert main(["scan", "model.onnx", "--calib", "calib.npz", "--json", "-o", "out"]) == 1
    out, err = capsys.readouterr()
    assert json.loads(out)["casts"][0]["node"] == load_scan("out/report.json").casts[0].node == name
    assert "</script><b>[red]" in err and "\x1b[2J" not in err and "70000" in err
    assert main(["scan", "model.onnx", "--calib", "model.onnx"]) == 2


def test_a_report_of_format_1_still_opens():
    report = load_scan(Path(__file__).parents[1] / "formats" / "scan-1.json")
    assert [cast.level for cast in report.casts] == ["fault", "safe"]


def test_a_result_that_is_an_output_too_is_not_discarded(scanned):
    text = "(float[N] x) => ({}) {{ [cast] b = Cast<to=7>(x) c = IsNaN(x) y = Where(c, one, b) }}"
    for outputs, level in (("int64[N] y", "note"), ("int64[N] y, int64[N] b", "fault")):
        assert scanned(text.format(outputs), np.float32([np.nan, 1])).casts[0].level == level


def test_a_constant_behind_an_identity_needs_no_data(scanned):
    text = "(float16[N] x) => (float16[N] y) { i = Identity(big) k = Cast<to=10>(i) y = Add(x, k) }"
    assert scanned(text).casts[0].level == "fault"


def test_parsed_strings_are_not_proved_to_fit(scanned):
    assert scanned(TO_FP16.replace("float[N] x", "string[N] x")).casts[0].level == "note"


def test_a_batch_size_without_data_gets_a_warning(scanned):
    assert "--calib" in scanned(TO_FP16, batch_size=2).warnings[0]


@pytest.mark.parametrize(
    "outputs, level", [("float[K] y", "note"), ("float[K] y, int32[1] e", "fault")]
)
def test_int64_max_may_wrap_only_if_it_just_ends_a_slice(tmp_path, outputs, level):
    text = f"(float[5] x) => ({outputs}) {{ e = Cast<to=6>(end) y = Slice(x, start, e) }}"
    model = model_of(text, start=np.int32([1]), end=np.array([2**63 - 1]))
    onnx.save(model, tmp_path / "model.onnx")
    assert [cast.level for cast in scan(tmp_path / "model.onnx").casts] == [level]
