"""Protect values by what they are for. Calibration never sees the longest input or the zero row."""

from collections.abc import Iterator
from typing import NamedTuple

import onnx_graphsurgeon as gs

from castguard import dtypes
from castguard.analysis.bounds import Bounds
from castguard.analysis.ranges import Ranges
from castguard.dtypes import DType
from castguard.graph import ops, walk
from castguard.graph.weights import scalar_of, weight_of

_ROUNDINGS = ("Floor", "Ceil", "Round", "Mod")
# By op: the inputs that are coordinates, and those that decide a shape.
_COORDINATES = {"GridSample": (1,), "RoiAlign": (1,), "Resize": (1, 2), "Range": (0, 1, 2)}
_SHAPING = {
    "Range": (0, 1, 2),
    "Reshape": (1,),
    "Expand": (1,),
    "Tile": (1,),
    "Pad": (1,),
    "Slice": (1, 2),
    "Split": (1,),
    "Resize": (2, 3),
    "ConstantOfShape": (0,),
    "Loop": (0,),
}
_SINGULAR = ("Div", "Reciprocal", "Log", "Sqrt", "Pow")
_SQUARING = ("Pow", "Abs", "Sqrt")
# An epsilon is at most this many nodes from what it guards.
_EPSILON_REACH = 5
_LONG_REDUCTION = 4096
# From here up, FP16 is off by more than 1/256 of a radian.
_LARGE_ANGLE = 8
# A product over so few terms, such as positions times frequencies, is not a learned layer.
_OUTER_PRODUCT_TERMS = 4


class Protection(NamedTuple):
    node: gs.Node
    reason: str
    evidence: str


class Roles:
    def __init__(self, graph: gs.Graph, ranges: Ranges, low: DType) -> None:
        self._graph, self._ranges, self._low = graph, ranges, low
        self._nodes = walk.all_nodes(graph)
        self._aliases = _control_flow_sources(self._nodes)

    def protections(self) -> Iterator[Protection]:
        yield from self._lengths()
        yield from self._discrete()
        yield from self._angles()
        yield from self._counts()
        yield from self._epsilons()
        yield from self._long_reductions()

    def _feeders(self, node: gs.Node, floats_only: bool = True) -> list[gs.Node]:
        """The nodes whose values, not just shapes, reach `node`, through bodies too."""
        found: list[gs.Node] = []
        pending = [] if walk.op_of(node) in ops.SHAPE_READERS else list(node.inputs)
        seen = set(pending)
        while pending:
            tensor = pending.pop()
            if floats_only and tensor.dtype not in dtypes.PLANNED:
                continue
            sources = [t for t in self._aliases.get(tensor, ()) if t not in seen]
            seen.update(sources)
            pending += sources
            found += [maker for maker in tensor.inputs if not walk.bodies(maker)]
        return found

    def _is_learned_layer(self, node: gs.Node) -> bool:
        if walk.op_of(node) not in ops.HEAVY:
            return False
        results = self._ranges.elements[node.outputs[0].name]
        is_outer = 0 < self._ranges.flops[node.name] <= 2 * _OUTER_PRODUCT_TERMS * results
        return not (is_outer and node.op in ("MatMul", "Einsum"))

    def _since_last_layer(self, sinks: list[gs.Node]) -> dict[gs.Node, gs.Node]:
        """The float arithmetic that leads to the sinks, each node with a sink that it feeds."""
        sink_of: dict[gs.Node, gs.Node] = {}

        def step(node: gs.Node) -> Iterator[gs.Node]:
            return (
                n for n in self._feeders(node) if n not in sink_of and not self._is_learned_layer(n)
            )

        for sink in sinks:
            for node in walk.flood([sink], step):
                sink_of.setdefault(node, sink)
        return sink_of

    def _lengths(self) -> Iterator[Protection]:
        """A length that is off by one shifts all that follows, so even its layers stay exact."""
        shaping = [
            maker
            for node in self._nodes
            for index in _SHAPING.get(walk.op_of(node), ())
            if index < len(node.inputs)
            for maker in node.inputs[index].inputs
        ]
        route = walk.flood(shaping, lambda node: self._feeders(node, floats_only=False))
        total = sum(self._ranges.flops.values())
        # When that is most of the model, as before an NMS, the search must judge instead.
        if sum(self._ranges.flops[node.name] for node in route) <= total / 2:
            for node in route:
                yield Protection(node, "decides a length or shape", "its value reaches a shape")

    def _discrete(self) -> Iterator[Protection]:
        rounding = [n for n in self._nodes if walk.op_of(n) in _ROUNDINGS or _truncates(n)]
        for node, sink in self._since_last_layer(rounding).items():
            yield Protection(node, "feeds a rounding or index", f"{sink.op} {sink.name!r}")
        for sink in self._nodes:
            places = [i for i in _COORDINATES.get(walk.op_of(sink), ()) if i < len(sink.inputs)]
            makers = [
                m for i in places for m in sink.inputs[i].inputs if not self._is_learned_layer(m)
            ]
            samplers = [sink] if sink.op in ("GridSample", "RoiAlign") else []
            for node in (*samplers, *self._since_last_layer(makers)):
                yield Protection(node, "computes coordinates", f"{sink.op} {sink.name!r}")

    def _angles(self) -> Iterator[Protection]:
        """Angles that are large, or come from a position, a time or a running sum."""
        inputs = {tensor for tensor in self._graph.inputs if tensor.dtype in dtypes.PLANNED}
        growing: set[gs.Node] = set()
        for node in self._nodes:
            starts = walk.op_of(node) in ("Range", "CumSum") or _reads_integers(node)
            from_outside = any(t in inputs or t in self._aliases for t in node.inputs)
            follows = from_outside or not growing.isdisjoint(self._feeders(node))
            if starts or (follows and not self._is_learned_layer(node)):
                growing.add(node)
        sinks = [
            node
            for node in self._nodes
            if walk.op_of(node) in ("Sin", "Cos", "Tan")
            and (node in growing or self._magnitude(node.inputs[0]) > _LARGE_ANGLE)
        ]
        for node, sink in self._since_last_layer(sinks).items():
            yield Protection(node, "computes an angle", f"{sink.op} {sink.name!r}")

    def _counts(self) -> Iterator[Protection]:
        """Arithmetic on nothing but integers and constants: lengths, positions, their ratios."""
        bounds, exact_up_to = Bounds(self._graph), 2 / dtypes.epsilon(self._low)
        origin: dict[gs.Tensor, gs.Node] = {}
        for node in self._nodes:
            if _reads_integers(node) or walk.op_of(node) == "Range":
                if (
                    node.outputs[0].dtype in dtypes.PLANNED
                    and bounds.of(node.outputs[0]).magnitude > exact_up_to
                ):
                    origin[node.outputs[0]] = node
                continue
            fed = [
                t for t in node.inputs if t.dtype in dtypes.PLANNED and isinstance(t, gs.Variable)
            ]
            if fed and all(t in origin for t in fed) and walk.op_of(node) not in ops.HEAVY:
                source = origin[fed[0]]
                origin.update(dict.fromkeys(node.outputs, source))
                yield Protection(node, "counts in floats", f"integers from {source.name!r}")

    def _epsilons(self) -> Iterator[Protection]:
        floor = dtypes.smallest_normal(self._low)
        for node in self._nodes:
            if walk.op_of(node) not in ("Add", "Max", "Clip"):
                continue
            sizes = [self._magnitude(t) for t in node.inputs if isinstance(t, gs.Constant)]
            epsilon = next((size for size in sizes if 0 < size < floor), None)
            if epsilon is None or not (guarded := _guarded_path(node, _EPSILON_REACH)):
                continue
            # What the epsilon is compared with is as small, and must not vanish either.
            squares = walk.flood([node], lambda n: filter(_builds_a_norm, walk.producers(n)))
            for member in (*squares, *guarded):
                evidence = f"{node.name!r} uses {epsilon:.3g}, below the least normal {floor:.3g}"
                yield Protection(member, "epsilon guard", evidence)

    def _long_reductions(self) -> Iterator[Protection]:
        for node in self._nodes:
            if walk.op_of(node) not in ops.SUMMING:
                continue
            length = self._ranges.reduced_length.get(node.name, 0)
            is_mean = node.op in ("ReduceMean", "GlobalAveragePool")
            if length >= _LONG_REDUCTION:
                evidence = f"{length:,} terms"
            elif node.op == "CumSum" or (not is_mean and _reduces_a_free_axis(node)):
                evidence = "its length is not fixed"
            else:
                continue
            # A sum may be in range again only once it is divided.
            dividers = [] if is_mean else [n for n in walk.consumers(node) if n.op == "Div"]
            for member in (node, *dividers):
                yield Protection(member, "long reduction", evidence)

    def _magnitude(self, tensor: gs.Tensor) -> float:
        stats = self._ranges.of(tensor)
        return 0.0 if stats is None else stats.magnitude


def _control_flow_sources(nodes: list[gs.Node]) -> dict[gs.Tensor, list[gs.Tensor]]:
    """For each result of an If, Loop or Scan, and each input of a body: where its value is from."""
    sources: dict[gs.Tensor, list[gs.Tensor]] = {}
    for node in nodes:
        for body in walk.bodies(node):
            results = body.outputs[1:] if node.op == "Loop" else body.outputs
            state = body.inputs[2:] if node.op == "Loop" else body.inputs
            links = (
                zip(node.outputs, results, strict=False),
                zip(body.inputs, node.inputs, strict=False),
            )
            carried = state[: len(state) - node.attrs.get("num_scan_inputs", 0)]
            for tensor, source in (*links[0], *links[1], *zip(carried, results, strict=False)):
                sources.setdefault(tensor, []).append(source)
    return sources


def _truncates(node: gs.Node) -> bool:
    is_cast = walk.op_of(node) in ops.CASTS
    return (
        is_cast
        and node.inputs[0].dtype in dtypes.PLANNED
        and node.outputs[0].dtype in dtypes.INTEGERS
    )


def _reads_integers(node: gs.Node) -> bool:
    is_cast = walk.op_of(node) in ops.CASTS
    return (
        is_cast
        and node.inputs[0].dtype in dtypes.INTEGERS
        and node.outputs[0].dtype in dtypes.PLANNED
    )


def _builds_a_norm(node: gs.Node) -> bool:
    op = walk.op_of(node)
    is_square = op == "Mul" and node.inputs[0] is node.inputs[1]
    return is_square or op in _SQUARING or op in ops.SUMMING


def _guarded_path(node: gs.Node, reach: int) -> list[gs.Node]:
    """The nodes from an epsilon to the division, root or logarithm that it keeps finite."""
    path = []
    for reader in walk.consumers(node) if reach else ():
        op = walk.op_of(reader)
        if op == "Div" and reader.inputs[1] not in node.outputs:
            continue
        inverts = op == "Reciprocal" or (op == "Div" and isinstance(reader.inputs[0], gs.Constant))
        if inverts or (op == "Pow" and (scalar_of(reader.inputs[1]) or 0) < 0):
            # The reciprocal of an epsilon overflows until it has multiplied its zero.
            path += [reader, *_until_multiplied(reader)]
        elif op in ("Div", "Log"):
            path.append(reader)
        elif op in _SINGULAR or op in ops.SELECTING or op in ("Sub", "Add", "Mul"):
            rest = _guarded_path(reader, reach - 1)
            path += [reader, *rest] if rest or op in _SINGULAR else []
    return path


def _until_multiplied(node: gs.Node) -> list[gs.Node]:
    path = []
    for reader in walk.consumers(node):
        op = walk.op_of(reader)
        is_scaling = op == "Mul" and any(isinstance(t, gs.Constant) for t in reader.inputs)
        if op in ops.SELECTING or op == "Sqrt" or is_scaling:
            path += [reader, *_until_multiplied(reader)]
        elif op == "Mul":
            path.append(reader)
    return path


def _reduces_a_free_axis(node: gs.Node) -> bool:
    shape, given = node.inputs[0].shape, walk.operand(node, 1)
    if shape is None or isinstance(given, gs.Variable):
        return True
    axes = (
        weight_of(given).read().tolist()
        if isinstance(given, gs.Constant)
        else node.attrs.get("axes")
    )
    reduced = [shape[axis] for axis in axes] if isinstance(axes, list) and axes else shape
    return not all(isinstance(size, int) and size >= 0 for size in reduced)
