"""Make a model with plugins, or other ops without a CPU kernel, one that can be checked."""

import re
from collections.abc import Iterator
from pathlib import Path

import onnx
import onnx_graphsurgeon as gs
from google.protobuf.message import DecodeError

from castguard.base import dtypes
from castguard.base.errors import InputError, suggest
from castguard.base.files import require_file
from castguard.base.options import Options
from castguard.base.text import counted, listed, one_line
from castguard.base.user_code import load_function
from castguard.graph import ir, ops, plugins, walk
from castguard.graph.canonicalize import canonicalize
from castguard.runtime import stand_ins
from castguard.transforms.unfuse.rewrite import from_the_rewrite

_TYPES = r"(?:fp32|fp16|bf16)"
_LIST = rf"\[({_TYPES}(?:,{_TYPES})*)\]"
_PRECISION = re.compile(rf"([^:]+):(?:({_TYPES})|{_LIST}:{_LIST})")


def made_checkable(graph: gs.Graph, options: Options) -> gs.Graph:
    """Note a stand-in on each op that has one. Cut off the last ops if they have none.

    Raises InputError if a compute-heavy op depends on an op that nothing can compute.
    """
    nodes = stand_ins.without_kernels(graph)
    named: dict[gs.Node, stand_ins.StandIn] = {}
    for op, source in options.op_reference.items():
        named |= dict.fromkeys(_nodes_of(op, nodes, "--op-reference"), _named_stand_in(op, source))
    libraries = list(map(Path, options.custom_ops))
    for path in libraries:
        require_file(path, "custom-op library")
    for node in nodes:
        stand_in = named.get(node) or stand_ins.from_libraries(node, libraries, graph)
        ir.annotate(node, stand_in=stand_in or from_the_rewrite(node))
    for text in options.plugin_precision:
        _note_port_types(text, nodes)
    graph = _with_typed_results(graph)
    names = {node.name for node in nodes if ir.notes_of(node).stand_in is None}
    if not (unknown := [node for node in walk.all_nodes(graph) if node.name in names]):
        return graph
    tail = walk.downstream(graph, unknown)
    head = plugins.without_tail(graph, tail)
    if not head.nodes or any(map(ops.has_heavy_op, tail)):
        op = unknown[0].op
        raise InputError(
            f"ONNX Runtime has no CPU kernel for {_described(unknown)}, and the model's work "
            "depends on it, so there is no reference",
            f"Give `run` or `check` a Python function (--op-reference {op}=FILE.py:FUNCTION), a "
            f"decomposition (--op-reference {op}=FILE.onnx), or an ONNX Runtime custom-op library "
            "(--custom-ops LIBRARY). `castguard build --plugin` builds without data or a check.",
        )
    return head


def lowered_ends(graph: gs.Graph) -> dict[str, str]:
    """Return the type of each output that stands for a plugin's low-precision input."""
    if (tail := ir.notes_of(graph).tail) is None:
        return {}
    return {
        tensor.name: dtypes.name_of(dtype)
        for node in tail.nodes
        for tensor, dtype in zip(node.inputs, ir.notes_of(node).port_types[0], strict=False)
        if dtype in dtypes.LOW_PRECISION
        and tensor.dtype in dtypes.PLANNED
        and tensor not in tail.outputs
        if any(output.name == tensor.name for output in graph.outputs)
    }


def not_checked(graph: gs.Graph) -> Iterator[str]:
    """Yield warnings of the ops that the verdict leaves out."""
    by_origin: dict[str, list[gs.Node]] = {}
    for node in walk.all_nodes(graph):
        if (stand_in := ir.notes_of(node).stand_in) is not None:
            by_origin.setdefault(stand_in.origin, []).append(node)
    for origin, nodes in by_origin.items():
        yield (
            f"The kernel of {_described(nodes)} was not checked: {origin} computes it in FP32, "
            "for the reference and the simulator alike."
        )
    if (tail := ir.notes_of(graph).tail) is not None:
        nodes = stand_ins.without_kernels(tail)
        inputs = listed(tensor.name for tensor in tail.inputs if tensor.outputs)
        after = len(walk.all_nodes(tail)) - len(nodes)
        yield (
            f"Not checked: {_described(nodes)}, which has no CPU kernel"
            + (f", and {counted(after, 'node')} after it" if after else "")
            + f". The inputs are judged instead: {inputs}. "
            f"--op-reference {nodes[0].op}=FILE.py:FUNCTION would check the outputs too."
        )


def _described(nodes: list[gs.Node]) -> str:
    kinds = ", ".join(dict.fromkeys(map(walk.op_of, nodes)))
    return f"{kinds} ({listed([node.name for node in nodes], 3)})"


def _nodes_of(op: str, nodes: list[gs.Node], flag: str) -> list[gs.Node]:
    """Return those of the nodes without a kernel whose op an option names."""
    if chosen := [node for node in nodes if node.op == op]:
        return chosen
    cause = f"{flag} names {op!r}, which is no plugin or op without a CPU kernel in this model"
    known = sorted({node.op for node in nodes})
    raise InputError(cause, suggest(op, known) if known else "Leave it out.")


def _named_stand_in(op: str, source: str) -> stand_ins.StandIn:
    if source.endswith(".onnx"):
        require_file(Path(source), "decomposition")
        try:
            return stand_ins.from_model(source, onnx.load(source))
        except (DecodeError, onnx.checker.ValidationError) as error:
            cause = f"{source} is not an ONNX model ({one_line(error)})"
            raise InputError(cause, "Export it again.") from error
    if ":" not in source or not callable(function := load_function(source, "--op-reference")):
        step = f"Write it like {op}=FILE.py:FUNCTION or {op}=FILE.onnx."
        raise InputError(f"--op-reference cannot be {source!r}", step)
    return stand_ins.from_function(source, function)


def _note_port_types(text: str, nodes: list[gs.Node]) -> None:
    """Note the input and output types on the nodes that one --plugin-precision names."""
    if not (match := _PRECISION.fullmatch(text.replace(" ", ""))):
        step = "Write it like MyOp:fp16 or MyOp:[fp16,fp32]:[fp16]."
        raise InputError(f"--plugin-precision cannot be {text!r}", step)
    op, every, *lists = match.groups()
    chosen = _nodes_of(op, nodes, "--plugin-precision")
    counts = [max(len(n.inputs) for n in chosen), max(len(n.outputs) for n in chosen)]
    sides = [[every] * n if every else s.split(",") for n, s in zip(counts, lists, strict=True)]
    if list(map(len, sides)) != counts:
        has = f"{counted(counts[0], 'input')} and {counted(counts[1], 'output')}"
        raise InputError(f"--plugin-precision {text} does not fit", f"{op} has {has}.")
    for node in chosen:
        ir.annotate(node, port_types=tuple(tuple(map(dtypes.BY_NAME.get, side)) for side in sides))


def _with_typed_results(graph: gs.Graph) -> gs.Graph:
    """Give each undeclared result of a stand-in its first float input's type, as plugins do."""
    while True:
        guessed = [
            (tensor, floats[0])
            for node in walk.all_nodes(graph)
            if ir.notes_of(node).stand_in is not None
            and (floats := [t.dtype for t in node.inputs if t.dtype in dtypes.FLOATS])
            for tensor in node.outputs
            if tensor.name and tensor.dtype is None
        ]
        if not guessed:
            return graph
        for tensor, dtype in guessed:
            tensor.dtype = dtype
        graph = canonicalize(graph)
