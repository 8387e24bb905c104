"""Write a model one weight at a time."""

from pathlib import Path

import onnx
import onnx_graphsurgeon as gs

from castguard.base import dtypes
from castguard.base.files import atomic_write
from castguard.graph import ir, wire
from castguard.graph.exporter import export_without_weights
from castguard.graph.weights import packed, weight_of

# Protobuf stops at 2 GiB; the rest is room for the records around the weights.
SINGLE_FILE_BYTES = 2**31 - 2**24
_PAGE_BYTES = 4096


def save_model(graph: gs.Graph, path: Path) -> list[Path]:
    """Write `path`, and `path.data` if the weights do not fit in it. Returns the files."""
    weightless = export_without_weights(graph, typed=True)
    model, constants = weightless.model, list(weightless.set_aside.values())
    if model.ByteSize() + sum(weight_of(c).nbytes for c in constants) <= SINGLE_FILE_BYTES:
        with atomic_write(path) as draft:
            _write_single_file(model, constants, draft)
        return [path]
    data_path = path.with_name(f"{path.name}.data")
    with atomic_write(data_path) as draft, draft.open("wb") as file:
        for constant in constants:
            file.write(bytes(-file.tell() % _PAGE_BYTES))
            header = _header(constant)
            header.data_location = onnx.TensorProto.EXTERNAL
            length = weight_of(constant).nbytes
            place = {"location": data_path.name, "offset": file.tell(), "length": length}
            for key, value in place.items():
                header.external_data.add(key=key, value=str(value))
            model.graph.initializer.append(header)
            file.write(packed(weight_of(constant).read()).data)
    with atomic_write(path) as draft:
        draft.write_bytes(model.SerializeToString())
    return [path, data_path]


def _write_single_file(model: onnx.ModelProto, constants: list[gs.Constant], path: Path) -> None:
    graph_bytes = model.graph.SerializeToString()
    model.ClearField("graph")
    sizes = [weight_of(constant).nbytes for constant in constants]
    prefixes = []
    for constant, size in zip(constants, sizes, strict=True):
        head = _header(constant).SerializeToString() + wire.field_header(wire.TENSOR_RAW_DATA, size)
        prefixes.append(wire.field_header(wire.GRAPH_INITIALIZER, len(head) + size) + head)
    graph_length = len(graph_bytes) + sum(map(len, prefixes)) + sum(sizes)
    with path.open("wb") as file:
        file.write(model.SerializeToString())
        file.write(wire.field_header(wire.MODEL_GRAPH, graph_length) + graph_bytes)
        for constant, prefix in zip(constants, prefixes, strict=True):
            file.write(prefix)
            file.write(packed(weight_of(constant).read()).data)


def _header(constant: gs.Constant) -> onnx.TensorProto:
    weight = weight_of(constant)
    code = dtypes.to_onnx(weight.dtype)
    header = onnx.TensorProto(name=constant.name, data_type=code, dims=weight.shape)
    ir.notes_of(constant).write(header)
    return header
