"""Tables of magnitudes, drawn against a format's limits."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import cache

import ml_dtypes
import numpy as np

from castguard.base import dtypes
from castguard.base.formats.probes import CastProbe, Distribution
from castguard.base.formats.report import RangeRow, Report
from castguard.base.options import DEFAULTS
from castguard.base.text import interval, number
from castguard.report.view import (
    Cell,
    FormatLimits,
    Marked,
    Style,
    Table,
    ViewSection,
    bars_of,
    section,
    styled,
)

# The worst first.
_FITS = ("overflows", "near the limit", "underflows", "not finite in FP32", "fits")
_MASK = "saturated mask"


def ranges_section(report: Report) -> ViewSection:
    if (limits := _limits_of(report.precision)) is None:
        return section("Ranges", "")
    headroom = report.options.get("headroom", DEFAULTS.headroom)
    repairs = _repairs(report)
    ranked = []
    for name, seen in report.ranges.items():
        if isinstance(seen.maximum, int):
            continue
        largest = max(abs(seen.minimum or 0), abs(seen.maximum or 0))
        fit = _fit(seen, largest, limits, headroom)
        repair = repairs.get(name, "")
        row: list[Cell] = [
            name,
            bars_of(seen.exponents),
            fit if fit == "fits" else Marked(fit, "warn"),
            number(seen.minimum),
            number(seen.maximum),
            repair,
            interval(seen.proved),
        ]
        ranked.append(((_FITS.index(fit), repair == _MASK, -largest), row))
    columns: dict[str, Style] = {
        "Tensor": "name",
        "Magnitudes": "bars",
        "Fit": "label",
        **styled("number", "Least", "Greatest"),
        "Plan": "label",
        "Proved": "number",
    }
    rows = [row for _, row in sorted(ranked, key=lambda each: each[0])]
    note = (
        f"The input model's float tensors on the data, against {limits.name}'s limits "
        "and before any repair. The worst fit comes first."
    )
    return section("Ranges", note, Table(columns, rows, limits=limits))


def cast_tables(probes: Sequence[CastProbe]) -> Iterator[Table]:
    """Yield a table for each format that is the narrower side of some Cast."""
    groups = defaultdict(list)
    for probe in probes:
        known = filter(None, map(_limits_of, (probe.source, probe.target)))
        groups[min(known, key=lambda limits: limits.largest, default=None)].append(probe)
    columns: dict[str, Style] = {
        "Cast": "name",
        "Magnitudes before and after": "bars",
        **styled("label", "Types"),
        **styled("number", "Before", "After"),
        "Lost": "text",
    }
    # Floats before integers, and the narrowest first.
    for limits in sorted(groups, key=lambda g: (g.smallest == 1, g.largest) if g else (2, 0)):
        rows: list[list[Cell]] = [
            [
                probe.node,
                bars_of(probe.before.exponents, probe.after.exponents) if limits else "",
                f"{probe.source} → {probe.target}",
                _extent(probe.before),
                _extent(probe.after),
                Marked(_losses(probe), "warn"),
            ]
            for probe in sorted(
                groups[limits], key=lambda p: (not _losses(p), p.source == p.target)
            )
        ]
        caption = f"Values at the Casts to and from {limits.name if limits else 'other types'}"
        yield Table(columns, rows, caption, limits=limits)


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
    return FormatLimits(
        name.upper(), smallest, dtypes.smallest_normal(dtype), dtypes.limits(dtype)[1]
    )


def _fit(seen: RangeRow, largest: float, limits: FormatLimits, headroom: float) -> str:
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
