"""What a plan costs in an engine, by the cost model. The unit is bytes moved in one inference."""

from collections.abc import Iterable

import onnx_graphsurgeon as gs

from castguard.analysis.cost.fusion import Fusion, predicted_work
from castguard.analysis.cost.work import Sizes
from castguard.analysis.ranges import Ranges
from castguard.base import dtypes
from castguard.graph import walk
from castguard.graph.attention import find_attentions
from castguard.graph.weights import weight_of

# A GPU does about this many FP32 FLOPs while it moves one byte, and these many times more in FP16.
_FLOPS_PER_BYTE, _LOW_SPEED_UP = 40, 4
_EXTRA_BYTES_IN_FP32 = 2
# Without the fused kernel, the scores and the probabilities are each written and read.
_BYTES_PER_UNFUSED_SCORE = 16


class Costs:
    def __init__(self, graph: gs.Graph, ranges: Ranges, samples: int, fuses: bool) -> None:
        """`graph` is the FP32 one. Unless the target `fuses`, every tensor goes through memory."""
        self.sizes, self._in_memory = Sizes([ranges], samples), None
        self._unfusing: dict[gs.Node, float] = {}
        self._elements_moved = 0.0
        if fuses:
            traffic = Fusion(graph, self.sizes, as_if_low_precision=True).traffic()
            self._in_memory = {tensor for kernel in traffic for tensor in kernel}
            moved = (t for kernel in traffic for t in kernel if t.dtype in dtypes.FLOATS)
            self._elements_moved = sum(map(self.sizes.elements, moved))
            for each in find_attentions(walk.all_nodes(graph)):
                lost = _BYTES_PER_UNFUSED_SCORE * self.sizes.elements(each.softmax.outputs[0])
                self._unfusing |= dict.fromkeys(each.products, lost / 2)

    def of_promoting(self, node: gs.Node) -> float:
        """Slower arithmetic, wider weights, and wider tensors where they pass between kernels."""
        elements = sum(
            weight_of(t).size if isinstance(t, gs.Constant) else self.sizes.elements(t)
            for t in (*node.inputs, *node.outputs)
            if t.dtype in dtypes.FLOATS
            and (isinstance(t, gs.Constant) or self._in_memory is None or t in self._in_memory)
        )
        arithmetic = self.sizes.flops([node]) / _FLOPS_PER_BYTE
        return 1 + arithmetic + _EXTRA_BYTES_IN_FP32 * elements + self._unfusing.get(node, 0)

    def most_added_by(self, promoted: Iterable[gs.Node]) -> float:
        """The share by which FP32 light ops add to the bytes moved, even if none of them fuses."""
        touched = (t for n in promoted for t in (*n.inputs, *n.outputs) if t.dtype in dtypes.FLOATS)
        in_fp32 = sum(self.sizes.elements(t) for t in touched if isinstance(t, gs.Variable))
        return 2 * in_fp32 / max(self._elements_moved, 1)

    def of_graph(self, typed: gs.Graph) -> float:
        return 1 + sum(
            each.moved
            + each.weights
            + each.flops / _FLOPS_PER_BYTE / (1 if each.type == "fp32" else _LOW_SPEED_UP)
            for each in predicted_work(typed, self.sizes)
        )

    def moved(self, typed: gs.Graph) -> float:
        return sum(each.moved for each in predicted_work(typed, self.sizes))
