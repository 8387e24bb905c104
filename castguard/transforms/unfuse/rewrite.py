"""Spell out ONNX Runtime's fused ops in standard ones, in the forms that exporters write.

Each rewrite follows ONNX Runtime's CPU kernel, where there is one. TensorRT's compiler knows these
forms, and fuses them again.
"""

from collections.abc import Callable, Collection, Iterable, Mapping
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import onnx
import onnx_graphsurgeon as gs

from castguard.base.errors import GraphError
from castguard.base.options import OLDEST_OPSET
from castguard.graph import walk
from castguard.graph.canonicalize import canonicalize
from castguard.graph.edit import Editor
from castguard.graph.opset import convert_opset
from castguard.graph.protobuf import import_model
from castguard.runtime.batching import Feed
from castguard.runtime.kernels import Kernel
from castguard.runtime.session import Session, Stepper
from castguard.runtime.stand_ins import StandIn
from castguard.transforms.unfuse import attention, layers
from castguard.transforms.unfuse.expansion import Expansion, Inexact, Results, Shape

_ORT = "com.microsoft::"
_REWRITES: dict[str, Callable[[Expansion], Results]] = {
    f"{_ORT}Attention": attention.projected,
    f"{_ORT}MultiHeadAttention": attention.multi_head,
    f"{_ORT}GroupQueryAttention": attention.group_query,
    f"{_ORT}RotaryEmbedding": attention.rotary_embedding,
    f"{_ORT}SkipLayerNormalization": layers.skip_layer_norm,
    f"{_ORT}SkipSimplifiedLayerNormalization": layers.skip_rms_norm,
    # ONNX Runtime registers this one in ONNX's own domain.
    "SimplifiedLayerNormalization": layers.rms_norm,
    f"{_ORT}EmbedLayerNormalization": layers.embed_layer_norm,
    f"{_ORT}Gelu": layers.gelu,
    f"{_ORT}BiasGelu": layers.gelu,
    f"{_ORT}FastGelu": layers.fast_gelu,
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
# These come out as one LayerNormalization from this opset on, and else as several ops.
_LAYER_NORMS = (f"{_ORT}SkipLayerNormalization", f"{_ORT}EmbedLayerNormalization")

# For each node, the shapes of its inputs in one run.
SeenShapes = Mapping[str, list[Shape | None]]


class Unfused(NamedTuple):
    # By name: the op type of each node that was replaced, and why each other was left alone.
    replaced: dict[str, str]
    left: dict[str, str]


def has_rewrite(node: gs.Node) -> bool:
    return walk.op_of(node) in _REWRITES


def fused_nodes(graph: gs.Graph) -> list[gs.Node]:
    """Return the nodes whose op has a rewrite."""
    return [node for node in walk.all_nodes(graph) if has_rewrite(node)]


def best_opset(graph: gs.Graph) -> int:
    """Return the least opset, not below its own, in which `graph` is rewritten best."""
    has_norms = any(walk.op_of(node) in _LAYER_NORMS for node in walk.all_nodes(graph))
    return max(graph.opset, layers.LAYER_NORM_OPSET if has_norms else 0)


def observe_shapes(graph: gs.Graph, feeds: Iterable[Feed], names: Collection[str]) -> SeenShapes:
    """Run `graph` to find these nodes' input shapes. ONNX infers none past a fused op."""
    seen: dict[str, list[Shape | None]] = {}
    wanted = {node.name for node in walk.all_nodes(graph)}.intersection(names)

    def observe(node: gs.Node | None, _: object, live: Mapping[gs.Tensor, Any]) -> None:
        if node is not None and node.name in wanted and node.name not in seen:
            seen[node.name] = [np.shape(live[t]) if t.name else None for t in node.inputs]

    stepper = Stepper(graph, observe)
    for feed in feeds:
        if len(seen) == len(wanted):
            break
        stepper.run(feed)
    return seen


def unfuse(graph: gs.Graph, seen: SeenShapes) -> Unfused:
    """Rewrite each fused node that has an exact form. The graph's opset must be 13 or more.

    Ranks and head sizes come from `seen`, or else from the declared shapes.
    """
    editor, result = Editor(graph), Unfused({}, {})
    for node in fused_nodes(graph):
        shapes = seen.get(node.name) or [tensor.shape for tensor in node.inputs]
        try:
            expansion = Expansion(editor, node, shapes)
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
        for reason in unfuse(graph, {}).left.values():
            raise GraphError(f"{node.name!r} stays fused, since {reason}")
        return Session(canonicalize(graph))

    def run(values: list[Any]) -> list[Any]:
        results = session_for(*map(np.shape, values)).run(dict(zip(names, values, strict=True)))
        return [results[each.name] for each in model.graph.output]

    return run
