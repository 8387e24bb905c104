"""How a plan for a DLA differs from one for a GPU."""

from collections.abc import Iterator
from dataclasses import dataclass

import onnx_graphsurgeon as gs

from castguard.analysis.limits import KeepFp32
from castguard.base.formats.dla import Dla
from castguard.base.formats.plan import Plan
from castguard.graph import ops, walk
from castguard.graph.canonicalize import canonicalize
from castguard.planning.planner import Planner
from castguard.targets.dla.building import DlaSettings
from castguard.targets.dla.placement import Placement
from castguard.transforms.lowering import Lowering
from castguard.transforms.qdq_groups import is_quantizer


@dataclass(frozen=True)
class DlaPolicy:
    lowering: Lowering
    settings: DlaSettings

    def _placement(self, plan: Plan) -> Placement:
        lowered = self.lowering.apply(plan)
        return Placement(canonicalize(lowered.graph), self.settings, lowered.guards)

    def on_dla(self, fresh: Planner) -> set[str]:
        """The nodes that FP32 might push off the DLA. None of them is promoted to save a Cast."""
        plan = fresh.plan_of_only(fresh.plan({}).nodes.keys() - fresh.kept.keys())
        return {row.node for row in self._placement(plan).rows.values() if row.device != "GPU"}

    def stranded(self, plan: Plan) -> Iterator[KeepFp32]:
        """Light nodes between GPU nodes: a loadable and two transitions cost more than they save.

        In a strongly typed network, FP32 is what keeps them on the GPU.
        """
        placement = self._placement(plan)
        idle = [n for n, nodes in enumerate(placement.subgraphs) if all(map(_is_light, nodes))]
        if len(idle) == len(placement.subgraphs) or not self.settings.gpu_fallback:
            return
        crossings = placement.crossings()
        original = {node.name: node for node in self.lowering.fp32.graph.nodes}
        for index in idle:
            before = [
                producer.device for _, producer, consumer in crossings if consumer.subgraph == index
            ]
            after = [
                consumer.device for _, producer, consumer in crossings if producer.subgraph == index
            ]
            if set(before) == set(after) == {"GPU"}:
                count = len(before) + len(after)
                evidence = f"alone on the DLA, it would cost a loadable and {count} transitions"
                for node in placement.subgraphs[index]:
                    if node.name in original:
                        yield KeepFp32(original[node.name], "saves DLA transitions", evidence)

    def side_by_side(self, plan: Plan, plain: Plan) -> Dla:
        """The prediction for `plan`, beside that for `plain`, the plan for a GPU."""
        prediction = self._placement(plan).describe(self.lowering.ranges.flops)
        prediction.without_policy = (
            self._placement(plain).describe(self.lowering.ranges.flops).totals
        )
        prediction.policy_changes = {
            name: f"FP32 here: {new.reason}."
            if new.type == "fp32"
            else f"FP16 here, to stay on the DLA. FP32 for a GPU: {old.reason}."
            for name, new in plan.nodes.items()
            if (old := plain.nodes[name]).type != new.type
        }
        return prediction


def _is_light(node: gs.Node) -> bool:
    return walk.op_of(node) not in ops.HEAVY and not any(map(is_quantizer, walk.producers(node)))
