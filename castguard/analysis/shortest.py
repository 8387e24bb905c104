"""Find the shortest inputs that a model runs on, which are the low end of an engine's profile."""

import logging
from collections.abc import Callable

import numpy as np
import onnx_graphsurgeon as gs

from castguard.analysis import effort
from castguard.analysis.ranges import RangeObserver
from castguard.analysis.stress.inputs import Axis, Lengths, classify
from castguard.base.errors import GraphError
from castguard.data.samples import DATA_DEPENDENT, Samples
from castguard.runtime.batching import Feed
from castguard.runtime.session import Live

log = logging.getLogger(__name__)

_BROADCASTING = ("Add", "Sub", "Mul", "Div", "Where")
_POOLS = ("MaxPool", "AveragePool", "LpPool")


def shortest_feed(
    graph: gs.Graph, samples: Samples, observer: RangeObserver, may_cut: Callable[[str, int], bool]
) -> Feed | None:
    """Return a sample cut to the least lengths that run, or None if no shorter one is found.

    `observer` has run the samples. `may_cut` chooses among the free axes, by input and index.
    """
    sizes = [sum(values.size for values in feed.values()) for feed in samples]
    smallest = samples.subset([sizes.index(min(sizes))])
    lengths = Lengths(graph, next(iter(smallest)), classify(graph, smallest), False, {})
    axes = [axis for axis in lengths.growing if all(may_cut(*place) for place in axis.places)]
    search = _Search(lengths, observer, len(samples))
    # Axes may be tied without sharing a name, so they are first cut together.
    search.shorten(axes)
    for axis in axes if len(axes) > 1 else ():
        if (size := search.least.get(axis, axis.size)) > 1 and search.runs({axis: size // 2}):
            search.shorten([axis])
    return lengths.resized(search.least) if search.least else None


class _Search:
    def __init__(self, lengths: Lengths, observer: RangeObserver, samples: int) -> None:
        self._lengths, self._observer, self._ranges = lengths, observer, observer.ranges
        self._work_left = effort.FREE_WORK + effort.SHARE_OF_DATA * self._ranges.work / samples
        self.least: dict[Axis, int] = {}

    def shorten(self, axes: list[Axis]) -> None:
        """Double from 1 until the model runs, and then bisect. A run that fails ends early."""
        known = {axis: self.least.get(axis, axis.size) for axis in axes}
        failed, ran = 0, max(known.values(), default=0)
        while ran - failed > 1 and self._work_left > 0:
            size = min(2 * failed or 1, (failed + ran) // 2)
            is_enough = self.runs({axis: min(size, known[axis]) for axis in axes})
            failed, ran = (failed, size) if is_enough else (size, ran)

    def runs(self, change: dict[Axis, int]) -> bool:
        """Try the least sizes so far with this change, and keep it if the model runs."""
        feed = self._lengths.resized(sizes := self.least | change)
        reading = self._observer.run_min_max(feed, self._work_left, self._require_sound)
        self._work_left -= reading.work
        for name, values in reading.outputs.items():
            known = self._ranges.tensors.get(name)
            if known and not known.nans and np.isnan(values).any():
                reading.failure = f"{name!r} is NaN"
        log.info("lengths of %s: %s", [*sizes.values()], reading.failure or "the model runs")
        self.least = self.least if reading.failure else sizes
        return not reading.failure

    def _require_sound(self, node: gs.Node | None, outputs: list[gs.Tensor], live: Live) -> None:
        """Raise GraphError where ONNX Runtime goes on, although the input is too short."""
        if node is None or node.op in DATA_DEPENDENT or not outputs:
            return
        usual, result = self._ranges.elements, outputs[0]
        size = getattr(live[result], "size", 1)
        operands = {t.name: getattr(live.get(t), "size", 1) for t in node.inputs}
        if not size and usual[result.name] and all(operands.values()):
            raise GraphError(f"{node.name!r} gives an empty tensor")
        if node.op in _POOLS and not _window_fits(node, live[node.inputs[0]].shape[2:]):
            raise GraphError(f"the window of {node.name!r} is longer than its input")
        # A length of 1 would pass for any other, as where a table of positions is added.
        is_stretched = (usual[n] == usual[result.name] > 0 and operands[n] < size for n in operands)
        if node.op in _BROADCASTING and any(is_stretched):
            raise GraphError(f"{node.name!r} broadcasts an operand, unlike on the data")


def _window_fits(pool: gs.Node, lengths: tuple[int, ...]) -> bool:
    attrs = pool.attrs
    if attrs.get("ceil_mode") or attrs.get("auto_pad", "").startswith("SAME"):
        return True
    pads = np.reshape(attrs.get("pads", [0, 0]), (2, -1)).sum(0)
    return bool(np.all(np.add(lengths, pads) >= attrs["kernel_shape"]))
