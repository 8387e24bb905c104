"""Judge a whole model by the user's own metric, such as mAP, which may drop by a stated amount."""

import math
from collections.abc import Callable
from typing import Any

import onnx_graphsurgeon as gs

from castguard.base.errors import GraphError, InputError
from castguard.base.text import one_line
from castguard.base.user_code import load_function
from castguard.runtime.batching import Run
from castguard.runtime.session import Session
from castguard.verify.criteria import REFUSED
from castguard.verify.meters import OutputVerdict
from castguard.verify.simulated_session import SimulatedSession


class Metric:
    """A metric where more is better. Raises InputError unless it gives a number for FP32."""

    def __init__(
        self, function: str | Callable[[Any], float], drop: float | str, reference: gs.Graph
    ) -> None:
        self._function = (
            load_function(function, "--metric") if isinstance(function, str) else function
        )
        self._name = getattr(self._function, "__name__", type(self._function).__name__)
        try:
            self._fp32 = self._measure(reference, Session(reference).run)
            if not math.isfinite(self._fp32):
                raise ValueError(f"it gave {self._fp32}")
        except Exception as error:  # The user's code may raise anything.
            cause = f"the metric {self._name} failed: {type(error).__name__}: {one_line(error)}"
            raise InputError(cause, "It must take a session and return one number.") from error
        is_share = str(drop).endswith("%")
        self._allowed = float(str(drop).rstrip("%")) * (abs(self._fp32) / 100 if is_share else 1)

    def _measure(self, graph: gs.Graph, run: Run) -> float:
        return float(self._function(SimulatedSession.around(graph, run)))

    def verdict(self, graph: gs.Graph, run: Run) -> OutputVerdict:
        """Measure a graph. If the function raises here but did not for FP32, the graph fails."""
        name = f"{self._name}()"
        try:
            value = self._measure(graph, run)
        except (GraphError, OSError, MemoryError):
            raise
        except Exception as error:
            detail = f"{self._name} raised {type(error).__name__}: {one_line(error)}"
            return OutputVerdict(name, 0.0, REFUSED, 0, detail, "metric", detail)
        drop = self._fp32 - value
        ratio = (
            0.0 if drop <= 0 else drop / self._allowed if self._allowed and drop > 0 else REFUSED
        )
        figure = f"{self._name} {value:.5g} against {self._fp32:.5g} in FP32"
        detail = f"{figure} (it may drop by {self._allowed:.3g})"
        return OutputVerdict(name, 0.0, min(ratio, REFUSED), 0, detail, "metric", figure)
