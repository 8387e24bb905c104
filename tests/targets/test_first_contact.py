"""Machines with a GPU, made of stand-ins. Polygraphy's runner and RTX's parser are the real ones.

None of this is evidence that an engine ran.
"""

import json
import shlex
import shutil
import sys
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
import stand_ins

from castguard import InputError, load_report
from castguard.commands.cli import doctor
from castguard.commands.cli.main import main
from castguard.targets import cuda
from castguard.targets.onnxruntime.provider_session import bound
from graphs import LINEAR, model_of, rows

pytestmark = pytest.mark.skipif(
    sys.platform != "linux" or not shutil.which("cc"), reason="needs Linux and a C compiler"
)
rtx = pytest.mark.needs("tensorrt_rtx")
QUICK = {"backends": ["tensorrt-rtx"], "verify": "final", "probes": False}


@pytest.fixture(scope="module")
def libraries(tmp_path_factory):
    home = tmp_path_factory.mktemp("nvidia")
    stand_ins.compile_library(stand_ins.DRIVER, home / "driver/libcuda.so.1")
    # It hides any toolkit that this machine has, and does not load.
    (home / "driver/libcudart.so").touch()
    stand_ins.compile_library(stand_ins.RUNTIME, home / "wheel/nvidia/cu13/lib/libcudart.so.13")
    (about := home / "wheel/nvidia_cuda_runtime-13.0.dist-info").mkdir()
    (about / "METADATA").write_text("Name: nvidia-cuda-runtime\nVersion: 13.0\n")
    (about / "RECORD").write_text("nvidia/cu13/lib/libcudart.so.13,,\n")
    return home


@pytest.fixture
def machine(libraries, monkeypatch):
    def set_up(driver=13000, status=0, has_runtime=True, fault="", has_engines=True):
        settings = {"CUDA": driver, "STATUS": status, "FAULT": fault}
        for name, value in settings.items():
            monkeypatch.setenv(f"STAND_IN_{name}", str(value))
        monkeypatch.setenv("LD_LIBRARY_PATH", str(libraries / "driver"))
        monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
        if has_runtime:
            monkeypatch.syspath_prepend(libraries / "wheel")
        else:
            monkeypatch.setattr(cuda, "runtime_environment", lambda library: {})
        if has_engines:
            monkeypatch.setenv(
                "PYTHONPATH", str(Path(stand_ins.__file__).with_name("stand_in_engine"))
            )

    return set_up


@rtx
def test_polygraphy_runs_an_engine_with_the_runtime_of_the_wheel(machine, convert, libraries):
    machine()
    model = model_of("(float[N,32] x, int64[2] s) => (float[A,B] y) { h = MatMul(x, W) y = Reshape(h, s) }")  # fmt: skip
    data = [{"x": rows(shape=(n, 32)), "s": np.array([2 * n, 16])} for n in (1, 3)]
    report = convert(model, data, precision="bf16", low_precision_io=True, **QUICK).report
    check = report.stages[-1].checks[1]
    assert (check.status, check.passed, report.alerts) == ("ran", True, []) and check.error > 0
    # No copy fell within a timed span.
    assert check.cost.latency_ms == check.fp32_cost.latency_ms == pytest.approx(2)
    assert "warning: this engine is a stand-in" in check.messages
    compare = shlex.split(report.commands["polygraphy"].partition(" && ")[2])
    assert compare[0].startswith(f"LD_LIBRARY_PATH={libraries}/wheel/nvidia/cu13/lib:")
    assert compare[1] == "POLYGRAPHY_USE_TENSORRT_RTX=1"


@rtx
@pytest.mark.parametrize(
    ("state", "cause", "remedy"),
    [
        ({"has_runtime": False}, "CUDA runtime library", "install 'nvidia-cuda-runtime~=13.0'"),
        ({"driver": 12040}, "the driver stops at CUDA 12", "driver 580 or newer"),
        ({"status": 803}, "driver mismatch (CUDA error 803)", "reboot"),
        ({"fault": "launch"}, "Cuda Runtime (out of memory)", "nvidia-smi"),
    ],
    ids=["no toolkit", "old driver", "broken driver", "failed launch"],
)
def test_doctor_gives_the_cause_and_the_remedy(machine, tmp_path, state, cause, remedy):
    machine(**state)
    row = doctor._backend("tensorrt-rtx", tmp_path)
    assert row.status == "builds only" and cause in row.detail and remedy in row.remedy


@rtx
def test_an_old_driver_is_the_first_warning_and_the_real_builder_still_builds(
    machine, workspace, capsys
):
    machine(driver=12040, has_engines=False)
    line = "run model.onnx --calib calib.npz --converter builtin --verify final --no-probes -o out"
    assert main(line.split()) == 0
    verdict, warning, *rest = capsys.readouterr().out.splitlines()
    assert "Within budget" in verdict and warning.startswith("Warning     There is a GPU, but")
    assert not any("There is a GPU" in line for line in rest)
    report = load_report("out/report.json")
    check = report.stages[-1].checks[-1]
    assert check.status == "built" and "not run (the GPU is unusable)" in check.detail
    assert report.alerts[0] in report.warnings


@rtx
def test_a_gpu_that_the_portable_engine_leaves_out_gets_its_own(machine, workspace, capsys):
    machine(fault="turing")
    assert main("build model.onnx --calib calib.npz --precision fp32 --builder tensorrt-rtx -o b --json".split()) == 0  # fmt: skip  # noqa: SIM905
    check = json.loads(capsys.readouterr().out)["engines"][0]["check"]
    assert check["status"] == "ran" and "for this GPU alone" in check["detail"]


def test_a_gpu_without_any_builder_is_a_warning_too(machine, convert, monkeypatch):
    machine()
    monkeypatch.setattr("castguard.targets.tensorrt.backend.TensorRTBackend.is_installed", False)
    report = convert(model_of(LINEAR), rows(), **QUICK | {"backends": []}).report
    assert report.passed and "castguard[tensorrt]" in report.alerts[0]


@pytest.mark.skipif(not onnxruntime.cuda_version, reason="needs onnxruntime-gpu")
def test_the_cuda_provider_names_what_it_lacks(machine, convert):
    if shutil.which("nvidia-smi"):
        pytest.skip("describes a machine without CUDA's libraries")
    machine(driver=11080)
    with pytest.raises(InputError, match="driver stops at CUDA 11"):
        convert(model_of(LINEAR), rows(), backends=["ort-cuda"])
    machine()
    with pytest.raises(InputError, match=r"libcu\w+\.so.*castguard\[cuda\]"):
        convert(model_of(LINEAR), rows(), backends=["ort-cuda"])


def test_a_bound_inference_computes_what_a_plain_one_does():
    model, feed = model_of(LINEAR).SerializeToString(), {"x": rows()}
    session = onnxruntime.InferenceSession(model, providers=["CPUExecutionProvider"])
    infer = bound(session, feed, "cpu")
    for _ in range(2):
        np.testing.assert_array_equal(
            infer()[0].copy_outputs_to_cpu()[0], session.run(None, feed)[0]
        )


@rtx
def test_the_printed_build_line_runs_here(workspace, cli, monkeypatch):
    """The input's name has a comma, which trtexec cannot be given."""
    model = model_of(LINEAR)
    model.graph.input[0].name = model.graph.node[0].input[0] = "a,b"
    onnx.save(model, "model.onnx")
    np.savez("calib.npz", **{"a,b": rows()})
    monkeypatch.setenv("PATH", "")
    assert cli("--no-probes")[0] == 0
    report = load_report("out/report.json")
    program, *arguments = shlex.split(report.build_command)
    assert "trtexec" not in report.commands and Path(program).is_file()
    assert main(arguments) == 0 and Path("model.bundle/model.engine").is_file()


@pytest.mark.parametrize(
    ("entry", "flag"), [("getCreators", "--dynamicPlugins"), ("other", "--staticPlugins")]
)
def test_trtexec_is_told_how_a_plugin_library_loads(workspace, cli, monkeypatch, entry, flag):
    stand_ins.compile_library(f"void {entry}(void) {{}}", workspace / "plugin.so")
    (workspace / "trtexec").touch(0o755)
    monkeypatch.setenv("PATH", str(workspace))
    assert cli("--no-probes", "--plugin", "plugin.so")[0] == 0
    words = shlex.split(load_report("out/report.json").build_command)
    assert words[0] == "trtexec" and f"{flag}=plugin.so" in words
