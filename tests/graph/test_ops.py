import numpy as np
import onnx
import pytest

from castguard.analysis.ranges import RangeObserver
from castguard.graph import ir, ops
from castguard.graph.schemas import signature_of
from graphs import graph_of, model_of, rows

ORT = {"domains": ', "com.microsoft": 1'}


def flops_of(call, feed, outputs="y", **constants):
    inputs = ", ".join(f"float{list(values.shape)} {name}" for name, values in feed.items())
    text = f"({inputs}) => (float[A,B,C] y) {{ [op] {outputs} = com.microsoft.{call} }}"
    meter = RangeObserver(graph_of(text, **ORT, **constants))
    meter.run(feed)
    return meter.close().flops["op"]


def test_every_registered_op_has_a_schema():
    nodes = {op: ir.Node(op.split("::")[-1], domain=op.rpartition("::")[0]) for op in ops.REGISTRY}
    newest = onnx.defs.onnx_opset_version()
    assert [op for op, node in nodes.items() if signature_of(node, newest) is None] == []


def test_a_custom_op_does_not_get_the_traits_of_its_namesake():
    assert ops.traits_of(ir.Node("MatMul")).flops
    assert ops.traits_of(ir.Node("MatMul", domain="custom")) == ops.Traits()


def test_flops_of_multi_head_attention():
    """Each of 3 queries meets each key twice: for its score, and for its value."""
    call = "MultiHeadAttention<num_heads=2>"
    feed = {"q": rows(shape=(1, 3, 32)), "k": rows(shape=(1, 5, 32))}
    assert flops_of(f"{call}(q, k, k)", feed) == 2 * 2 * 3 * 5 * 32
    feed["past"] = rows(shape=(1, 2, 7, 16))
    cached = flops_of(f'{call}(q, k, k, "", "", "", past, past)', feed, "y, k2, v2")
    assert cached == 2 * 2 * 3 * (5 + 7) * 32


def test_flops_of_group_query_attention():
    call = "GroupQueryAttention<num_heads=2, kv_num_heads=1>(q, k, k, past, past, last, total)"
    shapes = {"q": (1, 1, 32), "k": (1, 1, 16), "past": (1, 1, 5, 16)}
    feed = {name: rows(shape=shape) for name, shape in shapes.items()}
    lengths = {"last": np.int32([5]), "total": np.int32(6)}
    assert flops_of(call, feed, "y, k2, v2", **lengths) == 2 * 2 * 6 * 32


def test_flops_of_a_product_with_packed_weights():
    call = "MatMulNBits<K=32, N=8, bits=4, block_size=32>(x, packed, scales)"
    constants = {"packed": np.ones((8, 1, 16), np.uint8), "scales": np.ones(8, np.float32)}
    assert flops_of(call, {"x": rows(shape=(1, 3, 32))}, **constants) == 2 * 3 * 32 * 8


def test_fused_attention_counts_as_heavy(convert):
    model = model_of(
        "(float[1,8,32] x) => (float[1,8,32] y) {"
        " a = com.microsoft.MultiHeadAttention<num_heads=2>(x, x, x) y = MatMul(a, W) }",
        **ORT,
    )
    feed = {"x": rows(shape=(1, 8, 32))}
    run = convert(model, feed, target="onnxruntime", exclude_op=["MultiHeadAttention"])
    assert run.report.low_precision_share == pytest.approx(2 / 3)


def test_fused_attention_stays_fp16_under_a_mask(convert):
    model = model_of(
        "(float[1,4,32] x, float[1,1,4,4] mask) => (float[1,4,32] y) {"
        ' y = com.microsoft.MultiHeadAttention<num_heads=2>(x, x, x, "", "", mask) }',
        **ORT,
    )
    mask = np.where(np.tri(4), 0, np.finfo(np.float32).min).astype(np.float32)[None, None]
    run = convert(model, {"x": rows(shape=(1, 4, 32)), "mask": mask}, target="onnxruntime")
    assert run.result.passed and run.kept == {}
