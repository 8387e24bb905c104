"""The sections on measured tensors: errors, ranges, Casts, Q/DQ scales and kernels."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cache

import ml_dtypes
import numpy as np

from castguard.base import dtypes
from castguard.base.formats.probes import CastProbe, Distribution, ErrorColumn, Probes, ScaleFit
from castguard.base.formats.report import CastRow, Check, RangeRow, Report
from castguard.base.options import DEFAULTS
from castguard.base.text import counted, error_text, interval, listed, number, percent
from castguard.report import view
from castguard.report.view import Facts, Form, FormatLimits, Marked, Row, Style, Table, ViewSection

# The worst first.
_FITS = ("overflows", "near the limit", "underflows", "not finite in FP32", "fits")
_MASK = "saturated mask"


def heat_section(probes: Probes, forms: Form = Form.PAGE) -> ViewSection:
    """Return the error of each tensor. `forms` get the line that says what was probed."""
    errors = probes.errors
    titles: dict[str, ErrorColumn] = {}
    for column in errors.columns:
        against = "" if column.against == "reference" else f" against {column.against}"
        title = f"{f'{column.stage}, ' if column.stage else ''}{column.backend}{against}"
        # A pass may run twice.
        while title in titles:
            title += " again"
        titles[title] = column
    texts = [map(error_text, column.errors) for column in titles.values()]
    rows = [
        [tensor.name, *cells, tensor.op or "input", tensor.node or ""]
        for tensor, *cells in zip(errors.tensors, *texts, strict=True)
        if any(cells)
    ]
    heat: dict[str, Style] = dict.fromkeys(titles, "heat")
    table = Table({"Tensor": "name", **heat, "Op": "label", "Node": "name"}, rows)
    note = (
        f"Relative L2 error of each tensor on {probes.sample or 'one sample'}, in the graph's "
        "order. Exposing tensors changes fusion, so this locates a fault and decides no verdict."
    )
    if errors.exact_stages:
        note += f" Exact, and so left out: {', '.join(errors.exact_stages)}."
    parts = [counted(len(errors.tensors), "tensor"), counted(len(probes.casts), "Cast")]
    if probes.scales:
        fitting = sum(scale.fit == "fits" for scale in probes.scales)
        parts.append(f"{counted(len(probes.scales), 'Q/DQ pair')}, of which {fitting:,} fit")
    probed = view.labelled("Probed", [f"{probes.sample}: {', '.join(parts)}", *probes.notes])
    return ViewSection("Error by tensor", [table, Facts(probed, forms)], note)


def scales_section(probes: Probes) -> ViewSection:
    scales = sorted(probes.scales, key=lambda each: each.fit == "fits" and not each.shifted)
    rows = [_scale_row(each) for each in scales]
    has_fault = any(each.fit != "fits" or each.shifted for each in scales)
    note = "Whether each scale fits the values of its tensor, and whether a Cast shifts it."
    table = Table.of(rows, forms=Form.BRIEF if has_fault else Form.PAGE)
    return ViewSection("Q/DQ scales", [table], note)


def _scale_row(pair: ScaleFit) -> Row:
    worst = f" (worst of {pair.scales:,})" if pair.scales > 1 else ""
    shift = Marked(percent(pair.cast_shift), "warn" if pair.shifted else "")
    return [
        ("QuantizeLinear", "name", pair.quantize),
        ("Tensor", "name", pair.tensor),
        ("Type", "label", pair.type),
        ("Fit", "label", Marked(pair.fit, "" if pair.fit == "fits" else "warn")),
        ("Scale", "number", number(pair.scale) + worst),
        ("Representable", "number", interval(pair.representable)),
        ("Observed", "number", interval(pair.observed)),
        ("Clipped", "number", percent(pair.clipped)),
        ("Cast beside it", "name", pair.cast or ""),
        ("Shift of the scale", "number", shift),
    ]


def kernels_section(probes: Probes | None, checks: Sequence[Check]) -> ViewSection:
    summaries = probes.kernels if probes else []
    counts = [
        [summary.backend, count.provider, count.type, f"{count.count:,}"]
        for summary in summaries
        for count in summary.counts
    ]
    surprises = [
        (f"{what} on {summary.backend}", listed(nodes))
        for summary in summaries
        for what, nodes in (("In FP32", summary.widened), ("Left to the CPU", summary.elsewhere))
        if nodes
    ]
    kernels = [
        [kernel.node, check.backend, kernel.op, kernel.provider, kernel.type]
        for check in checks
        for kernel in check.kernels
    ]
    where: dict[str, Style] = {"Provider": "label", "Type": "label"}
    each_kernel: dict[str, Style] = {
        "Node or layer": "name",
        "Backend": "label",
        "Op": "label",
    }
    blocks: list[view.Block] = [
        Facts(surprises, Form.BRIEF),
        Table({"Backend": "label", **where, "Kernels": "number"}, counts),
        Table(each_kernel | where, kernels, "Each kernel"),
    ]
    return ViewSection("Kernels", blocks, "The kernels that a real backend chose, and their types.")


def ranges_section(report: Report) -> ViewSection:
    if (limits := _limits_of(report.precision)) is None:
        return ViewSection("Ranges", [])
    headroom = report.options.get("headroom", DEFAULTS.headroom)
    repairs = _repairs(report)
    ranked = []
    for name, seen in report.ranges.items():
        if isinstance(seen.maximum, int):
            continue
        largest = max(abs(seen.minimum or 0), abs(seen.maximum or 0))
        fit = _fit(seen, largest, limits, headroom)
        repair = repairs.get(name, "")
        row: Row = [
            ("Tensor", "name", name),
            ("Magnitudes", "bars", view.bars_of(seen.exponents)),
            ("Fit", "label", fit if fit == "fits" else Marked(fit, "warn")),
            ("Least", "number", number(seen.minimum)),
            ("Greatest", "number", number(seen.maximum)),
            ("Plan", "label", repair),
            ("Proved", "number", interval(seen.proved)),
        ]
        ranked.append(((_FITS.index(fit), repair == _MASK, -largest), row))
    rows = [row for _, row in sorted(ranked, key=lambda each: each[0])]
    note = (
        f"The input model's float tensors on the data, against {limits.name}'s limits "
        "and before any repair. The worst fit comes first."
    )
    return ViewSection("Ranges", [replace(Table.of(rows), limits=limits)], note)


def cast_cells(cast: CastRow) -> Row:
    """Return the cells that each table of scanned Casts begins with."""
    return [
        ("Cast", "name", cast.node),
        ("Types", "label", f"{cast.source} → {cast.target}"),
        ("Risk", "label", Marked(f"{cast.risk} (seen)", "warn") if cast.seen else cast.risk),
        ("Evidence", "label", cast.evidence),
        ("Least", "number", number(cast.minimum)),
        ("Greatest", "number", number(cast.maximum)),
        ("Suggested Clip", "number", interval(cast.threshold)),
    ]


def cast_tables(probes: Sequence[CastProbe]) -> Iterator[Table]:
    """Yield a table for each format that is the narrower side of some Cast."""
    groups = defaultdict(list)
    for probe in probes:
        known = filter(None, map(_limits_of, (probe.source, probe.target)))
        groups[min(known, key=lambda limits: limits.largest, default=None)].append(probe)
    # Floats before integers, and the narrowest first.
    for limits in sorted(groups, key=lambda g: (g.smallest == 1, g.largest) if g else (2, 0)):
        ordered = sorted(groups[limits], key=lambda p: (not _losses(p), p.source == p.target))
        rows = [_cast_row(probe, has_bars=limits is not None) for probe in ordered]
        caption = f"Values at the Casts to and from {limits.name if limits else 'other types'}"
        yield replace(Table.of(rows, caption), limits=limits)


def _cast_row(probe: CastProbe, has_bars: bool) -> Row:
    bars = view.bars_of(probe.before.exponents, probe.after.exponents) if has_bars else ""
    return [
        ("Cast", "name", probe.node),
        ("Magnitudes before and after", "bars", bars),
        ("Types", "label", f"{probe.source} → {probe.target}"),
        ("Before", "number", _extent(probe.before)),
        ("After", "number", _extent(probe.after)),
        ("Lost", "text", Marked(_losses(probe), "warn")),
    ]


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
