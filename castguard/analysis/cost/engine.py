"""An engine's kernels and their totals, with the work of those that the compiler really made."""

from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from math import prod

import onnx_graphsurgeon as gs

from castguard.analysis.cost.fusion import predicted_work
from castguard.analysis.cost.layout import EngineLayout, Kernel, KernelTensor
from castguard.analysis.cost.work import Sizes, Work, engine_weight_bytes, weights_read
from castguard.base.formats.report import KernelRow
from castguard.base.formats.target import EngineFigures
from castguard.graph import ops, walk
from castguard.graph.products import Attention, find_attentions, stored_as

_BYTES = {"fp4": 0.5, "int4": 0.5, "fp8": 1, "int8": 1, "bool": 1, "fp16": 2, "bf16": 2, "int64": 8}
# From narrow to wide.
_ARITHMETIC = ("fp4", "int4", "fp8", "int8", "fp16", "bf16", "fp32")
# These kernels may prepare a heavy op's operands or add its bias, and then name it too.
_HELPERS = ("kgen", "Reformat")


@dataclass(frozen=True)
class Engine:
    kernels: list[Work]
    unfused: list[Attention]
    figures: EngineFigures


def engine_of(
    graph: gs.Graph, sizes: Sizes, layout: EngineLayout | None = None, size: int | None = None
) -> Engine:
    """Return the kernels and their totals, from the compiler's `layout` or else predicted."""
    kernels = compiled_work(graph, layout, sizes) if layout else predicted_work(graph, sizes)
    kernel_of = {node: index for index, each in enumerate(kernels) for node in each.heavy}
    attentions = find_attentions(walk.all_nodes(graph))
    unfused = [
        each
        for each in attentions
        if kernel_of.get(each.scores, -1) != kernel_of.get(each.weighted_sum)
    ]
    figures = EngineFigures(
        source="compiled" if layout else "predicted",
        kernels=len(kernels),
        attentions=len(attentions),
        fused_attentions=len(attentions) - len(unfused),
        heavy_kernels=sum(bool(each.heavy) for each in kernels),
        fp32_heavy_kernels=sum(each.type == "fp32" for each in kernels),
        moved_bytes=round(sum(each.moved for each in kernels)),
        weight_bytes=(layout and layout.weight_bytes) or engine_weight_bytes(graph),
        activation_bytes=layout.activation_bytes if layout else None,
        engine_bytes=size,
    )
    return Engine(kernels, unfused, figures)


def compiled_work(graph: gs.Graph, layout: EngineLayout, sizes: Sizes) -> list[Work]:
    """Return each kernel's work. A size that the engine leaves free comes from the ONNX nodes."""
    works = _typed_work(graph, layout)
    order = {node: index for index, node in enumerate(walk.all_nodes(graph))}
    bodies = {body: sizes.runs(body) for body in walk.all_graphs(graph) if body is not graph}
    runs_of = {node: runs for body, runs in bodies.items() for node in body.nodes}
    # By name: a tensor as it was written, and its elements in an average inference.
    written = {t.name: (KernelTensor(t.name, (), ""), sizes.elements(t)) for t in graph.inputs}
    # A branch's result is read only when that branch ran, though a Select lists both.
    in_branch: dict[str, float] = {}
    for kernel, work in zip(layout.kernels, works, strict=True):
        runs = max((runs_of[node] for node in work.nodes if node in runs_of), default=1)
        slices = Counter(each.name for each in kernel.inputs)
        read = [
            _fixed(each) * min(runs, in_branch.get(each.name, runs))
            if -1 not in each.dims
            else _read(each, *written.get(each.name, (each, 0)), slices[each.name])
            for each in kernel.inputs
        ]
        results = _results(sorted(work.nodes, key=order.__getitem__))
        made = [
            _fixed(each) * runs
            if -1 not in each.dims
            else _made(each, work, results, sizes) or max(read, default=0)
            for each in kernel.outputs
        ]
        written |= {o.name: (o, n) for o, n in zip(kernel.outputs, made, strict=True)}
        in_branch |= {each.name: runs for each in kernel.outputs if runs < 1}
        operands = zip((*kernel.inputs, *kernel.outputs), (*read, *made), strict=True)
        work.moved = sum(count * _BYTES.get(each.type, 4) for each, count in operands)
        work.flops = sizes.flops(work.heavy)
        if kernel.constants and not any(node.op == "Gather" for node in work.nodes):
            work.weights = sum(_fixed(each) * _BYTES.get(each.type, 4) for each in kernel.constants)
        else:
            work.weights = weights_read(work.nodes, sizes)
        work.weights *= runs
    return works


def kernel_rows(graph: gs.Graph, layout: EngineLayout) -> list[KernelRow]:
    """Return the report's rows. One has an accumulator only if all kernels of its nodes agree."""
    by_name, named = {node.name: node for node in walk.all_nodes(graph)}, defaultdict(set)
    for kernel in (each for each in layout.kernels if not _is_helper(each)):
        for node in _nodes_of(kernel, by_name):
            named[node].add(kernel.accumulator)
    return [
        KernelRow(
            node=kernel.name,
            op=kernel.kind,
            provider="DLA" if kernel.kind == "DLA" else "GPU",
            type=work.type or _narrowest([*kernel.inputs, *kernel.outputs]) or "unknown",
            nodes=[node.name for node in work.nodes],
            accumulator=kernel.accumulator if all(len(named[n]) < 2 for n in work.heavy) else None,
        )
        for kernel, work in zip(layout.kernels, _typed_work(graph, layout), strict=True)
    ]


def _typed_work(graph: gs.Graph, layout: EngineLayout) -> list[Work]:
    """Return each kernel's nodes and type. A heavy op counts only where it is computed."""
    by_name = {node.name: node for node in walk.all_nodes(graph)}
    works = [Work(_nodes_of(each, by_name)) for each in layout.kernels]
    pairs, claimed = list(zip(layout.kernels, works, strict=True)), set[gs.Node]()
    for kernel, work in sorted(pairs, key=lambda pair: _is_helper(pair[0])):
        work.nodes = [node for node in work.nodes if node not in claimed]
        work.heavy = [node for node in work.nodes if walk.op_of(node) in ops.HEAVY]
        claimed.update(work.heavy)
        if work.heavy:
            work.type = _operand_type(kernel, work.heavy)
    return works


def _nodes_of(kernel: Kernel, by_name: Mapping[str, gs.Node]) -> list[gs.Node]:
    """Return a kernel's nodes. The parser calls a nested one "name | graph (attr) | owner (op)"."""
    nodes = []
    for name in kernel.nodes:
        while name and name not in by_name:
            name = name.rpartition(" | ")[0]
        if name and not walk.bodies(by_name[name]):
            nodes.append(by_name[name])
    return nodes


def _is_helper(kernel: Kernel) -> bool:
    return kernel.kind in _HELPERS and "mha" not in kernel.name


def _operand_type(kernel: Kernel, heavy: list[gs.Node]) -> str:
    """Return the type that a kernel multiplies in, ignoring the inputs of its epilogue."""
    types = [_narrowest(kernel.inputs)]
    has_weights = any(isinstance(stored_as(t), gs.Constant) for t in heavy[0].inputs[:2])
    # Weights that another kernel dequantizes leave only scalars, such as alpha, as constants.
    if has_weights and (arrays := [each for each in kernel.constants if _fixed(each) > 1]):
        types.append(max(arrays, key=_fixed).type)
    return max((kind for kind in types if kind in _ARITHMETIC), key=_ARITHMETIC.index, default="")


def _narrowest(operands: list[KernelTensor]) -> str:
    return next((kind for kind in _ARITHMETIC if any(o.type == kind for o in operands)), "")


def _fixed(operand: KernelTensor) -> int:
    return prod(size for size in operand.dims if size >= 0)


def _read(operand: KernelTensor, written: KernelTensor, elements: float, slices: int) -> float:
    """Return the elements read of an operand, which may be a slice of merged products' result."""
    if written.dims.count(-1) == operand.dims.count(-1) and len(written.dims) >= len(operand.dims):
        return elements * min(_fixed(operand) / max(_fixed(written), 1), 1)
    return elements / slices


def _results(nodes: list[gs.Node]) -> list[gs.Tensor]:
    """Return the tensors that may leave a kernel of these nodes, the last first."""
    inside = set(nodes)
    return [
        tensor
        for node in reversed(nodes)
        for tensor in node.outputs
        if not tensor.outputs or not inside.issuperset(tensor.outputs)
    ]


def _made(operand: KernelTensor, work: Work, results: list[gs.Tensor], sizes: Sizes) -> float:
    if len(work.heavy) > 1 and len({node.inputs[0] for node in work.heavy}) == 1:
        return sum(sizes.elements(node.outputs[0]) for node in work.heavy)
    if operand.dims[-1] == 1:
        # A reduction's result, which is small.
        return min((sizes.elements(node.outputs[0]) for node in work.nodes), default=0)
    # None fits where the compiler has padded the result.
    totals = sorted(
        filter(None, map(sizes.total, results)), key=lambda n: n % (_fixed(operand) or 1) > 0
    )
    return totals[0] / sizes.inferences if totals else 0
