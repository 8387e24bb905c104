"""Real conversions in real processes, here and on a Dask cluster on the loopback address."""

import hashlib
import json
import socket
import subprocess
import sys
import threading
import time
from pathlib import Path
from xml.etree import ElementTree

import onnx
import pytest

from castguard.base.errors import CastguardError
from castguard.commands.cli.main import main
from castguard.commands.nightly.config import load_config
from castguard.commands.nightly.job import NightlyJob, connect, perform, run_locally
from graphs import LINEAR, model_of

DEFAULTS = '[defaults]\nmodel = "model.onnx"\ncalib = "calib.npz"\nconverter = "builtin"\nbackends = "simulate"\n'
# A criterion is a user's own code in the model's process, so it can do what a faulty kernel does.
FAULTS = """
import os, pathlib, signal, subprocess, sys, time

def crash(reference, candidate):
    os.kill(os.getpid(), signal.SIGKILL)

def hang(reference, candidate):
    mark = pathlib.Path(__file__).with_name("pids")
    if not mark.exists():
        child = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(600)"])
        mark.with_suffix(".new").write_text(f"{os.getpid()} {child.pid}")
        mark.with_suffix(".new").rename(mark)
        time.sleep(600)
    return True
"""
needs_proc = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


def configure(models):
    Path("faults.py").write_text(FAULTS)
    Path("c.toml").write_text(f'output = "out"\n{DEFAULTS}{models}')


def faulty(name):
    return f'[models.{name}]\ncriteria = [{{kind = "Custom", function = "faults.py:{name}"}}]\n'


def nightly(capsys, *flags):
    status = main(["nightly", "c.toml", "--json", *flags])
    out, err = capsys.readouterr()
    return status, json.loads(out), err


def wait_until(is_done):
    deadline = time.monotonic() + 300
    while not is_done():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def hung_processes_are_gone():
    def is_alive(pid):
        try:
            return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] != "Z"
        except OSError:
            return False

    return not any(map(is_alive, Path("pids").read_text().split()))


@pytest.fixture
def cluster():
    from distributed import LocalCluster

    with LocalCluster(
        n_workers=1,
        processes=False,
        protocol="tcp",
        host="127.0.0.1",
        dashboard_address=None,
        scheduler_kwargs={"dashboard_address": "127.0.0.1:0", "dashboard": False},
    ) as running:
        yield running


@pytest.mark.parametrize(
    "place", ["here", pytest.param("dask", marks=pytest.mark.needs("distributed"))]
)
def test_the_third_night_names_the_worsened_model(workspace, capsys, request, place):
    flags = ["--jobs", "2"]
    if place == "dask":
        flags = ["--scheduler", request.getfixturevalue("cluster").scheduler_address]
    # A scaled-down stress input would find the offset below, and keep it in FP32.
    configure('[models.linear]\nstress = "off"\n')
    assert [nightly(capsys, *flags)[0] for _ in range(2)] == [0, 0]
    # The offset cancels in FP32 and costs bits in FP16.
    worse = LINEAR.replace(
        "a = Relu(h)", "k = Constant<value = float {4.0}>() r = Relu(h) s = Add(r, k) a = Sub(s, k)"
    )
    onnx.save(model_of(worse), "model.onnx")
    status, document, summary = nightly(capsys, *flags, "--junit", "j.xml", "--markdown", "s.md")

    model = document["models"]["linear"]
    errors = [result["error"] for result in (*model["earlier"], model["latest"])]
    digest = hashlib.sha256(Path("model.onnx").read_bytes()).hexdigest()
    assert status == 1 and errors[0] == errors[1] < errors[2] < 1e-2
    assert model["latest"]["provenance"]["hashes"]["model"] == digest
    assert model["latest"]["provenance"]["versions"]["onnx"] == onnx.__version__
    page = Path("out/index.html").read_text("utf-8")
    for text in (summary, page, Path("s.md").read_text("utf-8"), Path("j.xml").read_text("utf-8")):
        assert ", ".join(f"{error:.2e}" for error in errors) in text
        assert "linear" in text and "regressed" in text and "model file" in text
    assert ElementTree.parse("j.xml").find(".//testcase[@name='linear']/failure") is not None
    assert (
        'href="runs/3/linear/report.html"' in page
        and Path("out/runs/3/linear/report.html").exists()
    )


def test_a_crash_a_time_out_and_bad_input_each_cost_one_model(workspace, capsys):
    configure(
        faulty("crash")
        + '[models.slow]\ntimeout = 0.01\n[models.absent]\nmodel = "no.onnx"\n[models.good]\n'
    )
    status, document, summary = nightly(capsys)
    statuses = [model["latest"]["status"] for model in document["models"].values()]
    assert (status, statuses) == (1, ["crashed", "timed out", "error", "passed"])
    assert (
        "signal 9" in summary and "in the pass" in summary and "no.onnx does not exist" in summary
    )
    assert "criteria" in document["models"]["crash"]["latest"]["provenance"]["hashes"]


@needs_proc
def test_stopping_a_model_ends_its_children(workspace):
    configure(faulty("hang"))
    with pytest.raises(InterruptedError):
        perform(NightlyJob(load_config(Path("c.toml")).entries["hang"]), Path("pids").exists)
    wait_until(hung_processes_are_gone)


@needs_proc
def test_a_killed_run_leaves_no_process_and_resumes(workspace, capsys):
    configure("[models.good]\n" + faulty("hang"))
    with subprocess.Popen([sys.executable, "-m", "castguard", "nightly", "c.toml"]) as process:
        try:
            wait_until(lambda: Path("pids").exists() or process.poll() is not None)
        finally:
            process.kill()
    wait_until(hung_processes_are_gone)
    status, document, progress = nightly(capsys)
    assert (status, document["run"]) == (0, 1)
    assert "resuming run 1" in progress and "good: kept" in progress and "hang: passed" in progress


@pytest.mark.parametrize("second", ["gpu = true", "backends = []", 'backends = ["tensorrt-rtx"]'])
def test_jobs_run_side_by_side_but_not_on_the_gpu(workspace, monkeypatch, second):
    configure(f"[models.g1]\ngpu = true\n[models.g2]\n{second}\n[models.cpu]\n")
    monkeypatch.setattr("castguard.commands.nightly.job.find_gpu", lambda: "a GPU")
    together, started = threading.Barrier(2, timeout=120), []

    def meet(job, is_cancelled):
        started.append(job.entry.name)
        if job.entry.name != "g2":
            together.wait()

    monkeypatch.setattr("castguard.commands.nightly.job.perform", meet)
    list(run_locally([NightlyJob(e) for e in load_config(Path("c.toml")).entries.values()], 3))
    assert sorted(started[:2]) == ["cpu", "g1"] and started[2:] == ["g2"]


@pytest.mark.needs("distributed")
def test_a_gpu_model_waits_for_a_gpu_worker_and_not_for_ever(workspace, capsys, cluster):
    configure("[models.big]\ngpu = true\ntimeout = 0.01\n")
    flags = ["--scheduler", cluster.scheduler_address, "--wait", "10"]
    status, _, summary = nightly(capsys, *flags)
    assert status == 1 and "no worker with a GPU" in summary
    cluster.sync(cluster.workers[0].set_resources, GPU=1)
    assert nightly(capsys, *flags)[1]["models"]["big"]["latest"]["status"] == "timed out"


@pytest.mark.needs("distributed")
def test_a_lost_scheduler_says_how_to_go_on(cluster):
    with connect(cluster.scheduler_address, 10) as execute:
        pass
    with pytest.raises(CastguardError, match=r"lost the Dask scheduler.*resumes the run"):
        next(execute([]))


@pytest.mark.needs("distributed")
def test_an_absent_scheduler_is_bad_input(workspace, capsys):
    configure("[models.a]\n")
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        address = f"tcp://127.0.0.1:{deaf.getsockname()[1]}"
        assert main(["nightly", "c.toml", "--scheduler", address, "--wait", "0.2"]) == 2
    assert "cannot reach" in capsys.readouterr().err and not Path("out").exists()


def test_a_users_metric_decides_and_its_figure_is_kept(workspace, capsys):
    Path("scores.py").write_text(
        "import numpy\n"
        "def positive(session):\n"
        "    return (session.run(None, dict(numpy.load('calib.npz')))[0] > 0).mean()\n"
    )
    configure('[models.linear]\nmetric = "scores.py:positive"\n')
    status, document, _ = nightly(capsys)
    measured = document["models"]["linear"]["latest"]["backends"]["simulate"]
    assert status == 0 and "positive" in measured["figure"] and measured["task_ratio"] < 1
    assert "positive" in Path("out/index.html").read_text()
