"""The variants that change values, and no shape."""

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

SMALLEST_SCALE_EXPONENT = -10
# With its own magnitude, a signal that is shifted so many times stays inside the usual headroom.
_FAR_SHIFT = 3
_MOST_SIGNALS_APART = 4


def scaled(feed: Feed, names: Iterable[str], factor: float) -> Feed:
    return _changed(feed, names, lambda _, values: values * factor)


def first_variants(
    inputs: Inputs, loud: Feed, quiet: Feed, headroom: float
) -> Iterator[StressInput]:
    """Those that show the most."""
    if signals := inputs.signals:
        if headroom > 1:
            label = f"inputs {headroom:g} times as large"
            yield StressInput("scaled up", label, scaled(loud, signals, headroom))
        label = f"inputs 2^{SMALLEST_SCALE_EXPONENT} times as large"
        yield StressInput(
            "scaled down", label, scaled(quiet, signals, 2.0**SMALLEST_SCALE_EXPONENT)
        )
    # Either value may be the one that masks.
    for end in (0, 1):
        fills = {name: values[end] for name, values in inputs.masks.items()}
        if any((loud[name] != value).any() for name, value in fills.items()):
            values = " or ".join(dict.fromkeys(f"{value:g}" for value in fills.values()))
            yield StressInput("masked", f"masks that are all {values}", _filled(loud, fills))


def further_variants(
    inputs: Inputs, loud: Feed, quiet: Feed, headroom: float
) -> Iterator[StressInput]:
    """The rest, with the most telling first."""
    signals = inputs.signals

    def shifted(times: float) -> Feed:
        return _changed(loud, signals, lambda name, values: values + times * signals[name])

    if signals:
        yield StressInput("silent", "silent inputs", scaled(loud, signals, 0))
        if headroom > 1:
            yield StressInput("shifted", "inputs shifted down", shifted(-min(headroom - 1, 1)))
            yield StressInput("shifted", "inputs shifted up", shifted(min(headroom - 1, 1)))
    if inputs.integers and not inputs.masks:
        # Tokens that are all padding, and lengths of zero.
        feed = _filled(loud, dict.fromkeys(inputs.integers, 0))
        yield StressInput("zeroed", "integer inputs that are all zero", feed)
    if not signals:
        return
    label = f"inputs 2^{SMALLEST_SCALE_EXPONENT // 2} times as large"
    yield StressInput(
        "scaled down", label, scaled(quiet, signals, 2.0 ** (SMALLEST_SCALE_EXPONENT // 2))
    )
    if headroom > _FAR_SHIFT:
        yield StressInput("extreme", "inputs shifted far down", shifted(-_FAR_SHIFT))
        yield StressInput("extreme", "inputs shifted far up", shifted(_FAR_SHIFT))
    for name in signals if 1 < len(signals) <= _MOST_SIGNALS_APART else ():
        label = f"{name!r} alone 2^{SMALLEST_SCALE_EXPONENT} times as large"
        yield StressInput("extreme", label, scaled(loud, [name], 2.0**SMALLEST_SCALE_EXPONENT))


def switched_variants(graph: gs.Graph, inputs: Inputs, seed: Feed) -> Iterator[StressInput]:
    """Those that may take another branch: each switch set otherwise, and signals of other sign."""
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
    def passes_on(node: gs.Node) -> bool:
        return walk.op_of(node) in ops.CASTS | ops.REARRANGING

    for node in walk.reachable(switch.outputs, lambda n: walk.consumers(n) if passes_on(n) else ()):
        for value in map(scalar_of, node.inputs if ops.traits_of(node).compares else ()):
            if value is not None and math.isfinite(value):
                yield int(value)


def _filled(feed: Feed, fills: dict[str, float]) -> Feed:
    return feed | {name: np.full_like(feed[name], value) for name, value in fills.items()}


def _changed(feed: Feed, names: Iterable[str], change: Callable[[str, Array], Array]) -> Feed:
    """The values stay within what their type holds."""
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
