"""What the probes measured, in the reports of `run` and `check`."""

from collections.abc import Sequence

from castguard.base.formats.probes import ErrorColumn, Probes
from castguard.base.formats.report import Check
from castguard.base.text import counted, error_text, interval, listed, number, percent
from castguard.report.view import (
    Cell,
    Facts,
    Form,
    Marked,
    Style,
    Table,
    ViewSection,
    labelled,
    section,
    styled,
)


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
    columns: dict[str, Style] = {
        "Tensor": "name",
        **styled("heat", *titles),
        "Op": "label",
        "Node": "name",
    }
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
    probed = labelled("Probed", [f"{probes.sample}: {', '.join(parts)}", *probes.notes])
    return section("Error by tensor", note, Table(columns, rows), Facts(probed, forms))


def scales_section(probes: Probes) -> ViewSection:
    scales = sorted(probes.scales, key=lambda each: each.fit == "fits" and not each.shifted)
    rows: list[list[Cell]] = [
        [
            each.quantize,
            each.tensor,
            each.type,
            Marked(each.fit, "" if each.fit == "fits" else "warn"),
            number(each.scale) + (f" (worst of {each.scales:,})" if each.scales > 1 else ""),
            interval(each.representable),
            interval(each.observed),
            percent(each.clipped),
            each.cast or "",
            Marked(percent(each.cast_shift), "warn" if each.shifted else ""),
        ]
        for each in scales
    ]
    columns: dict[str, Style] = {
        **styled("name", "QuantizeLinear", "Tensor"),
        **styled("label", "Type", "Fit"),
        **styled("number", "Scale", "Representable", "Observed", "Clipped"),
        "Cast beside it": "name",
        "Shift of the scale": "number",
    }
    has_fault = any(each.fit != "fits" or each.shifted for each in scales)
    note = "Whether each scale fits the values of its tensor, and whether a Cast shifts it."
    table = Table(columns, rows, forms=Form.BRIEF if has_fault else Form.PAGE)
    return section("Q/DQ scales", note, table)


def kernels_section(probes: Probes | None, checks: Sequence[Check]) -> ViewSection:
    summaries = probes.kernels if probes else []
    counts = [
        [summary.backend, count.provider, count.type, f"{count.count:,}"]
        for summary in summaries
        for count in summary.counts
    ]
    surprises = [
        (f"{summary.backend} {what}", listed(nodes))
        for summary in summaries
        for what, nodes in (("ran in FP32", summary.widened), ("ran on the CPU", summary.elsewhere))
        if nodes
    ]
    kernels = [
        [kernel.node, check.backend, kernel.op, kernel.provider, kernel.type]
        for check in checks
        for kernel in check.kernels
    ]
    return section(
        "Kernels",
        "What really ran, and in which type.",
        Facts(surprises, Form.BRIEF),
        Table(styled("label", "Backend", "Provider", "Type") | {"Kernels": "number"}, counts),
        Table(
            styled("name", "Node or layer") | styled("label", "Backend", "Op", "Provider", "Type"),
            kernels,
            "Each kernel",
        ),
    )
