"""Explain a candidate's verdict: the faults, the probes, and a reproducer on request."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from functools import partial

import onnx_graphsurgeon as gs

from castguard.base.errors import InputError
from castguard.base.formats.audit import Fault
from castguard.base.formats.probes import Probes
from castguard.base.formats.report import Check
from castguard.base.text import one_line
from castguard.graph import walk
from castguard.verify.budget import COMPUTING_IN_INTEGERS
from castguard.verify.compare import Comparator
from castguard.verify.criteria import MaxError
from castguard.verify.diagnose import interface
from castguard.verify.diagnose.backend_divergence import backend_fault
from castguard.verify.diagnose.localize import (
    FailingSample,
    FaultLocalizer,
    as_fault,
    crashing_sample,
    failing_samples,
)
from castguard.verify.diagnose.lockstep import Lockstep
from castguard.verify.diagnose.probes.collect import Prober, probe_warnings
from castguard.verify.diagnose.reproducer import Cut, smallest_failing
from castguard.verify.evaluator import Evaluator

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
    graph: gs.Graph, evaluator: Evaluator, checks: Sequence[Check], blames_drift: bool
) -> Explanation:
    """Without `blames_drift`, an output may miss its budget with no node at fault."""
    explanation = Explanation(_threshold(evaluator.comparator_for(graph), _failed_outputs(checks)))
    try:
        lead = _add_faults(explanation, graph, evaluator, checks, blames_drift)
    except (InputError, OSError):
        raise
    except Exception as error:  # The verdict stands without its explanation.
        reason = f"{type(error).__name__}: {one_line(error)}"
        explanation.warnings.append(f"The search for the node at fault failed: {reason}")
        lead = FailingSample(evaluator.reference.eval_sets[0], 0, ())
    if evaluator.options.probes:
        _add_probes(explanation, graph, evaluator, checks, lead)
    return explanation


def _add_faults(
    explanation: Explanation,
    graph: gs.Graph,
    evaluator: Evaluator,
    checks: Sequence[Check],
    blames_drift: bool,
) -> FailingSample:
    """Returns the sample that shows the most."""
    reference, threshold = evaluator.reference, explanation.threshold
    lockstep = Lockstep(reference.graph, graph, evaluator.simulator)
    made = [t.name for node in walk.all_nodes(graph) for t in node.outputs if t.name]
    paired = sum(name in lockstep.pairing.tensors for name in made)
    explanation.paired_tensors, explanation.total_tensors = paired, len(made)
    if checks[0].status == "ran":
        # The simulator remembers these verdicts.
        worst, others = failing_samples(reference.eval_sets, evaluator.evaluate(graph).verdicts)
    else:
        worst, others = [crashing_sample(evaluator.simulator, graph, reference.eval_sets)], []
    localizer = FaultLocalizer(reference, lockstep, threshold, blames_drift)
    findings = localizer.localize(worst, others, evaluator.progress)
    explanation.faults, lead = list(map(as_fault, findings)), worst[0]
    culprit = next((fault for fault in explanation.faults if fault.role == "cause"), None)
    if at_the_ends := _interface_faults(graph, reference.graph, checks[0], lead, culprit):
        # The node that was named only follows from these.
        explanation.faults = at_the_ends + [
            fault for fault in explanation.faults[culprit is not None :] if fault.role != "follower"
        ]
    elif culprit is not None:
        lead = findings[0].sample
        explanation.reproducer = partial(
            smallest_failing,
            graph,
            findings[0],
            localizer.diagnosis,
            threshold,
            evaluator.simulator,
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


def _interface_faults(
    graph: gs.Graph,
    reference: gs.Graph,
    simulated: Check,
    lead: FailingSample,
    culprit: Fault | None,
) -> list[Fault]:
    if not simulated.is_failure:
        return []
    if simulated.status != "ran":
        return list(interface.misshapen_inputs(graph, lead))
    if culprit is None:
        return [
            *interface.truncated_inputs(graph, lead, None),
            *interface.integer_outputs(graph, reference, lead),
        ]
    return list(interface.truncated_inputs(graph, lead, culprit.node or culprit.tensor))


def _add_probes(
    explanation: Explanation,
    graph: gs.Graph,
    evaluator: Evaluator,
    checks: Sequence[Check],
    lead: FailingSample,
) -> None:
    evaluator.progress("probing")
    reference, threshold = evaluator.reference, explanation.threshold
    # A real backend that misses what the simulator passes has only the probes to explain it.
    missed = next((each for each in checks if each.passed is False and checks[0].passed), None)
    if missed is not None:
        lead = FailingSample(reference.eval_sets[0], missed.worst_sample or 0, ())
    prober = Prober(reference.graph, reference.ranges, lead.feed, lead.name, evaluator.simulator)
    backends = evaluator.worth_exposing(checks)
    prober.add_final(graph, None, checks, backends)
    explanation.probes = prober.probes()
    explanation.warnings += probe_warnings(explanation.probes)
    for column in prober.columns:
        if missed and (column.backend, column.against) == (missed.backend, "reference"):
            failed = [row.name for row in missed.outputs if not row.passed]
            if fault := backend_fault(graph, column, failed, threshold, lead.name):
                explanation.faults.insert(0, fault)


def _failed_outputs(checks: Sequence[Check]) -> set[str]:
    """On the first backend that has any, since that is the one to be explained."""
    failed = ({row.name for row in each.outputs if not row.passed} for each in checks)
    return next(filter(None, failed), set())


def _threshold(comparator: Comparator, failed: Collection[str]) -> float:
    """The tightest budget of the failed outputs. Another's would make plain rounding a cause."""
    names = [name for name in comparator.criteria if name in failed] or list(comparator.criteria)
    return min(
        criterion.limit if isinstance(criterion, MaxError) else comparator.default.limit
        for name in names
        for criterion in comparator.criteria[name] or [comparator.default]
    )
