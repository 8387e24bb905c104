"""Keep in FP32 what breaks an output on a stress input.

Memory-bound ops cost an engine next to nothing, so they are promoted for any drift that they fix.
A compute-heavy op, or the inside of an attention, is promoted only for an output that is broken.
"""

import logging
import math
from collections.abc import Callable, Collection, Sequence
from functools import cache

import onnx_graphsurgeon as gs

from castguard.analysis.effort import SMALL_WORK
from castguard.analysis.stress.results import StressCase
from castguard.base.schemes import Reason, Rung
from castguard.base.text import error_text
from castguard.graph import walk
from castguard.graph.products import find_attentions
from castguard.graph.schemas import slots_of
from castguard.planning.cast_minimizer import connected, is_memory_bound
from castguard.planning.planner import Promotion
from castguard.planning.search.driver import SearchDriver
from castguard.planning.search.tier_search import Regions, TierSearch
from castguard.transforms.masks import ending_in_softmax
from castguard.verify.stress import CLOSE, Outcome, StressJudge, range_violations

log = logging.getLogger(__name__)

# The relative error from which an output has drifted.
_DRIFT = 1e-2
# Memory-bound ops are promoted in connected groups of at most so many.
_GROUP = 16
# A repair of an output that is still close must take away all but this share of the error.
_REPAIRED = 1 / 4
_SHARE_FOR_DRIFT = 1 / 4

_Group = list[gs.Node]


class StressRepair:
    """Simulates a planner's plan on the stress inputs, and promotes what fails there."""

    def __init__(self, driver: SearchDriver, judge: StressJudge) -> None:
        self._planner = planner = driver.planner
        self._lowering, self._driver, self._judge = planner.lowering, driver, judge
        self._plan = plan = planner.plan()
        tensors = {
            tensor: plan.dtype
            for node in planner.nodes
            if plan.nodes[node.name].rung < Rung.FP32
            for tensor in slots_of(node, plan.dtype, planner.fp32.graph.opset).tensors(node)
        }
        self._violations = list(range_violations(tensors, self._lowering.ranges, plan.masks))
        self._masked = judge.masked(planner.fp32.graph)
        self._cases = judge.worth_simulating(planner.fp32.graph, self._violations)

    def run(self) -> None:
        if not self._cases:
            return
        self._mend_empty_rows()
        attentions = find_attentions(walk.all_nodes(self._planner.fp32.graph))
        inside = {node for each in attentions for node in each.between}
        free = [n for n in self._promotable() if is_memory_bound(n) and n not in inside]
        self._repair(_groups(free), self._failing(only_broken=False), _SHARE_FOR_DRIFT)
        if broken := self._failing(only_broken=True):
            tensors = {each.tensor for each in self._violations}
            self._mend(broken, lambda node: not tensors.isdisjoint((*node.inputs, *node.outputs)))
            # What users send has to pass, whichever ops that takes.
            left = self._failing(only_broken=True)
            self._mend(
                [each for each in left if self._judge.is_sent(each[0].label)], lambda _: True
            )
        for case in self._cases:
            if branch := self._judge.test.reached.get(case.label):
                self._hold_to_the_budget(case, branch)

    def _mend_empty_rows(self) -> None:
        """Keep a mask's way to its Softmax in FP32, where it drowns the scores."""
        if self._masked:
            empty = [
                each for each in self._failing(only_broken=True) if each[0].label in self._masked
            ]
            masking = ending_in_softmax(self._planner.fp32.graph)
            nodes = [n for n in self._promotable() if is_memory_bound(n) and n in masking]
            self._repair([nodes], empty, 0.0)

    def _mend(
        self, broken: list[tuple[StressCase, Outcome]], is_suspect: Callable[[gs.Node], bool]
    ) -> None:
        """Repair with any memory-bound op, and with the compute-heavy ops that are suspects."""
        nodes = self._promotable()
        heavy = [[node] for node in nodes if not is_memory_bound(node) and is_suspect(node)]
        self._repair([*heavy, *_groups(list(filter(is_memory_bound, nodes)))], broken, 1.0)

    def _hold_to_the_budget(self, case: StressCase, branch: Collection[str]) -> None:
        """Keep in FP32 a branch that only `case` takes, or its memory-bound ops, if it misses."""
        for is_wanted in (is_memory_bound, lambda node: True):
            if miss := self._judge.budget_miss(self._lowering.shipped(self._plan), case):
                nodes = filter(is_wanted, (n for n in self._planner.candidates if n.name in branch))
                evidence = f"on {case.label}, {miss}"
                self._planner.promote(Promotion(n, Reason.BUDGET, evidence) for n in nodes)
                self._plan = self._planner.plan()

    def _promotable(self) -> list[gs.Node]:
        lowered, on_dla = self._plan.low_precision_nodes, self._planner.on_dla
        return [n for n in self._planner.candidates if n.name in lowered and n.name not in on_dla]

    def _failing(self, only_broken: bool) -> list[tuple[StressCase, Outcome]]:
        """Return the cases to repair. With every tensor in range, an error may be the model's."""
        graph = self._lowering.shipped(self._plan)
        outcomes = self._judge.outcomes(graph, self._cases)
        suspects = {each.range.label for each in self._violations}
        suspects |= self._masked if only_broken else set()
        is_small = not only_broken and self._judge.test.work_of_simulating <= SMALL_WORK
        return [
            (case, outcome)
            for case, outcome in zip(self._cases, outcomes, strict=True)
            if not (only_broken and (outcome.is_close or case.kind == "extreme"))
            and (case.label in suspects or outcome.error == math.inf or is_small)
            and outcome.error > _DRIFT
            and self._judge.is_unusual(graph, outcome)
        ]

    def _errors_with(self, nodes: Collection[gs.Node], cases: Sequence[StressCase]) -> list[float]:
        plan = self._planner.plan(Promotion(node, Reason.STRESS_TEST, "") for node in nodes)
        self._driver.effort.add_trial(graph := self._lowering.shipped(plan), len(cases))
        errors = [outcome.error for outcome in self._judge.outcomes(graph, cases)]
        log.info("stress inputs with %d nodes promoted: errors %s", len(nodes), errors)
        return errors

    def _repair(
        self, groups: list[_Group], failing: list[tuple[StressCase, Outcome]], share: float
    ) -> None:
        """If promoting all the groups fixes some cases, search for the few that are needed."""
        if not (any(groups) and failing):
            return
        regions = Regions.of_groups(groups, self._driver.costs)
        every = frozenset(regions.nodes)
        best = self._errors_with(every, [case for case, _ in failing])
        fixable = [
            (case, outcome.error, aim)
            for (case, outcome), error in zip(failing, best, strict=True)
            if (aim := error_to_aim_at(outcome, error, all(map(is_memory_bound, every))))
        ]
        if not fixable:
            return
        cases, errors, limits = zip(*fixable, strict=True)

        @cache
        def ratio_with(nodes: frozenset[gs.Node]) -> float:
            pairs = zip(self._errors_with(nodes, cases), limits, strict=True)
            return float(max(error / limit for error, limit in pairs))

        def ratio_alone(nodes: frozenset[gs.Node]) -> float:
            return math.sqrt(max(ratio_with(every - nodes) ** 2 - floor**2, 0))

        floor, effort = ratio_with(every), self._driver.effort
        search = TierSearch(regions, ratio_alone, ratio_with, effort, share, 1.0, floor, False)
        harm = f"is {error_text(errors[0])} from FP32" if errors[0] < math.inf else "is not finite"
        evidence = f"on {cases[0].label}, an output {harm} without it"
        self._planner.promote(
            Promotion(node, Reason.STRESS_TEST, evidence)
            for nodes, _ in search.run(ratio_with(frozenset()))
            for node in nodes
        )
        self._plan = self._planner.plan()


def error_to_aim_at(before: Outcome, best: float, is_cheap: bool) -> float | None:
    """Return the error for a repair to reach, or None if the `best` that it can do is no repair.

    Compute-heavy ops are not cheap, and buy no more than an output that is safely close.
    """
    if best >= (_REPAIRED * before.error if before.is_close else CLOSE):
        return None
    enough = _DRIFT / 4 if is_cheap else CLOSE / 2
    return min(max(1.5 * best, enough), (best + CLOSE) / 2)


def _groups(nodes: list[gs.Node]) -> list[_Group]:
    """Return connected groups. The part of a formula that one input needs may not be the next's."""
    order, groups = {node: index for index, node in enumerate(nodes)}, list[_Group]()
    for group in connected(nodes, lambda node: (*walk.producers(node), *walk.consumers(node))):
        group.sort(key=order.__getitem__)
        groups += (group[at : at + _GROUP] for at in range(0, len(group), _GROUP))
    return groups
