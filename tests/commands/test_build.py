import dataclasses
import json
import re
import runpy
import shutil
import subprocess
from pathlib import Path

import numpy as np
import onnx
import psutil
import pytest

import castguard
from castguard import BuildError, BuildRequest, InputError, ShapeProfile, build, read_bundle
from castguard.base import files
from castguard.base.errors import GraphError
from castguard.commands import costing
from castguard.commands.cli.main import main
from castguard.targets.tensorrt.backend import TensorRTBackend
from graphs import model_of, rows, weights

rtx = pytest.mark.needs("tensorrt_rtx")
RTX = ["--builder", "tensorrt-rtx"]
RANGE = ShapeProfile(min_shapes={"x": (1, 32)}, max_shapes={"x": (8, 32)})
HALF = "(float16[N,32] x) => (float16[N,32] y) { [dot] h = MatMul(x, H) [act] y = Relu(h) }"


@pytest.fixture
def pair(workspace):
    for seed, name in enumerate(("encoder.onnx", "decoder.onnx")):
        onnx.save(model_of(HALF, H=weights(seed).astype(np.float16)), name)
    return {
        "models": ["encoder.onnx", "decoder.onnx"],
        "output": "bundle",
        "profiles": [RANGE] * 2,
        "builder": "tensorrt-rtx",
    }


def contents(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


@rtx
def test_a_transform_replaces_a_layer_in_each_engine_and_a_failing_one_publishes_nothing(pair):
    import tensorrt_rtx as trt

    seen = []

    def relu_to_sigmoid(network, index):
        (relu,) = (layer for layer in network if layer.type == trt.LayerType.ACTIVATION)
        other = network.add_activation(relu.get_input(0), trt.ActivationType.SIGMOID).get_output(0)
        network.unmark_output(relu.get_output(0))
        other.name = f"replaced{index}"
        network.mark_output(other)
        seen.append(index)

    build(BuildRequest(**pair, precision="fp16", graph_transform=relu_to_sigmoid))
    bundle = read_bundle("bundle", builder="tensorrt-rtx")
    assert seen == [0, 1] and list(bundle.engines) == ["encoder", "decoder"]
    for index, row in enumerate(bundle.manifest.engines):
        assert [(port.name, port.type) for port in row.outputs] == [(f"replaced{index}", "fp16")]
        assert (row.precision, row.transformed, row.profile["x"].max) == ("fp16", True, [8, 32])
        assert f"replaced{index}".encode() in bundle.engines[row.name].read_bytes()

    def fail_at_the_second(network, index):
        if index:
            raise RuntimeError("no such layer")

    before = contents(".")
    with pytest.raises(RuntimeError, match="no such layer"):
        build(BuildRequest(**pair, graph_transform=fail_at_the_second))
    assert contents(".") == before


@rtx
def test_the_example_in_the_guide_runs(workspace, request):
    guide = (request.path.parents[2] / "docs/engines.md").read_text()
    Path("example.py").write_text(re.search(r"```python\n(.*?)```", guide, re.DOTALL)[1])
    (row,) = runpy.run_path("example.py")["bundle"].manifest.engines
    assert (row.precision, row.transformed) == ("fp16", True)


@rtx
def test_with_data_the_command_converts_and_replaces_the_earlier_bundle(workspace, capsys):
    assert main(["build", "model.onnx", "--shape", "x:2x32", "-o", "bundle", *RTX]) == 0
    assert "slow FP32 engine" in capsys.readouterr().out
    shutil.copy("model.onnx", "other.onnx")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("castguard.transforms.modelopt.installed_version", lambda: None)
        status = main(
            [
                "build",
                "other.onnx",
                "--calib",
                "calib.npz",
                "--maxShapes",
                "x:6x32",
                "-o",
                "bundle",
                *RTX,
            ]
        )
    bundle = read_bundle("bundle")
    (about,) = bundle.report.engines
    assert status == 0 and about.run.passed and "heavy layers 2 FP16" in about.check.detail
    assert sorted(path.name for path in bundle.path.iterdir()) == [
        "manifest.json",
        "other.engine",
        "report.json",
    ]


@rtx
def test_run_build_puts_a_bundle_beside_the_model_and_a_later_run_removes_it(cli):
    status, _, _ = cli("--build", *RTX)
    bundle = read_bundle("out/bundle")
    assert status == 0 and bundle.manifest.builder == "tensorrt-rtx"
    assert bundle.manifest.engines[0].precision == "fp16"
    assert bundle.manifest.engines[0].profile["x"].max == [6, 32]
    with pytest.raises(InputError, match="will replace it again"):
        castguard.BundleWriter("out/bundle")
    assert cli()[0] == 0 and not Path("out/bundle").exists()


@rtx
def test_a_refused_model_names_its_node_and_publishes_nothing(cli):
    onnx.save(model_of("(float[1,4,4] x) => (float[1] y) { [volume] y = Det(x) }"), "det.onnx")
    with pytest.raises(BuildError, match=r"det.onnx: the parser refused node 'volume' \(Det\)"):
        build(BuildRequest("det.onnx", "bundle", builder="tensorrt-rtx"))
    assert not Path("bundle").exists()
    assert cli("--build", "--random-inputs", *RTX, model="det.onnx", calib=None)[0] == 1
    assert "the pass 'build'" in castguard.load_report("out/report.json").verdict
    assert not Path("out/model.onnx").exists() and not Path("out/bundle").exists()


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"precision": "bf16"}, "carries fp16, not bf16"),
        ({"precision": "fp32"}, "carries fp16, not fp32"),
        ({"precision": "int8", "calib": ["calib.npz"] * 2}, "carries fp16, not int8"),
        ({"precision": "fp16", "models": ["model.onnx"] * 2}, "carries fp32, not fp16"),
        ({"precision": "half"}, "precision cannot be 'half'"),
        ({"target": "onnxruntime"}, "cannot be built for --target onnxruntime"),
        ({"builder": "trt"}, "--builder cannot be 'trt'"),
        ({"profiles": [RANGE]}, "profiles has 1 for 2 models"),
        ({"profiles": []}, "nothing gives a size"),
        ({"profiles": [ShapeProfile(shape={"z": (1,)})] * 2}, "not an input"),
        ({"dla_core": 1}, "do not apply to --target tensorrt"),
        ({"plugins": ["absent.so"]}, "plugin library absent.so does not exist"),
        ({"graph_transform": "fuse"}, "cannot be called"),
        ({"models": []}, "no model"),
        ({"output": "model.onnx"}, "output folder .* is a file"),
        ({"output": "."}, "working folder"),
    ],
)
def test_each_field_is_honoured_or_refused(pair, fields, message):
    before = contents(".")
    with pytest.raises(InputError, match=message):
        build(BuildRequest(**pair | fields))
    assert contents(".") == before


def test_the_default_builder_never_gives_way_to_the_other(workspace, monkeypatch, capsys):
    monkeypatch.setattr(
        TensorRTBackend, "is_installed", property(lambda self: self.name != "tensorrt")
    )
    assert main(["build", "model.onnx", "--calib", "calib.npz", "-o", "bundle"]) == 2
    assert main(["run", "model.onnx", "--calib", "calib.npz", "--build"]) == 2
    assert capsys.readouterr().err.count("the builder tensorrt cannot start") == 2
    assert sorted(path.name for path in workspace.iterdir()) == ["calib.npz", "model.onnx"]


@pytest.fixture
def stored(workspace, request):
    """A bundle of the first release. A line of text stands for its engine."""
    return Path(shutil.copytree(request.path.parents[1] / "formats" / "bundle-1", "bundle"))


def test_a_stored_bundle_opens(stored):
    bundle = read_bundle(stored)
    assert bundle.manifest.engines[0].inputs[0].shape == [-1, 32]
    assert bundle.report.engines[0].check.status == "built"
    with pytest.raises(
        InputError, match="tensorrt-rtx built bundle, and its engines do not load in tensorrt"
    ):
        read_bundle(stored, builder="tensorrt")


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (
            lambda b, m: (b / "model.engine").write_bytes(
                (b / "model.engine").read_bytes().upper()
            ),
            "checksum",
        ),
        (lambda b, m: (b / "report.json").unlink(), "lacks 'report.json'"),
        (lambda b, m: m["files"].pop("model.engine"), "does not cover 'model.engine'"),
        (
            lambda b, m: m["files"].update({"../model.onnx": m["files"]["model.engine"]}),
            "does not cover",
        ),
        (lambda b, m: m.update(format_version=99), "Upgrade castguard"),
    ],
)
def test_the_reader_finds_damage(stored, damage, message):
    manifest = json.loads((stored / "manifest.json").read_text())
    damage(stored, manifest)
    (stored / "manifest.json").write_text(json.dumps(manifest))
    with pytest.raises(InputError, match=message):
        read_bundle(stored)


def test_a_folder_with_other_files_is_never_replaced(stored):
    (stored / "notes.txt").write_text("mine")
    with pytest.raises(InputError, match=r"holds 'notes\.txt'"):
        castguard.BundleWriter(stored)


@pytest.mark.parametrize("in_one_step", [True, False])
def test_folders_are_swapped(tmp_path, monkeypatch, in_one_step):
    if not in_one_step:
        monkeypatch.setattr(files, "_exchange", lambda first, second: False)
    for name in ("new", "old"):
        (tmp_path / name / f"{name} file").mkdir(parents=True)
    files.swap_folders(tmp_path / "new", tmp_path / "old")
    assert sorted(str(path.relative_to(tmp_path)) for path in tmp_path.glob("*/*")) == [
        "new/old file",
        "old/new file",
    ]


@rtx
@pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")
def test_a_plugin_library_is_loaded_into_the_builder(pair):
    source = '#include <stdio.h>\n__attribute__((constructor)) void mark(void) { fclose(fopen("loaded", "w")); }'
    subprocess.run(
        ["cc", "-shared", "-fPIC", "-xc", "-", "-o", "plugin.so"],
        input=source,
        text=True,
        check=True,
    )
    one = pair | {"models": "encoder.onnx", "profiles": RANGE}
    bundle = build(BuildRequest(**one, plugins=["plugin.so"]))
    assert Path("loaded").exists() and bundle.manifest.plugins == ["plugin.so"]
    assert "--staticPlugins=plugin.so" in bundle.report.engines[0].commands["trtexec"]
    with pytest.raises(InputError, match="a plugin library does not load"):
        build(BuildRequest(**one, plugins=["calib.npz"]))


@pytest.mark.gpu
@pytest.mark.parametrize(
    "builder", [pytest.param(b, marks=pytest.mark.runs_on(b)) for b in ("tensorrt", "tensorrt-rtx")]
)
def test_on_a_gpu_the_engine_that_ships_is_compared(workspace, builder):
    bundle = build(BuildRequest("model.onnx", "bundle", builder=builder, calib={"x": rows()}))
    check = bundle.report.engines[0].check
    assert check.status == "ran" and 0 < check.error < 1e-2


@rtx
@pytest.mark.parametrize("error", [FileNotFoundError(2, "gone", "weights.npy"), GraphError("mine")])
def test_a_transforms_error_is_never_taken_for_one_of_ours(pair, error):
    def fail(network, index):
        raise error

    with pytest.raises(type(error)) as caught:
        build(BuildRequest(**pair, graph_transform=fail))
    assert caught.value is error
    assert not any("tensorrt" in child.cmdline()[-1] for child in psutil.Process().children())


@rtx
def test_an_input_that_is_also_an_output_builds(workspace):
    text = "(float[N,32] x) => (float[N,32] y, float[N,32] x) { y = MatMul(x, W) }"
    onnx.save(model_of(text), "both.onnx")
    request = BuildRequest("both.onnx", "bundle", profiles=RANGE, builder="tensorrt-rtx")
    (engine,) = build(request).manifest.engines
    assert [span.max for span in engine.profile.values()] == [[8, 32]]


@rtx
def test_a_shape_input_without_values_is_bad_input(workspace):
    text = "(float[N,32] x, int64[2] s) => (float[A,B] y) { y = Reshape(x, s) }"
    onnx.save(model_of(text), "shaped.onnx")
    with pytest.raises(InputError, match=r"the values of the input 's'. Give --calib"):
        build(BuildRequest("shaped.onnx", "bundle", profiles=RANGE, builder="tensorrt-rtx"))


@rtx
def test_a_builder_that_starts_too_slowly_is_not_called_missing(pair):
    with pytest.raises(InputError, match="Raise --backend-timeout"):
        build(BuildRequest(**pair, backend_timeout=0.001))


@rtx
def test_the_share_that_gates_is_the_one_that_is_shown(cli, monkeypatch):
    engine_of = costing.engine_of

    def compiled_in_fp32(*arguments):
        engine = engine_of(*arguments)
        engine.kernels[:] = [dataclasses.replace(each, type="fp32") for each in engine.kernels]
        return engine

    monkeypatch.setattr(costing, "engine_of", compiled_in_fp32)
    status, out, _ = cli("--backend", "tensorrt-rtx", "--min-share", "90%", "--no-probes")
    report = castguard.load_report("out/report.json")
    assert (status, report.low_precision_share, report.speed.compiled_share) == (0, 1, 0)
    assert "100% of FLOPs in FP16" in out and " 0% of" not in out


@rtx
def test_a_model_that_is_built_as_it_is_has_its_casts_in_the_report(workspace):
    text = "(float[N,32] x) => (float16[N,32] y) { [down] h = Cast<to=10>(x) y = MatMul(h, H) }"
    onnx.save(model_of(text, H=weights(0).astype(np.float16)), "half.onnx")
    bundle = build(BuildRequest("half.onnx", "bundle", builder="tensorrt-rtx", calib="calib.npz"))
    assert [cast.node for cast in bundle.report.engines[0].run.casts] == ["down"]
