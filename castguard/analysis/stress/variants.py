"""Stress inputs that change values but no shape, in the feed or inside the running graph."""

import math
from collections.abc import Callable, Iterable, Iterator

import numpy as np
import onnx_graphsurgeon as gs

from castguard.analysis.stress.inputs import Inputs
from castguard.analysis.stress.results import StressInput
from castguard.base import dtypes
from castguard.base.dtypes import Array
from castguard.graph import ops, walk
from castguard.graph.weights import scalar_of
from castguard.runtime.batching import Feed
from castguard.runtime.stepper import Live, Observer

SMALLEST_SCALE_EXPONENT = -10
# With its own magnitude, a signal that is shifted so many times stays inside the usual headroom.
_FAR_SHIFT = 3
_MOST_SIGNALS_APART = 4


def scaled(feed: Feed, names: Iterable[str], factor: float) -> Feed:
    return _changed(feed, names, lambda _, values: values * factor)


def first_inputs(
    inputs: Inputs, largest: Feed, smallest: Feed, headroom: float
) -> Iterator[StressInput]:
    """Yield the most telling stress inputs, made from the largest and the smallest sample."""
    if signals := inputs.signals:
        if headroom > 1:
            label = f"inputs {headroom:g} times as large"
            yield StressInput("scaled up", label, scaled(largest, signals, headroom))
        label = f"inputs 2^{SMALLEST_SCALE_EXPONENT} times as large"
        yield StressInput(
            "scaled down", label, scaled(smallest, signals, 2.0**SMALLEST_SCALE_EXPONENT)
        )
    # Either value may be the one that masks.
    for end in (0, 1):
        fills = {name: values[end] for name, values in inputs.masks.items()}
        if any((largest[name] != value).any() for name, value in fills.items()):
            values = " or ".join(dict.fromkeys(f"{value:g}" for value in fills.values()))
            yield StressInput("masked", f"masks that are all {values}", _filled(largest, fills))


def further_inputs(
    inputs: Inputs, largest: Feed, smallest: Feed, headroom: float
) -> Iterator[StressInput]:
    """Yield the other stress inputs, the most telling first."""
    signals = inputs.signals

    def shifted(times: float) -> Feed:
        return _changed(largest, signals, lambda name, values: values + times * signals[name])

    if signals:
        yield StressInput("silent", "silent inputs", scaled(largest, signals, 0))
        if headroom > 1:
            yield StressInput("shifted", "inputs shifted down", shifted(-min(headroom - 1, 1)))
            yield StressInput("shifted", "inputs shifted up", shifted(min(headroom - 1, 1)))
    if inputs.integers and not inputs.masks:
        # Tokens that are all padding, and lengths of zero.
        feed = _filled(largest, dict.fromkeys(inputs.integers, 0))
        yield StressInput("zeroed", "integer inputs that are all zero", feed)
    if not signals:
        return
    label = f"inputs 2^{SMALLEST_SCALE_EXPONENT // 2} times as large"
    yield StressInput(
        "scaled down", label, scaled(smallest, signals, 2.0 ** (SMALLEST_SCALE_EXPONENT // 2))
    )
    if headroom > _FAR_SHIFT:
        yield StressInput("extreme", "inputs shifted far down", shifted(-_FAR_SHIFT))
        yield StressInput("extreme", "inputs shifted far up", shifted(_FAR_SHIFT))
    for name in signals if 1 < len(signals) <= _MOST_SIGNALS_APART else ():
        label = f"{name!r} alone 2^{SMALLEST_SCALE_EXPONENT} times as large"
        yield StressInput("extreme", label, scaled(largest, [name], 2.0**SMALLEST_SCALE_EXPONENT))


def switched_inputs(graph: gs.Graph, inputs: Inputs, seed: Feed) -> Iterator[StressInput]:
    """Yield inputs that may take another branch: with a switch changed, or all of one sign."""
    for tensor in (each for each in graph.inputs if each.name in inputs.switches):
        name, now = tensor.name, seed[tensor.name].item()
        near = (n for limit in _compared_with(tensor) for n in (limit, limit // 2, limit + 1))
        least, most = dtypes.limits(seed[name].dtype)
        for value in dict.fromkeys([not now] if isinstance(now, bool) else [*near, int(not now)]):
            if value != now and least <= value <= most:
                yield StressInput("switched", f"{name!r} = {value}", _filled(seed, {name: value}))
    for sign, word in ((1, "positive"), (-1, "negative")) if inputs.signals else ():
        feed = scaled(_changed(seed, inputs.signals, lambda _, v: abs(v)), inputs.signals, sign)
        yield StressInput("switched", f"inputs that are all {word}", feed)


def _compared_with(switch: gs.Tensor) -> Iterator[int]:
    """Yield the constants that a switch is compared with."""
    for node in walk.readers(switch, ops.CASTS | ops.REARRANGING):
        for value in map(scalar_of, node.inputs if ops.traits_of(node).compares else ()):
            if value is not None and math.isfinite(value):
                yield int(value)


def _filled(feed: Feed, fills: dict[str, float]) -> Feed:
    return feed | {name: np.full_like(feed[name], value) for name, value in fills.items()}


def _changed(feed: Feed, names: Iterable[str], change: Callable[[str, Array], Array]) -> Feed:
    """Return the feed with `change` applied to these inputs, clipped to their types' limits."""
    result = dict(feed)
    for name in names:
        dtype = feed[name].dtype
        with np.errstate(invalid="ignore"):
            wanted = change(name, feed[name].astype(np.float64))
        values = np.clip(wanted, *dtypes.limits(dtype))
        if dtypes.is_float(dtype):
            # An infinity, as in a mask, would become a huge number that no real input has.
            values = np.where(np.isinf(wanted), wanted, values)
        result[name] = np.asarray(np.rint(values) if dtypes.is_integer(dtype) else values, dtype)
    return result


def reads_a_table(node: gs.Node) -> bool:
    """Whether a node picks rows of a float constant by indices that the data decides."""
    if walk.op_of(node) != "Gather":
        return False
    table, indices = node.inputs
    is_table = isinstance(table, gs.Constant) and table.dtype in dtypes.FLOATS
    return is_table and isinstance(indices, gs.Variable)


def pick_largest_rows(node: gs.Node | None, outputs: list[gs.Tensor], live: Live) -> None:
    """Replace a lookup's result by its table's largest rows, whatever its indices were."""
    if node is None or not reads_a_table(node):
        return
    (table, indices), axis = (live[tensor] for tensor in node.inputs), node.attrs.get("axis", 0)
    if table.size:
        others = tuple(each for each in range(table.ndim) if each != axis % table.ndim)
        order = np.argsort(np.minimum(table.min(others), -table.max(others)), kind="stable")
        live[outputs[0]] = np.asarray(table.take(np.resize(order, indices.shape), axis))


def forcing(conditions: dict[str, bool]) -> Observer:
    """Return an observer that sets these conditions, so that their Ifs take a chosen branch."""

    def intervene(node: gs.Node | None, outputs: list[gs.Tensor], live: Live) -> None:
        for tensor in outputs:
            if tensor.name in conditions:
                live[tensor] = np.full_like(live[tensor], conditions[tensor.name])

    return intervene
