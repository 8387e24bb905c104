"""Which tensors the simulator rounds, in every arithmetic: each low-precision result, once.

`rewrite` builds this into a graph, and the diagnosis applies it to arrays, node by node.
"""

from typing import Any, NamedTuple

import numpy as np
import onnx_graphsurgeon as gs

from castguard.base import dtypes
from castguard.base.dtypes import DType
from castguard.base.limits import MAX_ITERATIONS
from castguard.graph import edit, ops, retype, walk
from castguard.graph.rounding import round_through
from castguard.graph.weights import Weight, scalar_of, weight_of


class WidenedGraph(NamedTuple):
    graph: gs.Graph
    # The tensors of `graph` that were in low precision, with their former types.
    types: dict[gs.Tensor, DType]
    # The large ones among the constants, as they are stored. They are widened only when read.
    narrow_weights: dict[gs.Tensor, Weight]
    # The Loops that are stopped after MAX_ITERATIONS.
    limited_loops: list[gs.Node]


def widened(typed: gs.Graph) -> WidenedGraph:
    """Return an FP32 copy of a graph that rounds nothing yet, and the types to round to."""
    graph = edit.clone(typed)
    types = {
        t: t.dtype
        for t in walk.all_tensors(graph)
        if t.dtype is not None and t.dtype in dtypes.LOW_PRECISION
    }
    if not types:
        return WidenedGraph(graph, {}, {}, [])
    narrow: dict[gs.Tensor, Weight] = {
        t: weight_of(t) for t in types if isinstance(t, gs.Constant) and weight_of(t).is_large
    }
    retype.widen_floats(graph)
    return WidenedGraph(graph, types, narrow, list(filter(_may_never_end, walk.all_nodes(graph))))


def needs_rounding(tensor: gs.Tensor) -> bool:
    """Whether a low-precision variable can be given values that its type cannot represent."""
    producer = walk.producer(tensor)
    return producer is None or not (ops.traits_of(producer).exact or ops.carried_inputs(producer))


def rounded(values: Any, tensor: gs.Tensor) -> Any:
    """Return these FP32 values rounded to the type of `tensor`, in FP32 again."""
    if tensor.dtype not in dtypes.LOW_PRECISION or not isinstance(values, np.ndarray):
        return values
    return round_through(values, tensor.dtype) if needs_rounding(tensor) else values


def reads_rows(consumer: gs.Node) -> bool:
    """Whether a node takes a weight narrow, so that only the rows that it picks are widened."""
    return walk.op_of(consumer) == "Gather"


def endless_loop_message(loop: gs.Node) -> str:
    return f"the Loop {loop.name} has not ended after {MAX_ITERATIONS:,} iterations"


def _may_never_end(node: gs.Node) -> bool:
    """Whether a node is a `while` loop, which rounding can keep from meeting its condition."""
    if walk.op_of(node) != "Loop" or walk.operand(node, 1) is None:
        return False
    count = walk.operand(node, 0)
    return count is None or (scalar_of(count) or 0) >= dtypes.limits(dtypes.INT32)[1]
