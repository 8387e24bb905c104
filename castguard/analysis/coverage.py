"""Find the nodes whose errors the data cannot show.

Such a node only meets inputs that never vary, or lies behind or before a tensor that is constant,
empty or NaN on every sample, or in a branch that is never taken.
"""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Set
from dataclasses import dataclass

import onnx_graphsurgeon as gs

from castguard.analysis.ranges import Ranges
from castguard.base import dtypes
from castguard.base.text import listed
from castguard.data.samples import COUNTING, FLAT, MOST_SETTINGS, Samples
from castguard.graph import ops, walk
from castguard.graph.products import fused_operands

_UNREACHED = "not reached"


def blank_tensors(graph: gs.Graph, ranges: Ranges) -> dict[str, str]:
    """Return the tensors that tell nothing, each with what it is on every sample."""
    blank = {}
    for name, stats in ranges.tensors.items():
        if not stats.count:
            blank[name] = "NaN" if stats.nans else "Inf" if stats.infs else "empty"
        elif stats.minimum == stats.maximum and not (stats.nans or stats.infs):
            # One value alone tells something, unless it is where a Relu or a Softmax ends.
            if stats.minimum in (0, 1):
                blank[name] = f"{abs(stats.minimum):g}"
            elif stats.count > 1:
                blank[name] = "constant"
    for body in list(walk.all_graphs(graph))[1:]:
        made = [t.name for node in body.nodes for t in node.outputs if t.dtype in dtypes.NUMBERS]
        if ranges.tensors.keys().isdisjoint(made):
            blank |= dict.fromkeys(made, _UNREACHED)
    return blank


@dataclass(frozen=True)
class Exercise:
    """What the data exercises of a model's inputs and outputs, by name."""

    varying: Set[str]
    # Settings may keep one value, and state starts from zeros, as long as another input varies.
    settings: Set[str]
    state: Set[str]
    ignored_outputs: Collection[str]
    # The outputs that different samples all give the same values.
    fixed_outputs: Collection[str] = ()

    @classmethod
    def of(
        cls, samples: Samples, ranges: Ranges, state: Set[str], ignored: Collection[str]
    ) -> "Exercise":
        names = [tensor.name for tensor in samples.inputs]
        hashes = {name: {*each} for name, *each in zip(names, *samples.digests, strict=True)}
        differing = {name for name in names if len(hashes[name]) > 1}
        small = {n for n in names if ranges.elements[n] <= MOST_SETTINGS * len(samples)}
        settings = small - differing if {*names} - small - state else set()
        dummies = {name for name in names if hashes[name] == {FLAT}}
        if any(t.name in dummies - state and t.dtype in dtypes.FLOATS for t in samples.inputs):
            # Positions cannot stand in for the data that they number.
            dummies |= {name for name in names if hashes[name] == {COUNTING}}
        return cls({*names} - dummies - settings, small, state, ignored)


class Coverage:
    """What the data checks of one graph. `blank` may be of a graph with the same tensor names.

    A tensor is live if a varying input reaches it through no blank one, and shown if it reaches an
    output through live ones. A node is checked if its result is both.
    """

    def __init__(self, graph: gs.Graph, blank: Mapping[str, str], exercise: Exercise) -> None:
        blank = {**dict.fromkeys(exercise.fixed_outputs, "the same"), **blank}
        self._graph, self._blank, self._nodes = graph, blank, walk.all_nodes(graph)
        self._sources = sources = _value_sources(self._nodes)
        users: dict[gs.Tensor, list[gs.Tensor]] = defaultdict(list)
        for tensor, source in ((t, source) for t in sources for source in sources[t]):
            users[source].append(tensor)

        def after(names: Collection[str], barred: Collection[str] = ()) -> set[gs.Tensor]:
            starts = (tensor for tensor in graph.inputs if tensor.name in names)
            found = walk.reachable(starts, lambda t: (u for u in users[t] if u.name not in barred))
            return set(found)

        self._varies = bool(varying := exercise.varying - blank.keys())
        unreached = {name for name, how in blank.items() if how == _UNREACHED}
        inputs, stateful = {t.name for t in graph.inputs}, after(exercise.state, unreached)
        live = after(varying | exercise.settings, blank) | stateful
        # What follows from settings alone is checked at those settings.
        live |= after(exercise.settings, unreached) - after(inputs - exercise.settings)
        # These depend on the inputs, and yet no sample moves them.
        self._still = after(inputs) - (live if varying else set())
        self._judged = {t for t in graph.outputs if t.name not in exercise.ignored_outputs}
        needed, self._unselected = self._before(self._judged), list[gs.Tensor]()
        for node in (n for n in self._nodes if n.op == "Where" and n.inputs[0] not in stateful):
            if (how := blank.get(node.inputs[0].name)) in ("0", "1"):
                self._unselected.append(node.inputs[1 + int(how)])
                sources[node.outputs[0]].remove(self._unselected[-1])
        shown = self._before(self._judged, self._still) - self._still
        # Their errors reach no output on this data.
        self._hidden = (needed - shown) & (live | self._still)

    def _before(
        self, ends: Iterable[gs.Tensor], stops: Collection[gs.Tensor] = ()
    ) -> set[gs.Tensor]:
        return set(walk.reachable(ends, lambda t: () if t in stops else self._sources[t]))

    def inner_outputs(self, ranges: Ranges) -> list[str]:
        """Return the last tensors that vary, where judging them checks a compute-heavy op."""
        varying = self._hidden - self._still
        main = [t for node in self._graph.nodes for t in node.outputs if t.dtype in dtypes.PLANNED]
        main = [t for t in main if ranges.elements[t.name] > 1 and t not in self._graph.outputs]
        ends = self._hidden.intersection([*self._still, *self._unselected])
        last = self._before(ends, stops := varying.intersection(main)) & stops

        def checks_a_layer(tensor: gs.Tensor) -> bool:
            before = walk.reachable([tensor], lambda t: varying.intersection(self._sources[t]))
            return any(walk.op_of(node) in ops.HEAVY for each in before for node in each.inputs)

        return [tensor.name for tensor in main if tensor in last and checks_a_layer(tensor)]

    def unchecked(self) -> dict[str, str]:
        """Return the names of the nodes that must not be lowered, each with the reason.

        Memory-bound ops that only build a mask or the like are not among them.
        """
        results = {node: {t for t in node.outputs if t.name} for node in self._nodes}
        hidden = {node for node in self._nodes if results[node] <= self._hidden}
        found: dict[gs.Node, str] = {}
        for node in self._nodes:
            is_unreached = self._blank.get(node.outputs[0].name) == _UNREACHED
            matters = walk.op_of(node) in ops.HEAVY or is_unreached or results[node] & self._judged
            if matters and node in hidden and node not in found:
                group = walk.reachable(
                    [node], lambda n: hidden.intersection((*walk.producers(n), *walk.consumers(n)))
                )
                found |= dict.fromkeys(group, self._why(group))
        return {node.name: why for node, why in found.items()}

    def _why(self, group: list[gs.Node]) -> str:
        if not self._varies:
            return "each input has one value throughout the data"
        near = {tensor for node in group for tensor in (*node.inputs, *node.outputs)}
        blank = [t for t in near & self._still if t.name in self._blank]
        if not blank:
            return "no sample shows its result"
        first = min(blank, key=lambda t: (t not in self._judged, bool(t.inputs), t.name))
        if (how := self._blank[first.name]) == _UNREACHED:
            return "no sample takes its branch"
        return f"{first.name!r} is {how} on every sample"


def _value_sources(nodes: list[gs.Node]) -> dict[gs.Tensor, list[gs.Tensor]]:
    """Map each tensor to those whose values, and not just shapes, it is made from."""
    sources: dict[gs.Tensor, list[gs.Tensor]] = defaultdict(list)
    for node in nodes:
        copies = walk.value_sources(node) if walk.bodies(node) else {}
        for tensor, copied in copies.items():
            sources[tensor] += copied
        loop = walk.loop_of(node)
        for tensor in node.outputs if walk.op_of(node) not in ops.SHAPE_READERS else ():
            sources[tensor] += loop.controls if loop else node.inputs
    return sources


def lowered_unchecked(graph: gs.Graph, reasons: Mapping[str, str]) -> Iterator[str]:
    """Yield why a typed graph cannot pass, if its work is in low precision where `reasons` says."""
    nodes = walk.all_nodes(graph)
    work = {node: fused_operands(node) for node in nodes if walk.op_of(node) in ops.HEAVY}
    tensors = (work or {node: node.outputs for node in nodes}).items()
    low = (node for node, each in tensors if each[0].dtype in dtypes.LOW_PRECISION)
    if names := [node.name for node in low if node.name in reasons]:
        yield (
            f"The data does not check {listed(names, 3)} in low precision, since "
            f"{reasons[names[0]]}. Add real data that does, or keep that part in FP32"
        )
