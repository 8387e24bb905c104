"""How the WebGPU provider adds, as seen in runs of its plugin 0.4.0."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_graphsurgeon as gs

from castguard.base.dtypes import FP16, FP32, Array
from castguard.graph import walk
from castguard.graph.weights import round_through
from castguard.runtime.simulate import products
from castguard.runtime.simulate.fp16_accumulation import Fp16Accumulation
from castguard.runtime.simulate.simulator import Accumulator

_POOLS = ("AveragePool", "GlobalAveragePool")
# These store their sum in FP16 before they divide it, or take its root or its logarithm.
_STORING_A_SUM = (*_POOLS, "ReduceMean", "ReduceL2", "ReduceLogSumExp")
# A pool with so many terms, and no more results, adds in a tree. Any other adds them one by one.
_TERMS_OF_A_TREE, _RESULTS_OF_A_TREE = 128, 3000


@dataclass(frozen=True)
class WebGpuArithmetic(Fp16Accumulation):
    """Rounds most sums to FP16 after each term, and a reduction's once, as plugin 0.4.0 does."""

    block: int = 1

    def accumulators(self, graph: gs.Graph) -> Mapping[str, Accumulator]:
        nodes = (node for node in walk.all_nodes(graph) if walk.op_of(node) in _STORING_A_SUM)
        reductions = {node.name: self._reduce for node in nodes if node.inputs[0].dtype in {FP16}}
        return {**super().accumulators(graph), **reductions}

    def _block_of(self, node: gs.Node) -> int:
        # With both operands along the sum, the kernel takes dot products of four.
        return 4 if node.attrs.get("transB") and not node.attrs.get("transA") else self.block

    def _reduce(
        self, node: gs.Node, operands: Sequence[Array], exact: Callable[[], Array]
    ) -> tuple[Array, float]:
        values, result = operands[0], exact()
        terms = math.prod(node.attrs.get("kernel_shape", [values.size // max(result.size, 1)]))
        is_tree = terms >= _TERMS_OF_A_TREE and result.size <= _RESULTS_OF_A_TREE
        if node.op in _POOLS and values.size and not is_tree:
            return self._pool_one_by_one(node, values, result.shape)
        with np.errstate(all="ignore"):
            if node.op == "ReduceL2":
                result = np.sqrt(round_through(sums := np.asarray(np.square(result)), FP16))
            elif node.op == "ReduceLogSumExp":
                result = np.log(round_through(sums := np.asarray(np.exp(result)), FP16))
            else:
                result = round_through(sums := np.asarray(result * terms), FP16) / max(terms, 1)
        # An infinite operand is another node's overflow.
        peak = np.abs(sums).max(initial=0) if np.isfinite(values).all() else 0
        return np.asarray(result), float(peak)

    def _pool_one_by_one(
        self, node: gs.Node, image: Array, shape: Sequence[int]
    ) -> tuple[Array, float]:
        """Add each window as a Conv with a filter of ones does, and divide by its count."""
        window = node.attrs.get("kernel_shape", image.shape[2:])
        rank, attributes = len(window), dict(node.attrs)
        # With ceil_mode, the last windows may reach past the padding.
        pads = attributes.get("pads", [0] * 2 * rank)
        beyond = np.array(attributes.get("strides", [1] * rank)) * attributes.get("ceil_mode", 0)
        attributes["pads"] = [*pads[:rank], *(pads[rank:] + beyond)]
        conv, ones = gs.Node("Conv", attrs=attributes), np.ones((1, 1, *window), FP32)
        kept: Any = (slice(None), 0, *map(slice, shape[2:]))
        sums, peak = self._sums(conv, image.reshape(-1, 1, *image.shape[2:]), ones)
        counts = np.array(ones.size, FP32)
        if not attributes.get("count_include_pad"):
            inside = np.ones((1, 1, *image.shape[2:]), FP32)
            counts = products.compute(conv, inside, ones, _add_in_fp32)[kept]
        return (sums[kept] / counts).reshape(shape), peak


def _add_in_fp32(sums: Array, left: Array, right: Array) -> None:
    sums += left @ right.reshape(*sums.shape[:-2], -1, sums.shape[-1])
