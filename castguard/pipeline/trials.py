"""Lower a plan and judge it on a backend."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import onnx_graphsurgeon as gs

from castguard.analysis.ranges import Ranges
from castguard.backends.base import Backend
from castguard.errors import GraphError
from castguard.judge.criteria import REFUSED
from castguard.judge.suite import Suite
from castguard.pipeline.context import Context
from castguard.pipeline.finish import finish
from castguard.precision import builtin
from castguard.precision.flatten import Flat
from castguard.precision.lowering import lower_nodes
from castguard.precision.plan import Plan
from castguard.report.schema import KernelRow

# The load of a plan that does not run, as when rounding made an impossible shape or index.
BROKEN = 2 * REFUSED

# A sample: the number of its suite, and its index there.
Place = tuple[int, int]


@dataclass(frozen=True)
class Trial:
    """A load is the share of the budget that was used."""

    load: float
    by_sample: dict[Place, float]
    kernels: list[KernelRow] = field(default_factory=list)


class Trials:
    def __init__(self, flat: Flat, ranges: Ranges, context: Context) -> None:
        self._flat, self._ranges, self._context = flat, ranges, context
        # Validation data is for the verdict alone.
        calibration, *others = context.reference.suites
        self._suites = [calibration, *(suite for suite in others if suite.state)]
        self._last: tuple[Plan, gs.Graph] | None = None
        self.count = 0

    def as_shipped(self, plan: Plan) -> gs.Graph:
        if self._last is None or self._last[0] != plan:
            self._last = (
                plan,
                finish(self._flat, plan, builtin.lower, self._ranges, self._context).graph,
            )
        return self._last[1]

    def in_full(self, backend: Backend, plan: Plan) -> Trial:
        """The graph as it would ship, on all samples."""
        self._announce(backend)
        places = [(n, index) for n, suite in enumerate(self._suites) for index in suite.indices]
        graph = self.as_shipped(plan)
        try:
            outcome = backend.judge(graph, self._suites, self._context.judge)
        except GraphError:
            return Trial(BROKEN, dict.fromkeys(places, BROKEN))
        loads = (load for verdict in outcome.verdicts for load in verdict.sample_loads)
        load = max(verdict.load for verdict in outcome.verdicts)
        return Trial(load, dict(zip(places, loads, strict=True)), outcome.kernels)

    def quickly(self, backend: Backend, plan: Plan, suites: Sequence[Suite]) -> float:
        """The load without guards, on some samples."""
        self._announce(backend)
        try:
            outcome = backend.judge(lower_nodes(self._flat, plan), suites, self._context.judge)
        except GraphError:
            return BROKEN
        return max(verdict.load for verdict in outcome.verdicts)

    def subsets(self, chosen: set[Place]) -> list[Suite]:
        picks = [
            [index for n, index in chosen if n == number] for number in range(len(self._suites))
        ]
        return [suite.subset(each) for suite, each in zip(self._suites, picks, strict=True) if each]

    def _announce(self, backend: Backend) -> None:
        self.count += 1
        self._context.progress(f"trying plans on {backend.name}, trial {self.count}")
