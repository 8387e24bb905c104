"""Observe the model's Casts, and every tensor over every sample. The graph does not change."""

from collections import Counter
from collections.abc import Iterator

import onnx_graphsurgeon as gs

from castguard.analysis.casts import cast_nodes, scan_casts
from castguard.analysis.ranges import Ranges
from castguard.base.findings import Finding
from castguard.base.text import counted
from castguard.graph import edit
from castguard.pipeline.base import Context, OwnCasts, Pass


class ScanCasts(Pass):
    """Classify the model's Casts by what their types and the proved bounds allow."""

    name = "scan-casts"
    provides = (OwnCasts,)
    only_reads = True

    def run(self, graph: gs.Graph, context: Context) -> Iterator[Finding]:
        # A later pass may edit this very graph.
        scans = scan_casts(edit.clone(graph), context.get(Ranges)) if cast_nodes(graph) else []
        context.give(OwnCasts(scans, context.own_casts.widened))
        for risk, count in Counter(scan.risk for scan in scans).most_common():
            yield Finding(f"{counted(count, 'Cast')}: {risk}.")


class MeasureRanges(Pass):
    name = "ranges"
    provides = (OwnCasts,)
    only_reads = True

    def run(self, graph: gs.Graph, context: Context) -> Iterator[Finding]:
        ranges = context.stressed_ranges(graph)
        own = context.own_casts
        if any(scan.stats is None for scan in own.scans) and not context.guards.items:
            context.give(OwnCasts(scan_casts(edit.clone(graph), ranges), own.widened))
        samples = counted(len(context.reference.samples), "sample")
        yield Finding(f"Observed {counted(len(ranges.tensors), 'tensor')} over {samples}.")
