"""Attention ops and rotary embeddings. Heads are laid out as [batch, head, token, head size]."""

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
        _split_heads(e, e.plus(e.op("MatMul", e.input(0), weight), bias), heads, width // heads)
        for weight, bias, width in zip(e.parts(e.input(1), widths), biases, widths, strict=True)
    )
    if (past := e.optional(4)) is not None:
        key, value = (
            e.op("Concat", e.op("Gather", past, index), new, axis=2)
            for index, new in enumerate((key, value))
        )
    scores = _masked_scores(e, query, key, widths[0] // heads, past, _MASK)
    present = e.op("Concat", *(e.op("Unsqueeze", x, [0]) for x in (key, value)), axis=0)
    return [_weighted_sum(e, e.op("Softmax", scores, axis=-1), value, widths[2]), present]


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
        else _split_heads(e, e.plus(e.input(index), biases[index]), heads, widths[index] // heads)
        for index in range(3)
    )
    if past is not None:
        if is_cached or not (e.uses_output(1) and e.uses_output(2)):
            raise Inexact("it has a past that does not go into its present")
        key = e.op("Concat", past, key, axis=2)
        value = e.op("Concat", e.input(7), value, axis=2)
    scores = _masked_scores(e, query, key, widths[0] // heads, past, _MULTI_HEAD_MASK)
    y = _weighted_sum(e, e.op("Softmax", scores, axis=-1), value, widths[2])
    return [y] if is_cached else [y, key, value, scores]


def _packed(e: Expansion, heads: int, *others: gs.Tensor | None) -> Results:
    """Rewrite a packed input, [batch, token, head, part, head size], of Q, K and V or K and V."""
    if any(others):
        raise Inexact("it has packed inputs beside a bias or a past")
    index = 0 if e.optional(1) is None else 1
    head_size = e.size(index, -1)
    parts = [e.op("Gather", e.input(index), part, axis=3) for part in range(3 - index)]
    *_, key, value = parts = [e.op("Transpose", x, perm=[0, 2, 1, 3]) for x in parts]
    query = _split_heads(e, e.input(0), heads, head_size) if index else parts[0]
    scores = _masked_scores(e, query, key, head_size, None, _MULTI_HEAD_MASK)
    return [_weighted_sum(e, e.op("Softmax", scores, axis=-1), value, heads * head_size)]


def _split_heads(e: Expansion, x: gs.Tensor, heads: int, head_size: int) -> gs.Tensor:
    return e.op("Transpose", e.op("Reshape", x, [0, 0, heads, head_size]), perm=[0, 2, 1, 3])


def _scaled_scores(e: Expansion, query: gs.Tensor, key: gs.Tensor, head_size: int) -> gs.Tensor:
    scale = e.attribute("scale", 0.0) or head_size**-0.5
    scores = e.op("MatMul", query, e.op("Transpose", key, perm=[0, 1, 3, 2]))
    return scores if scale == 1 else e.op("Mul", scores, scale)


def _weighted_sum(e: Expansion, weights: gs.Tensor, value: gs.Tensor, width: int) -> gs.Tensor:
    """Return the result of attention, with its heads joined again."""
    heads = e.op("Transpose", e.op("MatMul", weights, value), perm=[0, 2, 1, 3])
    return e.op("Reshape", heads, [0, 0, width])


def _lowest(e: Expansion) -> float:
    return dtypes.limits(e.dtype)[0]


def _masked_scores(
    e: Expansion, query: gs.Tensor, key: gs.Tensor, size: int, past: gs.Tensor | None, mask_at: int
) -> gs.Tensor:
    """Return the scores for heads of this size, with the bias and the mask in input `mask_at`.

    Padding and the future get one mask, since a fused kernel takes only one.
    """
    scores = e.plus(_scaled_scores(e, query, key, size), e.optional(5))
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
        mask = e.op("Where", is_seen, 0.0 if mask is None else mask, _lowest(e))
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


def group_query(e: Expansion) -> Results:
    """Rewrite GroupQueryAttention, whose cache has a different length in each row of the batch."""
    e.require(causal=1, qk_output=0, sliding_window_cache=0, kv_cache_bit_width=0)
    e.require(k_quant_type="NONE", v_quant_type="NONE")
    heads, kv_heads = e.attribute("num_heads"), e.attribute("kv_num_heads")
    counts = (heads, kv_heads, kv_heads)
    if e.optional(1) is None:
        head_size = e.size(0, -1) // sum(counts)
        flat = e.parts(e.input(0), [count * head_size for count in counts])
    else:
        head_size, flat = e.size(0, -1) // heads, [e.input(index) for index in range(3)]
    query, key, value = (
        _split_heads(e, x, n, head_size) for x, n in zip(flat, counts, strict=True)
    )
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
        rotation = _Rotation(e, tables, positions, e.size(7, -1), is_interleaved)
        query, key = (rotation.apply(x, head_size) for x in (query, key))
    key = tokens.cached(e.optional(3), key, kv_heads, head_size)
    value = tokens.cached(e.optional(4), value, kv_heads, head_size)
    keys, values = (_repeated(e, x, heads, kv_heads, head_size) for x in (key, value))
    scores = _scaled_scores(e, query, keys, head_size)
    if softcap := e.attribute("softcap", 0.0):
        scores = e.op("Mul", e.op("Tanh", e.op("Div", scores, softcap)), softcap)
    scores = e.op("Add", e.plus(scores, tokens.fitted(e.optional(10))), tokens.mask())
    y = _weighted_sum(e, _softmax(e, scores), values, heads * head_size)
    return [tokens.zeroed_where_blind(y), key, value]


class _Tokens:
    """Where the new tokens go in the cache, and which of its slots each of them sees."""

    def __init__(self, e: Expansion) -> None:
        self._e, self._new = e, e.length(e.input(0), 1)
        total = e.op("Squeeze", e.op("Reshape", e.cast(e.input(6), dtypes.INT64), [1]))
        self.is_prompt = e.op("Equal", total, self._new)
        last = e.op("Reshape", e.cast(e.input(5), dtypes.INT64), [-1, 1, 1])
        # For each row: the tokens that count in all, and those of them that are in the past.
        ends = e.op("Add", last, 1)
        self._starts = e.op("Where", self.is_prompt, 0, e.op("Sub", ends, self._new))
        # [batch, 1, token]
        self.positions = e.op("Add", self._starts, e.count_to(self._new))
        # The padding after a short prompt sees the prompt, and no padding.
        self._newest = e.op("Min", self.positions, last)
        window = e.attribute("local_window_size", -1)
        self._before_window = e.op("Sub", self.positions, window) if window >= 0 else None
        # A past that is longer than all the tokens is a buffer, and keeps its length.
        past = e.optional(3)
        self._length = total if past is None else e.op("Max", total, e.length(past, 2))
        self._slots = e.count_to(self._length)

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

    def fitted(self, bias: gs.Tensor | None) -> gs.Tensor | None:
        """Extend a bias to one column for each slot of the cache. The mask hides the extra ones."""
        if bias is None:
            return None
        e = self._e
        columns = e.op("Min", self._slots, e.op("Sub", e.length(bias, -1), 1))
        return e.op("Gather", bias, columns, axis=-1)

    def mask(self) -> gs.Tensor:
        e = self._e
        is_seen = e.op("LessOrEqual", self._slots, e.op("Unsqueeze", self._newest, [-1]))
        if self._before_window is not None:
            is_near = e.op("Greater", self._slots, e.op("Unsqueeze", self._before_window, [-1]))
            is_seen = e.op("And", is_seen, is_near)
        return e.op("Where", is_seen, 0.0, _lowest(e))

    def zeroed_where_blind(self, y: gs.Tensor) -> gs.Tensor:
        """Zero the result for padding whose window contains no token."""
        if self._before_window is None:
            return y
        e = self._e
        sees = e.op("Transpose", e.op("Less", self._before_window, self._newest), perm=[0, 2, 1])
        return e.op("Where", sees, y, 0.0)


def _repeated(e: Expansion, x: gs.Tensor, heads: int, kv_heads: int, head_size: int) -> gs.Tensor:
    if heads == kv_heads:
        return x
    groups = e.op("Expand", e.op("Unsqueeze", x, [2]), [1, 1, heads // kv_heads, 1, 1])
    return e.op("Reshape", groups, [0, heads, -1, head_size])


def _softmax(e: Expansion, scores: gs.Tensor) -> gs.Tensor:
    """Apply Softmax. A sink is one more score for each head, whose share is dropped."""
    sink = e.optional(11)
    if e.attribute("smooth_softmax", 0) != 1 and sink is None:
        return e.op("Softmax", scores, axis=-1)
    column = e.op("Concat", e.op("Slice", e.op("Shape", scores), [0], [3]), [1], axis=0)
    sinks = e.op("Expand", 0.0 if sink is None else e.op("Reshape", sink, [-1, 1, 1]), column)
    shares = e.op("Softmax", e.op("Concat", scores, sinks, axis=-1), axis=-1)
    return e.op("Slice", shares, [0], [-1], [-1])


def rotary_embedding(e: Expansion) -> Results:
    e.require(is_packed_batching=0, scale=1.0)
    x, positions, is_flat = e.input(0), e.input(1), len(e.shape(0)) == 3
    heads, width = e.attribute("num_heads", 0), e.attribute("rotary_embedding_dim", 0)
    if not is_flat:
        head_size = e.size(0, -1)
    else:
        head_size = e.size(0, -1) // heads if width and heads else 2 * e.size(2, -1)
        x = e.op("Reshape", x, [0, 0, e.size(0, -1) // head_size, head_size])
    if len(e.shape(1)) < 2:
        steps = e.count_to(e.length(e.input(0), -2))
        positions = e.op("Unsqueeze", e.op("Add", positions, steps), [0])
    positions = e.op("Unsqueeze", positions, [2 if is_flat else 1])
    half = (width or head_size) // 2
    tables = [e.input(2), e.input(3)]
    if half < e.size(2, -1):
        tables = [e.parts(table, [half])[0] for table in tables]
    rotation = _Rotation(e, tables, positions, half, e.attribute("interleaved", 0))
    y = rotation.apply(x, head_size)
    return [e.op("Reshape", y, [0, 0, e.size(0, -1)]) if is_flat else y]


class _Rotation:
    """Rotates the first `half` pairs of each head. `positions` broadcasts to the other axes."""

    def __init__(
        self,
        e: Expansion,
        tables: list[gs.Tensor],
        positions: gs.Tensor,
        half: int,
        is_interleaved: bool,
    ) -> None:
        self._e, self._half, self._is_interleaved = e, half, is_interleaved
        rows = [e.op("Gather", table, positions) for table in tables]
        self._cos, self._sin = (self._paired(row, row) for row in rows)

    def apply(self, x: gs.Tensor, head_size: int) -> gs.Tensor:
        e, width, rest = self._e, 2 * self._half, None
        if width < head_size:
            x, rest = e.parts(x, [width, head_size - width])
        if self._is_interleaved:
            first, second = (e.op("Slice", x, [start], [width], [-1], [2]) for start in (0, 1))
        else:
            first, second = e.parts(x, [self._half] * 2)
        turned = self._paired(e.op("Neg", second), first)
        y = e.op("Add", e.op("Mul", x, self._cos), e.op("Mul", turned, self._sin))
        return y if rest is None else e.op("Concat", y, rest, axis=-1)

    def _paired(self, first: gs.Tensor, second: gs.Tensor) -> gs.Tensor:
        e = self._e
        if not self._is_interleaved:
            return e.op("Concat", first, second, axis=-1)
        pairs = e.op("Concat", *(e.op("Unsqueeze", x, [-1]) for x in (first, second)), axis=-1)
        return e.op("Reshape", pairs, [0, 0, 0, 2 * self._half])
