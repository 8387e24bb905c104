"""`castguard.convert`, and the hints for those who come from trtexec."""

import inspect
import os
import pickle
import subprocess
import sys

import numpy as np
import onnx
import pytest

import castguard
from castguard import InputError, NotPassedError
from castguard.commands.cli.main import build_parser
from graphs import FP16, FP32, LINEAR, model_of, nodes_of, rows, types_of

BUILTIN = {"converter": "builtin", "backends": ["simulate"], "probes": False}
# This target has no estimate of speed, by which so small a model would gain nothing.
QUICK = BUILTIN | {"target": "onnxruntime"}
DATA = {"x": rows()}


def products_of(model):
    types = types_of(model)
    return {n.name: types[n.output[0]] for n in nodes_of(model.graph) if n.op_type == "MatMul"}


def test_it_returns_the_model_of_a_run_and_leaves_the_original_alone(tmp_path):
    half = castguard.convert(original := model_of(LINEAR), DATA, **QUICK)
    assert original == model_of(LINEAR) and set(products_of(half).values()) == {FP16}
    assert half == onnx.load(castguard.run(original, DATA, tmp_path / "out", **QUICK).model_path)


@pytest.mark.needs("tensorrt_rtx")
def test_it_prints_nothing_and_leaves_no_file(tmp_path):
    onnx.save(model_of(LINEAR), tmp_path / "m.onnx")
    np.savez(tmp_path / "c.npz", **DATA)
    code = "import castguard; castguard.convert('m.onnx', 'c.npz', converter='builtin', low_precision_io=True)"
    places = dict.fromkeys(("TMPDIR", "HOME"), str(tmp_path))
    environment = {k: v for k, v in os.environ.items() if k != "ORT_DISABLE_TELEMETRY"} | places
    command = [sys.executable, "-c", code]
    done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True)
    assert (done.returncode, done.stdout, done.stderr) == (0, b"", b"")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["c.npz", "m.onnx"]


@pytest.mark.parametrize(
    ("options", "message", "passed"),
    [
        ({"max_error": 1e-9, "search_time": 0}, "Over budget", False),
        ({"exclude_op": ["MatMul"]}, "Nothing was gained", True),
    ],
)
def test_a_model_that_should_not_ship_raises_with_its_report(options, message, passed):
    with pytest.raises(NotPassedError, match=message) as caught:
        castguard.convert(model_of(LINEAR), DATA, **QUICK, **options)
    error = pickle.loads(pickle.dumps(caught.value))
    assert error.report.passed == (error.model is not None) == passed


def test_the_error_names_the_node_at_fault():
    options = QUICK | {"probes": True, "include": ["."]}
    with pytest.raises(NotPassedError, match="'first'") as caught:
        castguard.convert(model_of(LINEAR), {"x": rows() * 1e5}, **options)
    assert caught.value.report.cause.rstrip(".") in str(caught.value)


def test_it_takes_autocasts_keywords(tmp_path):
    onnx.save(model_of(LINEAR), tmp_path / "m.onnx")
    half = castguard.convert(
        onnx_path=str(tmp_path / "m.onnx"),
        calibration_data=DATA,
        low_precision_type="fp16",
        nodes_to_exclude=["first", "absent"],
        op_types_to_exclude=None,
        keep_io_types=False,
        providers=["cpu"],
        **QUICK,
    )
    assert products_of(half) == {"first": FP32, "second": FP16} and types_of(half)["y"] == FP16


@pytest.mark.needs("modelopt")
def test_it_takes_each_keyword_that_the_installed_autocast_has():
    from modelopt.onnx.autocast import convert_to_mixed_precision
    from modelopt.onnx.autocast.nodeclassifier import DisabledNodeNameRegexRule

    parameters = inspect.signature(convert_to_mixed_precision).parameters
    keywords = {name: parameter.default for name, parameter in parameters.items()}
    keywords |= {"onnx_path": model_of(LINEAR), "calibration_data": DATA, "keep_io_types": True}
    keywords["custom_rule"] = DisabledNodeNameRegexRule(["second"])
    half = castguard.convert(**keywords, **QUICK)
    assert products_of(half) == {"first": FP16, "second": FP32} and types_of(half)["x"] == FP32


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"build": True}, "writes no files"),
        ({"precision": "fp16", "low_precision_type": "bf16"}, "are one option"),
        ({"keep_io_type": True}, "cannot be 'keep_io_type'"),
    ],
)
def test_bad_keywords_are_refused(options, message):
    with pytest.raises(InputError, match=message):
        castguard.convert(model_of(LINEAR), DATA, **options)


@pytest.mark.needs("tensorrt_rtx")
@pytest.mark.filterwarnings("ignore")
def test_a_torch_module_is_exported_converted_in_one_call_and_built(tmp_path):
    torch = pytest.importorskip("torch")
    pytest.importorskip("onnxscript")
    torch.manual_seed(0)
    module = torch.nn.Sequential(
        torch.nn.Linear(512, 1024), torch.nn.GELU(), torch.nn.Linear(1024, 512)
    )
    x = torch.randn(512, 512)
    program = torch.onnx.export(module.eval(), (x,), dynamo=True, verbose=False)
    half = castguard.convert(program, [(x,)], **BUILTIN)
    (y,) = castguard.SimulatedSession(half).run(None, {half.graph.input[0].name: x.numpy()})
    np.testing.assert_allclose(y, module(x).detach(), atol=5e-3)
    request = castguard.BuildRequest([half], tmp_path / "bundle", builder="tensorrt-rtx")
    assert castguard.build(request).manifest.engines[0].precision == "fp16"


@pytest.mark.parametrize("command", [[], ["run"], ["build"]])
def test_trtexecs_flags_get_castguards_spelling(capsys, command):
    with pytest.raises(SystemExit, match="2"):
        build_parser().parse_args([*command, "--onnx=m.onnx", "--fp16", "--int8", "--saveEngine=e"])
    printed = capsys.readouterr().err
    for spelling in ("castguard run model.onnx", "--precision fp16", "--quantize int8", "--build"):
        assert spelling in printed
