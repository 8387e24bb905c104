"""Promote nodes until the budget is met. The precision plan and the quantizer both search here."""

import logging
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Sequence
from functools import cache, partial

import onnx_graphsurgeon as gs

from castguard.analysis.ranges import Ranges
from castguard.base.formats.report import Fit
from castguard.planning.planner import Reasons
from castguard.planning.search.bisect import MARGIN, Search
from castguard.planning.search.effort import Effort
from castguard.planning.search.holdout import hold_out, ratio_to_expect
from castguard.planning.search.regions import Regions
from castguard.planning.search.segments import Draft
from castguard.targets.backend import Backend
from castguard.verify.eval_set import EvalSet
from castguard.verify.evaluator import BROKEN, Evaluation, Evaluator

log = logging.getLogger(__name__)

_MOST_ROUNDS = 4
_MOST_CAUTION = 4.0
# Where a whole tier only just reaches the margin, a part of it may do this much worse.
_SLACK = 1.05

# A sample: the number of its set, and its index there.
_Sample = tuple[int, int]
# What a trial runs.
Candidate = gs.Graph | Draft


class SearchSpace(ABC):
    """Nodes that may each be low or promoted, and the graphs that such choices give."""

    # Each round adds this many of the worst samples to those on which choices are decided.
    deciding_samples: int
    # Regions are ranked on the worst so many of those, or on all.
    ranking_samples: int | None = None
    # The budget ratio on all samples that ends the search.
    good_enough: float
    # Whether some samples are kept from it, and what it finds must be expected to hold on more.
    holds_out = True

    @abstractmethod
    def tiers(self, promoted: Collection[str]) -> list[Regions]:
        """The nodes that are still low. A tier is touched only if all before it are not enough."""

    def stake(self, promoted: Collection[str], tier: Collection[str]) -> float:
        """How much it matters, from 0 to 1, to promote no more of a tier than is needed."""
        return 1.0

    @abstractmethod
    def only(self, low: Collection[str]) -> Candidate:
        """An experiment, in which nothing else is low."""

    @abstractmethod
    def without(self, promoted: Collection[str], as_shipped: bool = False) -> Candidate:
        """Unless `as_shipped`, it may lack what changes no result, to be made more quickly."""

    def harm(self, low: frozenset[str], alone: Evaluation, start: Evaluation) -> float:
        """The budget ratio to rank a region by, from what it does alone and what all do."""
        return alone.budget_ratio

    @abstractmethod
    def reason(self, region: frozenset[str], harm: float) -> tuple[str, str]:
        """Why the region was promoted, and the evidence."""


class SearchDriver:
    """It never shows a search the validation data."""

    def __init__(self, evaluator: Evaluator, ranges: Ranges, seconds: float) -> None:
        self._evaluator, self._eval_sets = evaluator, evaluator.reference.tuning_sets
        self.effort = Effort(ranges, len(evaluator.reference.samples), seconds)
        self.trials = 0
        # Chosen when the first search starts.
        self._held_out: set[_Sample] | None = None
        self._missed = 0
        # A search takes each budget ratio times this, once its plan has not held on unseen samples.
        self._caution = 1.0

    def fit(self, first_miss: str | None) -> Fit:
        unseen = self._eval_sets[0].indices if self._held_out is None else self._held_out
        return Fit(unseen=len(unseen), missed=self._missed, first_miss=first_miss)

    @property
    def ran_out_of_time(self) -> bool:
        return self.effort.ran_out_of_time

    def trial(
        self, graph: Candidate, backend: Backend, eval_sets: Sequence[EvalSet] | None = None
    ) -> Evaluation:
        """On all the samples that a search may see, or on some."""
        self.trials += 1
        left = self.effort.seconds_left()
        estimate = f" (this search has up to {left:.0f} s left)" if left >= 1 else ""
        self._evaluator.progress(f"trying plans on {backend.name}, trial {self.trials}{estimate}")
        eval_sets = eval_sets or self._eval_sets
        if isinstance(graph, Draft):
            backend = graph
            graph = graph.segments.graph
        self.effort.add_trial(graph, sum(len(each.indices) for each in eval_sets))
        found = self._evaluator.evaluate(graph, eval_sets, backend)
        log.info("trial %d on %s: budget ratio %.3g", self.trials, backend.name, found.budget_ratio)
        return found

    def worst(self, found: Evaluation, count: int) -> list[EvalSet]:
        """The worst samples of a trial on all."""
        return self._subsets(self._ranked(found)[:count])

    def promote(
        self, space: SearchSpace, backend: Backend, found: Evaluation
    ) -> tuple[Reasons, Evaluation]:
        """The nodes to promote, and how that does. `found` is the trial on all with none."""
        promoted: Reasons = {}
        chosen: set[_Sample] = set()
        if self._held_out is None:
            order = [index for number, index in self._ranked(found) if not number]
            self._held_out = {(0, index) for index in hold_out(order if space.holds_out else [])}
        for _ in range(_MOST_ROUNDS):
            ranked = [sample for sample in self._ranked(found) if sample not in self._held_out]
            new = [sample for sample in ranked if sample not in chosen]
            # An error that shows only when samples are pooled needs them all.
            is_pooled = max(self._ratios(found).values()) < found.budget_ratio
            chosen.update(new if is_pooled else new[: space.deciding_samples])
            deciding = [sample for sample in ranked if sample in chosen]
            if not (more := self._search(space, backend, promoted, deciding, found)):
                break
            promoted |= more
            found = self.trial(space.without(promoted, as_shipped=True), backend)
            is_met = found.budget_ratio <= (1 if self.ran_out_of_time else space.good_enough)
            if (self._holds_on_new_data(found, self._held_out) or self.ran_out_of_time) and is_met:
                break
        return promoted, found

    def _holds_on_new_data(self, found: Evaluation, held_out: set[_Sample]) -> bool:
        """If not, the next round aims lower, and sees the held-out samples that missed."""
        ratios = self._ratios(found)
        seen = [ratio for sample, ratio in ratios.items() if sample not in held_out]
        expected = ratio_to_expect([ratios[sample] for sample in held_out], seen)
        missed = {sample for sample in held_out if ratios[sample] > 1}
        held_out -= missed
        self._missed += len(missed)
        if expected > 1 and (fitted := max(seen)) > 0:
            self._caution = min(max(self._caution, MARGIN * expected / fitted), _MOST_CAUTION)
            log.info(
                "new data may reach %.3g; ratios now count %.3g times", expected, self._caution
            )
        return expected <= 1

    def _search(
        self,
        space: SearchSpace,
        backend: Backend,
        promoted: Collection[str],
        samples: list[_Sample],
        start: Evaluation,
    ) -> Reasons:
        """Climb the tiers until they are enough, then descend and keep what is needed of each."""
        tiers = [tier for tier in space.tiers(promoted) if tier.nodes]
        deciding, ranking = self._subsets(samples), self._subsets(samples[: space.ranking_samples])

        def alone(names: frozenset[str]) -> float:
            found = self.trial(space.only(names), backend, ranking)
            return self._caution * space.harm(names, found, start)

        @cache
        def without(names: frozenset[str]) -> float:
            if not names:
                return self._caution * start.budget_ratio
            graph = space.without({*promoted, *names})
            return self._caution * self.trial(graph, backend, deciding).budget_ratio

        def also_without(fixed: frozenset[str], names: frozenset[str]) -> float:
            return without(fixed | names)

        below = [frozenset[str]()]
        for tier in tiers:
            below.append(below[-1].union(tier.names(tier.whole)))
            if without(below[-1]) <= space.good_enough:
                break
        reasons = Reasons()
        if without(below[-1]) > 1:
            return reasons
        for index in reversed(range(len(below) - 1)):
            tier, fixed = tiers[index], below[index].union(reasons)
            floor = without(below[index + 1].union(reasons))
            aim = max(MARGIN, min(_SLACK * floor, space.good_enough))
            if without(fixed) <= aim:
                continue
            is_last = index == len(tiers) - 1
            search = Search(
                tier,
                alone,
                partial(also_without, fixed),
                self.effort,
                space.stake({*promoted, *fixed}, tier.names(tier.whole)),
                aim,
                0.0 if is_last else floor,
                is_last,
            )
            for region, harm in search.run(without(fixed)).items():
                names = tier.names(region)
                reasons |= dict.fromkeys(
                    names, reason := space.reason(frozenset(names), harm / self._caution)
                )
                log.info("promoted %r to %r: %s", names[0], names[-1], reason[1])
        return reasons

    def _ratios(self, found: Evaluation) -> dict[_Sample, float]:
        samples = [(n, index) for n, each in enumerate(self._eval_sets) for index in each.indices]
        ratios = [ratio for verdict in found.verdicts for ratio in verdict.sample_ratios]
        return dict(zip(samples, ratios or [BROKEN] * len(samples), strict=True))

    def _ranked(self, found: Evaluation) -> list[_Sample]:
        ratios = self._ratios(found)
        return sorted(ratios, key=lambda sample: -ratios[sample])

    def _subsets(self, samples: Iterable[_Sample]) -> list[EvalSet]:
        picks: dict[int, list[int]] = {}
        for number, index in sorted(samples):
            picks.setdefault(number, []).append(index)
        return [self._eval_sets[number].subset(indices) for number, indices in picks.items()]
