"""Rotary position embeddings, from tables of cosines and sines."""

import onnx_graphsurgeon as gs

from castguard.transforms.unfuse.expansion import Expansion, Results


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
    rotation = Rotation(e, tables, positions, half, e.attribute("interleaved", 0))
    y = rotation.apply(x, head_size)
    return [e.op("Reshape", y, [0, 0, e.size(0, -1)]) if is_flat else y]


class Rotation:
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
