"""Choose the operands that get a Q/DQ pair, by TensorRT's rules or by the DLA's."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import NamedTuple

import onnx_graphsurgeon as gs

from castguard.analysis.cost.work import Sizes
from castguard.base import dtypes
from castguard.graph import ops, walk
from castguard.graph.products import find_attentions, only_reader, stored_as
from castguard.graph.schemas import slots_of
from castguard.transforms.fp32_graph import activations
from castguard.transforms.qdq import Layer

# TensorRT documents fused 8-bit attention for these sizes of a head, and up to this many keys.
_HEAD_SIZES, _MOST_KEYS = (16, 32, 64), 512
# TensorRT-RTX 1.7 has fused it for 64 keys, and not for 100 or 225. In FP16 it fuses those too.
_KEYS = range(16, _MOST_KEYS + 1, 16)
# On a DLA these run in the pass of the layer before them, so they read no tensor of their own.
_FUSED_ON_A_DLA = ("Relu", "Clip", "BatchNormalization")
# A Q moves back through what only copies values. ONNX Runtime cannot load pairs around a Concat.
_WITHOUT_A_PAIR = ops.CASTS | ops.SHAPE_READERS | ops.HEAVY | ops.REARRANGING | {"Concat"}


class Method(Enum):
    """How a site is quantized."""

    # One scale for the tensor, and residual Adds, pools and attentions read 8 bits too.
    PLAIN = auto()
    # Only layers read 8 bits. In INT8 each channel is centred and smoothed, which may take a Pad.
    CAREFUL = auto()


class Operand(NamedTuple):
    node: gs.Node
    place: int
    # The tensor whose range sets the scale: the operand itself, or a pool's result.
    like: gs.Tensor


@dataclass(eq=False)
class Site:
    """Operands that are quantized together or not at all, such as all that read one tensor."""

    layers: list[Layer] = field(default_factory=list)
    # The operands of nodes without weights, which only Method.PLAIN quantizes.
    others: list[Operand] = field(default_factory=list)

    @property
    def operands(self) -> list[Operand]:
        return [*(Operand(x.node, 0, x.node.inputs[0]) for x in self.layers), *self.others]

    @property
    def heavy(self) -> list[gs.Node]:
        return list(dict.fromkeys(x.node for x in self.operands if walk.op_of(x.node) in ops.HEAVY))


Methods = Mapping[Site, Method]


def gpu_sites(graph: gs.Graph, allowed: Collection[gs.Node], sizes: Sizes) -> list[Site]:
    """Return the sites among the `allowed` nodes, in the order in which they run."""
    by_tensor = _layer_sites(graph, allowed)
    for tensor, site in by_tensor.items():
        # The layer before then writes 8 bits alone, and the Add joins the layer that it follows.
        for add in filter(_is_residual, (n for n in tensor.outputs if n in allowed)):
            site.others.append(Operand(add, add.inputs.index(tensor), tensor))
        pool = walk.producer_if(tensor, "MaxPool")
        if pool in allowed and pool and only_reader(pool.inputs[0]):
            site.others.append(Operand(pool, 0, tensor))
    return _in_order(graph, [*by_tensor.values(), *_attention_sites(graph, allowed, sizes)])


def dla_sites(graph: gs.Graph, allowed: Collection[gs.Node]) -> list[Site]:
    """Return a site for each tensor, since a DLA's layer runs in INT8 only between two scales."""
    by_tensor = _layer_sites(graph, allowed)
    for node in (n for n in graph.nodes if n in allowed and Layer.of(n) is None):
        is_fused = node.op in _FUSED_ON_A_DLA and len(walk.producers(node)) == 1
        if is_fused or walk.op_of(node) in _WITHOUT_A_PAIR:
            continue
        for place in slots_of(node, dtypes.FP16, graph.opset).inputs:
            if activations([tensor := node.inputs[place]]) and stored_as(tensor) is tensor:
                by_tensor[tensor].others.append(Operand(node, place, tensor))
    return _in_order(graph, by_tensor.values())


def _in_order(graph: gs.Graph, sites: Iterable[Site]) -> list[Site]:
    place = {node: index for index, node in enumerate(graph.nodes)}
    return sorted(sites, key=lambda site: place[site.operands[0].node])


def _layer_sites(graph: gs.Graph, allowed: Collection[gs.Node]) -> dict[gs.Tensor, Site]:
    by_tensor: dict[gs.Tensor, Site] = defaultdict(Site)
    for layer in filter(None, (Layer.of(node) for node in graph.nodes if node in allowed)):
        by_tensor[layer.node.inputs[0]].layers.append(layer)
    return by_tensor


def _is_residual(node: gs.Node) -> bool:
    """Whether a node adds two activations, of which one comes straight from a layer."""
    if walk.op_of(node) != "Add" or len(set(activations(node.inputs))) != 2:
        return False
    biases = {"Add", "BatchNormalization"}
    ends = (walk.source(t, biases, lambda n: len(walk.producers(n)) == 1) for t in node.inputs)
    return any(walk.op_of(n) in ops.PRODUCTS for tensor in ends for n in tensor.inputs)


def _attention_sites(graph: gs.Graph, allowed: Collection[gs.Node], sizes: Sizes) -> Iterator[Site]:
    """Yield each attention that has a fused 8-bit kernel. That takes all four of its operands."""
    for each in find_attentions(graph.nodes):
        products = each.products
        head, keys = (sizes.terms(node) for node in products)
        is_usual = each.is_p_times_v and each.scores.op == "MatMul"
        if is_usual and head in _HEAD_SIZES and keys in _KEYS and {*products} <= {*allowed}:
            yield Site([], [Operand(n, i, n.inputs[i]) for n in products for i in (0, 1)])
