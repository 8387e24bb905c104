"""Classify the model's Casts by what their types and the proved bounds allow."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

import onnx_graphsurgeon as gs

from castguard.analysis.casts import cast_nodes, scan_casts
from castguard.analysis.ranges import Ranges
from castguard.base.findings import Finding
from castguard.base.text import counted
from castguard.graph import edit
from castguard.pipeline.base import Pass
from castguard.pipeline.context import Context
from castguard.pipeline.results import OwnCasts


@dataclass(frozen=True)
class ScanCasts(Pass):
    name = "scan-casts"
    provides = (OwnCasts,)
    only_reads = True

    def run(self, graph: gs.Graph, context: Context) -> Iterator[Finding]:
        # A later pass may edit this very graph.
        scans = scan_casts(edit.clone(graph), context.get(Ranges)) if cast_nodes(graph) else []
        context.give(OwnCasts(scans, context.own_casts.widened))
        for risk, count in Counter(scan.risk for scan in scans).most_common():
            yield Finding(f"{counted(count, 'Cast')}: {risk}.")
