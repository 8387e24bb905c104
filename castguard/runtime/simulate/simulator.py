"""The simulator: it runs a typed graph on a CPU in a given arithmetic."""

import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import onnx_graphsurgeon as gs

from castguard.base.dtypes import Array
from castguard.base.errors import GraphError
from castguard.runtime.batching import Feed, Run
from castguard.runtime.kernels import Kernel, Kernels, Values, fed_tensors
from castguard.runtime.session import Live, Session, Stepper
from castguard.runtime.simulate.rounding_model import round_result, simulated, unrounded

# Computes a node in FP32 arrays, from its operands or from the FP32 kernel's result, which the last
# argument gives. Returns its result and its largest partial sum.
Accumulator = Callable[[gs.Node, Sequence[Array], Callable[[], Array]], tuple[Array, float]]


@dataclass(frozen=True)
class Arithmetic:
    """How a device computes low-precision nodes. Each result is always rounded to its type.

    This base class accumulates in FP32. A subclass computes the nodes with narrower accumulators.
    """

    @property
    def name(self) -> str:
        return "FP32 accumulators"

    @property
    def is_narrow(self) -> bool:
        """Whether any node of any graph may accumulate in less than FP32."""
        return False

    @property
    def may_be_fp32(self) -> bool:
        """Whether a builder is free to pick FP32 accumulators in place of the narrow ones."""
        return False

    def accumulators(self, graph: gs.Graph) -> Mapping[str, Accumulator]:
        """Return an accumulator, by name, for each node that does not accumulate in FP32."""
        return {}


@dataclass(frozen=True)
class Simulation:
    """A graph that is loaded in the simulator."""

    run: Run
    # By node name, for nodes with a narrow accumulator: the largest partial sum so far.
    partial_sums: Mapping[str, float] = field(default_factory=dict)


@dataclass(frozen=True)
class Simulator:
    """Runs typed graphs. ONNX Runtime's CPU provider alone would compute them all in FP32."""

    arithmetic: Arithmetic = field(default_factory=Arithmetic)

    def load(self, graph: gs.Graph, repeats: bool = True) -> Simulation:
        """Prepare to run `graph`. Its low-precision outputs come back as FP32 arrays.

        If it `repeats`, its random ops draw the same values in every run.
        """
        kernels = self.kernels(graph)
        if not kernels.partial_sums:
            # One session for the whole graph is quicker than one for each node.
            return Simulation(Session(simulated(graph), repeats).run)
        return Simulation(RoundingStepper(graph, kernels, repeats).run, kernels.partial_sums)

    def kernels(self, graph: gs.Graph, shared: Kernels | None = None) -> "AccumulatingKernels":
        """Return kernels to step through the FP32 form of `graph`. The caller rounds results."""
        return AccumulatingKernels(shared or Kernels(graph), self.arithmetic.accumulators(graph))


class AccumulatingKernels(Kernels):
    """FP32 kernels, except for the nodes that have accumulators."""

    def __init__(self, exact: Kernels, accumulators: Mapping[str, Accumulator]) -> None:
        self._exact, self._accumulators = exact, accumulators
        self.partial_sums = dict.fromkeys(accumulators, 0.0)

    def kernel_for(self, node: gs.Node, values: list[Any]) -> Kernel:
        if (accumulator := self._accumulators.get(node.name)) is None:
            return self._exact.kernel_for(node, values)
        places = list(map(fed_tensors(node).index, (t for t in node.inputs if t.name)))

        def accumulate(values: list[Any]) -> list[Any]:
            def exact() -> Any:
                return self._exact.kernel_for(node, values)(values)[0]

            try:
                result, peak = accumulator(node, [values[place] for place in places], exact)
            except ValueError as error:
                raise GraphError(f"its shapes do not fit: {error}") from error
            self.partial_sums[node.name] = max(self.partial_sums[node.name], peak)
            return [result]

        return accumulate


class RoundingStepper:
    """Runs a typed graph node by node, and rounds each result. Threads take turns."""

    def __init__(self, typed: gs.Graph, kernels: Kernels, repeats: bool = True) -> None:
        graph, roundings = unrounded(typed)
        types = {tensor.name: dtype for tensor, dtype in roundings.items()}

        def round_results(node: gs.Node | None, outputs: list[gs.Tensor], live: Live) -> None:
            for tensor in outputs:
                if (dtype := types.get(tensor.name)) is not None:
                    live[tensor] = round_result(live[tensor], dtype, node)

        self._stepper = Stepper(graph, round_results, kernels=kernels, repeats=repeats)
        self._lock = threading.Lock()

    def run(self, feed: Feed) -> Values:
        with self._lock:
            return self._stepper.run(feed)
