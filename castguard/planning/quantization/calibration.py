"""Ask ModelOpt's quantizer for the pairs, and keep those that the plan allows."""

from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np
import onnx
import onnx_graphsurgeon as gs

from castguard.base.formats.plan import Plan
from castguard.base.staging import temporary_folder
from castguard.graph import ops, walk
from castguard.graph.edit import Editor
from castguard.graph.save import save_model
from castguard.planning.planner import Reasons
from castguard.runtime.batching import Feed
from castguard.runtime.session import as_type
from castguard.transforms import modelopt
from castguard.transforms.fp32_graph import Fp32Graph
from castguard.transforms.qdq import Sites, read_sites


class _Reader:
    """The calibration data reader that ModelOpt expects. It holds one sample at a time."""

    def __init__(self, graph: gs.Graph, samples: Iterable[Feed]) -> None:
        self._inputs, self._samples = graph.inputs, samples
        self.rewind()

    def _feeds(self) -> Iterator[Feed]:
        for feed in self._samples:
            yield {t.name: as_type(feed[t.name], t.dtype) for t in self._inputs}

    def rewind(self) -> None:
        self._left = self._feeds()

    def get_first(self) -> Feed:
        return next(self._feeds())

    def get_next(self) -> Feed | None:
        return next(self._left, None)


def calibrate(fp32: Fp32Graph, samples: Iterable[Feed], mode: str, for_dla: bool) -> Sites:
    """Changes `fp32`. ModelOpt gets FP32, since on a CPU it could not run FP16 truthfully."""
    graph, editor = fp32.graph, Editor(fp32.graph)
    # What stands in for the plan's Casts would hide the patterns that ModelOpt looks for.
    for node in walk.all_nodes(graph):
        if node.name in fp32.narrowing_casts:
            editor.bypass(node)
    editor.finish()
    with temporary_folder() as folder:
        source, result = Path(folder, "model.onnx"), Path(folder, "quantized.onnx")
        is_split = len(save_model(graph, source)) > 1
        modelopt.quantize(source, result, mode, _Reader(graph, samples), for_dla, is_split)
        return read_sites(onnx.load(result))


def allowed_sites(graph: gs.Graph, sites: Sites, plan: Plan) -> tuple[Sites, Reasons]:
    """Those of `sites` that suit the typed graph, and why each other node has none."""
    allowed: Sites = {}
    reasons: Reasons = {}
    low, masks = plan.low_precision_nodes, set(plan.masks)
    for scope, node in walk.scoped_nodes(graph):
        pairs = {
            index: pair
            for index, pair in sites.get(node.name, {}).items()
            if node.inputs[index].dtype in {plan.dtype}
        }
        if node.name in plan.nodes and node.name not in low:
            reasons[node.name] = ("FP32 in the plan", plan.nodes[node.name].reason)
        elif node.name in plan.wide_sums:
            reasons[node.name] = ("accumulates in FP32", plan.nodes[node.name].evidence)
        elif scope is not graph:
            reasons[node.name] = ("in a nested graph", "")
        elif not pairs or (walk.op_of(node) in ops.HEAVY and not {0, 1} <= pairs.keys()):
            reasons[node.name] = ("left out by ModelOpt", "")
        # No scale suits both a mask and the scores beside it.
        elif any(tensor.name in masks for tensor in (*node.inputs, *node.outputs)):
            reasons[node.name] = ("reads a mask", "")
        elif not all(np.isfinite(pair.scale).all() for pair in pairs.values()):
            reasons[node.name] = ("scale beyond fp16", "")
        else:
            allowed[node.name] = pairs
    return allowed, reasons
