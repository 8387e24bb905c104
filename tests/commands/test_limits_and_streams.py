"""Input that is too deep or too slow, consoles that take little, and what a run leaves behind."""

import os
import re
import shlex
import subprocess
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import onnx
import pytest

from castguard import InputError
from castguard.base import pace
from castguard.base.files import temporary_folder
from castguard.base.patterns import matching
from castguard.commands.cli import progress
from castguard.commands.cli.main import main
from graphs import LINEAR, model_of

QUICK = "--calib calib.npz --converter builtin --backend simulate --no-probes"
COMMAND = [sys.executable, "-m", "castguard"]


@pytest.mark.parametrize(
    ("pattern", "cause"),
    [
        ("a{99999999999999999999}", "too large"),
        ("(a{60000}){60000}", "repeats more often"),
        ("(" * 5000 + ")" * 5000, "nests too deeply"),
        ("^(a|aa)+$", "takes too long"),
    ],
    ids=["count", "counts", "depth", "backtracking"],
)
def test_an_impossible_pattern_is_refused(pattern, cause):
    with pytest.raises(InputError, match=cause):
        matching(pattern, ["a" * 100 + "b"], "--exclude")


@pytest.mark.parametrize(
    ("line", "text"),
    [
        ("nightly deep", "a = " + "[" * 50_000 + "]" * 50_000),
        ("nightly deep", "a = " + "{b=" * 50_000 + "1" + "}" * 50_000),
        ("run model.onnx --plan deep", "[" * 100_000 + "]" * 100_000),
    ],
    ids=["arrays", "tables", "plan"],
)
def test_a_deep_document_is_refused_with_the_cause(workspace, capsys, line, text):
    Path("deep").write_text(text)
    assert main(line.split()) == 2 and "nests too deeply" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("line", "status"),
    [(f"run model.onnx {QUICK} --json", 0), ("migrate a.sh", 0), ("migrate a.sh --check", 1)],
)
def test_a_closed_pipe_leaves_the_status_alone(workspace, line, status):
    Path("a.sh").write_text("trtexec --onnx=a.onnx --fp16")
    reader, writer = os.pipe()
    os.close(reader)
    done = subprocess.run([*COMMAND, *line.split()], stdout=writer, stderr=writer)
    os.close(writer)
    assert done.returncode == status


def test_a_narrow_console_gets_escapes(workspace):
    line = [*COMMAND, "run", "model.onnx", *QUICK.split(), "-o", "日本"]
    done = subprocess.run(line, capture_output=True, env=os.environ | {"PYTHONIOENCODING": "ascii"})
    assert done.returncode == 0 and rb"\u65e5\u672c" in done.stdout


def test_no_stream_gets_a_names_control_codes(workspace):
    model = model_of(LINEAR)
    for node in model.graph.node:
        node.name += "\x1b]0;title\x07\r"
    onnx.save(model, "model.onnx")
    flags = [
        *QUICK.split(),
        "--exclude",
        "first",
        "--log-level",
        "debug",
        "--print-exclusions",
        "-v",
    ]
    done = subprocess.run([*COMMAND, "run", "model.onnx", *flags], capture_output=True)
    assert done.returncode == 0 and not re.search(rb"[\x1b\x07\r]", done.stdout + done.stderr)
    assert rb"first\x1b" in done.stderr
    patterns = shlex.split(done.stdout.decode().partition("--nodes_to_exclude")[2])
    assert any(re.match(pattern, model.graph.node[0].name) for pattern in patterns)


def test_a_long_loop_shows_its_progress(cli, monkeypatch):
    body = "l (int64 i, bool k, float[1,32] s) => (bool k, float[1,32] t) { t = Neg(s) }"
    text = f'(float[1,32] x) => (float[1,32] y) {{ [long] y = Loop(n, "", x) <body = {body}> }}'
    onnx.save(model_of(text, n=np.array(4000)), "model.onnx")
    np.savez("calib.npz", x=np.ones((1, 32), np.float32))
    monkeypatch.setattr(progress, "QUIET_SECONDS", 0.001)
    monkeypatch.setattr(pace, "INTERVAL_SECONDS", 0)
    status, _, err = cli("--passes", "ranges", "--no-probes")
    assert status == 0 and re.search(
        r"still working: .*,000 of at most 4,000 of the Loop 'long'", err
    )


def test_samples_are_counted_with_the_time_left_but_not_too_often(monkeypatch):
    clock, seen = SimpleNamespace(now=0), []
    monkeypatch.setattr(pace, "time", SimpleNamespace(monotonic=lambda: clock.now))

    def samples():
        for now in (2, 4, 4.5, 8):
            clock.now = now
            yield now

    with pace.Steps(seen.append) as steps:
        steps.begin("checking")
        assert list(pace.paced(samples(), 4, "sample")) == [2, 4, 4.5, 8]
    clock.now = 99
    pace.advance("after the command")
    assert seen == [
        "checking",
        "checking, sample 1 of 4, about 6 s left",
        "checking, sample 2 of 4, about 4 s left",
        "checking, sample 4 of 4",
    ]


def test_a_killed_runs_temporary_folder_goes_and_a_live_ones_stays(cli, tmp_path, monkeypatch):
    (home := tmp_path / "temporary").mkdir()
    code = "from castguard.commands.job import scratch_folder as s\nwith s(): __import__('os')._exit(9)"
    subprocess.run([sys.executable, "-c", code], env=os.environ | {"TMPDIR": str(home)})
    assert any(path.is_dir() for path in home.glob("castguard-*"))
    monkeypatch.setattr(tempfile, "tempdir", str(home))
    with temporary_folder() as live:
        assert cli()[0] == 0
        assert {path.stem for path in home.glob("castguard-*")} == {live.name}


@pytest.mark.needs("modelopt")
def test_a_process_that_calls_main_ends_in_silence(workspace):
    code = "import lief\nfrom castguard.commands.cli.main import main\nmain(['scan', '-q', 'model.onnx'])"
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert (done.returncode, done.stdout, done.stderr) == (0, "", "")
