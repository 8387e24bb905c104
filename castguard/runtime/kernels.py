"""Single ops on ONNX Runtime's kernels. Nodes of one op, attributes and types share a session."""

from collections.abc import Callable, Hashable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx_graphsurgeon as gs
from onnx import helper

from castguard.base import dtypes
from castguard.base.errors import GraphError
from castguard.graph import edit, ir, ops, walk
from castguard.graph.exporter import export_without_weights, tensor_proto
from castguard.graph.weights import weight_of
from castguard.runtime.session import is_random, open_session, ort_values, runtime_message

Kernel = Callable[[list[Any]], list[Any]]

_WORTH_THREADS = 2**19
_NUMPY_TYPES = {
    f"tensor({onnx.TensorProto.DataType.Name(dtypes.to_onnx(dtype)).lower()})"
    for dtype in (dtypes.NUMBERS - {dtypes.BF16}) | {np.dtype(object)}
}


def fed_tensors(node: gs.Node) -> list[gs.Tensor]:
    """Return the inputs of a node's kernel. Constants of types that NumPy lacks are built in."""
    return [
        tensor
        for tensor in dict.fromkeys(walk.reads(node))
        if not isinstance(tensor, gs.Constant) or tensor.dtype in dtypes.NUMBERS
    ]


class Kernels:
    def __init__(self, graph: gs.Graph) -> None:
        self._graph = graph
        self._shared: dict[Hashable, Kernel] = {}

    def kernel_for(self, node: gs.Node, values: list[Any]) -> Kernel:
        """Return a function from the values of `fed_tensors(node)` to the node's named outputs."""
        fed = fed_tensors(node)
        types = [
            value.dtype if isinstance(value, np.ndarray) and not ir.container_type_of(t) else None
            for t, value in zip(fed, values, strict=True)
        ]
        # A thread pool for each of many small sessions would cost more than it saves.
        op = walk.op_of(node)
        is_large = op in ops.HEAVY or any(getattr(v, "size", 0) >= _WORTH_THREADS for v in values)
        threads = 0 if is_large else 1
        if is_random(node):
            return self._build(node, types, threads)
        key: Hashable = node
        places = {tensor: index for index, tensor in enumerate(fed)}
        wiring = tuple([places.get(t) if t.name else -1 for t in node.inputs])
        if not (None in wiring or any(t is None for t in types) or walk.bodies(node)):
            attributes = tuple([(name, _content(value)) for name, value in node.attrs.items()])
            named = tuple([bool(t.name) for t in node.outputs])
            key = (op, attributes, wiring, named, threads, *types)
        if key not in self._shared:
            self._shared[key] = self._build(node, types, threads)
        return self._shared[key]

    def _build(self, node: gs.Node, types: list[dtypes.DType | None], threads: int) -> Kernel:
        model = model_of_node(node, self._graph, types)
        if (stand_in := ir.notes_of(node).stand_in) is not None:
            kernel: Kernel = stand_in.kernel(node, model)
            return kernel
        return kernel_of(model, threads)


def _content(attribute: Any) -> Hashable:
    if isinstance(attribute, gs.Constant):
        values = weight_of(attribute).read()
        return values.dtype, values.shape, values.tobytes()
    return repr(attribute)


def model_of_node(
    node: gs.Node, graph: gs.Graph, types: Sequence[dtypes.DType | None]
) -> onnx.ModelProto:
    """Return a model of this node alone, taking `fed_tensors(node)` in `types` and any shapes."""
    outputs = [tensor for tensor in node.outputs if tensor.name]
    alone = edit.extract_subgraph(graph, [node], fed_tensors(node), outputs)
    for index, (tensor, dtype) in enumerate(zip(list(alone.inputs), types, strict=True)):
        bare = ir.Variable(tensor.name, tensor.dtype if dtype is None else dtype)
        bare.container_type = ir.container_type_of(tensor)
        edit.redirect(tensor, bare)
        alone.inputs[index] = bare
    weightless = export_without_weights(alone)
    model = weightless.model
    model.graph.initializer.extend(map(tensor_proto, weightless.set_aside.values()))
    del model.graph.output[:]
    model.graph.output.extend(helper.make_empty_tensor_value_info(t.name) for t in outputs)
    return model


def kernel_of(model: onnx.ModelProto, threads: int = 0, libraries: Sequence[Path] = ()) -> Kernel:
    """Return a function from a model's inputs to its outputs, both in order."""
    session = open_session(model, threads, libraries)
    inputs = [each.name for each in model.graph.input]
    outputs = [each.name for each in model.graph.output]
    types = [output.type for output in session.get_outputs()]
    opaque = [kind.startswith("tensor") and kind not in _NUMPY_TYPES for kind in types]
    is_plain = not any(opaque)

    def run(values: list[Any]) -> list[Any]:
        feed = dict(zip(inputs, values, strict=True))
        try:
            if is_plain:
                return list(session.run(outputs, feed))
            # FP8 and 4-bit results stay inside ONNX Runtime's own values.
            results = session.run_with_ort_values(outputs, ort_values(feed))
        except Exception as error:
            raise GraphError(runtime_message(error)) from error
        return [v if hidden else v.numpy() for v, hidden in zip(results, opaque, strict=True)]

    return run
