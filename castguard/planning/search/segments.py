"""Simulate plan after plan, and neither rebuild nor rerun what they have in common.

The FP32 graph is cut once, into runs of nodes. A segment's session depends only on its own part
of a plan, and its results only on that and the parts before it.
"""

import hashlib
import itertools
import pickle
from collections import OrderedDict
from collections.abc import Callable, Hashable
from dataclasses import replace
from functools import partial

import onnx_graphsurgeon as gs

from castguard.base import dtypes
from castguard.base.errors import LoadError
from castguard.base.formats.plan import Plan
from castguard.graph import edit, ir, retype, walk
from castguard.graph.weights import WORTH_HOLDING_BYTES, weight_bytes
from castguard.runtime.batching import Feed, Run
from castguard.runtime.kernels import Values
from castguard.runtime.simulate.simulator import RoundingStepper, Simulator
from castguard.transforms.fp32_graph import Fp32Graph
from castguard.transforms.lowering import draft

_MOST_SEGMENTS, _LEAST_NODES = 16, 24
_CACHED_BYTES, _BYTES_PER_ENTRY = 2**28, 2**12


class Segments:
    """Runs drafts of plans in a simulator, with a cache of sessions and results by segment."""

    def __init__(
        self,
        fp32: Fp32Graph,
        simulator: Simulator,
        lower: Callable[[Fp32Graph, Plan], gs.Graph] = draft,
        sessions_per_segment: float = 3,
    ) -> None:
        # Each session holds its weights, in its plan's types.
        is_large = weight_bytes(fp32.graph) > WORTH_HOLDING_BYTES
        self._sessions_per_segment = 1 if is_large else sessions_per_segment
        self._graph, self._simulator, self._lower = fp32.graph, simulator, lower
        self._parts = [_part(fp32, span) for span in _cut(fp32.graph)]
        self._names = [[node.name for node in walk.all_nodes(p.graph)] for p in self._parts]
        # Both have the least recently used first.
        self._sessions: OrderedDict[int, Run] = OrderedDict()
        self._results: OrderedDict[Hashable, Values] = OrderedDict()
        self._cached_bytes = 0
        # A number for each part of a plan. It is hashed for each sample and each later segment.
        self._numbers: dict[Hashable, int] = {}

    def runner(self, plan: Plan) -> Run:
        """Return a function that runs the plan."""
        schemes = {name: (each.rung, *each.quantized.items()) for name, each in plan.nodes.items()}
        io_types = tuple(plan.io_types.items())
        parts = ((at, io_types, *map(schemes.get, names)) for at, names in enumerate(self._names))
        keys = [self._numbers.setdefault(part, len(self._numbers)) for part in parts]
        return partial(self._run, plan, keys)

    def _run(self, plan: Plan, keys: list[int], feed: Feed) -> Values:
        live, digest = dict(feed), digest_of(feed)
        for index, part in enumerate(self._parts):
            if (history := (digest, *keys[: index + 1])) not in self._results:
                self._results[history] = self._session(part, plan, keys[index])(live)
                self._cached_bytes += _bytes(self._results[history])
            self._results.move_to_end(history)
            live |= self._results[history]
            while self._cached_bytes > _CACHED_BYTES:
                self._cached_bytes -= _bytes(self._results.popitem(last=False)[1])
        return {tensor.name: live[tensor.name] for tensor in self._graph.outputs}

    def _session(self, part: Fp32Graph, plan: Plan, key: int) -> Run:
        if key not in self._sessions:
            if len(self._sessions) + 1 > self._sessions_per_segment * len(self._parts):
                self._sessions.popitem(last=False)
            graph = self._lower(part, plan)
            try:
                self._sessions[key] = self._simulator.load(graph).run
            except LoadError:  # Behind a cut, ONNX Runtime's shape inference can go wrong.
                self._sessions[key] = RoundingStepper(graph, self._simulator.kernels(graph)).run
        self._sessions.move_to_end(key)
        return self._sessions[key]


def digest_of(feed: Feed) -> bytes:
    return hashlib.sha256(pickle.dumps(sorted(feed.items()))).digest()


def _cut(graph: gs.Graph) -> list[slice]:
    """Return segments of about equal length, cut where few tensors cross, and only arrays."""
    nodes = graph.nodes
    last_read = {t: index for index, node in enumerate(nodes) for t in walk.reads(node)}
    changes = [0] * (len(nodes) + 1)
    for index, node in enumerate(nodes):
        for tensor in node.outputs:
            weight = 1 if _is_array(tensor) else len(nodes)
            changes[index + 1] += weight
            changes[last_read.get(tensor, index) + 1] -= weight
    crossing = list(itertools.accumulate(changes))
    step = max(len(nodes) // _MOST_SEGMENTS, _LEAST_NODES)
    places = range(step, len(nodes) - step, step)
    cuts = (min(range(at, at + step // 2), key=crossing.__getitem__) for at in places)
    ends = [0, *(cut for cut in cuts if crossing[cut] < len(nodes)), len(nodes)]
    return [slice(start, stop) for start, stop in itertools.pairwise(ends)]


def _is_array(tensor: gs.Tensor) -> bool:
    is_known = tensor.dtype in dtypes.NUMBERS | {dtypes.BOOL}
    return is_known and ir.container_type_of(tensor) is None


def _part(fp32: Fp32Graph, span: slice) -> Fp32Graph:
    """Return a segment as a graph. The last also gives the outputs that no node produces."""
    whole, nodes = fp32.graph, fp32.graph.nodes[span]
    made = [t for node in nodes for t in node.outputs if t.name]
    later = whole.nodes[span.stop :]
    needed = {*whole.outputs, *(tensor for node in later for tensor in walk.reads(node))}
    outputs = [tensor for tensor in made if tensor in needed]
    outputs += [tensor for tensor in whole.outputs if not (tensor.inputs or later)]
    inside = set(made)
    read = dict.fromkeys((*(t for node in nodes for t in walk.reads(node)), *outputs))
    inputs = [t for t in read if isinstance(t, gs.Variable) and t not in inside]
    graph = edit.extract_subgraph(whole, nodes, inputs, outputs)
    for tensor in (*graph.inputs, *graph.outputs):
        if tensor.name not in fp32.interface and isinstance(tensor, gs.Variable):
            tensor.shape = None
    types = retype.interface_types(graph)
    return replace(fp32, graph=graph, interface={n: fp32.interface.get(n, types[n]) for n in types})


def _bytes(values: Values) -> int:
    arrays = (a for each in values.values() for a in (each if isinstance(each, list) else [each]))
    return _BYTES_PER_ENTRY + sum(getattr(array, "nbytes", 0) for array in arrays)
