"""The simulator's second opinion: kernels that also accumulate in FP16."""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from typing import Any

import onnx_graphsurgeon as gs

from castguard.graph import walk
from castguard.graph.fingerprint import Fingerprints
from castguard.judge.compare import Judge, Verdict
from castguard.judge.suite import Suite
from castguard.precision.accumulators import add_in_fp16, adds_in_fp16
from castguard.precision.simulate import simulated
from castguard.runtime.kernels import Kernels
from castguard.runtime.stepper import Stepper

# It is several times slower than the plain simulator, so it gets as many samples as this allows.
_FLOPS, _MOST_SAMPLES = 2e9, 8


@dataclass(frozen=True)
class Prediction:
    verdict: Verdict
    # By node name: the largest partial sum, as it is without rounding.
    peaks: dict[str, float]


class Pessimist:
    def __init__(self) -> None:
        self._fingerprints = Fingerprints()
        self._last: tuple[Hashable, Prediction] | None = None

    def predict(self, graph: gs.Graph, suite: Suite, judge: Judge) -> Prediction | None:
        """None if nothing in `graph` would add in FP16. Raises GraphError if it does not run."""
        peaks = {node.name: 0.0 for node in walk.all_nodes(graph) if adds_in_fp16(node)}
        if not peaks:
            return None
        question = (self._fingerprints.of(graph), suite.expected, tuple(suite.indices))
        if self._last is not None and self._last[0] == question:
            return self._last[1]
        kernels = Kernels(graph)

        def observe(
            node: gs.Node | None, made: list[gs.Tensor], live: Mapping[gs.Tensor, Any]
        ) -> None:
            if node is not None and node.name in peaks:
                operands = [live[tensor] for tensor in node.inputs if tensor.name]
                peak = add_in_fp16(node, operands, live[made[0]], kernels)
                peaks[node.name] = max(peaks[node.name], peak)

        stepper = Stepper(simulated(graph), observe, kernels=kernels)
        prediction = Prediction(suite.judge(stepper.run, judge), peaks)
        self._last = question, prediction
        return prediction


def affordable(suite: Suite, total_flops: int) -> Suite:
    count = int(_FLOPS * len(suite.indices) / max(total_flops, 1))
    return suite.subset(suite.indices[: min(max(count, 1), _MOST_SAMPLES)])
