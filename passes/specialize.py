"""Rewrite the typed graph for the runtime that it will ship on. No result changes."""

from collections.abc import Iterator
from dataclasses import dataclass

import onnx_graphsurgeon as gs

from castguard.analysis.casts import scan_casts
from castguard.analysis.ranges import Ranges
from castguard.base import dtypes
from castguard.base.findings import Finding
from castguard.graph import edit
from castguard.pipeline.base import Pass
from castguard.pipeline.context import Context
from castguard.transforms.guards import Guards
from castguard.transforms.workarounds import match_ranks_beside_transposes


@dataclass(frozen=True)
class Specialize(Pass):
    """Apply the target's workarounds and integer assertions. No node's type changes."""

    name = "specialize"
    provides = (Guards,)
    preserves = (Ranges,)
    is_listed_when_idle = False

    def run(self, graph: gs.Graph, context: Context) -> Iterator[Finding]:
        if context.options.assert_integers and context.options.overflow == "saturate":
            yield from _assert_integers(graph, context)
        for node in match_ranks_beside_transposes(graph):
            yield Finding("Its operands now have one rank, or ONNX Runtime would crash.", node.name)
        yield from context.target.legalize(graph, context.ranges(graph))


def _assert_integers(graph: gs.Graph, context: Context) -> Iterator[Finding]:
    """Make integer guards assert, since a saturated index is as wrong as a wrapped one."""
    guarded = {guard.cast for guard in context.guards.items}
    bare = context.guards.stripped(graph)
    scans = [s for s in scan_casts(bare, context.ranges(graph)) if s.node.name in guarded]
    if not (integers := [scan for scan in scans if dtypes.is_integer(scan.target)]):
        return
    floats = [scan for scan in scans if not dtypes.is_integer(scan.target)]
    first, second = Guards.insert(bare, integers, "assert"), Guards.insert(bare, floats, "saturate")
    context.give(Guards([*first.items, *second.items], first.nodes | second.nodes))
    edit.replace_contents(graph, bare)
    for guard in first.items:
        if guard.stub == "assert":
            yield Finding("ONNX Runtime now stops at a value that it cannot represent.", guard.cast)
