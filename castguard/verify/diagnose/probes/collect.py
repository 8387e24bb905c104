"""Run the four probes on one sample."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field

import onnx_graphsurgeon as gs

from castguard.analysis.ranges import Ranges
from castguard.base.errors import CastguardError
from castguard.base.formats.probes import Probes
from castguard.base.formats.report import Check
from castguard.base.text import one_line
from castguard.runtime.batching import Feed
from castguard.runtime.simulate.simulator import Simulator
from castguard.targets.backend import Backend
from castguard.verify.diagnose.lockstep import Lockstep
from castguard.verify.diagnose.probes.casts import CastWatch
from castguard.verify.diagnose.probes.errors import (
    BackendErrors,
    Column,
    SimulatedErrors,
    error_map,
)
from castguard.verify.diagnose.probes.exposure import exposed_values
from castguard.verify.diagnose.probes.kernels import kernel_warnings, summarize_kernels
from castguard.verify.diagnose.probes.scales import ScaleWatch, scale_warnings


@dataclass
class Prober:
    """`sample` names `feed`. `ranges` are the reference's. A probe that fails leaves a note."""

    reference: gs.Graph
    ranges: Ranges | None
    feed: Feed
    sample: str
    simulator: Simulator = field(default_factory=Simulator)
    columns: list[Column] = field(default_factory=list)
    _found: Probes = field(default_factory=Probes)

    def add_earlier(self, graph: gs.Graph, stage: str) -> None:
        """Of a graph that does not ship, only the errors matter."""
        with self._noting_failure(f"The graph after {stage!r}"):
            lockstep = Lockstep(self.reference, graph, self.simulator)
            errors = SimulatedErrors(lockstep.pairing, stage)
            self.columns.append(errors.column)
            lockstep.show(self.feed, errors.see)

    def add_final(
        self,
        graph: gs.Graph,
        stage: str | None,
        checks: Sequence[Check],
        backends: Sequence[Backend],
    ) -> None:
        """Each of `backends` that ran the graph is asked for its tensors, at a build's cost."""
        found = self._found
        with self._noting_failure("The graph"):
            found.kernels = [summarize_kernels(graph, check) for check in checks if check.kernels]
            lockstep = Lockstep(self.reference, graph, self.simulator)
            errors, casts = SimulatedErrors(lockstep.pairing, stage), CastWatch()
            scales = ScaleWatch(graph, lockstep.pairing, self.ranges)
            self.columns.append(errors.column)
            try:
                lockstep.show(self.feed, errors.see, casts.see, scales.see)
            finally:
                found.casts, found.scales = casts.rows(), scales.rows()
            ran = {check.backend for check in checks if check.status == "ran"} - {"simulate"}
            for backend in (backend for backend in backends if backend.name in ran):
                with self._noting_failure(f"The graph on {backend.name}"):
                    values = exposed_values(backend, graph, self.feed, errors.sizes)
                    real = BackendErrors(errors.column, backend.name, values)
                    lockstep.show(self.feed, real.see)
                    self.columns += real.columns

    def probes(self) -> Probes:
        errors = error_map(self.reference, self.columns)
        return self._found.model_copy(update={"sample": self.sample, "errors": errors})

    @contextmanager
    def _noting_failure(self, what: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # A verdict that stands is worth more than any probe.
            kind = "" if isinstance(error, CastguardError) else f"{type(error).__name__}: "
            self._found.notes.append(f"{what} was not probed to its end: {kind}{one_line(error)}")


def probe_warnings(probes: Probes) -> list[str]:
    kernels = [warning for summary in probes.kernels for warning in kernel_warnings(summary)]
    return [*scale_warnings(probes.scales), *kernels]
