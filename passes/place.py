"""Predict where each node runs on a DLA target. The graph does not change."""

from collections.abc import Iterator

import onnx_graphsurgeon as gs

from castguard.analysis.casts import scan_casts
from castguard.base.findings import Finding, by_reason
from castguard.base.formats.target import Dla, NodePlacement
from castguard.base.options import Options
from castguard.base.text import counted, listed, size_text
from castguard.pipeline.base import Context, Pass, Rejected, warning
from castguard.targets.dla.limits import table_of
from castguard.targets.dla.placement import Placement
from castguard.transforms.guards import needs_guard


class Place(Pass):
    """Predict each node's device. Without GPU fallback, a node off the DLA fails the run."""

    name = "place"
    provides = (Dla,)
    only_reads = True
    needed_by = "--target with a DLA"

    def applies_to(self, options: Options) -> bool:
        return options.target.startswith("dla")

    def run(self, graph: gs.Graph, context: Context) -> Iterator[Finding]:
        settings = context.target.dla_settings(graph)
        assert settings is not None
        placement = Placement(graph, settings, context.guards)
        prediction = placement.describe(context.ranges(graph).flops)
        if context.planned and (planned := context.planned.dla):
            prediction.without_policy = planned.without_policy
            prediction.policy_changes = planned.policy_changes
        context.give(prediction)
        _explain_fp32(prediction.nodes, context)
        if not settings.gpu_fallback and prediction.totals.gpu_nodes:
            raise Rejected(_refusal(prediction, context), prediction)
        yield from map(warning, _warnings(prediction, placement))
        scans = [] if prediction.gpu_fallback else scan_casts(graph, context.ranges(graph))
        if risky := [scan.node.name for scan in scans if needs_guard(scan)]:
            yield warning(
                f"No Clip guards {listed(risky, 3)}, as it could not run on the DLA. "
                "Larger inputs than calibration saw may overflow there."
            )


def _explain_fp32(rows: list[NodePlacement], context: Context) -> None:
    decisions = context.planned.plan.nodes if context.planned else {}
    for row in rows:
        decision = decisions.get(row.node)
        if decision is not None and decision.type == "fp32" and row.device != "DLA":
            why = ": ".join(filter(None, (decision.reason, decision.evidence)))
            row.evidence = f"FP32 in the plan, {why}"
        elif row.node in context.guards.nodes:
            row.evidence = "it guards a Cast; --overflow none leaves it out"


def _refusal(prediction: Dla, context: Context) -> str:
    refused = [row for row in prediction.nodes if row.device == "GPU"]
    # A Cast is there because of another node, or of the model's inputs and outputs.
    culprits = [row for row in refused if row.op != "Cast"] or refused
    causes = [
        f"{listed([row.node for row in rows], 3)}: {reason}"
        + (f" ({rows[0].evidence})" if rows[0].evidence else "")
        for reason, rows in by_reason(culprits)[:3]
    ]
    plan = context.planned and context.planned.plan
    kept = plan.nodes.keys() - plan.low_precision_nodes if plan else set()
    if culprits[0].op == "Cast" and not context.options.low_precision_io:
        step = "Try --low-precision-io"
    elif all(row.node in kept for row in culprits):
        step = "Lower them with --include, or loosen --headroom or --max-error"
    else:
        step = "Change the model there"
    if table_of(prediction.target).has_gpu_fallback:
        step += ", or allow --gpu-fallback"
    count = counted(len(culprits), "node")
    return f"without GPU fallback, {count} cannot run. {step}. {'; '.join(causes)}"


def _warnings(prediction: Dla, placement: Placement) -> Iterator[str]:
    table, totals = table_of(prediction.target), prediction.totals
    if not totals.loadables:
        yield "No node is predicted on the DLA."
    if table.loadables is not None and totals.loadables > table.loadables:
        shares = sorted((each.flops_share for each in prediction.subgraphs), reverse=True)
        yield (
            f"{totals.loadables} loadables are predicted, but a DLA core holds {table.loadables}, "
            f"and the largest {table.loadables} have {sum(shares[: table.loadables]):.0%} of the "
            "FLOPs. Compare with --target tensorrt."
        )
    for index, subgraph in enumerate(prediction.subgraphs):
        if table.weight_bytes and (size := placement.weight_bytes(index)) > table.weight_bytes:
            yield (
                f"The loadable from {subgraph.first!r} has {size_text(size)} of weights, beyond "
                "the default pool. Enlarge it with trtexec's --memPoolSize=dlaGlobalDRAM."
            )
    if not prediction.gpu_fallback and totals.unknown_nodes:
        names = [row.node for row in prediction.nodes if row.device == "unknown"]
        yield f"The build fails unless the DLA has {listed(names, 3)}, which is unconfirmed."
    on_dla = [row for row in prediction.nodes if row.device == "DLA" and row.reason]
    for reason, rows in by_reason(on_dla):
        yield f"{listed([row.node for row in rows], 3)}: {reason}."
