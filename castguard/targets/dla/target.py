"""The DLA as a target: check the options, and make the graph static and free of copies."""

import math
import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import replace

import numpy as np
import onnx_graphsurgeon as gs

from castguard.analysis.ranges import Ranges
from castguard.base import dtypes
from castguard.base.declare import flag_of
from castguard.base.dtypes import Array
from castguard.base.errors import InputError
from castguard.base.findings import Finding
from castguard.base.options import Options
from castguard.base.text import counted
from castguard.data.fit import dims_text, is_dynamic
from castguard.graph import edit, ir, ops, walk
from castguard.graph.canonicalize import canonicalize, correct_output_shapes, inferred_outputs
from castguard.graph.weights import Weight, weight_of
from castguard.runtime.batching import Feed
from castguard.runtime.kernels import Kernels, fed_tensors, is_random
from castguard.runtime.simulate.fp16_accumulation import Fp16Accumulation
from castguard.runtime.simulate.simulator import Arithmetic
from castguard.targets.dla.building import DlaSettings
from castguard.targets.dla.limits import batch_of, dimensions, is_static, table_of
from castguard.targets.dla.placement import DlaArithmetic
from castguard.targets.tensorrt.target import SMALLEST_BLOCK, TensorRTTarget
from castguard.transforms.qdq import has_zero_point

# A result larger than this and than its inputs would bloat the file. TensorRT folds it itself.
_MOST_ELEMENTS = 2**20
# ONNX Runtime does not round as these types do.
_FOLDED_TYPES = dtypes.NUMBERS - dtypes.LOW_PRECISION


class DlaTarget(TensorRTTarget):
    """A DLA. With GPU fallback, the other nodes run on TensorRT and get its workarounds."""

    needs_static_shapes = True
    computes_fp32 = False
    is_dla = True
    opset = 20
    runtimes = ("tensorrt",)

    def __init__(self, options: Options) -> None:
        self.device = table_of(options.target)
        super().__init__(options)
        asked = options.gpu_fallback
        if asked and not self.device.has_gpu_fallback:
            cause = f"the DLA of {self.device.title} has no GPU fallback"
            raise InputError(cause, "Leave --gpu-fallback out, or use --target tensorrt.")
        self.gpu_fallback = self.device.has_gpu_fallback if asked is None else asked
        if self.gpu_fallback:
            return
        if options.overflow in ("nan", "flag", "assert"):
            cause = f"--overflow {options.overflow} counts in integers, which needs GPU fallback"
            raise InputError(cause, "Leave it out.")
        # A guard's Clip works on FP32 or integers, so it would have nowhere to run.
        self.options = replace(self.options, overflow="none", assert_integers=False)

    def _check_device(self) -> None:
        options, device = self.options, self.device
        types = " and ".join(["FP16", *map(str.upper, device.schemes)])
        cause = f"the DLA of {device.title} computes only in {types}"
        if "bf16" in (options.precision, *options.io_type.values()):
            raise InputError(f"{cause}, not BF16", "Use fp16, or --target tensorrt.")
        if options.quantize and options.quantize not in device.schemes:
            name, is_stored = options.quantize.upper(), options.quantize in device.storage_schemes
            cause += f"; there {name} is only a storage format" if is_stored else f", not {name}"
            others = " or ".join(device.schemes)
            step = f"Use --quantize {others}" if others else "Leave --quantize out"
            raise InputError(cause, f"{step}, or use --target tensorrt.")

    def _own_arithmetic(self) -> Arithmetic:
        gpu = Fp16Accumulation(SMALLEST_BLOCK, is_compiled=True) if self.gpu_fallback else None
        return DlaArithmetic(self.options.target, gpu)

    @property
    def fuses_fp32_accumulators(self) -> bool:
        return self.gpu_fallback

    def fix_given_shapes(self, graph: gs.Graph) -> None:
        """Apply a validated --shape before the data is read, so that the data is cut to fit it."""
        options = self.options
        for option in ("min_shapes", "opt_shapes", "max_shapes"):
            if getattr(options, option):
                raise InputError(f"a DLA takes one shape, so no {flag_of(option)}", "Use --shape.")
        inputs = {tensor.name: tensor for tensor in graph.inputs}
        sizes = {
            symbol: size
            for name, shape in options.shape.items()
            for symbol, size in zip(inputs[name].shape or (), shape, strict=False)
            if isinstance(symbol, str)
        }
        for name, tensor in inputs.items():
            if name in options.shape:
                self._fix(tensor, options.shape[name])
            elif tensor.shape is not None:
                tensor.shape = [sizes.get(d, d) if isinstance(d, str) else d for d in tensor.shape]

    def _fix(self, tensor: gs.Tensor, shape: Sequence[int]) -> None:
        # In fewer than four dimensions, a first one that the model left free is still its batch.
        has_free_batch = len(shape) > 1 and tensor.shape and is_dynamic(tensor.shape[0])
        batch = max(batch_of(shape), shape[0] if has_free_batch else 1)
        if batch > self.device.largest_batch:
            raise InputError(
                f"{tensor.name!r} is {dims_text(shape)}, a batch of {batch}, but the DLA of "
                f"{self.device.title} takes at most {self.device.largest_batch}",
                "Give a smaller batch with --shape, or export the model with one.",
            )
        tensor.shape = list(shape)

    def adapt(
        self, graph: gs.Graph, feeds: Iterable[Feed], spared: Collection[str]
    ) -> Iterator[Finding]:
        seen = [{name: values.shape for name, values in feed.items()} for feed in feeds]
        for tensor in graph.inputs:
            first, *others = dict.fromkeys(shapes[tensor.name] for shapes in seen)
            if others:
                raise InputError(
                    f"a DLA needs static shapes, but the data gives {tensor.name!r} both "
                    f"{dims_text(first)} and {dims_text(others[0])}",
                    "Pad or crop the samples to one shape.",
                )
            self._fix(tensor, first)
        count = len(walk.all_nodes(graph))
        while _fold_constants(graph, spared):
            pass
        folded = counted(max(count - len(walk.all_nodes(graph)), 0), "node")
        _remove_copies(graph)
        correct_output_shapes(graph)
        self.adapt_constants(graph)
        yield Finding(f"Made the shapes static, and folded {folded} into constants.")

    def adapt_constants(self, graph: gs.Graph) -> None:
        """Give scalar and 1D constants the rank of the result, where the DLA refuses them."""
        limits = self.device.limit
        refusing = {op for x in limits if x.measure == "broadcast_constant_ranks" for op in x.ops}
        editor = edit.Editor(graph)
        for node in graph.nodes:
            rank = len(node.outputs[0].shape or ()) if walk.op_of(node) in refusing else 0
            for index, tensor in enumerate(list(node.inputs) if rank > 1 else ()):
                if isinstance(tensor, gs.Constant) and len(weight_of(tensor).shape) < 2:
                    values = weight_of(tensor).read().reshape([1] * (rank - 1) + [-1])
                    name = f"{tensor.name}_{rank}d"
                    node.inputs[index] = editor.constant(name, Weight.of(values))

    def legalize(self, graph: gs.Graph, ranges: Ranges) -> Iterator[Finding]:
        if self.gpu_fallback:
            yield from super().legalize(graph, ranges)

    def dla_settings(self, graph: gs.Graph) -> DlaSettings:
        has_uint8 = any(tensor.dtype in {np.dtype(np.uint8)} for tensor in walk.all_tensors(graph))
        needs_flag = has_uint8 or any(map(has_zero_point, walk.all_nodes(graph)))
        options = self.options
        return DlaSettings(options.target, options.dla_core, self.gpu_fallback, needs_flag)

    def builder_refusal(self, version: str, is_rtx: bool, dla_cores: int) -> str | None:
        device, core = self.device, self.options.dla_core
        release = (*map(int, re.findall(r"\d+", version)), 0, 0, 0)[:3]
        if is_rtx:
            cause = "TensorRT-RTX cannot build for a DLA"
        elif release < device.oldest_tensorrt or release in device.tensorrt_without_dla:
            cause = f"TensorRT {version} has no strongly typed DLA on {device.title}"
        elif not dla_cores:
            cause = "this machine has no DLA core"
        elif core >= dla_cores:
            return f"--dla-core is {core}, but the last core of this machine is {dla_cores - 1}"
        else:
            return None
        return f"{cause}; --target {self.options.target} needs {device.needs}"


def _remove_copies(graph: gs.Graph) -> None:
    """Remove each Identity and each Dropout that does not train, since a DLA may lack them."""
    editor = edit.Editor(graph)
    for node in list(graph.nodes):
        is_copy = walk.op_of(node) in ("Identity", "Dropout") and not is_random(node)
        if is_copy and not any(t.outputs or t in editor.interface for t in node.outputs[1:]):
            node.outputs = node.outputs[:1]
            editor.bypass(node)
    editor.finish()


def _fold_constants(graph: gs.Graph, spared: Collection[str]) -> bool:
    """Infer and fold each node in turn. Return whether another sweep may find more."""
    edit.replace_contents(graph, canonicalize(graph))
    editor, kernels = edit.Editor(graph), Kernels(graph)
    has_changed = False
    for node in list(graph.nodes):
        _infer_shapes(node, graph.opset)
        if walk.op_of(node) == "If" and isinstance(node.inputs[0], gs.Constant):
            _inline_branch(editor, node)
            has_changed = True
        elif node.name not in spared and editor.interface.isdisjoint(node.outputs):
            for tensor, values in _results(node, kernels).items():
                edit.redirect(tensor, ir.Constant(tensor.name, Weight.of(values)))
                has_changed = True
    editor.finish()
    return has_changed


def _infer_shapes(node: gs.Node, opset: int) -> None:
    outputs = {tensor.name: tensor for tensor in node.outputs if tensor.name}
    if node.domain or walk.bodies(node) or all(map(is_static, outputs.values())):
        return
    for found in inferred_outputs(node, opset):
        if found.name in outputs and is_static(found):
            outputs[found.name].shape = found.shape


def _results(node: gs.Node, kernels: Kernels) -> dict[gs.Tensor, Array]:
    """Return the values of a node's outputs, if they are constant and worth storing."""
    op, outputs = walk.op_of(node), [tensor for tensor in node.outputs if tensor.name]
    if op in ops.SHAPE_READERS and is_static(node.inputs[0]):
        shape = dimensions(node.inputs[0])[node.attrs.get("start") : node.attrs.get("end")]
        return {outputs[0]: np.array(shape if op == "Shape" else math.prod(shape), np.int64)}
    fed = [tensor for tensor in fed_tensors(node) if isinstance(tensor, gs.Constant)]
    if (
        len(fed) != len(set(walk.reads(node)))
        or op in ops.QUANTIZING
        or is_random(node)
        or walk.bodies(node)
        or not all(tensor.dtype in _FOLDED_TYPES for tensor in (*fed, *outputs))
    ):
        return {}
    values = [weight_of(tensor).read() for tensor in fed]
    results = kernels.kernel_for(node, values)(values)
    most = max([_MOST_ELEMENTS, *(array.size for array in values)])
    is_small = all(array.size <= most for array in results)
    return dict(zip(outputs, results, strict=True)) if is_small else {}


def _inline_branch(editor: edit.Editor, node: gs.Node) -> None:
    """Replace an If on a constant, as exporters write for a squeeze, by the branch it takes."""
    assert isinstance(node.inputs[0], gs.Constant)
    is_true = weight_of(node.inputs[0]).read().item()
    taken = node.attrs.pop("then_branch" if is_true else "else_branch")
    editor.graph.nodes.extend(taken.nodes)
    results = list(node.outputs)
    editor.remove(node)
    for inner, outer in zip(taken.outputs, results, strict=True):
        editor.connect(editor.graph, "Identity", [inner], outer)
