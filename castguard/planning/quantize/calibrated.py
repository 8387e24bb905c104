"""The sites of a graph that may be quantized, with their scales in any format."""

from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence

import onnx_graphsurgeon as gs

from castguard.analysis.cost.work import Sizes
from castguard.base import dtypes
from castguard.base.schemes import Reason, Rung
from castguard.graph import ops, walk
from castguard.planning.overrides import chosen_nodes
from castguard.planning.planner import Planner, Promotion
from castguard.planning.quantize.calibration import Observed, Specs, merged, observe, specs_of
from castguard.planning.quantize.placement import Methods, Site, dla_sites, gpu_sites
from castguard.planning.search.segments import digest_of
from castguard.runtime.session import Stepper
from castguard.verify.evaluator import Evaluator

# In place of a fold's number: the scales from all the data.
ALL_SAMPLES = -1


def left_out(nodes: Iterable[gs.Node], reason: Reason, evidence: str = "") -> list[Promotion]:
    return [Promotion(node, reason, evidence, Rung.LOW_PRECISION) for node in nodes]


class CalibratedGraph:
    """Observes the calibration data once, in two folds, so that each can be held out in turn."""

    def __init__(
        self, planner: Planner, evaluator: Evaluator, sizes: Sizes, cached: Mapping[str, float]
    ) -> None:
        """`sizes` are those at the opt shapes. `cached` has an old calibrator's ranges."""
        self.fp32, self.ranges, self.plan = planner.fp32, planner.lowering.ranges, planner.plan()
        self.evaluator, self.sizes, self.cached = evaluator, sizes, cached
        # Why each node that no method may quantize is left out.
        self.floors = list(self._refusals(planner.nodes))
        graph, is_dla = self.fp32.graph, evaluator.target.is_dla
        lowered = self.plan.low_precision_nodes - {each.node.name for each in self.floors}
        allowed = {node for node in graph.nodes if node.name in lowered}
        self.sites = dla_sites(graph, allowed) if is_dla else gpu_sites(graph, allowed, sizes)
        self._digests = digests = evaluator.reference.samples.digests
        self.folds = [fold for fold in self._halves(range(len(digests))) if fold]
        self._observe()
        self._specs: dict[Hashable, Specs] = {}

    def specs(self, scheme: str, fold: int, methods: Methods) -> Specs:
        """Return the pairs of these sites, with scales that the samples of `fold` did not set."""
        result = Specs()
        for site, method in methods.items():
            if (key := (scheme, method, fold, site)) not in self._specs:
                self._specs[key] = specs_of(site, self._seen[fold], scheme, method, self.cached)
            # On a DLA, a node has an operand in each of several sites.
            result |= {name: result.get(name, {}) | x for name, x in self._specs[key].items()}
        return result

    def _refusals(self, nodes: Iterable[gs.Node]) -> Iterator[Promotion]:
        options, sizes, graph = self.evaluator.options, self.sizes, self.fp32.graph
        masks, main, is_dla = set(self.plan.masks), set(graph.nodes), self.evaluator.target.is_dla
        patterns = options.no_quantize, options.no_quantize_op
        excluded = chosen_nodes(walk.all_nodes(graph), "--no-quantize", *patterns)
        for node in nodes:
            is_heavy = walk.op_of(node) in ops.HEAVY
            if node.name in excluded:
                yield from left_out([node], Reason.NO_QUANTIZE, excluded[node.name])
            elif is_heavy and node not in main:
                yield from left_out([node], Reason.NESTED)
            elif not masks.isdisjoint(t.name for t in (*node.inputs, *node.outputs)):
                yield from left_out([node] * (is_heavy or is_dla), Reason.NO_SCALE, "it has a mask")
            # A product with one row uses each weight once, and no tensor cores.
            elif (
                is_heavy and not is_dla and sizes.flops([node]) < 3 * sizes.elements(node.inputs[1])
            ):
                yield from left_out([node], Reason.NO_FASTER, "it has one row at the opt shapes")

    def _observe(self) -> None:
        """Observe each fold, and drop the sites to which some fold gives no finite range."""
        self.evaluator.progress("calibrating")
        data, *steps = self.evaluator.reference.tuning_sets
        stepper = Stepper(self.fp32.graph)
        parts = enumerate(map(data.subset, self.folds))
        # By the digest of a feed.
        self.fold_of = {digest_of(feed): fold for fold, part in parts for feed in part.feeds()}

        def seen_in(samples: list[int]) -> Observed:
            batches = data.batching.joined(data.subset(samples).feeds() if samples else ())
            return observe(stepper, self.sites, (feed for feed, _ in batches))

        # A stream's later steps reach values that no single sample does.
        later = observe(stepper, self.sites, (feed for each in steps for feed in each.feeds()))
        seen = [merged(*map(seen_in, self._halves(fold))) for fold in self.folds]
        self._seen = [merged(each, later) for each in (*seen[::-1], merged(seen[0], seen[-1]))]
        for site in [each for each in self.sites if not self._has_ranges(each)]:
            self.floors += left_out(site.heavy, Reason.NO_SCALE, "its input is empty, NaN or Inf")
            self.sites.remove(site)

    def _halves(self, samples: Sequence[int]) -> list[list[int]]:
        """Cut samples in the middle, since neighbours are often alike. Copies stay together."""
        distinct = dict.fromkeys(self._digests[index] for index in samples)
        half_of = {digest: 2 * number // len(distinct) for number, digest in enumerate(distinct)}
        return [[i for i in samples if half_of[self._digests[i]] == half] for half in (0, 1)]

    def _has_ranges(self, site: Site) -> bool:
        found = (seen.get(each.like) for seen in self._seen for each in site.operands)
        return all(each and each.magnitude <= dtypes.limits(dtypes.FP16)[1] for each in found)
