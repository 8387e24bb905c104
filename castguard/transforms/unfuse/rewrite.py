"""Spell out, in the standard ops that exporters write, the nodes that TensorRT refuses.

Each rewrite follows ONNX Runtime's CPU kernel, where there is one. TensorRT's compiler knows these
forms, and fuses them again.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import onnx
import onnx_graphsurgeon as gs

from castguard.base.errors import GraphError
from castguard.base.options import OLDEST_OPSET
from castguard.graph import ir, walk
from castguard.graph.canonicalize import canonicalize
from castguard.graph.edit import Editor
from castguard.graph.opset import convert_opset
from castguard.graph.protobuf import import_model
from castguard.runtime.kernels import Kernel
from castguard.runtime.session import Session
from castguard.runtime.stand_ins import StandIn
from castguard.transforms.unfuse import attention, layers
from castguard.transforms.unfuse.expansion import Expansion, Inexact, Results, Shape

_ORT = "com.microsoft::"
_REWRITES: dict[str, Callable[[Expansion], Results]] = {
    "Attention": attention.standard,
    "RotaryEmbedding": attention.rotary_with_angles,
    "DequantizeLinear": layers.dequantized_constant,
    f"{_ORT}MatMulNBits": layers.matmul_n_bits,
    f"{_ORT}Attention": attention.projected,
    f"{_ORT}MultiHeadAttention": attention.multi_head,
    f"{_ORT}GroupQueryAttention": attention.group_query,
    f"{_ORT}RotaryEmbedding": attention.rotary_with_positions,
    f"{_ORT}SkipLayerNormalization": layers.skip_layer_norm,
    f"{_ORT}SkipSimplifiedLayerNormalization": layers.skip_rms_norm,
    # ONNX Runtime registers this one in ONNX's own domain.
    "SimplifiedLayerNormalization": layers.rms_norm,
    f"{_ORT}EmbedLayerNormalization": layers.embed_layer_norm,
    f"{_ORT}Gelu": layers.gelu,
    f"{_ORT}BiasGelu": layers.gelu,
    f"{_ORT}FastGelu": layers.gelu,
    f"{_ORT}QuickGelu": layers.quick_gelu,
    f"{_ORT}GemmFastGelu": layers.gemm_fast_gelu,
    f"{_ORT}GroupNorm": layers.group_norm,
    f"{_ORT}SkipGroupNorm": layers.skip_group_norm,
    f"{_ORT}BiasSplitGelu": layers.bias_split_gelu,
    f"{_ORT}BiasAdd": layers.bias_add,
    f"{_ORT}NhwcConv": layers.nhwc_conv,
    f"{_ORT}FusedConv": layers.fused_conv,
    f"{_ORT}FusedGemm": layers.fused_gemm,
    f"{_ORT}FusedMatMul": layers.fused_matmul,
    f"{_ORT}TransposeMatMul": layers.fused_matmul,
}
# The opsets that these rewrites want. Below its own, a layer norm comes out as several ops.
_OPSETS = {
    f"{_ORT}SkipLayerNormalization": layers.LAYER_NORM_OPSET,
    f"{_ORT}EmbedLayerNormalization": layers.LAYER_NORM_OPSET,
    f"{_ORT}MatMulNBits": layers.BLOCKS_OPSET,
}

# For each node, the shapes of its inputs in one run. ONNX infers none past a fused op.
SeenShapes = Mapping[str, Sequence[Shape | None]]


class Unfused(NamedTuple):
    # By name: the op type of each node that was replaced, and why each other was left alone.
    replaced: dict[str, str]
    left: dict[str, str]


def has_rewrite(node: gs.Node) -> bool:
    if (op := walk.op_of(node)) == "RotaryEmbedding":
        return walk.operand(node, 3) is None
    return layers.is_refused_constant(node) if op == "DequantizeLinear" else op in _REWRITES


def fused_nodes(graph: gs.Graph) -> list[gs.Node]:
    """Return the nodes whose op has a rewrite."""
    return list(filter(has_rewrite, walk.all_nodes(graph)))


def best_opset(graph: gs.Graph) -> int:
    """Return the least opset, not below its own, in which `graph` is rewritten best."""
    return max([graph.opset, *(_OPSETS.get(walk.op_of(n), 0) for n in walk.all_nodes(graph))])


def refused_nodes(graph: gs.Graph, seen: SeenShapes) -> list[gs.Node]:
    """Return the `fused_nodes`, less each Attention that TensorRT builds in low precision."""
    editor = Editor(graph)

    def stays(node: gs.Node) -> bool:
        if walk.op_of(node) != "Attention" or ir.notes_of(node).stand_in:
            return False
        with suppress(Inexact):
            return attention.has_tensorrt_kernel(Expansion(editor, node, seen.get(node.name)))
        # Without its shapes, it has no rewrite either.
        return True

    return [node for node in fused_nodes(graph) if not stays(node)]


def unfuse(graph: gs.Graph, nodes: Iterable[gs.Node], seen: SeenShapes) -> Unfused:
    """Rewrite each of these nodes that has an exact form. The graph's opset must be 13 or more.

    Ranks and head sizes come from `seen`, or else from the declared shapes.
    """
    editor, result = Editor(graph), Unfused({}, {})
    for node in nodes:
        try:
            expansion = Expansion(editor, node, seen.get(node.name))
            expansion.replace_node(_REWRITES[walk.op_of(node)](expansion))
            result.replaced[node.name] = node.op
        except Inexact as reason:
            result.left[node.name] = str(reason)
    editor.finish()
    if not any(f"{node.domain}::" == _ORT for node in walk.all_nodes(graph)):
        domains = graph.import_domains or ()
        graph.import_domains = [entry for entry in domains if f"{entry.domain}::" != _ORT]
    return result


def from_the_rewrite(node: gs.Node) -> StandIn | None:
    return StandIn("castguard's rewrite", _kernel) if has_rewrite(node) else None


def _kernel(node: gs.Node, model: onnx.ModelProto) -> Kernel:
    """Return a kernel for a model of `node` alone. It raises GraphError for an inexact form."""
    names = [each.name for each in model.graph.input]

    @lru_cache(maxsize=8)
    def session_for(*shapes: tuple[int, ...]) -> Session:
        graph = canonicalize(import_model(model))
        if graph.opset < OLDEST_OPSET:
            convert_opset(graph, OLDEST_OPSET)
        for tensor, shape in zip(graph.inputs, shapes, strict=True):
            tensor.shape = shape
        for reason in unfuse(graph, fused_nodes(graph), {}).left.values():
            raise GraphError(f"{node.name!r} stays fused, since {reason}")
        return Session(canonicalize(graph))

    def run(values: list[Any]) -> list[Any]:
        results = session_for(*map(np.shape, values)).run(dict(zip(names, values, strict=True)))
        return [results[each.name] for each in model.graph.output]

    return run
