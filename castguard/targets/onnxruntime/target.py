"""ONNX Runtime's CUDA and WebGPU providers: what each allows, and how WebGPU adds."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_graphsurgeon as gs

from castguard.analysis.ranges import Ranges
from castguard.base.dtypes import FP16, FP32, INT64, Array
from castguard.base.errors import InputError
from castguard.base.findings import Finding
from castguard.graph import walk
from castguard.graph.edit import editing
from castguard.graph.weights import round_through
from castguard.runtime.simulate import products
from castguard.runtime.simulate.fp16_accumulation import Fp16Accumulation
from castguard.runtime.simulate.simulator import Accumulator, Arithmetic
from castguard.targets.base import Target

_POOLS = ("AveragePool", "GlobalAveragePool")
# These store their sum in FP16 before they divide it, or take its root or its logarithm.
_STORING_A_SUM = (*_POOLS, "ReduceMean", "ReduceL2", "ReduceLogSumExp")
# A pool with so many terms, and no more results, adds in a tree. Any other adds them one by one.
_TERMS_OF_A_TREE, _RESULTS_OF_A_TREE = 128, 3000


class OnnxRuntimeTarget(Target):
    """The CUDA provider. It asks cuBLAS and cuDNN for FP32 accumulators."""

    own_backends = ("ort-cuda",)
    overflow = "assert"
    falls_back_to_cpu = True

    @property
    def runtimes(self) -> Sequence[str]:
        """The runtimes to plan for. With `--backend ort-webgpu`, CUDA is not among them."""
        return [] if "ort-webgpu" in self.options.backends else super().runtimes


class WebGpuTarget(Target):
    own_backends = ("ort-webgpu",)
    falls_back_to_cpu = True

    @property
    def arithmetic(self) -> Arithmetic:
        """Its kernels are known, so `--accumulate fp16` changes nothing."""
        return WebGpuArithmetic()

    def unsupported_reason(self, node: gs.Node, opset: int) -> str | None:
        if walk.op_of(node) == "Einsum" and _sums_beyond_a_product(node.attrs["equation"]):
            return "WebGPU adds its terms in FP16, in an order that is not simulated"
        return super().unsupported_reason(node, opset)

    def legalize(self, graph: gs.Graph, ranges: Ranges) -> Iterator[Finding]:
        broken = [pair for pair in walk.scoped_nodes(graph) if _is_miscomputed(pair[1])]
        for editor, (scope, conv) in editing(graph, broken):
            _, channels, *window = _filter_shape(conv)
            ends = [0, -channels % 4, *[0] * len(window)]
            pads = editor.constant(f"{conv.name}_pads", [0] * len(ends) + ends, INT64)
            for index, each in enumerate(conv.inputs[:2]):
                name = f"{each.name}_padded"
                conv.inputs[index] = editor.compute(scope, "Pad", [each, pads], name, each.dtype)
            yield Finding("Its channels are padded with zeros, or WebGPU misreads them.", conv.name)

    def _check_device(self) -> None:
        super()._check_device()
        if "bf16" in (self.options.precision, *self.options.io_type.values()):
            raise InputError("WebGPU has no BF16 kernels", "Use fp16, or another --target.")


def _sums_beyond_a_product(equation: str) -> bool:
    """Whether an Einsum has a sum that is not one between two operands, as a MatMul's is."""
    given, arrow, result = equation.partition("->")
    operands = given.split(",")
    summed = {
        c for c in given if c.isalpha() and (c not in result if arrow else given.count(c) > 1)
    }
    return any(len(operands) != 2 or not all(c in each for each in operands) for c in summed)


def _filter_shape(conv: gs.Node) -> list[int]:
    """Return the shape of a Conv's weights, with 0 for an unknown size."""
    return [size if isinstance(size, int) else 0 for size in conv.inputs[1].shape or (0, 0)]


def _is_miscomputed(node: gs.Node) -> bool:
    """Whether plugin 0.4.0 reads a Conv's channels in threes, which it gets wrong in any type."""
    if walk.op_of(node) != "Conv" or node.attrs.get("group", 1) != 1:
        return False
    filters, channels, *_ = _filter_shape(node)
    return filters % 4 == 0 and channels > 3 and channels % 3 == 0 and channels % 4 != 0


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
