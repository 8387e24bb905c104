"""Spell out ONNX Runtime's fused ops for a target that lacks them."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

import onnx_graphsurgeon as gs

from castguard.base.findings import Finding, Section
from castguard.base.options import OLDEST_OPSET, Options
from castguard.base.text import counted, listed
from castguard.pipeline.base import Pass, warning
from castguard.pipeline.context import Context
from castguard.targets.select import target_for
from castguard.transforms.unfuse.rewrite import fused_nodes, observe_shapes, unfuse


@dataclass(frozen=True)
class Unfuse(Pass):
    """Rewrite fused nodes in standard ops. One with no exact rewrite stays, with a warning."""

    name = "unfuse"
    is_listed_when_idle = False

    def applies_to(self, options: Options) -> bool:
        return target_for(options).builds_engines

    def run(self, graph: gs.Graph, context: Context) -> Iterator[Finding | Section]:
        if not (names := [node.name for node in fused_nodes(graph)]):
            return
        if graph.opset < OLDEST_OPSET:
            step = "Put the pass 'prepare' before this one."
            yield warning(f"Fused ops stay in opset {graph.opset}. {step}")
            return
        reference = context.reference
        feeds = (feed for eval_set in reference.tuning_sets for feed in eval_set.feeds())
        result = unfuse(graph, observe_shapes(reference.graph, feeds, names))
        if counts := Counter(result.replaced.values()):
            nodes = counted(counts.total(), "node")
            summary = f"{nodes} of ONNX Runtime's own, rewritten in standard ops for TensorRT"
            rows = [(op, str(count)) for op, count in counts.most_common()]
            yield Section("Fused ops", summary, ("Op", "Nodes"), rows)
        for reason in dict.fromkeys(result.left.values()):
            left = listed((name for name, why in result.left.items() if why == reason), 3)
            yield warning(f"Left fused, since {reason}: {left}.")
