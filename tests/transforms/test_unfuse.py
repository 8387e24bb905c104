"""Each rewrite against ONNX Runtime's own kernel, also on shapes that the rewrite has not seen."""

import math
from dataclasses import replace

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

import castguard
from castguard.analysis.ranges import RangeObserver
from castguard.graph.canonicalize import canonicalize
from castguard.graph.model_file import ModelFile
from castguard.graph.protobuf import export_without_weights, tensor_proto
from castguard.runtime.kernels import open_session
from castguard.transforms.unfuse.rewrite import fused_nodes, unfuse
from graphs import error, model_of, ops_of, run_ort

ORT = ', "com.microsoft": 1'
HEADS, SIZE = 4, 16
WIDTH = HEADS * SIZE
# Batch, new tokens and past tokens.
SIZES = [(2, 3, 4), (3, 1, 5), (1, 6, 0)]


def draw(*shape):
    draw.count += 1
    return np.random.default_rng(draw.count).standard_normal(shape).astype(np.float32)


draw.count = 0


def ints(values, dtype=np.int32):
    return np.asarray(values, dtype)


def flags(*shape):
    """A mask with holes, in which the first key always counts."""
    return ints((draw(*shape) > 0) | (np.arange(shape[-1]) == 0))


def one_node(op, inputs, outputs, opset, constant, attributes):
    """Inputs are arrays, or None where they are left out. Only their ranks are declared."""
    names = [f"x{i}" if each is not None else "" for i, each in enumerate(inputs)]
    domain = "" if op == "SimplifiedLayerNormalization" or opset >= 23 else "com.microsoft"
    node = helper.make_node(op, names, outputs.split(","), "fused", domain=domain, **attributes)
    kind = helper.np_dtype_to_tensor_dtype
    given = {name: each for name, each in zip(names, inputs, strict=True) if name}
    fixed = {f"x{index}" for index in constant} & given.keys()
    floats = next(each.dtype for each in given.values() if each.dtype.kind == "f")
    graph = helper.make_graph(
        [node],
        "g",
        [helper.make_tensor_value_info(n, kind(v.dtype), [None] * v.ndim) for n, v in given.items() if n not in fixed],
        [helper.make_tensor_value_info(n, kind(np.dtype("i4") if n == "lengths" else floats), None) for n in node.output if n],
        [numpy_helper.from_array(given[name], name) for name in fixed],
    )  # fmt: skip
    opsets = [helper.make_opsetid("", opset), helper.make_opsetid("com.microsoft", 1)]
    return helper.make_model(graph, opset_imports=opsets, ir_version=9)


def rewritten(model, feeds):
    graph = ModelFile(model).graph
    observer = RangeObserver(graph)
    for feed in feeds:
        observer.run(feed)
    result = unfuse(graph, fused_nodes(graph), observer.ranges.input_shapes)
    exported = export_without_weights(canonicalize(graph))
    exported.model.graph.initializer.extend(map(tensor_proto, exported.set_aside.values()))
    return exported.model, result


def feed_of(model, inputs):
    return {each.name: inputs[int(each.name[1:])] for each in model.graph.input}


def assert_exact(op, make, outputs="y", opset=17, constant=(), sizes=SIZES, within=2e-5, **attrs):
    """`make(batch, new, past)` gives the inputs. The rewrite sees only the first of the sizes."""
    cases = [make(*each) for each in sizes]
    model = one_node(op, cases[0], outputs, opset, constant, attrs)
    feeds = [feed_of(model, case) for case in cases]
    standard, result = rewritten(model, feeds[:1])
    assert (result.replaced, result.left) == ({"fused": op}, {})
    assert [entry.domain for entry in standard.opset_import] == [""]
    onnx.shape_inference.infer_shapes(standard, check_type=True, strict_mode=True)
    for feed in feeds:
        # Without the optimizer, which would fuse the rewrite again.
        results = open_session(standard, threads=1).run(None, feed)
        for expected, got in zip(run_ort(model, feed), results, strict=True):
            assert (got.dtype, got.shape) == (expected.dtype, expected.shape)
            np.testing.assert_allclose(got, expected, rtol=within, atol=within)


MASKS = {
    "none": lambda b, s, t: None,
    "ends": lambda b, s, t: ints([t - 1, t, 2][:b]),
    "ends and starts": lambda b, s, t: ints([t - 1, t, 3][:b] + [0, 2, 1][:b]),
    "keys": lambda b, s, t: flags(b, t),
    "pairs": lambda b, s, t: flags(b, s, t),
}


@pytest.mark.parametrize("mask", MASKS)
@pytest.mark.parametrize(
    ("has_past", "has_bias", "causal"), [(0, 0, 0), (0, 1, 1), (1, 0, 1), (1, 0, 0)]
)
def test_attention(mask, has_past, has_bias, causal):
    def make(b, s, p):
        t = s + p * has_past
        past = draw(2, b, HEADS, p, SIZE) if has_past else None
        bias = draw(1, HEADS, s, t) if has_bias else None
        weights = draw(24, 3 * WIDTH) / 5, draw(3 * WIDTH)
        return [draw(b, s, 24), *weights, MASKS[mask](b, s, t), past, bias]

    outputs = "y,present" if has_past else "y"
    assert_exact(
        "Attention", make, outputs, constant=(1, 2), num_heads=HEADS, unidirectional=causal
    )


@pytest.mark.parametrize("filler", [-2.0, -3.4028235e38])
def test_attention_with_its_own_widths_scale_and_filler(filler):
    def make(b, s, _):
        return [draw(b, s, 24), draw(24, 80) / 5, draw(80), ints([0, s, 1][:b])]

    attributes = {"qkv_hidden_sizes": [16, 16, 48], "scale": 0.3, "mask_filter_value": filler}
    assert_exact("Attention", make, opset=13, num_heads=HEADS, **attributes)


@pytest.mark.parametrize("mask", ["none", "ends", "keys", "pairs"])
@pytest.mark.parametrize("form", ["self", "past", "cross", "cached cross"])
@pytest.mark.parametrize("causal", [0, 1])
def test_multi_head_attention(mask, form, causal):
    def make(b, s, p):
        new = s + 2 if "cross" in form else s
        t = new + (p if form == "past" else 0)
        key, value = draw(2, b, HEADS, new, SIZE) if "cached" in form else draw(2, b, new, WIDTH)
        past = draw(2, b, HEADS, p, SIZE) if form == "past" else []
        rest = draw(3 * WIDTH), MASKS[mask](b, s, t), draw(b, 1, s, t), *past
        return [draw(b, s, WIDTH), key, value, *rest]

    outputs = "y" if "cached" in form else "y,key,value"
    attributes = {"num_heads": HEADS, "unidirectional": causal}
    assert_exact("MultiHeadAttention", make, outputs, constant=(3,), **attributes)


def tables(half):
    angles = np.outer(np.arange(32), 1 / (1 + np.arange(half))).astype(np.float32)
    return np.cos(angles), np.sin(angles)


# Batch, new tokens, the past's length, and each row's tokens in all.
GROUPED = [
    (2, 1, 5, [6, 6]),
    (3, 1, 5, [6, 2, 4]),
    (2, 4, 0, [4, 4]),
    (2, 5, 0, [5, 3]),
    (1, 3, 4, [7]),
    (2, 1, 12, [5, 3]),
    (1, 3, 12, [3]),
    (1, 1, 0, [1]),
]


@pytest.mark.parametrize(
    ("parts", "attributes"),
    [
        ("", {}),
        ("packed", {"scale": 0.1, "kv_num_heads": HEADS}),
        ("packed", {"do_rotary": 1}),
        ("partial", {"do_rotary": 1, "rotary_interleaved": 1}),
        ("positions", {"do_rotary": 1}),
        ("", {"local_window_size": 2}),
        ("bias", {"softcap": 1.5}),
        ("", {"softcap": -1.5}),
        ("", {"smooth_softmax": 1}),
        ("sink", {"smooth_softmax": -1}),
    ],
)
def test_group_query_attention(parts, attributes):
    attributes, size = {"num_heads": HEADS, "kv_num_heads": 2} | attributes, 32
    kv_heads = attributes["kv_num_heads"]

    def make(b, s, p, totals):
        qkv = [draw(b, s, HEADS * size), *draw(2, b, s, kv_heads * size)]
        if parts == "packed":
            qkv = [np.concatenate(qkv, -1), None, None]
        rotary = (
            tables(8 if parts == "partial" else 16) if "do_rotary" in attributes else [None] * 2
        )
        return [
            *qkv,
            *draw(2, b, kv_heads, p, size),
            ints(totals) - 1,
            ints(max(totals)),
            *rotary,
            ints(np.arange(b * s).reshape(b, s) * 2 + 3, np.int64) if parts == "positions" else None,
            draw(b, 1, s, max(totals)) if parts == "bias" else None,
            draw(HEADS) if parts == "sink" else None,
        ]  # fmt: skip

    assert_exact("GroupQueryAttention", make, "y,k,v", constant=(7, 8), sizes=GROUPED, **attributes)


@pytest.mark.parametrize("attributes", [{}, {"do_rotary": 1}, {"local_window_size": 2}])
def test_group_query_attention_on_the_cache_of_another_layer(attributes):
    def make(b, s, p, totals):
        qkv = draw(b, s, WIDTH), *draw(2, b, 0, 2 * SIZE)
        rotary = tables(8) if "do_rotary" in attributes else []
        return [*qkv, *draw(2, b, 2, p, SIZE), ints(totals) - 1, ints(max(totals)), *rotary]

    sizes = [(1, 1, 6, [6]), (2, 1, 6, [6, 3]), (2, 4, 4, [4, 4]), (1, 3, 7, [7]), (1, 1, 9, [5])]
    heads = {"num_heads": HEADS, "kv_num_heads": 2}
    assert_exact("GroupQueryAttention", make, "y,k,v", sizes=sizes, **heads, **attributes)


def hidden(b, s, t):
    """Whether each query may attend to each key. The last of several may attend to none."""
    return (flags(b, 1, s, t) > 0) & (np.arange(s)[:, None] < max(s - 1, 1))


STANDARD_MASKS = {
    "none": lambda b, s, t: None,
    "bool": hidden,
    "bias": lambda b, s, t: draw(HEADS, s, t),
    "lowest": lambda b, s, t: np.where(hidden(b, s, t), draw(s, t), np.finfo("f").min),
    "infinite": lambda b, s, t: np.where(hidden(b, s, t), draw(s, t), -np.inf),
}


@pytest.mark.parametrize("mask", STANDARD_MASKS)
@pytest.mark.parametrize("cache", ["none", "past", "lengths"])
@pytest.mark.parametrize(("is_flat", "causal"), [(0, 0), (0, 1), (1, 1)])
def test_standard_attention(mask, cache, is_flat, causal):
    def make(b, s, p):
        new = s if cache == "past" else s + p
        parts = [(HEADS, s, SIZE), (2, new, SIZE), (2, new, 6)]
        qkv = [draw(b, t, n * size) if is_flat else draw(b, n, t, size) for n, t, size in parts]
        past = [draw(b, 2, p, size) if cache == "past" else None for size in (SIZE, 6)]
        lengths = ints([new - 1, new, 0][:b], np.int64) if cache == "lengths" else None
        return [*qkv, STANDARD_MASKS[mask](b, s, s + p), *past, lengths]

    heads = {"q_num_heads": HEADS, "kv_num_heads": 2} if is_flat else {}
    outputs = "y,key,value" if cache == "past" else "y"
    assert_exact("Attention", make, outputs, 24, is_causal=causal, **heads)


@pytest.mark.parametrize("mode", range(4))
def test_the_scores_of_a_standard_attention(mode):
    def make(b, s, _):
        return [*draw(3, b, HEADS, s, SIZE), hidden(b, s, s)]

    attributes = {"softcap": 1.5, "scale": 0.4, "softmax_precision": 1}
    assert_exact("Attention", make, "y,k,v,scores", 23, qk_matmul_output_mode=mode, **attributes)


@pytest.mark.parametrize("rows", [64, 72])
@pytest.mark.parametrize(
    ("bits", "zeros"), [(4, "none"), (4, "packed"), (4, "floats"), (8, "none"), (8, "packed")]
)
def test_matmul_n_bits(bits, rows, zeros):
    blocks, integers = -(-rows // 32), np.random.default_rng(0).integers
    weights = integers(256, size=(6, blocks, 4 * bits), dtype="u1"), draw(6, blocks) / 2**bits
    packed = integers(256, size=(6, -(-blocks * bits // 8)), dtype="u1")
    given = {"none": None, "packed": packed, "floats": 8 + draw(6, blocks)}[zeros], None, draw(6)
    attributes = {"K": rows, "N": 6, "bits": bits, "block_size": 32}

    def make(b, s, _):
        return [draw(b, s, rows), *weights, *given]

    assert_exact("MatMulNBits", make, opset=21, constant=range(1, 6), **attributes)


@pytest.mark.parametrize("interleaved", [0, 1])
@pytest.mark.parametrize("is_flat", [True, False])
@pytest.mark.parametrize(
    ("width", "half", "is_offset"), [(0, 8, 0), (0, 8, 1), (8, 4, 0), (8, 8, 0)]
)
def test_rotary_embedding(interleaved, is_flat, width, half, is_offset):
    def make(b, s, p):
        positions = ints([p] if is_offset else np.arange(b * s).reshape(b, s) * 2, np.int64)
        return [draw(b, s, WIDTH) if is_flat else draw(b, HEADS, s, SIZE), positions, *tables(half)]

    attributes = {"rotary_embedding_dim": width, "num_heads": HEADS} if width else {}
    assert_exact("RotaryEmbedding", make, constant=(2, 3), interleaved=interleaved, **attributes)


@pytest.mark.parametrize(("is_flat", "width", "interleaved"), [(0, 0, 0), (1, 8, 0), (0, 8, 1)])
def test_standard_rotary_embedding(is_flat, width, interleaved):
    def make(b, s, _):
        x = draw(b, s, WIDTH) if is_flat else draw(b, HEADS, s, SIZE)
        return [x, *draw(2, b, s, (width or SIZE) // 2)]

    attributes = {"rotary_embedding_dim": width, "num_heads": HEADS, "interleaved": interleaved}
    assert_exact("RotaryEmbedding", make, opset=23, **attributes)


@pytest.mark.parametrize("opset", [13, 18])
@pytest.mark.parametrize(
    ("op", "vectors"),
    [("SkipLayerNormalization", n) for n in (1, 2, 3)]
    + [("SkipSimplifiedLayerNormalization", n) for n in (1, 2)],
)
def test_skip_norms(op, vectors, opset):
    def make(b, s, _):
        return [draw(b, s, 8) + 1, draw(1 if vectors == 2 else b, s, 8), *draw(vectors, 8)]

    assert_exact(op, make, "y,,,sum", opset, epsilon=0.1)


@pytest.mark.parametrize("axis", [-1, -2, 1])
def test_rms_norm(axis):
    def make(b, s, _):
        return [draw(b, 3, 8), draw(8) if axis == -1 else draw(3, 8)]

    assert_exact("SimplifiedLayerNormalization", make, axis=axis, epsilon=0.1)


def test_the_statistics_of_an_fp16_norm_stay_fp32():
    def make(b, s, _):
        return [(draw(b, s, 8) * 1000).astype("f2"), draw(8).astype("f2")]

    model = one_node("SimplifiedLayerNormalization", case := make(2, 3, 0), "y", 17, (), {})
    feed = feed_of(model, case)
    (got,) = onnx.reference.ReferenceEvaluator(rewritten(model, [])[0]).run(None, feed)
    assert got.dtype == np.float16 and error(run_ort(model, feed)[0], got) < 2e-3


@pytest.mark.parametrize("has_segments", [True, False])
@pytest.mark.parametrize("has_positions", [True, False])
def test_embed_layer_norm(has_segments, has_positions):
    def make(b, s, _):
        ids = ints(np.arange(b * s).reshape(b, s))
        segments, table = (ids % 2, draw(2, 8)) if has_segments else (None, None)
        rest = *draw(2, 8), flags(b, s), ids[::-1].copy() if has_positions else None
        return [ids, segments, draw(9, 8), draw(9, 8), table, *rest]

    assert_exact("EmbedLayerNormalization", make, "y,lengths,sum", constant=range(2, 7))


@pytest.mark.parametrize("opset", [13, 20])
@pytest.mark.parametrize(
    ("op", "has_bias", "attributes"),
    [
        ("Gelu", 0, {}),
        ("BiasGelu", 1, {}),
        ("FastGelu", 0, {}),
        ("FastGelu", 1, {}),
        ("QuickGelu", 0, {}),
        ("QuickGelu", 0, {"alpha": 1.0}),
    ],
)
def test_gelus(op, has_bias, attributes, opset):
    assert_exact(op, lambda b, s, _: [draw(b, s, 8) * 3, *draw(has_bias, 8)], opset=opset, **attributes)  # fmt: skip


@pytest.mark.parametrize(
    ("activation", "parameters"),
    [("Relu", []), ("Tanh", []), ("Sigmoid", []), ("LeakyRelu", [0.3]), ("Clip", [-1.0, 2.0]), ("HardSigmoid", [0.3, 0.4]), ("HardSwish", [])],
)  # fmt: skip
def test_fused_conv_and_gemm(activation, parameters):
    def make(b, s, p):
        return [draw(b, 4, 6, 6), draw(6, 2, 3, 3), draw(6), draw(b, 6, 3, 3)][
            : 4 - len(parameters)
        ]

    given = {"activation_params": parameters} if parameters else {}
    geometry = {"group": 2, "pads": [1, 1, 1, 1], "strides": [2, 2]}
    assert_exact("FusedConv", make, opset=13, activation=activation, **geometry, **given)
    if activation not in ("Clip", "HardSwish"):
        given = dict(zip(("activation_alpha", "activation_beta"), parameters, strict=False))
        given |= {"activation": activation, "transB": 1, "alpha": 0.5, "beta": 2.0}
        assert_exact("FusedGemm", lambda b, s, _: [draw(b, 8), draw(5, 8), draw(5)], **given)


@pytest.mark.parametrize("name", ["transA", "transB", "transBatchA", "transBatchB"])
@pytest.mark.parametrize("both", [0, 1])
def test_fused_matmul(name, both):
    attributes = {"alpha": 0.5, "transA": both, "transB": both, name: 1}
    assert_exact("FusedMatMul", lambda b, *_: list(draw(2, b, b, b, b)), **attributes)


@pytest.mark.parametrize(
    ("op", "inputs", "outputs", "attributes", "reason"),
    [
        ("Attention", [(1, 2, 8), (8, 24), (24,)], "y", {"num_heads": 2, "do_rotary": 1}, "do_rotary is 1"),
        ("Gelu", [(8,)], "y", {"from_the_future": 1}, "attribute from_the_future"),
        ("QuickGelu", [(8,), (8,)], "y", {}, "input 'x1'"),
        ("SkipLayerNormalization", [(1, 2, 8), (1, 2, 8), (8,)], "y,mean", {}, "output 'mean'"),
        ("MultiHeadAttention", [(1, 2, 8)] * 3, "y", {"num_heads": 2}, "never runs it"),
    ],
)  # fmt: skip
def test_a_form_without_an_exact_rewrite_stays_as_it_is(op, inputs, outputs, attributes, reason):
    model = one_node(op, [draw(*shape) for shape in inputs], outputs, 17, (), attributes)
    standard, result = rewritten(model, [])
    assert not result.replaced and reason in result.left["fused"]
    assert list(standard.graph.node) == list(model.graph.node)


BLOCK = """(float[B,S,32] x, int32[B,S] mask) => (float[B,S,32] y) {
    [attend] a = com.microsoft.Attention<num_heads=2>(x, QKV, bias, mask)
    [mix] h = MatMul(a, W)
    [gelu] g = com.microsoft.BiasGelu(h, gamma)
    [norm] y = com.microsoft.SkipLayerNormalization(g, x, gamma, gamma) }"""


def block(text=BLOCK):
    weights = {"QKV": draw(32, 96) / 6, "bias": draw(96), "gamma": draw(32)}
    return model_of(text, 12, domains=ORT, **weights), {"x": draw(4, 16, 32), "mask": flags(4, 16)}


def test_a_run_rewrites_them_only_for_a_target_that_lacks_them(convert):
    model, data = block()
    converted = convert(model, data, probes=False)
    (stage,) = (each for each in converted.report.stages if each.name == "unfuse")
    assert stage.checks[0].error < 1e-5 and converted.report.low_precision_share == 1
    assert "LayerNormalization" in ops_of(converted.model)
    assert not any(node.domain for node in converted.model.graph.node)
    assert error(run_ort(model, data)[0], run_ort(converted.model, data)[0]) < 1e-2
    kept = convert(model, data, probes=False, target="onnxruntime").model
    assert "Attention" in ops_of(kept)


@pytest.mark.parametrize("option", [{"exclude": ["attend"]}, {"exclude_op": ["Attention"]}])
def test_an_option_that_names_a_fused_node_applies_to_its_parts(convert, option):
    kept = convert(*block(), probes=False, **option).kept
    assert sum(name.startswith("attend/MatMul") for name in kept) == 5 and "mix" not in kept


def test_nodes_in_a_branch_and_the_warning_for_one_that_stays(convert):
    text = """(float[B,S,32] x, bool first) => (float[B,S,32] y) { h = com.microsoft.Gelu(x) y = If(first) <
        then_branch = t () => (float[B,S,32] a) { [taken] a = com.microsoft.MultiHeadAttention<num_heads=2>(h, h, h) },
        else_branch = e () => (float[B,S,32] b) { [idle] b = com.microsoft.MultiHeadAttention<num_heads=2>(h, h, h) }> }"""
    converted = convert(model_of(text, domains=ORT), {"x": draw(1, 4, 32), "first": True})
    assert ops_of(converted.model).count("MultiHeadAttention") == 1
    assert any("never runs it" in text and "'idle'" in text for text in converted.report.warnings)


@pytest.mark.needs("tensorrt_rtx")
def test_build_rewrites_a_model_that_it_does_not_convert(tmp_path):
    model, data = block()
    request = castguard.BuildRequest(
        model, tmp_path / "b", precision="fp32", builder="tensorrt-rtx", calib=data
    )
    assert castguard.build(request).report.engines[0].run.error < 1e-5
    shape = castguard.ShapeProfile(shape={"x": (1, 4, 32), "mask": (1, 4)})
    with pytest.raises(castguard.BuildError, match="With --calib, castguard rewrites"):
        castguard.build(replace(request, calib=(), profiles=shape))


@pytest.mark.needs("tensorrt_rtx")
def test_tensorrt_fuses_the_attention_again(convert):
    report = convert(*block(), backends=["tensorrt-rtx"], verify="final", probes=False).report
    assert sum("mha" in kernel.node for kernel in report.stages[-1].checks[1].kernels) == 1


def softmax_attention(query, key, value):
    """Of arrays laid out as [batch, token, head, head size]."""
    weights = np.exp(np.einsum("bshd,bthd->bhst", query, key) / query.shape[-1] ** 0.5)
    y = np.einsum("bhst,bthd->bshd", weights / weights.sum(-1, keepdims=True), value)
    return y.reshape(*y.shape[:2], -1)


def group_norm_silu(x, scale, bias):
    groups = x.reshape(len(x), -1, 2, 4)
    y = (groups - groups.mean((1, 3), keepdims=True)) / np.sqrt(
        groups.var((1, 3), keepdims=True) + 0.1
    )
    y = y.reshape(x.shape) * scale + bias
    return y / (1 + np.exp(-y))


def gelu(x):
    return x * (1 + np.vectorize(math.erf)(x / 2**0.5)) / 2


def windows(x):
    return np.lib.stride_tricks.sliding_window_view(x, (2, 3), (1, 2))


IMAGE, NORM = (2, 3, 5, 8), {"groups": 2, "activation": 1, "epsilon": 0.1}
GPU_ONLY = [
    ("GroupNorm", [IMAGE, (8,), (8,)], NORM, group_norm_silu),
    ("SkipGroupNorm", [IMAGE, (8,), (8,), (2, 8), (8,)], NORM, lambda x, g, b, skip, bias: group_norm_silu(x + skip[:, None, None] + bias, g, b)),
    ("SkipGroupNorm", [IMAGE, (8,), (8,), IMAGE], NORM, lambda x, g, b, skip: group_norm_silu(x + skip, g, b)),
    ("BiasSplitGelu", [(2, 3, 2560), (2560,)], {}, lambda x, b: (x + b)[..., :1280] * gelu((x + b)[..., 1280:])),
    ("BiasAdd", [(2, 3, 320), (320,), (2, 3, 320)], {}, lambda x, b, skip: x + b + skip),
    ("GemmFastGelu", [(2, 3, 8), (8, 4), (4,)], {}, lambda x, w, b: gelu(x @ w + b)),
    ("NhwcConv", [IMAGE, (4, 2, 3, 8), (4,)], {}, lambda x, w, b: np.einsum("nyxchw,mhwc->nyxm", windows(x), w) + b),
    ("MultiHeadAttention", [(2, 5, 2, 3, 8)], {"num_heads": 2}, lambda x: softmax_attention(*np.moveaxis(x, 3, 0))),
    ("MultiHeadAttention", [(2, 3, 16), (2, 5, 2, 2, 8)], {"num_heads": 2}, lambda q, x: softmax_attention(q.reshape(2, 3, 2, 8), *np.moveaxis(x, 3, 0))),
]  # fmt: skip


@pytest.mark.parametrize(("op", "shapes", "attributes", "formula"), GPU_ONLY)
def test_an_op_without_a_cpu_kernel_has_its_rewrite_as_the_reference(
    convert, op, shapes, attributes, formula
):
    inputs = [draw(*shape) for shape in shapes]
    model = one_node(op, inputs, "y", 17, (1, 2) if "Multi" not in op else (), attributes)
    expected, feed = formula(*inputs), feed_of(model, inputs)
    model.graph.output[0].CopyFrom(helper.make_tensor_value_info("y", 1, [None] * expected.ndim))
    converted = convert(model, feed, passes=["prepare", "unfuse"], probes=False)
    # The tanh form is within 5e-4 of Gelu.
    within = 1e-3 if op == "GemmFastGelu" else 2e-5
    np.testing.assert_allclose(run_ort(converted.model, feed)[0], expected, atol=within)
    assert any("castguard's rewrite computes it" in text for text in converted.report.warnings)
