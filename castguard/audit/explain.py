"""Explain a candidate's verdict: the faults, the probes, and a reproducer on request."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial

import onnx_graphsurgeon as gs

from castguard.audit.candidate import COMPUTING_IN_INTEGERS
from castguard.audit.elsewhere import backend_fault
from castguard.audit.inquiry import Inquiry, Lead, as_fault, lead_to_crash, leads_of
from castguard.audit.reproducer import Cut, smallest_failing
from castguard.errors import InputError, one_line
from castguard.graph import walk
from castguard.judge.compare import Judge
from castguard.judge.criteria import MaxError
from castguard.pipeline.context import Context
from castguard.pipeline.probing import worth_exposing
from castguard.probes.collect import Prober, probe_warnings
from castguard.probes.lockstep import Lockstep
from castguard.report.audit_schema import Fault
from castguard.report.probe_schema import Probes
from castguard.report.schema import Check

_FEW_PAIRED = 0.5


@dataclass
class Explanation:
    # The relative error from which a tensor counts as wrong.
    threshold: float
    paired_tensors: int = 0
    total_tensors: int = 0
    faults: list[Fault] = field(default_factory=list)
    probes: Probes | None = None
    warnings: list[str] = field(default_factory=list)
    reproducer: Callable[[], Cut | None] = lambda: None


def explain(
    graph: gs.Graph, context: Context, checks: Sequence[Check], blames_drift: bool
) -> Explanation:
    """Without `blames_drift`, an output may miss its budget with no node at fault."""
    explanation = Explanation(_threshold(context.judge))
    try:
        lead = _add_faults(explanation, graph, context, checks, blames_drift)
    except (InputError, OSError):
        raise
    except Exception as error:  # The verdict stands without its explanation.
        reason = f"{type(error).__name__}: {one_line(error)}"
        explanation.warnings.append(f"The search for the node at fault failed: {reason}")
        lead = Lead(context.reference.suites[0], 0, ())
    if context.options.probes:
        _add_probes(explanation, graph, context, checks, lead)
    return explanation


def _add_faults(
    explanation: Explanation,
    graph: gs.Graph,
    context: Context,
    checks: Sequence[Check],
    blames_drift: bool,
) -> Lead:
    """Returns the sample that shows the most."""
    reference, threshold = context.reference, explanation.threshold
    lockstep = Lockstep(reference.graph, graph)
    made = [t.name for node in walk.all_nodes(graph) for t in node.outputs if t.name]
    paired = sum(name in lockstep.pairing.tensors for name in made)
    explanation.paired_tensors, explanation.total_tensors = paired, len(made)
    if checks[0].status == "ran":
        # The simulator remembers these verdicts.
        outcome = context.backends.started[0].judge(graph, reference.suites, context.judge)
        worst, others = leads_of(reference.suites, outcome.verdicts)
    else:
        worst, others = [lead_to_crash(graph, reference.suites)], []
    inquiry = Inquiry(reference, lockstep, threshold, blames_drift)
    findings = inquiry.pursue(worst, others, context.progress)
    explanation.faults, lead = list(map(as_fault, findings)), worst[0]
    if findings and findings[0].event.fault.role == "cause":
        lead = findings[0].lead
        explanation.reproducer = partial(
            smallest_failing, graph, findings[0], inquiry.diagnosis, threshold
        )
        if paired < _FEW_PAIRED * len(made):
            explanation.warnings.append(
                f"Only {paired:,} of the candidate's {len(made):,} tensors were found in the "
                "reference. The fault may lie a little before the node that is named."
            )
        if any(node.op.startswith(COMPUTING_IN_INTEGERS) for node in walk.all_nodes(graph)):
            explanation.warnings.append(
                "Integer tensors are not compared, so the fault may lie in any integer node or "
                "QuantizeLinear before the one that is named. The Q/DQ form shows which."
            )
    elif checks[0].is_failure and blames_drift:
        explanation.warnings.append(
            f"No node went wrong when {lead.name} ran alone. Its rows may depend on others that "
            "ran with it; --batch-size says how many belong together."
        )
    return lead


def _add_probes(
    explanation: Explanation, graph: gs.Graph, context: Context, checks: Sequence[Check], lead: Lead
) -> None:
    context.progress("probing")
    reference, threshold = context.reference, explanation.threshold
    # A real backend that misses what the simulator passes has only the probes to explain it.
    missed = next((each for each in checks if each.passed is False and checks[0].passed), None)
    if missed is not None:
        lead = Lead(reference.suites[0], missed.worst_sample or 0, ())
    prober = Prober(reference.graph, reference.ranges, lead.feed, lead.name)
    backends = worth_exposing(context.backends.started, checks, context.options.backends)
    prober.add_final(graph, None, checks, backends)
    explanation.probes = prober.probes()
    explanation.warnings += probe_warnings(explanation.probes)
    for column in prober.columns:
        if missed and (column.backend, column.against) == (missed.backend, "reference"):
            failed = [row.name for row in missed.outputs if not row.passed]
            if fault := backend_fault(graph, column, failed, threshold, lead.name):
                explanation.faults.insert(0, fault)


def _threshold(judge: Judge) -> float:
    """The tightest relative error that any output may have."""
    return min(
        criterion.limit if isinstance(criterion, MaxError) else judge.default.limit
        for criteria in judge.criteria.values()
        for criterion in criteria or [judge.default]
    )
