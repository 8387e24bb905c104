"""ONNX Runtime's interface on the simulator, so that an application can run on it unchanged."""

import os
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import onnx
import onnx_graphsurgeon as gs

from castguard.base import dtypes
from castguard.base.options import Options, TargetName
from castguard.graph import ir
from castguard.graph.model_file import ModelFile
from castguard.runtime.batching import Run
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
    have no effect. Raises InputError for a model that cannot be read.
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
        self._graph: gs.Graph = ModelFile(model).graph
        simulator = Simulator(target_for(Options(target=target)).arithmetic)
        self._run: Run = simulator.load(self._graph).run

    @classmethod
    def around(cls, graph: gs.Graph, run: Run) -> "SimulatedSession":
        """Return a session that runs `graph` with `run`."""
        session = cls.__new__(cls)
        session._graph, session._run = graph, run
        return session

    def run(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        run_options: Any = None,
    ) -> list[Any]:
        inputs = [tensor.name for tensor in self._graph.inputs]
        outputs = {tensor.name: tensor for tensor in self._graph.outputs}
        names = output_names or [tensor.name for tensor in self._graph.outputs]
        if missing := [name for name in inputs if name not in input_feed]:
            raise ValueError(f"The input feed lacks the inputs {missing}.")
        if unknown := [name for name in names if name not in outputs]:
            raise ValueError(f"The model has no outputs {unknown}.")
        results = self._run({name: np.asarray(input_feed[name]) for name in inputs})
        return [
            dtypes.convert(results[name], kind)
            if (kind := outputs[name].dtype) is not None and kind in dtypes.LOW_PRECISION
            else results[name]
            for name in names
        ]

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


def _node_arg(tensor: gs.Tensor) -> NodeArg:
    code = 0 if tensor.dtype is None else dtypes.to_onnx(tensor.dtype)
    kind = onnx.TensorProto.DataType.Name(code).lower()
    return NodeArg(tensor.name, list(tensor.shape or ()), f"tensor({kind})")
