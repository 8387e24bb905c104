"""Promote light nodes where that saves Casts, so that each precision is contiguous."""

from collections.abc import Collection, Iterable

import onnx_graphsurgeon as gs

from castguard.base import dtypes
from castguard.graph import walk
from castguard.graph.slots import is_planned
from castguard.planning.search.tiers import is_memory_bound
from castguard.transforms.qdq_groups import tied_groups


class CastMinimizer:
    def __init__(
        self, graph: gs.Graph, untouchable: Collection[str], low_io: Collection[str]
    ) -> None:
        """`untouchable` nodes are not promoted to save Casts. `low_io` names the low I/O."""
        self._nodes = list(filter(is_planned, walk.all_nodes(graph)))
        self._planned = set(self._nodes)
        self._tied = tied_groups(self._nodes)
        self._untouchable = {*untouchable, *(node.name for group in self._tied for node in group)}
        self._low_io = low_io
        self._interface = {t for g in walk.all_graphs(graph) for t in (*g.inputs, *g.outputs)}
        self._adjacent = {node: self._neighbours(node) for node in self._nodes}
        self._light = [
            n for n in self._nodes if n.name not in self._untouchable and is_memory_bound(n)
        ]

    def nodes_to_promote(self, low_names: Collection[str]) -> set[str]:
        low = {node for node in self._nodes if node.name in low_names}
        parted = [node for group in self._tied if not low.issuperset(group) for node in group]
        low.difference_update(parted)
        free = [node for node in self._light if node in low]
        promoted = self._promote_small_regions(low, set(free))
        # Forward, then backward, so that a chain is peeled from either end.
        for node in (*free, *reversed(free)):
            if node in low and self._borders_fp32([node], low) and self._saving([node], low) > 0:
                low.remove(node)
                promoted.append(node)
        return {node.name for node in (*parted, *promoted)}

    def _promote_small_regions(self, low: set[gs.Node], free: set[gs.Node]) -> list[gs.Node]:
        promoted: list[gs.Node] = []
        seen: set[gs.Node] = set()
        for start in self._nodes:
            if start not in low or start in seen:
                continue
            region = walk.reachable([start], lambda n: filter(low.__contains__, self._adjacent[n]))
            seen.update(region)
            if (
                free.issuperset(region)
                and self._borders_fp32(region, low)
                and self._saving(region, low) >= 0
            ):
                promoted += region
        low.difference_update(promoted)
        return promoted

    def _neighbours(self, node: gs.Node) -> list[gs.Node]:
        producers = (producer for tensor in _activations(node.inputs) for producer in tensor.inputs)
        consumers = (
            consumer for tensor in _activations(node.outputs) for consumer in tensor.outputs
        )
        return [other for other in (*producers, *consumers) if other in self._planned]

    def _borders_fp32(self, region: list[gs.Node], low: set[gs.Node]) -> bool:
        return not all(low.issuperset(self._adjacent[node]) for node in region)

    def _saving(self, region: list[gs.Node], low: set[gs.Node]) -> int:
        tensors = set(_activations(t for node in region for t in (*node.inputs, *node.outputs)))
        before = sum(self._needs_cast(tensor, low) for tensor in tensors)
        low.difference_update(region)
        after = sum(self._needs_cast(tensor, low) for tensor in tensors)
        low.update(region)
        return before - after

    def _needs_cast(self, tensor: gs.Tensor, low: set[gs.Node]) -> bool:
        sides = {tensor.name in self._low_io} if tensor in self._interface else set()
        for node in (*tensor.inputs, *tensor.outputs):
            if node in self._planned or walk.bodies(node):
                sides.add(node in low)
                if len(sides) == 2:
                    break
        return len(sides) == 2


def _activations(tensors: Iterable[gs.Tensor]) -> list[gs.Tensor]:
    return [t for t in tensors if isinstance(t, gs.Variable) and t.dtype in dtypes.PLANNED]
