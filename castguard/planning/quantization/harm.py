"""Take the most harmful layers out of quantization until the budget is met."""

import math
from collections.abc import Collection

import onnx_graphsurgeon as gs

from castguard.base.dtypes import DType
from castguard.base.text import counted
from castguard.graph import edit
from castguard.graph.weights import Weight
from castguard.planning.costs import Costs
from castguard.planning.planner import Reasons
from castguard.planning.search.driver import SearchDriver, SearchSpace
from castguard.planning.search.regions import Regions
from castguard.targets.backend import Backend
from castguard.transforms.qdq import Pair, Sites, insert_pairs
from castguard.verify.evaluator import Evaluation

TAKEN_OUT = "taken out for the budget"


class QuantizedLayers(SearchSpace):
    """Here "low" is quantized, and a promoted layer is FP16."""

    deciding_samples, ranking_samples, good_enough = 16, 2, 1.0

    # The scales have seen every sample.
    holds_out = False

    def __init__(self, graph: gs.Graph, sites: Sites, dtype: DType, costs: Costs) -> None:
        self._graph, self._sites, self._dtype, self._costs = graph, sites, dtype, costs
        self._folded: dict[Pair, Weight] = {}
        self._errors: dict[frozenset[str], float] = {}
        # With every layer quantized.
        self.full_error = math.inf

    def take_out(self, driver: SearchDriver, backend: Backend, may_search: bool) -> Reasons:
        """The layers to take out: none, if quantization is not why the budget is missed."""
        found = driver.trial(self.without(()), backend)
        self.full_error = found.error
        if found.budget_ratio <= 1 or not may_search:
            return {}
        if driver.trial(self.only(()), backend).budget_ratio > 1:
            return {}
        taken_out, found = driver.promote(self, backend, found)
        if found.budget_ratio <= 1:
            return taken_out
        return dict.fromkeys(self._sites, (TAKEN_OUT, "no choice of layers passed")) | taken_out

    def tiers(self, promoted: Collection[str]) -> list[Regions]:
        low = self._sites.keys() - set(promoted)
        return [Regions([node for node in self._graph.nodes if node.name in low], self._costs)]

    def only(self, low: Collection[str]) -> gs.Graph:
        """It computes what the graph does with these nodes quantized, only faster."""
        graph = edit.clone(self._graph)
        insert_pairs(graph, {name: self._sites[name] for name in low}, self._dtype, self._folded)
        return graph

    def without(self, promoted: Collection[str], as_shipped: bool = False) -> gs.Graph:
        return self.only(self._sites.keys() - set(promoted))

    def harm(self, low: frozenset[str], alone: Evaluation, start: Evaluation) -> float:
        """A criterion that counts, such as top-k, cannot rank small harms. The error can."""
        self._errors[low] = alone.error
        if 0 < start.error < math.inf:
            return min(start.budget_ratio, 2) * alone.error / start.error
        return alone.budget_ratio

    def reason(self, region: frozenset[str], harm: float) -> tuple[str, str]:
        error = self._errors.get(region, self.full_error)
        effect = "breaks an output" if math.isinf(error) else f"gives an error of {error:.2g}"
        return TAKEN_OUT, f"quantizing only its region of {counted(len(region), 'node')} {effect}"
