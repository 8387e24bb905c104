"""Find why a node's result is wrong, by rerunning it on other inputs, and describe the cause."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import NamedTuple, TypeVar

import numpy as np
import onnx_graphsurgeon as gs

from castguard.base import dtypes
from castguard.base.dtypes import Array
from castguard.base.formats.audit import Kind
from castguard.base.text import error_text, number
from castguard.graph import ops, walk
from castguard.graph.weights import weight_of
from castguard.runtime.batching import Feed
from castguard.runtime.simulate.rounding_model import rounded
from castguard.verify.checks import FP32_NOISE
from castguard.verify.diagnose.events import Event, LatentFaults, Result, State
from castguard.verify.diagnose.pairing import BOUNDING, DEQUANTIZE
from castguard.verify.diagnose.scales import per_element, representable
from castguard.verify.error import TensorError, error_between, fit_scale, is_numeric, scaled

T = TypeVar("T")

# Larger constants are weights, which are compared only once their node has gone wrong.
_SMALL_CONSTANT = 1024
# From 2**23 on, every FP32 value is whole, whatever it means.
_LARGEST_COUNT = 2**22
# Lost resolution stops being the likely cause once the error has grown this many times.
_OUTGROWN = 8
_MOST_SATURATED = 8
# The headroom that a suggested scale leaves.
_HEADROOM = 4
_PICKING = ops.SELECTING | {"If", "Loop", "Scan"}
_RUN_DOES_IT = "`castguard run` does that."
_FP32_SUMS = "Give this node an FP32 accumulator, or keep it in FP32."
_FLAWS = {
    "overflow": "is too large for {}",
    "saturation": "was cut short to fit {}",
    "underflow": "is too small for {}",
    "lost-resolution": "needs more bits than {} has",
    "divergence": "differs from the reference's",
}


class ConstantOperand(NamedTuple):
    """A constant input of a node, and what the reference has in its place."""

    tensor: gs.Tensor
    got: Array
    expected: Array


class Suspect(Result):
    """A result with a method that tests for each cause of error, and records what it finds."""

    @property
    def is_low_precision(self) -> bool:
        tensors = (*self.node.inputs, self.tensor) if self.node else (self.tensor,)
        return any(tensor.dtype in dtypes.LOW_PRECISION for tensor in tensors)

    @property
    def is_quantized(self) -> bool:
        """Whether it reads quantized values that cannot be compared, or quantized weights."""
        producers = walk.producers(self.node) if self.node else []
        return any(state.expected is None for state in self.sources.values()) or any(
            producer.op == DEQUANTIZE and isinstance(producer.inputs[0], gs.Constant)
            for producer in producers
        )

    def constants(self, most: float = math.inf) -> Iterator[ConstantOperand]:
        """Yield the float constants among the inputs that have at most `most` elements."""
        if (node := self.node) is None:
            return
        for index, tensor in enumerate(node.inputs):
            got = self.step.inputs.get(tensor.name)
            counterpart = self.lockstep.pairing.constant_for(node, index)
            if counterpart is None or got is None or not is_numeric(got) or got.size > most:
                continue
            expected = weight_of(counterpart).read()
            if expected.size == got.size and got.dtype in dtypes.FLOATS:
                expected, got = expected.reshape(got.shape), got.astype(expected.dtype, copy=False)
                yield ConstantOperand(tensor, got, scaled(expected, fit_scale(expected, got)[0]))

    def causes(self, error: float, threshold: float) -> list[Event]:
        """Return the events, here or earlier, that put this result over `threshold`."""
        if event := (self._overflow() if math.isinf(error) else self._wrap()):
            return [event]
        underflows = self._underflows(error)
        if self._is_accumulators_error(error):
            # Partial sums among the subnormals lose more still, but the scale is the cause.
            floor = dtypes.smallest_normal(self.tensor.dtype or dtypes.FP32)
            is_tiny = float(np.abs(self.exact).max(initial=0)) < floor
            return [self._underflow() if is_tiny else self._added_error(error, is_minor=True)]
        for operand in self.constants():
            # A constant that a Cast has damaged on its way here is that Cast's fault.
            source = self.sources.get(name := operand.tensor.name)
            is_damaged = source and (source.latent.saturated or source.latent.vanished)
            if not is_damaged and self.is_helped_by({name: operand.expected}):
                kind, marks = _flaw(operand)
                # Beside a result that underflows, the rounding of a weight is nothing.
                if not (underflows and kind == "lost-resolution"):
                    return [self._flawed_constant(operand, kind, marks)]
        saturated = {n: s for n, s in self.sources.items() if s.latent.saturated}
        if self.is_helped_by(_restored(saturated, _saturated)):
            # Scores that overflow beside a mask are at fault, and the mask is not.
            found = _saturated_in(saturated.values())
            return [event for event in found if not event.is_mask] or found
        vanished = {n: s for n, s in self.sources.items() if s.latent.vanished}
        if self.is_helped_by(_restored(vanished, _vanished)):
            return [state.latent.vanished for state in vanished.values() if state.latent.vanished]
        if underflows:
            return [self._underflow()]
        return [self._quantization() or self._added_bound(None) or self._drift(error, threshold)]

    def latent_faults(self, diff: TensorError) -> LatentFaults:
        """Return the events that have affected a result which is within the budget."""
        if self.got.dtype not in dtypes.FLOATS:
            return LatentFaults()
        is_heavy = self.node and walk.op_of(self.node) in ops.HEAVY
        inherited = [] if is_heavy else [state.latent for state in self.sources.values()]
        saturated = [] if diff.saturated is None else _saturated_in(self.sources.values())
        if diff.saturated is not None and len(saturated) < _MOST_SATURATED:
            own = self._overflow() or (None if saturated else self._saturation(diff.saturated))
            saturated += [own] if own else []
        vanished = None
        if (marks := _vanished(self.expected, self.got)).any():
            vanished = _first(each.vanished for each in inherited) or self._vanishing(marks)
        coarse = _first(each.coarse for each in inherited)
        if coarse is None or diff.error > _OUTGROWN * coarse.error:
            coarse = self._lost_resolution(diff.error)
        kept = tuple(saturated[:_MOST_SATURATED])
        for event in filter(None, (*kept, vanished, coarse)):
            event.pass_through(self.node)
        return LatentFaults(kept, vanished, coarse, *self._largest(diff.error))

    def _drift(self, error: float, threshold: float) -> Event:
        """Tell a node that computes something else from one that amplifies its inputs' error."""
        latent, most = [state.latent for state in self.sources.values()], min(error / 2, threshold)
        can_try = self.step.kernel and all(s.expected is not None for s in self.sources.values())
        if can_try and self.error_with(self.sources.ideal()) > most:
            rescaled = _first(each.rescaled for each in latent)
            return rescaled or self._added_node(most) or self._differs()
        if coarse := _first(each.coarse for each in latent):
            return coarse
        if math.isinf(error) and self._has_nan_or_inf:
            advice = "Keep this node and those that make its inputs in FP32, or bound its inputs."
            return self.record("nan", "It gives NaN or Inf", advice, _lost(self.expected, self.got))
        return self._largest(error)[0] or self._added_error(error)

    def _largest(self, error: float) -> tuple[Event | None, float]:
        """Return the event, here or earlier, that adds the most of the error, and how much."""
        event, share, before = None, 0.0, 0.0
        for state in self.sources.values():
            if (brought := self.error_from(state)) > before:
                event, before = state.latent.largest, brought
                share = state.latent.largest_share * min(brought, error) / state.patched_error
        # A node that computes in FP32, or only picks values, shows an earlier error and adds none.
        picks = self.node is None or walk.op_of(self.node) in _PICKING
        rounds = self.is_low_precision or self.is_quantized
        if event and (not rounds or (picks and self.got.dtype in dtypes.FLOATS)):
            return event, share * max(error / before, 1)
        if error - before <= max(share, FP32_NOISE):
            return event, share
        return self._quantization() or self._added_error(error, is_minor=True), error - before

    def _overflow(self) -> Event | None:
        if self.got is self.exact or not (marks := _lost(self.exact, self.got)).any():
            return None
        limit = dtypes.limits(self.tensor.dtype or dtypes.FP32)[1]
        passes = f"passes {_type_of(self.tensor)}'s limit of {number(limit)}"
        if (peak := float(np.abs(self.exact[marks]).max())) <= limit:
            text, advice = f"Its result fits, but a partial sum {passes}", _FP32_SUMS
        else:
            text, bits = f"{self._subject} {passes}", math.ceil(math.log2(peak * _HEADROOM / limit))
            advice = f"{self._in_fp32}, or scale the values by 2^-{bits}. {_RUN_DOES_IT}"
        return self.record("overflow", text, advice, marks, self.exact)

    def _is_accumulators_error(self, error: float) -> bool:
        """Whether an FP32 accumulator in place of a narrower one would halve the error."""
        if self.step.narrow_kernel is None:
            return False
        return error_between(self.expected, rounded(self.exact, self.tensor)).error < error / 2

    def _underflows(self, error: float) -> bool:
        """Whether rounding alone loses more than the last bit, as it does only among subnormals."""
        if self.got is self.exact or self.tensor.dtype is None:
            return False
        loss = error_between(self.exact, rounded(self.exact, self.tensor)).error
        return loss > max(dtypes.epsilon(self.tensor.dtype), min(error, 1) / 2)

    def _underflow(self, marks: Array | None = None) -> Event:
        """Describe the underflow of a result. That of only the marked elements is minor."""
        floor = dtypes.smallest_normal(self.tensor.dtype or dtypes.FP32)
        below = f"falls below {_type_of(self.tensor)}'s smallest normal value, {number(floor)}"
        text = f"{self._subject} {below}"
        advice = f"{self._in_fp32}, or scale the values up by a power of two. {_RUN_DOES_IT}"
        return self.record("underflow", text, advice, marks, self.exact, is_minor=marks is not None)

    def _vanishing(self, marks: Array) -> Event | None:
        for operand in self.constants(_SMALL_CONSTANT):
            if (lost := _vanished(operand.expected, operand.got)).any():
                return self._flawed_constant(operand, "underflow", lost, is_minor=True)
        # A narrow accumulator can also reach zero by cancellation.
        result = rounded(self.exact, self.tensor) if self.step.narrow_kernel else self.got
        marks = np.asarray(marks & _vanished(self.exact, result))
        return self._underflow(marks) if marks.any() else self._quantization()

    def _lost_resolution(self, error: float) -> Event | None:
        exact, got, dtype = self.exact, self.got, self.tensor.dtype
        if got is exact or dtype is None or not exact.size:
            return None
        most = int(2 / dtypes.epsilon(dtype))
        if not most < max(-exact.min(), exact.max()) < _LARGEST_COUNT:
            return None
        is_whole = all(np.array_equal(each, np.rint(each)) for each in (self.expected, exact))
        if not is_whole or not np.isfinite(got).all() or np.array_equal(exact, got):
            return None
        text = f"{_type_of(self.tensor)} represents whole numbers exactly only up to {most:,}"
        advice = f"{self._in_fp32}: lengths and positions need every bit. {_RUN_DOES_IT}"
        event = self.record("lost-resolution", text, advice, None, exact)
        event.error = event.error or error
        return event

    def _wrap(self) -> Event | None:
        if self.got.dtype not in dtypes.INTEGERS or self.expected.shape != self.got.shape:
            return None
        least, most = dtypes.limits(self.got.dtype)
        if not (marks := np.asarray((self.expected < least) | (self.expected > most))).any():
            return None
        text = f"{self._subject} does not fit {_type_of(self.tensor)}"
        advice = (
            "Keep these values in INT64. If the wrap is deliberate, --trust the reference's Cast."
        )
        return self.record("integer-wrap", text, advice, marks)

    def _saturation(self, marks: Array) -> Event:
        for operand in self.constants():
            kind, flawed = _flaw(operand)
            if kind in ("overflow", "saturation"):
                return self._flawed_constant(operand, kind, flawed)
        return self._quantization() or self._added_bound(marks) or self._differs()

    def _flawed_constant(
        self, operand: ConstantOperand, kind: Kind, marks: Array | None, is_minor: bool = False
    ) -> Event:
        constant, producer = operand.tensor, walk.producer(operand.tensor)
        text = f"Its constant {constant.name!r} {_FLAWS[kind].format(_type_of(constant))}"
        keep = "Keep this node and its constant in FP32"
        if kind not in ("divergence", "lost-resolution"):
            advice = f"{keep}, or scale the constant. {_RUN_DOES_IT}"
        elif producer and producer.op == DEQUANTIZE:
            kind = "lost-resolution"
            text = f"Its weight {producer.inputs[0].name!r} is quantized too coarsely"
            advice = "Give each channel its own scale, or leave this node unquantized."
        elif kind == "divergence":
            advice = "Check that both models have the same weights."
        else:
            advice = f"{keep}. {_RUN_DOES_IT}"
        expected, got = operand.expected, operand.got
        return self.record(kind, text, advice, marks, expected, got, is_minor=is_minor)

    def _quantization(self) -> Event | None:
        """Blame the QuantizeLinear before this DequantizeLinear, where its error first shows."""
        step = _first(state.quantizer for state in self.sources.values())
        if step is None or step.node is None or self.expected.shape != self.got.shape:
            return None
        scale, least, most = (
            per_element(step.node, x, self.got.shape) for x in representable(step)
        )
        within, size = np.clip(self.expected, least, most), number(float(scale.max()))
        with np.errstate(invalid="ignore"):
            clips = np.linalg.norm(self.expected - within) > np.linalg.norm(within - self.got)
        at, leave = step.node.outputs[0], "or leave this tensor unquantized."
        if clips:
            text = f"Its scale of {size} is too small, and clips"
            advice, marks = f"Calibrate again on data like this, {leave}", self.expected != within
            return self.record("saturation", text, advice, np.asarray(marks), at=at, is_minor=True)
        text = f"Steps of {size} in {_type_of(at)} are too coarse"
        advice = f"Choose a smaller scale or one for each channel, {leave}"
        return self.record("lost-resolution", text, advice, at=at, is_minor=True)

    def _added_bound(self, marks: Array | None) -> Event | None:
        """Blame a Clip or the like that the reference lacks."""
        node, paired = self.node, self.lockstep.pairing.nodes
        if not node or node.op not in BOUNDING or node.name in paired:
            return None
        if marks is None and not self.error_with(self.sources.ideal()) > self.input_error:
            return None
        advice = (
            "A bound hides an overflow and does not fix it. Keep the nodes that it feeds in FP32, "
            f"or scale the values down. {_RUN_DOES_IT}"
        )
        return self.record("saturation", "It bounds what the reference does not", advice, marks)

    def _added_node(self, most: float) -> Event | None:
        """Blame an earlier node that the reference lacks, if this one is right without it."""
        for name, state in self.sources.items():
            # Values that stood in for a shape could ask for any amount of memory.
            if state.inserted is None or state.value.dtype not in dtypes.FLOATS:
                continue
            if self.error_with(self.sources.ideal() | {name: state.inserted.before}) <= most:
                text = f"The reference has no such node, and it changes {self.tensor.name!r}"
                at = next(each for each in state.inserted.node.outputs if each.name)
                return self.record("divergence", text, "Remove it: this is not rounding.", at=at)
        return None

    def _differs(self) -> Event:
        text = "It gives other values than the reference, even on the reference's inputs"
        advice = "Compare its op, attributes and inputs with the reference's"
        if (node := self.node) and ops.is_float_cast(node):
            text = (
                f"It only converts {node.inputs[0].name!r}, which the reference does not give here"
            )
            advice = "Look for a missing node or a swapped tensor before it"
        advice += ": this is not rounding."
        if inserted := _first(each.inserted for each in self.sources.values()):
            start = f"{inserted.node.op} {inserted.node.name!r}"
            advice += f" The nodes before it, from {start} on, were not found in the reference."
        return self.record("divergence", text, advice)

    def _added_error(self, error: float, is_minor: bool = False) -> Event:
        before = self.input_error
        growth = f"from {error_text(before)} to {error_text(error)}"
        text = f"The relative error grows here {growth}"
        advice = (
            "Keep this node and those that make its inputs in FP32. "
            "`castguard run` finds the fewest nodes that need it."
        )
        if self._is_accumulators_error(error):
            text, advice = f"Its partial sums are rounded, so the error grows {growth}", _FP32_SUMS
        elif self.got.dtype not in dtypes.FLOATS and before:
            text = f"An error of {error_text(before)} in its inputs changes its result"
        elif error < 2 * before:
            text = f"Error builds up over many nodes, and most at this one, {growth}"
        elif self.node and self.node.op in ("Sub", "Add") and error > 8 * before > 0:
            text = f"Its inputs nearly cancel, so the relative error grows {growth}"
        if self.node is None:
            advice = f"{self._in_fp32}."
        elif self.is_quantized:
            advice = "Give each channel of its weights its own scale, or leave it unquantized."
        return self.record("divergence", text, advice, is_minor=is_minor)

    def rescaled(self, counterpart: Array, exponent: int) -> Event:
        """Return the event, here or earlier, at which a power of two came in."""
        if earlier := _first(state.latent.rescaled for state in self.sources.values()):
            return earlier
        text = f"Its result is 2^{exponent} times the reference's, and that is not undone"
        advice = "Check this node's constants, or undo the factor after it."
        return self.record("divergence", text, advice, None, counterpart, is_minor=True)

    def note_follower(self, cause: Event) -> None:
        """Record where NaN or Inf first appears, since people start to look there."""
        if self._has_nan_or_inf and all(math.isfinite(s.error) for s in self.sources.values()):
            kind: Kind = "nan" if np.isnan(self.got).any() else "overflow"
            text, marks = "Its inputs are already wrong", _lost(self.expected, self.got)
            self.record(kind, text, "", marks, role="follower", follows=cause.fault.node)

    @property
    def _has_nan_or_inf(self) -> bool:
        return self.expected.shape == self.got.shape and not np.isfinite(self.got).all()

    @property
    def _subject(self) -> str:
        return "Its result" if self.node else f"The input {self.tensor.name!r}"

    @property
    def _in_fp32(self) -> str:
        if self.node is None:
            return "Make this input FP32"
        if walk.op_of(self.node) in ops.CASTS:
            return "Drop this Cast and keep the nodes that it feeds in FP32"
        return "Keep this node and the route of its values in FP32"


def _first(items: Iterable[T | None]) -> T | None:
    return next(filter(None, items), None)


def _lost(expected: Array, got: Array) -> Array:
    """Mark the finite values that became NaN or Inf."""
    return np.asarray(~np.isfinite(got) & np.isfinite(expected))


def _type_of(tensor: gs.Tensor) -> str:
    return dtypes.name_of(tensor.dtype).upper()


def _saturated_in(states: Iterable[State]) -> list[Event]:
    return list(dict.fromkeys(event for state in states for event in state.latent.saturated))


def _saturated(expected: Array, got: Array) -> Array:
    marks = error_between(expected, got, carries_inf=True).saturated
    return np.zeros(got.shape, bool) if marks is None else marks


def _vanished(expected: Array, got: Array) -> Array:
    return np.asarray((got == 0) & (expected != 0))


def _restored(states: Mapping[str, State], marked: Callable[[Array, Array], Array]) -> Feed:
    """Return these inputs with the reference's values in the marked places alone."""
    return {
        name: np.where(marked(state.expected, state.patched), state.expected, state.patched)
        for name, state in states.items()
        if state.expected is not None
    }


def _flaw(operand: ConstantOperand) -> tuple[Kind, Array | None]:
    """Return how a constant differs from the reference's, and in which elements."""
    expected, got, dtype = operand.expected, operand.got, operand.tensor.dtype
    if (marks := np.asarray(np.isinf(got) & np.isfinite(expected))).any():
        return "overflow", marks
    if (cut := error_between(expected, got).saturated) is not None:
        return "saturation", cut
    if dtype is not None and dtype in dtypes.LOW_PRECISION:
        # A converter may raise such a value to the type's smallest.
        floor = dtypes.smallest_normal(dtype)
        tiny = np.asarray((np.abs(expected) < floor) & (np.abs(got) <= floor) & (expected != got))
        left = error_between(expected, np.where(tiny, expected, got)).error
        if left < error_between(expected, got).error / 2:
            return "underflow", tiny
        if np.array_equal(dtypes.convert(expected, dtype).astype(got.dtype), got):
            return "lost-resolution", None
    return "divergence", None
