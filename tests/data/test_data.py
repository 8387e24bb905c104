import json
import pickle
from pathlib import Path

import numpy as np
import onnx
import pytest
from polygraphy.json import save_json

from castguard import InputError, load_report
from graphs import LINEAR, model_of, rows

FIXED = LINEAR.replace("[N,", "[1,")
TWO = "(float[N,32] x, int64[N] n, float k) => (float[N,32] y, int64[N] m) { h = MatMul(x, W) y = Mul(h, k) m = Neg(n) }"


def read_as(convert, model, data, **options):
    report = convert(model_of(model), data, **options).report
    assert report.passed
    return report.data.samples, report.ranges["x"].count, report.ranges["x"].maximum


def test_every_form_gives_the_same_samples(convert, tmp_path):
    x = rows()
    np.savez(tmp_path / "plain.npz", x=x)
    np.savez_compressed(tmp_path / "packed.npz", x=x)
    np.savez(tmp_path / "unnamed.npz", x)
    np.savez(tmp_path / "double.npz", x=x.astype(">f8"))
    np.savez(tmp_path / "fortran.npz", x=np.asfortranarray(x))
    np.savez(tmp_path / "extra.npz", x=x[:, None])
    np.save(tmp_path / "one.npy", x)
    save_json([{"x": x[i : i + 2]} for i in (0, 2, 4)], str(tmp_path / "polygraphy.json"))
    (tmp_path / "typed.json").write_text(json.dumps({"x": x.tolist()}), "utf-8-sig")
    (tmp_path / "folder").mkdir()
    np.savez(tmp_path / "folder/10.npz", x=x[4:])
    np.savez(tmp_path / "folder/9.npz", x=x[:4])
    (tmp_path / "folder/._9.npz").write_text("metadata")
    forms = [*tmp_path.iterdir(), x, {"x": x}, ({"x": row[None]} for row in x)]
    assert len(forms) == 13
    for form in forms:
        assert read_as(convert, LINEAR, form) == (6, x.size, pytest.approx(x.max(), abs=0.1)), form


@pytest.mark.parametrize("shape", [(6, 32), (6, 1, 32)])
def test_samples_stacked_for_a_fixed_batch(convert, shape):
    assert read_as(convert, FIXED, rows(shape=shape))[:2] == (6, 192)


def test_int32_for_int64_and_a_shared_scalar(convert):
    assert read_as(convert, TWO, {"x": rows(), "n": np.arange(6, dtype=np.int32), "k": 2.0})[0] == 6


def test_a_folder_of_npy_named_for_the_inputs(convert, tmp_path):
    (tmp_path / "data").mkdir()
    for name, values in {"x": rows(), "n": np.arange(6), "k": 2.0}.items():
        np.save(tmp_path / "data" / name, values)
    assert read_as(convert, TWO, tmp_path / "data")[0] == 6


def test_rows_that_depend_on_each_other_are_one_feed(convert):
    text = "(float[N,32] x) => (float[N,32] y) { h = MatMul(x, W) y = Softmax<axis=0>(h) }"
    data = convert(model_of(text), rows()).report.data
    assert data.samples == 1 and "not split" in data.description
    assert read_as(convert, text, rows(), batch_size=4)[:2] == (2, 192)


def test_an_output_may_have_its_batch_on_another_axis(convert):
    text = "(float[N,32] x) => (float[32,N] y) { h = MatMul(x, W) y = Transpose(h) }"
    assert read_as(convert, text, rows(shape=(11, 32)))[0] == 11


def test_nan_in_one_sample_is_ordinary_data(convert):
    x = rows()
    x[3, 0] = np.nan
    report = convert(model_of(LINEAR), x).report
    assert report.passed and report.low_precision_share == 1 and not report.warnings


def test_random_inputs_are_seeded_and_every_report_says_what_they_prove(cli):
    status, _, err = cli(calib=None)
    assert status == 2 and "--calib" in err and "castguard record" in err
    assert not Path("out").exists()
    status, out, _ = cli("--random-inputs", calib=None)
    first = load_report("out/report.json")
    assert status == 0 and first.data.random
    for text in (out, Path("out/report.json").read_text(), Path("out/report.html").read_text()):
        assert "Random inputs prove little" in text
    cli("--random-inputs", calib=None)
    assert load_report("out/report.json").error == first.error
    cli("--random-inputs", "--seed", "1", calib=None)
    assert load_report("out/report.json").error != first.error


class Bomb:
    def __reduce__(self):
        return Path.touch, (Path("exploded"),)


def cut(path, keep):
    Path(path).write_bytes(Path(path).read_bytes()[:keep])


def flip_a_byte(path):
    content = bytearray(Path(path).read_bytes())
    content[400] ^= 1
    Path(path).write_bytes(content)


def external(location):
    onnx.save(model_of(LINEAR), "model.onnx", save_as_external_data=True, location="weights.bin")
    model = onnx.load("model.onnx", load_external_data=False)
    for tensor in model.graph.initializer:
        tensor.external_data[0].value = location
    Path("model.onnx").write_bytes(model.SerializeToString())


LFS = "version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 1\n"
FAULTS = {
    "misnamed input": (lambda: np.savez("calib.npz", X=rows()), "Did you mean 'x'"),
    "missing input": (lambda: np.savez("calib.npz"), "no array for input 'x'"),
    "wrong shape": (
        lambda: np.savez("calib.npz", x=rows(shape=(6, 31))),
        "[6, 31] in calib.npz, but the model takes [N, 32]",
    ),
    "no rows": (lambda: np.savez("calib.npz", x=rows(shape=(0, 32))), "is empty"),
    "no batch axis": (lambda: np.savez("calib.npz", x=rows()[0]), "Add the batch axis"),
    "text for numbers": (
        lambda: np.savez("calib.npz", x=np.full((6, 32), "a")),
        "takes fp32, but calib.npz has string",
    ),
    "too large for fp32": (lambda: np.savez("calib.npz", x=np.full((6, 32), 1e300)), "do not fit"),
    "truncated data": (lambda: cut("calib.npz", 300), "truncated"),
    "damaged data": (lambda: flip_a_byte("calib.npz"), "Bad CRC"),
    "empty data file": (lambda: cut("calib.npz", 0), "is empty"),
    "absent data": (lambda: Path("calib.npz").rename("calibs.npz"), "Did you mean 'calibs.npz'"),
    "pickled member": (lambda: np.savez("calib.npz", x=np.array([Bomb()])), "pickled"),
    "pickle for npz": (
        lambda: Path("calib.npz").write_bytes(pickle.dumps(Bomb())),
        "not NumPy data",
    ),
    "lfs data": (lambda: Path("calib.npz").write_text(LFS), "git lfs pull"),
    "lfs model": (lambda: Path("model.onnx").write_text(LFS), "git lfs pull"),
    "truncated model": (lambda: cut("model.onnx", 5000), "truncated"),
    "not a model": (lambda: Path("model.onnx").write_text("<html>404</html>"), "not an ONNX model"),
    "missing weights": (lambda: external("gone.bin"), "Copy 'gone.bin'"),
    "truncated weights": (
        lambda: (external("weights.bin"), cut("weights.bin", 5000)),
        "lacks part of the weight 'V'",
    ),
    "weights elsewhere": (lambda: external("../weights.bin"), "outside its folder"),
    "dangling tensor": (
        lambda: onnx.save(model_of(LINEAR.replace("Relu(h)", "Relu(g)")), "model.onnx"),
        "nothing produces tensor 'g'",
    ),
    "unknown op": (
        lambda: onnx.save(
            model_of(LINEAR.replace("Relu", "acme.Magic"), domains=', "acme": 1'), "model.onnx"
        ),
        "acme::Magic",
    ),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_bad_input_gets_exit_2_and_one_message(cli, workspace, fault):
    spoil, expected = FAULTS[fault]
    spoil()
    before = sorted(workspace.iterdir())
    status, out, err = cli()
    assert (status, out, len(err.strip().splitlines())) == (2, "", 1)
    assert expected in err
    assert sorted(workspace.iterdir()) == before


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        ({"n": np.full(6, 0.5)}, "values that do not fit, such as 0.5"),
        ({"x": rows()[:, None], "n": np.zeros((5, 1), int)}, "different numbers of samples"),
    ],
)
def test_inputs_that_disagree(convert, change, expected):
    with pytest.raises(InputError, match=expected):
        convert(model_of(TWO), {"x": rows(), "n": np.arange(6), "k": 1.0} | change)


def test_data_that_the_model_cannot_run_names_the_node(convert):
    with pytest.raises(InputError, match=r"does not run on the data.*'lookup'"):
        convert(
            model_of("(int64[N] i) => (float[N,32] y) { [lookup] y = Gather(W, i) }"),
            np.array([1, 99]),
        )


def test_a_torch_tensor_in_polygraphy_json_is_refused(convert, tmp_path):
    (tmp_path / "data.json").write_text(
        json.dumps([{"x": {"polygraphy_class": "Tensor", "tensor": "gAQ="}}])
    )
    with pytest.raises(InputError, match="never unpickles"):
        convert(model_of(LINEAR), tmp_path / "data.json")
