"""The arithmetic of kernels that accumulate a matrix product or a convolution in FP16."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import onnx_graphsurgeon as gs

from castguard.base import dtypes
from castguard.base.dtypes import FP16, FP32, Array
from castguard.base.text import counted
from castguard.graph import ops, walk
from castguard.graph.products import find_attentions, folded_scale
from castguard.runtime.simulate import products
from castguard.runtime.simulate.block_sums import add_products
from castguard.runtime.simulate.simulator import Accumulator, Arithmetic

_FP16_MAX = dtypes.limits(FP16)[1]
# A sum that overflows is measured again on operands that are each so much smaller.
_SHRINKING = 2**-12


@dataclass(frozen=True)
class Fp16Accumulation(Arithmetic):
    """FP16 sums that are rounded after each `block` of products: 8 or 16 on tensor cores, else 1.

    With `is_compiled`, the builder may pick FP32 instead, and two scalings follow the sum, as in
    TensorRT. One is a scalar on an operand, which becomes the GEMM's `alpha`. The other is the
    division by the softmax sum in a fused attention, whose weights until then are at most 1.
    """

    block: int
    is_compiled: bool = False
    # The nodes whose kernels in a real engine are named for an FP32 accumulator.
    named_fp32: frozenset[str] = frozenset()

    @property
    def name(self) -> str:
        how = "one product" if self.block == 1 else f"{self.block} products"
        name = f"FP16 accumulators that add {how} at a time"
        if self.named_fp32:
            name += f", except for {counted(len(self.named_fp32), 'node')} with FP32 kernel names"
        return f"{name}, and FP32 ones" if self.is_compiled else name

    @property
    def is_narrow(self) -> bool:
        return True

    @property
    def may_be_fp32(self) -> bool:
        return self.is_compiled

    def accumulators(self, graph: gs.Graph) -> Mapping[str, Accumulator]:
        nodes = list(filter(self._accumulates, walk.all_nodes(graph)))
        if not self.is_compiled:
            return {node.name: partial(self._accumulate, 1.0, False) for node in nodes}
        attentions = find_attentions(walk.all_nodes(graph))
        fused = {each.weighted_sum for each in attentions if each.is_p_times_v}
        return {n.name: partial(self._accumulate, folded_scale(n), n in fused) for n in nodes}

    def _accumulates(self, node: gs.Node) -> bool:
        """Whether a node is an FP16 product. Those of BF16 or quantized values sum in 32 bits."""
        if not ops.is_bilinear(node) or node.inputs[0].dtype not in {FP16}:
            return False
        is_quantized = any(producer.op == "DequantizeLinear" for producer in walk.producers(node))
        # A depthwise convolution has no matrices for tensor cores, and few terms.
        is_depthwise = node.attrs.get("group", 1) > 1 and 1 in (node.inputs[1].shape or ())[1:2]
        is_exempt = node.name in self.named_fp32 or (is_depthwise and self.block > 1)
        return not (is_quantized or is_exempt)

    def _block_of(self, node: gs.Node) -> int:
        return self.block

    def _accumulate(
        self, alpha: float, is_attention: bool, node: gs.Node, operands: Sequence[Array], _: object
    ) -> tuple[Array, float]:
        left, right, *biases = operands
        with np.errstate(all="ignore"):
            sums, peak = self._sums(node, left, right)
            # Where a scaling comes is of little matter to the rounding, but decides an overflow.
            scale = np.array(alpha if 0 < abs(alpha) < math.inf else 1, FP32)
            bound = peak = peak / abs(float(scale))
            if is_attention and left.size and right.size:
                bound = left.shape[-1] * float(np.abs(right).max() / abs(scale))
                if bound > _FP16_MAX:
                    largest = left.max(axis=-1, keepdims=True)
                    scale = np.where(largest > 0, largest, 1) * scale
            if max(bound, peak * abs(alpha)) > _FP16_MAX and np.any(scale != 1):
                sums, peak = self._sums(node, left / scale, right)
                sums *= scale
            products.finish(node, sums, biases)
        return sums, peak

    def _sums(self, node: gs.Node, left: Array, right: Array) -> tuple[Array, float]:
        """Return the sums, and the largest that any was on its way, even if that overflowed."""

        def add(sums: Array, a: Array, b: Array) -> None:
            peaks.append(add_products(sums, a, b, self._block_of(node)))

        peaks = [0.0]
        sums = products.compute(node, left, right, add)
        if max(peaks) < math.inf:
            return sums, max(peaks)
        peaks = [0.0]
        # An infinite operand is another node's overflow.
        small = (np.nan_to_num(x * _SHRINKING, posinf=0, neginf=0) for x in (left, right))
        products.compute(node, next(small), next(small), add)
        return sums, max(peaks) / _SHRINKING**2
