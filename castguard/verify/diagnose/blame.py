"""Decide, by trying other inputs, why a node's result is wrong."""

import math
from collections.abc import Callable, Iterable

import numpy as np

from castguard.base import dtypes
from castguard.base.dtypes import Array
from castguard.base.formats.audit import Kind
from castguard.graph import ops, walk
from castguard.verify.diagnose import events
from castguard.verify.diagnose.comparison import NodeComparison, Operand, ideal_inputs
from castguard.verify.diagnose.pairing import GUARDING
from castguard.verify.diagnose.probes.scales import per_element, representable
from castguard.verify.diagnose.state import Event, LatentFaults, State
from castguard.verify.error import TensorError, error_between

# Larger constants are weights, which are compared only once their node has gone wrong.
_SMALL_CONSTANT = 1024
# From 2**23 on, every FP32 value is whole, whatever it means.
_LARGEST_COUNT = 2**22
# Lost resolution stops being the likely cause once the error has grown this many times.
_OUTGROWN = 8
_MOST_SATURATED = 8
_FP32_NOISE = 1e-6


def blame(comparison: NodeComparison, diff: TensorError, threshold: float) -> list[Event]:
    """The events, here or earlier, that put this result over `threshold`."""
    if event := (_own_overflow(comparison) if math.isinf(diff.error) else _wrap(comparison)):
        return [event]
    underflows = _own_underflow(comparison, diff.error)
    for operand in comparison.constants():
        # A constant that a Cast has spoilt on its way here is that Cast's fault.
        source = comparison.sources.get(name := operand.tensor.name)
        is_suspect = source and (source.latent.saturated or source.latent.vanished)
        if not is_suspect and comparison.is_helped_by({name: operand.expected}):
            kind, marks = _flaw(operand)
            # Beside a result that underflows, the rounding of a weight is nothing.
            if not (underflows and kind == "lost-resolution"):
                return [events.flawed_constant(comparison, operand, kind, marks)]
    saturated = {n: s for n, s in comparison.sources.items() if s.latent.saturated}
    if comparison.is_helped_by(_restored(saturated, _saturated)):
        # Scores that overflow beside a mask are at fault, and the mask is not.
        found = _saturated_in(saturated.values())
        return [event for event in found if not event.is_mask] or found
    vanished = {n: s for n, s in comparison.sources.items() if s.latent.vanished}
    if comparison.is_helped_by(_restored(vanished, _vanished)):
        return [state.latent.vanished for state in vanished.values() if state.latent.vanished]
    if underflows:
        return [events.underflow(comparison)]
    if (event := _quantization(comparison) or _guard(comparison, None)) is not None:
        return [event]
    return [_amplified_or_changed(comparison, diff.error, threshold)]


def _amplified_or_changed(comparison: NodeComparison, error: float, threshold: float) -> Event:
    latent = [state.latent for state in comparison.sources.values()]
    can_try = comparison.step.kernel and all(
        s.expected is not None for s in comparison.sources.values()
    )
    if can_try and comparison.error_with(ideal_inputs(comparison.sources)) > min(
        error / 2, threshold
    ):
        rescaled = next(filter(None, (each.rescaled for each in latent)), None)
        return (
            rescaled or _added(comparison, min(error / 2, threshold)) or events.differs(comparison)
        )
    if coarse := next(filter(None, (each.coarse for each in latent)), None):
        return coarse
    is_comparable = comparison.expected.shape == comparison.got.shape
    if math.isinf(error) and is_comparable and not np.isfinite(comparison.got).all():
        return events.not_a_number(comparison)
    return _largest(comparison, error)[0] or events.adds_error(comparison, error)


def _added(comparison: NodeComparison, most: float) -> Event | None:
    """A node before this one that the reference lacks, and without which this one is right."""
    ideal = ideal_inputs(comparison.sources)
    for name, state in comparison.sources.items():
        # Values that stood in for a shape could ask for any amount of memory.
        if state.inserted is None or state.value.dtype not in dtypes.FLOATS:
            continue
        if comparison.error_with(ideal | {name: state.inserted.before}) <= most:
            return events.added(comparison, state.inserted.node)
    return None


def latent_faults_of(
    comparison: NodeComparison, diff: TensorError, scaled_by: Event | None
) -> LatentFaults:
    """The traces of events in a result that is within the budget."""
    if comparison.got.dtype not in dtypes.FLOATS:
        return LatentFaults()
    inherited = [state.latent for state in comparison.sources.values()]
    if comparison.node and walk.op_of(comparison.node) in ops.HEAVY:
        inherited = []
    saturated = []
    if diff.saturated is not None:
        earlier, own = _saturated_in(comparison.sources.values()), _own_overflow(comparison)
        saturated = [*earlier, own] if own else earlier or [_saturation(comparison, diff.saturated)]
    vanished = None
    if (marks := _vanished(comparison.expected, comparison.got)).any():
        vanished = next((each.vanished for each in inherited if each.vanished), None)
        vanished = vanished or _vanishing(comparison, marks)
    coarse = next((each.coarse for each in inherited if each.coarse), None)
    if coarse is None or diff.error > _OUTGROWN * coarse.error:
        coarse = _lost_resolution(comparison, diff.error)
    largest = _largest(comparison, diff.error)
    return LatentFaults(tuple(saturated[:_MOST_SATURATED]), vanished, coarse, scaled_by, *largest)


def _saturated_in(states: Iterable[State]) -> list[Event]:
    return list(dict.fromkeys(event for state in states for event in state.latent.saturated))


def _saturated(expected: Array, got: Array) -> Array:
    marks = error_between(expected, got, carries_inf=True).saturated
    return np.zeros(got.shape, bool) if marks is None else marks


def _vanished(expected: Array, got: Array) -> Array:
    return np.asarray((got == 0) & (expected != 0))


def _restored(
    states: dict[str, State], marked: Callable[[Array, Array], Array]
) -> dict[str, Array]:
    """These inputs, with the reference's values in the marked places alone."""
    return {
        name: np.where(marked(state.expected, state.patched), state.expected, state.patched)
        for name, state in states.items()
        if state.expected is not None
    }


def _own_overflow(comparison: NodeComparison) -> Event | None:
    if comparison.got is comparison.exact:
        return None
    marks = np.asarray(np.isinf(comparison.got) & np.isfinite(comparison.exact))
    return events.overflow(comparison, marks) if marks.any() else None


def _own_underflow(comparison: NodeComparison, error: float) -> bool:
    """Rounding alone loses more than the last bit only among the subnormals."""
    dtype = comparison.tensor.dtype
    if comparison.got is comparison.exact or dtype is None:
        return False
    return error_between(comparison.exact, comparison.got).error > max(
        dtypes.epsilon(dtype), min(error, 1) / 2
    )


def _wrap(comparison: NodeComparison) -> Event | None:
    if (
        comparison.got.dtype not in dtypes.INTEGERS
        or comparison.expected.shape != comparison.got.shape
    ):
        return None
    least, most = dtypes.limits(comparison.got.dtype)
    marks = np.asarray((comparison.expected < least) | (comparison.expected > most))
    return events.wrap(comparison, marks) if marks.any() else None


def _flaw(operand: Operand) -> tuple[Kind, Array | None]:
    expected, got, dtype = operand.expected, operand.got, operand.tensor.dtype
    if (marks := np.asarray(np.isinf(got) & np.isfinite(expected))).any():
        return "overflow", marks
    if (cut := error_between(expected, got).saturated) is not None:
        return "saturation", cut
    if dtype is not None and dtype in dtypes.LOW_PRECISION:
        # A converter may raise such a value to the least that the type holds.
        floor = dtypes.smallest_normal(dtype)
        tiny = np.asarray((np.abs(expected) < floor) & (np.abs(got) <= floor) & (expected != got))
        left = error_between(expected, np.where(tiny, expected, got)).error
        if left < error_between(expected, got).error / 2:
            return "underflow", tiny
        if np.array_equal(dtypes.convert(expected, dtype).astype(got.dtype), got):
            return "lost-resolution", None
    return "divergence", None


def _saturation(comparison: NodeComparison, marks: Array) -> Event:
    for operand in comparison.constants():
        kind, flawed = _flaw(operand)
        if kind in ("overflow", "saturation"):
            return events.flawed_constant(comparison, operand, kind, flawed)
    return _quantization(comparison) or _guard(comparison, marks) or events.differs(comparison)


def _vanishing(comparison: NodeComparison, marks: Array) -> Event | None:
    for operand in comparison.constants(_SMALL_CONSTANT):
        if (lost := _vanished(operand.expected, operand.got)).any():
            return _minor(events.flawed_constant(comparison, operand, "underflow", lost))
    marks = np.asarray(marks & (comparison.exact != 0))
    if marks.any():
        return _minor(events.underflow(comparison, marks))
    return _quantization(comparison)


def _minor(event: Event) -> Event:
    event.is_minor = True
    return event


def _lost_resolution(comparison: NodeComparison, error: float) -> Event | None:
    exact, dtype = comparison.exact, comparison.tensor.dtype
    if comparison.got is exact or dtype is None or not exact.size:
        return None
    if not 2 / dtypes.epsilon(dtype) < max(-exact.min(), exact.max()) < _LARGEST_COUNT:
        return None
    is_whole = all(np.array_equal(each, np.rint(each)) for each in (comparison.expected, exact))
    if (
        not is_whole
        or not np.isfinite(comparison.got).all()
        or np.array_equal(exact, comparison.got)
    ):
        return None
    event = events.lost_resolution(comparison)
    event.error = error
    return event


def _quantization(comparison: NodeComparison) -> Event | None:
    step = next((state.quantizer for state in comparison.sources.values() if state.quantizer), None)
    if step is None or step.node is None or comparison.expected.shape != comparison.got.shape:
        return None
    scale, least, most = (
        per_element(step.node, each, comparison.got.shape) for each in representable(step)
    )
    within = np.clip(comparison.expected, least, most)
    with np.errstate(invalid="ignore"):
        clips = np.linalg.norm(comparison.expected - within) > np.linalg.norm(
            within - comparison.got
        )
    beyond = np.asarray(comparison.expected != within) if clips else None
    return _minor(events.quantized(comparison, step.node, float(scale.max()), beyond))


def _guard(comparison: NodeComparison, marks: Array | None) -> Event | None:
    node = comparison.node
    if (
        node is None
        or node.op not in GUARDING
        or node.op == "Mul"
        or node.name in comparison.pairing.nodes
    ):
        return None
    is_bounding = comparison.error_with(ideal_inputs(comparison.sources)) > comparison.input_error
    return events.clipped(comparison, marks) if marks is not None or is_bounding else None


def _largest(comparison: NodeComparison, error: float) -> tuple[Event | None, float]:
    """Of this node and the worst one before it, that which accounts for more of the error."""
    event, share, before = None, 0.0, 0.0
    for state in comparison.sources.values():
        if (brought := comparison.error_from(state)) > before:
            event, before = state.latent.largest, brought
            share = state.latent.largest_share * min(brought, error) / state.patched_error
    # A node that computes in FP32, or only picks values, shows an earlier error and adds none.
    picks = comparison.node is None or walk.op_of(comparison.node) in (
        *ops.SELECTING,
        "If",
        "Loop",
        "Scan",
    )
    is_exact = not (comparison.is_low or comparison.is_quantized) or (
        picks and comparison.got.dtype in dtypes.FLOATS
    )
    if event and is_exact:
        return event, share * max(error / before, 1)
    if error - before <= max(share, _FP32_NOISE):
        return event, share
    return _quantization(comparison) or _minor(events.adds_error(comparison, error)), error - before
