"""What a plan costs in an engine, by the roofline. The unit is bytes moved in one inference."""

from collections.abc import Iterable

import onnx_graphsurgeon as gs

from castguard.analysis.cost.fusion import Fusion, predicted_work
from castguard.analysis.cost.roofline import planned_gpu
from castguard.analysis.cost.work import Sizes
from castguard.base import dtypes
from castguard.base.options import Options
from castguard.graph import walk
from castguard.graph.products import find_attentions
from castguard.graph.weights import weight_of

# Without the fused kernel, the scores and the probabilities are each written and read.
_BYTES_PER_UNFUSED_SCORE = 16


class Costs:
    def __init__(self, graph: gs.Graph, sizes: Sizes, fuses: bool, options: Options) -> None:
        """`graph` is the FP32 one. Unless the target `fuses`, every tensor goes through memory."""
        self.sizes, self._in_memory = sizes, None
        self._gpu = planned_gpu(options.gpu if fuses else None)
        self._tf32 = options.tf32
        # Each with the cost of the traffic that promoting it would add.
        self.fused_attention_products: dict[gs.Node, float] = {}
        self._elements_moved = 0.0
        if fuses:
            traffic = Fusion(graph, self.sizes, as_if_low_precision=True).traffic()
            self._in_memory = {tensor for kernel in traffic for tensor in kernel}
            moved = (t for kernel in traffic for t in kernel if t.dtype in dtypes.FLOATS)
            self._elements_moved = sum(map(self.sizes.elements, moved))
            for each in find_attentions(walk.all_nodes(graph)):
                lost = _BYTES_PER_UNFUSED_SCORE * self.sizes.elements(each.softmax.outputs[0])
                self.fused_attention_products |= dict.fromkeys(each.products, lost / 2)

    def _flop_cost(self, kind: str) -> float:
        """Return the bytes that move in the time of one FLOP of this type, at the peak rates."""
        rate = max(self._gpu.tensor_peak(kind, self._tf32), self._gpu.peak["fp32"])
        return self._gpu.bandwidth / (1e3 * rate)

    def of_promoting(self, node: gs.Node) -> float:
        """Return the cost of slower arithmetic, and of wider weights and tensors in memory.

        An FP32 accumulator is priced as FP32, which ranks such nodes in the same order.
        """
        elements = sum(
            weight_of(t).size if isinstance(t, gs.Constant) else self.sizes.elements(t)
            for t in (*node.inputs, *node.outputs)
            if t.dtype in dtypes.FLOATS
            and (isinstance(t, gs.Constant) or self._in_memory is None or t in self._in_memory)
        )
        arithmetic = self.sizes.flops([node]) * self._flop_cost("fp32")
        return 1 + arithmetic + 2 * elements + self.fused_attention_products.get(node, 0)

    def most_added_by(self, promoted: Iterable[gs.Node]) -> float:
        """Return the most that these nodes in FP32 can add to the bytes moved, as a share."""
        touched = (t for n in promoted for t in (*n.inputs, *n.outputs) if t.dtype in dtypes.FLOATS)
        in_fp32 = sum(self.sizes.elements(t) for t in touched if isinstance(t, gs.Variable))
        return 2 * in_fp32 / max(self._elements_moved, 1)

    def of_graph(self, typed: gs.Graph) -> tuple[float, float]:
        """Return a graph's cost and its traffic alone. Traffic does not hide behind arithmetic."""
        kernels = predicted_work(typed, self.sizes)
        arithmetic = sum(each.flops * self._flop_cost(each.type) for each in kernels)
        cost = 1 + arithmetic + sum(each.moved + each.weights for each in kernels)
        return cost, 1 + sum(each.moved for each in kernels)

    def moved(self, typed: gs.Graph) -> float:
        return sum(each.moved for each in predicted_work(typed, self.sizes))
