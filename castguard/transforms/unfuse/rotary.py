"""Rotary embeddings."""

from collections.abc import Iterable, Iterator

import onnx_graphsurgeon as gs

from castguard.transforms.unfuse.expansion import Expansion, Inexact, Results


def with_positions(e: Expansion) -> Results:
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


def with_angles(e: Expansion) -> Results:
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
    (y,) = rotated(e, [x], size, angles, half, e.attribute("interleaved", 0))
    return [e.op("Reshape", y, [0, 0, width]) if is_flat else y]


def rotated(
    e: Expansion,
    tensors: Iterable[gs.Tensor],
    size: int,
    angles: Iterable[gs.Tensor],
    half: int,
    is_interleaved: bool,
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
