"""Formulas for the multiplications and additions that one run of a heavy op did."""

from collections.abc import Callable, Mapping, Sequence
from math import prod
from typing import Any, NamedTuple

Shape = tuple[int, ...]


class Call(NamedTuple):
    attrs: Mapping[str, Any]
    # The values, with None for an input that is left out.
    inputs: Sequence[Any]
    output: Shape

    def shape(self, index: int) -> Shape:
        """Return an input's shape, or () if it is left out."""
        return getattr(self.inputs[index], "shape", ()) if index < len(self.inputs) else ()


Formula = Callable[[Call], int]


def matmul(call: Call) -> int:
    return 2 * prod(call.output) * call.shape(0)[-2 if call.attrs.get("transA") else -1]


def conv(call: Call) -> int:
    return 2 * prod(call.output) * prod(call.shape(1)[1:])


def conv_transpose(call: Call) -> int:
    return 2 * prod(call.shape(0)) * prod(call.shape(1)[1:])


def recurrent(call: Call) -> int:
    return 2 * prod(call.shape(0)[:2]) * (prod(call.shape(1)) + prod(call.shape(2)))


def einsum(call: Call) -> int:
    sizes: dict[str, int] = {}
    for index, term in enumerate(call.attrs["equation"].replace(" ", "").split("->")[0].split(",")):
        shape, (before, _, after) = call.shape(index), term.partition("...")
        end = len(shape) - len(after)
        named = [*zip(before, shape, strict=False), *zip(after, shape[end:], strict=True)]
        for label, size in (*named, ("...", prod(shape[len(before) : end]))):
            sizes[label] = max(sizes.get(label, 0), size)
    return 2 * prod(sizes.values())


def attention(call: Call) -> int:
    return 2 * (prod(call.shape(0)) + prod(call.output)) * call.shape(1)[-2]


def projected_attention(call: Call) -> int:
    """Count the projection to queries, keys and values, and then the attention."""
    source = call.shape(0)
    return 2 * prod(source) * call.shape(1)[-1] + 4 * prod(call.output) * source[1]


def multi_head_attention(call: Call) -> int:
    query, key, past = call.shape(0), call.shape(1) or call.shape(0), call.shape(6)
    # With five axes, the query packs the keys and values too. With four, a key's heads come first.
    queries = prod(query) // 3 if len(query) == 5 else prod(query)
    keys = key[2] if len(key) == 4 else key[1]
    if past:
        # A cache that is updated in place is longer than the part in use.
        is_in_place = len(call.inputs) > 8 and call.inputs[8] is not None
        keys += call.inputs[8].item() if is_in_place else past[2]
    return 2 * (queries + prod(call.output)) * keys


def group_query_attention(call: Call) -> int:
    """Count scores and weighted sums over all keys; input 6 is total_sequence_length."""
    return 4 * prod(call.output) * int(call.inputs[6].item())
