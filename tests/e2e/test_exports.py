"""Models as exporters really write them, and kinds of model that have no float work or odd I/O."""

from pathlib import Path

import numpy as np
import onnx
import pytest

from castguard import InputError
from graphs import FP16, error, heavy_types, model_of, rows, run_ort, run_truly


def assert_close_in_fp16(run, original, feed):
    assert heavy_types(run.model) == {FP16}
    assert (run.model.graph.input, run.model.graph.output) == (
        original.graph.input,
        original.graph.output,
    )
    for execute in (run_ort, run_truly):
        assert error(run_ort(original, feed)[0], execute(run.model, feed)[0]) < 1e-2


@pytest.mark.needs("torch")
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("dynamo", [False, True], ids=["torchscript", "dynamo"])
def test_a_transformer_layer_from_pytorch(convert, converter, tmp_path, dynamo):
    import torch

    torch.manual_seed(0)
    layer = torch.nn.Sequential(
        torch.nn.TransformerEncoderLayer(32, 4, 64, 0.0, "gelu", batch_first=True)
    ).eval()
    feed, path = {"src": rows(shape=(2, 9, 32))}, tmp_path / "export.onnx"
    torch.onnx.export(
        layer,
        (torch.from_numpy(feed["src"]),),
        path,
        input_names=["src"],
        dynamo=dynamo,
        verbose=False,
    )
    model = onnx.load(path)
    assert_close_in_fp16(convert(model, feed, converter=converter), model, feed)


def test_a_network_with_a_loop_from_tf2onnx(convert):
    model = onnx.parser.parse_model(
        (Path(__file__).parents[1] / "exports/tf2onnx.onnxtxt").read_text()
    )
    for seed, info in enumerate(model.graph.input[1:]):
        shape = [dim.dim_value for dim in info.type.tensor_type.shape.dim]
        model.graph.initializer.append(
            onnx.numpy_helper.from_array(rows(seed, 0.25, shape), info.name)
        )
    del model.graph.input[1:]
    run = convert(model, {"image": rows(shape=(4, 6, 8, 3))}, converter="auto")
    assert_close_in_fp16(run, model, {"image": rows(2, shape=(2, 10, 8, 3))})


def test_a_model_without_floats_passes_unchanged_and_says_so(convert, converter):
    model = model_of("(int64[N] k) => (int64[N] y) { y = Add(k, k) }")
    run = convert(model, {"k": np.arange(4)}, converter=converter)
    assert [node.op_type for node in run.model.graph.node] == ["Add"]
    assert run.report.low_precision_share is None and "no float arithmetic" in run.report.verdict


def test_strings_go_in_and_come_out(convert):
    model = model_of(
        "(string[N,32] s) => (float[N,32] y, string[N,32] t) { x = Cast<to=1>(s) y = MatMul(x, W) t = Identity(s) }"
    )
    assert heavy_types(convert(model, {"s": rows().astype(str)}).model) == {FP16}


def test_a_sequence_comes_out(convert):
    model = model_of(
        "(float[N,32] x) => (seq(float[1,32]) y) { h = MatMul(x, W) y = SplitToSequence(h) }"
    )
    run = convert(model, {"x": rows()})
    assert heavy_types(run.model) == {FP16} and len(run_ort(run.model, {"x": rows()})[0]) == 6


def test_a_sequence_input_is_refused_with_the_cause(convert):
    model = model_of(
        "(seq(float[1,32]) s) => (float[N,32] y) { x = ConcatFromSequence<axis=0>(s) y = MatMul(x, W) }"
    )
    with pytest.raises(InputError, match="input 's' is not a plain tensor"):
        convert(model, None, random_inputs=True)


def test_the_batched_scan_of_opset_8_is_refused_with_the_cause(convert):
    model = model_of(
        '(float[1,2] s, float[1,3,2] x) => (float[1,2] y) { y = Scan("", s, x) <num_scan_inputs = 1,'
        " body = b (float[2] a, float[2] e) => (float[2] t) { t = Add(a, e) }> }",
        opset=8,
    )
    with pytest.raises(InputError, match="batched Scan of opset 8"):
        convert(model, None, random_inputs=True)
