"""Interruptions, disks that fail, and files that declare more than they should."""

import ctypes
import io
import os
import signal
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import helper

from castguard.base import limits
from castguard.base.files import StagedFolder
from castguard.graph.model_file import field_header
from castguard.runtime.worker import Worker
from graphs import LINEAR, model_of

posix = pytest.mark.skipif(os.name != "posix", reason="needs POSIX signals and limits")
RUN = [
    "run",
    "--verbose",
    "model.onnx",
    "--calib",
    "calib.npz",
    "--converter",
    "builtin",
    "--backend",
    "simulate",
    "-o",
    "out",
]
# The process signals itself between two weights of the model that it is writing.
MID_WRITE = """
import os, castguard.graph.model_file as save
packed, weights = save.packed, []
def pack_and_signal(values):
    if weights:
        os.kill(os.getpid(), {number})
    weights.append(values)
    # More than a file's buffer, so that a part of the model is on the disk.
    return packed(values).reshape(-1).repeat(64)
save.packed = pack_and_signal
"""
FULL_DISK = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (3000, 3000))"


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in Path(folder).rglob("*")}


def obey_permissions():
    """Root may write anywhere, unless it gives up that capability."""
    if not os.getuid():
        drop_capability, override_permissions = 24, 1
        ctypes.CDLL(None).prctl(drop_capability, override_permissions, 0, 0, 0)


def run_after(setup, **options):
    code = f"import sys\n{setup}\nfrom castguard.commands.cli.main import main\nsys.exit(main())"
    command = [sys.executable, "-B", "-c", code, *RUN, "--precision", "bf16"]
    return subprocess.run(command, capture_output=True, text=True, **options)


@posix
@pytest.mark.parametrize(
    ("setup", "status", "message"),
    [
        (MID_WRITE.format(number=2), 130, "interrupted"),
        (MID_WRITE.format(number=15), 130, "interrupted"),
        (FULL_DISK, 2, "Make room"),
    ],
    ids=["ctrl-c", "kill", "full disk"],
)
def test_a_run_that_is_stopped_leaves_all_as_it_was(cli, setup, status, message):
    cli()
    before = contents(".")
    stopped = run_after("import signal; signal.signal(2, signal.default_int_handler)\n" + setup)
    assert (stopped.returncode, contents(".")) == (status, before)
    assert message in stopped.stderr and "Traceback" not in stopped.stderr


@posix
def test_a_hard_kill_leaves_no_half_model_and_the_next_run_clears_up(cli):
    cli()
    before = contents(".")
    assert run_after(MID_WRITE.format(number=9)).returncode == -signal.SIGKILL
    after = contents(".")
    assert {path: after[path] for path in before} == before
    assert [path.suffix for path in after if after[path] and path not in before] == [".partial"]
    assert cli()[0] == 0 and contents(".").keys() == before.keys()


@posix
def test_the_folder_of_a_run_that_is_still_going_is_left_alone(tmp_path):
    with StagedFolder(tmp_path) as first, StagedFolder(tmp_path) as second:
        assert first.staging.is_dir() and second.staging.is_dir()
    assert not any(tmp_path.iterdir())


@pytest.mark.parametrize("step", range(8))
def test_an_interruption_at_any_step_of_publishing_restores_the_earlier_results(
    cli, monkeypatch, step
):
    cli()
    before, replace, count = contents("."), Path.replace, iter(range(99))

    def interrupted(source, target):
        replace(source, target)
        if source.suffix != ".partial" and next(count) == step:
            raise KeyboardInterrupt
        return Path(target)

    monkeypatch.setattr(Path, "replace", interrupted)
    assert cli("--precision", "bf16")[0] == 130 and contents(".") == before


@posix
def test_a_read_only_folder_is_refused_before_the_work(cli):
    cli()
    before = contents(".")
    Path("out").chmod(0o555)
    refused = run_after("", preexec_fn=obey_permissions)
    Path("out").chmod(0o755)
    assert refused.returncode == 2 and "Permission denied" in refused.stderr
    assert "prepare" not in refused.stderr and contents(".") == before


def test_a_traceback_shows_only_with_debug(cli, monkeypatch):
    monkeypatch.setattr(zipfile, "ZipFile", lambda *_, **__: 1 / 0)
    status, _, err = cli()
    assert status == 1 and "unexpected ZeroDivisionError" in err and "Traceback" not in err
    assert "Traceback" in cli("--debug")[2]


def nested(depth):
    """Serialized by hand past protobuf's own limit, which its builders keep too."""

    def field(number, payload):
        return field_header(number, len(payload)) + payload

    def graph(node, level):
        output = helper.make_tensor_value_info(f"y{level}", 1, ["N", 32])
        return helper.make_graph([], "g", [], [output]).SerializeToString() + field(1, node)

    def leaf(level):
        return helper.make_node("Relu", ["x"], [f"y{level}"]).SerializeToString()

    node = leaf(depth)
    for level in reversed(range(depth)):
        bodies = {"then_branch": node, "else_branch": leaf(level + 1)}
        node = helper.make_node("If", ["c"], [f"y{level}"]).SerializeToString()
        for name, body in bodies.items():
            attribute = onnx.AttributeProto(name=name, type=onnx.AttributeProto.GRAPH)
            node += field(5, attribute.SerializeToString() + field(6, graph(body, level + 1)))
    head = model_of("(float[N,32] x) => (float[N,32] y0) { }", c=np.array(True))
    Path("model.onnx").write_bytes(head.SerializeToString() + field(7, field(1, node)))


def calling(levels, last):
    header = '<domain: "f", opset_import: ["": 19, "f": 1]>'
    functions = [
        f"{header} f{n} (a) => (c) {{ b = f.f{n + 1}(a) c = f.f{n + 1}(b) }}" for n in range(levels)
    ]
    functions.append(f"{header} f{levels} (a) => (c) {{ c = {last}(a) }}")
    text = "(float[N,32] x) => (float[N,32] y) { y = f.f0(x) }"
    onnx.save(model_of(text, functions=" ".join(functions), domains=', "f": 1'), "model.onnx")


def sparse(size):
    model = model_of(LINEAR)
    values, indices = (
        onnx.numpy_helper.from_array(np.ones(1, t), "S") for t in (np.float32, np.int64)
    )
    model.graph.sparse_initializer.append(helper.make_sparse_tensor(values, indices, [size]))
    onnx.save(model, "model.onnx")


def declaring(shape):
    """An archive whose member claims that shape and that much data, and holds none."""
    header = io.BytesIO()
    np.lib.format.write_array_header_1_0(
        header, {"descr": "<f4", "fortran_order": False, "shape": shape}
    )
    with zipfile.ZipFile("calib.npz", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("x.npy", header.getvalue() + os.urandom(2**16))
        archive.getinfo("x.npy").file_size = 2**60
    onnx.save(model_of("(float[N,M] x) => (float[N,M] y) { y = Relu(x) }"), "model.onnx")


def save(text, **constants):
    onnx.save(model_of(text, **constants), "model.onnx")


TOO_MUCH = {
    "nesting": (lambda: nested(limits.MOST_NESTING + 1), "nests 25 graphs"),
    "nesting past protobuf": (lambda: nested(2000), "nests more than 24 graphs"),
    "functions that double": (lambda: calling(60, "Relu"), "nodes; the limit is 2,000,000"),
    "a function that calls itself": (lambda: calling(2, "f.f0"), "calls itself"),
    "sparse weight": (lambda: sparse(2**50), "the tensor 'S' declares"),
    "fill": (
        lambda: save(
            "(float[N,32] x) => (float y) { z = ConstantOfShape(s) y = ReduceSum<keepdims=0>(z) }",
            s=[2**20] * 2,
        ),
        "the tensor 'z' declares 1,099,511,627,776 elements",
    ),
    "sample": (lambda: declaring((2, 2**40)), "one sample of 'x' takes"),
    "samples": (lambda: declaring((2**40, 2)), "samples; the limit is 1,000,000"),
}


@pytest.mark.parametrize("kind", TOO_MUCH)
def test_a_file_that_declares_too_much_is_refused(cli, kind):
    prepare, message = TOO_MUCH[kind]
    prepare()
    status, _, err = cli()
    assert status == 2 and message in err and not Path("out").exists()


def test_random_inputs_are_not_drawn_past_the_limit(cli):
    status, _, err = cli("--random-inputs", "--shape", "x:300000000x32", calib=None)
    assert status == 2 and "one sample of 'x' takes" in err


def test_nesting_up_to_the_limit_converts(cli):
    nested(limits.MOST_NESTING)
    assert cli()[0] == 0


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs /dev/full")
def test_a_full_standard_output_is_a_disk_fault(workspace):
    with Path("/dev/full").open("w") as full:
        command = [sys.executable, "-m", "castguard", *RUN, "--json"]
        stopped = subprocess.run(command, stdout=full, stderr=subprocess.PIPE, text=True)
    assert stopped.returncode == 2 and "Make room" in stopped.stderr
    assert "unexpected" not in stopped.stderr and "Exception" not in stopped.stderr


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs /dev/full")
def test_a_full_disk_in_a_worker_is_no_refusal_of_the_model():
    with Worker("pathlib:Path", ["/dev/full"]) as worker, pytest.raises(OSError, match="space"):
        worker.call("write_bytes", b"engine")


@posix
def test_an_interruption_that_a_library_turns_into_another_error(workspace):
    setup = """
import signal
signal.signal(2, signal.default_int_handler)
class Interrupted:
    def find_spec(self, name, *_):
        if name == "onnx":
            try:
                signal.raise_signal(2)
            except KeyboardInterrupt:
                raise ImportError("initialization failed") from None
sys.meta_path.insert(0, Interrupted())"""
    assert run_after(setup).returncode == 130
