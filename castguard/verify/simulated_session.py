"""ONNX Runtime's interface on the simulator, so that an application can run on it unchanged."""

import copy
import os
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import onnx
import onnx_graphsurgeon as gs
from onnx.shape_inference import InferenceError, infer_shapes
from onnxruntime import OrtValue

from castguard.base import dtypes
from castguard.base.errors import InputError
from castguard.base.options import Options, TargetName
from castguard.base.text import one_line
from castguard.graph import edit, ir
from castguard.graph.canonicalize import optional_inputs, restore_inputs
from castguard.graph.model_file import ModelFile
from castguard.graph.protobuf import export_weights_as_inputs, write_value_info
from castguard.runtime.batching import Run
from castguard.runtime.kernels import as_type, feedable, open_session
from castguard.runtime.simulate.rounding_model import prove_roundings_survive
from castguard.runtime.simulate.simulator import Simulator
from castguard.targets.base import target_for


class NodeArg(NamedTuple):
    name: str
    shape: list[int | str | None]
    type: str


class SimulatedSession:
    """An `onnxruntime.InferenceSession` in which every FP16 and BF16 tensor is really rounded.

    It computes in the arithmetic of `target`. The session's options and providers are accepted and
    have no effect. Raises InputError for a model that cannot be read or whose types do not agree,
    and ONNX Runtime's own errors for a call that it would refuse.
    """

    def __init__(
        self,
        path_or_bytes: str | os.PathLike[str] | bytes | onnx.ModelProto,
        sess_options: Any = None,
        providers: Any = None,
        provider_options: Any = None,
        *,
        target: TargetName = "tensorrt",
        **_: Any,
    ) -> None:
        prove_roundings_survive()
        is_serialized = isinstance(path_or_bytes, bytes)
        model: Any = onnx.load_from_string(path_or_bytes) if is_serialized else path_or_bytes  # type: ignore[arg-type]
        source = ModelFile(model)
        try:
            # Not strict, since ONNX Runtime puts up with wrong shapes in subgraphs.
            infer_shapes(export_weights_as_inputs(source.graph).model, check_type=True)
        except InferenceError as error:
            cause = f"ONNX Runtime would refuse the model: {one_line(error)}"
            raise InputError(cause, "`castguard check` names the node at fault.") from error
        self._load(source.graph, Simulator(target_for(Options(target=target)).arithmetic))

    def _load(self, graph: gs.Graph, simulator: Simulator) -> None:
        self._attach(graph, simulator.load(graph, repeats=False).run, True)
        self._simulator, self._defaults = simulator, frozenset(optional_inputs(graph))
        self._overriding: dict[frozenset[str], SimulatedSession] = {}

    @classmethod
    def around(cls, graph: gs.Graph, run: Run) -> "SimulatedSession":
        """Return a session that runs `graph` with `run`, and converts each feed to its types."""
        session = cls.__new__(cls)
        session._attach(graph, run, False)
        return session

    def _attach(self, graph: gs.Graph, run: Run, is_strict: bool) -> None:
        self._graph, self._run, self._is_strict = graph, run, is_strict
        self._gate = gate = _gate_of(graph)
        self.get_modelmeta, self.get_providers = gate.get_modelmeta, gate.get_providers
        self.get_provider_options = gate.get_provider_options
        self.get_overridable_initializers = gate.get_overridable_initializers

    def run(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        run_options: Any = None,
    ) -> list[Any]:
        feed = {n: v.numpy() if isinstance(v, OrtValue) else v for n, v in input_feed.items()}
        inputs = [tensor for tensor in self._graph.inputs if tensor.name in feed]
        converted = {t.name: as_type(np.asarray(feed[t.name]), t.dtype) for t in inputs}
        if self._is_strict and (given := self._defaults.intersection(feed)):
            return self._with_inputs(given).run(output_names, feed)
        checked = (feed if self._is_strict else converted).items()
        arrays = {n: feedable(v) if isinstance(v, np.ndarray) else v for n, v in checked}
        self._gate.run(output_names, arrays)
        results, types = self._run(converted), {t.name: t.dtype for t in self._graph.outputs}
        return [
            as_type(results[name], types[name] if types[name] in dtypes.LOW_PRECISION else None)
            for name in output_names or [tensor.name for tensor in self._graph.outputs]
        ]

    def _with_inputs(self, names: frozenset[str]) -> "SimulatedSession":
        """Return a session in which these inputs have lost their defaults."""
        if names not in self._overriding:
            restore_inputs(graph := edit.clone(self._graph), names)
            self._overriding[names] = copy.copy(self)
            self._overriding[names]._load(graph, self._simulator)
        return self._overriding[names]

    def get_inputs(self) -> list[NodeArg]:
        return list(map(_node_arg, self._graph.inputs))

    def get_outputs(self) -> list[NodeArg]:
        return list(map(_node_arg, self._graph.outputs))

    def set_providers(self, providers: Any = None, provider_options: Any = None) -> None:
        """Do nothing: there is only the CPU."""


def _gate_of(graph: gs.Graph) -> Any:
    """Return a real session that has the graph's interface and metadata, but computes nothing."""
    names = {tensor.name for tensor in graph.inputs}
    nodes = [
        onnx.helper.make_node("Constant", [], [name], value_int=0)
        for name in dict.fromkeys(t.name for t in graph.outputs if t.name not in names)
    ]
    outputs = [onnx.ValueInfoProto(name=tensor.name) for tensor in graph.outputs]
    gate = onnx.helper.make_graph(
        nodes, graph.name, [], outputs, None, ir.notes_of(graph).doc_string
    )
    for tensor in graph.inputs:
        write_value_info(tensor, gate.input.add())
    model = copy.copy(ir.notes_of(graph).header) or onnx.ModelProto()
    opsets = [onnx.helper.make_opsetid("", 21)]
    model.MergeFrom(onnx.helper.make_model(gate, opset_imports=opsets))
    return open_session(model, threads=1)


def _node_arg(tensor: gs.Tensor) -> NodeArg:
    code = 0 if tensor.dtype is None else dtypes.to_onnx(tensor.dtype)
    kind = onnx.TensorProto.DataType.Name(code).lower()
    return NodeArg(tensor.name, list(tensor.shape or ()), f"tensor({kind})")
