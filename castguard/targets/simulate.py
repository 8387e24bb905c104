"""The simulator as a backend."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import onnx_graphsurgeon as gs
import onnxruntime

from castguard.base.errors import GraphError, install_command
from castguard.runtime.batching import Feed
from castguard.runtime.session import Session
from castguard.runtime.simulate.accumulation import Fp16AccumulationModel
from castguard.runtime.simulate.rewrite import prove_roundings_survive, simulated
from castguard.targets.backend import Backend, Loaded, Unavailable
from castguard.targets.base import Target

_TESTED_VERSION = "1.30.0"


class Simulate(Backend):
    name = "simulate"

    def start(self) -> str:
        try:
            prove_roundings_survive()
        except GraphError as error:
            tested = install_command(f"{onnxruntime.package_name}=={_TESTED_VERSION}")
            raise Unavailable(str(error), f"Run `{tested}`.") from error
        return f"ONNX Runtime {onnxruntime.__version__}"

    @contextmanager
    def load(self, graph: gs.Graph, feeds: Iterable[Feed]) -> Iterator[Loaded]:
        yield Loaded(Session(simulated(graph)).run)


class SimulateFp16Sums(Simulate):
    """The pessimistic figure as a backend, so that a plan can be fitted to it."""

    name = "simulated FP16 sums"

    def __init__(self, target: Target) -> None:
        self._is_compiled = target.builds_engines

    @contextmanager
    def load(self, graph: gs.Graph, feeds: Iterable[Feed]) -> Iterator[Loaded]:
        yield Loaded(Fp16AccumulationModel(graph, self._is_compiled).runner())
