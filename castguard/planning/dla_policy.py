"""How a plan for a DLA differs from one for a GPU."""

from collections.abc import Iterator
from dataclasses import dataclass

import onnx_graphsurgeon as gs

from castguard.base.formats.plan import Plan
from castguard.base.formats.target import Dla
from castguard.base.schemes import Reason, Rung
from castguard.graph import ops, walk
from castguard.graph.canonicalize import canonicalize
from castguard.planning.planner import Planner, Promotion
from castguard.targets.dla.building import DlaSettings
from castguard.targets.dla.placement import Placement
from castguard.transforms.lowering import Lowering
from castguard.transforms.qdq import is_quantizer


@dataclass(frozen=True)
class DlaPolicy:
    lowering: Lowering
    settings: DlaSettings

    def _placement(self, plan: Plan) -> Placement:
        lowered = self.lowering.apply(plan)
        return Placement(canonicalize(lowered.graph), self.settings, lowered.guards)

    def on_dla(self, fresh: Planner) -> set[str]:
        """Return the nodes that FP32 might push off the DLA. None is promoted to save a Cast."""
        plan = fresh.plan_of_only({node.name for node in fresh.below(Rung.FP32)})
        return {row.node for row in self._placement(plan).rows.values() if row.device != "GPU"}

    def stranded(self, plan: Plan) -> Iterator[Promotion]:
        """Keep in FP32, and so on the GPU, the memory-bound ops between GPU nodes.

        A loadable and two transitions would cost more than the DLA saves on them.
        """
        placement = self._placement(plan)
        idle = [n for n, nodes in enumerate(placement.subgraphs) if all(map(_is_cheap, nodes))]
        if len(idle) == len(placement.subgraphs) or not self.settings.gpu_fallback:
            return
        crossings = placement.crossings()
        original = {node.name: node for node in self.lowering.fp32.graph.nodes}
        for index in idle:
            before = [source.device for _, source, sink in crossings if sink.subgraph == index]
            after = [sink.device for _, source, sink in crossings if source.subgraph == index]
            if set(before) == set(after) == {"GPU"}:
                count = len(before) + len(after)
                evidence = f"alone on the DLA, it would cost a loadable and {count} transitions"
                for node in placement.subgraphs[index]:
                    if node.name in original:
                        yield Promotion(original[node.name], Reason.SAVES_TRANSITIONS, evidence)

    def side_by_side(self, plan: Plan, plain: Plan) -> Dla:
        """Return the prediction for `plan`, beside that for `plain`, the plan for a GPU."""
        flops = self.lowering.ranges.flops
        prediction = self._placement(plan).describe(flops)
        prediction.without_policy = self._placement(plain).describe(flops).totals
        prediction.policy_changes = {
            name: f"FP32 here: {new.reason}."
            if new.type == "fp32"
            else f"FP16 here, to stay on the DLA. FP32 for a GPU: {old.reason}."
            for name, new in plan.nodes.items()
            if (old := plain.nodes[name]).type != new.type
        }
        return prediction


def _is_cheap(node: gs.Node) -> bool:
    return walk.op_of(node) not in ops.HEAVY and not any(map(is_quantizer, walk.producers(node)))
