"""Judge a whole model by the user's own metric, such as mAP, which may drop by a stated amount."""

import contextlib
import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import onnx_graphsurgeon as gs

from castguard.base.errors import GraphError, InputError
from castguard.base.text import counted, one_line
from castguard.base.user_code import load_function
from castguard.runtime.batching import Feed, Run
from castguard.runtime.session import Session
from castguard.verify.criteria import REFUSED
from castguard.verify.error import is_numeric
from castguard.verify.meters import OutputVerdict
from castguard.verify.simulated_session import SimulatedSession


class Metric:
    """A metric that may move by `drop`. It may rise by more if damaged outputs only ever lower it.

    Raises InputError unless it gives a number for FP32, and another for outputs that are noise.
    """

    def __init__(
        self, function: str | Callable[[Any], float], drop: float | str, reference: gs.Graph
    ) -> None:
        loaded = load_function(function, "--metric") if isinstance(function, str) else function
        self._function, self._name = loaded, getattr(loaded, "__name__", type(loaded).__name__)
        damage = _Damage(Session(reference).run)
        try:
            self._fp32 = self._measure(reference, damage.watch)
            if not math.isfinite(self._fp32):
                raise ValueError(f"it gave {self._fp32}")
        except Exception as error:  # The user's code may raise anything.
            cause = f"the metric {self._name} failed: {type(error).__name__}: {one_line(error)}"
            raise InputError(cause, "It must take a session and return one number.") from error
        is_share = str(drop).endswith("%")
        self._allowed = float(str(drop).rstrip("%")) * (abs(self._fp32) / 100 if is_share else 1)
        self._runs, damaged = damage.runs, [math.nan, math.nan]
        if not self._runs:
            cause = f"the metric {self._name} never runs the session that it is given"
            raise InputError(cause, "Call that session's run(), and not one of your own.")
        for spread in (0, 1):
            with contextlib.suppress(Exception):  # The user's code may refuse them in any way.
                damaged[spread] = self._measure(reference, partial(damage.run, spread))
        falls = any(value < self._fp32 for value in damaged)
        self._is_more_better = falls and not any(value > self._fp32 for value in damaged)
        if set(damaged) == {self._fp32} or (self._fp32 == 0 and not falls):
            figures = f"{self._fp32:.5g} in FP32, and {damaged[1]:.5g} when the outputs are noise"
            cause = f"the metric {self._name} cannot show damage: it gives {figures}"
            raise InputError(cause, "Check its data and labels. If less is better, negate it.")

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
        drop = self._fp32 - value if self._is_more_better else abs(self._fp32 - value)
        ratio = 0.0 if drop <= 0 else REFUSED
        if self._allowed and drop > 0:
            ratio = min(drop / self._allowed, REFUSED)
        figure = f"{self._name} {value:.5g} against {self._fp32:.5g} in FP32"
        figure += f", on {counted(self._runs, 'feed')} of its own"
        verb = "drop" if self._is_more_better else "move"
        detail = f"{figure} (it may {verb} by {self._allowed:.3g})"
        return OutputVerdict(name, 0.0, ratio, 0, detail, "metric", figure)


class _Damage:
    """Watches a model's outputs, and then gives their lowest value, or noise, in their place."""

    def __init__(self, run: Run) -> None:
        self._run, self._random, self.runs = run, np.random.default_rng(0), 0
        self._ends: dict[str, list[float]] = {}

    def watch(self, feed: Feed) -> dict[str, Any]:
        outputs, self.runs = self._run(feed), self.runs + 1
        for name, values in outputs.items():
            if is_numeric(values) and (finite := values[np.isfinite(values)]).size:
                self._ends.setdefault(name, []).extend((float(finite.min()), float(finite.max())))
        return outputs

    def run(self, spread: int, feed: Feed) -> dict[str, Any]:
        outputs = self._run(feed)
        for name, ends in self._ends.items():
            # A lone value has no range.
            span = ends if min(ends) < max(ends) else (0, ends[0] or 1)
            low, high = min(span), max(span)
            values = self._random.uniform(low, low + spread * (high - low), outputs[name].shape)
            kind = outputs[name].dtype
            outputs[name] = np.asarray(values if kind.kind == "f" else np.rint(values), kind)
        return outputs
