"""The promotions that a search may make, in the order of what they cost in an engine."""

from collections.abc import Collection, Iterable
from typing import NamedTuple

import onnx_graphsurgeon as gs

from castguard.base.formats.plan import WIDE_SUM_OPS, Plan
from castguard.base.schemes import Reason, Rung
from castguard.base.text import counted, where
from castguard.graph import ops, walk
from castguard.graph.products import CONVOLUTIONS, stored_as
from castguard.planning.cast_minimizer import copies_values, followers, is_memory_bound
from castguard.planning.costs import Costs
from castguard.planning.planner import SAVES_CASTS, Planner, Promotion
from castguard.planning.search.tier_search import Regions
from castguard.transforms.lowering import draft
from castguard.verify.criteria import REFUSED

# A promotion that is only being tried.
Move = tuple[gs.Node, Rung]

# The share of an engine's cost that is not worth a trial, or a thinner margin.
NEARLY_FREE = 0.02
# FP32 accumulators move no more bytes, but halve the peak rate of GeForce GPUs.
_SEARCH_SHARE_OF_ACCUMULATORS = 0.1
# Convolutions with more of the FLOPs than this are the model's gain, however cheap they are.
_MINOR_SHARE = 0.1


class Tier(NamedTuple):
    """Nodes of one kind, and the rung that they would be promoted to."""

    regions: Regions
    rung: Rung

    @property
    def is_heavy(self) -> bool:
        """Whether it takes compute-heavy ops to FP32."""
        return self.rung == Rung.FP32 and not all(map(is_memory_bound, self.regions.nodes))

    def moves(self, nodes: Iterable[gs.Node] | None = None) -> frozenset[Move]:
        """Return the promotions of these nodes, or of all in the tier."""
        return frozenset((n, self.rung) for n in (self.regions.nodes if nodes is None else nodes))


class Ladder:
    """Sorts a planner's nodes into tiers. A search uses a tier only if all before it fall short.

    1. Products outside attention get FP32 accumulators, if their sums are narrow.
    2. So do an attention's, which some versions of TensorRT then no longer fuse.
    3. Convolutions cannot ask for one, so they go to FP32, if they are few and cheap.
    4. Memory-bound ops go to FP32. They fuse into their neighbours in either type.
    5. Compute-heavy ops go to FP32, which is slower and doubles their weights.
    6. A fused attention's products go to FP32, which loses the fused kernel too.

    Nodes that only copy values are in no tier: they follow their neighbours.
    """

    def __init__(
        self, planner: Planner, costs: Costs, has_narrow_sums: bool, can_ask: bool
    ) -> None:
        """`can_ask` is whether the target gives an FP32 accumulator to a product that asks."""
        self._planner, self._costs = planner, costs
        self._engine_costs: dict[frozenset[Move], tuple[float, float]] = {}
        nodes, on_dla = planner.candidates, planner.on_dla
        copying = [node for node in nodes if is_memory_bound(node) and copies_values(node)]
        self._copying = [] if on_dla or len(copying) == len(nodes) else copying
        attention, following = costs.fused_attention_products, set(self._copying)
        memory_bound = [n for n in nodes if is_memory_bound(n) and n not in following]
        products = fp32_accumulator_candidates(planner) if has_narrow_sums and can_ask else []
        self._sharing = _sharing_an_input(products)
        heavy = [n for n in nodes if not is_memory_bound(n) and n not in attention]
        convolutions = [n for n in heavy if has_narrow_sums and n.op in CONVOLUTIONS]
        is_minor = costs.sizes.flops(convolutions) <= _MINOR_SHARE * costs.sizes.flops(nodes)
        if not is_minor or self._fp32_cost(convolutions) > self._fp32_cost(memory_bound):
            convolutions = []
        self._kinds = [
            ([n for n in products if n not in attention], Rung.FP32_ACCUMULATOR),
            ([n for n in products if n in attention], Rung.FP32_ACCUMULATOR),
            (convolutions, Rung.FP32),
            (memory_bound, Rung.FP32),
            ([n for n in heavy if n not in convolutions], Rung.FP32),
            ([n for n in nodes if n in attention], Rung.FP32),
        ]
        if on_dla:
            # There any FP32 node costs two transitions, so no kind of op comes before another.
            self._kinds = [(products, Rung.FP32_ACCUMULATOR), (nodes, Rung.FP32)]

    def _fp32_cost(self, nodes: Iterable[gs.Node]) -> float:
        return sum(self._costs.of_promoting(node) for node in nodes)

    def tiers(self, made: Collection[Move]) -> list[Tier]:
        """Return the tiers that are left after these promotions."""
        tiers = []
        for kind, rung in self._kinds:
            if nodes := [n for n in kind if (n, rung) not in made and (n, Rung.FP32) not in made]:
                tiers.append(Tier(Regions(nodes, self._costs, self._planner.on_dla), rung))
        return tiers

    def search_budget_share(self, made: Collection[Move], tier: Tier) -> float:
        """Return the share of the search budget to spend on promoting no more than is needed.

        For memory-bound ops it reaches 1 if FP32 would add half to the engine's cost.
        """
        if tier.rung == Rung.FP32_ACCUMULATOR:
            return _SEARCH_SHARE_OF_ACCUMULATORS
        if self._planner.on_dla or tier.is_heavy:
            return 1.0
        return min(2 * self._added_cost(made, tier), 1) ** 2

    def is_nearly_free(self, made: Collection[Move], tier: Tier) -> bool:
        """Whether promoting the whole tier would leave the engine about as fast."""
        if tier.rung != Rung.FP32:
            return tier.rung == Rung.FP32_ACCUMULATOR
        return not self._planner.on_dla and self._added_cost(made, tier) <= NEARLY_FREE

    def _added_cost(self, made: Collection[Move], tier: Tier) -> float:
        """Return the share that a tier adds to the cost, or to the traffic, as in a large batch."""
        before, after = frozenset(made), tier.moves().union(made)
        for moves in {before, after}.difference(self._engine_costs):
            graph = draft(self._planner.fp32, self.plan_with(moves))
            self._engine_costs[moves] = self._costs.of_graph(graph)
        pairs = zip(self._engine_costs[before], self._engine_costs[after], strict=True)
        return max(0, *(new / old - 1 for old, new in pairs))

    def plan_with(self, moves: Collection[Move]) -> Plan:
        """Return the plan with these promotions."""
        tried = [Promotion(node, Reason.BUDGET, "", rung) for node, rung in moves]
        return self._planner.plan(self.with_followers(tried))

    def with_followers(self, promotions: list[Promotion]) -> list[Promotion]:
        """Return these promotions, and those of the nodes that would cost more if left behind."""
        promotions = promotions + [
            each._replace(node=other, evidence=f"it shares a kernel with {each.node.name}")
            for each in promotions
            if each.rung == Rung.FP32_ACCUMULATOR
            for other in self._sharing.get(each.node, ())
        ]
        if not (promoted := {each.node for each in promotions if each.rung == Rung.FP32}):
            return promotions
        rest = set(self._planner.below(Rung.FP32)) - promoted
        following = followers(self._planner.fp32.graph, self._copying, rest)
        return [*promotions, *(Promotion(n, Reason.SAVES_CASTS, SAVES_CASTS) for n in following)]


def _sharing_an_input(products: list[gs.Node]) -> dict[gs.Node, list[gs.Node]]:
    """Return the projections of one tensor, such as Q, K and V. One accumulator, one kernel."""
    weighted = {n for n in products if isinstance(stored_as(n.inputs[1]), gs.Constant)}
    return {n: [each for each in n.inputs[0].outputs if each in weighted] for n in weighted}


def promotions_of(
    nodes: list[gs.Node], rung: Rung, backend: str, budget_ratio: float
) -> list[Promotion]:
    """Return a region's promotions, with what it did alone as the evidence."""
    region, is_broken = f"its region of {counted(len(nodes), 'node')}", budget_ratio >= REFUSED
    size = f"{budget_ratio:.1f} times" if budget_ratio > 1 else f"{budget_ratio:.0%} of"
    effect = "breaks an output" if is_broken else f"gives {size} the error that is allowed"
    reason = Reason.BUDGET if rung == Rung.FP32 else Reason.FP32_ACCUMULATOR
    evidence = f"{where(backend)}, lowering {region} {effect}"
    return [Promotion(node, reason, evidence, rung) for node in nodes]


def fp32_accumulator_candidates(planner: Planner) -> list[gs.Node]:
    """Return the low-precision products that could ask a GPU for an FP32 accumulator."""
    nodes = filter(ops.is_bilinear, planner.below(Rung.FP32_ACCUMULATOR))
    return [n for n in nodes if walk.op_of(n) in WIDE_SUM_OPS and n.name not in planner.on_dla]
