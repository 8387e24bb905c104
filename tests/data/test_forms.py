"""Each form of data gives the model the very values that the user has."""

import json
from collections import namedtuple
from pathlib import Path

import ml_dtypes
import numpy as np
import onnx
import pytest
from onnx import numpy_helper

import castguard
from castguard import InputError
from castguard.commands.cli.main import main
from castguard.data.sources import data_files
from graphs import LINEAR, graph_of, model_of, rows, run_ort, samples_of, weights

PAIR = "(float[N,32] a, float[N,32] b) => (float[N,32] y) { y = Sub(a, b) }"
TIMED = "(float[N,32] x, float[1] t) => (float[N,32] y) { a = Add(x, t) y = MatMul(a, W) }"
QUICK = {"converter": "builtin", "backends": ["simulate"], "probes": False}
X, Y = rows(1), rows(2)


@pytest.fixture
def read(tmp_path, monkeypatch):
    """Returns all the rows of each input, and the warnings."""
    monkeypatch.chdir(tmp_path)

    def run(data, model=LINEAR):
        samples = samples_of(data, graph_of(model), tmp_path)
        joined = {t.name: np.concatenate([f[t.name] for f in samples]) for t in samples.inputs}
        return {name: values.tolist() for name, values in joined.items()}, samples.warnings

    return run


def folder_of(files):
    for name, values in files.items():
        (path := Path("data", name)).parent.mkdir(parents=True, exist_ok=True)
        if isinstance(values, onnx.TensorProto):
            onnx.save_tensor(values, path)
        elif isinstance(values, str):
            path.write_text(values)
        else:
            np.savez(path, **values) if isinstance(values, dict) else np.save(path, values)
    return "data"


@pytest.mark.parametrize(
    ("files", "skipped"),
    [
        ({"x.npy": X, "y.npy": Y}, "'y.npy'"),
        ({"x.npy": X, "other.npy": Y, "a.png": "?"}, "'a.png', 'other.npy'"),
        ({"x_9.npy": X[:2], "x_10.npy": X[2:], "z_9.npy": Y}, "'z_9.npy'"),
        ({"cat.npy": X[:2], "dog.npy": X[2:], "dog_labels.npy": Y[:, 0]}, "dog_labels.npy'"),
        ({"input_0.npy": X, "output_0.npy": Y[:, :10]}, "output_0.npy'"),
        ({"0.npz": {"x": X}, "outputs.npz": {"logits": Y}}, "outputs.npz'"),
        ({"0.npz": {"x": X[:1]}, "y.npz": {"x": X[1:]}, "more.json": "[]"}, "'more.json'"),
    ],
)
def test_a_folder_names_the_files_that_are_not_samples(read, files, skipped):
    values, (warning,) = read(folder_of(files))
    assert values == {"x": X.tolist()} and warning.endswith(f"{skipped}.")


@pytest.mark.parametrize("name", ["on_target", "y", "label_printer", "output_3"])
def test_a_sample_that_fits_is_read_whatever_its_name(read, name):
    values, warnings = read(folder_of({"a.npy": X, f"{name}.npy": Y}))
    assert values == {"x": [*X.tolist(), *Y.tolist()]} and not warnings


def test_numbered_files_for_each_input(read):
    files = {"0_a.npy": X[:3], "0_b.npy": Y[:3], "1_a.npy": X[3:], "1_b.npy": Y[3:]}
    assert read(folder_of(files), PAIR) == ({"a": X.tolist(), "b": Y.tolist()}, [])
    Path("data/1_b.npy").unlink()
    with pytest.raises(InputError, match=r"1_a\.npy has no companion for 'b'"):
        read("data", PAIR)


@pytest.mark.parametrize("names", [("", ""), ("old", "names"), ("b", "a")])
def test_the_test_data_sets_of_onnx(read, names):
    first, second = (Y, X) if names == ("b", "a") else (X, Y)
    for number, part in ((2, slice(0, 2)), (10, slice(2, 6))):
        tensors = {
            "input_0": numpy_helper.from_array(first[part], names[0]),
            "input_1": numpy_helper.from_array(second[part], names[1]),
            "output_0": numpy_helper.from_array((X - Y)[part]),
        }
        folder_of({f"test_data_set_{number}/{name}.pb": t for name, t in tensors.items()})
    assert read("data", PAIR) == ({"a": X.tolist(), "b": Y.tolist()}, [])
    assert read("data/test_data_set_2", PAIR)[0]["a"] == X[:2].tolist()
    assert len(data_files("data")) == 6
    folder_of({"model.onnx": "?", "x.npy": X, "test_data_set_2/notes.txt": "?"})
    assert read("data", PAIR)[1][0].endswith(": 'x.npy', 'test_data_set_2/notes.txt'.")
    Path("data/test_data_set_2/input_1.pb").write_bytes(b"\xff\xff\xff")
    with pytest.raises(InputError, match="not an ONNX tensor"):
        read("data", PAIR)


def test_a_test_data_set_also_gives_the_reference_outputs(read):
    model = model_of(LINEAR)
    (y,) = run_ort(model, {"x": X})
    for output, passes in ((y, True), (y * 2, False)):
        tensors = {"input_0.pb": X, "output_0.pb": output}
        data = folder_of({name: numpy_helper.from_array(each) for name, each in tensors.items()})
        report = castguard.check(None, model, data, reference_outputs=data, backends=["simulate"])
        assert report.passed == passes


@pytest.mark.parametrize(
    ("name", "step"),
    [("a.JPG", "castguard record"), ("a.pt", "torch.load"), ("a.bin", "numpy.fromfile")],
)
def test_other_files_get_the_way_there(read, name, step):
    for data in (folder_of({name: "?"}), f"data/{name}"):
        with pytest.raises(InputError, match=step):
            read(data)


def test_bf16_arrays(read):
    x = X.astype(ml_dtypes.bfloat16)
    np.savez("x.npz", x=x)
    np.save("x.npy", x)
    for data in ("x.npz", "x.npy", x, [{"x": x}]):
        assert read(data)[0] == {"x": x.astype(np.float32).tolist()}


Named = namedtuple("Named", "b a")


@pytest.mark.parametrize(
    "entry",
    [(X, Y), [X, Y, 7], ((X, Y), 7), ({"b": Y, "a": X}, None), Named(Y, X), {"a": X, "b": Y, "id": None}],
)  # fmt: skip
def test_entries_of_an_iterable_or_a_function(read, entry):
    for data in ([entry], lambda: iter([entry])):
        assert read(data, PAIR)[0] == {"a": X.tolist(), "b": Y.tolist()}


@pytest.mark.parametrize(
    ("data", "cause"), [([(X,)], "too few items"), (["a.npz"], "of type str"), (7, "of type int")]
)
def test_entries_that_are_no_feeds(read, data, cause):
    with pytest.raises(InputError, match=cause):
        read(data, PAIR)


@pytest.mark.needs("torch")
def test_torch_tensors_and_a_dataloader(read):
    import torch

    x = torch.from_numpy(X)
    for tensor in (x.clone().requires_grad_(), x.bfloat16(), x.to_sparse(), x.T.contiguous().T):
        assert read(tensor)[0] == {"x": tensor.to_dense().tolist()}
    pairs = torch.utils.data.TensorDataset(x, torch.arange(6))
    for data in (torch.utils.data.DataLoader(pairs, batch_size=4), lambda: [pairs[:]]):
        values, (warning,) = read(data)
        assert values == {"x": X.tolist()} and "'item 1'" in warning


LOADER = """
import numpy as np
from beside import SCALE

def load_data():
    print("loading")
    buffer = np.empty((1, 32), np.float32)
    for value in range(1, 4):
        buffer[:] = value * SCALE
        yield {"x": buffer}

def broken():
    yield {"x": 1 / 0}
"""


def test_a_data_loader_script(workspace, capsys):
    folder_of({"loader.py": LOADER, "beside.py": "SCALE = 2"})
    run = ["run", "model.onnx", "--converter", "builtin", "--backend", "simulate", "--json"]
    assert main([*run, "--data-loader-script", "data/loader.py"]) == 0
    x = json.loads(capsys.readouterr().out)["ranges"]["x"]
    assert (x["count"], x["minimum"], x["maximum"]) == (96, 2, 6)
    assert main(["scan", "model.onnx", "--data-loader-script", "data/loader.py:load_data"]) == 0
    assert data_files("data/loader.py:broken") == [Path("data/loader.py")]
    for function, cause in (("broken", "ZeroDivisionError"), ("load", "Did you mean 'load_data'")):
        assert main([*run, "--calib", f"data/loader.py:{function}"]) == 2
        assert cause in capsys.readouterr().err


@pytest.mark.parametrize("length", [6, 5])
def test_a_free_batch_beside_an_input_of_size_one(tmp_path, length):
    data, graph = {"x": X[:length], "t": np.arange(3.0)}, graph_of(TIMED)
    feeds = list(samples_of(data, graph, tmp_path, 2))
    assert [feed["t"].tolist() for feed in feeds] == [[0], [1], [2]]
    assert np.array_equal(feeds[1]["x"], X[2:4]) and len(feeds[2]["x"]) == length - 4
    with pytest.raises(InputError, match=f"{length} rows of 'x' for the 3 samples of 't'"):
        samples_of(data, graph, tmp_path, 4)


def test_a_scalar_input_takes_one_value_for_each_sample(tmp_path):
    graph = graph_of("(float t, float[N,32] x) => (float[N,32] y) { y = Mul(x, t) }")
    feeds = list(samples_of({"t": np.arange(3.0), "x": X[:6]}, graph, tmp_path, 2))
    assert [feed["t"].tolist() for feed in feeds] == [0, 1, 2]
    assert np.array_equal(feeds[1]["x"], X[2:4])


def test_a_scalar_fits_an_input_of_size_one_and_other_arrays_are_split_like_the_inputs(tmp_path):
    data = {"x": X[:, None], "t": 2.0, "label": np.arange(6), "classes": np.arange(3)}
    feeds = list(samples_of(data, graph_of(TIMED), tmp_path).feeds(with_unused=True))
    assert [feed["label"].tolist() for feed in feeds] == [*range(6)]
    assert all(feed["t"].tolist() == [2] and len(feed["classes"]) == 3 for feed in feeds)


def test_a_tensor_proto_is_the_one_input(read):
    onnx.save_tensor(numpy_helper.from_array(X, "other"), "x.pb")
    assert read("x.pb") == ({"x": X.tolist()}, [])


@pytest.mark.parametrize("opening", ["[", '{"a":'])
def test_deep_json_is_refused_before_it_is_built(read, opening):
    Path("deep.json").write_text('[{"x":' + opening * 100_000)
    with pytest.raises(InputError, match="nests more than 80 levels"):
        read("deep.json")


def test_a_model_in_memory_is_converted_checked_and_left_as_it_was(tmp_path):
    model = model_of(LINEAR)
    before = model.SerializeToString()
    result = castguard.run(model, X, tmp_path / "out", **QUICK)
    assert result.passed and result.report.low_precision_share == 1
    converted = onnx.load(result.model_path)
    assert castguard.check(model, converted, X, backends=["simulate"]).passed
    assert castguard.scan(converted, X).casts
    wrong = model_of(LINEAR, W=weights(5))
    assert not castguard.check(wrong, converted, X, backends=["simulate"]).passed
    assert model.SerializeToString() == before


def test_a_model_in_memory_that_is_not_whole(tmp_path):
    onnx.save(model_of(LINEAR), tmp_path / "m.onnx", save_as_external_data=True, location="w")
    hollow = onnx.load(tmp_path / "m.onnx", load_external_data=False)
    for model, cause in ((hollow, "external weight"), (onnx.ModelProto(), "no graph"), (7, "int")):
        with pytest.raises(InputError, match=cause):
            castguard.run(model, X, **QUICK)


@pytest.mark.needs("tensorrt_rtx")
def test_build_takes_a_model_in_memory_and_a_function(tmp_path):
    request = castguard.BuildRequest(
        model_of(LINEAR), tmp_path / "bundle", builder="tensorrt-rtx", calib=lambda: [X]
    )
    assert [row.precision for row in castguard.build(request).manifest.engines] == ["fp16"]


@pytest.mark.needs("tensorrt_rtx")
def test_free_axes_that_are_all_called_a_question_mark_may_differ(convert):
    model = model_of("(float[A,B,32] x) => (float[A,B,32] y) { y = MatMul(x, W) }")
    for port in (*model.graph.input, *model.graph.output):
        for axis in port.type.tensor_type.shape.dim[:2]:
            axis.dim_param = "?"
    converted = convert(model, rows(shape=(1, 5, 32)), backends=["tensorrt-rtx"], verify="final")
    assert not any(a.dim_param for a in converted.model.graph.input[0].type.tensor_type.shape.dim)
