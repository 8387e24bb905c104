"""The probes, as a hook of a run."""

import onnx_graphsurgeon as gs

from castguard.pipeline.context import Context
from castguard.pipeline.manager import Hook
from castguard.report.schema import Report


class Probing(Hook):
    def __init__(self, original: gs.Graph, context: Context) -> None:
        self._original, self._context = original, context

    def add_to(self, report: Report, graph: gs.Graph) -> None:
        """Probe the final graph."""
