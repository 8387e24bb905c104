"""Estimate what quantizing gains, for a whole plan and for each of its sites."""

from collections.abc import Collection, Sequence

from castguard.analysis.cost.fusion import predicted_work
from castguard.analysis.cost.roofline import FITTED, Gpu, Roofline, demands_of
from castguard.analysis.cost.work import Sizes, Work
from castguard.base.formats.plan import Plan
from castguard.graph import walk
from castguard.planning.quantize.placement import Site
from castguard.transforms.fp32_graph import Fp32Graph
from castguard.transforms.lowering import draft
from castguard.transforms.qdq import QuantizedOperands


class Gains:
    """Sets the predicted kernels of quantized plans beside those of one that is not."""

    def __init__(self, fp32: Fp32Graph, plan: Plan, sizes: Sizes, gpu: Gpu, tf32: bool) -> None:
        self._fp32, self._sizes, self._roofline = fp32, sizes, Roofline(gpu, tf32)
        # A launch takes as long at any size, and less in a CUDA graph. Counted for each layer, it
        # would keep a small model out of 8 bits altogether, which is for --quantize auto to say.
        self._without_launches = Roofline(gpu, tf32, FITTED._replace(launch_microseconds=0))
        self._plan = plan
        self._before = self.kernels({})

    def kernels(self, specs: QuantizedOperands) -> list[Work]:
        return predicted_work(draft(self._fp32, self._plan.with_pairs(specs)), self._sizes)

    def speedup(self, kernels: Sequence[Work]) -> float:
        before, after = (demands_of(each, self._sizes) for each in (self._before, kernels))
        return self._roofline.seconds(before) / (self._roofline.seconds(after) or 1) or 1

    def by_site(
        self, sites: Collection[Site], kernels: Sequence[Work] | None = None
    ) -> dict[Site, float]:
        """Return each site's seconds, by default in FP16, with kernels that only convert for it."""
        site_of = {node.name: site for site in sites for node in site.heavy}
        own, seconds = {node.name for node in self._fp32.graph.nodes}, dict.fromkeys(sites, 0.0)
        for kernel in self._before if kernels is None else kernels:
            served = kernel.heavy
            if own.isdisjoint(node.name for node in kernel.nodes):
                served = walk.reachable(
                    kernel.nodes, lambda node: () if node.name in own else walk.consumers(node)
                )
            if site := next((site_of[n.name] for n in served if n.name in site_of), None):
                seconds[site] += self._without_launches.seconds(demands_of([kernel], self._sizes))
        return seconds
