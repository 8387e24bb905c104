"""GraphSurgeon's classes, extended with what its own round trip would lose.

They also compare by identity. GraphSurgeon compares nodes field by field, which makes them
unhashable and makes every edit of a much-used tensor slow.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import onnx
import onnx_graphsurgeon as gs
from onnx_graphsurgeon.util.misc import SynchronizedList

from castguard.base.dtypes import DType
from castguard.graph.weights import weight_of


@dataclass(frozen=True)
class Notes:
    """The doc string and metadata of a graph, node or tensor, and what else its copies share."""

    doc_string: str = ""
    metadata: tuple[tuple[str, str], ...] = ()
    # For a plugin node: its `StandIn`, and its input and output types.
    stand_in: Any = None
    port_types: tuple[tuple[DType, ...], ...] = ((), ())
    # For the main graph: the model's own fields, without its graph.
    header: onnx.ModelProto | None = None
    # For a graph: the trailing nodes that no CPU kernel runs, cut off by `plugins.without_tail`.
    tail: gs.Graph | None = None
    # For a graph: the inner tensors that are outputs only while it is being checked.
    inner_outputs: tuple[str, ...] = ()
    # For a graph: the declared inputs that have an initializer, and were read as constants.
    optional_inputs: tuple[onnx.ValueInfoProto, ...] = ()
    # For an input: the value that it has where the data gives none.
    default: Any = None
    # For a sequence, map or optional: its type, in place of a `dtype`.
    container_type: onnx.TypeProto | None = None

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
    __hash__, __eq__ = object.__hash__, object.__eq__


# Graphs are copied for each pass and trial, and the collector visits every object of each copy.
# What follows fills the same fields as GraphSurgeon does, but with no dictionary for each object,
# and not through its `__setattr__`.
class _Links(SynchronizedList):
    __slots__ = ("field_name", "parent_obj")
    __init__ = list.__init__


_set = object.__setattr__


def _link(owner: object, ins: Sequence[Any] = (), outs: Sequence[Any] = ()) -> None:
    inputs, outputs = _Links(ins), _Links(outs)
    inputs.parent_obj = outputs.parent_obj = owner
    inputs.field_name, outputs.field_name = "outputs", "inputs"
    _set(owner, "inputs", inputs)
    _set(owner, "outputs", outputs)


class Node(_Annotated, gs.Node):
    def __init__(
        self,
        op: str,
        name: str = "",
        attrs: dict[str, Any] | None = None,
        inputs: Sequence[gs.Tensor] = (),
        outputs: Sequence[gs.Tensor] = (),
        domain: str | None = None,
        notes: Notes = NO_NOTES,
    ) -> None:
        _link(self, inputs, outputs)
        for tensor in inputs:
            list.append(tensor.outputs, self)
        for tensor in outputs:
            list.append(tensor.inputs, self)
        _set(self, "op", op)
        _set(self, "name", name)
        _set(self, "attrs", attrs or {})
        _set(self, "domain", domain or None)
        _set(self, "notes", notes)


class Constant(_Annotated, gs.Constant):
    def __init__(self, name: str, values: Any, notes: Notes = NO_NOTES) -> None:
        _link(self)
        _set(self, "name", name)
        _set(self, "_values", values)
        _set(self, "notes", notes)
        _set(self, "data_location", None)
        _set(self, "_export_dtype", None)


class Variable(_Annotated, gs.Variable):
    def __init__(
        self,
        name: str,
        dtype: DType | None = None,
        shape: Sequence[int | str | None] | None = None,
        notes: Notes = NO_NOTES,
    ) -> None:
        _link(self)
        _set(self, "name", name)
        _set(self, "dtype", dtype)
        _set(self, "shape", shape)
        _set(self, "type", "tensor_type")
        _set(self, "notes", notes)


class Graph(_Annotated, gs.Graph):
    pass


def copy_tensor(tensor: gs.Tensor) -> gs.Tensor:
    """Return a copy that no node reads or writes. A constant's weight is shared."""
    if isinstance(tensor, gs.Constant):
        return Constant(tensor.name, weight_of(tensor), notes_of(tensor))
    shape = None if tensor.shape is None else list(tensor.shape)
    return Variable(tensor.name, tensor.dtype, shape, notes_of(tensor))


def notes_of(item: gs.Graph | gs.Node | gs.Tensor) -> Notes:
    return item.notes if isinstance(item, _Annotated) else NO_NOTES


def annotate(item: gs.Graph | gs.Node | gs.Tensor, **changes: Any) -> None:
    """Change some of an item's notes. Its copies keep theirs."""
    assert isinstance(item, _Annotated)
    item.notes = replace(item.notes, **changes)


def container_type_of(tensor: gs.Tensor) -> onnx.TypeProto | None:
    return notes_of(tensor).container_type
