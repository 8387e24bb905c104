"""Real applications on real sessions, recorded by the command and by the `with` block."""

import ast
import contextlib
import os
import shlex
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest

import castguard
from castguard import InputError
from castguard.base.formats.recording import load_recording
from castguard.commands.cli.main import main
from castguard.data import recording
from castguard.data.recording.tap import Tap
from castguard.graph.model_file import ModelFile
from graphs import LINEAR, model_of, rows, samples_of

SEQUENCE = "(float[B,T] x, float[K] table) => (float[B,T] y) { s = ReduceSum(table) y = Add(x, s) }"
PRELUDE = """
import os, sys, numpy as np, onnxruntime as ort
def session(model="model.onnx"):
    return ort.InferenceSession(model, providers=["CPUExecutionProvider"])
def feed(value):
    return {"x": np.full((1, 32), value, np.float32)}
"""


def session(model):
    model = model.SerializeToString() if isinstance(model, onnx.ModelProto) else model
    return onnxruntime.InferenceSession(model, providers=["CPUExecutionProvider"])


def feeds_of(calib, model="model.onnx"):
    return list(samples_of(calib, ModelFile(model).graph, Path()))


def values_of(calib):
    return [feed["x"].flat[0] for feed in feeds_of(calib)]


def application(code):
    Path("app.py").write_text(PRELUDE + code)
    return ["record", "-o", "feeds", "--", sys.executable, "app.py"]


def test_an_application_keeps_its_output_and_status_and_the_printed_lines_convert(
    workspace, capfd, monkeypatch
):
    for name in ("first", "second dir", "site"):
        Path(name).mkdir()
        onnx.save(model_of(LINEAR), f"{name}/model.onnx")
    Path("site/sitecustomize.py").write_text("print('own site')")
    code = """
one, two, idle = session("first/model.onnx"), session("second dir/model.onnx"), session()
os.chdir("first")
for value in (1, 2):
    (y,) = one.run(None, feed(value))
    two.run(output_names=["y"], input_feed={"x": y})
print(sys.argv[1:], [name for name in sys.modules if name.startswith("castguard")])
sys.exit(7)
"""
    with pytest.raises(SystemExit, match="7"), monkeypatch.context() as patch:
        patch.setenv("PYTHONPATH", "site", prepend=os.pathsep)
        main([*application(code), "-o", "--", "--json"])
    out, err = capfd.readouterr()
    assert out == "own site\n['-o', '--', '--json'] []\n"
    assert "model.onnx: opened, but never run" in err and values_of("feeds/first") == [1, 2]
    lines = [line for line in err.splitlines() if line.startswith("castguard run ")]
    for line in lines:
        assert main([*shlex.split(line)[1:], "--converter=builtin", "--backend=simulate"]) == 0
    assert len(list(workspace.glob("*.castguard/model.onnx"))) == 2
    with pytest.raises(InputError, match=r"recordings of 2 models.*first"):
        feeds_of("feeds")


@pytest.mark.skipif(sys.platform == "win32", reason="forks")
def test_child_processes_are_merged_and_a_kill_loses_nothing(workspace):
    code = """
import subprocess
model = session()
model.run(None, feed(len(sys.argv)))
if len(sys.argv) == 1:
    subprocess.run([sys.executable, "app.py", "child"])
    if not os.fork():
        model.run(None, feed(3))
        os._exit(0)
    os.wait()
    model.run(None, feed(4))
    os.kill(os.getpid(), 9)
"""
    with pytest.raises(SystemExit, match="137"):
        main(application(code))
    assert values_of("feeds") == [1, 2, 3, 4]
    assert not list(workspace.glob(".castguard*"))


@pytest.mark.skipif(sys.platform == "win32", reason="sends SIGTERM")
def test_a_server_that_is_stopped_is_recorded(workspace):
    code = """
import signal, time
signal.signal(signal.SIGTERM, lambda *_: sys.exit(5))
session().run(None, feed(1))
print("serving", flush=True)
time.sleep(60)
"""
    command = [sys.executable, "-m", "castguard", *application(code)]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as server:
        assert server.stdout.readline() == b"serving\n"
        server.send_signal(signal.SIGTERM)
    assert server.returncode == 5 and values_of("feeds") == [1]


def test_a_long_stream_leaves_a_bounded_varied_set_with_the_extremes(workspace):
    model, table = session(model_of(SEQUENCE)), rows(shape=(1000,))
    odd = {37: (1, 90), 120: (20, 20), 200: (30, 2), 310: (1, 1)}
    with castguard.record("feeds", max_samples=12) as models:
        for call in range(400):
            x = np.full(odd.get(call, (2, 8 + call % 2)), 1e4 if call == 77 else call, np.float32)
            model.run(None, {"x": x, "table": table})
    (recorded,) = models
    feeds = feeds_of("feeds", recorded.model)
    assert (recorded.calls, recorded.samples) == (400, 12)
    assert {feed["x"].shape for feed in feeds} == {*odd.values(), (2, 8), (2, 9)}
    calls = {feed["x"].flat[0] for feed in feeds} - set(odd)
    assert 1e4 in calls and min(calls) < 150 and max(calls - {1e4}) > 250
    assert all(np.array_equal(feed["table"], table) for feed in feeds)
    assert len(list(recorded.calib.glob("*.npy"))) == 12 + 1


def test_the_size_is_bounded_and_a_repeated_feed_is_kept_once(workspace):
    model = session("model.onnx")
    with castguard.record("feeds", max_size="1K"):
        for value in range(50):
            model.run(None, {"x": np.full((2, 32), value, np.float32)})
    assert len(values_of("feeds")) == 4
    with castguard.record("feeds"):
        for value in (1, 2, 1, 1):
            model.run(None, {"x": np.full((2, 32), value, np.float32)})
    assert values_of("feeds") == [1, 2] and len(list(Path("feeds").glob("*/*.npy"))) == 2


def test_every_way_to_run_a_session(workspace):
    model, x = session("model.onnx"), np.zeros((1, 32), np.float32)
    plain_run = type(model).run
    with castguard.record("feeds"):
        model.run(None, {"x": (x + 1).tolist()})
        model.run_with_ort_values(["y"], {"x": onnxruntime.OrtValue.ortvalue_from_numpy(x + 2)})
        binding = model.io_binding()
        binding.bind_output("y")
        binding.bind_cpu_input("x", x + 3)
        model.run_with_iobinding(binding)
        binding.bind_ortvalue_input("x", onnxruntime.OrtValue.ortvalue_from_numpy(x + 4))
        model.run_with_iobinding(binding)
        binding.bind_input("x", "cpu", 0, np.float32, x.shape, x.ctypes.data)
        binding.bind_output("y", "cpu", 0, np.float32, x.shape, x.ctypes.data)
        for value in (5, 6):
            x[:] = value
            model.run_with_iobinding(binding)
        with pytest.raises(Exception, match="invalid dimensions"):
            model.run(None, {"x": x[:, :5]})
    assert values_of("feeds") == [1, 2, 3, 4, 5, 6] and type(model).run is plain_run


def test_scalars_strings_and_empty_arrays(workspace):
    text = "(string[N] s, int64 k, float[T] e) => (string[N] t, int64 m, float[T] f) { t = Identity(s) m = Neg(k) f = Neg(e) }"
    feed = {"s": np.array(["a", "bc"], object), "k": np.array(3), "e": np.zeros(0, np.float32)}
    with castguard.record("feeds") as models:
        session(model_of(text)).run(None, feed)
    (got,) = feeds_of("feeds", models[0].model)
    assert {n: v.tolist() for n, v in got.items()} == {"s": ["a", "bc"], "k": 3, "e": []}


def test_what_cannot_be_saved_is_said_and_the_application_goes_on(workspace, capsys):
    text = "(seq(float[N]) s) => (int64 n) { n = SequenceLength(s) }"
    with castguard.record("feeds"):
        assert session(model_of(text)).run(None, {"s": [rows()[0]]}) == [1]
    assert "'s' is not a plain tensor" in capsys.readouterr().err and not Path("feeds").exists()


def test_an_earlier_recording_gives_way_only_to_a_new_one(workspace, capsys):
    with pytest.raises(ZeroDivisionError), castguard.record("feeds"):
        session("model.onnx").run(None, {"x": rows() * 0 + 1})
        raise ZeroDivisionError
    with castguard.record("feeds"):
        pass
    assert "nothing was recorded" in capsys.readouterr().err and values_of("feeds") == [1]
    Path("feeds/model/notes.txt").write_text("mine")
    with castguard.record("feeds"):
        session("model.onnx").run(None, {"x": rows() * 0 + 2})
        os.utime("model.onnx", (0, 0))
    assert values_of("feeds") == [2] and Path("feeds/model/notes.txt").read_text() == "mine"
    assert "has changed or gone" in capsys.readouterr().err


def record_values(model, values, error=None):
    with contextlib.suppress(ZeroDivisionError), castguard.record("feeds") as models:
        opened = session(model)
        for value in values:
            opened.run(None, {"x": np.full((1, 32), value, np.float32)})
        if error:
            raise error
    return models[0]


def test_a_new_recording_replaces_only_that_of_its_model_and_keeps_it(workspace, capsys):
    Path("rec").mkdir()
    onnx.save(model_of(LINEAR), "rec/model.onnx")
    models = ["model.onnx", "rec/model.onnx", model_of(LINEAR)]
    folders = [record_values(model, [n]).calib for n, model in enumerate(models)]
    assert list(map(values_of, folders)) == [[0], [1], [2]] and folders[1].name == "rec"
    for number, (model, folder) in enumerate(zip(models, folders, strict=True), 1):
        assert record_values(model, [9]).calib == record_values(model, [9]).calib == folder
        assert values_of(folder) == [9] and values_of(f"feeds/earlier/{number}") == [number - 1]
    assert capsys.readouterr().err.count("is kept in feeds") == 3


def test_a_crash_does_not_displace_a_fuller_recording(workspace):
    record_values("model.onnx", [1, 2, 3])
    crashed = record_values("model.onnx", [4], ZeroDivisionError)
    assert values_of("feeds") == [1, 2, 3] and values_of(crashed.calib) == [4]
    record_values("model.onnx", [5, 6, 7, 8], ZeroDivisionError)
    assert values_of("feeds") == [5, 6, 7, 8]


@pytest.mark.skipif(sys.platform == "win32", reason="needs a pseudo-terminal")
@pytest.mark.parametrize("in_a_block", [False, True])
def test_a_terminal_that_closes_loses_nothing(workspace, in_a_block):
    code = """
import contextlib, time
with __import__("castguard").record("feeds") if sys.argv[1:] else contextlib.nullcontext():
    session().run(None, feed(1))
    print("serving", flush=True)
    time.sleep(60)
"""
    arguments = ["-m", "castguard", *application(code)]
    terminal, line = os.openpty()

    def log_in():
        signal.signal(signal.SIGHUP, signal.SIG_DFL)
        os.login_tty(line)

    command = [sys.executable, *(["app.py", "block"] if in_a_block else arguments)]
    with subprocess.Popen(command, preexec_fn=log_in, pass_fds=[line]) as server:
        os.close(line)
        with open(terminal, "rb") as screen:  # noqa: PTH123
            assert any(b"serving" in text for text in screen)
    assert server.returncode == 129 and values_of("feeds") == [1]


@pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX modes")
def test_only_their_owner_can_read_the_feeds(workspace):
    def modes():
        paths = (path for path in Path("feeds").rglob("*") if path.suffix != ".lock")
        return {path.stat().st_mode & 0o777 for path in paths}

    record_values(model_of(LINEAR), [1])
    with castguard.record("feeds"):
        session(model_of(LINEAR)).run(None, {"x": rows()})
        assert modes() == {0o600, 0o700}
    assert modes() == {0o600, 0o700}


def test_a_process_that_outlives_the_recording_writes_nothing_more(workspace):
    (folder := Path("journals")).mkdir()
    tap, plain_run = Tap(str(folder), 4, 1e6), onnxruntime.InferenceSession.run
    tap.attach(onnxruntime)
    folder.rmdir()
    session("model.onnx").run(None, {"x": rows()})
    assert not folder.exists() and onnxruntime.InferenceSession.run is plain_run


BITS = np.random.default_rng(1).integers(2**32, size=(2, 32), dtype=np.uint32)
PLAIN = rows(shape=(2, 32))


@pytest.mark.parametrize(
    ("x", "is_data"),
    [
        (BITS.view(np.float32), False),
        ((0x7F3A_0000_0000 + BITS[:, :16].astype(np.uint64)).view(np.float32), False),
        ((BITS % 1000).view(np.float32), False),
        (np.where(PLAIN > 0, PLAIN, np.finfo(np.float32).min), True),
        (np.where(PLAIN > 0, PLAIN, np.float32("nan")), True),
        (np.exp(-abs(PLAIN) * 50), True),
        (PLAIN * 1e30, True),
    ],
    ids=["noise", "pointers", "integers", "mask", "gaps", "probabilities", "large"],
)
def test_uninitialised_memory_is_not_data(workspace, x, is_data):
    model = session("model.onnx")
    with castguard.record("feeds") as models:
        for values in (x, PLAIN, x):
            model.run(None, {"x": values})
    assert models[0].samples == 1 + is_data and bool(models[0].warnings) != is_data


def test_a_model_from_memory_is_saved_with_its_external_weights(workspace):
    Path("weights").mkdir()
    onnx.save(model_of(LINEAR), "weights/m.onnx", save_as_external_data=True, size_threshold=0)
    options = onnxruntime.SessionOptions()
    key = "session.model_external_initializers_file_folder_path"
    options.add_session_config_entry(key, "weights")
    with castguard.record("feeds") as models:
        content = Path("weights/m.onnx").read_bytes()
        (y,) = onnxruntime.InferenceSession(content, options).run(None, {"x": rows()})
    shutil.rmtree("weights")
    assert models[0].command and (session(models[0].model).run(None, {"x": rows()}) == y).all()


@pytest.mark.parametrize("kind", ["ort", "ort in memory", "deleted"])
def test_a_model_that_cannot_be_converted_gets_its_data_and_no_line(workspace, kind):
    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath = "model.ort"
    onnxruntime.InferenceSession("model.onnx", options)
    models = {"ort": "model.ort", "ort in memory": Path("model.ort").read_bytes()}
    with castguard.record("feeds") as recorded:
        session(models.get(kind, shutil.copy("model.onnx", "temp.onnx"))).run(None, {"x": rows()})
        Path("temp.onnx").unlink()
    assert recorded[0].command is None and len(feeds_of(recorded[0].calib)) == 1
    assert ("does not exist" if kind == "deleted" else ".ort format") in recorded[0].warnings[-1]


def test_a_default_is_recorded_once_a_feed_overrides_it(workspace):
    text = "(float[N,32] x, float[1] k, float[1] idle) => (float[N,32] y) { h = Mul(x, k) y = Add(h, idle) }"
    model = session(model_of(text, k=np.float32([2]), idle=np.float32([0])))
    with castguard.record("feeds") as models:
        model.run(None, {"x": rows()})
        model.run(None, {"x": rows(), "k": np.float32([7])})
    samples = load_recording(models[0].calib / "recording.json").samples
    assert [np.load(models[0].calib / each["k"]).item() for each in samples] == [2, 7]
    assert all(each.keys() == {"x", "k"} for each in samples)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("-o feeds", "no application"),
        ("-o feeds -- ./absent", "cannot start './absent'"),
        ("-o model.onnx -- python", "is a file"),
        ("-o feeds --max-samples 0 -- python", "--max-samples"),
    ],
)
def test_bad_usage(workspace, capsys, arguments, cause):
    assert main(["record", *arguments.split()]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert cause in line and len(list(workspace.iterdir())) == 2


def test_the_first_format_opens_and_names_no_file_outside_its_folder(tmp_path):
    stored = Path(__file__).parents[1] / "formats/recording-1.json"
    assert load_recording(stored).samples == [{"x": "0a.npy"}, {"x": "1b.npy"}]
    (tmp_path / "recording.json").write_text(stored.read_text().replace("0a", "../0a"))
    with pytest.raises(InputError, match="not a castguard recording"):
        load_recording(tmp_path / "recording.json")


def test_the_code_in_the_application_needs_only_numpy_and_python_3_8():
    for path in Path(recording.__file__).parent.glob("*.py"):
        for node in ast.walk(ast.parse(path.read_text(), feature_version=(3, 8))):
            if isinstance(node, ast.Import | ast.ImportFrom) and not getattr(node, "level", 0):
                name = getattr(node, "module", node.names[0].name).partition(".")[0]
                assert name in {*sys.stdlib_module_names, "numpy"}, path


def test_a_recording_without_feeds_removes_no_folder_of_the_users(tmp_path):
    (home := tmp_path / "mine/project").mkdir(parents=True)
    with castguard.record(home / "feeds") as models:
        pass
    assert not models and home.is_dir() and not any(home.iterdir())
