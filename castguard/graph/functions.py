"""Inline a model's local functions."""

import graphlib
from collections.abc import Iterable, Iterator

import onnx
import onnx.inliner

from castguard.base import limits
from castguard.base.errors import GraphError


def inline_functions(model: onnx.ModelProto) -> onnx.ModelProto:
    step = "Check how its local functions call each other."
    limits.require_at_most(
        "the model expands to", _inlined_size(model), limits.MOST_NODES, "nodes", step
    )
    for function in model.functions:
        _apply_defaults_to_calls(function, model)
    try:
        inlined = onnx.inliner.inline_local_functions(model, convert_version=True)
    except (RuntimeError, onnx.checker.ValidationError) as error:
        raise GraphError(f"its local functions cannot be inlined: {error}") from error
    local = {function.domain for function in model.functions} - {""}
    local -= {node.domain for node in _every_node(inlined.graph.node)}
    kept = [entry for entry in inlined.opset_import if entry.domain not in local]
    del inlined.opset_import[:]
    inlined.opset_import.extend(kept)
    return inlined


def _inlined_size(model: onnx.ModelProto) -> int:
    def calls(nodes: Iterable[onnx.NodeProto]) -> list[tuple[str, str, str]]:
        return [(node.domain, node.op_type, node.overload) for node in _every_node(nodes)]

    bodies = {(f.domain, f.name, f.overload): calls(f.node) for f in model.functions}
    sizes: dict[tuple[str, str, str], int] = {}
    try:
        for key in graphlib.TopologicalSorter(bodies).static_order():
            sizes[key] = sum(sizes[call] for call in bodies.get(key, ())) or 1
    except graphlib.CycleError as error:
        raise GraphError(f"its local function {error.args[1][0][1]!r} calls itself") from error
    return sum(sizes.get(call, 1) for call in calls(model.graph.node))


def _apply_defaults_to_calls(function: onnx.FunctionProto, model: onnx.ModelProto) -> None:
    """Write a function's default attributes into its calls, since ONNX's inliner drops them."""
    if not function.attribute_proto:
        return
    for owner in (model.graph.node, *(other.node for other in model.functions)):
        for call in _every_node(owner):
            if (call.domain, call.op_type) == (function.domain, function.name):
                given = {attribute.name for attribute in call.attribute}
                call.attribute.extend(a for a in function.attribute_proto if a.name not in given)


def _every_node(nodes: Iterable[onnx.NodeProto]) -> Iterator[onnx.NodeProto]:
    for node in nodes:
        yield node
        for attribute in node.attribute:
            yield from _every_node(attribute.g.node)
