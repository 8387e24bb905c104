"""What a rerun replaces is kept, and models with one file name get folders of their own."""

import json
import shutil
from pathlib import Path

import numpy as np
import onnx
import pytest

import castguard
from castguard.commands.cli.main import main
from castguard.graph import model_file
from graphs import LINEAR, model_of, weights

QUICK = ["--calib", "calib.npz", "--backend", "simulate", "--no-probes"]
IMPOSSIBLE = ("--include", ".*", "--max-error", "1e-9")
RTX = ("--builder", "tensorrt-rtx")
rtx = pytest.mark.needs("tensorrt_rtx")


def contents(folder):
    files = (path for path in Path(folder).rglob("*") if path.is_file())
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in files}


def retrain(path="model.onnx", seed=7):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    onnx.save(model_of(LINEAR, W=weights(seed)), path)


def test_a_failing_rerun_keeps_the_whole_result_that_passed(cli):
    cli()
    passed = contents("out")
    status, out, _ = cli(*IMPOSSIBLE)
    assert status == 1 and not Path("out/model.onnx").exists()
    assert contents("out/earlier/1") == passed and str(Path("out/earlier/1")) in out
    assert castguard.load_report("out/report.json").kept == str(Path("out/earlier/1"))


@pytest.mark.parametrize("flags", [(), IMPOSSIBLE], ids=["passing", "failing"])
def test_the_same_run_again_keeps_nothing(cli, flags):
    for _ in range(3):
        assert "Kept" not in cli(*flags)[1]
    assert not Path("out/earlier").exists()


@pytest.mark.parametrize("name", ["plan.json", "rejected.onnx", "report.html", "report.json"])
def test_an_edited_file_of_a_failed_run_is_kept(cli, name):
    cli(*IMPOSSIBLE)
    path = Path("out", name)
    edited = path.read_bytes() + b" "
    if name == "report.json":
        edited = json.dumps(json.loads(edited) | {"note": "ask the vendor"}).encode()
    path.write_bytes(edited)
    cli()
    assert contents("out/earlier/1")[name] == edited


def test_an_edited_plan_is_kept_without_a_second_copy_of_the_model(cli):
    cli()
    Path("out/plan.json").write_text(edited := Path("out/plan.json").read_text() + "\n")
    cli()
    kept = contents("out/earlier/1")
    assert kept["plan.json"] == edited.encode() and "model.onnx" not in kept


def test_a_model_is_kept_with_its_external_weights(cli, monkeypatch):
    monkeypatch.setattr(model_file, "SINGLE_FILE_BYTES", 0)
    cli()
    first = onnx.load("out/model.onnx")
    for seed in (7, 8):
        retrain(seed=seed)
        cli()
    assert Path("out/earlier/1/model.onnx.data").exists()
    assert first == onnx.load("out/earlier/1/model.onnx") != onnx.load("out/earlier/2/model.onnx")


def test_the_results_of_a_release_without_checksums_are_kept(cli):
    cli(*IMPOSSIBLE)
    report = json.loads(Path("out/report.json").read_text())
    del report["checksums"]
    Path("out/report.json").write_text(json.dumps(report))
    cli()
    assert "rejected.onnx" in contents("out/earlier/1")


def test_a_scan_that_passed_is_kept_unless_it_is_repeated(workspace):
    assert [castguard.scan("model.onnx", output="audit").kept for _ in range(2)] == [None, None]
    first = contents("audit")
    assert contents(castguard.scan("model.onnx", "calib.npz", "audit").kept) == first


def test_models_with_one_file_name_get_folders_of_their_own(workspace):
    models = ["det/net.onnx", "a/rec/net.onnx", "b/rec/net.onnx", "sub/model.onnx", "model.onnx"]
    for seed, path in enumerate(models):
        retrain(path, seed)
    for path in models * 2:
        assert main(["run", path, *QUICK, "--converter", "builtin"]) == 0
    folders = ["net", "rec-net", "b-rec-net", "sub-model", "model"]
    reports = [castguard.load_report(f"{name}.castguard/report.json") for name in folders]
    assert [Path(report.input.path) for report in reports] == list(map(Path, models))
    assert not list(workspace.glob("*/earlier"))


def test_candidates_with_one_file_name_get_folders_of_their_own(workspace):
    for folder in ("det", "rec"):
        retrain(f"{folder}/half.onnx")
        main(["check", "model.onnx", f"{folder}/half.onnx", *QUICK[:4], "--reproducer"])
    assert sorted(p.name for p in workspace.glob("*.check")) == ["half.check", "rec-half.check"]


@rtx
def test_a_bundle_is_kept_beside_the_one_that_replaces_it(workspace, request, capsys):
    stored = shutil.copytree(request.path.parents[1] / "formats/bundle-1", "bundle")
    earlier = contents(stored)
    assert main(["build", "model.onnx", "--shape", "x:2x32", "-o", "bundle", *RTX]) == 0
    assert contents("bundle.earlier/1") == earlier and "bundle.earlier" in capsys.readouterr().out
    assert castguard.read_bundle("bundle").manifest.engines[0].profile["x"].max == [2, 32]


@rtx
@pytest.mark.parametrize("command", ["run", "build"])
def test_a_bundle_tells_nothing_of_the_data(workspace, command, no_gpu):
    """Other values under another name give the same bundle, apart from the error."""
    x = np.load("calib.npz")["x"]
    reports = []
    for name, values in (("clinic_7.npz", x), ("clinic_9.npz", x[::-1] / 3)):
        np.savez(name, x=values, diagnosis=values)
        flags = ["--build", "--validation", name, "--no-probes"] if command == "run" else []
        assert main([command, "model.onnx", "--calib", name, "-o", "out", *flags, *RTX]) == 0
        bundle = castguard.read_bundle("out/bundle" if command == "run" else "out")
        assert not any(b"clinic_" in content for content in contents(bundle.path).values())
        (about,) = bundle.report.engines
        assert about.run.passed and about.run.low_precision_share == 1
        reports.append(about.model_dump(exclude={"run": {"error"}}))
    assert reports[0] == reports[1]


def test_migrate_keeps_each_file_that_loses_pins(workspace, capsys):
    texts = {
        "ci/Makefile": "a:\n\ttrtexec --onnx=a.onnx --fp16 --layerOutputTypes=head3:fp32\n",
        "ci/pins.py": "import tensorrt as trt\ndef pin(network):\n    for layer in network:\n"
        "        if layer.name == 'head4':\n            layer.precision = trt.float32\n",
        "ci/plain.sh": "trtexec --onnx=a.onnx --fp16\n",
    }
    Path("ci").mkdir()
    for name, text in texts.items():
        Path(name).write_text(text)
    assert main(["migrate", "ci", "--write"]) == 0
    assert "ci/migrate.earlier/1" in capsys.readouterr().out
    assert contents("ci/migrate.earlier/1") == {
        f"{name}.orig": texts[f"ci/{name}"].encode() for name in ("Makefile", "pins.py")
    }
    assert main(["migrate", ".", "--check"]) == 0
    main(["migrate", "ci/migrate.earlier/1/pins.py.orig"])
    assert "--exclude head4" in capsys.readouterr().out
