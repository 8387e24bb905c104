"""How much each Cast matters, and what to do about it."""

from collections.abc import Collection
from typing import NamedTuple

import onnx_graphsurgeon as gs

from castguard.analysis.casts import OVERFLOWS, CastScan, Risk
from castguard.base import dtypes
from castguard.base.formats.audit import Level
from castguard.base.text import number, range_text
from castguard.graph import ops, walk

_ELEMENTWISE = ops.CASTS | ops.REARRANGING | {"Add", "Sub", "Mul", "Div", "Min", "Max", "Clip"}
_WIDEN = "Cast to a wider type, as `castguard run` does."
_ADVICE = {
    Risk.FLOAT_OVERFLOW: "Keep these values in FP32, or scale them down, as `castguard run` does.",
    Risk.UNDERFLOW: "Keep these values in FP32, or scale them up, as `castguard run` does.",
    Risk.INTEGER_WRAP: f"{_WIDEN} If the wrap is deliberate, --trust it.",
    Risk.SIGN_LOSS: "Cast to a signed type that fits them. If it is deliberate, --trust it.",
    Risk.LOST_RESOLUTION: "Keep these whole numbers in an integer type, or in a wider float.",
    Risk.OUT_OF_RANGE: "Bound the values first, or Cast to a wider type: the result is undefined.",
    Risk.NAN_TO_INTEGER: "Replace NaN first, with IsNaN and Where: the result is undefined.",
}


class Rating(NamedTuple):
    level: Level
    detail: str
    advice: str = ""


def rate(
    scan: CastScan, headroom: float, has_data: bool, outputs: Collection[gs.Tensor] = ()
) -> Rating:
    """Rate a Cast's risk. `outputs` are those of the graph and its bodies."""
    target = dtypes.name_of(scan.target).upper()
    if scan.source is None or scan.target is None:
        return Rating("note", "Its types cannot be inferred.", "Declare the type of its input.")
    if scan.source.kind == "O" and scan.target.kind != "O":
        advice = f"Make sure that each is a number that fits {target}."
        return Rating("note", "It parses strings, whose values are not examined.", advice)
    if scan.marks_the_end:
        advice = "Clamp it to INT32's limit first: a runtime that wraps it reads -1."
        return Rating(
            "note", 'It narrows an INT64_MAX that only tells a Slice "to the end".', advice
        )
    if scan.seen:
        if _is_discarded(scan, outputs):
            detail = f"It meets {_values(scan)}, but only a Where reads the result."
            return Rating("note", detail, "Make sure that the Where leaves those elements out.")
        detail = f"It meets {_values(scan)}; {_trouble(scan, scan.seen[0], target)}."
        return Rating("fault", detail, _ADVICE[scan.seen[0]])
    if not (risks := [risk for risk in scan.possible if _is_real(scan, risk)]):
        proof = "Its values are proved to fit" if not scan.possible else f"{target} has ample range"
        return Rating("safe", f"It meets {_values(scan)}." if scan.stats else f"{proof}.")
    clip = ""
    if scan.threshold:
        clip = f" A Clip to [{', '.join(map(number, scan.threshold))}] before it would guard it."
    if scan.stats is None:
        why = "No sample reaches it" if has_data else "Nothing bounds its values"
        settle = "Add data that does." if has_data else "Pass --calib to see its values."
        return Rating("risk", f"{why}, and {_trouble(scan, risks[0], target)}.", settle + clip)
    is_fixed = isinstance(scan.node.inputs[0], gs.Constant)
    if scan.can_overflow and scan.stats.count and not is_fixed and not scan.has_room(headroom):
        detail = f"It meets {_values(scan)}, within {headroom:g} times of {target}'s limit."
        return Rating("risk", detail, _WIDEN + clip)
    return Rating("safe", f"It meets {_values(scan)}.")


def _is_real(scan: CastScan, risk: Risk) -> bool:
    """Whether an unproved risk counts. It does not where ordinary values fit, as in FP32."""
    assert scan.target is not None
    if risk == Risk.LOST_RESOLUTION or (risk in OVERFLOWS and dtypes.is_float(scan.target)):
        return scan.target.itemsize < 4
    return risk == Risk.SIGN_LOSS or (risk in OVERFLOWS and scan.target.itemsize < 8)


def _values(scan: CastScan) -> str:
    assert scan.stats is not None
    stats = scan.stats
    finite = range_text(stats.minimum, stats.maximum)
    counts = {finite: stats.count, "Inf": stats.infs, "NaN": stats.nans}
    return " and ".join(text for text, count in counts.items() if count) or "only empty tensors"


def _trouble(scan: CastScan, risk: Risk, target: str) -> str:
    assert scan.target is not None
    if risk == Risk.UNDERFLOW:
        return f"{target} loses values below {number(dtypes.smallest_normal(scan.target))}"
    if risk == Risk.LOST_RESOLUTION:
        most = int(2 / dtypes.epsilon(scan.target))
        return f"{target} represents whole numbers only up to {most:,}"
    if risk == Risk.NAN_TO_INTEGER:
        return f"{target} has no NaN"
    return f"{target} represents only {' to '.join(map(number, dtypes.limits(scan.target)))}"


def _is_discarded(scan: CastScan, outputs: Collection[gs.Tensor]) -> bool:
    """Whether only a Where reads a Cast's NaN or Inf, as in a bucket of log(distance)."""
    if not dtypes.is_integer(scan.target) or not dtypes.is_float(scan.source):
        return False
    if scan.stats and scan.stats.count and not scan.has_room(1):
        return False
    route = walk.reachable(
        [scan.node], lambda n: (r for r in walk.consumers(n) if walk.op_of(r) in _ELEMENTWISE)
    )
    for tensor in (node.outputs[0] for node in route):
        ends = [n for n in tensor.outputs if walk.op_of(n) not in _ELEMENTWISE | ops.SHAPE_READERS]
        is_seen = tensor in outputs or not tensor.outputs
        if is_seen or any(end.op != "Where" or end.inputs[0] is tensor for end in ends):
            return False
    return True
