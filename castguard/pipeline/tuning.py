"""Try plans on a backend, and search until one meets the budget."""

import time
from collections.abc import Collection, Sequence

from castguard.analysis.ranges import Ranges
from castguard.backends.base import Backend
from castguard.errors import GraphError, counted
from castguard.graph import ops, walk
from castguard.graph.weights import holding_weights
from castguard.judge.criteria import REFUSED
from castguard.judge.suite import Suite
from castguard.pipeline.context import Context
from castguard.pipeline.finish import finish
from castguard.precision import builtin
from castguard.precision.lowering import lower_nodes
from castguard.precision.plan import Plan
from castguard.precision.planner import Planner, Reasons
from castguard.precision.regions import Regions
from castguard.precision.search import MARGIN, Search

RAISED = "needed for the budget"

# The search starts with the worst few samples, and adds those that its result then fails.
_SEARCH_SAMPLES = 2
_MOST_ROUNDS = 4
# The load of a plan whose rounded values became an impossible shape or index.
_BROKEN = 2 * REFUSED

# A sample: the number of its suite, and its index there.
Place = tuple[int, int]


class Tuner:
    def __init__(self, planner: Planner, ranges: Ranges, context: Context, seconds: float) -> None:
        self._planner, self._ranges, self._context = planner, ranges, context
        self._deadline = time.monotonic() + seconds
        # Validation data is for the verdict alone.
        calibration, *others = context.reference.suites
        self._suites = [calibration, *(suite for suite in others if suite.state)]
        self.trials = 0
        self.ran_out_of_time = False

    def tune(self) -> None:
        self._tune_on(self._context.backends.started[0])

    def _tune_on(self, backend: Backend) -> None:
        """Keep more nodes in FP32 until the budget is met with a margin, if it is not already."""
        self._context.progress(f"trying the plan on {backend.name}")
        first_load, by_sample = self._try_in_full(backend, {})
        if first_load <= MARGIN:
            return
        with holding_weights(self._planner.flat.graph):
            raised, load = self._search_in_rounds(backend, first_load, by_sample)
        if load < first_load and (first_load > 1 or self._leaves_heavy_work(raised)):
            self._planner.kept |= raised

    def _search_in_rounds(
        self, backend: Backend, load: float, by_sample: dict[Place, float]
    ) -> tuple[Reasons, float]:
        raised: Reasons = {}
        chosen: set[Place] = set()
        for _ in range(_MOST_ROUNDS):
            worst = sorted(by_sample.keys() - chosen, key=lambda place: (-by_sample[place], place))
            # An error that shows only when samples are pooled needs them all.
            chosen.update(worst if max(by_sample.values()) < load else worst[:_SEARCH_SAMPLES])
            if not (more := self._search(backend, self._subsets(chosen), raised, load)):
                break
            raised |= more
            load, by_sample = self._try_in_full(backend, raised)
            # The margin has done its job if samples that the search never saw stay in budget.
            if load <= (MARGIN + 1) / 2 or (self.ran_out_of_time and load <= 1):
                break
        return raised, load

    def _leaves_heavy_work(self, raised: Collection[str]) -> bool:
        candidates = self._planner.candidates
        heavy = [node for node in candidates if walk.op_of(node) in ops.HEAVY]
        return any(node.name not in raised for node in heavy or candidates)

    def _subsets(self, chosen: set[Place]) -> list[Suite]:
        picks = [
            [index for n, index in chosen if n == number] for number in range(len(self._suites))
        ]
        return [suite.subset(each) for suite, each in zip(self._suites, picks, strict=True) if each]

    def _try_in_full(self, backend: Backend, raised: Reasons) -> tuple[float, dict[Place, float]]:
        """The load of the graph as it would ship, and that of each sample."""
        self.trials += 1
        plan = self._planner.plan(raised)
        graph = finish(self._planner.flat, plan, builtin.lower, self._ranges, self._context).graph
        places = [(n, index) for n, suite in enumerate(self._suites) for index in suite.indices]
        try:
            verdicts = backend.judge(graph, self._suites, self._context.judge).verdicts
        except GraphError:
            return _BROKEN, dict.fromkeys(places, _BROKEN)
        loads = (load for verdict in verdicts for load in verdict.sample_loads)
        return max(verdict.load for verdict in verdicts), dict(zip(places, loads, strict=True))

    def _search(
        self, backend: Backend, suites: Sequence[Suite], raised: Reasons, load: float
    ) -> Reasons:
        planner = self._planner

        def trial(plan: Plan) -> float:
            self.trials += 1
            self._context.progress(f"searching on {backend.name}, trial {self.trials}")
            try:
                outcome = backend.judge(
                    lower_nodes(planner.flat, plan)[0], suites, self._context.judge
                )
            except GraphError:
                return _BROKEN
            return max(verdict.load for verdict in outcome.verdicts)

        regions = Regions([n for n in planner.candidates if n.name not in raised], self._ranges)
        if not regions.nodes:
            return {}
        search = Search(
            regions,
            alone=lambda names: trial(planner.plan_of_only(names)),
            without=lambda names: trial(planner.plan(raised | dict.fromkeys(names, ("", "")))),
            deadline=self._deadline,
        )
        reasons: Reasons = {}
        for region, alone in (search.run(load) or {}).items():
            effect = "breaks an output" if alone >= REFUSED else f"uses {alone:.0%} of the budget"
            evidence = (
                f"on {backend.name}, lowering only its region of {counted(len(region), 'node')} "
                f"{effect}"
            )
            reasons |= dict.fromkeys(regions.names(region), (RAISED, evidence))
        self.ran_out_of_time |= search.ran_out_of_time
        return reasons
