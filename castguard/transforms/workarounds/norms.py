"""Keep ONNX Runtime from fusing a LayerNorm of mixed types into a node that it then refuses.

Its fusion swallows the Casts in and before a decomposed LayerNorm. If the input's type then differs
from the scale's, the model does not load, on any provider (seen in 1.30). An Abs after the Sqrt
changes no value, and hides the pattern.
"""

import onnx_graphsurgeon as gs

from castguard.graph import ops, walk
from castguard.graph.edit import editing


def unfuse_mixed_norms(graph: gs.Graph) -> None:
    mixed = [pair for pair in walk.scoped_nodes(graph) if _ends_a_mixed_norm(pair[1])]
    for editor, (scope, node) in editing(graph, mixed):
        spread = node.inputs[1]
        node.inputs[1] = editor.compute(scope, "Abs", [spread], f"{spread.name}_abs", spread.dtype)


def _ends_a_mixed_norm(node: gs.Node) -> bool:
    if walk.op_of(node) != "Div" or not walk.producer_if(node.inputs[1], "Sqrt"):
        return False
    if (centring := walk.producer_if(_before_cast(node.inputs[0]), "Sub")) is None:
        return False
    source = centring.inputs[0]
    # A Cast that feeds nothing but the mean and the Sub is swallowed too.
    source = _before_cast(source) if len(source.outputs) == 2 else source
    consumers = walk.consumers(node)
    consumers += [
        after for cast in filter(ops.is_float_cast, consumers) for after in walk.consumers(cast)
    ]
    return any(walk.op_of(n) == "Mul" and n.outputs[0].dtype != source.dtype for n in consumers)


def _before_cast(tensor: gs.Tensor) -> gs.Tensor:
    return cast.inputs[0] if (cast := walk.producer_if(tensor, "Cast")) else tensor
