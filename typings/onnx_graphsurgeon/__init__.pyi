# Types for the part of GraphSurgeon that castguard uses; the package ships none.
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx

class Tensor:
    name: str
    dtype: np.dtype[Any] | None
    shape: Sequence[int | str | None] | None
    inputs: list[Node]
    outputs: list[Node]

class Variable(Tensor):
    def __init__(
        self,
        name: str,
        dtype: np.dtype[Any] | None = ...,
        shape: Sequence[int | str | None] | None = ...,
    ) -> None: ...

class Constant(Tensor):
    values: np.ndarray[Any, Any]
    _values: Any
    def __init__(self, name: str, values: Any) -> None: ...

class Node:
    op: str
    name: str
    domain: str | None
    attrs: dict[str, Any]
    inputs: list[Tensor]
    outputs: list[Tensor]
    def __init__(
        self,
        op: str,
        name: str | None = ...,
        attrs: dict[str, Any] | None = ...,
        inputs: Sequence[Tensor] | None = ...,
        outputs: Sequence[Tensor] | None = ...,
        domain: str | None = ...,
    ) -> None: ...

class Graph:
    name: str
    doc_string: str
    opset: int
    import_domains: list[onnx.OperatorSetIdProto]
    nodes: list[Node]
    inputs: list[Tensor]
    outputs: list[Tensor]
    def __init__(
        self,
        nodes: Sequence[Node] | None = ...,
        inputs: Sequence[Tensor] | None = ...,
        outputs: Sequence[Tensor] | None = ...,
        name: str | None = ...,
        doc_string: str | None = ...,
        opset: int | None = ...,
        import_domains: list[onnx.OperatorSetIdProto] | None = ...,
    ) -> None: ...
