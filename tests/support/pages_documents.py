"""Documents for the tests of the renderers."""

import math
from pathlib import Path
from types import UnionType
from typing import Any, Literal, Union, get_args, get_origin

from pydantic import BaseModel

from castguard import load_report
from castguard.base.formats.plan import Decision, Plan
from castguard.base.formats.probes import ErrorColumn, ErrorMap, Probes, TensorRow
from castguard.base.formats.report import RangeRow

NAME = "</script><b>"
HOSTILE = f"{NAME}<!--<script> | `a` \\| *b* _c_ [d](e) @f www.g.test ]]> &amp; \"' \x00\x1b\n# é"
# What a reader should see.
SHOWN = HOSTILE.replace("\x00", r"\x00").replace("\x1b", r"\x1b").replace("\n", r"\n")


def stored_report():
    return load_report(Path(__file__).parents[1] / "formats/report-1.json")


def filled(kind, rows=2):
    """A value of this type with every field set, lists `rows` long, and HOSTILE for all text."""
    origin, parts = get_origin(kind), get_args(kind)
    if kind is Plan:
        decision = Decision(op=HOSTILE, type="fp32", reason=HOSTILE, evidence=HOSTILE)
        return Plan(precision="fp16", nodes=dict.fromkeys(_keys(str, rows), decision))
    if origin is Literal:
        return parts[0]
    if origin in (Union, UnionType):
        return filled(parts[0], rows)
    if origin is list:
        return [filled(parts[0], rows)] * rows
    if origin is tuple:
        return tuple(filled(part, rows) for part in parts)
    if origin is dict:
        return dict.fromkeys(_keys(parts[0], rows), filled(parts[1], rows))
    if kind is not Any and issubclass(kind, BaseModel):
        return kind(**{key: filled(f.annotation, rows) for key, f in kind.model_fields.items()})
    return {bool: False, int: 1, float: 0.5}.get(kind, HOSTILE)


def _keys(kind, rows):
    return range(rows) if kind is int else [f"{HOSTILE}{index}" for index in range(rows)]


def large_report(nodes):
    """Node i makes tensor i. Node 7 is in FP32, and the middle tensor overflows."""
    report, names = stored_report(), [f"/block.{i}/MatMul" for i in range(nodes)]
    low = Decision(op="MatMul", type="fp16", reason="fits")
    report.plan.nodes = dict.fromkeys(names, low)
    report.plan.nodes[names[7]] = Decision(
        op="Exp", type="fp32", reason="too large", evidence="7e4"
    )
    usual = RangeRow(
        count=99,
        minimum=-2.0,
        maximum=3.0,
        smallest_nonzero=1e-6,
        spread=1,
        nans=0,
        infs=0,
        exponents={e: 2 ** (e + 20) for e in range(-20, 2)},
    )
    report.ranges = {f"{name}_out": usual for name in names}
    report.ranges[f"{names[nodes // 2]}_out"] = usual.model_copy(
        update={"maximum": 1e5, "exponents": {16: 1}}
    )
    errors = [math.inf if i == nodes // 2 else 1e-4 * (1 + i % 9) for i in range(nodes)]
    tensors = [TensorRow(name=f"{name}_out", node=name, op="MatMul") for name in names]
    columns = [
        ErrorColumn(stage="autocast", backend=b, errors=errors) for b in ("simulate", "ort-cuda")
    ]
    report.probes = Probes(errors=ErrorMap(tensors=tensors, columns=columns))
    return report
