"""The summary's lines about DLA placement and quantization."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import TypeVar

from castguard.base.formats.dla import Dla, NodePlacement, Totals
from castguard.base.formats.quantization import Quantization, QuantizedLayer
from castguard.base.formats.report import Report
from castguard.base.text import counted, error_text, percent

Row = TypeVar("Row", NodePlacement, QuantizedLayer)

_MOST_CAUSES = 6


def target_lines(report: Report) -> Iterator[tuple[str, str]]:
    """Each line's label and text. An empty label continues the line before."""
    if report.quantization is not None:
        yield from _quantization_lines(report.quantization)
    if report.dla is not None:
        yield from _dla_lines(report.dla)


def by_cause(rows: Iterable[Row]) -> list[tuple[str, list[Row]]]:
    """The rows of each reason, the commonest first."""
    groups = defaultdict(list)
    for row in rows:
        groups[row.reason].append(row)
    return sorted(groups.items(), key=lambda group: -len(group[1]))


def _cause_lines(rows: Iterable[Row]) -> Iterator[tuple[str, str]]:
    causes = by_cause(rows)
    for reason, members in causes[:_MOST_CAUSES]:
        first = members[0]
        example = f"{first.node!r}" + (f": {first.evidence}" if first.evidence else "")
        yield "", f"{len(members):>5} {reason} ({'e.g. ' if len(members) > 1 else ''}{example})"
    if len(causes) > _MOST_CAUSES:
        yield "", f"      and {counted(len(causes) - _MOST_CAUSES, 'more cause')} in the report"


def _quantization_lines(result: Quantization) -> Iterator[tuple[str, str]]:
    left = [layer for layer in result.layers if not layer.quantized]
    parts = [
        f"{len(result.layers) - len(left)} of {counted(len(result.layers), 'heavy layer')} "
        f"in {result.format.upper()}",
        f"{percent(result.quantized_share or 0)} of FLOPs",
        counted(result.pairs, "Q/DQ pair"),
        f"{result.quantizer}, {result.calibration}",
    ]
    if result.trials:
        parts.append(f"error {error_text(result.full_error)} before layers were taken out")
    yield "Quantized", "; ".join(parts)
    yield from _cause_lines(left)
    for name, share in result.top1_agreement.items():
        yield "Top-1", f"{name!r} agrees with FP32 on {percent(share)} of {result.top1_data}"


def _totals_text(totals: Totals) -> str:
    parts = [
        f"{counted(totals.dla_nodes, 'node')} on the DLA, {totals.gpu_nodes:,} off it, "
        f"{totals.unknown_nodes:,} unknown",
        f"{counted(totals.loadables, 'loadable')}, {counted(totals.transitions, 'transition')}",
    ]
    if totals.dla_share is not None:
        unknown = f", {percent(totals.unknown_share)} unknown" if totals.unknown_share else ""
        parts.append(f"{percent(totals.dla_share)} of FLOPs on the DLA{unknown}")
    return "; ".join(parts)


def _dla_lines(dla: Dla) -> Iterator[tuple[str, str]]:
    shapes = ",".join(f"{name}:{'x'.join(map(str, dims))}" for name, dims in dla.shapes.items())
    fallback = "with" if dla.gpu_fallback else "without"
    yield "DLA", f"{dla.target}, core {dla.core}, {fallback} GPU fallback; {shapes}"
    yield "Predicted", _totals_text(dla.totals)
    if dla.without_policy is not None:
        other = _totals_text(dla.without_policy) if dla.policy_changes else "the same plan"
        yield "Compared", f"without the DLA policy: {other}"
    off = "On the GPU" if dla.gpu_fallback else "Cannot run"
    for device, label in (("GPU", off), ("unknown", "Unknown")):
        if rows := [row for row in dla.nodes if row.device == device]:
            yield label, counted(len(rows), "node")
            yield from _cause_lines(rows)
    if dla.engine_differences is None:
        yield "Engine", "none was built on a DLA, so the placement is only a prediction"
    else:
        differences = dla.engine_differences
        yield "Engine", f"{counted(len(differences), 'difference')} from the prediction"
        yield from (("", f"      {text}") for text in differences[:_MOST_CAUSES])
