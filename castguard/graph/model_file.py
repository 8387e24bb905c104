"""Read and write ONNX files. Weights stay on disk until needed, and are written one at a time.

Protobuf's own parser would copy every weight twice. Local functions are inlined on reading.
"""

import copy
import graphlib
import math
import mmap
import os
from collections.abc import Iterator
from pathlib import Path
from typing import TypeAlias

import numpy as np
import onnx
import onnx.inliner
import onnx_graphsurgeon as gs
from google.protobuf.message import DecodeError

from castguard.base import dtypes, limits
from castguard.base.errors import GraphError, InputError
from castguard.base.files import atomic_write, require_file
from castguard.base.text import one_line
from castguard.graph import ir, protobuf, walk
from castguard.graph.canonicalize import canonicalize
from castguard.graph.schemas import require_whole
from castguard.graph.weights import LARGE_BYTES, Weight, is_raw, packed, weight_bytes, weight_of

Model: TypeAlias = str | os.PathLike[str] | onnx.ModelProto
_Callee: TypeAlias = tuple[str, str, str]

_EXPORT_AGAIN = "Export the model again; `onnx.checker.check_model` may say more."

# Protobuf stops at 2 GiB; the rest is room for the records around the weights.
SINGLE_FILE_BYTES = 2**31 - 2**24
_PAGE_BYTES = 4096

# Just enough of protobuf's wire format to keep weights out of the parser and the serializer.
_GRAPH = onnx.ModelProto.GRAPH_FIELD_NUMBER
_INITIALIZER = onnx.GraphProto.INITIALIZER_FIELD_NUMBER
_RAW_DATA = onnx.TensorProto.RAW_DATA_FIELD_NUMBER
_VARINT, _DELIMITED = 0, 2
_FIXED_SIZES = {1: 8, 5: 4}


class ModelFile:
    """A model's graph, and the files that it reads. A ModelProto has no files, and is not edited.

    `path` is then the name that messages and printed commands give it.
    """

    def __init__(self, source: Model) -> None:
        if isinstance(source, onnx.ModelProto):
            self.path, self.files = Path("original.onnx"), set()
            model, name = source, "the ModelProto"
        elif isinstance(source, str | os.PathLike):
            self.path, self.files = Path(source), {Path(source)}
            require_file(self.path, "model")
            model, name = _parse(self.path), str(self.path)
        else:
            cause = f"the model is of type {type(source).__name__}"
            raise InputError(cause, "Give the path of an ONNX file, or an onnx.ModelProto.")
        try:
            _require_a_graph(model)
            if model.functions:
                model = _inline_functions(copy.deepcopy(model))
            graph = protobuf.import_model(model, read_weight=self._weight)
            for node in walk.all_nodes(graph):
                require_whole(node, graph.opset)
            self.graph: gs.Graph = canonicalize(graph)
            # The inner tensors whose declared type is not the one that their node gives.
            old, new = _result_types(graph), _result_types(self.graph)
            self.stale_tensors = [name for name in old if name in new and old[name] != new[name]]
        except (GraphError, ValueError, TypeError, LookupError) as error:
            cause = f"{name} is not a valid ONNX model: {one_line(error)}"
            raise InputError(cause, _EXPORT_AGAIN) from error
        for tensor in walk.all_tensors(self.graph):
            limits.require_possible_tensor(tensor.name, tensor.shape or ())

    @property
    def size(self) -> int:
        """The bytes of its files, or of its weights if it is in memory."""
        return sum(path.stat().st_size for path in self.files) or weight_bytes(self.graph)

    def _weight(self, proto: onnx.TensorProto) -> Weight:
        limits.require_possible_tensor(proto.name, proto.dims)
        if any(size < 0 for size in proto.dims):
            raise GraphError(f"the weight {proto.name!r} has a negative size")
        if not proto.external_data:
            return protobuf.inline_weight(proto)
        if not self.files:
            cause = f"the ModelProto lacks its external weight {proto.name!r}"
            raise InputError(cause, "Give the model's path, or load it with its external data.")
        entries = {entry.key: entry.value for entry in proto.external_data}
        path = self._external_file(entries["location"]) if "location" in entries else self.path
        offset, available = int(entries.get("offset", 0)), path.stat().st_size
        length = int(entries.get("length", available - offset))
        dtype = dtypes.from_onnx(proto.data_type)
        needed = dtypes.stored_bytes(dtype, math.prod(proto.dims)) if is_raw(dtype) else length
        if min(offset, needed) < 0 or length < needed or offset + needed > available:
            cause = f"{path} is truncated: it lacks part of the weight {proto.name!r}"
            raise InputError(cause, "Download or export it again.")
        code, shape, file = proto.data_type, tuple(proto.dims), path.absolute()

        def fetch() -> dtypes.Array:
            raw = np.fromfile(file, np.uint8, count=needed, offset=offset)
            if dtype in dtypes.NUMBERS or dtypes.bits(dtype) == 8:
                return raw.view(dtype).reshape(shape)
            stored = onnx.TensorProto(data_type=code, dims=shape, raw_data=raw.tobytes())
            return onnx.numpy_helper.to_array(stored)

        return Weight(dtype, shape, fetch)

    def _external_file(self, location: str) -> Path:
        path = self.path.parent / location
        if path in self.files:
            return path
        # A hub's cache links the model and its weights into one folder elsewhere.
        homes = (self.path.parent.resolve(), self.path.resolve().parent)
        if not any(path.resolve().is_relative_to(home) for home in homes):
            cause = f"the model's external weights {location!r} lie outside its folder"
            raise InputError(cause, "Save the model again with its weights beside it.")
        if not path.exists():
            cause = f"the model's external weights file {path} is missing"
            raise InputError(cause, f"Copy {location!r} into the model's folder.")
        require_file(path, "external weights file")
        self.files.add(path)
        return path


def _require_a_graph(model: onnx.ModelProto) -> None:
    if not model.graph.output:
        raise ValueError("it contains no graph with outputs")
    if not model.opset_import and model.ir_version >= 3:
        raise ValueError("it names no opset")


def _result_types(graph: gs.Graph) -> dict[str, dtypes.DType]:
    return {t.name: t.dtype for node in graph.nodes for t in node.outputs if t.dtype is not None}


def _parse(path: Path) -> onnx.ModelProto:
    try:
        with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
            stripped = _strip_weights(data, 0, len(data), (_GRAPH, _INITIALIZER, _RAW_DATA))
        _require_a_graph(model := onnx.ModelProto.FromString(stripped))
    except DecodeError as error:
        # Protobuf has a limit of its own, and does not say when that was the cause.
        cause = f"{path} is damaged, or nests more than {limits.MOST_NESTING} graphs"
        step = "Download it again, or export it with less nested control flow."
        raise InputError(cause, step) from error
    except ValueError as error:
        cause = f"{path} is truncated or is not an ONNX model ({one_line(error)})"
        raise InputError(cause, "Download or export it again.") from error
    return model


def _inline_functions(model: onnx.ModelProto) -> onnx.ModelProto:
    functions = {(f.domain, f.name, f.overload): f for f in model.functions}
    size = _inlined_size(model.graph, functions)
    step = "Check how its local functions call each other."
    limits.require_at_most("the model expands to", size, limits.MOST_NODES, "nodes", step)
    # ONNX's inliner drops a function's default attributes, so they go into its calls.
    for node in _every_node(model.graph, *model.functions):
        if function := functions.get(_callee(node)):
            given = {attribute.name for attribute in node.attribute}
            node.attribute.extend(a for a in function.attribute_proto if a.name not in given)
    try:
        inlined = onnx.inliner.inline_local_functions(model, convert_version=True)
    except (RuntimeError, onnx.checker.ValidationError) as error:
        raise GraphError(f"its local functions cannot be inlined: {error}") from error
    local = {function.domain for function in model.functions} - {""}
    local -= {node.domain for node in _every_node(inlined.graph)}
    kept = [entry for entry in inlined.opset_import if entry.domain not in local]
    del inlined.opset_import[:]
    inlined.opset_import.extend(kept)
    return inlined


def _inlined_size(graph: onnx.GraphProto, functions: dict[_Callee, onnx.FunctionProto]) -> int:
    calls = {key: list(map(_callee, _every_node(each))) for key, each in functions.items()}
    sizes: dict[_Callee, int] = {}
    try:
        for key in graphlib.TopologicalSorter(calls).static_order():
            sizes[key] = sum(sizes[call] for call in calls.get(key, ())) or 1
    except graphlib.CycleError as error:
        raise GraphError(f"its local function {error.args[1][0][1]!r} calls itself") from error
    return sum(sizes.get(_callee(node), 1) for node in _every_node(graph))


def _callee(node: onnx.NodeProto) -> _Callee:
    return node.domain, node.op_type, node.overload


def _every_node(*owners: onnx.GraphProto | onnx.FunctionProto) -> Iterator[onnx.NodeProto]:
    for node in (each for owner in owners for each in owner.node):
        yield node
        yield from _every_node(*(attribute.g for attribute in node.attribute))


def save_model(
    graph: gs.Graph, path: Path, with_defaults: bool = False, apart: bool = False
) -> list[Path]:
    """Write `path`, and `path.data` if the weights go `apart` or do not fit. Returns the files."""
    model, set_aside = protobuf.export_without_weights(graph, typed=True)
    weights = [(_header(constant), weight_of(constant)) for constant in set_aside.values()]
    for tensor in graph.inputs if with_defaults else ():
        if (default := ir.notes_of(tensor).default) is not None:
            values = np.asarray(default, tensor.dtype)
            model.graph.initializer.append(onnx.numpy_helper.from_array(values, tensor.name))
    if model.ByteSize() + sum(w.nbytes for _, w in weights) <= SINGLE_FILE_BYTES and not apart:
        with atomic_write(path) as draft, draft.open("wb") as file:
            file.writelines(_serialized(model, weights))
        return [path]
    data_path = path.with_name(f"{path.name}.data")
    with atomic_write(data_path) as draft, draft.open("wb") as file:
        for header, weight in weights:
            file.write(bytes(-file.tell() % _PAGE_BYTES))
            place = _stored_at(location=data_path.name, offset=file.tell(), length=weight.nbytes)
            header.MergeFrom(place)
            model.graph.initializer.append(header)
            file.write(packed(weight.read()).data)
    with atomic_write(path) as draft:
        draft.write_bytes(model.SerializeToString())
    return [path, data_path]


def _serialized(
    model: onnx.ModelProto, weights: list[tuple[onnx.TensorProto, Weight]]
) -> Iterator[bytes | memoryview]:
    """Yield the model's bytes with these initializers, of which only one is read at a time."""
    graph = model.graph.SerializeToString()
    model.ClearField("graph")
    parts = []
    for header, weight in weights:
        head = header.SerializeToString() + field_header(_RAW_DATA, weight.nbytes)
        parts.append((field_header(_INITIALIZER, len(head) + weight.nbytes) + head, weight))
    length = len(graph) + sum(len(prefix) + weight.nbytes for prefix, weight in parts)
    yield model.SerializeToString() + field_header(_GRAPH, length) + graph
    for prefix, weight in parts:
        yield prefix
        yield packed(weight.read()).data


def _header(constant: gs.Constant) -> onnx.TensorProto:
    weight = weight_of(constant)
    code = dtypes.to_onnx(weight.dtype)
    header = onnx.TensorProto(name=constant.name, data_type=code, dims=weight.shape)
    ir.notes_of(constant).write(header)
    return header


def _stored_at(**place: object) -> onnx.TensorProto:
    entries = [onnx.StringStringEntryProto(key=k, value=str(v)) for k, v in place.items()]
    return onnx.TensorProto(data_location=onnx.TensorProto.EXTERNAL, external_data=entries)


def field_header(number: int, length: int) -> bytes:
    """Return the key and length that precede a message or bytes field."""
    return _encode_varint(number << 3 | _DELIMITED) + _encode_varint(length)


def _strip_weights(data: mmap.mmap, start: int, end: int, path: tuple[int, ...]) -> bytes:
    """Return a message with each large field at the end of `path` replaced by its place in `data`.

    Such a reference has an offset and a length, but no location. Raises ValueError when the
    bytes are not a whole protobuf message.
    """
    parts = []
    while start < end:
        number, payload, stop = _field_at(data, start, end)
        if number != path[0] or stop - payload < LARGE_BYTES:
            parts.append(data[start:stop])
        elif path[1:]:
            inner = _strip_weights(data, payload, stop, path[1:])
            parts += [field_header(number, len(inner)), inner]
        else:
            parts.append(_stored_at(offset=payload, length=stop - payload).SerializeToString())
        start = stop
    return b"".join(parts)


def _field_at(data: mmap.mmap, start: int, end: int) -> tuple[int, int, int]:
    """Return a field's number, and where its payload starts and stops."""
    key, payload = _decode_varint(data, start, end)
    if key & 7 == _VARINT:
        _, stop = _decode_varint(data, payload, end)
    elif key & 7 == _DELIMITED:
        length, payload = _decode_varint(data, payload, end)
        stop = payload + length
    elif key & 7 in _FIXED_SIZES and key >> 3:
        stop = payload + _FIXED_SIZES[key & 7]
    else:
        raise ValueError("it is not protobuf")
    if stop > end or not key >> 3:
        raise ValueError("it ends in the middle of a record")
    return key >> 3, payload, stop


def _decode_varint(data: mmap.mmap, position: int, end: int) -> tuple[int, int]:
    value = 0
    for count, index in enumerate(range(position, min(position + 10, end))):
        value |= (data[index] & 0x7F) << 7 * count
        if data[index] < 0x80:
            return value, index + 1
    raise ValueError("it ends in the middle of a number")


def _encode_varint(value: int) -> bytes:
    encoded = bytearray()
    while value >= 0x80:
        encoded.append(value & 0x7F | 0x80)
        value >>= 7
    return bytes([*encoded, value])
