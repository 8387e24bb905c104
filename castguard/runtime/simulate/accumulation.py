"""The simulator's second opinion: kernels that also accumulate in FP16."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import onnx_graphsurgeon as gs

from castguard.base import dtypes
from castguard.base.dtypes import Array
from castguard.graph import walk
from castguard.graph.attention import find_attentions
from castguard.graph.products import folded_scale
from castguard.runtime.batching import Run
from castguard.runtime.kernels import Kernels
from castguard.runtime.simulate.accumulators import add_in_fp16, adds_in_fp16
from castguard.runtime.simulate.rewrite import simulated
from castguard.runtime.stepper import Stepper


class Fp16AccumulationModel:
    """With `is_compiled`, two scalings come after the sum, as they do in a TensorRT engine.

    One is a scalar on an operand, which becomes the GEMM's `alpha`. The other is the division by
    the softmax sum in a fused attention, whose weights until then are 1 at their largest.
    """

    def __init__(self, graph: gs.Graph, is_compiled: bool = False) -> None:
        self._graph, self._kernels = graph, Kernels(graph)
        nodes = list(filter(adds_in_fp16, walk.all_nodes(graph)))
        # For each node that would add in FP16: the largest partial sum so far, without rounding.
        self.peaks = {node.name: 0.0 for node in nodes}
        self._scales = {node.name: folded_scale(node) for node in nodes if is_compiled}
        attentions = find_attentions(walk.all_nodes(graph)) if is_compiled else []
        self._unnormalized = {each.weighted_sum.name for each in attentions if each.is_p_times_v}

    def runner(self) -> Run:
        return Stepper(simulated(self._graph), self._observe, kernels=self._kernels).run

    def _observe(
        self, node: gs.Node | None, outputs: list[gs.Tensor], live: Mapping[gs.Tensor, Any]
    ) -> None:
        if node is None or node.name not in self.peaks:
            return
        left, right, *bias = (live[tensor] for tensor in node.inputs if tensor.name)
        result, scale = live[outputs[0]], self._late_scale(node, left)
        if scale is None:
            peak = add_in_fp16(node, [left, right, *bias], result, self._kernels)
        else:
            with np.errstate(all="ignore"):
                result /= scale
                operands = [left / scale, right, *(each / scale for each in bias)]
                peak = add_in_fp16(node, operands, result, self._kernels)
                # A sum that was not tried exactly overflows all the same.
                if not bias:
                    result[np.abs(result) > dtypes.limits(dtypes.FP16)[1]] *= np.inf
                result *= scale
        self.peaks[node.name] = max(self.peaks[node.name], peak)

    def _late_scale(self, node: gs.Node, left: Array) -> Array | None:
        """The factor that the kernel leaves out of its first operand, and applies to the sum."""
        scale = np.array(self._scales.get(node.name, 1.0), np.float32)
        if node.name in self._unnormalized and left.size:
            largest = left.max(axis=-1, keepdims=True)
            return np.where(largest > 0, largest, 1) * scale
        return None if scale == 1 or not np.isfinite(scale) else scale
