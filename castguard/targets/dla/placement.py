"""Predict each node's device, and the loadables, transitions and arithmetic that follow."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

import onnx_graphsurgeon as gs

from castguard.base import dtypes
from castguard.base.formats.report import KernelRow
from castguard.base.formats.target import Dla, NodePlacement, Subgraph, Totals, Transition
from castguard.base.text import counted
from castguard.graph import ops, walk
from castguard.graph.schemas import float_tensors, is_planned
from castguard.runtime.kernels import is_random
from castguard.runtime.simulate.simulator import Accumulator, Arithmetic
from castguard.targets.dla import limits
from castguard.targets.dla.building import DlaSettings
from castguard.targets.dla.limits import bytes_of, dimensions, is_static
from castguard.transforms.guards import Guards


def live_tensors(graph: gs.Graph) -> set[gs.Tensor]:
    """Return the main graph's tensors whose values TensorRT cannot know when it builds."""
    live = set(graph.inputs)
    for node in graph.nodes:
        reads_static_shape = walk.op_of(node) in ops.SHAPE_READERS and is_static(node.inputs[0])
        if is_random(node) or not (reads_static_shape or live.isdisjoint(walk.reads(node))):
            live.update(tensor for tensor in node.outputs if tensor.name)
    return live


class Placement:
    """Predicts the device of each node of a final, typed graph. An If or Loop is one node."""

    def __init__(self, graph: gs.Graph, settings: DlaSettings, guards: Guards) -> None:
        self._graph, self._settings, self._guards = graph, settings, guards
        table, live = limits.table_of(settings.target), live_tensors(graph)
        self._live = live
        interface = {*graph.inputs, *graph.outputs}
        self.rows: dict[gs.Node, NodePlacement] = {}
        # Where each tensor comes from. Q/DQ only states the type of its neighbours, so a pair
        # that breaks no limit is looked through.
        self._origin: dict[gs.Tensor, tuple[gs.Node, gs.Tensor]] = {}
        for node in graph.nodes:
            if live.isdisjoint(node.outputs):
                continue
            row = table.place(limits.Measures(node, live, interface))
            if node.op not in ops.QUANTIZING or row.device != "DLA":
                self.rows[node] = row
                self._origin.update((tensor, (node, tensor)) for tensor in node.outputs)
            elif node.inputs[0] in self._origin:
                self._origin[node.outputs[0]] = self._origin[node.inputs[0]]
        self.subgraphs = self._partition()
        for index, members in enumerate(self.subgraphs):
            for node in members:
                self.rows[node].subgraph = index

    def sources(self, node: gs.Node) -> list[tuple[gs.Node, gs.Tensor]]:
        """Return the placed nodes that `node` reads from, each with the tensor that it makes."""
        return [self._origin[tensor] for tensor in walk.reads(node) if tensor in self._origin]

    def _loadable_batch(self, node: gs.Node) -> int | None:
        """Return a DLA node's batch size, or None. Without fallback, "unknown" counts as DLA."""
        device = self.rows[node].device
        if device == "GPU" or (device == "unknown" and self._settings.gpu_fallback):
            return None
        return limits.batch_of(dimensions(node.outputs[0]))

    def _partition(self) -> list[list[gs.Node]]:
        """Group the DLA's nodes into loadables.

        A loadable has one batch size, and no path may leave it and come back. So nodes get a stage
        that grows at each change of device or batch, and a loadable is connected within one stage.
        """
        batch = {node: self._loadable_batch(node) for node in self.rows}
        stage: dict[gs.Node, int] = {}
        links = defaultdict(list)
        for node in self.rows:
            producers = [producer for producer, _ in self.sources(node)]
            stage[node] = max((stage[m] + (batch[m] != batch[node]) for m in producers), default=0)
            for producer in producers:
                if stage[producer] == stage[node]:
                    links[producer].append(node)
                    links[node].append(producer)
        first_of: dict[gs.Node, gs.Node] = {}
        members = defaultdict(list)
        for node in self.rows:
            if batch[node] is None:
                continue
            if node not in first_of:
                first_of.update(dict.fromkeys(walk.reachable([node], links.__getitem__), node))
            members[first_of[node]].append(node)
        return list(members.values())

    def crossings(self) -> list[tuple[gs.Tensor, NodePlacement, NodePlacement]]:
        """Return each tensor that enters or leaves a loadable, with its producer and consumer."""
        found: dict[tuple[gs.Tensor, int | None], tuple[NodePlacement, NodePlacement]] = {}
        for node, row in self.rows.items():
            for producer, tensor in self.sources(node):
                if self.rows[producer].subgraph != row.subgraph:
                    found.setdefault((tensor, row.subgraph), (self.rows[producer], row))
        return [(tensor, *ends) for (tensor, _), ends in found.items()]

    def weight_bytes(self, subgraph: int) -> int:
        read = {tensor for node in self.subgraphs[subgraph] for tensor in node.inputs}
        return sum(bytes_of(tensor) or 0 for tensor in read - self._live)

    def describe(self, flops: Mapping[str, int]) -> Dla:
        nodes = walk.all_nodes(self._graph)
        total = sum(flops.get(node.name, 0) for node in nodes)

        def share(members: Iterable[gs.Node]) -> float:
            return sum(flops.get(node.name, 0) for node in members) / (total or 1)

        on = {
            device: [node for node, row in self.rows.items() if row.device == device]
            for device in ("DLA", "GPU", "unknown")
        }
        transitions = [
            Transition(tensor=t.name, source=old.device, destination=new.device, bytes=bytes_of(t))
            for t, old, new in self.crossings()
        ]
        planned = filter(is_planned, self.rows)
        totals = Totals(
            dla_nodes=len(on["DLA"]),
            gpu_nodes=len(on["GPU"]),
            unknown_nodes=len(on["unknown"]),
            fp32_nodes=sum(float_tensors(node)[0].dtype == dtypes.FP32 for node in planned),
            clips=len(self._guards.items),
            loadables=len(self.subgraphs),
            transitions=len(transitions),
            dla_share=share(on["DLA"]) if total else None,
            unknown_share=share(on["unknown"]) if total else None,
        )
        return Dla(
            target=self._settings.target,
            core=self._settings.core,
            gpu_fallback=self._settings.gpu_fallback,
            shapes={tensor.name: dimensions(tensor) for tensor in self._graph.inputs},
            totals=totals,
            nodes=list(self.rows.values()),
            subgraphs=[
                Subgraph(
                    first=each[0].name, last=each[-1].name, nodes=len(each), flops_share=share(each)
                )
                for each in self.subgraphs
            ],
            transitions=transitions,
            trtexec_flags=self._settings.trtexec_flags(),
        )


@dataclass(frozen=True)
class DlaArithmetic(Arithmetic):
    """FP32 accumulators on the DLA. The open NVDLA's have 44 bits or more; others are unknown."""

    target: str
    # That of the nodes which fall back to the GPU, if any may.
    gpu: Arithmetic | None

    @property
    def name(self) -> str:
        own = "FP32 accumulators on the DLA (unconfirmed: as in the open NVDLA)"
        return f"{own}; on the GPU, {self.gpu.name}" if self.gpu else own

    @property
    def is_narrow(self) -> bool:
        return self.gpu is not None

    @property
    def may_be_fp32(self) -> bool:
        return self.gpu is not None and self.gpu.may_be_fp32

    def accumulators(self, graph: gs.Graph) -> Mapping[str, Accumulator]:
        on_gpu = dict(self.gpu.accumulators(graph)) if self.gpu else {}
        table, live = limits.table_of(self.target), live_tensors(graph)
        interface = {*graph.inputs, *graph.outputs}
        for node in [node for node in graph.nodes if node.name in on_gpu]:
            # A node whose device is unknown may well fall back.
            if table.place(limits.Measures(node, live, interface)).device == "DLA":
                del on_gpu[node.name]
        return on_gpu


def engine_differences(prediction: Dla, kernels: Sequence[KernelRow]) -> list[str]:
    """List the nodes that the engine placed otherwise, and a differing number of loadables."""
    # A Reformat runs on the GPU, and names the layer that it serves.
    layers = [row for row in kernels if "Reformat" not in row.op]
    devices = {name: row.provider for row in layers for name in row.nodes}
    differences = [
        f"{row.node!r} is on the {devices[row.node]}; predicted: {row.device}."
        for row in prediction.nodes
        if devices.get(row.node, row.device) != row.device
    ]
    loadables = sum(row.provider == "DLA" for row in layers)
    if loadables != prediction.totals.loadables:
        differences.append(
            f"The engine has {counted(loadables, 'loadable')}; "
            f"predicted: {prediction.totals.loadables}."
        )
    return differences
