"""GraphSurgeon's classes, extended with what its own round trip would lose.

They also compare by identity. GraphSurgeon compares nodes field by field, which makes them
unhashable and makes every edit of a much-used tensor slow.
"""

from dataclasses import dataclass
from typing import Any

import onnx
import onnx_graphsurgeon as gs


@dataclass(frozen=True)
class Notes:
    """The doc string and metadata of a graph, node or tensor."""

    doc_string: str = ""
    metadata: tuple[tuple[str, str], ...] = ()

    @classmethod
    def read(cls, proto: Any) -> "Notes":
        if not proto.doc_string and not proto.metadata_props:
            return NO_NOTES
        return cls(proto.doc_string, tuple((e.key, e.value) for e in proto.metadata_props))

    def write(self, proto: Any) -> None:
        if self.doc_string:
            proto.doc_string = self.doc_string
        for key, value in self.metadata:
            proto.metadata_props.add(key=key, value=value)


NO_NOTES = Notes()


class _Annotated:
    notes = NO_NOTES
    __hash__ = object.__hash__

    def __eq__(self, other: object) -> bool:
        return self is other


class Node(_Annotated, gs.Node):
    pass


class Constant(_Annotated, gs.Constant):
    pass


class Variable(_Annotated, gs.Variable):
    # Set in place of `dtype` for sequences, maps and optionals.
    container_type: onnx.TypeProto | None = None


class Graph(_Annotated, gs.Graph):
    # The model's own fields, without its graph. Set on the main graph alone.
    header: onnx.ModelProto | None = None


def notes_of(item: gs.Graph | gs.Node | gs.Tensor) -> Notes:
    return item.notes if isinstance(item, _Annotated) else NO_NOTES


def header_of(graph: gs.Graph) -> onnx.ModelProto | None:
    return graph.header if isinstance(graph, Graph) else None


def container_type_of(tensor: gs.Tensor) -> onnx.TypeProto | None:
    return tensor.container_type if isinstance(tensor, Variable) else None
