"""The sections on measured tensors: errors, ranges, Casts, Q/DQ scales and kernels."""

from collections import defaultdict
from collections.abc import Sequence
from functools import cache
from operator import itemgetter
from typing import TypeVar

import ml_dtypes
import numpy as np

from castguard.base import dtypes
from castguard.base.formats.probes import CastProbe, Distribution, Probes, ScaleFit
from castguard.base.formats.report import CastRow, Check, RangeRow, Report
from castguard.base.options import DEFAULTS
from castguard.base.text import counted, error_text, interval, listed, number, percent
from castguard.report.view import Form, FormatLimits, Table, View, ViewSection, bars_of, warned

Cast = TypeVar("Cast", bound=CastRow)

# The worst first.
_FITS = ("overflows", "near the limit", "underflows", "not finite in FP32", "fits")
_MASK = "saturated mask"


def add_heat_map(view: View, probes: Probes, forms: Form = Form.PAGE) -> None:
    """Add the error of each tensor. `forms` get the line that says what was probed."""
    errors = probes.errors
    note = (
        f"Relative L2 error of each tensor on {probes.sample or 'one sample'}, in the graph's "
        "order. Exposing tensors changes fusion, so this locates a fault and decides no verdict."
    )
    if errors.exact_stages:
        note += f" Exact, and so left out: {', '.join(errors.exact_stages)}."
    section = view.section("Error by tensor", note)
    table = section.table(errors.tensors)
    table.column("Tensor", "name", lambda tensor: tensor.name)
    for column in errors.columns:
        against = "" if column.against == "reference" else f" against {column.against}"
        title = f"{f'{column.stage}, ' if column.stage else ''}{column.backend}{against}"
        # A pass may run twice.
        while any(title == other for other, *_ in table.columns):
            title += " again"
        table.columns.append((title, "heat", list(map(error_text, column.errors))))
    table.column("Op", "label", lambda tensor: tensor.op or "input")
    table.column("Node", "name", lambda tensor: tensor.node)
    counts = f"{counted(len(errors.tensors), 'tensor')}, {counted(len(probes.casts), 'Cast')}"
    if probes.scales:
        fitting = sum(scale.fit == "fits" for scale in probes.scales)
        counts += f", {counted(len(probes.scales), 'Q/DQ pair')}, of which {fitting:,} fit"
    section.facts(forms).add("Probed", f"{probes.sample}: {counts}", *probes.notes)


def add_scales(view: View, probes: Probes) -> None:
    def is_sound(pair: ScaleFit) -> bool:
        return pair.fit == "fits" and not pair.shifted

    def scale_text(pair: ScaleFit) -> str:
        return number(pair.scale) + (f" (worst of {pair.scales:,})" if pair.scales > 1 else "")

    note = "Whether each scale fits the values of its tensor, and whether a Cast shifts it."
    table = view.section("Q/DQ scales", note).table(sorted(probes.scales, key=is_sound))
    table.forms = Form.PAGE if all(map(is_sound, probes.scales)) else Form.BRIEF
    table.column("QuantizeLinear", "name", lambda pair: pair.quantize)
    table.column("Tensor", "name", lambda pair: pair.tensor)
    table.column("Type", "label", lambda pair: pair.type)
    table.column("Fit", "label", lambda pair: warned(pair.fit, pair.fit != "fits"))
    table.column("Scale", "number", scale_text)
    table.column("Representable", "number", lambda pair: interval(pair.representable))
    table.column("Observed", "number", lambda pair: interval(pair.observed))
    table.column("Clipped", "number", lambda pair: percent(pair.clipped))
    table.column("Cast beside it", "name", lambda pair: pair.cast)
    table.column("Shift of the scale", "number", lambda p: warned(percent(p.cast_shift), p.shifted))


def add_kernels(view: View, probes: Probes | None, checks: Sequence[Check]) -> None:
    section = view.section("Kernels", "The kernels that a real backend chose, and their types.")
    summaries, facts = probes.kernels if probes else [], section.facts(Form.BRIEF)
    for summary in summaries:
        facts.add(f"In FP32 on {summary.backend}", listed(summary.widened))
        facts.add(f"Left to the CPU on {summary.backend}", listed(summary.elsewhere))
    counts = section.table([(each.backend, count) for each in summaries for count in each.counts])
    counts.column("Backend", "label", itemgetter(0))
    counts.column("Provider", "label", lambda pair: pair[1].provider)
    counts.column("Type", "label", lambda pair: pair[1].type)
    counts.column("Kernels", "number", lambda pair: f"{pair[1].count:,}")
    table = section.table([(c.backend, row) for c in checks for row in c.kernels], "Each kernel")
    table.column("Node or layer", "name", lambda pair: pair[1].node)
    table.column("Backend", "label", itemgetter(0))
    table.column("Op", "label", lambda pair: pair[1].op)
    table.column("Provider", "label", lambda pair: pair[1].provider)
    table.column("Type", "label", lambda pair: pair[1].type)


def add_ranges(view: View, report: Report) -> None:
    if (limits := _limits_of(report.precision)) is None:
        return
    headroom, repairs = report.options.get("headroom", DEFAULTS.headroom), _repairs(report)
    seen = {name: row for name, row in report.ranges.items() if not isinstance(row.maximum, int)}
    fits = {name: _fit(row, limits, headroom) for name, row in seen.items()}
    names = sorted(
        seen, key=lambda n: (_FITS.index(fits[n]), repairs.get(n) == _MASK, -_largest(seen[n]))
    )
    note = (
        f"The input model's float tensors on the data, against {limits.name}'s limits "
        "and before any repair. The worst fit comes first."
    )
    table = view.section("Ranges", note).table(names)
    table.limits = limits
    table.column("Tensor", "name", lambda name: name)
    table.column("Magnitudes", "bars", lambda name: bars_of(seen[name].exponents))
    table.column("Fit", "label", lambda name: warned(fits[name], fits[name] != "fits"))
    table.column("Least", "number", lambda name: number(seen[name].minimum))
    table.column("Greatest", "number", lambda name: number(seen[name].maximum))
    table.column("Plan", "label", repairs.get)
    table.column("Proved", "number", lambda name: interval(seen[name].proved))


def add_scanned_casts(section: ViewSection, casts: Sequence[Cast], caption: str) -> Table[Cast]:
    """Add a table with the columns that `run` and `scan` both have for Casts."""
    table = section.table(casts, caption)
    table.column("Cast", "name", lambda cast: cast.node)
    table.column("Types", "label", lambda cast: f"{cast.source} → {cast.target}")
    table.column("Risk", "label", lambda c: warned(f"{c.risk} (seen)") if c.seen else c.risk)
    table.column("Evidence", "label", lambda cast: cast.evidence)
    table.column("Least", "number", lambda cast: number(cast.minimum))
    table.column("Greatest", "number", lambda cast: number(cast.maximum))
    table.column("Suggested Clip", "number", lambda cast: interval(cast.threshold))
    return table


def add_cast_values(section: ViewSection, probes: Sequence[CastProbe]) -> None:
    """Add a table for each format that is the narrower side of some Cast."""
    groups = defaultdict(list)
    for probe in sorted(
        probes, key=lambda probe: (not _losses(probe), probe.source == probe.target)
    ):
        known = filter(None, map(_limits_of, (probe.source, probe.target)))
        groups[min(known, key=lambda limits: limits.largest, default=None)].append(probe)
    # Floats before integers, and the narrowest first.
    for limits in sorted(groups, key=lambda g: (g.smallest == 1, g.largest) if g else (2, 0)):
        caption = f"Values at the Casts to and from {limits.name if limits else 'other types'}"
        table = section.table(groups[limits], caption)
        table.limits = limits
        table.column("Cast", "name", lambda probe: probe.node)
        if limits is not None:
            title = "Magnitudes before and after"
            table.column(title, "bars", lambda p: bars_of(p.before.exponents, p.after.exponents))
        table.column("Types", "label", lambda probe: f"{probe.source} → {probe.target}")
        table.column("Before", "number", lambda probe: _extent(probe.before))
        table.column("After", "number", lambda probe: _extent(probe.after))
        table.column("Lost", "text", lambda probe: warned(_losses(probe)))


def _repairs(report: Report) -> dict[str, str]:
    """Return, by tensor, what the plan does besides lowering: FP32, a scale or a finite mask."""
    if (plan := report.plan) is None:
        return {}
    kept = plan.nodes.keys() - plan.low_precision_nodes
    # Only the probes record which node makes a tensor.
    tensors = report.probes.errors.tensors if report.probes else []
    repairs = {tensor.name: "FP32" for tensor in tensors if tensor.node in kept}
    for name, exponent in plan.scales.items():
        repairs[name] = ", ".join(filter(None, (f"×2^{exponent}", repairs.get(name))))
    return repairs | dict.fromkeys(plan.masks, _MASK)


@cache
def _limits_of(name: str) -> FormatLimits | None:
    try:
        dtype = dtypes.BY_NAME[name] if name in dtypes.BY_NAME else np.dtype(name)
    except (TypeError, ValueError):
        return None
    if dtypes.is_integer(dtype):
        return FormatLimits(name.upper(), 1, 1, dtypes.limits(dtype)[1])
    if not dtypes.is_float(dtype):
        return None
    smallest = float(ml_dtypes.finfo(dtype).smallest_subnormal)
    normal, largest = dtypes.smallest_normal(dtype), dtypes.limits(dtype)[1]
    return FormatLimits(name.upper(), smallest, normal, largest)


def _largest(seen: RangeRow) -> float:
    return max(abs(seen.minimum or 0), abs(seen.maximum or 0))


def _fit(seen: RangeRow, limits: FormatLimits, headroom: float) -> str:
    largest = _largest(seen)
    tests = (
        largest > limits.largest,
        largest * headroom > limits.largest,
        0 < largest < limits.smallest_normal,
        seen.nans or seen.infs,
        True,
    )
    return next(fit for fit, is_so in zip(_FITS, tests, strict=True) if is_so)


def _extent(values: Distribution) -> str:
    if values.minimum is None or values.maximum is None:
        return "no finite value"
    return interval((values.minimum, values.maximum))


def _losses(probe: CastProbe) -> str:
    before, after = probe.before, probe.after
    # Dropping a fraction is what a Cast to an integer is for.
    gains = {
        "Inf": after.infs - before.infs,
        "NaN": after.nans - before.nans,
        "zero": 0 if "int" in probe.target else after.zeros - before.zeros,
    }
    return ", ".join(f"{count:,} turned {kind}" for kind, count in gains.items() if count > 0)
