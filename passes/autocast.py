"""Write a plan without Q/DQ pairs into the graph."""

from collections.abc import Iterator
from dataclasses import dataclass

import onnx_graphsurgeon as gs

from castguard.analysis.ranges import Ranges
from castguard.base.findings import Finding
from castguard.base.options import Options
from castguard.pipeline.base import Pass
from castguard.pipeline.context import Context, Lowered, Planned
from castguard.pipeline.lowering import write_plan
from castguard.transforms.guards import Guards


@dataclass(frozen=True)
class AutoCast(Pass):
    name = "autocast"
    requires = (Planned,)
    provides = (Lowered, Guards)
    preserves = (Ranges,)

    def applies_to(self, options: Options) -> bool:
        return options.quantize is None

    def run(self, graph: gs.Graph, context: Context) -> Iterator[Finding]:
        return write_plan(graph, context)
