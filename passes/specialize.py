"""Rewrite the typed graph for the runtime that it will ship on. No result changes."""

from collections.abc import Iterator

import onnx_graphsurgeon as gs

from castguard.analysis.ranges import Ranges
from castguard.base.findings import Finding
from castguard.pipeline.base import Context, Pass
from castguard.transforms.workarounds import separate_transposes


class Specialize(Pass):
    """Apply the target's workarounds. No node's type changes."""

    name = "specialize"
    preserves = (Ranges,)
    is_listed_when_idle = False

    def run(self, graph: gs.Graph, context: Context) -> Iterator[Finding]:
        for node in separate_transposes(graph):
            yield Finding("It is now apart from its Transpose, or ONNX Runtime crashes.", node.name)
        yield from context.target.legalize(graph, context.ranges(graph))
