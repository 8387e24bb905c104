"""What the terminal shows: ten lines at most for a pass, and a cause and a remedy for a failure."""

import re
from pathlib import Path

import numpy as np
import onnx
import pytest

import castguard
from castguard import load_report
from castguard.commands.cli.main import main
from castguard.report.short_form import render_markdown
from graphs import model_of, rows, weights

OVERFLOWING = """(float[N,32] x) => (float[N,32] y) {
    [first] h = MatMul(x, W) [grow] e = Mul(h, h) [back] s = Sqrt(e) y = MatMul(s, W) }"""


def lines_by_label(out):
    return {line[:11].strip(): line[12:] for line in out.splitlines()}


@pytest.fixture
def overflowing(workspace):
    onnx.save(model_of(OVERFLOWING, W=weights(1)), "model.onnx")
    np.savez("calib.npz", x=rows(1, 500))


def test_a_pass_is_short_and_says_what_was_not_run(cli):
    text = "(float[N,2048] x) => (float[N,2048] y) { y = MatMul(x, W) }"
    onnx.save(model_of(text, W=weights(1, shape=(2048, 2048))), "model.onnx")
    np.savez("calib.npz", x=rows(shape=(6, 2048)))
    status, out, err = cli()
    lines = lines_by_label(out)
    assert (status, err) == (0, "")
    assert list(lines) == ["PASSED", "Checked", "Result", "Speed", "Shapes", "Build", "Wrote"]
    assert lines["PASSED"].startswith("Within budget in simulation; output 'y'")
    assert lines["Checked"] == (
        "6 samples against FP32, simulated on the CPU; no engine was built or run"
    )
    assert lines["Speed"].startswith("an estimated")
    assert lines["Shapes"].startswith("x: 1x2048 to 6x2048")


@pytest.mark.needs("tensorrt_rtx")
def test_an_engine_that_was_only_built_is_not_said_to_have_run(cli, no_gpu):
    checked = lines_by_label(cli("--backend", "tensorrt-rtx")[1])["Checked"]
    assert checked.endswith("tensorrt-rtx built an engine, which was not run")


@pytest.mark.needs("tensorrt_rtx")
def test_a_result_that_stays_fp32_gets_a_whole_engine(cli, no_gpu):
    report = castguard.run("model.onnx", "calib.npz", exclude=[".*"]).report
    assert report.final_checks[1].cost.engine_bytes
    assert "tensorrt-rtx built an engine, which was not run" in render_markdown(report)


def test_without_an_engine_the_next_step_is_to_load_the_model(cli):
    lines = lines_by_label(cli("--target", "onnxruntime")[1])
    assert str(Path("out/model.onnx")) in lines["Next"] and "Shapes" not in lines


def test_many_warnings_keep_to_ten_lines_and_none_is_hidden(cli):
    idle = ["--seed=1", "--metric-drop=2%", "--no-quantize=first", "--no-quantize-op=MatMul"]
    idle += ["--state-steps=3", "--random-inputs"]
    cli()
    status, out, _ = cli(*idle, "--exclude", "second", "--providers", "cpu")
    assert status == 0 and len(out.splitlines()) == 10
    assert [flag for flag in idle if f"{flag.split('=')[0]} has no effect" not in out] == []


def test_verbose_has_the_rest(cli):
    _, out, err = cli("--verbose", "--exclude", "second")
    assert {"Checked", "Shapes", "Unseen", "In FP32", "Holds"} <= lines_by_label(out).keys()
    assert "('second': --exclude second)" in out and "autocast:" in err


def test_quiet_prints_only_a_failure(cli, overflowing):
    assert cli("--quiet", "--seed", "1") == (0, "", "")
    status, out, _ = cli("--quiet", "--plain")
    assert status == 1 and out.startswith("FAILED")


def test_quiet_still_prints_the_json_that_was_asked_for(cli):
    _, out, err = cli("--quiet", "--json")
    assert out.startswith("{") and not err


def test_a_failure_names_its_node_and_a_remedy_that_works(cli, overflowing):
    status, out, _ = cli("--plain")
    lines = lines_by_label(out)
    assert status == 1 and re.search(r"\d+ of \d+ values are NaN or Inf", lines["FAILED"])
    assert lines["Cause"].startswith("Mul 'grow'") and "65504" in lines["Cause"]
    assert lines["Next"].startswith("Leave out --plain,")
    assert load_report("out/report.json").cause == lines["Cause"]
    assert cli()[0] == 0


def test_check_is_short_too(cli, capsys):
    cli()
    line = ["check", "model.onnx", "out/model.onnx", "--calib=calib.npz", "--backend=simulate"]
    assert main(line) == 0
    assert list(lines_by_label(capsys.readouterr().out)) == ["PASSED", "Checked"]
    assert main([*line, "-q"]) == 0 and capsys.readouterr() == ("", "")
