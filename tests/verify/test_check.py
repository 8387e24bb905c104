"""`castguard check` as a command: its inputs, its outputs and its refusals."""

import json
import shlex
from pathlib import Path

import numpy as np
import onnx
import pytest
from candidates import lowered
from polygraphy.comparator import RunResults

from castguard.base.formats.audit import load_check
from castguard.commands.cli.main import main
from graphs import FP32, LINEAR, model_of, rows, run_ort, weights
from hard_cases import ROW

HOSTILE = "</script><b>[red]\x1b[2J"
SQUARES = f"{ROW} {{ h = MatMul(x, W) [square] s = Mul(h, h) y = Sqrt(s) }}"


@pytest.fixture
def check(workspace, capsys):
    """model.onnx and fp16.onnx agree on calib.npz. large.npz overflows the second."""
    onnx.save(model := model_of(SQUARES), "model.onnx")
    onnx.save(lowered(model), "fp16.onnx")
    np.savez("large.npz", x=rows(1, 300))

    def run(*arguments, models=("model.onnx", "fp16.onnx"), calib="calib.npz"):
        data = ["--calib", calib] if calib else []
        status = main(["check", *models, *data, "--backend", "simulate", *arguments])
        return status, *capsys.readouterr()

    return run


def test_passes_and_writes_nothing(check, workspace):
    before = sorted(workspace.iterdir())
    status, out, _ = check("--reproducer", "--no-probes")
    assert status == 0 and out.startswith("PASSED") and "Probed" not in out
    assert not (workspace / "fp16.check" / "reproducer.onnx").exists()
    (workspace / "fp16.check").rename(workspace.parent / "moved")
    assert check()[0] == 0 and sorted(workspace.iterdir()) == before


def test_swapped_models_get_a_warning(check):
    assert "swapped" in check(models=["fp16.onnx", "model.onnx"])[1]


def test_budget_flags(check):
    assert check("--max-error", "y=1e-5")[0] == 1
    assert check("--validation", "large.npz", "--json")[1].count("validation sample") > 1


def test_a_hostile_name_stays_text(check):
    model = model_of(SQUARES)
    model.graph.node[1].name = HOSTILE
    onnx.save(model, "model.onnx")
    onnx.save(lowered(model), "fp16.onnx")
    status, out, err = check("-o", "out", "--json", "--junit", "junit.xml", calib="large.npz")
    assert status == 1 and json.loads(out)["faults"][0]["node"] == HOSTILE
    assert "</script><b>[red]" in err and "\x1b[2J" not in err
    assert load_check("out/report.json").culprit.got == np.inf
    assert all("</script><b>" not in Path(p).read_text() for p in ("out/report.html", "junit.xml"))


def test_the_reproducer_fails_by_its_own_command_and_not_in_fp32(check, capsys):
    check("-o", "my out", "--reproducer", calib="large.npz")
    cut = load_check("my out/report.json").reproducer
    assert cut.nodes == ["square"]
    assert main([*shlex.split(cut.command)[1:], "--backend", "simulate"]) == 1
    assert "overflow at Mul 'square'" in capsys.readouterr().out
    model = onnx.load("my out/reproducer.onnx")
    for info in (*model.graph.input, *model.graph.output):
        info.type.tensor_type.elem_type = FP32
    (got,) = run_ort(model, dict(np.load("my out/reproducer-inputs.npz")))
    np.testing.assert_allclose(got, np.load("my out/reproducer-outputs.npz")["s"], rtol=1e-6)

    assert check("-o", "my out")[0] == 0
    assert sorted(p.name for p in Path("my out").iterdir()) == ["report.html", "report.json"]


def test_never_replaces_the_results_of_a_run(check, cli):
    assert cli()[0] == 0
    status, _, err = check("-o", "out")
    assert status == 2 and "another folder" in err
    assert json.loads(Path("out/report.json").read_text())["format"] == "castguard-report"


def save_outputs(form, x):
    (y,) = run_ort(model_of(SQUARES), {"x": x})
    if form == "polygraphy":
        results = RunResults()
        results.add([{"y": y}], runner_name="old engine")
        results.add([{"y": -y}], runner_name="another")
        results.save("saved.json")
        return "saved.json"
    np.savez(
        "saved.npz",
        **{"stacked": {"y": y[:, None]}, "batched": {"y": y, "x": x}, "unnamed": {"out": y}}[form],
    )
    return "saved.npz"


@pytest.mark.parametrize("form", ["batched", "stacked", "unnamed", "polygraphy"])
def test_saved_outputs(form, check):
    saved = save_outputs(form, rows())
    assert check("--reference-outputs", saved, models=["fp16.onnx"])[0] == 0
    saved = save_outputs(form, rows(1, 300))
    status, out, _ = check("--reference-outputs", saved, models=["fp16.onnx"], calib="large.npz")
    assert status == 1 and "overflow at Mul 'square'" in out


@pytest.mark.parametrize("saved", [rows()[:1], rows().astype(str)], ids=["one row", "text"])
def test_saved_outputs_that_cannot_be_the_model_s_are_refused(saved, check):
    np.savez("saved.npz", y=saved)
    status, _, error = check("--reference-outputs", "saved.npz")
    assert status == 2 and "saved output 'y'" in error


def test_whole_numbers_saved_for_a_float_output_get_its_budget(check):
    np.savez("mild.npz", x=(x := rows(1, 60)))
    np.savez("saved.npz", y=np.rint(np.abs(x @ weights(10))).astype(int))
    assert check("--reference-outputs", "saved.npz", calib="mild.npz")[0] == 0


def test_saved_outputs_of_other_data_blame_no_node(check):
    status, out, _ = check("--reference-outputs", save_outputs("batched", rows(7)), "--json")
    report = json.loads(out)
    assert status == 1 and not report["faults"]
    assert "FP32 run misses the saved outputs too" in report["warnings"][0]


def test_renamed_inputs_and_outputs_and_a_fixed_batch(check):
    text = (
        "(float[6,32] input) => (float[6,32] x) { h = MatMul(input, W) s = Mul(h, h) x = Sqrt(s) }"
    )
    onnx.save(lowered(model_of(text)), "fp16.onnx")
    status, out, _ = check()
    assert status == 0 and "'input' is 'x', 'x' is 'y'" in out


@pytest.mark.parametrize("place", ["value_info", "branch"])
def test_stale_types_do_not_hide_an_overflow(place, check):
    branch = "g () => (float[N,32] {0}) {{ [square_{0}] s{0} = Mul(x, x) {0} = Sqrt(s{0}) }}"
    text = f"{ROW} {{ r = If(c) <then_branch = {branch.format('a')}, else_branch = {branch.format('b')}> y = Neg(r) }}"
    model = model_of(text if place == "branch" else SQUARES, c=np.array(True))
    candidate = lowered(model)
    if place == "branch":
        for attribute in candidate.graph.node[1].attribute:
            attribute.g.output[0].type.tensor_type.elem_type = FP32
    else:
        candidate.graph.value_info.extend(onnx.shape_inference.infer_shapes(model).graph.value_info)
    onnx.save(model, "model.onnx")
    onnx.save(candidate, "fp16.onnx")
    status, out, _ = check()
    assert status == 1 and "first by wrong-type" in out and "overflow" not in out
    status, out, _ = check(calib="large.npz")
    assert status == 1 and "overflow at Mul 'square" in out


def test_mixed_types_fail_though_the_simulator_runs_them(check):
    candidate = lowered(model_of(SQUARES))
    candidate.graph.initializer[0].CopyFrom(model_of(SQUARES).graph.initializer[0])
    onnx.save(candidate, "fp16.onnx")
    status, out, _ = check()
    assert status == 1 and "wrong-type at MatMul" in out


@pytest.mark.parametrize(
    "arguments, keywords, words",
    [
        ([], {"models": ["fp16.onnx"]}, "nothing to compare"),
        ([], {"models": ["model.onnx", "fp61.onnx"]}, "Did you mean 'fp16.onnx'"),
        ([], {"models": ["model.onnx", "other.onnx"]}, "input 'z'"),
        (["--reference-outputs", "short.npz"], {"calib": None}, "Add --calib"),
        (["--reference-outputs", "short.npz"], {}, "has shape [4, 32]"),
        (["--reference-outputs", "misnamed.npz"], {}, "no output of the model"),
        (["--reference-outputs", "cut.json"], {}, "--save-outputs"),
        (["-o", "calib.npz"], {}, "is a file"),
    ],
)
def test_bad_input(arguments, keywords, words, check):
    onnx.save(model_of(LINEAR.replace("x)", "x, float[1] z)", 1)), "other.onnx")
    np.savez("short.npz", y=rows(shape=(4, 32)))
    np.savez("misnamed.npz", a=rows(), b=rows())
    Path("cut.json").write_text('{"lst": [["a", [{"outputs": {"y"')
    status, out, err = check(*arguments, **keywords)
    assert (status, out) == (2, "") and words in err


def test_a_report_of_format_1_still_opens():
    report = load_check(Path(__file__).parents[1] / "formats" / "check-1.json")
    assert (report.culprit.node, report.culprit.kind) == ("square", "overflow")
    assert report.probes.casts and report.reproducer.nodes == ["square"]


def test_the_command_of_a_reproducer_runs_when_its_folder_starts_with_a_dash(check, capsys):
    check("-o", "./-out", "--reproducer", calib="large.npz")
    capsys.readouterr()
    words = shlex.split(load_check("-out/report.json").reproducer.command)
    assert main([*words[1:], "--backend", "simulate"]) == 1
    assert "overflow at Mul 'square'" in capsys.readouterr().out
