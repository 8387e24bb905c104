"""Models as they come: what must survive loading, preparing and saving."""

import ml_dtypes
import numpy as np
import onnx
import pytest
from onnx import helper

import castguard
from castguard import InputError
from castguard.graph import model_file, walk
from castguard.graph.model_file import ModelFile
from castguard.graph.weights import convert_quickly, round_through
from graphs import (
    FP16,
    LINEAR,
    error,
    heavy_types,
    model_of,
    node_types,
    ops_of,
    rows,
    run_ort,
    run_truly,
    weights,
)

X = {"x": rows()}


def assert_same_results(original, converted, feed=X):
    for run in (run_ort, run_truly):
        for expected, got in zip(run_ort(original, feed), run(converted, feed), strict=True):
            assert error(expected, got) < 5e-3


@pytest.mark.parametrize("options", [{}, {"precision": "bf16"}], ids=["fp16", "new opset"])
def test_metadata_and_doc_strings_survive(convert, converter, options):
    model = model_of(LINEAR)
    model.model_version, model.producer_name, model.domain = 7, "maker", "org.example"
    described = [
        model,
        model.graph,
        model.graph.node[1],
        model.graph.input[0],
        model.graph.output[0],
        model.graph.initializer[0],
    ]
    for number, item in enumerate(described):
        item.doc_string = f"doc {number}"
        item.metadata_props.add(key="number", value=str(number))
    result = convert(model, X, converter=converter, **options).model
    assert (result.model_version, result.producer_name, result.domain) == (
        7,
        "maker",
        "org.example",
    )
    act = next(node for node in result.graph.node if node.name == "act")
    weight = next(tensor for tensor in result.graph.initializer if tensor.name == "W")
    for number, item in enumerate(
        [result, result.graph, act, result.graph.input[0], result.graph.output[0], weight]
    ):
        assert (item.doc_string, [entry.value for entry in item.metadata_props]) == (
            f"doc {number}",
            [str(number)],
        )
    assert (result.graph.input, result.graph.output) == (model.graph.input, model.graph.output)


@pytest.mark.parametrize(
    ("opset", "body"),
    [
        (7, "y = Softmax<axis=1>(c)"),
        (9, "y = Clip<min=0.0, max=0.5>(c)"),
        (9, 'y = Upsample<mode="linear">(c, k)'),
        (10, 'y = Resize<mode="linear">(c, k)'),
        (10, 'y = Resize<mode="nearest">(c, k)'),
        (11, "m = ReduceSum<axes=[3]>(c) y = Sub(c, m)"),
    ],
)
def test_old_opsets_are_upgraded_and_keep_their_meaning(convert, opset, body):
    text = f"(float[N,4,4,4] x) => (float[N,4,H,W] y) {{ c = Conv(x, K) {body} }}"
    model = model_of(text, opset, K=weights(shape=(4, 4, 1, 1)), k=np.float32([1, 1, 1.5, 3]))
    feed = {"x": rows(shape=(2, 4, 4, 4))}
    run = convert(model, feed)
    assert run.model.opset_import[0].version == 13
    assert run.report.stages[0].checks[0].error < 1e-6
    assert_same_results(model, run.model, feed)


def test_an_opset_older_than_onnx_runtime_runs(convert):
    model = model_of(LINEAR.replace("N", "6"), opset=6)
    assert heavy_types(convert(model, X).model) == {FP16}


def test_local_functions_are_inlined_with_their_defaults(convert, converter):
    model = model_of(
        "(float[N,32] x) => (float[N,32] y) { h = local.Layer(x, W) y = local.Layer<slope=0.1>(h, V) }",
        domains=', "local": 1',
        functions='<domain: "local", opset_import: ["": 19]> Layer <slope: float = 0.7> (a, w) => (b)'
        " { m = MatMul(a, w) b = LeakyRelu<alpha: float = @slope>(m) }",
    )
    result = convert(model, X, converter=converter).model
    assert not result.functions and heavy_types(result) == {FP16}
    assert_same_results(model, result)


def test_each_overload_of_a_local_function_has_its_own_defaults():
    functions = "".join(
        f'<domain: "local", overload: "{name}", opset_import: ["": 19]>'
        f" Act <slope: float = {slope}> (a) => (b) {{ b = LeakyRelu<alpha: float = @slope>(a) }}"
        for name, slope in (("low", 0.25), ("high", 0.5))
    )
    text = "(float[2] x) => (float[2] y) { h = local.Act:low(x) y = local.Act:high(h) }"
    graph = model_file.ModelFile(model_of(text, domains=', "local": 1', functions=functions)).graph
    assert [node.attrs["alpha"] for node in graph.nodes] == [0.25, 0.5]


def test_unsorted_unnamed_and_duplicate_nodes(convert):
    model = model_of(LINEAR)
    original = model.__deepcopy__()
    model.graph.node.reverse()
    for node, name in zip(model.graph.node, ["same", "", "same"], strict=True):
        node.name = name
    result = convert(model, X).model
    assert len(node_types(result)) == len(result.graph.node)
    assert_same_results(original, result)


def test_a_long_reversed_chain_sorts_without_recursion(tmp_path):
    nodes = [helper.make_node("Neg", [f"t{i}"], [f"t{i + 1}"]) for i in reversed(range(5000))]
    ends = [[helper.make_tensor_value_info(name, 1, [1])] for name in ("t0", "t5000")]
    onnx.save(helper.make_model(helper.make_graph(nodes, "chain", *ends)), tmp_path / "chain.onnx")
    assert [n.outputs[0].name for n in ModelFile(tmp_path / "chain.onnx").graph.nodes[:2]] == [
        "t1",
        "t2",
    ]


def test_weights_listed_as_inputs_become_constants(convert):
    model = model_of(LINEAR)
    model.graph.input.append(helper.make_tensor_value_info("W", 1, [32, 32]))
    run = convert(model, X)
    assert [value.name for value in run.model.graph.input] == ["x"]
    assert "'W'" in run.report.warnings[0]


@pytest.mark.parametrize("op", ["Loop", "Scan"])
def test_bodies_are_lowered(convert, op):
    body = {
        "Loop": 'n = Constant<value=int64 {3}>() y = Loop(n, "", x) <body = l (int64 i, bool k, float[6,32] s)'
        " => (bool k2, float[6,32] s2) { k2 = Identity(k) h = MatMul(s, W) s2 = Tanh(h) }>",
        "Scan": "y = Scan<num_scan_inputs=1, body = l (float[32] e) => (float[32] o) { h = MatMul(e, W) o = Tanh(h) }>(x)",
    }[op]
    model = model_of(f"(float[6,32] x) => (float[6,32] y) {{ {body} }}")
    run = convert(model, X)
    assert heavy_types(run.model) == {FP16}
    assert_same_results(model, run.model)


def test_fp64_is_lowered_behind_its_own_interface(convert):
    model = model_of(
        LINEAR.replace("float", "double"), W=weights(1).astype(float), V=weights(2).astype(float)
    )
    result = convert(model, X).model
    assert heavy_types(result) == {FP16}
    assert_same_results(model, result, {"x": rows().astype(float)})


def test_a_model_that_is_already_fp16_gets_no_casts(convert):
    half = {name: weights(seed).astype(np.float16) for seed, name in enumerate("WV")}
    assert ops_of(convert(model_of(LINEAR.replace("float", "float16"), **half), X).model) == [
        "MatMul",
        "Relu",
        "MatMul",
    ]


def test_onnx_runtimes_own_ops_are_lowered(convert):
    model = model_of(LINEAR.replace("Relu", "com.microsoft.Gelu"), domains=', "com.microsoft": 1')
    run = convert(model, X)
    assert run.kept == {}
    assert_same_results(model, run.model)


def test_odd_outputs(convert):
    model = model_of(
        "(float[N,32] x) => (float[N,32] x, float[32,32] W, float[N,32] h, seq(float[N,32]) q, string[N,32] s)"
        " { h = MatMul(x, W) q = SequenceConstruct(h, x) b = Greater(x, x) s = Cast<to=8>(b) }"
    )
    result = convert(model, X, converter="auto").model
    assert list(result.graph.output) == list(model.graph.output)
    assert heavy_types(result) == {FP16}


def test_quantized_pairs_keep_their_neighbours(convert):
    model = model_of(
        "(float[N,32] x) => (float[N,32] y) { q = QuantizeLinear(x, k) d = DequantizeLinear(q, k) [int8] h = MatMul(d, W) [rest] y = MatMul(h, V) }",
        k=np.float32(0.05),
    )
    run = convert(model, X)
    assert run.kept["int8"] == "already quantized" and "rest" not in run.kept


def test_external_weights_behind_a_caches_links(tmp_path):
    blobs, snapshot = tmp_path / "blobs", tmp_path / "snapshot"
    blobs.mkdir(), snapshot.mkdir()
    onnx.save(
        model_of(LINEAR), blobs / "model.onnx", save_as_external_data=True, location="weights.bin"
    )
    for name, blob in {"model.onnx": "aa", "weights.bin": "bb"}.items():
        (snapshot / name).symlink_to((blobs / name).rename(blobs / blob))
    result = castguard.run(
        snapshot / "model.onnx", X, tmp_path / "out", converter="builtin", backends="simulate"
    )
    assert (
        error(run_ort(model_of(LINEAR), X)[0], run_truly(onnx.load(result.model_path), X)[0]) < 5e-3
    )


def test_a_model_too_large_for_one_file_gets_a_data_file(convert, monkeypatch):
    monkeypatch.setattr(model_file, "SINGLE_FILE_BYTES", 2000)
    run = convert(model_of(LINEAR), X)
    assert "model.onnx.data" in run.report.files
    assert_same_results(model_of(LINEAR), run.model)


def test_loading_reads_no_weights_and_saving_loses_nothing(tmp_path, monkeypatch):
    onnx.save(model := model_of(LINEAR), tmp_path / "in.onnx")
    with monkeypatch.context() as patch:
        patch.delattr(np, "fromfile")
        graph = ModelFile(tmp_path / "in.onnx").graph
    assert len(walk.all_constants(graph)) == 2
    model_file.save_model(graph, tmp_path / "out.onnx")
    saved = onnx.load(tmp_path / "out.onnx").graph
    assert (list(saved.initializer), ops_of(onnx.load(tmp_path / "out.onnx"))) == (
        list(model.graph.initializer),
        ops_of(model),
    )


def test_large_weights_round_exactly_as_numpy_does():
    values = np.random.default_rng(0).integers(0, 2**32, 2**20, np.uint32).view(np.float32)
    values = np.concatenate(
        [values[~np.isnan(values)], np.float32([65519.99, 65520, 2049, 2051, 2.0**-25])]
    )
    with np.errstate(over="ignore"):
        assert (
            convert_quickly(values, np.dtype(np.float16)).tobytes()
            == values.astype(np.float16).tobytes()
        )
        for dtype in (np.float16, ml_dtypes.bfloat16):
            expected = values.astype(dtype).astype(np.float32)
            assert round_through(values, np.dtype(dtype)).tobytes() == expected.tobytes()


@pytest.mark.parametrize(
    "body",
    [
        "y = MeanVarianceNormalization<axes=[1]>(h)",
        'y = ScatterElements<reduction="add">(h, places, h)',
        "y = OptionalGetElement(h)",
    ],
)
def test_ops_whose_schema_promises_too_much_stay_fp32(convert, body):
    model = model_of(
        f"(float[6,32] x) => (float[6,32] y) {{ h = MatMul(x, W) [odd] {body} }}",
        places=np.zeros((6, 32), np.int64),
    )
    run = convert(model, X)
    assert run.kept == {"odd": "not supported"}
    assert_same_results(model, run.model)


def test_an_fp8_output_is_refused_with_the_cause(convert):
    with pytest.raises(castguard.InputError, match="'y' is float8_e4m3fn"):
        convert(model_of("(float[N,32] x) => (float8e4m3fn[N,32] y) { y = Cast<to=17>(x) }"), X)


@pytest.mark.parametrize(
    ("text", "opset", "cause"),
    [
        ("(float[N,32] x) => (int64[N,32] y) { y = MatMul(x, W) }", 19, "declared as int64"),
        ("(float[N,32] x) => (float[N,32] y) { y = If(x) }", 19, "If node lacks the attribute"),
        (
            "(float[N,32] x) => (float[N,32] y) { [s] y = Scan(x) }",
            19,
            "Scan 's' lacks the attribute",
        ),
        (
            "(float[N,32] x) => (float[N,32] y) { c = IsNaN(x) y = If(c) <then_branch = t () => (float[N,32] u) { u = Neg(x) }, else_branch = e () => (float[N,32] v) { v = Abs(x) }> }",
            19,
            "node 'If_y' cannot run",
        ),
        (
            "(float[6,32] x) => (float[6,32] y) { y = PRelu(x) }",
            6,
            "PRelu node lacks the input slope",
        ),
    ],
)
def test_an_invalid_graph_is_bad_input(convert, text, opset, cause):
    with pytest.raises(InputError, match=cause):
        convert(model_of(text, opset), {"x": rows()})
