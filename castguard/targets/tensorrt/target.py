"""TensorRT on a GPU."""

import re
from collections import defaultdict
from collections.abc import Iterator

import onnx_graphsurgeon as gs

from castguard.analysis.cost.roofline import require_gpu
from castguard.analysis.ranges import Ranges
from castguard.base import dtypes
from castguard.base.findings import Finding
from castguard.base.options import BUILDERS
from castguard.base.text import listed
from castguard.graph import ops, plugins, walk
from castguard.graph.edit import Editor, editing
from castguard.graph.products import find_attentions
from castguard.graph.walk import loop_of
from castguard.runtime.simulate.fp16_accumulation import Fp16Accumulation
from castguard.runtime.simulate.simulator import Arithmetic
from castguard.targets.base import Target, support_of
from castguard.transforms import workarounds
from castguard.transforms.qdq import has_zero_point
from castguard.transforms.unfuse.expansion import origin_of
from castguard.transforms.unfuse.rewrite import unfuse

# The products that a tensor core adds at once, on the GPUs that round most often.
SMALLEST_BLOCK = 8
_TAKING_UINT8 = ops.CASTS | ops.SHAPE_READERS | {"Identity"}
_QUANTIZED_OP = re.compile("[Qq]uantize|Integer|QLinear|QGemm|QAttention|NBits|Bnb4")
_REQUANTIZE = "Give castguard the FP32 export instead, with --quantize int8 for 8 bits"
_OTHER_TARGET = "For ONNX Runtime, use --target onnxruntime"


class TensorRTTarget(Target):
    own_backends = BUILDERS
    builds_engines = True
    keeps_fp64 = False

    def _own_arithmetic(self) -> Arithmetic:
        if self.options.precision == "bf16":
            return Arithmetic()
        # Not this machine's GPU, so that a verdict is the same everywhere.
        block = require_gpu(self.options.gpu).block if self.options.gpu else SMALLEST_BLOCK
        return Fp16Accumulation(block, is_compiled=True)

    @property
    def fuses_fp32_accumulators(self) -> bool:
        return self.options.precision == "fp16"

    def unsupported_reason(self, node: gs.Node, opset: int) -> str | None:
        if walk.op_of(node) in ops.RECURRENT and walk.operand(node, 4):
            return "the parser of TensorRT-RTX 1.7 takes sequence_lens only beside FP32"
        return super().unsupported_reason(node, opset)

    def tied_nodes(self, graph: gs.Graph) -> Iterator[tuple[list[gs.Node], str]]:
        """Tie the attentions that add one bias and then a mask to their scores, as T5's do."""
        by_bias = defaultdict(list)
        for each in find_attentions(walk.all_nodes(graph)):
            if len(adds := [node for node in each.between if node.op == "Add"]) > 1:
                for tensor in adds[0].inputs:
                    by_bias[tensor].append([*adds, each.softmax])
        why = "TensorRT-RTX 1.7 crashes if attentions add a shared bias in different types"
        for sharing in by_bias.values():
            if len(sharing) > 1:
                yield [node for nodes in sharing for node in nodes], why

    def legalize(self, graph: gs.Graph, ranges: Ranges) -> Iterator[Finding]:
        yield from _unfuse_fp32_attentions(graph, ranges)
        if any(node.op == "Clip" for node in walk.all_nodes(graph)):
            yield from _rewrite_clips(graph, ranges)
        yield from _separate_casts_from_scans(graph)
        for node in workarounds.shield_fp32_products(graph):
            yield Finding("Two Negs now follow its Cast, so that it builds in FP32.", node.name)
        for node in workarounds.flatten_results(graph):
            yield Finding("Its results now leave it flat, so that it builds.", node.name)
        for fault in self.parse_faults(graph):
            yield Finding(f"{fault}.", severity="warning")
        if names := [tensor.name for tensor in graph.inputs if tensor.shape is None]:
            text = f"TensorRT takes an input without a rank for a scalar: {listed(names, 3)}."
            yield Finding(f"{text} Export it with its shape.", severity="warning")

    def parse_faults(self, graph: gs.Graph) -> Iterator[str]:
        nodes, gaps = walk.all_nodes(graph), defaultdict(list)
        dynamic = [node.name for node in nodes if node.op.startswith("DynamicQuantize")]
        if dynamic and not self.options.plugins:
            yield f"TensorRT has no dynamic INT8 quantization: {listed(dynamic, 3)}. {_REQUANTIZE}"
            return
        for node in nodes:
            step = _REQUANTIZE if _QUANTIZED_OP.search(node.op) else _OTHER_TARGET
            for gap in self._gaps(node):
                gaps[gap, step].append(node.name)
        for (gap, step), names in gaps.items():
            yield f"TensorRT {gap}: {listed(names, 3)}. {step}"

    def _gaps(self, node: gs.Node) -> Iterator[str]:
        """Yield each reason why TensorRT cannot parse a node."""
        op, missing = walk.op_of(node), support_of("tensorrt").missing
        is_custom = node.domain and "trt" not in node.domain and not plugins.is_users_own(node)
        if (is_custom or any(op in each.ops for each in missing)) and not self.options.plugins:
            yield f"has no {op} without a plugin"
            return
        if has_zero_point(node) and not self.is_dla:
            yield "takes no zero point but 0 on a GPU"
            return
        types = {t.dtype for t in (*node.inputs, *node.outputs) if isinstance(t, gs.Variable)}
        takes_uint8 = op in _TAKING_UINT8 or (self.is_dla and op in ops.QUANTIZING)
        for name in sorted(map(dtypes.name_of, types)):
            if any(name in each.types for each in missing):
                yield f"has no type {name}"
            elif name == "uint8" and not takes_uint8:
                yield "takes uint8 only in a Cast at an input or output"


def _unfuse_fp32_attentions(graph: gs.Graph, ranges: Ranges) -> Iterator[Finding]:
    """Spell out each Attention that the plan left in FP32, for which TensorRT has no kernel."""
    attentions = (node for node in walk.all_nodes(graph) if walk.op_of(node) == "Attention")
    if not (nodes := [node for node in attentions if node.outputs[0].dtype == dtypes.FP32]):
        return
    result = unfuse(graph, nodes, ranges.input_shapes)
    for node in walk.all_nodes(graph):
        if node.op == "MatMul" and (origin := origin_of(node)) and origin[0] in result.replaced:
            ranges.flops[node.name] = ranges.flops[origin[0]] // 2
    for name in result.replaced:
        del ranges.flops[name]
        yield Finding("It is FP32, and so is now spelled out in other ops, which build.", name)


def _rewrite_clips(graph: gs.Graph, ranges: Ranges) -> Iterator[Finding]:
    editor = Editor(graph)
    for node in workarounds.fold_bounds(editor):
        yield Finding("Its bounds are now constants, so that it parses as one layer.", node.name)
    for node in workarounds.keep_nans(editor, ranges):
        yield Finding("It meets NaN, which a Where now carries past it.", node.name)
    for node in workarounds.protect_upper_bounds(editor, ranges):
        yield Finding("A Min now enforces the upper bound that a fusion could lose.", node.name)
    editor.finish()


def _separate_casts_from_scans(graph: gs.Graph) -> Iterator[Finding]:
    """Put an Identity before each Cast of a Scan's element, or TensorRT-RTX 1.7 fails to build."""
    casts = [
        (loop.body, consumer)
        for loop in filter(None, map(loop_of, walk.all_nodes(graph)))
        for element in loop.elements
        for consumer in element.outputs
        if ops.is_float_cast(consumer)
    ]
    for editor, (body, cast) in editing(graph, casts):
        # One that an earlier conversion added has been lowered, and now follows the Cast.
        for copy in [node for node in walk.consumers(cast) if walk.op_of(node) == "Identity"]:
            editor.bypass(copy)
        element = cast.inputs[0]
        cast.inputs[0] = editor.compute(body, "Identity", [element], element.name, element.dtype)
        yield Finding("An Identity now separates it from the Scan, so that it builds.", cast.name)
