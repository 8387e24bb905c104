"""Gather what a run learned into the rows of its report."""

import dataclasses
import math
import os
import re
from collections.abc import Mapping
from importlib import metadata
from typing import Any

import onnx
import onnx_graphsurgeon as gs

from castguard.analysis.bounds import Bounds
from castguard.analysis.casts import CastScan, cast_nodes, scan_casts
from castguard.analysis.ranges import Ranges
from castguard.base import dtypes
from castguard.base.formats import report as schema
from castguard.base.formats.report import Report
from castguard.base.formats.target import Dla, Quantization
from castguard.base.options import Options
from castguard.base.text import listed, outward, rounded
from castguard.data.samples import Samples
from castguard.graph import plugins, walk
from castguard.graph.canonicalize import optional_inputs
from castguard.graph.model_file import ModelFile
from castguard.graph.products import fused_operands
from castguard.pipeline.base import Context, Lowered, Scales
from castguard.verify.checks import verdict_of_stages


def model_row(graph: gs.Graph, path: str | None, size: int) -> schema.ModelRow:
    graph = plugins.as_shipped(graph)
    nodes, casts = len(walk.all_nodes(graph)), len(cast_nodes(graph))
    return schema.ModelRow(path=path, bytes=size, opset=graph.opset, nodes=nodes, casts=casts)


def source_row(model: ModelFile) -> schema.ModelRow:
    return model_row(model.graph, str(model.path), model.size)


def assemble(
    source: ModelFile,
    graph: gs.Graph,
    stages: list[schema.Stage],
    context: Context,
    output: schema.ModelRow | None,
) -> Report:
    """Return the report of a run that turned `source` into `graph`."""
    original, reference, ranges = source.graph, context.reference, context.get(Ranges)
    lowered, planned = context.get(Lowered), context.planned
    passed, verdict = verdict_of_stages(stages)
    errors = [check.error for check in schema.last_checks(stages) if check.error is not None]
    warnings = []
    if names := listed(optional_inputs(original), 3):
        warnings.append(f"Inputs with defaults that the data does not feed are constants: {names}.")
    found = [
        finding.message if finding.node is None else f"{finding.node!r}: {finding.message}"
        for stage in stages
        for finding in stage.findings
        if finding.severity == "warning"
    ]
    return Report(
        passed=passed,
        verdict=verdict,
        error=max(errors, default=None),
        precision=context.options.precision,
        low_precision_share=low_precision_share_of(graph, ranges),
        warnings=list(dict.fromkeys([*warnings, *reference.warnings, *found])),
        input=source_row(source),
        output=output,
        data=data_row(reference.samples, reference.other_data),
        reference_differences=reference.differences,
        conversion=lowered.conversion if lowered else None,
        dla=context.get(Dla) or (planned.dla if planned else None),
        quantization=context.get(Quantization),
        fit=context.get(schema.Fit),
        stages=stages,
        casts=_cast_rows(original, graph, context),
        guards=[
            schema.GuardRow.model_validate(guard, from_attributes=True)
            for guard in context.guards.items
        ],
        flag_output=context.guards.flag_output,
        plan=planned.plan if planned else None,
        autocast_exclusions=_autocast_exclusions(original, context),
        ranges=_range_rows(original, ranges) if ranges else {},
        options={name: _plain(getattr(context.options, name)) for name in Options.declared},
        versions=tool_versions(context.evaluator.backends.versions),
    )


def data_row(samples: Samples, also: list[str]) -> schema.DataRow:
    about, count = samples.description, len(samples)
    return schema.DataRow(description=about, samples=count, random=samples.is_random, also=also)


def tool_versions(others: Mapping[str, str]) -> dict[str, str]:
    return {"castguard": metadata.version("castguard"), "onnx": onnx.__version__, **others}


def low_precision_share_of(graph: gs.Graph, ranges: Ranges | None) -> float | None:
    """Return the share of the compute-heavy ops' FLOPs that has low-precision operands."""
    if ranges is None or not (total := sum(ranges.flops.values())):
        return None
    heavy = (node for node in walk.all_nodes(graph) if node.name in ranges.flops)
    lowered = {node.name for node in heavy if fused_operands(node)[0].dtype in dtypes.LOW_PRECISION}
    return sum(ranges.flops[name] for name in lowered) / total


def _cast_rows(original: gs.Graph, graph: gs.Graph, context: Context) -> list[schema.CastRow]:
    own = {node.name for node in cast_nodes(original)}
    unguarded = context.guards.stripped(graph) if context.guards.items else graph
    final = scan_casts(unguarded, context.get(Ranges))
    remaining = {scan.node.name for scan in final}
    actions = {
        **dict.fromkeys(own - remaining, "removed"),
        **dict.fromkeys((guard.cast for guard in context.guards.items), "clipped"),
        **dict.fromkeys(context.own_casts.widened, "widened"),
        **dict.fromkeys(context.reference.trusted_casts, "trusted"),
    }
    added = [scan for scan in final if scan.node.name not in own]
    return [
        cast_row(scan, scan.node.name not in own, actions.get(scan.node.name, "none"))
        for scan in (*(s for s in context.own_casts.scans if s.node.name in own), *added)
    ]


def cast_row(scan: CastScan, added: bool, action: Any) -> schema.CastRow:
    stats = scan.stats
    low, high = outward(stats.minimum, stats.maximum) if stats and stats.count else scan.bounds
    return schema.CastRow(
        node=scan.node.name,
        op=scan.node.op,
        source=dtypes.name_of(scan.source),
        target=dtypes.name_of(scan.target),
        added=added,
        risk=scan.risk,
        possible=list(scan.possible),
        seen=list(scan.seen),
        evidence=scan.evidence,
        minimum=_finite(low),
        maximum=_finite(high),
        threshold=scan.threshold,
        action=action,
    )


def _range_rows(original: gs.Graph, ranges: Ranges) -> dict[str, schema.RangeRow]:
    bounds, rows = Bounds(original), {}
    for tensor in walk.all_tensors(original):
        if (stats := ranges.tensors.get(tensor.name)) is not None:
            proved = bounds.of(tensor)
            rows[tensor.name] = schema.RangeRow(
                **stats.distribution().model_dump(exclude={"zeros"}),
                smallest_nonzero=_finite(outward(stats.smallest_nonzero, math.inf)[0]),
                spread=rounded(stats.spread),
                proved=proved if math.isfinite(proved.magnitude) else None,
            )
    return rows


def _finite(value: float) -> float | None:
    return value if math.isfinite(value) else None


def _autocast_exclusions(original: gs.Graph, context: Context) -> list[str]:
    """Return patterns for the nodes that plain AutoCast has to keep in FP32.

    It neither rescales nor saturates masks, so those nodes are among them.
    """
    if context.planned is None:
        return []
    plan, scales = context.planned.plan, context.get(Scales) or Scales()
    kept = (plan.nodes.keys() - plan.low_precision_nodes) | scales.nodes | set(plan.wide_sums)
    masks = set(plan.masks)
    return [
        f"^{re.escape(node.name)}$"
        for node in original.nodes
        if node.name in kept or any(tensor.name in masks for tensor in node.inputs)
    ]


def _plain(value: Any) -> Any:
    """Return an option's value for JSON. Data given as arrays is only mentioned."""
    if value is None or isinstance(value, str | int | float):
        return value
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, tuple):
        return [_plain(item) for item in value]
    if isinstance(value, Mapping) and all(isinstance(item, str | tuple) for item in value.values()):
        return {name: _plain(item) for name, item in value.items()}
    return repr(value) if dataclasses.is_dataclass(value) else f"<{type(value).__name__}>"
