"""Predict an engine's kernels from its graph, so that planning needs no TensorRT.

The rules follow TensorRT-RTX's kernel lists, and `benchmarks.engines` compares the two:

- An attention with both products in low precision is one kernel.
- Products of one input with weights are one kernel. Any other heavy op takes in the elementwise
  ops after it, for as long as the kernel still has a single result.
- Other memory-bound ops, such as Casts, join the memory-bound kernel that makes their last input.
- A product with an odd size pads its operands, or slices its result, in kernels of their own.
- As TensorRT documents and TensorRT-RTX does not, a Q is elementwise too, and a DQ is free.
- Views cost nothing. Nor do Casts that undo each other, or what follows from shapes alone.
"""

from collections import defaultdict
from collections.abc import Iterable

import onnx_graphsurgeon as gs

from castguard.analysis.cost.work import Sizes, Work, weights_read
from castguard.base import dtypes
from castguard.base.schemes import QUANTIZATION_SCHEMES
from castguard.graph import ops, walk
from castguard.graph.products import (
    Attention,
    dequantized_from,
    find_attentions,
    fused_operands,
    stored_as,
)

_VIEWS = (ops.REARRANGING - {"DepthToSpace", "SpaceToDepth"}) | {"Expand", "DequantizeLinear"}
_ALONE = {"MaxPool", "AveragePool", "GlobalAveragePool", "GlobalMaxPool", "TopK", "GridSample"}
_NOT_ELEMENTWISE = {"Softmax", "LogSoftmax", "Concat", "Split", "Pad", "Resize", "CumSum"}
_LONGEST_EPILOGUE = 32


def predicted_work(graph: gs.Graph, sizes: Sizes) -> list[Work]:
    return Fusion(graph, sizes).work()


def operand_type(node: gs.Node) -> str:
    """Return the name of the type in which a heavy op multiplies."""
    operands = fused_operands(node)[:2]
    sources = list(filter(None, (dequantized_from(t, ops.REARRANGING) for t in operands)))
    name = dtypes.name_of((sources if len(sources) == 2 else operands)[0].dtype)
    return "fp8" if "float8" in name else name.removeprefix("u")


def why_not_fused(attention: Attention, graph: gs.Graph) -> str | None:
    """Return why an attention cannot become one kernel, or None if it can."""
    for node in attention.products:
        if operand_type(node) == "fp32":
            return f"{node.name!r} is FP32"
    return _outside_use(attention, graph)


def _outside_use(attention: Attention, graph: gs.Graph) -> str | None:
    """Describe the first inner tensor of an attention that is needed outside it, if any is."""
    path = (attention.scores, *attention.between)
    inside = {*path, attention.weighted_sum}
    for tensor in (node.outputs[0] for node in path):
        if tensor in graph.outputs:
            return f"{tensor.name!r} is an output"
        for reader in tensor.outputs:
            is_detour = inside.issuperset(walk.consumers(reader)) and walk.consumers(reader)
            if not (reader in inside or is_detour or walk.op_of(reader) in ops.SHAPE_READERS):
                return f"{reader.name!r} reads {tensor.name!r} too"
    return None


class Fusion:
    """Groups nodes into kernels. `as_if_low_precision` fuses an FP32 graph as if it were FP16."""

    def __init__(self, graph: gs.Graph, sizes: Sizes, as_if_low_precision: bool = False) -> None:
        self._graph, self._sizes = graph, sizes
        self._nodes = [node for node in walk.all_nodes(graph) if not walk.bodies(node)]
        self._outputs = walk.all_outputs(graph)
        self._constant: set[gs.Tensor] = set()
        # For a view: the tensor that is really in memory.
        self._storage: dict[gs.Tensor, gs.Tensor] = {}
        self._kernel_of: dict[gs.Node, int] = {}
        self.kernels: list[list[gs.Node]] = []
        self._open: set[int] = set()
        self._quantized: set[int] = set()
        self._merged: dict[gs.Tensor, int] = {}
        self._attention: dict[gs.Node, Attention] = {}
        self._transposed: set[gs.Node] = set()
        self._summed_by: dict[gs.Node, gs.Node] = {}
        for each in find_attentions(self._nodes):
            if (_outside_use if as_if_low_precision else why_not_fused)(each, graph):
                self._summed_by[each.scores] = each.weighted_sum
                self._transposed.update(walk.consumers(each.weighted_sum))
            else:
                self._attention |= dict.fromkeys((*each.products, *each.between), each)
        self._order = {node: index for index, node in enumerate(self._nodes)}
        self._find_views()
        self._readers: dict[gs.Tensor, list[gs.Node]] = defaultdict(list)
        for node in self._nodes:
            for tensor in () if self._is_free(node) else dict.fromkeys(self._reads(node)):
                self._readers[tensor].append(node)
        for node in self._nodes:
            if node not in self._kernel_of and not self._is_free(node):
                self._place(node)

    def work(self) -> list[Work]:
        works = []
        for nodes, tensors in zip(self.kernels, self.traffic(), strict=True):
            work = Work(nodes, sum(map(self._bytes, tensors)), weights_read(nodes, self._sizes))
            if heavy := [node for node in nodes if walk.op_of(node) in ops.HEAVY]:
                work.heavy, work.flops = heavy, self._sizes.flops(heavy)
                work.type = operand_type(heavy[0])
            works.append(work)
            for node in work.heavy if nodes[0] not in self._attention else ():
                works += [Work([], 2 * self._bytes(t)) for t in self._padded(node)]
        return works

    def _bytes(self, tensor: gs.Tensor) -> float:
        return self._sizes.elements(tensor) * dtypes.bits(tensor.dtype or dtypes.FP32) / 8

    def _padded(self, node: gs.Node) -> list[gs.Tensor]:
        if walk.op_of(node) != "MatMul":
            return []
        operands = self._reads(node) if self._sizes.terms(node) % 2 == 1 else []
        return [*operands, node.outputs[0]] if self._has_odd_rows(node) else operands

    def _has_odd_rows(self, node: gs.Node) -> bool:
        if node in self._summed_by:
            return self._sizes.terms(self._summed_by[node]) % 2 == 1
        width = node.inputs[1].shape[-1] if _has_weights(node) and node.inputs[1].shape else 0
        return isinstance(width, int) and width > 1 and width % 2 == 1

    def traffic(self) -> list[list[gs.Tensor]]:
        """Return, for each kernel, the tensors that it reads from memory or writes there."""
        traffic: list[dict[gs.Tensor, None]] = [{} for _ in self.kernels]
        reads = [
            (self._kernel_of[n], t) for nodes in self.kernels for n in nodes for t in self._reads(n)
        ]
        for reader, tensor in (*reads, *((None, t) for t in self._leaving())):
            if (writer := self._writer(tensor)) != reader:
                for kernel in (reader, writer):
                    if kernel is not None:
                        traffic[kernel][tensor] = None
        return [list(tensors) for tensors in traffic]

    def _find_views(self) -> None:
        fused = (node for node in self._nodes if fused_operands(node) is not node.inputs)
        widening = {cast for node in fused for cast in walk.producers(node)}
        for node in self._nodes:
            op = walk.op_of(node)
            is_folded = op in ops.SHAPE_READERS or not self._reads(node)
            if is_folded and op not in ops.HEAVY | ops.RANDOM:
                self._constant.update(node.outputs)
            elif node in widening or (
                op in _VIEWS and not (op == "Transpose" and node in self._transposed)
            ):
                self._storage[node.outputs[0]] = self._reads(node)[0]
            elif op == "Cast" and (up := _undone_cast(node, self._reads(node)[0])):
                self._storage[node.outputs[0]] = self._reads(up)[0]
        self._read = {
            t for n in self._nodes if n.outputs[0] not in self._storage for t in self._reads(n)
        }
        self._read.update(self._leaving())

    def _leaving(self) -> list[gs.Tensor]:
        """Return the tensors that the caller or a nested graph reads."""
        owners = walk.owners(walk.all_nodes(self._graph))
        outputs = (t for scope in walk.all_graphs(self._graph) for t in scope.outputs)
        tensors = (*outputs, *(t for node in owners for t in walk.reads(node)))
        return [self._storage.get(t, t) for t in tensors if isinstance(t, gs.Variable)]

    def _is_free(self, node: gs.Node) -> bool:
        return node.outputs[0] in self._constant or self._read.isdisjoint(node.outputs)

    def _reads(self, node: gs.Node) -> list[gs.Tensor]:
        return [
            self._storage.get(tensor, tensor)
            for tensor in node.inputs
            if tensor.name and isinstance(tensor, gs.Variable) and tensor not in self._constant
        ]

    def _writer(self, tensor: gs.Tensor) -> int | None:
        return self._kernel_of.get(tensor.inputs[0]) if tensor.inputs else None

    def _add(self, nodes: Iterable[gs.Node], kernel: int | None = None) -> int:
        if kernel is None:
            kernel = len(self.kernels)
            self.kernels.append([])
        for node in nodes:
            self.kernels[kernel].append(node)
            self._kernel_of[node] = kernel
        return kernel

    def _place(self, node: gs.Node) -> None:
        op = walk.op_of(node)
        if attention := self._attention.get(node):
            if node is attention.weighted_sum:
                members = (attention.scores, *attention.between, node)
                left = (n for n in members if not self._is_free(n) and n not in self._kernel_of)
                kernel = self._add(left)
                if operand_type(node) in QUANTIZATION_SCHEMES:
                    self._quantized.add(kernel)
        elif op in ops.HEAVY:
            self._place_heavy(node)
        else:
            writers = [k for k in map(self._writer, self._reads(node)) if k is not None]
            last = max(writers, default=None)
            is_alone = op in _ALONE or op == "Concat"
            # An 8-bit pool or attention writes 8 bits itself.
            is_its_end = op == "QuantizeLinear" and last in self._quantized
            joins = is_its_end or (last in self._open and not is_alone)
            kernel = self._add([node], last if joins else None)
            if op in _ALONE and dequantized_from(node.inputs[0], ops.REARRANGING):
                self._quantized.add(kernel)
            if op not in _ALONE and not is_its_end:
                self._open.add(kernel)

    def _place_heavy(self, node: gs.Node) -> None:
        source = next(iter(self._reads(node)), None)
        if source is not None and _has_weights(node):
            siblings = [n for n in self._readers[source] if _has_weights(n)]
            if len(siblings) > 1:
                self._merged[source] = self._add([node], self._merged.get(source))
                return
        self._add([node] if self._has_odd_rows(node) else [node, *self._epilogue(node)])

    def _epilogue(self, heavy: gs.Node) -> list[gs.Node]:
        """Return the longest run of elementwise ops after `heavy` that has a single result."""
        taken, best, made = [heavy], 1, set(heavy.outputs)
        size, start = self._sizes.total(heavy.outputs[0]), self._order[heavy]
        is_low_precision, narrow = fused_operands(heavy)[0].dtype in dtypes.LOW_PRECISION, 1

        def is_ready(tensor: gs.Tensor) -> bool:
            return tensor in made or all(self._order.get(n, -1) < start for n in tensor.inputs)

        while True:
            waiting = [(t, n) for t in made for n in self._readers[t] if n not in taken]
            # A wider result is better left to a reduction that reads it.
            if is_low_precision and any(
                t.dtype == dtypes.FP32 and _leads_to_a_reduction(n) for t, n in waiting
            ):
                return taken[1:narrow]
            if len({t for t, _ in waiting} | (made & self._outputs)) == 1:
                if taken[-1].outputs[0].dtype in dtypes.LOW_PRECISION:
                    narrow = len(taken)
                best = len(taken)
            ready = [
                node
                for _, node in waiting
                if _is_elementwise(node)
                and node not in self._attention
                and self._sizes.total(node.outputs[0]) == size
                and all(map(is_ready, self._reads(node)))
            ]
            if not ready or len(taken) > _LONGEST_EPILOGUE:
                return taken[1:best]
            taken.append(min(ready, key=self._order.__getitem__))
            made.update(taken[-1].outputs)


def _undone_cast(cast: gs.Node, source: gs.Tensor) -> gs.Node | None:
    """Return the Cast up that made `source`, if `cast` restores the same low-precision type."""
    up = walk.producer_if(source, "Cast")
    restored = dtypes.LOW_PRECISION & {cast.outputs[0].dtype}
    return up if up and up.inputs[0].dtype in restored else None


def _has_weights(node: gs.Node) -> bool:
    return walk.op_of(node) == "MatMul" and isinstance(stored_as(node.inputs[1]), gs.Constant)


def _leads_to_a_reduction(node: gs.Node) -> bool:
    return _is_norm(node) or any(ops.traits_of(n).sums for n in (node, *walk.consumers(node)))


def _is_norm(node: gs.Node) -> bool:
    norm = ops.traits_of(node).normalization
    return norm is not None and not norm.statistics


def _is_elementwise(node: gs.Node) -> bool:
    op, traits = walk.op_of(node), ops.traits_of(node)
    is_special = op in ops.HEAVY | _ALONE | _NOT_ELEMENTWISE or walk.bodies(node)
    return not (_is_norm(node) or is_special or traits.selects or traits.sums)
