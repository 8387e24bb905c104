"""Small graph edits that keep names unique and def-use links true."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, TypeVar

import numpy as np
import onnx_graphsurgeon as gs

from castguard.base import dtypes
from castguard.base.dtypes import DType
from castguard.graph import ir, walk
from castguard.graph.weights import Weight, weight_of

T = TypeVar("T")
Inputs = Sequence[gs.Tensor]
# The graph that a new node goes into, or any node of that graph.
Scope = gs.Graph | gs.Node


class Names:
    """Hands out names that are not in use."""

    def __init__(self, taken: Iterable[str]) -> None:
        self._taken = set(taken)
        self._next_suffix: dict[str, int] = {}

    def fresh(self, wanted: str) -> str:
        name = wanted
        while name in self._taken:
            self._next_suffix[wanted] = self._next_suffix.get(wanted, 1) + 1
            name = f"{wanted}_{self._next_suffix[wanted]}"
        self._taken.add(name)
        return name


class Editor:
    """Adds nodes to a graph and its bodies. `finish` puts them in order."""

    def __init__(self, graph: gs.Graph) -> None:
        self.graph = graph
        self.scope_of = {node: scope for scope, node in walk.scoped_nodes(graph)}
        self.interface = {t for g in walk.all_graphs(graph) for t in (*g.inputs, *g.outputs)}
        self.added: list[gs.Node] = []
        tensors = [tensor.name for tensor in walk.all_tensors(graph)]
        self.names = Names([*tensors, *(node.name for node in self.scope_of)])
        self._conversions: dict[tuple[gs.Tensor, DType, gs.Graph | None], gs.Tensor] = {}

    def variable(self, name: str, dtype: DType | None, like: gs.Tensor | None = None) -> gs.Tensor:
        return ir.Variable(self.names.fresh(name), dtype, None if like is None else like.shape)

    def constant(self, name: str, values: Any, dtype: DType | None = None) -> gs.Constant:
        weight = values if isinstance(values, Weight) else Weight.of(np.array(values, dtype))
        return ir.Constant(self.names.fresh(name), weight)

    def connect(
        self, scope: Scope, op: str, inputs: Inputs, output: gs.Tensor, **attrs: Any
    ) -> gs.Node:
        """Add a node that produces `output`."""
        node = ir.Node(op, self.names.fresh(f"{output.name}/{op}"), attrs, inputs, [output])
        self.scope_of[node] = self.scope_of[scope] if isinstance(scope, gs.Node) else scope
        self.scope_of[node].nodes.append(node)
        self.added.append(node)
        return node

    def compute(
        self, scope: Scope, op: str, inputs: Inputs, name: str, dtype: DType | None, **attrs: Any
    ) -> gs.Tensor:
        """Add a node, and return its new output."""
        return self.connect(scope, op, inputs, self.variable(name, dtype), **attrs).outputs[0]

    def cast(self, scope: Scope, source: gs.Tensor, output: gs.Tensor) -> gs.Node:
        assert output.dtype is not None
        return self.connect(scope, "Cast", [source], output, to=dtypes.to_onnx(output.dtype))

    def converted(self, scope: gs.Graph, tensor: gs.Tensor, dtype: DType) -> gs.Tensor:
        """Return `tensor` in another type: a converted constant, or a Cast that consumers share."""
        if tensor.dtype is not None and tensor.dtype == dtype:
            return tensor
        key = (tensor, dtype, None if isinstance(tensor, gs.Constant) else scope)
        if key not in self._conversions:
            name = f"{tensor.name}_{dtypes.name_of(dtype)}"
            if isinstance(tensor, gs.Constant):
                self._conversions[key] = self.constant(name, weight_of(tensor).astype(dtype))
            else:
                self._conversions[key] = self.variable(name, dtype, tensor)
                self.cast(scope, tensor, self._conversions[key])
        return self._conversions[key]

    def replace_output(
        self, node: gs.Node, index: int, name: str, dtype: DType | None
    ) -> gs.Tensor:
        """Give a node a new output. The caller must produce the old one some other way."""
        node.outputs[index] = self.variable(name, dtype, node.outputs[index])
        return node.outputs[index]

    def remove(self, node: gs.Node) -> None:
        node.inputs.clear()
        node.outputs.clear()

    def bypass(self, node: gs.Node) -> None:
        """Remove a node that only copies its first input, keeping the names of graph outputs."""
        source, copy = node.inputs[0], node.outputs[0]
        producer, scope_of = walk.producer(source), self.scope_of
        if copy not in self.interface:
            self.remove(node)
            redirect(copy, source)
        elif producer and source not in self.interface and scope_of[producer] is scope_of[node]:
            self.remove(node)
            producer.outputs[producer.outputs.index(source)] = copy
            redirect(source, copy)
        else:
            node.op, node.attrs = "Identity", {}
            node.inputs = [source]

    def finish(self) -> None:
        prune(self.graph)
        # A converted constant that has replaced its original everywhere takes its name.
        for (original, _, _), twin in self._conversions.items():
            if isinstance(twin, ir.Constant) and twin.outputs and not original.outputs:
                twin.name, original.name = original.name, twin.name
                twin.notes = ir.notes_of(original)


def editing(graph: gs.Graph, places: Iterable[T]) -> Iterator[tuple[Editor, T]]:
    """Yield an editor with each place, and then finish it. Without places this costs nothing."""
    if found := list(places):
        editor = Editor(graph)
        yield from ((editor, place) for place in found)
        editor.finish()


def redirect(old: gs.Tensor, new: gs.Tensor) -> None:
    """Make every consumer of `old` read `new`."""
    for consumer in list(old.outputs):
        for index, tensor in enumerate(consumer.inputs):
            if tensor is old:
                consumer.inputs[index] = new


def retarget_cast(node: gs.Node, dtype: DType) -> None:
    """Make a Cast or CastLike produce `dtype`."""
    node.op, node.attrs = "Cast", {"to": dtypes.to_onnx(dtype)}
    node.inputs = node.inputs[:1]
    node.outputs[0].dtype = dtype


def prune(graph: gs.Graph) -> None:
    """Sort the nodes, and drop those that no output needs."""
    walk.sort(graph)
    _drop_unused(graph)


def _drop_unused(graph: gs.Graph) -> None:
    needed = set(graph.outputs)
    kept = []
    for node in reversed(graph.nodes):
        if needed.isdisjoint(node.outputs):
            for dead in walk.with_nested(node):
                dead.inputs.clear()
                dead.outputs.clear()
            continue
        for body in walk.bodies(node):
            _drop_unused(body)
        needed.update(walk.reads(node))
        kept.append(node)
    graph.nodes = kept[::-1]


def show_inner_outputs(graph: gs.Graph, names: Sequence[str]) -> None:
    """Make the main graph's tensors of these names outputs, in place of any shown before."""
    graph.outputs = [t for t in graph.outputs if t.name not in ir.notes_of(graph).inner_outputs]
    inner = {t.name: t for node in graph.nodes for t in node.outputs if t not in graph.outputs}
    ir.annotate(graph, inner_outputs=tuple(name for name in names if name in inner))
    graph.outputs += [inner[name] for name in names if name in inner]


def clone(graph: gs.Graph, outer: dict[int, gs.Tensor] | None = None) -> gs.Graph:
    """Return a copy whose structure can be edited freely. Weights are shared.

    For a body, `outer` has the tensors that are copied already, by the `id` of their originals.
    """
    twins = {} if outer is None else outer

    def copied(tensors: Sequence[gs.Tensor]) -> list[gs.Tensor]:
        return [twins.get(id(t)) or twins.setdefault(id(t), ir.copy_tensor(t)) for t in tensors]

    def attribute(value: Any) -> Any:
        if isinstance(value, gs.Graph):
            return clone(value, twins)
        if isinstance(value, gs.Constant):
            return ir.copy_tensor(value)
        return list(value) if isinstance(value, list) else value

    nodes = []
    for node in graph.nodes:
        attrs = node.attrs and {name: attribute(value) for name, value in node.attrs.items()}
        links = copied(node.inputs), copied(node.outputs)
        nodes.append(ir.Node(node.op, node.name, attrs, *links, node.domain, ir.notes_of(node)))
    ends, domains = (copied(graph.inputs), copied(graph.outputs)), graph.import_domains
    twin = ir.Graph(nodes, *ends, graph.name, graph.doc_string, graph.opset, domains)
    twin.notes = ir.notes_of(graph)
    return twin


def extract_subgraph(
    graph: gs.Graph, nodes: Sequence[gs.Node], inputs: Inputs, outputs: Sequence[gs.Tensor]
) -> gs.Graph:
    """Return a copy of some of a graph's nodes as a graph with these inputs and outputs."""
    domains = graph.import_domains
    return clone(ir.Graph(nodes, inputs, outputs, graph.name, "", graph.opset, domains))


def adopt(graph: gs.Graph, rewritten: gs.Graph) -> None:
    """Replace the contents of `graph` with an outside tool's result, keeping its notes."""
    for items in (walk.all_nodes, walk.all_tensors):
        notes = {item.name: ir.notes_of(item) for item in items(graph)}
        for item in items(rewritten):
            if isinstance(item, ir.Node | ir.Variable | ir.Constant) and item.name in notes:
                item.notes = notes[item.name]
    declared = {tensor.name: tensor.shape for tensor in graph.outputs}
    for output in rewritten.outputs:
        output.shape = declared.get(output.name, output.shape)
    replace_contents(graph, rewritten)


def replace_contents(graph: gs.Graph, other: gs.Graph) -> None:
    graph.nodes, graph.inputs, graph.outputs = other.nodes, other.inputs, other.outputs
    graph.opset = other.opset
