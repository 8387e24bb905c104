"""Keep in FP32 what breaks an output on a variant of the data.

Light nodes cost an engine next to nothing, so they are raised for any drift that they mend. A heavy
op, or the inside of an attention, is raised only for an output that is broken.
"""

import logging
import math
from collections.abc import Collection, Iterator, Sequence

import onnx_graphsurgeon as gs

from castguard.analysis.limits import KeepFp32
from castguard.analysis.stress.results import StressCase, StressTest
from castguard.base import dtypes
from castguard.base.findings import Finding, Section
from castguard.base.formats.plan import Plan
from castguard.base.options import Options
from castguard.base.text import error_text
from castguard.graph import walk
from castguard.graph.attention import find_attentions
from castguard.graph.slots import slots_of
from castguard.planning.planner import Planner
from castguard.planning.search.tiers import is_memory_bound
from castguard.transforms.lowering import Lowering
from castguard.verify.stress.coverage import Coverage, worth_simulating
from castguard.verify.stress.judge import BROKEN, DRIFTED, Judge, hazards

log = logging.getLogger(__name__)

BREAKS = "breaks on unseen inputs"
# Light nodes are raised in connected groups of at most so many.
_GROUP = 16
_MOST_TRIALS = 16
# Up to this much work for one simulation, any drift is looked into.
_SMALL_WORK = 4 * 10**9
# A remedy must take away all but this share of the error.
_MENDED = 1 / 4

_Group = list[gs.Node]


def hold_on_variants(
    planner: Planner, lowering: Lowering, options: Options
) -> Iterator[Finding | Section]:
    """Repair the plan, and say how far it holds."""
    if (survey := lowering.ranges.stress_test) is None or not survey.kinds:
        return
    repair = _Repair(planner, lowering, survey)
    repair.repair()
    coverage = repair.coverage(options.headroom)
    yield from (Finding(text, severity="warning") for text in coverage.warnings())
    # Q/DQ pairs, which come later, clip at the calibrated range.
    if not options.quantize:
        yield coverage.section()


class _Repair:
    """Its decisions go into the planner's `kept`."""

    def __init__(self, planner: Planner, lowering: Lowering, survey: StressTest) -> None:
        self._planner, self._lowering, self._survey = planner, lowering, survey
        self._plan = planner.plan({})
        self._judge = Judge(survey, planner.fp32.graph, lowering.shipped(self._plan))
        self._hazards = list(hazards(self._low(), lowering.ranges, self._plan.masks))
        self._trials = worth_simulating(survey, self._hazards)
        self._errors = self._errors_with([], self._trials)

    def repair(self) -> None:
        attentions = find_attentions(walk.all_nodes(self._planner.fp32.graph))
        inside = {node for each in attentions for node in each.between}
        free = [n for n in self._open() if is_memory_bound(n) and n not in inside]
        is_small = self._survey.work_of_simulating <= _SMALL_WORK
        self._mend(_groups(free), self._failing(DRIFTED, needs_a_hazard=not is_small))
        if broken := [t for t in self._failing(BROKEN) if t.variant.kind != "extreme"]:
            tensors = {hazard.tensor for hazard in self._hazards}
            heavy = [
                [node]
                for node in self._open()
                if not is_memory_bound(node)
                and not tensors.isdisjoint((*node.inputs, *node.outputs))
            ]
            self._mend([*heavy, *_groups(list(filter(is_memory_bound, self._open())))], broken)

    def coverage(self, headroom: float) -> Coverage:
        ranges, masks = self._lowering.ranges, set(self._plan.masks)
        return Coverage(
            self._survey, ranges, self._low(), masks, headroom, self._judge, self._errors
        )

    def _open(self) -> list[gs.Node]:
        low, on_dla = self._plan.low_precision_nodes, self._planner.on_dla
        return [n for n in self._planner.candidates if n.name in low and n.name not in on_dla]

    def _low(self) -> dict[gs.Tensor, dtypes.DType]:
        graph, dtype, low = (
            self._planner.fp32.graph,
            self._plan.dtype,
            self._plan.low_precision_nodes,
        )
        return {
            tensor: dtype
            for node in walk.all_nodes(graph)
            if node.name in low
            for tensor in slots_of(node, dtype, graph.opset).tensors(node)
        }

    def _failing(self, limit: float, needs_a_hazard: bool = True) -> list[StressCase]:
        """A finite error with every tensor in range may be the model's own nature."""
        doubtful = {hazard.extent.label for hazard in self._hazards}
        failing = [
            label
            for label, error in self._errors.items()
            if (label in doubtful or error == math.inf or not needs_a_hazard)
            and self._judge.exceeds(error, limit)
        ]
        return [trial for trial in self._trials if trial.variant.label in failing]

    def _plan_with(self, groups: Collection[_Group]) -> Plan:
        return self._planner.plan({node.name: (BREAKS, "") for group in groups for node in group})

    def _errors_with(
        self, groups: Collection[_Group], trials: Sequence[StressCase]
    ) -> dict[str, float]:
        if not trials:
            return {}
        errors = self._judge.errors(self._lowering.shipped(self._plan_with(groups)), trials)
        log.info("variants with %d groups raised: errors %s", len(groups), errors)
        return errors

    def _mend(self, groups: list[_Group], trials: list[StressCase]) -> None:
        """Raise all the groups and, if that mends a trial, lower again those that it can spare."""
        best = self._errors_with(groups, trials) if groups else {}
        mended = [n for n, error in best.items() if error < min(_MENDED * self._errors[n], BROKEN)]
        if not (trials := [trial for trial in trials if trial.variant.label in mended]):
            return
        needed, pending = list(groups), _halves(groups)
        for _ in range(_MOST_TRIALS):
            if not pending:
                break
            part = pending.pop(0)
            rest = [group for group in needed if group not in part]
            errors = self._errors_with(rest, trials) if rest else {}
            if errors and all(e <= max(1.5 * best[n], DRIFTED / 4) for n, e in errors.items()):
                needed = rest
            else:
                pending += _halves(part)
        error = self._errors[mended[0]]
        harm = f"is {error_text(error)} from FP32" if error < math.inf else "is not finite"
        evidence = f"on {mended[0]}, an output {harm} without it"
        self._planner.protect(KeepFp32(n, BREAKS, evidence) for group in needed for n in group)
        self._plan = self._planner.plan({})
        self._errors = self._errors_with([], self._trials)


def _halves(groups: list[_Group]) -> list[list[_Group]]:
    middle = len(groups) // 2
    return [groups[:middle], groups[middle:]] if middle else []


def _groups(nodes: list[gs.Node]) -> list[_Group]:
    """A formula is raised whole: the part that one variant needs may not be the next input's."""
    order, groups = {node: index for index, node in enumerate(nodes)}, list[_Group]()
    seen: set[gs.Node] = set()

    def neighbours(node: gs.Node) -> Iterator[gs.Node]:
        return (n for n in (*walk.producers(node), *walk.consumers(node)) if n in order)

    for node in nodes:
        if node not in seen:
            region = sorted(walk.reachable([node], neighbours), key=order.__getitem__)
            seen.update(region)
            groups += (region[at : at + _GROUP] for at in range(0, len(region), _GROUP))
    return groups
