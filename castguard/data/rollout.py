"""Feeds for the later steps of a model with state, made from its own outputs."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx_graphsurgeon as gs

from castguard.base.dtypes import Array
from castguard.data.fit import is_dynamic
from castguard.runtime.batching import Feed


def next_feed(
    inputs: Sequence[gs.Tensor],
    pairs: Mapping[str, str],
    feed: Feed,
    outputs: Mapping[str, Any],
    fresh: Feed,
) -> Feed:
    """The step after `feed`. `pairs` maps state outputs to state inputs.

    When the state grows, an input as long as the new state is a mask and grows with it, and an
    integer input that counts up to that length, or holds it, advances. Other inputs, such
    as tokens, come from the sample `fresh` where it has the same shape.
    """
    following = {name: outputs[output] for output, name in pairs.items()}
    lengths = (
        (old, new)
        for name, state in following.items()
        for old, new in zip(feed[name].shape, state.shape, strict=False)
        if new > old
    )
    before, after = next(lengths, (0, 0))
    for tensor in inputs:
        if tensor.name in following:
            continue
        values = feed[tensor.name]
        if after and _is_mask(tensor, values, before, after):
            widths = [(0, 0)] * (values.ndim - 1) + [(0, after - before)]
            values = np.pad(values, widths, mode="edge")
        elif after and (_is_positions(values, before, after) or _is_length(values, before, after)):
            values = np.asarray(values + (after - before), values.dtype)
        elif fresh[tensor.name].shape == values.shape:
            values = fresh[tensor.name]
        following[tensor.name] = values
    return following


def _is_mask(tensor: gs.Tensor, values: Array, before: int, after: int) -> bool:
    if values.shape[-1:] != (after,) or not is_dynamic((tensor.shape or [None])[-1]):
        return False
    # After an empty cache, the tokens are as long as the mask.
    return before > 0 or (bool(values.max() <= 1) and not _is_positions(values, before, after))


def _is_positions(values: Array, before: int, after: int) -> bool:
    if values.dtype.kind not in "iu" or not values.size:
        return False
    counted = np.atleast_1d(values)
    return counted.shape[-1] == after - before and bool((counted == np.arange(before, after)).all())


def _is_length(values: Array, before: int, after: int) -> bool:
    """The state's length, the total with this step, or the last index; one, or one a row."""
    is_short = values.dtype.kind in "iu" and values.ndim <= 1 and values.size > 0
    return is_short and values.max() in {after, after - 1, before or after}
