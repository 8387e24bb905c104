"""From a plan to the graph that ships: lowered, tidied and guarded."""

from dataclasses import dataclass

import onnx_graphsurgeon as gs

from castguard.analysis.casts import CastScan
from castguard.analysis.ranges import Ranges
from castguard.guards.guards import Guards
from castguard.pipeline.context import Context
from castguard.precision.flatten import Flat
from castguard.precision.lowering import Converter, lower_plan
from castguard.precision.plan import Plan
from castguard.precision.tidy import fold_casts_into_sources


@dataclass(frozen=True)
class Finished:
    graph: gs.Graph
    guards: Guards
    # The Casts that need a guard, whether or not --overflow lets them have one.
    risky_casts: list[CastScan]
    saturated_masks: list[str]


def finish(
    flat: Flat, plan: Plan, converter: Converter, ranges: Ranges, context: Context
) -> Finished:
    graph, saturated = lower_plan(flat, plan, converter)
    ranges.follow(flat.graph, graph)
    guards, risky = context.guard(graph, ranges)
    fold_casts_into_sources(graph)
    return Finished(graph, guards, risky, saturated)
