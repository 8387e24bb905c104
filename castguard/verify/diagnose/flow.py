"""How values enter and leave the bodies of If, Loop and Scan, and where in them a node is."""

import onnx_graphsurgeon as gs

from castguard.graph import walk
from castguard.graph.control_flow import BRANCHES, loop_of, value_sources
from castguard.runtime.stepper import IterationPath


def control_sources(graph: gs.Graph) -> dict[str, list[str]]:
    """For each input of a body and each output of its node, the tensors that decide its value."""
    sources: dict[gs.Tensor, list[gs.Tensor]] = {}
    for node in walk.all_nodes(graph):
        if (loop := loop_of(node)) is None and walk.op_of(node) != "If":
            continue
        sources |= value_sources(node)
        for output in node.outputs:
            sources[output] = [*(loop.controls if loop else node.inputs), *sources[output]]
        if loop:
            # After no iteration at all, the result is the initial value.
            for final, initial in zip(node.outputs, loop.initial, strict=False):
                sources[final].append(initial)
    return {tensor.name: [t.name for t in found] for tensor, found in sources.items()}


def owners_of(graph: gs.Graph, around: tuple[gs.Node, ...] = ()) -> dict[str, tuple[gs.Node, ...]]:
    """For each variable, the nodes whose bodies hold it, outermost first."""
    owners = dict.fromkeys((tensor.name for tensor in graph.inputs), around)
    for node in graph.nodes:
        owners |= dict.fromkeys((tensor.name for tensor in node.outputs), around)
        for body in walk.bodies(node):
            owners |= owners_of(body, (*around, node))
    return owners


def describe_place(owners: tuple[gs.Node, ...], iterations: IterationPath) -> list[str]:
    return [
        f"{node.op} {node.name!r}, {BRANCHES[index] if node.op == 'If' else f'iteration {index}'}"
        for node, index in zip(owners, iterations, strict=False)
    ]
