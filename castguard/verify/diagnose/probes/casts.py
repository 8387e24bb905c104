"""The distribution of values before and after each Cast."""

import math

import onnx_graphsurgeon as gs

from castguard.analysis.stats import Stats
from castguard.base import dtypes
from castguard.base.formats.probes import CastProbe, Distribution
from castguard.graph import ops, walk
from castguard.verify.diagnose.lockstep import Step
from castguard.verify.error import is_numeric


class CastWatch:
    def __init__(self) -> None:
        self._seen: dict[gs.Node, tuple[Stats, Stats]] = {}

    def see(self, step: Step) -> None:
        node = step.node
        if node is None or walk.op_of(node) not in ops.CASTS:
            return
        given, output = step.inputs.get(node.inputs[0].name), step.outputs[0].value
        if given is None or not (is_numeric(given) and is_numeric(output)):
            return
        if node not in self._seen:
            first = Stats()
            self._seen[node] = first, first if _is_exact(node) else Stats()
        before, after = self._seen[node]
        before.add(given)
        if after is not before:
            after.add(output)

    def rows(self) -> list[CastProbe]:
        return [
            CastProbe(
                node=node.name,
                source=dtypes.name_of(node.inputs[0].dtype),
                target=dtypes.name_of(node.outputs[0].dtype),
                before=_distribution(before),
                after=_distribution(after),
            )
            for node, (before, after) in self._seen.items()
        ]


def _is_exact(cast: gs.Node) -> bool:
    source, target = cast.inputs[0].dtype, cast.outputs[0].dtype
    return source is target or (source in dtypes.LOW_PRECISION and target in {dtypes.FP32})


def _distribution(stats: Stats) -> Distribution:
    return Distribution(
        count=stats.count,
        minimum=stats.minimum if math.isfinite(stats.minimum) else None,
        maximum=stats.maximum if math.isfinite(stats.maximum) else None,
        zeros=stats.zeros,
        nans=stats.nans,
        infs=stats.infs,
        exponents=stats.histogram(),
    )
