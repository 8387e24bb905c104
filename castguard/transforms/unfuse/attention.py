"""Attention and MultiHeadAttention. Heads are laid out as [batch, head, token, head size]."""

import onnx_graphsurgeon as gs

from castguard.base import dtypes
from castguard.transforms.unfuse.expansion import Expansion, Inexact, Results

_MASK, _MULTI_HEAD_MASK = 3, 4


def projected(e: Expansion) -> Results:
    e.require(do_rotary=0, past_present_share_buffer=0, rotary_embedding_dim=0)
    heads, bias = e.attribute("num_heads"), e.optional(2)
    widths = e.attribute("qkv_hidden_sizes", []) or [e.size(1, -1) // 3] * 3
    biases = [None] * 3 if bias is None else e.parts(bias, widths)
    query, key, value = (
        split_heads(e, e.plus(e.op("MatMul", e.input(0), weight), bias), heads, width // heads)
        for weight, bias, width in zip(e.parts(e.input(1), widths), biases, widths, strict=True)
    )
    if (past := e.optional(4)) is not None:
        key, value = (
            e.op("Concat", e.op("Gather", past, index), new, axis=2)
            for index, new in enumerate((key, value))
        )
    scores = scaled_scores(e, query, key, widths[0] // heads)
    scores = _masked(e, e.plus(scores, e.optional(5)), query, key, _MASK, past)
    present = e.op("Concat", *(e.op("Unsqueeze", x, [0]) for x in (key, value)), axis=0)
    return [weighted_sum(e, e.op("Softmax", scores, axis=-1), value, widths[2]), present]


def multi_head(e: Expansion) -> Results:
    heads, bias, past = e.attribute("num_heads"), e.optional(3), e.optional(6)
    if e.optional(2) is None:
        return _packed(e, heads, bias, past)
    # The keys and values of a cross-attention may come from a cache, with their biases in them.
    is_cached = len(e.shape(1)) == 4
    widths = [e.size(0, -1), e.size(0, -1), e.size(2, -1) * (heads if is_cached else 1)]
    biases = [None] * 3 if bias is None else e.parts(bias, widths)
    query, key, value = (
        e.input(index)
        if index and is_cached
        else split_heads(e, e.plus(e.input(index), biases[index]), heads, widths[index] // heads)
        for index in range(3)
    )
    if past is not None:
        if is_cached or not (e.uses_output(1) and e.uses_output(2)):
            raise Inexact("it has a past that does not go into its present")
        key = e.op("Concat", past, key, axis=2)
        value = e.op("Concat", e.input(7), value, axis=2)
    scores = scaled_scores(e, query, key, widths[0] // heads)
    scores = _masked(e, e.plus(scores, e.optional(5)), query, key, _MULTI_HEAD_MASK, past)
    y = weighted_sum(e, e.op("Softmax", scores, axis=-1), value, widths[2])
    return [y] if is_cached else [y, key, value, scores]


def _packed(e: Expansion, heads: int, *others: gs.Tensor | None) -> Results:
    """Rewrite a packed input, [batch, token, head, part, head size], of Q, K and V or K and V."""
    if any(others):
        raise Inexact("it has packed inputs beside a bias or a past")
    index = 0 if e.optional(1) is None else 1
    head_size = e.size(index, -1)
    parts = [e.op("Gather", e.input(index), part, axis=3) for part in range(3 - index)]
    *_, key, value = parts = [e.op("Transpose", x, perm=[0, 2, 1, 3]) for x in parts]
    query = split_heads(e, e.input(0), heads, head_size) if index else parts[0]
    scores = scaled_scores(e, query, key, head_size)
    scores = _masked(e, e.plus(scores, e.optional(5)), query, key, _MULTI_HEAD_MASK, None)
    return [weighted_sum(e, e.op("Softmax", scores, axis=-1), value, heads * head_size)]


def split_heads(e: Expansion, x: gs.Tensor, heads: int, head_size: int) -> gs.Tensor:
    return e.op("Transpose", e.op("Reshape", x, [0, 0, heads, head_size]), perm=[0, 2, 1, 3])


def scaled_scores(e: Expansion, query: gs.Tensor, key: gs.Tensor, head_size: int) -> gs.Tensor:
    scale = e.attribute("scale", 0.0) or head_size**-0.5
    scores = e.op("MatMul", query, e.op("Transpose", key, perm=[0, 1, 3, 2]))
    return scores if scale == 1 else e.op("Mul", scores, scale)


def weighted_sum(e: Expansion, weights: gs.Tensor, value: gs.Tensor, width: int) -> gs.Tensor:
    """Return the result of attention, with its heads joined again."""
    heads = e.op("Transpose", e.op("MatMul", weights, value), perm=[0, 2, 1, 3])
    return e.op("Reshape", heads, [0, 0, width])


def lowest(e: Expansion) -> float:
    return dtypes.limits(e.dtype)[0]


def _masked(
    e: Expansion,
    scores: gs.Tensor,
    query: gs.Tensor,
    key: gs.Tensor,
    mask_input: int,
    past: gs.Tensor | None,
) -> gs.Tensor:
    """Add one mask for padding and for the future, since a fused kernel takes only one."""
    keys, filler = e.count_to(e.length(key, 2)), e.attribute("mask_filter_value", -10000.0)
    mask = None
    if e.optional(mask_input) is not None:
        mask = e.op("Where", _attended(e, mask_input, keys), 0.0, filler)
    if e.attribute("unidirectional", 0):
        length = e.length(query, 2)
        queries = e.op("Unsqueeze", e.count_to(length), [1])
        own = e.plus(queries, None if past is None else e.length(past, -2))
        # The last query sees every key, whether or not they came as a past.
        is_last = e.op("Equal", queries, e.op("Sub", length, 1))
        is_seen = e.op("Or", e.op("LessOrEqual", keys, own), is_last)
        mask = e.op("Where", is_seen, 0.0 if mask is None else mask, lowest(e))
    return e.plus(scores, mask)


def _attended(e: Expansion, index: int, keys: gs.Tensor) -> gs.Tensor:
    """Return whether each key counts, in a shape that broadcasts to the scores."""
    mask, rank = e.input(index), len(e.shape(index))
    if rank in (2, 3):
        is_set = e.op("Greater", mask, e.constant(0, dtypes.INT32))
        return e.op("Unsqueeze", is_set, [1, 2] if rank == 2 else [1])
    # For each row of the batch, the end of its tokens; then, optionally, each one's start.
    if rank == 1 and e.shape(index)[0] is not None and e.shape(index)[0] == e.shape(0)[0]:
        ends = e.op("Reshape", e.cast(mask, dtypes.INT64), [-1, 1, 1, 1])
        return e.op("Less", keys, ends)
    if rank == 1 and e.size(index, 0) == 2 * e.size(0, 0):
        both = e.op("Reshape", e.cast(mask, dtypes.INT64), [2, -1, 1, 1, 1])
        ends, starts = (e.op("Gather", both, side) for side in (0, 1))
        return e.op("And", e.op("Less", keys, ends), e.op("GreaterOrEqual", keys, starts))
    raise Inexact(f"its mask of shape {list(e.shape(index))} has no rewrite")
