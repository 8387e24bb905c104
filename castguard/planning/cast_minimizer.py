"""Promote memory-bound ops where that saves Casts, so that each precision is contiguous."""

from collections.abc import Callable, Collection, Iterable, Iterator, Set

import onnx_graphsurgeon as gs

from castguard.base import dtypes
from castguard.graph import ops, walk
from castguard.graph.schemas import is_planned
from castguard.graph.weights import weight_of
from castguard.transforms.fp32_graph import activations
from castguard.transforms.qdq import tied_groups

_LARGE_TABLE_BYTES = 2**18


def is_memory_bound(node: gs.Node) -> bool:
    """Whether a node is cheap in FP32: no compute-heavy op, nor one that reads a large table."""
    sizes = (weight_of(t).nbytes for t in node.inputs if isinstance(t, gs.Constant))
    return walk.op_of(node) not in ops.HEAVY and all(size < _LARGE_TABLE_BYTES for size in sizes)


def copies_values(node: gs.Node) -> bool:
    """Whether a node only moves or selects values, and so adds no rounding of its own."""
    return bool(ops.carried_inputs(node)) or walk.op_of(node) == "Relu"


def connected(
    nodes: list[gs.Node], neighbours: Callable[[gs.Node], Iterable[gs.Node]]
) -> Iterator[list[gs.Node]]:
    """Yield the connected groups among the nodes."""
    members = set(nodes)
    return walk.connected(nodes, lambda node: (n for n in neighbours(node) if n in members))


class CastMinimizer:
    """Finds the memory-bound ops whose promotion to FP32 leaves fewer Casts."""

    def __init__(
        self, graph: gs.Graph, untouchable: Collection[str], lowered_io: Collection[str]
    ) -> None:
        """`untouchable` nodes are never promoted. `lowered_io` names the low-precision I/O."""
        self._nodes = list(filter(is_planned, walk.all_nodes(graph)))
        self._planned = set(self._nodes)
        self._tied = tied_groups(self._nodes)
        fixed = {*untouchable, *(node.name for group in self._tied for node in group)}
        self._lowered_io = lowered_io
        self._interface = {t for g in walk.all_graphs(graph) for t in (*g.inputs, *g.outputs)}
        self._adjacent = {node: self._neighbours(node) for node in self._nodes}
        self._memory_bound = [n for n in self._nodes if n.name not in fixed and is_memory_bound(n)]

    def nodes_to_promote(self, lowered_names: Collection[str]) -> list[gs.Node]:
        lowered = {node for node in self._nodes if node.name in lowered_names}
        parted = (group for group in self._tied if not lowered.issuperset(group))
        promoted = [node for group in parted for node in group if node in lowered]
        lowered.difference_update(promoted)
        free = [node for node in self._memory_bound if node in lowered]
        movable, in_order = set(free), [node for node in self._nodes if node in lowered]
        for region in connected(in_order, self._adjacent.__getitem__):
            if movable.issuperset(region) and self._saves(region, lowered, least=0):
                promoted += region
        lowered.difference_update(promoted)
        # Forward, then backward, so that a chain is peeled from either end.
        for node in (*free, *reversed(free)):
            if node in lowered and self._saves([node], lowered, least=1):
                lowered.remove(node)
                promoted.append(node)
        return promoted

    def sparing_guards(self, lowered_names: Set[str], crowded: Set[gs.Tensor]) -> list[gs.Node]:
        """Return the nodes whose promotion moves a Cast past the `crowded` tensors."""
        promoted: dict[gs.Node, None] = {}

        def is_fp32(tensor: gs.Tensor) -> bool:
            if (node := walk.producer(tensor)) is None:
                return tensor.name not in self._lowered_io
            return node in promoted or node.name not in lowered_names

        for node in self._memory_bound if crowded else ():
            # An Identity stands for the author's own Cast.
            is_movable = node.name in lowered_names and node.op != "Identity"
            if is_movable and any(tensor in crowded and is_fp32(tensor) for tensor in node.inputs):
                promoted[node] = None
        return list(promoted)

    def _neighbours(self, node: gs.Node) -> list[gs.Node]:
        producers = (other for tensor in activations(node.inputs) for other in tensor.inputs)
        consumers = (other for tensor in activations(node.outputs) for other in tensor.outputs)
        return [other for other in (*producers, *consumers) if other in self._planned]

    def _saves(self, region: list[gs.Node], lowered: set[gs.Node], least: int) -> bool:
        """Whether a region borders on FP32, and promoting it would save at least so many Casts."""
        if all(lowered.issuperset(self._adjacent[node]) for node in region):
            return False
        tensors = set(activations(t for node in region for t in (*node.inputs, *node.outputs)))
        before = sum(self._needs_cast(tensor, lowered) for tensor in tensors)
        lowered.difference_update(region)
        after = sum(self._needs_cast(tensor, lowered) for tensor in tensors)
        lowered.update(region)
        return before - after >= least

    def _needs_cast(self, tensor: gs.Tensor, lowered: set[gs.Node]) -> bool:
        sides = {tensor.name in self._lowered_io} if tensor in self._interface else set()
        for node in (*tensor.inputs, *tensor.outputs):
            if node in self._planned or walk.bodies(node):
                sides.add(node in lowered)
                if len(sides) == 2:
                    return True
        return False


def followers(graph: gs.Graph, copying: list[gs.Node], lowered: set[gs.Node]) -> list[gs.Node]:
    """Return the `copying` nodes that would round a value that no other `lowered` node rounds."""
    interface = walk.all_outputs(graph)
    fed_rounded, read_rounded = lowered.difference(copying), lowered.difference(copying)
    copying = [node for node in copying if node in lowered]
    for node in copying:
        sources = [node.inputs[index] for index in ops.carried_inputs(node) or (0,)]
        if all(t.inputs and t.inputs[0] in fed_rounded for t in sources):
            fed_rounded.add(node)
    for node in reversed(copying):
        results = [t for t in node.outputs if t.dtype in dtypes.PLANNED]
        readers = (n for t in results for n in t.outputs if n.op not in ops.SHAPE_READERS)
        if interface.isdisjoint(results) and read_rounded.issuperset(readers):
            read_rounded.add(node)
    return [node for node in copying if node not in fed_rounded and node not in read_rounded]


def tail(graph: gs.Graph, lowered_outputs: Collection[str]) -> set[gs.Node]:
    """Return the nodes between the last compute-heavy ops and FP32 outputs, less epilogues."""
    heavy = [node for node in graph.nodes if not is_memory_bound(node) or walk.bodies(node)]
    needed = [t for node in heavy for t in walk.reads(node)]
    needed += [tensor for tensor in graph.outputs if tensor.name in lowered_outputs]
    upstream = walk.reachable((node for t in needed for node in t.inputs), walk.producers)
    last = set(walk.reachable(heavy, walk.consumers)).difference(heavy, upstream)
    starts = [node for node in last if not copies_values(node) and not _is_epilogue(node)]
    return last.intersection(walk.reachable(starts, walk.consumers))


def _is_epilogue(node: gs.Node) -> bool:
    """Whether a node is a bias or a clipped Relu, which fuses with the layer before it."""
    has_constant = any(isinstance(tensor, gs.Constant) for tensor in node.inputs)
    return node.op == "Clip" or (node.op == "Add" and has_constant)
