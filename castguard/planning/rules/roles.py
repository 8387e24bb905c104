"""Keep values in FP32 for their role, such as a length or an angle, whatever their range."""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator

import onnx_graphsurgeon as gs

from castguard.analysis.bounds import Bounds
from castguard.analysis.ranges import Ranges
from castguard.analysis.state import find_updates, may_be_state
from castguard.base import dtypes
from castguard.base.dtypes import INTEGERS, PLANNED, DType
from castguard.base.schemes import Reason
from castguard.graph import ops, walk
from castguard.graph.products import find_attentions
from castguard.graph.weights import weight_of
from castguard.planning.planner import Promotion
from castguard.transforms.fp32_graph import activations

_ADDING = ("Add", "Sub", "Sum", "Identity")
_ROUNDINGS = ("Floor", "Ceil", "Round", "Mod")
# After these, a count is an ordinary small number.
_COMPRESSING = ("Sqrt", "Log", "Sin", "Cos", "Tanh", "Sigmoid", "Softmax", "Pow")
# A count mixed with data, such as a grid offset, is followed this many nodes further.
_COUNT_REACH = 4
_LONG_REDUCTION = 4096
_MINOR_SHARE = 0.05
# From here up, FP16 is off by more than 1/256 of a radian.
_LARGE_ANGLE = 8
# A product over so few terms, such as positions times frequencies, is not a learned layer.
_OUTER_PRODUCT_TERMS = 4


class Roles:
    """Finds the nodes whose rounding would show only on inputs that calibration lacks."""

    def __init__(self, graph: gs.Graph, ranges: Ranges, bounds: Bounds, dtype: DType) -> None:
        self._graph, self._ranges, self._bounds, self._dtype = graph, ranges, bounds, dtype
        self._nodes = walk.all_nodes(graph)
        self._aliases: dict[gs.Tensor, list[gs.Tensor]] = {}
        for owner in walk.owners(self._nodes):
            self._aliases |= walk.value_sources(owner)

    def protections(self) -> Iterator[Promotion]:
        yield from self._lengths()
        yield from self._discrete()
        yield from self._angles()
        yield from self._counts()
        yield from self._comparisons()
        yield from self._running_sums()
        yield from self._state_updates()
        yield from self._long_reductions()
        yield from self._sums_of_products()

    def _feeders(self, node: gs.Node, floats_only: bool = True) -> list[gs.Node]:
        """Return the nodes whose values, not just shapes, reach `node`, through bodies too."""

        def kept(tensors: Iterable[gs.Tensor]) -> list[gs.Tensor]:
            return [t for t in tensors if not floats_only or t.dtype in PLANNED]

        inputs = [] if walk.op_of(node) in ops.SHAPE_READERS else kept(node.inputs)
        tensors = walk.reachable(inputs, lambda tensor: kept(self._aliases.get(tensor, ())))
        return [each for tensor in tensors[::-1] for each in tensor.inputs if not walk.bodies(each)]

    def _is_learned_layer(self, node: gs.Node) -> bool:
        if walk.op_of(node) not in ops.HEAVY:
            return False
        results = self._ranges.elements[node.outputs[0].name]
        is_outer = 0 < self._ranges.flops[node.name] <= 2 * _OUTER_PRODUCT_TERMS * results
        return not is_outer

    def _since_last_layer(self, sinks: list[gs.Node]) -> dict[gs.Node, gs.Node]:
        """Return the nodes between the last learned layer and the sinks, each with its sink."""
        sink_of: dict[gs.Node, gs.Node] = {}

        def step(node: gs.Node) -> Iterator[gs.Node]:
            new = (feeder for feeder in self._feeders(node) if feeder not in sink_of)
            return itertools.filterfalse(self._is_learned_layer, new)

        for sink in sinks:
            for node in walk.reachable([sink], step):
                sink_of.setdefault(node, sink)
        return sink_of

    def _lengths(self) -> Iterator[Promotion]:
        """Keep in FP32 all that computes a shape, since one element more shifts what follows."""
        shaping = [p for n in self._nodes for p in _producers_at(n, ops.traits_of(n).shape_inputs)]
        for node in self._all_upstream(shaping):
            yield Promotion(node, Reason.DECIDES_SHAPE, "its value reaches a shape")

    def _all_upstream(self, sinks: list[gs.Node]) -> list[gs.Node]:
        """Return all that leads to the sinks, learned layers too."""
        route = walk.reachable(sinks, lambda node: self._feeders(node, floats_only=False))
        total = sum(self._ranges.flops.values())
        # When that is most of the model, as before an NMS, the search must judge instead.
        return route if sum(self._ranges.flops[node.name] for node in route) <= total / 2 else []

    def _discrete(self) -> Iterator[Promotion]:
        """Keep in FP32 what leads to a rounding or to the coordinates of a sampler."""
        rounding = [n for n in self._nodes if n.op in _ROUNDINGS or _casts(n, PLANNED, INTEGERS)]
        for node, sink in self._since_last_layer(rounding).items():
            yield Promotion(node, Reason.FEEDS_INDEX, f"{sink.op} {sink.name!r}")
        for sink in self._nodes:
            made = _producers_at(sink, ops.traits_of(sink).coordinate_inputs)
            producers = [node for node in made if not self._is_learned_layer(node)]
            samplers = [sink] if sink.op in ("GridSample", "RoiAlign") else []
            for node in (*samplers, *self._since_last_layer(producers)):
                yield Promotion(node, Reason.COORDINATES, f"{sink.op} {sink.name!r}")

    def _angles(self) -> Iterator[Promotion]:
        """Keep in FP32 angles that are large, or come from a position, a time or a running sum."""
        inputs = {tensor for tensor in self._graph.inputs if tensor.dtype in PLANNED}
        growing: set[gs.Node] = set()
        for node in self._nodes:
            starts = walk.op_of(node) in ("Range", "CumSum") or _casts(node, INTEGERS, PLANNED)
            from_outside = any(t in inputs or t in self._aliases for t in node.inputs)
            follows = from_outside or not growing.isdisjoint(self._feeders(node))
            if starts or (follows and not self._is_learned_layer(node)):
                growing.add(node)
        sinks = [
            node
            for node in self._nodes
            if walk.op_of(node) in ("Sin", "Cos", "Tan")
            and (node in growing or self._can_reach(node.inputs[0]) > _LARGE_ANGLE)
        ]
        sink_of = self._since_last_layer(sinks)
        for node, sink in sink_of.items():
            yield Promotion(node, Reason.ANGLE, f"{sink.op} {sink.name!r}")
        # An oscillator's phase is the running sum of its pitch, and so of each error in that.
        for phase in (node for node in sink_of if walk.op_of(node) == "CumSum"):
            for node in self._all_upstream([phase]):
                yield Promotion(node, Reason.ANGLE, f"its errors add up in {phase.name!r}")

    def _counts(self) -> Iterator[Promotion]:
        """Keep in FP32 the floats cast from large integers, and the next ops that use them."""
        exact_up_to = 2 / dtypes.epsilon(self._dtype)
        origin: dict[gs.Tensor, gs.Node] = {}
        # The tensors that may grow large, and for how many more mixed nodes that counts.
        reach: dict[gs.Tensor, int] = {}
        for node in self._nodes:
            op, results = walk.op_of(node), [t for t in node.outputs if t.dtype in PLANNED]
            if _casts(node, INTEGERS, PLANNED) or op == "Range":
                if results and self._bounds.of(results[0]).magnitude > exact_up_to:
                    origin[results[0]] = node
                    # Zeros and ones are a mask, until they are summed.
                    is_mask = self._ranges.magnitude(results[0]) <= 1
                    reach[results[0]] = 0 if is_mask else _COUNT_REACH
                continue
            fed = activations(node.inputs)
            counts = [tensor for tensor in fed if tensor in origin]
            if not counts or op in ops.HEAVY:
                continue
            left = max(reach.get(tensor, 0) for tensor in counts)
            is_pure = len(counts) == len(fed) and left in (0, _COUNT_REACH)
            if not (is_pure or left):
                continue
            yield Promotion(node, Reason.COUNTS, f"integers from {origin[counts[0]].name!r}")
            reads_data = node.inputs[0] not in origin and isinstance(node.inputs[0], gs.Variable)
            if op in _COMPRESSING or (op == "Div" and reads_data):
                left = 0
            elif is_pure and op in ops.SUMMING:
                left = _COUNT_REACH
            if is_pure or left > 1:
                origin.update(dict.fromkeys(results, origin[counts[0]]))
                reach.update(dict.fromkeys(results, left if is_pure else left - 1))

    def _comparisons(self) -> Iterator[Promotion]:
        """Keep in FP32 a test of the raw inputs, such as `x == -9999`."""
        learned: set[gs.Node] = set()
        for node in self._nodes:
            if self._is_learned_layer(node) or not learned.isdisjoint(self._feeders(node)):
                learned.add(node)
        tests = [n for n in self._nodes if ops.traits_of(n).compares and n not in learned]
        for node, sink in self._since_last_layer(tests).items():
            yield Promotion(node, Reason.COMPARES_INPUTS, f"{sink.op} {sink.name!r}")

    def _running_sums(self) -> Iterator[Promotion]:
        """Keep in FP32 a loop's running sum, which would be rounded on every iteration."""
        for loop in filter(None, map(walk.loop_of, self._nodes)):
            evidence = f"it accumulates over {loop.node.name!r}"
            for old, new in zip(loop.state_in, loop.state_out, strict=False):
                before = _adding(new.inputs, walk.producers)
                route = (node for node in _adding(old.outputs, walk.consumers) if node in before)
                yield from (Promotion(node, Reason.LONG_REDUCTION, evidence) for node in route)

    def _state_updates(self) -> Iterator[Promotion]:
        """Keep in FP32 what carries state from step to step, its decay, and what reads a sum."""
        for update in find_updates(self._graph):
            decays = update.scalings and update.source is not self._graph.inputs[0]
            if update.source.dtype not in dtypes.FLOATS or not (
                decays or may_be_state(self._graph, *update.names)
            ):
                continue
            nodes = [*update.nodes, *self._since_last_layer(update.scalings)]
            readers = [*update.source.outputs, *(n for each in nodes for n in walk.consumers(each))]
            for _ in range(_COUNT_REACH if update.is_sum else 0):
                nodes += (readers := list(itertools.filterfalse(self._is_learned_layer, readers)))
                still_large = (node for node in readers if node.op not in (*_COMPRESSING, "Div"))
                readers = [other for node in still_large for other in walk.consumers(node)]
            evidence = f"{update.output.name!r} carries {update.source.name!r} on"
            yield from (Promotion(node, Reason.UPDATES_STATE, evidence) for node in nodes)

    def _long_reductions(self) -> Iterator[Promotion]:
        """Keep in FP32 the reductions over many terms, or over an axis without a fixed length."""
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
            yield Promotion(node, Reason.LONG_REDUCTION, evidence)

    def _sums_of_products(self) -> Iterator[Promotion]:
        """Keep in FP32 the other ops that add along a free axis, such as a pooling by MatMul."""
        free = {size for t in self._graph.inputs for size in t.shape or () if isinstance(size, str)}
        measured = self._ranges.stress_test.longer_sums if self._ranges.stress_test else {}
        means = {attention.weighted_sum for attention in find_attentions(self._nodes)}
        flops, minor = self._ranges.flops, _MINOR_SHARE * self._ranges.flops.total()
        for node in self._nodes:
            is_free = node.attrs.get("reduction") == "add"
            if walk.op_of(node) in ("MatMul", "Gemm", "Conv", "Einsum") and node not in means:
                # A large one whose result does not grow is an attention in another form.
                is_free = not free.isdisjoint(_summed_sizes(node)) or node.name in measured
                is_free &= measured.get(node.name, True) or flops[node.name] <= minor
            if is_free:
                yield Promotion(node, Reason.LONG_REDUCTION, "its length is not fixed")

    def _can_reach(self, tensor: gs.Tensor) -> float:
        """Return a tensor's proved bound, as of a table, or else its observed magnitude."""
        proved = self._bounds.of(tensor).magnitude
        return proved if math.isfinite(proved) else self._ranges.magnitude(tensor)


def _producers_at(node: gs.Node, indices: tuple[int, ...]) -> list[gs.Node]:
    return [p for index in indices if index < len(node.inputs) for p in node.inputs[index].inputs]


def _adding(starts: list[gs.Node], step: Callable[[gs.Node], list[gs.Node]]) -> list[gs.Node]:
    """Return the additions that `step` reaches from `starts` through additions alone."""
    adding = (node for node in starts if node.op in _ADDING)
    return walk.reachable(adding, lambda node: (n for n in step(node) if n.op in _ADDING))


def _casts(node: gs.Node, sources: frozenset[DType], targets: frozenset[DType]) -> bool:
    is_cast = walk.op_of(node) in ops.CASTS
    return is_cast and node.inputs[0].dtype in sources and node.outputs[0].dtype in targets


def _reduces_a_free_axis(node: gs.Node) -> bool:
    shape, given = node.inputs[0].shape, walk.operand(node, 1)
    if shape is None:
        return True
    # Axes that are computed may be any.
    axes = node.attrs.get("axes")
    if isinstance(given, gs.Constant):
        axes = weight_of(given).read().tolist()
    reduced = [shape[axis] for axis in axes] if isinstance(axes, list) and axes else shape
    return not all(isinstance(size, int) and size >= 0 for size in reduced)


def _summed_sizes(node: gs.Node) -> list[int | str | None]:
    """Return the declared sizes of the axes that a product without a weight adds along."""
    shapes = [list(tensor.shape or ()) for tensor in node.inputs]
    if any(isinstance(tensor, gs.Constant) for tensor in node.inputs[:2]):
        return []
    if node.op == "Conv":
        return shapes[1][1:]
    if node.op != "Einsum":
        first, second = shapes[0][::-1], shapes[1][::-1]
        at = 0 if node.attrs.get("transB") or len(second) == 1 else 1
        return [*first[node.attrs.get("transA", 0) :][:1], *second[at:][:1]]
    terms, _, kept = node.attrs["equation"].replace(" ", "").partition("->")
    named = (
        zip(t[::-1], s[::-1], strict=False) for t, s in zip(terms.split(","), shapes, strict=True)
    )
    return [size for each in named for label, size in each if kept and label not in kept]
