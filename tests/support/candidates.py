"""Other people's conversions, made without any of castguard's code."""

import numpy as np
import onnx
from onnx import helper, numpy_helper

from graphs import FP16, FP32, nodes_of


def _graphs(graph):
    yield graph
    for node in graph.node:
        for attribute in node.attribute:
            if attribute.HasField("g"):
                yield from _graphs(attribute.g)


def _copy(model):
    return onnx.load_from_string(model.SerializeToString())


def lowered(model, to=FP16, keep_io=True):
    """The plain conversion: every float in FP16 or BF16, and a Cast at each input and output."""
    model, dtype = _copy(model), helper.tensor_dtype_to_np_dtype(to)
    main = model.graph
    for graph in _graphs(main):
        for tensor in graph.initializer:
            if tensor.data_type == FP32:
                with np.errstate(over="ignore"):
                    values = numpy_helper.to_array(tensor).astype(dtype)
                tensor.CopyFrom(numpy_helper.from_array(values, tensor.name))
        for info in () if graph is main and keep_io else (*graph.input, *graph.output):
            if info.type.tensor_type.elem_type == FP32:
                info.type.tensor_type.elem_type = to
    for node in nodes_of(main):
        if node.op_type == "Cast" and node.attribute[0].i == FP32:
            node.attribute[0].i = to
    for info in (*main.input, *main.output) if keep_io else ():
        if info.type.tensor_type.elem_type == FP32:
            outer, inner = info.name, f"{info.name}_low"
            for node in nodes_of(main):
                for names in (node.input, node.output):
                    names[:] = [inner if name == outer else name for name in names]
            if info in main.input:
                main.node.insert(
                    0, helper.make_node("Cast", [outer], [inner], f"{outer}_in", to=to)
                )
            else:
                main.node.append(
                    helper.make_node("Cast", [inner], [outer], f"{outer}_out", to=FP32)
                )
    return model


def renumbered(model, start=0):
    """Every node and inner tensor gets a number for a name, as many exporters give them."""
    model = _copy(model)
    kept = {info.name for info in (*model.graph.input, *model.graph.output)} | {""}
    numbers = {}

    def new(name):
        return name if name in kept else numbers.setdefault(name, f"t{start + len(numbers)}")

    for index, node in enumerate(nodes_of(model.graph), start):
        node.name = f"n{index}"
        node.input[:], node.output[:] = list(map(new, node.input)), list(map(new, node.output))
    for graph in _graphs(model.graph):
        for item in (*graph.input, *graph.output, *graph.initializer, *graph.value_info):
            item.name = new(item.name)
    return model
