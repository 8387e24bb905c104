"""The all-FP32 form of a graph, on which plans are made and from which they are lowered."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass

import onnx_graphsurgeon as gs

from castguard.base import dtypes
from castguard.base.dtypes import FP32, DType
from castguard.graph import ops, retype, walk
from castguard.graph.edit import Editor, retarget_cast
from castguard.graph.schemas import is_planned


@dataclass(frozen=True)
class Fp32Graph:
    graph: gs.Graph
    # The types that the inputs and outputs had.
    interface: dict[str, DType]
    # The author's Casts to low precision. Each stands in the graph as an Identity of its name,
    # which a plan lowers like any node.
    narrowing_casts: frozenset[str]
    # The nodes of the author's FP32 islands, each with the Cast that opens its island.
    islands: dict[str, str]


def activations(tensors: Iterable[gs.Tensor]) -> list[gs.Tensor]:
    """Return the tensors whose type a plan decides, less the constants."""
    return [t for t in tensors if isinstance(t, gs.Variable) and t.dtype in dtypes.PLANNED]


def strip_precision(graph: gs.Graph, widened_casts: Collection[str]) -> Fp32Graph:
    """Convert `graph`, which must have no guards, to all FP32. Widened Casts open no island."""
    interface, islands = retype.interface_types(graph), _find_islands(graph, widened_casts)
    casts = list(filter(ops.is_float_cast, walk.all_nodes(graph)))
    narrowing = frozenset(n.name for n in casts if n.inputs[0].dtype == FP32 != n.outputs[0].dtype)
    for node in walk.all_nodes(graph):
        if walk.op_of(node) == "CastLike" and (target := node.outputs[0].dtype) is not None:
            retarget_cast(node, target)
    retype.widen_floats(graph)
    editor = Editor(graph)
    for node in casts:
        if node.name in narrowing:
            node.op, node.attrs = "Identity", {}
        else:
            editor.bypass(node)
    editor.finish()
    return Fp32Graph(graph, interface, narrowing, islands)


def _find_islands(graph: gs.Graph, ignored_casts: Collection[str]) -> dict[str, str]:
    """Map each node that the author fenced off for FP32 to the Cast that opens its island.

    An island computes only from Casts to FP32 and from constants. After a Cast up from FP16 or
    BF16, it extends to a Cast back down, or to an output if no heavy op is on the way. An FP32
    export keeps `x.float() ... .to(dtype)` as two no-op Casts; memory-bound ops between those are
    an island too. If all heavy ops are FP32, a Cast up of an input or of a table's rows puts no
    heavy op in an island: that is an FP32 network with low-precision inputs.
    """
    nodes = walk.all_nodes(graph)
    computed = _computed_in_low_precision(nodes)
    opened: dict[gs.Tensor, gs.Node] = {}
    members: dict[gs.Node, gs.Node] = {}
    for node in nodes:
        if ops.is_float_cast(node):
            is_fence = node.name not in ignored_casts and isinstance(node.inputs[0], gs.Variable)
            if is_fence and node.outputs[0].dtype == FP32:
                opened[node.outputs[0]] = node
            continue
        fed = activations(node.inputs)
        if is_planned(node) and fed and all(tensor in opened for tensor in fed):
            opener = opened[fed[0]]
            if opener.inputs[0] in computed or walk.op_of(node) not in ops.HEAVY:
                members[node] = opener
                opened.update((t, opener) for t in node.outputs if t.dtype in dtypes.PLANNED)

    def is_closed(node: gs.Node) -> bool:
        closers = filter(ops.is_float_cast, walk.consumers(node))
        return any(not _widens(members[node]) or c.outputs[0].dtype != FP32 for c in closers)

    heavy = [node for node in members if walk.op_of(node) in ops.HEAVY]
    after_heavy = set(walk.reachable(heavy, lambda n: filter(members.get, walk.consumers(n))))
    outputs = set(graph.outputs)
    ends = [
        node
        for node, opener in members.items()
        if is_closed(node)
        or (_widens(opener) and node not in after_heavy and not outputs.isdisjoint(node.outputs))
    ]
    upstream = walk.reachable(ends, lambda node: filter(members.get, walk.producers(node)))
    return {node.name: members[node].name for node in upstream}


def _computed_in_low_precision(nodes: list[gs.Node]) -> set[gs.Tensor]:
    """Return the low-precision tensors that are not mere copies of inputs or table rows.

    If any heavy op is low-precision, return them all.
    """
    tensors = (tensor for node in nodes for tensor in (*node.inputs, *node.outputs))
    lowered = {tensor for tensor in tensors if tensor.dtype in dtypes.LOW_PRECISION}
    if any(walk.op_of(node) in ops.HEAVY for tensor in lowered for node in tensor.inputs):
        return lowered
    computed: set[gs.Tensor] = set()
    looked_up: set[gs.Tensor] = set()
    for node in nodes:
        fed = activations(node.inputs)
        only_moves = walk.op_of(node) in ops.CASTS or bool(ops.carried_inputs(node))
        if looked_up.issuperset(fed):
            looked_up.update(node.outputs)
        elif not (only_moves and computed.isdisjoint(fed)):
            computed.update(node.outputs)
    return computed & lowered


def _widens(cast: gs.Node) -> bool:
    return cast.inputs[0].dtype in dtypes.LOW_PRECISION
