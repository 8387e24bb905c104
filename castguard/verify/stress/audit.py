"""The variants, for graphs that castguard did not make and does not change."""

import copy
from collections.abc import Iterator

import onnx_graphsurgeon as gs

from castguard.analysis.casts import scan_casts
from castguard.analysis.ranges import Ranges, measure
from castguard.analysis.stress.runner import run_stress_test
from castguard.base import dtypes
from castguard.base.options import Options
from castguard.base.text import number
from castguard.data.samples import Samples
from castguard.graph import ops, walk
from castguard.transforms.masks import find_masks
from castguard.verify.stress.coverage import Coverage
from castguard.verify.stress.judge import Judge, low_precision_tensors


def coverage_of(
    candidate: gs.Graph, fp32: gs.Graph, samples: Samples, known: Ranges | None, options: Options
) -> Coverage:
    """How far `candidate` holds. `known` are the ranges of `fp32`, whose names it may share."""
    ranges = measure(fp32, [samples]) if known is None else copy.copy(known)
    found = run_stress_test(fp32, samples, ranges, options)
    for cast in filter(ops.is_float_cast, walk.all_nodes(candidate)):
        ends = cast.inputs[0].name, cast.outputs[0].name
        for name, other in (ends, ends[::-1]):
            if other in ranges.tensors:
                ranges.tensors.setdefault(name, ranges.tensors[other])
    masks = find_masks(fp32, ranges, dtypes.FP16, dtypes.limits(dtypes.FP16)[1]).tensors
    judge = Judge(found, fp32, candidate)
    errors = judge.errors(candidate, found.trials)
    return Coverage(
        found, ranges, low_precision_tensors(candidate), masks, options.headroom, judge, errors
    )


def cast_warnings(
    graph: gs.Graph, fp32: gs.Graph, samples: Samples, known: Ranges, options: Options
) -> Iterator[str]:
    """One for each Cast of `graph` that holds the samples, but not a variant of them."""
    run_stress_test(fp32, samples, ranges := copy.copy(known), options)
    for scan in scan_casts(graph, ranges):
        if scan.seen or not scan.possible or scan.stats is None or scan.target is None:
            continue
        low, high = dtypes.limits(scan.target)
        floor = dtypes.smallest_normal(scan.target) if scan.target in dtypes.LOW_PRECISION else 0
        for extent in (each for each in scan.stats.stress_ranges if each.kind != "extreme"):
            vanishes = scan.stats.scaled_down_rms and 0 < extent.magnitude < floor
            if vanishes or (scan.can_overflow and (extent.low < low or extent.high > high)):
                values = f"{number(extent.low)} to {number(extent.high)}"
                yield (
                    f"On {extent.label}, the Cast {scan.node.name!r} meets {values}, "
                    f"which {dtypes.name_of(scan.target).upper()} does not hold."
                )
                break
