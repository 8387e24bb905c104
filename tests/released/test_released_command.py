"""Every flag of every command."""

import json
import shlex
from importlib import metadata
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest

main = metadata.entry_points(group="console_scripts")["castguard"].load()

QUICK = "--converter builtin --backend simulate"
RUN = f"run model.onnx --calib calib.npz {QUICK}"
BUDGET = (
    "--max-error y=0.02 --rtol 0.1 --atol 0.1 --min-cosine 0.99 --top-k 2:0.5 "
    "--criterion checks.py:is_close --validation unseen.npz --batch-size 2 --seed 3"
)
PROFILE = "--min-shapes x:1x32 --opt-shapes x:2x32 --max-shapes x:8x32"
TRTEXEC_PROFILE = "--minShapes=x:1x32 --optShapes=x:2x32 --maxShapes=x:8x32"
SHAPES = {"min_shapes": {"x": [1, 32]}, "opt_shapes": {"x": [2, 32]}, "max_shapes": {"x": [8, 32]}}
REPORTS = "--markdown summary.md --junit junit.xml --debug"
LISTS = {
    "exclude": ["first", "drop"],
    "exclude_op": ["Relu"],
    "include": ["second"],
    "include_op": ["Dropout"],
}


@pytest.fixture
def command(capsys):
    """Run a command line that must exit with `status`. Returns what it printed."""

    def run(line, status=0):
        got, printed = main(shlex.split(line)), capsys.readouterr()
        assert got == status, printed.err
        return printed

    return run


@pytest.fixture
def document(command):
    return lambda line, status=0: json.loads(command(f"{line} --json", status).out)


def assert_reports_were_written():
    assert Path("summary.md").read_text("utf-8").strip()
    assert ElementTree.parse("junit.xml").find(".//testcase") is not None


RUN_FLAGS = {
    "plan": (
        "--exclude first --exclude drop --exclude-op Relu --include second --include-op Dropout "
        "--data-max 900 --init-max 800 --headroom 2 --search-time 0 --overflow flag",
        LISTS
        | {"data_max": 900, "init_max": 800, "headroom": 2, "search_time": 0, "overflow": "flag"},
    ),
    "AutoCast's spellings": (
        "--nodes_to_exclude first drop --op_types_to_exclude Relu --nodes_to_include second "
        "--op_types_to_include Dropout --data_max 900 --init_max 800 --low_precision_type bf16 "
        "--low-precision-io --keep_io_types",
        LISTS | {"data_max": 900, "init_max": 800, "precision": "bf16", "low_precision_io": False},
    ),
    "interface": (
        f"--precision bf16 --opset 22 --low-precision-io --io-type y=fp32 {PROFILE} --tf32 --backend-timeout 60",
        {"precision": "bf16", "opset": 22, "low_precision_io": True, "io_type": {"y": "fp32"}}
        | {"tf32": True, "backend_timeout": 60, **SHAPES},
    ),
    "trtexec's spellings": (
        f"{TRTEXEC_PROFILE} -t bf16 --assert-integers",
        SHAPES | {"precision": "bf16", "assert_integers": True},
    ),
    "state": (
        "--state y=x --state-steps 2 --target onnxruntime --no-assert-integers",
        {"state": {"y": "x"}, "state_steps": 2, "target": "onnxruntime", "assert_integers": False},
    ),
    "asserts by default": ("--target onnxruntime", {"overflow": "assert"}),
    "pipeline": (
        "--passes prepare,plan,autocast --keep-passes --verify final --no-probes",
        {"keep_passes": True, "verify": "final", "probes": False},
    ),
    "dla": (
        "--target_dla --dla-core 1 --gpu-fallback --shapes x:6x32",
        {"target": "dla-orin", "dla_core": 1, "gpu_fallback": True, "shape": {"x": [6, 32]}},
    ),
}


@pytest.mark.parametrize("group", RUN_FLAGS)
def test_the_flags_of_run_reach_its_options(document, group):
    flags, expected = RUN_FLAGS[group]
    options = document(f"{RUN} {flags}")["options"]
    assert {name: options[name] for name in expected} == expected
    assert Path("model.castguard/model.onnx").exists()


def test_run_with_a_budget_and_more_files(document):
    report = document(f"{RUN} -o out {BUDGET} {REPORTS} --save-outputs next.npz --save-as y=z")
    assert len(report["options"]["criteria"]) == 5
    assert (report["options"]["batch_size"], report["options"]["seed"]) == (2, 3)
    assert np.load("next.npz")["z"].shape == (6, 32)
    assert_reports_were_written()


def test_a_plan_is_printed_and_replayed(command):
    paths = "--onnx_path model.onnx --calibration_data calib.npz --output_path out"
    printed = command(f"run {paths} {QUICK} --exclude first --print-exclusions").out
    assert "--nodes_to_exclude" in printed and "first" in printed
    command(f"{RUN} --output again --plan out/plan.json")
    assert Path("again/model.onnx").read_bytes() == Path("out/model.onnx").read_bytes()


def test_a_trusted_cast_gets_no_guard(document):
    line = f"run wrapping.onnx --calib ids.npz {QUICK} --overflow saturate"
    assert document(line)["guards"] and not document(f"{line} --trust narrow")["guards"]


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (f"{RUN} --builder tensorrt-rtx", "--builder says what --build builds with"),
        (f"{RUN} --build --builder tensorrt-rtx --target onnxruntime", "cannot be built"),
        (f"{RUN} --quantize int8 --passes prepare", "quantize"),
        (f"{RUN} --plugin absent.so", "absent.so"),
        (f"{RUN} --shape z:1x32", "'z'"),
        ("check model.onnx fp16.onnx --calib calib.npz --trust absent", "absent"),
        ("check model.onnx fp16.onnx --shapes z:1x32", "'z'"),
        ("build model.onnx -o bundle --shape z:1x32", "'z'"),
        (
            "build model.onnx -o bundle --calib calib.npz --calib calib.npz",
            "calib has 2 for 1 model",
        ),
        ("build model.onnx -o bundle --shapes x:1x32 --plugin absent.so", "absent.so"),
        ("migrate checks.py --trt-version 8.6", "8.6"),
    ],
)
def test_bad_input_exits_with_2(command, line, cause):
    assert cause in command(line, 2).err


@pytest.mark.parametrize("flag", ["--version", "--help", "run -h"])
def test_version_and_help(capsys, flag):
    with pytest.raises(SystemExit, match="0"):
        main(flag.split())
    assert "castguard" in capsys.readouterr().out


def test_scan(document):
    line = "scan wrapping.onnx --calib ids.npz --batch-size 2"
    assert document(f"{line} --headroom 1 -o out {REPORTS}")["data"]["samples"] == 2
    assert not document(f"{line} --headroom 100 --output out", 1)["passed"]
    assert document(f"{line} --headroom 100 --trust narrow")["passed"]
    assert Path("out/report.html").exists()
    assert_reports_were_written()


def test_check(document):
    data = "--calib calib.npz --backend simulate"
    report = document(
        f"check model.onnx {data} fp16.onnx {BUDGET} {PROFILE} --no-probes -o out {REPORTS}"
    )
    assert report["passed"] and report["probes"] is None and Path("out/report.html").exists()
    assert TRTEXEC_PROFILE in report["commands"]["trtexec"]
    assert_reports_were_written()
    assert document(f"check fp16.onnx {data} --reference-outputs expected.npz")["passed"]
    for flag, folder in (("--reproducer", "fp16.check"), ("--reproducer cut", "cut")):
        report = document(f"check model.onnx fp16.onnx {data} --max-error 1e-6 {flag}", 1)
        assert Path(folder, report["reproducer"]["model"]).exists()


def test_build(document):
    pytest.importorskip("tensorrt_rtx")
    flags = f"--precision fp16 --builder tensorrt-rtx --target tensorrt {PROFILE} --tf32 --backend-timeout 300"
    assert document(f"build fp16.onnx -o bundle {flags} --debug")["format"] == "castguard-build"
    (engine,) = json.loads(Path("bundle/manifest.json").read_text())["engines"]
    assert (engine["precision"], engine["tf32"], engine["profile"]["x"]["max"]) == (
        "fp16",
        True,
        [8, 32],
    )


def test_nightly(command, document):
    model = (
        'model = "model.onnx"\ncalib = "calib.npz"\nconverter = "builtin"\nbackends = "simulate"'
    )
    Path("c.toml").write_text(
        f'[models.a]\n{model}\nmax_error = 0.02\n[models.b]\nmodel = "absent.onnx"'
    )
    night = document(f"nightly c.toml -o out --only a -j 2 --fresh --wait 5 {REPORTS}")
    assert night["passed"] and list(night["models"]) == ["a"] and Path("out/index.html").exists()
    assert_reports_were_written()
    assert "run 1 is now the baseline" in command("nightly c.toml -o out --only a --accept").err


def test_migrate(command, document):
    for name in ("build.sh", "old.sh"):
        Path(name).write_text("trtexec --onnx=model.onnx --fp16\n")
    migration = document("migrate . --skip old.sh --check --trt-version 10.12 --debug", 1)
    assert [file["status"] for file in migration["files"]] == ["would change"]
    command("migrate build.sh --write")
    assert "--fp16" not in Path("build.sh").read_text()
