"""Make a plan: the user's lists, then the rules, then a search against the budget."""

import time
from collections.abc import Callable, Collection, Iterator, Sequence

import onnx_graphsurgeon as gs

from castguard import dtypes
from castguard.analysis.ranges import Ranges
from castguard.errors import GraphError, InputError, counted, listed
from castguard.graph import ops, walk
from castguard.graph.weights import weight_of
from castguard.judge.compare import Judge
from castguard.judge.criteria import REFUSED
from castguard.judge.suite import Suite, judge_all
from castguard.precision.economy import Economy
from castguard.precision.flatten import Flat
from castguard.precision.lowering import lower_nodes
from castguard.precision.masks import Masks
from castguard.precision.plan import Decision, Plan
from castguard.precision.regions import Regions
from castguard.precision.roles import Protection
from castguard.precision.search import MARGIN, Search
from castguard.precision.simulate import simulated
from castguard.precision.slots import is_planned, obstacle
from castguard.precision.wishes import Wishes
from castguard.runtime.session import Session

# The search starts with the worst few samples, and adds those that its result then fails.
_SEARCH_SAMPLES = 3
_MOST_ROUNDS = 4

Reasons = dict[str, tuple[str, str]]


class Planner:
    def __init__(
        self, flat: Flat, ranges: Ranges, masks: Masks, wishes: Wishes, precision: str
    ) -> None:
        self._flat, self._ranges, self._wishes = flat, ranges, wishes
        self._blank = Plan.model_validate(
            {
                "precision": precision,
                "nodes": {},
                "masks": sorted(masks.tensors),
                "mask_floor": masks.floor,
            }
        )
        self._nodes = list(filter(is_planned, walk.all_nodes(flat.graph)))
        self._kept: Reasons = {}
        self._forced = dict(wishes.included)
        self.trials = 0
        self.warnings: list[str] = []
        for node in self._nodes:
            if node.name in wishes.excluded:
                self._kept[node.name] = ("excluded", wishes.excluded[node.name])
            elif why := obstacle(node, self._blank.dtype, flat.graph.opset):
                self._kept[node.name] = ("not supported", why)
        self._refuse_impossible_inclusions()
        low_io = {
            n
            for n, t in flat.interface.items()
            if wishes.io_types.get(n, dtypes.name_of(t)) != "fp32"
        }
        self._economy = Economy(
            flat.graph, self._forced, {*low_io, *wishes.state, *wishes.state.values()}
        )

    @property
    def candidates(self) -> list[gs.Node]:
        """The nodes that are low so far, but need not be."""
        return [n for n in self._nodes if n.name not in self._kept and n.name not in self._forced]

    def protect(self, protections: Iterator[Protection]) -> None:
        open_nodes = set(self.candidates)
        for node, reason, evidence in protections:
            if node in open_nodes:
                self._kept.setdefault(node.name, (reason, evidence))

    def _refuse_impossible_inclusions(self) -> None:
        possible = {node.name for node in self._nodes} - self._kept.keys()
        for option in dict.fromkeys(self._forced.values()):
            names = [name for name, chosen_by in self._forced.items() if chosen_by == option]
            refused = [name for name in names if name in self._kept]
            why = self._kept[refused[0]][1] if refused else "it does no float arithmetic"
            if possible.isdisjoint(names):
                cause = f"{option} cannot be honoured for {listed(refused or names, 3)}: {why}"
                raise InputError(cause, "Leave it out.")
            if refused:
                self.warnings.append(f"{option} leaves {listed(refused, 3)} in FP32: {why}.")

    def _low_nodes(self, raised: Collection[str]) -> frozenset[str]:
        low = {n.name for n in self._nodes if n.name not in self._kept and n.name not in raised}
        return frozenset(low - self._economy.nodes_to_raise(low))

    def _io_types(self, low: Collection[str]) -> dict[str, str]:
        """State is low when the nodes that read and write it are, so that no step casts it."""
        types = dict(self._wishes.io_types)
        ends = {
            tensor.name: tensor for tensor in (*self._flat.graph.inputs, *self._flat.graph.outputs)
        }
        for output, source in self._wishes.state.items():
            users = list(filter(is_planned, (*ends[output].inputs, *ends[source].outputs)))
            if output not in types and ends[output].dtype in dtypes.PLANNED:
                is_low = bool(users) and all(node.name in low for node in users)
                types |= dict.fromkeys(
                    (output, source), self._blank.precision if is_low else "fp32"
                )
        return {
            n: kind for n, kind in types.items() if kind != dtypes.name_of(self._flat.interface[n])
        }

    def plan(self) -> Plan:
        low = self._low_nodes(())
        nodes = {}
        for node in self._nodes:
            kind, (reason, evidence) = (
                "fp32",
                self._kept.get(node.name, ("saves Casts", "its neighbours are FP32")),
            )
            if node.name in low:
                kind, evidence = self._blank.precision, self._forced.get(node.name, "")
                reason = "included" if evidence else "allowed"
            nodes[node.name] = Decision.model_validate(
                {"op": node.op, "type": kind, "reason": reason, "evidence": evidence}
            )
        return self._blank.model_copy(update={"nodes": nodes, "io_types": self._io_types(low)})

    def _loads(
        self, low: Collection[str], suites: Sequence[Suite], judge: Judge
    ) -> tuple[float, dict[tuple[int, int], float]]:
        """The load of a plan, and that of each (suite, sample)."""
        self.trials += 1
        graph, _ = lower_nodes(self._flat, self._blank, low, self._io_types(low))
        try:
            verdicts = judge_all(suites, Session(simulated(graph)).run, judge)
        except GraphError:
            # Rounded values became an impossible shape or index.
            return 2 * REFUSED, {
                (n, i): 2 * REFUSED for n, suite in enumerate(suites) for i in suite.indices
            }
        by_sample = {
            (number, index): load
            for number, (suite, verdict) in enumerate(zip(suites, verdicts, strict=True))
            for index, load in zip(suite.indices, verdict.sample_loads, strict=True)
        }
        return max(verdict.load for verdict in verdicts), by_sample

    def search(
        self, suites: Sequence[Suite], judge: Judge, seconds: float, progress: Callable[[str], None]
    ) -> None:
        """Raise regions until the budget is met with a margin, if it is not already."""
        deadline = time.monotonic() + seconds
        progress("trying the plan that the rules allow")
        load, by_sample = self._loads(self._low_nodes(()), suites, judge)
        if load <= MARGIN or not self.candidates:
            return
        # Holding the weights saves each trial from reading them again.
        held = [weight_of(constant).read() for constant in walk.all_constants(self._flat.graph)]
        first_load, found = load, {}
        chosen: set[tuple[int, int]] = set()
        for _ in range(_MOST_ROUNDS):
            worst = sorted(by_sample.keys() - chosen, key=lambda place: (-by_sample[place], place))
            # An error that only shows when samples are pooled needs them all.
            is_pooled = max(by_sample.values()) <= MARGIN
            chosen.update(worst if is_pooled else worst[:_SEARCH_SAMPLES])
            subsets = [
                s.subset(picks)
                for n, s in enumerate(suites)
                if (picks := [i for m, i in chosen if m == n])
            ]
            raised, ran_out = self._search_round(
                subsets, judge, found.keys(), load, deadline, progress
            )
            if ran_out:
                self.warnings.append(
                    f"The search ran out of its {seconds:g} s. Raise --search-time for a better plan."
                )
            found |= raised
            if raised and len(chosen) < len(by_sample):
                load, by_sample = self._loads(self._low_nodes(found), suites, judge)
            if not raised or ran_out or load <= MARGIN or len(chosen) == len(by_sample):
                break
        del held
        if first_load <= 1 and self._leaves_no_heavy_op(found):
            return
        self._kept |= found

    def _leaves_no_heavy_op(self, raised: Collection[str]) -> bool:
        heavy = [node for node in self.candidates if walk.op_of(node) in ops.HEAVY]
        return all(node.name in raised for node in heavy or self.candidates)

    def _search_round(
        self,
        suites: Sequence[Suite],
        judge: Judge,
        already: Collection[str],
        load: float,
        deadline: float,
        progress: Callable[[str], None],
    ) -> tuple[Reasons, bool]:
        def trial(low: frozenset[str]) -> float:
            progress(f"searching, trial {self.trials}")
            return self._loads(low, suites, judge)[0]

        regions = Regions([n for n in self.candidates if n.name not in already], self._ranges)
        if not regions.nodes:
            return {}, False
        search = Search(
            regions, trial, lambda names: trial(self._low_nodes({*already, *names})), deadline
        )
        reasons: Reasons = {}
        for region, alone in (search.run(load) or {}).items():
            names = regions.names(region)
            effect = "breaks an output" if alone >= REFUSED else f"uses {alone:.2g} of the budget"
            evidence = (
                f"alone in low precision, its region of {counted(len(names), 'node')} {effect}"
            )
            reasons |= dict.fromkeys(names, ("needed for the budget", evidence))
        return reasons, search.ran_out_of_time
