"""The order in which nodes are promoted: by what each kind costs in an engine."""

from collections.abc import Collection, Sequence

import onnx_graphsurgeon as gs

from castguard.base import dtypes
from castguard.graph import ops, walk
from castguard.graph.attention import find_attentions
from castguard.graph.weights import weight_of

_LARGE_TABLE_BYTES = 2**18


def is_memory_bound(node: gs.Node) -> bool:
    """An embedding's Gather does no arithmetic, but promoting it would double its table."""
    constants = (weight_of(t) for t in node.inputs if isinstance(t, gs.Constant))
    return walk.op_of(node) not in ops.HEAVY and all(
        w.nbytes < _LARGE_TABLE_BYTES for w in constants
    )


class PromotionTiers:
    """Low nodes by kind, each kind in execution order.

    A light op fuses into its neighbours in either type. A heavy op in FP32 is slower and doubles
    its weights, and one in an attention loses the fused kernel too. Nodes that only copy values
    are of no kind: they follow their neighbours.
    """

    def __init__(self, nodes: Sequence[gs.Node], graph: gs.Graph) -> None:
        attention = {n for each in find_attentions(walk.all_nodes(graph)) for n in each.products}
        self._interface = {t for scope in walk.all_graphs(graph) for t in scope.outputs}
        self._copying = [node for node in nodes if is_memory_bound(node) and _copies(node)]
        if len(self._copying) == len(nodes):
            self._copying = []
        copying = set(self._copying)
        self.light = [node for node in nodes if is_memory_bound(node) and node not in copying]
        self.heavy = [node for node in nodes if not is_memory_bound(node) and node not in attention]
        self.attention = [node for node in nodes if node in attention]

    def followers(self, low: Collection[str]) -> set[str]:
        """The copying nodes among `low` that would round what no other low node does."""
        others = set(low) - {node.name for node in self._copying}
        copying = [node for node in self._copying if node.name in low]
        fed_low, read_low = set(others), set(others)
        for node in copying:
            sources = [node.inputs[index] for index in ops.carried_inputs(node) or (0,)]
            if all(t.inputs and t.inputs[0].name in fed_low for t in sources):
                fed_low.add(node.name)
        for node in reversed(copying):
            results = [t for t in node.outputs if t.dtype in dtypes.PLANNED]
            readers = (n for t in results for n in t.outputs if n.op not in ops.SHAPE_READERS)
            if self._interface.isdisjoint(results) and all(n.name in read_low for n in readers):
                read_low.add(node.name)
        return {node.name for node in copying} - fed_low - read_low


def tail(graph: gs.Graph, low_outputs: Collection[str]) -> set[gs.Node]:
    """The nodes between the last heavy ops and FP32 outputs, less what a heavy op fuses with."""
    heavy = [node for node in graph.nodes if not is_memory_bound(node) or walk.bodies(node)]
    captured = [t for node in heavy for t in walk.reads(node)]
    low = [tensor for tensor in graph.outputs if tensor.name in low_outputs]
    needed_low = walk.reachable((n for t in (*captured, *low) for n in t.inputs), walk.producers)
    last = set(walk.reachable(heavy, walk.consumers)).difference(heavy, needed_low)
    starts = [node for node in last if not _copies(node) and not _ends_a_layer(node)]
    return last.intersection(walk.reachable(starts, walk.consumers))


def _ends_a_layer(node: gs.Node) -> bool:
    """A bias, or a clipped Relu."""
    has_constant = any(isinstance(tensor, gs.Constant) for tensor in node.inputs)
    return node.op == "Clip" or (node.op == "Add" and has_constant)


def _copies(node: gs.Node) -> bool:
    return bool(ops.carried_inputs(node)) or walk.op_of(node) == "Relu"
