import importlib.util
import json
import shlex
import subprocess
from pathlib import Path

import ml_dtypes
import numpy as np
import onnxruntime
import pytest

from castguard import InputError, load_report
from castguard.base.errors import GraphError
from castguard.base.options import BACKENDS, DEFAULTS
from castguard.commands.cli.main import main
from castguard.runtime.worker import Worker
from castguard.targets.backend import Unavailable
from castguard.targets.backends import create_backend
from castguard.targets.base import support_of, target_for
from castguard.targets.onnxruntime.provider_session import run_with_bf16
from castguard.targets.tensorrt.backend import TensorRTBackend
from castguard.targets.tensorrt.runner import from_bytes
from castguard.transforms import modelopt
from graphs import LINEAR, model_of, rows, weights

X = {"x": rows()}
NEEDS_SCALING = model_of(LINEAR, W=weights(scale=1e5), V=weights(2, 1e-5))
# TensorRT has no determinant.
UNSUPPORTED = model_of(
    "(float[N,4,4] x) => (float[N] y) { h = MatMul(x, M) [volume] y = Det(h) }",
    M=weights(shape=(4, 4)),
)


@pytest.mark.needs("tensorrt_rtx")
@pytest.mark.parametrize(("precision", "layers"), [("fp16", "2 FP16"), ("bf16", "2 BF16")])
def test_each_pass_is_built_and_reported_as_not_run(convert, no_gpu, precision, layers):
    report = convert(NEEDS_SCALING, X, backends=[], precision=precision).report
    first, last = (stage.checks[1] for stage in report.stages if stage.changed)
    assert (last.backend, last.status, last.passed, last.error) == (
        "tensorrt-rtx",
        "built",
        None,
        None,
    )
    assert (
        "heavy layers 2 FP32" in first.detail
        and f"heavy layers {layers}" in last.detail
        and "not run" in last.detail
    )
    assert "Within budget in simulation;" in report.verdict


@pytest.mark.needs("tensorrt_rtx")
def test_an_input_that_is_a_shape_gets_a_profile(convert):
    model = model_of(
        "(float[N,32] x, int64[2] s) => (float[A,B] y) { h = MatMul(x, W) y = Reshape(h, s) }"
    )
    data = [{"x": rows(shape=(n, 32)), "s": np.array([2 * n, 16])} for n in (1, 3)]
    report = convert(model, data, backends=["tensorrt-rtx"]).report
    assert report.passed, report.verdict


@pytest.mark.needs("tensorrt_rtx")
def test_the_targets_refusal_fails_the_run_whether_or_not_it_was_asked_for(convert, no_gpu):
    data = rows(shape=(1, 4, 4))
    asked = convert(UNSUPPORTED, data, backends=["tensorrt-rtx"]).report
    assert (
        not asked.passed
        and "Refused on tensorrt-rtx" in asked.verdict
        and "volume" in asked.verdict
    )
    default = convert(UNSUPPORTED, data, backends=[]).report
    assert not default.passed and "volume" in default.verdict
    assert default.stages[-1].checks[1].status == "failed"


@pytest.mark.needs("tensorrt_rtx")
def test_a_gap_of_tensorrt_rtx_fails_the_run_only_if_it_was_asked_for(convert, no_gpu):
    model = model_of(
        "(float[1,32] x) => (float[1,32] y, int64[2,K] z) { y = MatMul(x, W) z = NonZero(x) }"
    )
    asked = convert(model, X, backends=["tensorrt-rtx"]).report
    assert not asked.passed and "Refused on tensorrt-rtx" in asked.verdict
    default = convert(model, X, backends=[]).report
    assert default.passed and default.stages[-1].checks[1].status == "unavailable"


def test_a_missing_backend_is_an_error_by_name_and_a_row_by_default(convert, monkeypatch):
    monkeypatch.setattr(TensorRTBackend, "is_installed", False)
    with pytest.raises(InputError, match=r"tensorrt cannot start.*install .castguard\[tensorrt\]"):
        convert(model_of(LINEAR), X, backends=["tensorrt"])
    checks = convert(model_of(LINEAR), X, backends=[]).report.stages[-1].checks
    assert [(check.backend, check.status) for check in checks] == [
        ("simulate", "ran"),
        ("tensorrt", "unavailable"),
    ]


def test_a_workers_error_death_and_hang_are_reported_and_it_starts_anew():
    with Worker("code:InteractiveInterpreter", timeout=60) as worker:
        assert worker.call("runsource", "print('noise')") is False
        with pytest.raises(GraphError, match="no attribute 'absent'"):
            worker.call("absent")
        with pytest.raises(GraphError, match="died with status 3"):
            worker.call("runsource", "import os; os._exit(3)")
        assert worker.call("runsource", "if True:") is True
    with (
        Worker("threading:Event", timeout=0.5) as worker,
        pytest.raises(GraphError, match=r"no answer in 0\.5 s"),
    ):
        worker.call("wait")


@pytest.mark.parametrize(
    ("fault", "symptom"),
    [("os.abort()", "died with status"), ("time.sleep(600)", "gave no answer")],
)
def test_a_crash_or_hang_in_the_library_fails_the_pass_and_is_still_reported(
    convert, tmp_path, monkeypatch, fault, symptom
):
    """A stand-in for the vendor's module, which starts well and fails at its first build."""
    (tmp_path / "tensorrt_rtx.py").write_text(
        "import os, time\n__version__ = '1.0'\nILogger = object\n"
        "def init_libnvinfer_plugins(logger, namespace): pass\n"
        "class Builder:\n  num_DLA_cores = 0\n  def __init__(self, logger): pass\n"
        f"def __getattr__(name):\n  if name.startswith('Network'): {fault}\n  raise AttributeError(name)\n"
    )
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    monkeypatch.setattr(TensorRTBackend, "start", lambda self: "a stand-in")
    result = convert(
        model_of(LINEAR),
        X,
        backends=["tensorrt-rtx"],
        backend_timeout=5 if "sleep" in fault else 600,
    ).result
    report = load_report(result.folder / "report.json")
    assert not report.passed and not (result.folder / "model.onnx").exists()
    assert "tensorrt-rtx after the pass 'autocast'" in report.verdict and symptom in report.verdict


def test_bf16_goes_into_onnx_runtime_and_comes_out_bit_for_bit():
    model = model_of(
        "(bfloat16[2,2] x, int64[1] k) => (bfloat16[2,2] y, int64[1] n) { y = Transpose(x) n = Neg(k) }"
    )
    session = onnxruntime.InferenceSession(
        model.SerializeToString(), providers=["CPUExecutionProvider"]
    )
    x = np.array([[1.0078125, -3e38], [1e-38, 7]], ml_dtypes.bfloat16)
    outputs = run_with_bf16(session, {"x": x, "k": np.array([4])})
    assert outputs["y"].dtype == x.dtype and outputs["y"].tobytes() == x.T.tobytes()
    assert outputs["n"].tolist() == [-4]


def test_an_engines_buffers_are_read():
    buffer = np.array([1.5, -2, 99], ml_dtypes.bfloat16).view(np.uint8)
    assert from_bytes(buffer, np.dtype(ml_dtypes.bfloat16), (2, 1)).tolist() == [[1.5], [-2]]


@pytest.mark.needs("tensorrt_rtx")
@pytest.mark.parametrize("tf32", [False, True])
def test_tf32_is_set_and_recorded(convert, tf32):
    report = convert(model_of(LINEAR), X, backends=["tensorrt-rtx"], tf32=tf32).report
    check = report.stages[-1].checks[1]
    assert check.tf32 is tf32 and check.cost.engine_bytes > 2 * 32 * 32 * 2
    assert ("--noTF32" in report.commands["trtexec"]) is not tf32


def test_a_provider_that_cannot_start_is_an_error_and_never_the_cpu(convert, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "-1")
    with pytest.raises(InputError, match=r"ort-cuda cannot start.*NVIDIA GPU"):
        convert(model_of(LINEAR), X, backends=["ort-cuda"])


def test_doctor_says_what_works_and_how_to_get_the_rest(capsys, monkeypatch):
    monkeypatch.setattr(TensorRTBackend, "is_installed", False)
    monkeypatch.setattr(modelopt, "installed_version", lambda: None)
    assert main(["doctor", "--json"]) == 0
    tools = {tool["name"]: tool for tool in json.loads(capsys.readouterr().out)["tools"]}
    assert set(tools) == {"builtin", "autocast", *BACKENDS}
    assert tools["simulate"]["status"] == "works"
    for name, extra in [
        ("autocast", "autocast"),
        ("tensorrt", "tensorrt"),
        ("tensorrt-rtx", "rtx"),
    ]:
        assert tools[name]["status"] == "unavailable" and extra in tools[name]["remedy"]


@pytest.mark.gpu
@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=pytest.mark.runs_on(name))
        for name in ("tensorrt", "tensorrt-rtx", "ort-cuda")
    ],
)
@pytest.mark.parametrize(
    "options", [{}, {"precision": "bf16", "low_precision_io": True}], ids=["fp16", "bf16 io"]
)
def test_on_a_gpu_each_pass_runs_and_is_compared(convert, name, options):
    report = convert(NEEDS_SCALING, X, backends=[name], **options).report
    check = report.stages[-1].checks[1]
    assert check.status == "ran" and report.passed and check.error > 0
    assert report.precision in {kernel.type for kernel in check.kernels}
    assert check.cost.latency_ms > 0 and check.fp32_cost.latency_ms > 0 and check.tf32 is False


@pytest.mark.needs("tensorrt_rtx")
def test_a_loop_that_passes_its_condition_through_builds(convert):
    model = model_of(
        '(float[6,32] x) => (float[6,32] y) { n = Constant<value=int64 {2}>() y = Loop(n, "", x)'
        " <body = l (int64 i, bool k, float[6,32] s) => (bool k, float[6,32] s2) { s2 = MatMul(s, W) }> }"
    )
    report = convert(model, X, backends=["tensorrt-rtx"]).report
    assert report.passed, report.verdict


@pytest.mark.needs("tensorrt_rtx")
def test_ops_that_tensorrt_lacks_in_bf16_stay_fp32(convert):
    model = model_of(
        "(float[1,4,4,4] x) => (float[1,4,4,4] y) { c = Conv(x, K) h = HardSwish(c) t = ConvTranspose(h, K) y = LpNormalization(t) }",
        K=weights(shape=(4, 4, 1, 1)),
    )
    run = convert(
        model, rows(shape=(1, 4, 4, 4)), precision="bf16", backends=["tensorrt-rtx"], verify="final"
    )
    assert run.result.passed and len(run.kept) == 3


def test_the_webgpu_plugin_is_not_tried_in_an_onnx_runtime_that_cannot_load_it(monkeypatch):
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: True)
    monkeypatch.setattr(onnxruntime, "__version__", "1.22.0")
    with pytest.raises(Unavailable, match=r"cannot load in ONNX Runtime 1\.22") as caught:
        create_backend("ort-webgpu", target_for(DEFAULTS), Path()).start()
    assert ">=1.24.4" in caught.value.remedy


@pytest.mark.parametrize("fallback", [True, False])
def test_polygraphy_takes_the_printed_dla_flags(convert, fallback):
    model = model_of("(float[1,4,4,4] x) => (float[1,4,4,4] y) { y = Conv(x, K) }", K=weights(shape=(4, 4, 1, 1)))  # fmt: skip
    run = convert(model, rows(shape=(1, 4, 4, 4)), target="dla-orin", gpu_fallback=fallback, dla_core=1, low_precision_io=True)  # fmt: skip
    line = shlex.split(run.report.commands["polygraphy"].rpartition(" && ")[2])
    line = line[line.index("run") - 1 :]
    script = subprocess.check_output([*line, "--gen-script", "-"], text=True)
    assert "ADJUST_FOR_DLA" in script and ("direct_io=True" in script) is not fallback
    assert ("REPORT_CAPABILITY_DLA" in script) is not fallback
    assert "--useDLACore=1" in run.report.build_command
    assert "--dla-core=1" in run.report.commands["castguard"]


def test_an_op_that_a_newer_tensorrt_has_is_not_called_missing():
    assert not any("DFT" in each.ops for each in support_of("tensorrt").missing)
