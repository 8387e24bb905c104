"""Attention ops and rotary embeddings. Heads are [batch, head, token, head size]."""

import math
from collections.abc import Iterator, Sequence
from functools import reduce
from typing import NamedTuple

import numpy as np
import onnx_graphsurgeon as gs

from castguard.base import dtypes
from castguard.transforms.unfuse.expansion import Expansion, Inexact, Results

_Tensors = Sequence[gs.Tensor]
_MASK, _MULTI_HEAD_MASK = 3, 4
# Swaps the axes of heads and tokens.
_SWAP = [0, 2, 1, 3]


class _Layout(NamedTuple):
    heads: int
    kv_heads: int
    key_size: int
    value_size: int

    @property
    def parts(self) -> list[tuple[int, int]]:
        """The number and size of the heads of the query, the key and the value."""
        heads, kv_heads, key_size, value_size = self
        return [(heads, key_size), (kv_heads, key_size), (kv_heads, value_size)]

    @property
    def widths(self) -> list[int]:
        return [count * size for count, size in self.parts]

    def split(self, e: Expansion, x: gs.Tensor, part: int) -> gs.Tensor:
        """Split the heads of a query, key or value (`part` 0, 1 or 2) of [batch, token, width]."""
        return e.op("Transpose", e.op("Reshape", x, [0, 0, *self.parts[part]]), perm=_SWAP)

    def join(self, e: Expansion, result: gs.Tensor) -> gs.Tensor:
        width = self.heads * self.value_size
        return e.op("Reshape", e.op("Transpose", result, perm=_SWAP), [0, 0, width])

    def repeat(self, e: Expansion, x: gs.Tensor, size: int) -> gs.Tensor:
        """Repeat each head of a key or value for the query heads that share it."""
        if self.heads == self.kv_heads:
            return x
        repeats = [1, 1, self.heads // self.kv_heads, 1, 1]
        groups = e.op("Expand", e.op("Unsqueeze", x, [2]), repeats)
        return e.op("Reshape", groups, [0, self.heads, -1, size])


def _attend(
    e: Expansion, layout: _Layout, qkv: _Tensors, biases: Results, sinks: gs.Tensor | None = None
) -> tuple[gs.Tensor, list[gs.Tensor]]:
    """Compute Softmax(cap(scale * Q K) + biases) V. Every attention op is written with this.

    Return the result, and the stages before it: the scores, then capped, masked and as weights.
    A sink is one more score for each head, whose share is dropped.
    """
    query, key, value = qkv
    # NVIDIA asks for the scale before the product.
    query = e.times(query, e.attribute("scale", 0.0) or layout.key_size**-0.5)
    key = e.op("Transpose", layout.repeat(e, key, layout.key_size), perm=[0, 1, 3, 2])
    capped = scores = e.op("MatMul", query, key)
    if (softcap := e.attribute("softcap", 0.0)) > 0:
        capped = e.op("Mul", e.op("Tanh", e.op("Div", scores, softcap)), softcap)
    masked = e.plus(capped, *biases)
    if sinks is None:
        weights = e.op("Softmax", masked, axis=-1)
    else:
        column = e.op("Concat", e.op("Slice", e.op("Shape", masked), [0], [3]), [1], axis=0)
        sinks = e.op("Expand", e.op("Reshape", sinks, [-1, 1, 1]), column)
        shares = e.op("Softmax", e.op("Concat", masked, sinks, axis=-1), axis=-1)
        weights = e.op("Slice", shares, [0], [-1], [-1])
    result = e.op("MatMul", weights, layout.repeat(e, value, layout.value_size))
    return result, [scores, capped, masked, weights]


def _standard_layout(e: Expansion) -> _Layout:
    given = e.attributes("q_num_heads", "kv_num_heads")
    if len(e.shape(0)) == 4:
        return _Layout(e.size(0, 1), e.size(1, 1), e.size(1, -1), e.size(2, -1))
    heads, kv_heads = given["q_num_heads"], given["kv_num_heads"]
    return _Layout(heads, kv_heads, e.size(1, -1) // kv_heads, e.size(2, -1) // kv_heads)


def has_tensorrt_kernel(e: Expansion) -> bool:
    """Whether TensorRT-RTX 1.7 builds this standard Attention in FP16 or BF16, as it is.

    The limits are from real builds. Its parser takes `nonpad_kv_seqlen`, but does not read it.
    """
    heads, _, size, value_size = _standard_layout(e)
    has_cache = len(e.node.outputs) > 1 or any(map(e.optional, (4, 5, 6)))
    has_two_masks = e.optional(_MASK) and e.attribute("is_causal", 0)
    if has_cache or has_two_masks or e.attribute("softcap", 0) or e.attributes("softmax_precision"):
        return False
    least_heads = 4 if e.shape(0)[-2] == 1 else 2
    return heads >= least_heads and size in range(16, 257, 8) and size == value_size


def standard(e: Expansion) -> Results:
    """Rewrite ONNX's own Attention. A query that may attend to no key gives zeros."""
    # The plan decides the Softmax's type.
    e.attributes("softmax_precision")
    layout, is_flat = _standard_layout(e), len(e.shape(0)) == 3
    given = enumerate(map(e.input, range(3)))
    query, key, value = (layout.split(e, x, part) if is_flat else x for part, x in given)
    if (past := e.optional(4)) is not None:
        key, value = e.op("Concat", past, key, axis=2), e.op("Concat", e.input(5), value, axis=2)
    mask, is_seen = _standard_mask(e, query, key)
    y, (*stages, weights) = _attend(e, layout, (query, key, value), [mask])
    if is_seen and (e.optional(_MASK) or e.optional(6)):
        sees = e.cast(e.op("ReduceMax", e.cast(is_seen, dtypes.INT32), [-1]), dtypes.BOOL)
        weights, y = (e.op("Where", sees, x, 0.0) for x in (weights, y))
    shown = [*stages, weights][e.attribute("qk_matmul_output_mode", 0)]
    return [layout.join(e, y) if is_flat else y, key, value, shown]


def _standard_mask(e: Expansion, query: gs.Tensor, key: gs.Tensor) -> Results:
    """Return what a standard Attention adds to its scores, and whether a query sees each key."""
    keys, bias = e.count_to(e.length(key, 2)), e.optional(_MASK)
    conditions = []
    if bias is not None and bias.dtype == dtypes.BOOL:
        conditions, bias = [bias], None
    elif bias is not None:
        # The reference runs in FP32, and takes that type's lowest number for -Inf.
        floor = dtypes.convert(np.array(dtypes.limits(dtypes.FP32)[0]), e.dtype)
        conditions = [e.op("Greater", bias, e.constant(floor))]
    start = (past := e.optional(4)) and e.length(past, 2)
    if (lengths := e.optional(6)) is not None:
        ends = e.op("Reshape", lengths, [-1, 1, 1, 1])
        conditions.append(e.op("Less", keys, ends))
        start = e.op("Sub", ends, e.length(query, 2))
    if e.attribute("is_causal", 0):
        queries = e.op("Unsqueeze", e.count_to(e.length(query, 2)), [1])
        conditions.append(e.op("LessOrEqual", keys, e.plus(queries, start)))
    if not conditions:
        return None, None
    is_seen = reduce(lambda one, other: e.op("And", one, other), conditions)
    return e.op("Where", is_seen, bias or 0.0, -math.inf), is_seen


def projected(e: Expansion) -> Results:
    """Rewrite com.microsoft's Attention, which has the projection to Q, K and V inside."""
    e.require(do_rotary=0, past_present_share_buffer=0, rotary_embedding_dim=0)
    heads = e.attribute("num_heads")
    widths = e.attribute("qkv_hidden_sizes", []) or [e.size(1, -1) // 3] * 3
    layout = _Layout(heads, heads, widths[0] // heads, widths[2] // heads)
    products = (e.op("MatMul", e.input(0), weight) for weight in e.parts(e.input(1), widths))
    sums = map(e.plus, products, _biases(e, 2, layout))
    query, key, value = (layout.split(e, x, part) for part, x in enumerate(sums))
    if (past := e.optional(4)) is not None:
        key = e.op("Concat", e.op("Gather", past, 0), key, axis=2)
        value = e.op("Concat", e.op("Gather", past, 1), value, axis=2)
    y, _ = _attend(e, layout, (query, key, value), _masks(e, query, key, past, _MASK))
    present = e.op("Concat", *(e.op("Unsqueeze", x, [0]) for x in (key, value)), axis=0)
    return [layout.join(e, y), present]


def multi_head(e: Expansion) -> Results:
    heads, past = e.attribute("num_heads"), e.optional(6)
    if e.optional(2) is None:
        return _packed(e, heads)
    # The keys and values of a cross-attention may come from a cache, with their biases in them.
    is_cached = len(e.shape(1)) == 4
    value_size = e.size(2, -1) // (1 if is_cached else heads)
    layout = _Layout(heads, heads, e.size(0, -1) // heads, value_size)
    query, key, value = (
        e.input(part) if part and is_cached else layout.split(e, e.plus(e.input(part), bias), part)
        for part, bias in enumerate(_biases(e, 3, layout))
    )
    if past is not None:
        if is_cached or not (e.uses_output(1) and e.uses_output(2)):
            raise Inexact("it has a past that does not go into its present")
        key, value = e.op("Concat", past, key, axis=2), e.op("Concat", e.input(7), value, axis=2)
    masks = _masks(e, query, key, past, _MULTI_HEAD_MASK)
    y, (_, _, masked, _) = _attend(e, layout, (query, key, value), masks)
    return [layout.join(e, y)] if is_cached else [layout.join(e, y), key, value, masked]


def _packed(e: Expansion, heads: int) -> Results:
    """Rewrite a packed input, [batch, token, head, part, head size], of Q, K and V or K and V."""
    if e.optional(3) or e.optional(6):
        raise Inexact("it has packed inputs beside a bias or a past")
    index = 0 if e.optional(1) is None else 1
    layout = _Layout(heads, heads, e.size(index, -1), e.size(index, -1))
    parts = [e.op("Gather", e.input(index), part, axis=3) for part in range(3 - index)]
    *_, key, value = parts = [e.op("Transpose", x, perm=_SWAP) for x in parts]
    query = layout.split(e, e.input(0), 0) if index else parts[0]
    masks = _masks(e, query, key, None, _MULTI_HEAD_MASK)
    return [layout.join(e, _attend(e, layout, (query, key, value), masks)[0])]


def _biases(e: Expansion, index: int, layout: _Layout) -> Results:
    bias = e.optional(index)
    return [None] * 3 if bias is None else e.parts(bias, layout.widths)


def _masks(
    e: Expansion, query: gs.Tensor, key: gs.Tensor, past: gs.Tensor | None, mask_at: int
) -> Results:
    """Return what to add to the scores: the attention bias, and the mask in input `mask_at`.

    Padding and the future get one mask, since a fused kernel takes only one.
    """
    keys, filler = e.count_to(e.length(key, 2)), e.attribute("mask_filter_value", -10000.0)
    mask = None
    if e.optional(mask_at) is not None:
        mask = e.op("Where", _attended(e, mask_at, keys), 0.0, filler)
    if e.attribute("unidirectional", 0):
        length = e.length(query, 2)
        queries = e.op("Unsqueeze", e.count_to(length), [1])
        own = e.plus(queries, None if past is None else e.length(past, -2))
        # The last query sees every key, whether or not they came as a past.
        is_last = e.op("Equal", queries, e.op("Sub", length, 1))
        is_seen = e.op("Or", e.op("LessOrEqual", keys, own), is_last)
        mask = e.op("Where", is_seen, 0.0 if mask is None else mask, -math.inf)
    return e.optional(5), mask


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


def group_query(e: Expansion) -> Results:
    """Rewrite GroupQueryAttention, whose cache has a different length in each row of the batch."""
    e.require(causal=1, qk_output=0, sliding_window_cache=0, kv_cache_bit_width=0)
    e.require(k_quant_type="NONE", v_quant_type="NONE")
    heads, kv_heads = e.attribute("num_heads"), e.attribute("kv_num_heads")
    is_packed = e.optional(1) is None
    size = e.size(0, -1) // (heads + 2 * kv_heads if is_packed else heads)
    layout = _Layout(heads, kv_heads, size, size)
    flat = e.parts(e.input(0), layout.widths) if is_packed else map(e.input, range(3))
    query, key, value = (layout.split(e, x, part) for part, x in enumerate(flat))
    tokens = _Tokens(e)
    is_interleaved, given = e.attribute("rotary_interleaved", 0), e.optional(9)
    tables = [table for table in (e.optional(7), e.optional(8)) if table]
    if e.attribute("do_rotary", 0):
        positions = tokens.positions if given is None else e.op("Unsqueeze", given, [1])
        if given is not None:
            # A prompt counts on from the first that is given.
            first = e.op("Gather", e.op("Reshape", given, [-1]), 0)
            offset = e.op("Sub", e.op("Add", first, tokens.positions), positions)
            positions = e.plus(positions, e.op("Where", tokens.is_prompt, offset, 0))
        cos, sin = (e.op("Gather", table, positions) for table in tables)
        query, key = _rotated(e, (query, key), size, (cos, sin), e.size(7, -1), is_interleaved)
    if not is_packed and e.shape(1)[1] == 0:
        # Without keys of its own, it reads the whole cache of another layer.
        key, value = (tokens.shared(e.input(index)) for index in (3, 4))
    else:
        key = tokens.cached(e.optional(3), key, kv_heads, size)
        value = tokens.cached(e.optional(4), value, kv_heads, size)
    smooth = e.constant(0, e.dtype) if e.attribute("smooth_softmax", 0) == 1 else None
    masks = tokens.masks(e.optional(10))
    y, _ = _attend(e, layout, (query, key, value), masks, e.optional(11) or smooth)
    return [tokens.zeroed_where_blind(layout.join(e, y)), key, value]


class _Tokens:
    """Where the new tokens go in the cache, and which of its slots each of them sees."""

    def __init__(self, e: Expansion) -> None:
        self._e, self._new = e, e.length(e.input(0), 1)
        total = e.op("Squeeze", e.op("Reshape", e.cast(e.input(6), dtypes.INT64), [1]))
        self.is_prompt = e.op("Equal", total, self._new)
        last = e.op("Reshape", e.cast(e.input(5), dtypes.INT64), [-1, 1, 1])
        # For each row: the tokens that count in all, and those of them that are in the past.
        self._ends = ends = e.op("Add", last, 1)
        self._starts = e.op("Where", self.is_prompt, 0, e.op("Sub", ends, self._new))
        # [batch, 1, token]
        self.positions = e.op("Add", self._starts, e.count_to(self._new))
        # The padding after a short prompt sees the prompt, and no padding.
        self._newest = e.op("Min", self.positions, last)
        window = e.attribute("local_window_size", -1)
        self._before_window = e.op("Sub", self.positions, window) if window >= 0 else None
        # A past that is longer than all the tokens is a buffer, and keeps its length.
        past = e.optional(3)
        self._slots = e.count_to(total if past is None else e.op("Max", total, e.length(past, 2)))

    def cached(self, past: gs.Tensor | None, new: gs.Tensor, heads: int, size: int) -> gs.Tensor:
        """Return the present cache: each row's past tokens, then its new ones, then zeros."""
        e, slots = self._e, self._slots
        if past is None:
            return new
        from_new = e.op("Add", e.op("Sub", slots, self._starts), e.length(past, 2))
        is_filled = e.op("Less", slots, e.op("Add", self._starts, self._new))
        sources = e.op("Where", e.op("Less", slots, self._starts), slots, from_new)
        sources = e.op("Unsqueeze", e.op("Where", is_filled, sources, 0), [-1])
        sources = e.op("Expand", sources, [1, heads, 1, size])
        joined = e.op("GatherElements", e.op("Concat", past, new, axis=2), sources, axis=2)
        return e.op("Where", e.op("Unsqueeze", is_filled, [-1]), joined, 0.0)

    def shared(self, past: gs.Tensor) -> gs.Tensor:
        """Return a cache that has all the tokens already, with zeros after each row's."""
        is_filled = self._e.op("Less", self._slots, self._ends)
        return self._e.op("Where", self._e.op("Unsqueeze", is_filled, [-1]), past, 0.0)

    def masks(self, bias: gs.Tensor | None) -> Results:
        """Return the bias, with a column for each slot, and the mask that hides the extra ones."""
        e = self._e
        if bias is not None:
            columns = e.op("Min", self._slots, e.op("Sub", e.length(bias, -1), 1))
            bias = e.op("Gather", bias, columns, axis=-1)
        is_seen = e.op("LessOrEqual", self._slots, e.op("Unsqueeze", self._newest, [-1]))
        if self._before_window is not None:
            is_near = e.op("Greater", self._slots, e.op("Unsqueeze", self._before_window, [-1]))
            is_seen = e.op("And", is_seen, is_near)
        return bias, e.op("Where", is_seen, 0.0, -math.inf)

    def zeroed_where_blind(self, y: gs.Tensor) -> gs.Tensor:
        """Zero the result for padding whose window contains no token."""
        if self._before_window is None:
            return y
        e = self._e
        sees = e.op("Transpose", e.op("Less", self._before_window, self._newest), perm=[0, 2, 1])
        return e.op("Where", sees, y, 0.0)


def rotary_with_positions(e: Expansion) -> Results:
    """Rewrite com.microsoft's RotaryEmbedding, which looks its angles up in tables."""
    e.require(is_packed_batching=0, scale=1.0)
    heads, width = e.attribute("num_heads", 0), e.attribute("rotary_embedding_dim", 0)
    size = e.size(0, -1)
    if len(e.shape(0)) == 3:
        size = size // heads if width and heads else 2 * e.size(2, -1)
    positions, tables = e.input(1), [e.input(2), e.input(3)]
    if len(e.shape(1)) < 2:
        steps = e.count_to(e.length(e.input(0), -2))
        positions = e.op("Unsqueeze", e.op("Add", positions, steps), [0])
    if (half := (width or size) // 2) < e.size(2, -1):
        # The kernel reads a wider table flat, in rows of the width that it rotates.
        if e.size(2, 0) * e.size(2, -1) % half:
            raise Inexact("its tables do not divide into rows of the width that it rotates")
        tables = [e.op("Reshape", table, [-1, half]) for table in tables]
    return _embed(e, size, [e.op("Gather", table, positions) for table in tables], half)


def rotary_with_angles(e: Expansion) -> Results:
    """Rewrite ONNX's own RotaryEmbedding where it has no positions, but each token's angles.

    TensorRT wants these for each row of the batch, and PyTorch exports one row for all.
    """
    heads = e.attribute("num_heads", 0)
    size = e.size(0, -1) // (heads if len(e.shape(0)) == 3 else 1)
    half = (e.attribute("rotary_embedding_dim", 0) or size) // 2
    return _embed(e, size, [e.input(1), e.input(2)], half)


def _embed(e: Expansion, size: int, angles: list[gs.Tensor], half: int) -> Results:
    """Rotate the first input, whose heads are split or not, by angles of [batch, token, half]."""
    x, width, is_flat = e.input(0), e.size(0, -1), len(e.shape(0)) == 3
    if is_flat:
        x = e.op("Reshape", x, [0, 0, width // size, size])
    angles = [e.op("Unsqueeze", each, [2 if is_flat else 1]) for each in angles]
    (y,) = _rotated(e, [x], size, angles, half, e.attribute("interleaved", 0))
    return [e.op("Reshape", y, [0, 0, width]) if is_flat else y]


def _rotated(
    e: Expansion, tensors: _Tensors, size: int, angles: _Tensors, half: int, is_interleaved: bool
) -> Iterator[gs.Tensor]:
    """Rotate the first `half` pairs of each head of this size. `angles` are cosines and sines."""
    width = 2 * half

    def paired(*halves: gs.Tensor) -> gs.Tensor:
        if not is_interleaved:
            return e.op("Concat", *halves, axis=-1)
        pairs = e.op("Concat", *(e.op("Unsqueeze", x, [-1]) for x in halves), axis=-1)
        return e.op("Reshape", pairs, [0, 0, 0, width])

    cos, sin = (paired(each, each) for each in angles)
    for whole in tensors:
        x, *rest = e.parts(whole, [width, size - width]) if width < size else [whole]
        if is_interleaved:
            first, second = (e.op("Slice", x, [start], [width], [-1], [2]) for start in (0, 1))
        else:
            first, second = e.parts(x, [half, half])
        turned = paired(e.op("Neg", second), first)
        y = e.op("Add", e.op("Mul", x, cos), e.op("Mul", turned, sin))
        yield e.op("Concat", y, *rest, axis=-1) if rest else y
