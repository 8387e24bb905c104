"""No child process outlives its use, or its parent."""

import platform
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import onnx
import pytest

from castguard.base.errors import GraphError, Hang
from castguard.runtime.worker import Worker
from graphs import model_of

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")

# For a worker to run: start a helper, and record both processes.
START = """
import os, pathlib, re, subprocess, time
helper = subprocess.Popen(["sleep", "600"])
pathlib.Path("new").write_text(f"{os.getpid()} {helper.pid}")
os.rename("new", "pids")
"""
PARENT = """
from castguard.runtime.worker import Worker
Worker("code:InteractiveInterpreter").call("runcode", {code!r})
"""


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def soon(holds):
    deadline = time.monotonic() + 60
    while not holds() and time.monotonic() < deadline:
        time.sleep(0.02)
    return holds()


def are_gone():
    def is_alive(pid):
        try:
            return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] != "Z"
        except OSError:
            return False

    return not any(map(is_alive, Path("pids").read_text().split()))


def test_closing_a_worker_ends_what_it_started():
    with Worker("code:InteractiveInterpreter") as worker:
        worker.call("runcode", START)
        assert not are_gone()
    assert soon(are_gone)


def test_a_hang_ends_what_the_worker_started():
    with Worker("code:InteractiveInterpreter", timeout=3) as worker, pytest.raises(Hang):
        worker.call("runcode", f"{START}time.sleep(600)")
    assert soon(are_gone)


def test_a_killed_parent_takes_its_busy_worker_along():
    code = PARENT.format(code=f"{START}time.sleep(600)")
    with subprocess.Popen([sys.executable, "-c", code]) as parent:
        has_started = soon(Path("pids").exists)
        parent.kill()
    assert has_started and soon(are_gone)


def test_ending_a_child_ends_a_worker_of_its_own_that_holds_the_gil():
    """As when nightly stops a job whose backend hangs in native code."""
    code = PARENT.format(code=f"{START}re.match('(a+)+b', 'a' * 99)")
    with Worker("code:InteractiveInterpreter") as job:
        job.call(
            "runcode",
            f"import threading; threading.Thread(target=exec, args=({code!r}, {{}})).start()",
        )
        assert soon(Path("pids").exists)
    assert soon(are_gone)


def test_a_request_that_the_worker_cannot_read_is_reported():
    with Worker("builtins:list") as worker, pytest.raises(GraphError, match="ValueError"):
        worker.call("append", Unreadable())


class Unreadable:
    def __reduce__(self):
        return int, ("no number",)


@pytest.mark.parametrize(
    "command", [["run", "m.onnx"], ["scan", "m.onnx"], ["check", "m.onnx", "m.onnx"]]
)
@pytest.mark.skipif(platform.machine() != "x86_64", reason="others do not trap in a division")
def test_a_crash_of_a_cpu_kernel_names_the_node(command):
    text = "(float[1,32] x, int64[1] n, int64[1] d) => (float[1,32] y, int64[1] q) { y = MatMul(x, W) [share] q = Div(n, d) }"
    onnx.save(model_of(text), "m.onnx")
    np.savez("c.npz", x=np.ones((1, 32), "f"), n=[-(2**63)], d=[-1])
    line = [sys.executable, "-m", "castguard", *command, "--calib", "c.npz"]
    done = subprocess.run(line, capture_output=True, text=True)
    assert done.returncode == 1 and "node 'share' (Div) crashed with SIGFPE" in done.stderr
