"""The interface of a backend, the simulator as one, and the trial that each must pass."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx.parser
import onnx_graphsurgeon as gs
import onnxruntime

from castguard.base.errors import CastguardError, GraphError, Hang, install_command
from castguard.base.formats.report import Cost, KernelRow
from castguard.graph.protobuf import import_model
from castguard.runtime.batching import Feed, Run
from castguard.runtime.kernels import as_type
from castguard.runtime.simulate.rounding_model import prove_roundings_survive
from castguard.runtime.simulate.simulator import Arithmetic, Simulator
from castguard.runtime.worker import Worker

_TESTED_VERSION = "1.30.0"

# ONNX Runtime loads cuDNN only at its first Conv.
_TRIAL_MODEL = """<ir_version: 9, opset_import: ["": 19]>
trial (float16[1,1,4,4] trial_x) => (float16[1,1,3,3] trial_y) { trial_y = Conv(trial_x, ones) }"""
_TRIAL_FEED = {"trial_x": np.arange(16, dtype=np.float16).reshape(1, 1, 4, 4)}
_TRIAL_SUMS = [10, 14, 18, 26, 30, 34, 42, 46, 50]


class Unavailable(CastguardError):
    """A backend cannot start on this machine."""

    def __init__(self, reason: str, remedy: str) -> None:
        super().__init__(reason)
        self._remedy = remedy

    @property
    def advice(self) -> str:
        """The cause and the remedy together."""
        return f"{str(self).rstrip('. ')}. {self.remedy}"

    @property
    def remedy(self) -> str:
        return "Raise --backend-timeout." if isinstance(self.__cause__, Hang) else self._remedy


@dataclass(frozen=True)
class Loaded:
    """A graph that a backend has accepted. `run` is None where it can build but not run."""

    run: Run | None
    detail: str = ""
    tf32: bool | None = None
    engine_bytes: int | None = None
    # Milliseconds for one feed.
    latency: Callable[[Feed], float] | None = None
    # After a run: what ran where and in which type, and that in a few words.
    placement: Callable[[], tuple[list[KernelRow], str]] = lambda: ([], "")
    # The errors and warnings that the vendor's library has logged for this graph so far.
    messages: Callable[[], list[str]] = list
    profile_warning: str | None = None

    def cost(self, feed: Feed | None) -> Cost | None:
        """Return the engine's size, and its latency if there is a feed to time."""
        latency = self.latency(feed) if self.latency and feed is not None else None
        cost = Cost(latency_ms=latency, engine_bytes=self.engine_bytes)
        return None if cost == Cost() else cost

    def require_trial_passes(self) -> None:
        """Raise GraphError unless `trial_graph` gives its sums. One that is only built passes."""
        if self.run and (found := self.run(_TRIAL_FEED)["trial_y"].ravel().tolist()) != _TRIAL_SUMS:
            raise GraphError(f"a trial Conv gave {found}, not {_TRIAL_SUMS}")
        self.placement()


class Backend(ABC):
    """Somewhere to build and run a typed graph: the simulator, or a vendor's runtime."""

    name: str
    # None for a vendor's runtime.
    simulator: Simulator | None = None
    # False where it can only build. Known once it has started.
    runs = True
    # Why it only builds, though there is a GPU. Known once it has started.
    gpu_fault: Unavailable | None = None

    @property
    def has_narrow_sums(self) -> bool:
        """Whether it may accumulate in less than FP32, so that FP32 accumulators could help."""
        return self.simulator is None or self.simulator.arithmetic.is_narrow

    @property
    def is_installed(self) -> bool:
        return True

    def start(self) -> str:
        """Start it and return its version, or raise Unavailable."""
        return self.name

    def begin(self, graph: gs.Graph, feeds: Iterable[Feed], may_ship: bool) -> None:  # noqa: B027
        """If it only builds: start in the background what `load` will wait for."""

    def stop(self) -> None:  # noqa: B027
        """Release whatever it keeps between graphs."""

    @abstractmethod
    def load(self, graph: gs.Graph, feeds: Iterable[Feed]) -> AbstractContextManager[Loaded]:
        """Prepare to run `feeds`. Raises GraphError, now or in a run, if the graph is refused."""

    def run_trial(self) -> None:
        """Build and run a tiny model. Raises GraphError if that fails or its answer is wrong."""
        with self.load(trial_graph(), [_TRIAL_FEED]) as loaded:
            loaded.require_trial_passes()


def remotely(worker: Worker, method: str, graph: gs.Graph) -> Callable[[Feed], Any]:
    """Return a function that converts a feed to the graph's input types and calls the worker."""
    types = {tensor.name: tensor.dtype for tensor in graph.inputs}
    return lambda feed: worker.call(method, {n: as_type(feed[n], t) for n, t in types.items()})


class SimulatorBackend(Backend):
    name = "simulate"
    simulator: Simulator

    def __init__(self, arithmetic: Arithmetic) -> None:
        self.simulator = Simulator(arithmetic)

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


def trial_graph() -> gs.Graph:
    """Return the tiny model that a backend has to get right before it is said to work."""
    model, ones = onnx.parser.parse_model(_TRIAL_MODEL), np.ones((1, 1, 2, 2), np.float16)
    model.graph.initializer.append(onnx.numpy_helper.from_array(ones, "ones"))
    return import_model(model)
