"""Search the ladder's tiers for the cheapest promotions that meet the budget on new data too."""

import copy
import logging
import math
import statistics
from collections.abc import Collection, Iterable, Sequence
from functools import cache, partial
from itertools import groupby

import onnx_graphsurgeon as gs

from castguard.analysis.cost.work import Sizes
from castguard.analysis.effort import Effort
from castguard.base.formats.plan import Plan
from castguard.base.formats.report import Fit
from castguard.base.text import where
from castguard.graph import edit, walk
from castguard.graph.weights import weights_in_memory
from castguard.planning.costs import Costs
from castguard.planning.planner import Planner, Promotion
from castguard.planning.search.ladder import Ladder, Move, Tier, promotions_of
from castguard.planning.search.segments import Segments
from castguard.planning.search.tier_search import MARGIN, TierSearch
from castguard.runtime.batching import Run
from castguard.runtime.simulate.simulator import Simulator
from castguard.targets.backend import Backend
from castguard.transforms.lowering import draft
from castguard.verify.eval_set import EvalSet
from castguard.verify.evaluator import NOT_RUN, Evaluation, Evaluator

log = logging.getLogger(__name__)

# The margin has done its job if samples that the search never saw stay in budget.
GOOD_ENOUGH = (MARGIN + 1) / 2
_MOST_ROUNDS = 4
_MOST_CAUTION = 4.0
# Where a whole tier only just reaches the margin, a part of it may do this much worse.
_SLACK = 1.05

# A sample: the number of its set, and its index there.
_Sample = tuple[int, int]

# One sample in so many is held out, but never the worst few, which show what to fix.
_ONE_IN, _ALWAYS_SEEN = 3, 2
# The 99th percentile of a normal distribution, in standard deviations.
_TAIL = 2.33
# A few samples say little of the tail, so it is put no further than this beyond their worst.
_FURTHEST_TAIL = 2.0
# Each round adds this many of the worst samples to those on which choices are decided.
_DECIDING_SAMPLES = 2


class SearchDriver:
    """Runs the trials of one planner's plans. It never shows them the validation data."""

    def __init__(self, planner: Planner, evaluator: Evaluator) -> None:
        self.planner, self.evaluator, ranges = planner, evaluator, planner.lowering.ranges
        self._eval_sets, options = evaluator.reference.tuning_sets, evaluator.options
        samples = len(evaluator.reference.samples)
        flops, elements = ranges.flops.total(), ranges.elements.total()
        self.effort = Effort(flops, elements, samples, options.search_time)
        self.fuses = evaluator.target.builds_engines and not planner.on_dla
        self.costs = Costs(planner.fp32.graph, Sizes([ranges], samples), self.fuses, options)
        self.trials = 0
        # The calibration samples on which nothing has been decided.
        self._undecided = {(0, index) for index in self._eval_sets[0].indices}
        self._digests = evaluator.reference.samples.digests
        self._has_searched, self._missed = False, 0
        # A search takes each budget ratio times this, once a plan has missed on held-out samples.
        self._caution = 1.0
        # Whether held-out samples have shown that new data may miss the budget.
        self._is_at_risk = False
        # During a search in the simulator: one for each arithmetic that its trials must pass in.
        self._segments: list[Segments] = []

    def fit(self, first_miss: str | None) -> Fit:
        seen = {each for at, each in enumerate(self._digests) if (0, at) not in self._undecided}
        unseen = len(set(self._digests) - seen)
        return Fit(unseen=unseen, missed=self._missed, first_miss=first_miss)

    def trial(
        self, plan: Plan, backend: Backend, samples: Sequence[_Sample] | None = None
    ) -> Evaluation:
        """Judge a plan as it would ship on all samples, or a quick draft of it on some."""
        self.trials += 1
        left = self.effort.seconds_left()
        estimate = f" (this search has up to {left:.0f} s left)" if left >= 1 else ""
        self.evaluator.progress(f"trying plan {self.trials} {where(backend.name)}{estimate}")
        eval_sets = self._eval_sets if samples is None else self._subsets(samples)
        runs: Sequence[Run | None] = [None]
        self._undecided.difference_update(samples or ())
        if samples is None:
            graph = self.planner.lowering.shipped(plan)
        elif self._segments:
            graph, runs = self.planner.fp32.graph, [each.runner(plan) for each in self._segments]
        else:
            graph = draft(self.planner.fp32, plan)
        if backend.simulator is None:
            # Without the target's workarounds, real kernels are not those that will ship.
            graph = edit.clone(graph)
            if list(self.evaluator.target.legalize(graph, copy.copy(self.planner.lowering.ranges))):
                walk.sort(graph)
        self.effort.add_trial(graph, sum(len(each.indices) for each in eval_sets))
        judge = partial(self.evaluator.evaluate, graph, eval_sets, backend, None)
        found = max(map(judge, runs), key=lambda each: each.budget_ratio)
        log.info("trial %d on %s: budget ratio %.3g", self.trials, backend.name, found.budget_ratio)
        return found

    def ranked(self, found: Evaluation) -> list[_Sample]:
        """Return the samples of a trial on all, the worst first."""
        ratios = self._ratios(found)
        return sorted(ratios, key=lambda sample: -ratios[sample])

    def search(self, backend: Backend, found: Evaluation) -> tuple[list[Promotion], Evaluation]:
        """Return the promotions to make, and their trial. `found` is the trial without them."""
        can_ask = self.evaluator.target.fuses_fp32_accumulators
        ladder = Ladder(self.planner, self.costs, backend.has_narrow_sums, can_ask)
        if not self._has_searched:
            order = {self._digests[i]: i for number, i in self.ranked(found) if not number}
            chosen = hold_out([*order.values()])
            held_out = {self._digests[index] for index in chosen}
            self._undecided = {s for s in self._undecided if self._digests[s[1]] in held_out}
            self._has_searched = True
        if backend.simulator is not None:
            self._segments = [Segments(self.planner.fp32, backend.simulator)]
        with weights_in_memory(self.planner.fp32.graph):
            promotions, found = self._search_in_rounds(ladder, backend, found)
        self._segments = []
        return ladder.with_followers(promotions), found

    def _search_in_rounds(
        self, ladder: Ladder, backend: Backend, found: Evaluation
    ) -> tuple[list[Promotion], Evaluation]:
        """Decide on the worst samples, try the result on all, and add those that it fails."""
        promotions: list[Promotion] = []
        chosen: set[_Sample] = set()
        for _ in range(_MOST_ROUNDS):
            if found.misses_with_fp32_sums and len(self._segments) == 1:
                self._segments.append(Segments(self.planner.fp32, Simulator()))
            ranked = [sample for sample in self.ranked(found) if sample not in self._undecided]
            new = [sample for sample in ranked if sample not in chosen]
            # An error that shows only when samples are pooled needs them all.
            is_pooled = max(self._ratios(found).values()) < found.budget_ratio
            chosen.update(new if is_pooled else new[:_DECIDING_SAMPLES])
            deciding = [sample for sample in ranked if sample in chosen]
            # Held-out samples show whether a margin is needed. Without them it is assumed to be.
            buys_margin = self._is_at_risk or is_pooled or not self._undecided
            more = self._climb(ladder, backend, _moves(promotions), deciding, found, buys_margin)
            if not more:
                if buys_margin or found.budget_ratio > 1 or self._passes_held_out_samples(found):
                    break
                continue
            promotions += more
            found = self.trial(ladder.plan_with(_moves(promotions)), backend)
            is_late = self.effort.ran_out_of_time
            is_met = found.budget_ratio <= (1 if is_late else GOOD_ENOUGH)
            if (self._passes_held_out_samples(found) or is_late) and is_met:
                break
        return promotions, found

    def _passes_held_out_samples(self, found: Evaluation) -> bool:
        """Whether new data should pass. If not, the next round aims lower, and sees the misses."""
        ratios, held_out = self._ratios(found), self._undecided
        seen = [ratio for sample, ratio in ratios.items() if sample not in held_out]
        expected = ratio_to_expect([ratios[sample] for sample in held_out], seen)
        missed = {sample for sample in held_out if ratios[sample] > 1}
        held_out -= missed
        self._missed += len(missed)
        self._is_at_risk |= expected > 1
        if expected > 1 and (fitted := max(seen)) > 0:
            self._caution = min(max(self._caution, MARGIN * expected / fitted), _MOST_CAUTION)
            log.info("new data may reach %.3g; ratios count %.3g times", expected, self._caution)
        return expected <= 1

    def _climb(
        self,
        ladder: Ladder,
        backend: Backend,
        made: frozenset[Move],
        samples: list[_Sample],
        start: Evaluation,
        buys_margin: bool,
    ) -> list[Promotion]:
        """Climb the tiers until they are enough, then descend and keep what is needed of each.

        Unless it `buys_margin`, a plan that is good enough gets only what is nearly free.
        """
        tiers = ladder.tiers(made)

        def ratio_alone(nodes: frozenset[gs.Node]) -> float:
            found = self.trial(self.planner.plan_of_only({n.name for n in nodes}), backend, samples)
            return self._caution * found.budget_ratio

        @cache
        def ratio_with(moves: frozenset[Move]) -> float:
            found = self.trial(ladder.plan_with(made | moves), backend, samples) if moves else start
            return self._caution * found.budget_ratio

        def ratio_with_more(fixed: frozenset[Move], tier: Tier, nodes: frozenset[gs.Node]) -> float:
            return ratio_with(fixed | tier.moves(nodes))

        def is_too_dear(below: frozenset[Move], tier: Tier) -> bool:
            return not (buys_margin or ladder.is_nearly_free(made | below, tier))

        below = [frozenset[Move]()]
        for tier in tiers:
            ratio = ratio_with(below[-1])
            if ratio <= GOOD_ENOUGH and is_too_dear(below[-1], tier):
                break
            # Caution is for a choice that was fitted to a few samples, and whole tiers were not.
            if below[1:] and ratio <= GOOD_ENOUGH * (self._caution if tier.is_heavy else 1):
                break
            below.append(below[-1] | tier.moves())
        promotions: list[Promotion] = []
        if ratio_with(below[-1]) > self._caution:
            return promotions
        for index in reversed(range(len(below) - 1)):
            tier, fixed = tiers[index], below[index] | _moves(promotions)
            floor = ratio_with(fixed | tier.moves())
            least = GOOD_ENOUGH if is_too_dear(below[index], tier) else MARGIN
            aim = max(least, min(_SLACK * floor, GOOD_ENOUGH))
            if ratio_with(fixed) <= aim:
                continue
            is_last = index == len(tiers) - 1
            search = TierSearch(
                tier.regions,
                ratio_alone,
                partial(ratio_with_more, fixed, tier),
                self.effort,
                ladder.search_budget_share(made | fixed, tier),
                aim,
                0.0 if is_last else floor,
                is_last,
            )
            for nodes, ratio in search.run(ratio_with(fixed)):
                promotions += promotions_of(nodes, tier.rung, backend.name, ratio / self._caution)
                first, last = nodes[0].name, nodes[-1].name
                log.info("promoted %r to %r: %s", first, last, promotions[-1].evidence)
        return promotions

    def _ratios(self, found: Evaluation) -> dict[_Sample, float]:
        samples = [(n, index) for n, each in enumerate(self._eval_sets) for index in each.indices]
        ratios = [ratio for verdict in found.verdicts for ratio in verdict.sample_ratios]
        return dict(zip(samples, ratios or [NOT_RUN] * len(samples), strict=True))

    def _subsets(self, samples: Iterable[_Sample]) -> list[EvalSet]:
        picks = groupby(sorted(samples), key=lambda sample: sample[0])
        return [self._eval_sets[n].subset([index for _, index in each]) for n, each in picks]


def _moves(promotions: Iterable[Promotion]) -> frozenset[Move]:
    return frozenset((each.node, each.rung) for each in promotions)


def hold_out(ranked: Sequence[int]) -> set[int]:
    """Return the samples that a search may not fit its plan to. `ranked` has the worst first."""
    others = sorted(ranked[_ALWAYS_SEEN:])
    count = min(math.ceil(len(ranked) / _ONE_IN), len(others))
    return {others[place * len(others) // count] for place in range(count)}


def ratio_to_expect(held_out: Collection[float], seen: Collection[float]) -> float:
    """Return the budget ratio that one new sample in a hundred should reach.

    Errors spread like a log-normal distribution, and widely where a model is sensitive. The level
    comes from the held-out samples alone, since the plan was fitted to the others.
    """
    logs = [math.log(ratio) for ratio in held_out if 0 < ratio < math.inf]
    every = logs + [math.log(ratio) for ratio in seen if 0 < ratio < math.inf]
    worst = max(held_out, default=0.0)
    if not logs or len(every) < 3:
        return worst
    tail = math.exp(statistics.mean(logs) + _TAIL * statistics.stdev(every))
    return max(worst, min(tail, _FURTHEST_TAIL * max(worst, *seen)))
