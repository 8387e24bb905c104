"""Put each way of going wrong into words: the values, and what to do."""

import math

import numpy as np
import onnx_graphsurgeon as gs

from castguard.analysis.masks import is_mask_constant
from castguard.base import dtypes
from castguard.base.dtypes import Array
from castguard.base.errors import GraphError
from castguard.base.formats.audit import Fault, Kind
from castguard.base.text import counted, error_text, number
from castguard.graph import ops, walk
from castguard.verify.diagnose.comparison import NodeComparison, Operand
from castguard.verify.diagnose.pairing import DEQUANTIZE
from castguard.verify.diagnose.state import Event

_RUN_DOES_IT = "`castguard run` does that."
# Of an element's magnitude, for it to count among those affected.
_NOTICEABLE = 0.01
# The room that a suggested scale leaves.
_HEADROOM = 4


def _event(
    comparison: NodeComparison,
    kind: Kind,
    text: str,
    advice: str,
    pair: tuple[Array, Array] | None = None,
    marks: Array | None = None,
) -> Event:
    """`text` gets the worst element of `pair`, which is the expected values and those that came."""
    expected, got = pair or (comparison.expected, comparison.got)
    node, tensor = comparison.node or walk.producer(comparison.tensor), comparison.tensor
    fault = Fault(
        kind=kind,
        role="harmless",
        node=node.name if node else None,
        op=node.op if node else None,
        tensor=tensor.name,
        type=dtypes.name_of(tensor.dtype),
        sample="",
        size=got.size,
        detail=f"Its shape is {list(got.shape)} where the reference has {list(expected.shape)}.",
        advice=advice,
    )
    if expected.shape == got.shape and got.size:
        _add_worst_element(fault, expected, got, marks)
        place = f" at {fault.index}" if got.size > 1 else ""
        share = f" ({fault.affected:,} of {counted(got.size, 'value')})" if got.size > 1 else ""
        values = f"{number(fault.expected)} becomes {number(fault.got)}{place}{share}"
        fault.detail = f"{text}: {values}."
    is_mask = (
        kind in ("overflow", "saturation")
        and marks is not None
        and is_mask_constant(expected[marks])
    )
    return Event(fault, is_mask=is_mask, shown_in=tensor.name, shown_at=comparison.step.iterations)


def _add_worst_element(fault: Fault, expected: Array, got: Array, marks: Array | None) -> None:
    with np.errstate(all="ignore"):
        wanted, came = expected.astype(float), got.astype(float)
        distance = np.nan_to_num(np.abs(came - wanted), nan=math.inf, posinf=math.inf)
        differs = (expected != got) & ~(np.isnan(wanted) & np.isnan(came))
        if marks is None:
            slack = _NOTICEABLE * np.abs(wanted) if got.dtype in dtypes.FLOATS else -1
            marks = differs & ~(distance <= slack)
        if not marks.any():
            marks = differs
        # Among infinite distances, the largest value says the most.
        farthest = marks & (distance == np.where(marks, distance, 0).max())
        worst = int(np.where(farthest, np.nan_to_num(np.abs(wanted)), -1).argmax())
    fault.index = [int(index) for index in np.unravel_index(worst, got.shape)]
    fault.expected, fault.got = (_plain(values.reshape(-1)[worst]) for values in (expected, got))
    fault.affected = int(np.count_nonzero(marks))


def _plain(value: np.generic) -> float:
    item: float = value.item()
    return int(item) if isinstance(item, bool) else item


def _type_of(tensor: gs.Tensor) -> str:
    return dtypes.name_of(tensor.dtype).upper()


def _subject(comparison: NodeComparison) -> str:
    return "Its result" if comparison.node else f"The input {comparison.tensor.name!r}"


def _in_fp32(comparison: NodeComparison) -> str:
    if comparison.node is None:
        return "Make this input FP32"
    if walk.op_of(comparison.node) in ops.CASTS:
        return "Drop this Cast and keep the nodes that it feeds in FP32"
    return "Keep this node and the route of its values in FP32"


def overflow(comparison: NodeComparison, marks: Array) -> Event:
    limit = dtypes.limits(comparison.tensor.dtype or dtypes.FP32)[1]
    bits = math.ceil(math.log2(float(np.abs(comparison.exact[marks]).max()) * _HEADROOM / limit))
    return _event(
        comparison,
        "overflow",
        f"{_subject(comparison)} passes {_type_of(comparison.tensor)}'s limit of {number(limit)}",
        f"{_in_fp32(comparison)}, or scale the values by 2^-{bits}. {_RUN_DOES_IT}",
        (comparison.exact, comparison.got),
        marks,
    )


def underflow(comparison: NodeComparison, marks: Array | None = None) -> Event:
    floor = number(dtypes.smallest_normal(comparison.tensor.dtype or dtypes.FP32))
    return _event(
        comparison,
        "underflow",
        f"{_subject(comparison)} falls below {_type_of(comparison.tensor)}'s smallest normal "
        f"value, {floor}",
        f"{_in_fp32(comparison)}, or scale the values up by a power of two. {_RUN_DOES_IT}",
        (comparison.exact, comparison.got),
        marks,
    )


def lost_resolution(comparison: NodeComparison) -> Event:
    most = int(2 / dtypes.epsilon(comparison.tensor.dtype or dtypes.FP32))
    return _event(
        comparison,
        "lost-resolution",
        f"{_type_of(comparison.tensor)} holds whole numbers exactly only up to {most:,}",
        f"{_in_fp32(comparison)}: lengths and positions need every bit. {_RUN_DOES_IT}",
        (comparison.exact, comparison.got),
    )


def wrap(comparison: NodeComparison, marks: Array) -> Event:
    text = f"{_subject(comparison)} does not fit {_type_of(comparison.tensor)}"
    advice = "Keep these values in INT64. If the wrap is deliberate, --trust the reference's Cast."
    return _event(comparison, "integer-wrap", text, advice, marks=marks)


def flawed_constant(
    comparison: NodeComparison, operand: Operand, kind: Kind, marks: Array | None
) -> Event:
    name, held = f"Its constant {operand.tensor.name!r}", _type_of(operand.tensor)
    keep = f"Keep this node and its constant in FP32, or scale the constant. {_RUN_DOES_IT}"
    text, advice = {
        "overflow": (f"{name} is too large for {held}", keep),
        "saturation": (f"{name} was cut short to fit {held}", keep),
        "underflow": (f"{name} is too small for {held}", keep),
        "lost-resolution": (
            f"{name} needs more bits than {held} has",
            f"Keep this node and its constant in FP32. {_RUN_DOES_IT}",
        ),
        "divergence": (
            f"{name} differs from the reference's",
            "Check that both models hold the same weights.",
        ),
    }[kind]
    producer = walk.producer(operand.tensor)
    if producer and producer.op == DEQUANTIZE and kind in ("divergence", "lost-resolution"):
        kind, text = (
            "lost-resolution",
            f"Its weight {producer.inputs[0].name!r} is quantized too coarsely",
        )
        advice = "Give each channel its own scale, or leave this node unquantized."
    return _event(comparison, kind, text, advice, (operand.expected, operand.got), marks)


def clipped(comparison: NodeComparison, marks: Array | None) -> Event:
    advice = (
        "A bound hides an overflow and does not mend it. Keep the nodes that it feeds in FP32, "
        f"or scale the values down. {_RUN_DOES_IT}"
    )
    return _event(
        comparison, "saturation", "It bounds what the reference does not", advice, marks=marks
    )


def quantized(
    comparison: NodeComparison, quantizer: gs.Node, scale: float, beyond: Array | None
) -> Event:
    """The event of a QuantizeLinear's fault, which shows only after the DequantizeLinear."""
    leave = "or leave this tensor unquantized."
    if beyond is None:
        text = f"Steps of {number(scale)} in {_type_of(quantizer.outputs[0])} are too coarse"
        advice = f"Choose a smaller scale or one for each channel, {leave}"
        event = _event(comparison, "lost-resolution", text, advice)
    else:
        text = f"Its scale of {number(scale)} is too small, and clips"
        advice = f"Calibrate again on data like this, {leave}"
        event = _event(comparison, "saturation", text, advice, marks=beyond)
    return _laid_to(quantizer, event)


def added(comparison: NodeComparison, node: gs.Node) -> Event:
    text = f"The reference has no such node, and it changes {comparison.tensor.name!r}"
    return _laid_to(
        node, _event(comparison, "divergence", text, "Remove it: this is not rounding.")
    )


def _laid_to(node: gs.Node, event: Event) -> Event:
    fault, tensor = event.fault, next(each for each in node.outputs if each.name)
    fault.node, fault.op = node.name, node.op
    fault.tensor, fault.type = tensor.name, dtypes.name_of(tensor.dtype)
    return event


def rescaled(comparison: NodeComparison, counterpart: Array, exponent: int) -> Event:
    text = f"Its result is 2^{exponent} times the reference's, and that is not undone"
    advice = "Check this node's constants, or undo the factor after it."
    return _event(comparison, "divergence", text, advice, (counterpart, comparison.got))


def not_a_number(comparison: NodeComparison) -> Event:
    advice = "Keep this node and those that make its inputs in FP32, or bound its inputs."
    return _event(
        comparison,
        "nan",
        "It gives NaN or Inf",
        advice,
        marks=~np.isfinite(comparison.got) & np.isfinite(comparison.expected),
    )


def differs(comparison: NodeComparison) -> Event:
    text = "It gives other values than the reference, even on the reference's inputs"
    advice = "Compare its op, attributes and inputs with the reference's: this is not rounding."
    if (node := comparison.node) and ops.is_float_cast(node):
        text = f"It only converts {node.inputs[0].name!r}, which the reference does not give here"
        advice = "Look for a missing node or a swapped tensor before it: this is not rounding."
    if inserted := next(
        (each.inserted for each in comparison.sources.values() if each.inserted), None
    ):
        start = f"{inserted.node.op} {inserted.node.name!r}"
        advice += f" The nodes before it, from {start} on, were not found in the reference."
    return _event(comparison, "divergence", text, advice)


def adds_error(comparison: NodeComparison, error: float) -> Event:
    growth = f"from {error_text(comparison.input_error)} to {error_text(error)}"
    text = f"The relative error grows here {growth}"
    if comparison.got.dtype not in dtypes.FLOATS and comparison.input_error:
        text = f"An error of {error_text(comparison.input_error)} in its inputs changes its result"
    elif error < 2 * comparison.input_error:
        text = f"Error builds up over many nodes, and most at this one, {growth}"
    elif (
        comparison.node
        and comparison.node.op in ("Sub", "Add")
        and error > 8 * comparison.input_error > 0
    ):
        text = f"Its inputs nearly cancel, so the relative error grows {growth}"
    advice = (
        "Keep this node and those that make its inputs in FP32. "
        "`castguard run` finds the fewest nodes that need it."
    )
    if comparison.node is None:
        advice = f"{_in_fp32(comparison)}."
    elif comparison.is_quantized:
        advice = "Give each channel of its weights its own scale, or leave it unquantized."
    return _event(comparison, "divergence", text, advice)


def follower(comparison: NodeComparison) -> Event:
    kind: Kind = "nan" if np.isnan(comparison.got).any() else "overflow"
    marks = ~np.isfinite(comparison.got) & np.isfinite(comparison.expected)
    event = _event(comparison, kind, "Its inputs are already wrong", "", marks=marks)
    event.fault.role = "follower"
    return event


def shown(comparison: NodeComparison) -> str:
    """Where an earlier event first puts a tensor over the budget."""
    where = (
        f"{comparison.node.op} {comparison.node.name!r}"
        if comparison.node
        else repr(comparison.tensor.name)
    )
    detail = _event(comparison, "divergence", "there", "").fault.detail
    return f"It shows at {where}; {detail[0].lower()}{detail[1:].replace(':', '', 1)}"


def crash(node: gs.Node, error: GraphError) -> Event:
    fault = Fault(
        kind="crash",
        role="follower",
        node=node.name,
        op=node.op,
        tensor=node.outputs[0].name,
        type=dtypes.name_of(node.outputs[0].dtype),
        sample="",
        detail=f"{str(error)[0].upper()}{str(error)[1:]}",
        advice="Compare its op, attributes and inputs with the reference's.",
    )
    return Event(fault)
