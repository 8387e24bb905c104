"""Bring a model to the opset, float types and standard ops that the later passes need."""

from collections import Counter
from collections.abc import Iterator
from contextlib import suppress

import onnx
import onnx_graphsurgeon as gs

from castguard.analysis.ranges import Ranges
from castguard.base import dtypes
from castguard.base.errors import GraphError, InputError
from castguard.base.findings import Finding, Section
from castguard.base.options import OLDEST_OPSET, Options
from castguard.base.schemes import QDQ_OPSET
from castguard.base.text import counted, listed
from castguard.graph import edit, retype, walk
from castguard.graph.canonicalize import validate, validate_types
from castguard.graph.opset import convert_opset
from castguard.pipeline.base import Context, Pass, warning
from castguard.targets.base import target_for
from castguard.transforms.qdq import is_quantizer
from castguard.transforms.unfuse.rewrite import best_opset, fused_nodes, refused_nodes, unfuse
from castguard.verify.reference_graph import load_error

# Conv, the pools and many others take BF16 from this opset on.
_BF16_OPSET = 22


class Prepare(Pass):
    """Remove unused nodes, convert the opset, demote FP64, and adapt the graph to the target."""

    name = "prepare"
    preserves = (Ranges,)

    def run(self, graph: gs.Graph, context: Context) -> Iterator[Finding]:
        options = context.options
        if options.quantize and any(map(is_quantizer, walk.all_nodes(graph))):
            raise InputError("the model already has Q/DQ nodes", "Leave --quantize out.")
        count, known = len(walk.all_nodes(graph)), _computed_tensors(graph)
        edit.prune(graph)
        if unused := count - len(walk.all_nodes(graph)):
            yield Finding(f"Removed {counted(unused, 'node')} that no output needs.")
        yield from self._move_opset(graph, context)
        if ranges := context.get(Ranges):
            new = (n for n in walk.all_nodes(graph) if (n.op, n.outputs[0].name) not in known)
            known |= {(node.op, node.outputs[0].name) for node in new if ranges.derive_for(node)}
        has_fp64 = any(tensor.dtype in {dtypes.FP64} for tensor in walk.all_tensors(graph))
        if has_fp64 and not context.target.keeps_fp64:
            yield _demote_fp64(graph)
        feeds = (feed for eval_set in context.reference.eval_sets for feed in eval_set.feeds())
        # The reference widens these Casts, so folding them would keep what it repairs.
        adapted = list(context.target.adapt(graph, feeds, context.reference.wrapping_casts))
        yield from adapted
        if not _computed_tensors(graph) <= known:
            context.drop_analyses()
        elif adapted and ranges:
            for name in ranges.flops.keys() - {node.name for node in walk.all_nodes(graph)}:
                del ranges.flops[name]

    def _move_opset(self, graph: gs.Graph, context: Context) -> Iterator[Finding]:
        before, newest = graph.opset, onnx.defs.onnx_opset_version()
        options = context.options
        needed = QDQ_OPSET if options.quantize else OLDEST_OPSET
        least = _BF16_OPSET if options.precision == "bf16" else needed
        if context.target.builds_engines:
            least = max(least, best_opset(graph))
        wanted = options.opset or context.target.opset or max(before, least)
        if options.opset and options.opset > newest:
            cause = f"--opset is {options.opset}"
            raise InputError(cause, f"The installed ONNX knows up to {newest}.")
        if wanted == before:
            return
        try:
            _convert(graph, wanted)
        except GraphError as error:
            cause = f"the model cannot be converted from opset {before} to {wanted}: {error}"
            if before < needed < wanted and not (options.opset or context.target.opset):
                with suppress(GraphError):
                    _convert(graph, needed)
            if options.opset or graph.opset < needed:
                raise InputError(cause, f"Export it with opset {wanted}.") from error
            lacks_bf16 = options.precision == "bf16" and not context.target.opset
            effect = "Ops without BF16 stay FP32" if lacks_bf16 else "The opset stays"
            yield warning(f"{effect}, because {cause}.")
        if graph.opset != before:
            yield Finding(f"Converted from opset {before} to {graph.opset}.")


def _convert(graph: gs.Graph, version: int) -> None:
    convert_opset(converted := edit.clone(graph), version)
    if version < graph.opset:
        # An older op may infer other shapes, which ONNX's converter does not notice.
        validate(converted)
    elif version > OLDEST_OPSET:
        _require_kernels(converted)
    edit.replace_contents(graph, converted)


def _require_kernels(graph: gs.Graph) -> None:
    """Raise unless ONNX Runtime, which lags behind ONNX, can load the graph to check it."""
    widened = edit.clone(graph)
    retype.widen_floats(widened)
    if error := load_error(widened):
        retype.widen_floats(widened, {dtypes.FP64})
        if load_error(widened):
            raise error


def _demote_fp64(graph: gs.Graph) -> Finding:
    demoted = edit.clone(graph)
    retype.widen_floats(demoted, {dtypes.FP64})
    retype.set_interface_types(demoted, retype.interface_types(graph))
    try:
        validate_types(demoted)
    except GraphError as error:
        return warning(f"FP64 stays, since the graph needs it: {error}")
    edit.replace_contents(graph, demoted)
    message = "FP64 is now FP32 inside the model, as in TensorRT. --target onnxruntime keeps it."
    return warning(message)


def _computed_tensors(graph: gs.Graph) -> set[tuple[str, str]]:
    return {(node.op, tensor.name) for node in walk.all_nodes(graph) for tensor in node.outputs}


class Unfuse(Pass):
    """Rewrite fused nodes in standard ops. One with no exact rewrite stays, with a warning."""

    name = "unfuse"
    is_listed_when_idle = False

    def applies_to(self, options: Options) -> bool:
        return target_for(options).builds_engines

    def run(self, graph: gs.Graph, context: Context) -> Iterator[Finding | Section]:
        if not fused_nodes(graph):
            return
        if graph.opset < OLDEST_OPSET:
            step = "Put the pass 'prepare' before this one."
            yield warning(f"Fused ops stay in opset {graph.opset}. {step}")
            return
        seen = (context.reference.ranges or context.ranges(graph)).input_shapes
        result = unfuse(graph, refused_nodes(graph, seen), seen)
        if counts := Counter(result.replaced.values()):
            nodes = counted(counts.total(), "node")
            summary = f"{nodes} that TensorRT refuses, rewritten in ops that it takes"
            rows = [(op, str(count)) for op, count in counts.most_common()]
            yield Section("Fused ops", summary, ("Op", "Nodes"), rows)
        for reason in dict.fromkeys(result.left.values()):
            left = listed((name for name, why in result.left.items() if why == reason), 3)
            yield warning(f"Left fused, since {reason}: {left}.")
