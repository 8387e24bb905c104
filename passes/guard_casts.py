"""Repair the model's own Casts where they overflow, and guard them where they might."""

from collections.abc import Iterator

import onnx_graphsurgeon as gs

from castguard.analysis.casts import CastScan, Risk, cast_nodes, scan_casts
from castguard.analysis.ranges import Ranges
from castguard.base import dtypes
from castguard.base.findings import Finding
from castguard.base.text import number
from castguard.graph import edit, retype
from castguard.pipeline.base import Context, OwnCasts, Pass
from castguard.transforms.guards import Guards


class GuardCasts(Pass):
    """Widen or guard each Cast that can overflow.

    1. A Cast to FP16 or BF16 that overflows, underflows or lacks headroom goes to FP32, with
       the low-precision nodes that it feeds.
    2. An integer Cast that --widen names goes to 64 bits, with the arithmetic that it feeds.
    3. Each narrowing Cast that is left, and is neither proved safe nor far inside its range, gets
       a Clip and an overflow stub.
    """

    name = "guard-casts"
    provides = (OwnCasts, Guards)
    preserves = (Ranges,)

    def run(self, graph: gs.Graph, context: Context) -> Iterator[Finding]:
        ranges = context.stressed_ranges(graph)
        before = context.guards.stripped(graph)
        own = scan_casts(before, ranges)
        trusted, wrapping = context.reference.trusted_casts, context.reference.wrapping_casts
        scans = [scan for scan in own if scan.node.name not in trusted]
        floats = [scan for scan in scans if _lacks_headroom(scan, context.options.headroom)]
        integers = [scan for scan in scans if scan.node.name in wrapping]
        yield from map(_widening, (*floats, *integers))
        if context.guards.items:
            edit.replace_contents(graph, edit.clone(before))
        if floats or integers:
            _widen(graph, *({scan.node.name for scan in each} for each in (floats, integers)))
            ranges.follow(before, graph)
        widened = {scan.node.name for scan in (*floats, *integers)}
        context.give(OwnCasts(own, context.own_casts.widened | widened))
        guards, risky = context.guard_policy.apply(graph, ranges)
        context.give(guards)
        clipped = {guard.cast for guard in guards.items}
        for scan in risky:
            yield _guarding(scan, scan.node.name in clipped)


def _lacks_headroom(scan: CastScan, headroom: float) -> bool:
    if scan.target not in dtypes.LOW_PRECISION or scan.stats is None or not scan.stats.count:
        return False
    is_lossy = Risk.UNDERFLOW in scan.seen or Risk.LOST_RESOLUTION in scan.seen
    return is_lossy or (scan.can_overflow and not scan.has_room(headroom))


def _widen(graph: gs.Graph, floats: set[str], integers: set[str]) -> None:
    interface = retype.interface_types(graph)
    for node in cast_nodes(graph):
        if node.name in floats and node.outputs[0].dtype in dtypes.LOW_PRECISION:
            retype.set_float_type(retype.low_precision_region(node.outputs[0]), dtypes.FP32)
    retype.widen_integer_casts(graph, integers)
    retype.set_interface_types(graph, interface)


def _widening(scan: CastScan) -> Finding:
    if scan.marks_the_end:
        return Finding('Widened, so that its INT64_MAX still means "to the end".', scan.node.name)
    if scan.is_integer_to_integer:
        return Finding(f"Widened to 64 bits; it meets {scan.values_text}.", scan.node.name)
    fault = f"has {scan.seen[0]}" if scan.seen else "has too little headroom"
    target = dtypes.name_of(scan.target)
    message = f"The Cast to {target} {fault} (it meets {scan.values_text}), so it was widened."
    return Finding(message, scan.node.name, "warning" if scan.seen else "info")


def _guarding(scan: CastScan, is_clipped: bool) -> Finding:
    assert scan.threshold is not None and scan.target is not None
    low, high = map(number, scan.threshold)
    action = f"{'Added' if is_clipped else 'Suggested'} a Clip to [{low}, {high}]"
    if not scan.overflows and Risk.NAN_TO_INTEGER not in scan.seen:
        return Finding(f"{action}; it meets {scan.values_text}.", scan.node.name)
    message = (
        f"{dtypes.name_of(scan.target)} cannot represent its values (it meets {scan.values_text})."
    )
    # An Inf that a later Where discards, as in log(0) of a position, is common and harmless.
    is_serious = not scan.has_room(1)
    return Finding(f"{message} {action}.", scan.node.name, "warning" if is_serious else "info")
