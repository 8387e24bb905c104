"""The simulator as a backend."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import onnx_graphsurgeon as gs
import onnxruntime

from castguard.base.errors import GraphError, install_command
from castguard.runtime.batching import Feed
from castguard.runtime.simulate.rewrite import prove_roundings_survive
from castguard.runtime.simulate.simulator import Arithmetic, Simulator
from castguard.targets.backend import Backend, Loaded, Unavailable

_TESTED_VERSION = "1.30.0"


class SimulatorBackend(Backend):
    simulator: Simulator

    def __init__(self, arithmetic: Arithmetic, name: str = "simulate") -> None:
        self.simulator, self.name = Simulator(arithmetic), name

    def start(self) -> str:
        try:
            prove_roundings_survive()
        except GraphError as error:
            tested = install_command(f"{onnxruntime.package_name}=={_TESTED_VERSION}")
            raise Unavailable(str(error), f"Run `{tested}`.") from error
        return f"ONNX Runtime {onnxruntime.__version__}"

    @contextmanager
    def load(self, graph: gs.Graph, feeds: Iterable[Feed]) -> Iterator[Loaded]:
        yield Loaded(self.simulator.load(graph).run)
