"""GroupQueryAttention, whose cache holds a different number of tokens in each row of the batch."""

import onnx_graphsurgeon as gs

from castguard.base import dtypes
from castguard.transforms.unfuse.attention import lowest, scaled_scores, split_heads, weighted_sum
from castguard.transforms.unfuse.expansion import Expansion, Results
from castguard.transforms.unfuse.rotary import Rotation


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
    query, key, value = (split_heads(e, x, n, head_size) for x, n in zip(flat, counts, strict=True))
    tokens = _Tokens(e)
    is_interleaved, tables = e.attribute("rotary_interleaved", 0), [e.optional(7), e.optional(8)]
    given = e.optional(9)
    if e.attribute("do_rotary", 0):
        positions = tokens.positions if given is None else e.op("Unsqueeze", given, [1])
        if given is not None:
            # A prompt counts on from the first that is given.
            first = e.op("Gather", e.op("Reshape", given, [-1]), 0)
            offset = e.op("Sub", e.op("Add", first, tokens.positions), positions)
            positions = e.plus(positions, e.op("Where", tokens.is_prompt, offset, 0))
        rotation = Rotation(e, list(filter(None, tables)), positions, e.size(7, -1), is_interleaved)
        query, key = (rotation.apply(x, head_size) for x in (query, key))
    key = tokens.cached(e.optional(3), key, kv_heads, head_size)
    value = tokens.cached(e.optional(4), value, kv_heads, head_size)
    keys, values = (_repeated(e, x, heads, kv_heads, head_size) for x in (key, value))
    scores = scaled_scores(e, query, keys, head_size)
    if softcap := e.attribute("softcap", 0.0):
        scores = e.op("Mul", e.op("Tanh", e.op("Div", scores, softcap)), softcap)
    scores = e.op("Add", e.plus(scores, tokens.fitted(e.optional(10))), tokens.mask())
    y = weighted_sum(e, _softmax(e, scores), values, heads * head_size)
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
        return e.op("Where", is_seen, 0.0, lowest(e))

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
