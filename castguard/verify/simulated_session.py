"""ONNX Runtime's interface on the simulator, so that an application can run on it unchanged."""

import copy
import os
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import onnx
import onnx_graphsurgeon as gs
from onnxruntime import OrtValue

from castguard.base import dtypes
from castguard.base.errors import GraphError, InputError
from castguard.base.options import Options, TargetName
from castguard.graph import ir
from castguard.graph.canonicalize import validate_types
from castguard.graph.model_file import ModelFile
from castguard.graph.protobuf import write_value_info
from castguard.runtime.batching import Run
from castguard.runtime.kernels import feedable, open_session
from castguard.runtime.simulate.rounding_model import prove_roundings_survive
from castguard.runtime.simulate.simulator import Simulator
from castguard.targets.base import target_for

_PROVIDER = "CPUExecutionProvider"


class NodeArg(NamedTuple):
    name: str
    shape: list[int | str | None]
    type: str


class ModelMetadata(NamedTuple):
    producer_name: str
    graph_name: str
    domain: str
    description: str
    graph_description: str
    version: int
    custom_metadata_map: dict[str, str]


class SimulatedSession:
    """An `onnxruntime.InferenceSession` in which every FP16 and BF16 tensor is really rounded.

    It computes in the arithmetic of `target`. The session's options and providers are accepted and
    have no effect. Raises InputError for a model that cannot be read or whose types do not agree,
    and ONNX Runtime's own errors for a call that it would refuse.
    """

    _gate: Any = None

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
        self._graph: gs.Graph = source.graph
        try:
            validate_types(self._graph)
        except GraphError as error:
            cause = f"ONNX Runtime would refuse the model: {error}"
            raise InputError(cause, "`castguard check` names the node at fault.") from error
        simulator = Simulator(target_for(Options(target=target)).arithmetic)
        self._run: Run = simulator.load(self._graph, repeats=False).run
        self._gate = _gate_of(self._graph)
        self._defaults = frozenset(source.weights_listed_as_inputs)
        self._model, self._target = model if self._defaults else None, target
        self._overriding: dict[frozenset[str], SimulatedSession] = {}

    @classmethod
    def around(cls, graph: gs.Graph, run: Run) -> "SimulatedSession":
        """Return a session that runs `graph` with `run`, and takes feeds of any float type."""
        session = cls.__new__(cls)
        session._graph, session._run = graph, run
        return session

    def run(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        run_options: Any = None,
    ) -> list[Any]:
        feed = {n: v.numpy() if isinstance(v, OrtValue) else v for n, v in input_feed.items()}
        if self._gate is not None:
            if given := self._defaults.intersection(feed):
                return self._with_inputs(given).run(output_names, feed)
            arrays = {n: feedable(v) for n, v in feed.items() if isinstance(v, np.ndarray)}
            self._gate.run(output_names, feed | arrays)
        inputs = [tensor.name for tensor in self._graph.inputs]
        outputs = {tensor.name: tensor for tensor in self._graph.outputs}
        names = output_names or [tensor.name for tensor in self._graph.outputs]
        if missing := [name for name in inputs if name not in input_feed]:
            raise ValueError(f"The input feed lacks the inputs {missing}.")
        if unknown := [name for name in names if name not in outputs]:
            raise ValueError(f"The model has no outputs {unknown}.")
        results = self._run({name: np.asarray(feed[name]) for name in inputs})
        return [
            dtypes.convert(results[name], kind)
            if (kind := outputs[name].dtype) is not None and kind in dtypes.LOW_PRECISION
            else results[name]
            for name in names
        ]

    def _with_inputs(self, names: frozenset[str]) -> "SimulatedSession":
        """Return a session in which these inputs have lost their defaults."""
        if names not in self._overriding:
            is_loaded = isinstance(self._model, onnx.ModelProto)
            model = copy.deepcopy(self._model) if is_loaded else onnx.load(self._model)
            for weight in [each for each in model.graph.initializer if each.name in names]:
                model.graph.initializer.remove(weight)
            self._overriding[names] = SimulatedSession(model, target=self._target)
        return self._overriding[names]

    def get_inputs(self) -> list[NodeArg]:
        return list(map(_node_arg, self._graph.inputs))

    def get_outputs(self) -> list[NodeArg]:
        return list(map(_node_arg, self._graph.outputs))

    def get_overridable_initializers(self) -> list[NodeArg]:
        return []

    def get_modelmeta(self) -> ModelMetadata:
        model = ir.header_of(self._graph) or onnx.ModelProto()
        return ModelMetadata(
            model.producer_name,
            self._graph.name,
            model.domain,
            model.doc_string,
            ir.notes_of(self._graph).doc_string,
            model.model_version,
            {entry.key: entry.value for entry in model.metadata_props},
        )

    def get_providers(self) -> list[str]:
        return [_PROVIDER]

    def get_provider_options(self) -> dict[str, dict[str, str]]:
        return {_PROVIDER: {}}

    def set_providers(self, providers: Any = None, provider_options: Any = None) -> None:
        """Do nothing: there is only the CPU."""


def _gate_of(graph: gs.Graph) -> Any:
    """Return a real session with the graph's inputs and output names, which computes nothing."""
    names = {tensor.name for tensor in graph.inputs}
    nodes = [
        onnx.helper.make_node("Constant", [], [name], value_int=0)
        for name in dict.fromkeys(t.name for t in graph.outputs if t.name not in names)
    ]
    outputs = [onnx.ValueInfoProto(name=tensor.name) for tensor in graph.outputs]
    gate = onnx.helper.make_graph(nodes, "gate", [], outputs)
    for tensor in graph.inputs:
        write_value_info(tensor, gate.input.add())
    opsets = [onnx.helper.make_opsetid("", 21)]
    return open_session(onnx.helper.make_model(gate, opset_imports=opsets), threads=1)


def _node_arg(tensor: gs.Tensor) -> NodeArg:
    code = 0 if tensor.dtype is None else dtypes.to_onnx(tensor.dtype)
    kind = onnx.TensorProto.DataType.Name(code).lower()
    return NodeArg(tensor.name, list(tensor.shape or ()), f"tensor({kind})")
