"""Tell a flipped near-tie from a real fault."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import onnx_graphsurgeon as gs

from castguard.graph import walk
from castguard.runtime.stepper import Stepper

_RANKING = ("ArgMax", "ArgMin", "TopK")


def describe_near_tie(graph: gs.Graph, feed: Mapping[str, Any], within: float) -> str | None:
    """Name the ArgMax or TopK whose choice on `feed` hangs on a relative gap below `within`."""
    if not any(walk.op_of(node) in _RANKING for node in walk.all_nodes(graph)):
        return None
    gaps: list[tuple[float, str, str]] = []

    def observe(node: gs.Node | None, _: list[gs.Tensor], live: Mapping[gs.Tensor, Any]) -> None:
        if node is not None and walk.op_of(node) in _RANKING:
            gaps.append((_smallest_gap(node, live), node.op, node.name))

    Stepper(graph, observe).run(feed)
    gap, op, name = min(gaps, default=(math.inf, "", ""))
    if gap > within:
        return None
    return f"{op} {name!r} has a near-tie there, with a relative gap of {gap:.1e}"


def _smallest_gap(node: gs.Node, live: Mapping[gs.Tensor, Any]) -> float:
    is_top_k = node.op == "TopK"
    axis = node.attrs.get("axis", -1 if is_top_k else 0)
    kept = live[node.outputs[0]].shape[axis] if is_top_k else 1
    ranked = np.sort(np.moveaxis(live[node.inputs[0]], axis, -1).astype(float), axis=-1)
    if node.op == "ArgMax" or (is_top_k and node.attrs.get("largest", 1)):
        ranked = ranked[..., ::-1]
    if not 0 < kept < ranked.shape[-1]:
        return math.inf
    last_in, first_out = ranked[..., kept - 1], ranked[..., kept]
    with np.errstate(invalid="ignore"):
        gaps = np.abs(last_in - first_out) / np.maximum(np.abs(last_in), np.abs(first_out))
    return float(gaps[np.isfinite(gaps)].min(initial=math.inf))
