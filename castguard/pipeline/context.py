"""What the passes of one run share."""

from collections.abc import Callable
from dataclasses import dataclass, field

import onnx_graphsurgeon as gs

from castguard import dtypes
from castguard.analysis.casts import CastScan, scan_casts
from castguard.analysis.ranges import Ranges, measure
from castguard.backends.pessimistic import Prediction, affordable
from castguard.backends.select import Backends
from castguard.errors import InputError
from castguard.guards.guards import Guards, needs_guard
from castguard.judge.compare import Judge
from castguard.options import OLDEST_OPSET, Options
from castguard.pipeline.reference import Reference
from castguard.precision.flatten import Flat, flatten
from castguard.precision.plan import Plan
from castguard.precision.protection import Limits
from castguard.report.dla_schema import Dla
from castguard.report.quantize_schema import Quantization
from castguard.report.schema import Conversion


@dataclass
class Context:
    """A user's pass may rely on `options`, `ranges` and `progress`. The rest is internal."""

    options: Options
    reference: Reference
    judge: Judge
    backends: Backends
    progress: Callable[[str], None]
    # The plan that --plan gave, and the one that the `plan` pass settled on.
    replayed_plan: Plan | None = None
    plan: Plan | None = None
    scales: dict[str, int] = field(default_factory=dict)
    rescaled_nodes: set[str] = field(default_factory=set)
    guards: Guards = field(default_factory=Guards)
    own_casts: list[CastScan] = field(default_factory=list)
    widened_casts: set[str] = field(default_factory=set)
    conversion: Conversion | None = None
    measured: Ranges | None = None
    dla: Dla | None = None
    quantization: Quantization | None = None

    @property
    def limits(self) -> Limits:
        options = self.options
        return Limits(
            dtypes.BY_NAME[options.precision], options.headroom, options.data_max, options.init_max
        )

    def ranges(self, graph: gs.Graph) -> Ranges:
        """The statistics of the current graph's tensors, measured now if they are not known."""
        if self.measured is None:
            self.progress("measuring ranges")
            as_meant = self.reference.as_meant(self.guards.stripped(graph))
            self.measured = measure(as_meant, [self.reference.samples])
        return self.measured

    def predict(self, graph: gs.Graph) -> Prediction | None:
        """What kernels that accumulate in FP16 would make of the first samples."""
        self.progress("simulating FP16 accumulators")
        flops = sum(self.measured.flops.values()) if self.measured else 0
        suite = affordable(self.reference.suites[0], flops)
        return self.backends.pessimist.predict(graph, suite, self.judge)

    def flat(self, graph: gs.Graph) -> Flat:
        """The current graph as plans see it: all FP32, and without guards."""
        return flatten(self.guards.stripped(graph), self.widened_casts)

    def guard(self, graph: gs.Graph, ranges: Ranges) -> tuple[Guards, list[CastScan]]:
        """Guard the Casts that need it, in a graph that has no guards. Also gives those Casts."""
        scans = [
            scan
            for scan in scan_casts(graph, ranges)
            if needs_guard(scan) and scan.node.name not in self.reference.trusted_casts
        ]
        if scans and graph.opset < OLDEST_OPSET:
            raise InputError(
                f"guards need opset {OLDEST_OPSET}", "Put `prepare` first in --passes."
            )
        return Guards.insert(graph, scans, self.options.overflow), scans
