"""The simulator: it runs a typed graph on a CPU in a given arithmetic."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar

import onnx_graphsurgeon as gs

from castguard.base.dtypes import Array
from castguard.runtime.batching import Run
from castguard.runtime.kernels import Kernel, Kernels, fed_tensors
from castguard.runtime.session import Session, Stepper
from castguard.runtime.simulate.rounding_model import simulated

# Takes a node, its operands and its exact FP32 result, and adds the error of its accumulator to
# that result in place. Returns the largest partial sum. The kernels can compute other products.
Accumulator = Callable[[gs.Node, Sequence[Array], Array, Kernels], float]


@dataclass(frozen=True)
class Arithmetic:
    """How a device computes low-precision nodes. Each result is always rounded to its type.

    This base class accumulates in FP32. A subclass adds the error of a narrower accumulator.
    """

    name: ClassVar[str] = "FP32 accumulation"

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

    def load(self, graph: gs.Graph) -> Simulation:
        """Prepare to run `graph`. Its low-precision outputs come back as FP32 arrays."""
        kernels = self.kernels(graph)
        if not kernels.partial_sums:
            # One session for the whole graph is much quicker than one for each node.
            return Simulation(Session(simulated(graph)).run)
        return Simulation(Stepper(simulated(graph), kernels=kernels).run, kernels.partial_sums)

    def kernels(self, graph: gs.Graph, shared: Kernels | None = None) -> "AccumulatingKernels":
        """Return kernels to step through the FP32 form of `graph`. The caller rounds results."""
        return AccumulatingKernels(shared or Kernels(graph), self.arithmetic.accumulators(graph))


class AccumulatingKernels(Kernels):
    """FP32 kernels whose results have the error of their nodes' accumulators."""

    def __init__(self, exact: Kernels, accumulators: Mapping[str, Accumulator]) -> None:
        self._exact, self._accumulators = exact, accumulators
        self.partial_sums = dict.fromkeys(accumulators, 0.0)

    def kernel_for(self, node: gs.Node, values: list[Any]) -> Kernel:
        kernel = self._exact.kernel_for(node, values)
        if (accumulator := self._accumulators.get(node.name)) is None:
            return kernel
        places = [fed_tensors(node).index(tensor) for tensor in node.inputs if tensor.name]

        def accumulate(values: list[Any]) -> list[Any]:
            results = kernel(values)
            peak = accumulator(node, [values[place] for place in places], results[0], self._exact)
            self.partial_sums[node.name] = max(self.partial_sums[node.name], peak)
            return results

        return accumulate
