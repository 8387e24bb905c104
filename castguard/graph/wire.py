"""Just enough of protobuf's wire format to keep weights out of the parser and the serializer.

Parsing a model copies all its weights twice. Here they stay in the file until they are needed.
"""

import mmap
from collections.abc import Iterator
from typing import NamedTuple

import onnx

from castguard.base.limits import MOST_NESTING
from castguard.graph.weights import LARGE_BYTES

MODEL_GRAPH = onnx.ModelProto.GRAPH_FIELD_NUMBER
GRAPH_INITIALIZER = onnx.GraphProto.INITIALIZER_FIELD_NUMBER
TENSOR_RAW_DATA = onnx.TensorProto.RAW_DATA_FIELD_NUMBER

_VARINT, _DELIMITED = 0, 2
_FIXED_SIZES = {1: 8, 5: 4}


class _Field(NamedTuple):
    number: int
    start: int
    payload: int
    end: int


def field_header(number: int, length: int) -> bytes:
    """Return the key and length that precede a message or bytes field."""
    return _encode(number << 3 | _DELIMITED) + _encode(length)


def strip_weights(data: mmap.mmap) -> bytes:
    """Return the model with each large initializer replaced by its position in `data`.

    Such a reference has an offset and a length, but no location. Raises ValueError when the
    bytes are not a whole protobuf message.
    """
    return _rewrite(data, 0, len(data), (MODEL_GRAPH, GRAPH_INITIALIZER))


def nesting(data: bytes) -> int:
    """Return how deeply a serialized model's graphs nest, counting to just past the limit."""

    def inner(spans: list[tuple[int, int]], number: int) -> list[tuple[int, int]]:
        fields = (field for span in spans for field in _fields(data, *span))
        return [(field.payload, field.end) for field in fields if field.number == number]

    depth, graphs = -1, inner([(0, len(data))], MODEL_GRAPH)
    while graphs and depth <= MOST_NESTING:
        nodes = inner(graphs, onnx.GraphProto.NODE_FIELD_NUMBER)
        attributes = inner(nodes, onnx.NodeProto.ATTRIBUTE_FIELD_NUMBER)
        depth, graphs = depth + 1, inner(attributes, onnx.AttributeProto.G_FIELD_NUMBER)
    return depth


def _rewrite(data: mmap.mmap, start: int, end: int, path: tuple[int, ...]) -> bytes:
    parts = []
    for field in _fields(data, start, end):
        length = field.end - field.payload
        if path and field.number == path[0] and length >= LARGE_BYTES:
            inner = _rewrite(data, field.payload, field.end, path[1:])
            parts += [field_header(field.number, len(inner)), inner]
        elif not path and field.number == TENSOR_RAW_DATA and length >= LARGE_BYTES:
            reference = onnx.TensorProto()
            reference.external_data.add(key="offset", value=str(field.payload))
            reference.external_data.add(key="length", value=str(length))
            parts.append(reference.SerializeToString())
        else:
            parts.append(data[field.start : field.end])
    return b"".join(parts)


def _fields(data: mmap.mmap | bytes, position: int, end: int) -> Iterator[_Field]:
    while position < end:
        key, payload = _decode(data, position, end)
        if key & 7 == _VARINT:
            _, stop = _decode(data, payload, end)
        elif key & 7 == _DELIMITED:
            length, payload = _decode(data, payload, end)
            stop = payload + length
        elif key & 7 in _FIXED_SIZES and key >> 3:
            stop = payload + _FIXED_SIZES[key & 7]
        else:
            raise ValueError("it is not protobuf")
        if stop > end or not key >> 3:
            raise ValueError("it ends in the middle of a record")
        yield _Field(key >> 3, position, payload, stop)
        position = stop


def _decode(data: mmap.mmap | bytes, position: int, end: int) -> tuple[int, int]:
    value = 0
    for count, index in enumerate(range(position, min(position + 10, end))):
        value |= (data[index] & 0x7F) << 7 * count
        if data[index] < 0x80:
            return value, index + 1
    raise ValueError("it ends in the middle of a number")


def _encode(value: int) -> bytes:
    encoded = bytearray()
    while value >= 0x80:
        encoded.append(value & 0x7F | 0x80)
        value >>= 7
    return bytes([*encoded, value])
