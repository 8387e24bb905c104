"""ONNX Runtime's CUDA and WebGPU providers: what each allows."""

from collections.abc import Iterator, Sequence

import onnx_graphsurgeon as gs

from castguard.analysis.ranges import Ranges
from castguard.base.dtypes import INT64
from castguard.base.errors import InputError
from castguard.base.findings import Finding
from castguard.graph import walk
from castguard.graph.edit import editing
from castguard.runtime.simulate.simulator import Arithmetic
from castguard.targets.base import Target
from castguard.targets.onnxruntime.webgpu_arithmetic import WebGpuArithmetic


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
