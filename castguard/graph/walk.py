"""Visit graphs and their If, Loop and Scan bodies, in time linear in their size."""

from collections.abc import Callable, Container, Hashable, Iterable, Iterator
from typing import TypeVar

import onnx_graphsurgeon as gs

from castguard.base.errors import GraphError

T = TypeVar("T", bound=Hashable)
LOOPS = ("Loop", "Scan")
BRANCHES = ("then_branch", "else_branch")


def op_of(node: gs.Node) -> str:
    """Return the op type, with its domain if that is not ONNX's own."""
    return f"{node.domain}::{node.op}" if node.domain else node.op


def bodies(node: gs.Node) -> list[gs.Graph]:
    # Every walk asks this of every node, and a comprehension would cost a call more.
    for value in node.attrs.values():
        if isinstance(value, gs.Graph):
            return [each for each in node.attrs.values() if isinstance(each, gs.Graph)]
    return []


def owners(nodes: Iterable[gs.Node]) -> list[gs.Node]:
    """Return the nodes that have bodies."""
    return [node for node in nodes if node.attrs and bodies(node)]


def all_graphs(graph: gs.Graph) -> Iterator[gs.Graph]:
    yield graph
    for node in owners(graph.nodes):
        for body in bodies(node):
            yield from all_graphs(body)


def scoped_nodes(graph: gs.Graph) -> Iterator[tuple[gs.Graph, gs.Node]]:
    """Yield each node with the graph that contains it. A body's nodes precede their owner."""
    for node in list(graph.nodes):
        for body in bodies(node) if node.attrs else ():
            yield from scoped_nodes(body)
        yield graph, node


def all_nodes(graph: gs.Graph) -> list[gs.Node]:
    return [node for _, node in scoped_nodes(graph)] if owners(graph.nodes) else list(graph.nodes)


def with_nested(node: gs.Node) -> list[gs.Node]:
    """Return the node and all the nodes in its bodies."""
    return [node, *(each for body in bodies(node) for each in all_nodes(body))]


def all_tensors(graph: gs.Graph) -> list[gs.Tensor]:
    found: list[gs.Tensor] = []
    for scope in all_graphs(graph):
        found += (*scope.inputs, *scope.outputs)
        for node in scope.nodes:
            found += node.inputs
            found += node.outputs
    # By `id`, since GraphSurgeon's own tensors, which a pass may add, have no hash.
    return [t for t in dict(zip(map(id, found), found, strict=True)).values() if t.name]


def all_constants(graph: gs.Graph) -> list[gs.Constant]:
    return [tensor for tensor in all_tensors(graph) if isinstance(tensor, gs.Constant)]


def all_outputs(graph: gs.Graph) -> set[gs.Tensor]:
    """Return the outputs of a graph and of its bodies."""
    return {tensor for scope in all_graphs(graph) for tensor in scope.outputs}


def producer(tensor: gs.Tensor) -> gs.Node | None:
    return tensor.inputs[0] if tensor.inputs else None


def producer_if(tensor: gs.Tensor, op: str) -> gs.Node | None:
    """Return a tensor's producer if it is this op, or else None."""
    return tensor.inputs[0] if tensor.inputs and op_of(tensor.inputs[0]) == op else None


def source(
    tensor: gs.Tensor, through: Container[str], only_if: Callable[[gs.Node], bool] | None = None
) -> gs.Tensor:
    """Follow first inputs back through the ops in `through`, and return the tensor at the end.

    The walk also stops at a node that `only_if` rejects.
    """
    while tensor.inputs and op_of(node := tensor.inputs[0]) in through:
        if only_if is not None and not only_if(node):
            break
        tensor = node.inputs[0]
    return tensor


def readers(tensor: gs.Tensor, through: Container[str]) -> list[gs.Node]:
    """Return the nodes that read `tensor`, directly or through ops in `through`, and those too."""
    return reachable(tensor.outputs, lambda node: consumers(node) if op_of(node) in through else ())


def operand(node: gs.Node, index: int) -> gs.Tensor | None:
    """Return an optional input, or None if it is left out."""
    return node.inputs[index] if index < len(node.inputs) and node.inputs[index].name else None


def reads(node: gs.Node) -> list[gs.Tensor]:
    """Return a node's inputs, and the outer tensors that its bodies capture."""
    tensors = [tensor for tensor in node.inputs if tensor.name]
    for body in bodies(node) if node.attrs else ():
        local = {id(t) for t in body.inputs} | {id(t) for n in body.nodes for t in n.outputs}
        used = [*(t for inner in body.nodes for t in reads(inner)), *body.outputs]
        tensors += [tensor for tensor in used if id(tensor) not in local]
    return tensors


def reachable(starts: Iterable[T], step: Callable[[T], Iterable[T]]) -> list[T]:
    """Return all that `step` reaches from `starts`, including those, in a repeatable order."""
    reached = dict.fromkeys(starts)
    pending = list(reached)
    while pending:
        for other in step(pending.pop()):
            if other not in reached:
                reached[other] = None
                pending.append(other)
    return list(reached)


def connected(starts: Iterable[T], neighbours: Callable[[T], Iterable[T]]) -> Iterator[list[T]]:
    """Yield each connected group that has one of `starts` in it."""
    seen: set[T] = set()
    for start in starts:
        if start not in seen:
            seen.update(group := reachable([start], neighbours))
            yield group


def consumers(node: gs.Node) -> list[gs.Node]:
    return [consumer for tensor in node.outputs for consumer in tensor.outputs]


def producers(node: gs.Node) -> list[gs.Node]:
    return [each for tensor in node.inputs for each in tensor.inputs]


def dependencies(node: gs.Node) -> list[gs.Node]:
    """Return the producers of a node's inputs, and of the tensors that its bodies capture."""
    return [each for tensor in reads(node) for each in tensor.inputs]


def downstream(graph: gs.Graph, starts: Iterable[gs.Node]) -> list[gs.Node]:
    """Return, in order, the main graph's nodes that are, contain or depend on one of `starts`."""
    reached = set(starts)
    for node in graph.nodes if reached else ():
        if not reached.isdisjoint((*with_nested(node), *dependencies(node))):
            reached.add(node)
    return [node for node in graph.nodes if node in reached]


def sort(graph: gs.Graph) -> None:
    """Order nodes by dependence, moving a node only to just before the first that needs it."""
    for scope in all_graphs(graph):
        missing = {id(t): node for node in scope.nodes for t in node.outputs if t.name}
        order: dict[int, gs.Node] = {}
        started, stack = set(), scope.nodes[::-1]
        while stack:
            node = stack[-1]
            needs = reads(node) if node.attrs else node.inputs
            if missing.keys().isdisjoint(map(id, needs)):
                order[id(node)] = stack.pop()
                for tensor in node.outputs:
                    missing.pop(id(tensor), None)
            elif id(node) in started:
                raise GraphError(f"the graph has a cycle through node {node.name!r}")
            else:
                started.add(id(node))
                stack += [missing[id(t)] for t in reversed(needs) if id(t) in missing]
        scope.nodes = list(order.values())


class LoopView:
    """A Loop or Scan's tensors by role, as they are when the view is made.

    node inputs:   [trip count, condition]  initial    sequences
    body inputs:   [iteration, condition]   state_in   elements
    body outputs:  [condition]              state_out  collected
    node outputs:                           final      stacked

    Only a Loop has the parts in brackets, and only a Scan has sequences and elements.
    """

    def __init__(self, node: gs.Node) -> None:
        self.node, self.body = node, node.attrs["body"]
        taken, given = (2, 1) if node.op == "Loop" else (0, 0)
        self._input_end = end = len(self.body.inputs) - node.attrs.get("num_scan_inputs", 0)
        self._output_end = given + end - taken
        # What decides how many iterations there are.
        self.controls: list[gs.Tensor] = [*node.inputs[:taken], *self.body.outputs[:given]]
        self.initial: list[gs.Tensor] = node.inputs[taken:end]
        self.state_in: list[gs.Tensor] = self.body.inputs[taken:end]
        self.elements: list[gs.Tensor] = self.body.inputs[end:]
        self.state_out: list[gs.Tensor] = self.body.outputs[given : self._output_end]
        self.collected: list[gs.Tensor] = self.body.outputs[self._output_end :]

    def carry(
        self, initial: gs.Tensor, state_in: gs.Tensor, state_out: gs.Tensor, final: gs.Tensor
    ) -> None:
        """Add a loop-carried value after the others."""
        self.node.inputs.insert(self._input_end, initial)
        self.body.inputs.insert(self._input_end, state_in)
        self.body.outputs.insert(self._output_end, state_out)
        self.node.outputs.insert(len(self.state_in), final)


def loop_of(node: gs.Node) -> LoopView | None:
    """Return the view of a Loop or Scan, or None for any other op."""
    return LoopView(node) if op_of(node) in LOOPS else None


def value_sources(node: gs.Node) -> dict[gs.Tensor, list[gs.Tensor]]:
    """Map each output of a node with bodies, and each input of a body, to the tensors it copies."""
    loop, links = loop_of(node), list[tuple[gs.Tensor, gs.Tensor]]()
    for body in bodies(node):
        results = [*loop.state_out, *loop.collected] if loop else body.outputs
        links += zip(node.outputs, results, strict=False)
        links += zip(body.inputs, node.inputs, strict=False)
    if loop:
        links += zip(loop.state_in, loop.state_out, strict=False)
    sources: dict[gs.Tensor, list[gs.Tensor]] = {}
    for tensor, source in links:
        sources.setdefault(tensor, []).append(source)
    return sources
