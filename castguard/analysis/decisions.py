"""Find the ops that decide, such as ArgMax or a threshold, and the outputs that follow them."""

from dataclasses import dataclass
from typing import Literal

import numpy as np
import onnx_graphsurgeon as gs

from castguard.base import dtypes
from castguard.base.dtypes import Array
from castguard.graph import ops, walk
from castguard.runtime.kernels import Values

# A `peak` is a value that is compared with the largest around it.
Kind = Literal["ranking", "peak", "threshold", "rounding"]
_KINDS: dict[str, Kind] = {
    **dict.fromkeys(("ArgMax", "ArgMin", "Hardmax", "TopK"), "ranking"),
    **dict.fromkeys(("Greater", "GreaterOrEqual", "Less", "LessOrEqual"), "threshold"),
    **dict.fromkeys(("Sign", "NonZero", "NonMaxSuppression"), "threshold"),
    **dict.fromkeys(("Round", "Floor", "Ceil", "QuantizeLinear"), "rounding"),
}
_POOLING = ops.SELECTING | {"ReduceMax", "Pad"}
_MASKING = ("Where", "Mul", "Pad", "ScatterND", "ScatterElements")
_COPYING = ops.REARRANGING | ops.CASTS | {"Concat"}


@dataclass(frozen=True, eq=False)
class Decision:
    """A node that turns the result of a learned layer into a label, an index or a whole number."""

    node: gs.Node
    kind: Kind
    operand: gs.Tensor
    # For a peak: the largest values around.
    pooled: gs.Tensor | None = None

    def __str__(self) -> str:
        return f"{self.node.op} {self.node.name!r}"

    @property
    def axis(self) -> int | None:
        """The axis along which a ranking chooses."""
        usual = 0 if self.node.op.startswith("Arg") else -1
        return self.node.attrs.get("axis", usual) if self.kind == "ranking" else None

    def nudged(self, values: Array, move: Array, draws: Array, sign: int, known: Values) -> Array:
        """Return the operand, moved by about `move` against the outcome that is `known`.

        Before a threshold, the random `draws` say which values rise and which fall. Elsewhere all
        rise by their draws and the winners fall, so that any close rival may win. A `sign` of -1
        turns the draws round. With 0, only the order of a TopK is shaken.
        """
        source = walk.producer(walk.source(self.operand, ops.SELECTING))
        if self.kind != "rounding" and source is not None and source.op in _MASKING:
            # No rounding moves the zeros that a mask has put there.
            move = move * (values != 0)
        if not sign:
            return np.asarray(values + 2 * move * draws if self.node.op == "TopK" else values)
        if self.kind in ("threshold", "rounding"):
            return np.asarray(values + sign * move * np.sign(draws - 0.5))
        up = 1 if self.node.op != "ArgMin" and self.node.attrs.get("largest", 1) else -1
        if self.pooled is not None:
            was, largest = known[self.operand.name], known[self.pooled.name]
            wins = was.shape == values.shape and was.ndim == largest.ndim and was >= largest
        elif self.node.op == "TopK":
            ranks = np.argsort(np.argsort(-up * values, self.axis, kind="stable"), self.axis)
            wins = ranks < known[self.node.outputs[1].name].shape[self.axis or 0]
            # Every other place moves alike, so that each pair of neighbours may swap.
            draws = (draws + ranks % 2) / 2
        else:
            wins = up * values >= (up * values).max(self.axis, keepdims=True, initial=-np.inf)
        draws = draws if sign > 0 else 1 - draws
        return np.asarray(values + up * move * (draws - np.float32(2) * wins))


def find_decisions(graph: gs.Graph) -> list[Decision]:
    """Return the decisions that no learned layer follows, or whose result is an output."""
    layers = set(filter(ops.has_heavy_op, graph.nodes))
    before_a_layer = set(walk.reachable(layers, walk.producers))
    learned, found, outputs = set[gs.Tensor](), [], set(graph.outputs)
    for node in graph.nodes:
        decision = _decision_at(node, [tensor for tensor in node.inputs if tensor in learned])
        if decision is not None:
            copies = [node, *walk.readers(node.outputs[-1], _COPYING)]
            results = (t for n in copies if n is node or n.op in _COPYING for t in n.outputs)
            if node not in before_a_layer or not outputs.isdisjoint(results):
                found.append(decision)
        is_learned = node in layers or not learned.isdisjoint(walk.reads(node))
        if is_learned and (decision is None or node.op == "TopK"):
            learned.update(tensor for tensor in node.outputs if tensor.dtype in dtypes.FLOATS)
    return found


def _decision_at(node: gs.Node, learned: list[gs.Tensor]) -> Decision | None:
    if not learned:
        return None
    op = walk.op_of(node)
    if ops.traits_of(node).compares and len(learned) == 2:
        for operand, pooled in (learned, learned[::-1]):
            if operand is not pooled and operand in walk.reachable([pooled], pooled_from):
                return Decision(node, "peak", operand, pooled)
    if op in ops.CASTS and node.outputs[0].dtype not in dtypes.FLOATS:
        is_test = node.outputs[0].dtype == dtypes.BOOL
        return Decision(node, "threshold" if is_test else "rounding", learned[0])
    operand = learned[-1 if op == "NonMaxSuppression" else 0]
    return Decision(node, _KINDS[op], operand) if op in _KINDS else None


def pooled_from(tensor: gs.Tensor) -> list[gs.Tensor]:
    return [node.inputs[0] for node in tensor.inputs if node.op in _POOLING]


def decided_outputs(graph: gs.Graph) -> dict[str, Decision]:
    """Return each output that depends on a decision, with the last such decision."""
    own, last = {each.node: each for each in find_decisions(graph)}, dict[gs.Tensor, Decision]()
    for node in graph.nodes if own else ():
        inherited = (last[tensor] for tensor in walk.reads(node) if tensor in last)
        if decision := own.get(node) or next(inherited, None):
            last.update(dict.fromkeys(node.outputs, decision))
    return {tensor.name: last[tensor] for tensor in graph.outputs if tensor in last}
