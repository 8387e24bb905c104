"""Compute a fused op that has no CPU kernel by its rewrite."""

from functools import lru_cache
from typing import Any

import numpy as np
import onnx
import onnx_graphsurgeon as gs

from castguard.base.errors import GraphError
from castguard.base.options import OLDEST_OPSET
from castguard.graph.canonicalize import canonicalize
from castguard.graph.importer import import_model
from castguard.graph.opset import convert_opset
from castguard.runtime.kernels import Kernel
from castguard.runtime.session import Session
from castguard.runtime.stand_ins import StandIn
from castguard.transforms.unfuse.rewrite import has_rewrite, unfuse


def from_the_rewrite(node: gs.Node) -> StandIn | None:
    return StandIn("castguard's rewrite", _kernel) if has_rewrite(node) else None


def _kernel(node: gs.Node, model: onnx.ModelProto) -> Kernel:
    """Return a kernel for a model of `node` alone. It raises GraphError for an inexact form."""
    names = [each.name for each in model.graph.input]

    @lru_cache(maxsize=8)
    def session_for(*shapes: tuple[int, ...]) -> Session:
        graph = canonicalize(import_model(model))
        if graph.opset < OLDEST_OPSET:
            convert_opset(graph, OLDEST_OPSET)
        for tensor, shape in zip(graph.inputs, shapes, strict=True):
            tensor.shape = shape
        for reason in unfuse(graph, {}).left.values():
            raise GraphError(f"{node.name!r} stays fused, since {reason}")
        return Session(canonicalize(graph))

    def run(values: list[Any]) -> list[Any]:
        results = session_for(*map(np.shape, values)).run(dict(zip(names, values, strict=True)))
        return [results[each.name] for each in model.graph.output]

    return run
