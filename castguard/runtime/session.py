"""Whole-graph runs. Weights are fed like inputs, so that no session copies them."""

from collections.abc import Mapping
from typing import Any

import onnx_graphsurgeon as gs

from castguard.base.errors import GraphError
from castguard.graph import ir, walk
from castguard.graph.exporter import export_weights_as_inputs
from castguard.graph.weights import read_all, weight_of
from castguard.runtime.kernels import (
    Values,
    as_type,
    feedable,
    is_random,
    open_session,
    runtime_message,
    seeded,
)
from castguard.runtime.stepper import Stepper


def has_stand_ins(graph: gs.Graph) -> bool:
    return any(ir.notes_of(node).stand_in for node in walk.all_nodes(graph))


class Session:
    """Runs a graph that has no low-precision arithmetic."""

    def __init__(self, graph: gs.Graph) -> None:
        self._stepper = None
        if has_stand_ins(graph):
            # No session takes such a graph whole.
            self._stepper = Stepper(graph)
            return
        self._random = any(map(is_random, walk.all_nodes(graph)))
        self._model, set_aside = export_weights_as_inputs(seeded(graph) if self._random else graph)
        self._session = open_session(self._model)
        values = read_all(map(weight_of, set_aside.values()))
        self._weights = {n: feedable(values[weight_of(c)]) for n, c in set_aside.items()}
        self._input_types = {tensor.name: tensor.dtype for tensor in graph.inputs}
        self._output_names = [tensor.name for tensor in graph.outputs]

    def run(self, feed: Mapping[str, Any]) -> Values:
        if self._stepper is not None:
            return self._stepper.run(feed)
        inputs = {name: as_type(feed[name], dtype) for name, dtype in self._input_types.items()}
        # A generator's state lives in its session; a new one makes runs independent of order.
        session = open_session(self._model) if self._random else self._session
        try:
            outputs = session.run(self._output_names, self._weights | inputs)
        except Exception as error:
            raise GraphError(f"ONNX Runtime failed: {runtime_message(error)}") from error
        return dict(zip(self._output_names, outputs, strict=True))
