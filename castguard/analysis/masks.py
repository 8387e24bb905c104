"""Recognise masks by their values: large negative numbers that only switch scores off."""

import numpy as np

from castguard.base.dtypes import Array

# A mask reaches this value, and is this many times larger than all the values beside it.
_MILDEST, _GAP = -1000, 16
# No activation is this large, so such a value can only stand for infinity.
_INFINITE = 1e9
# Values within this share of each other are one constant, with small scores added to it.
_SPREAD = 0.01


def masks_in(values: Array) -> list[Array]:
    """Return a boolean array for each mask among the values, the one that covers the most first.

    There are two where a mask such as -1e9 dwarfs another such as -1e4.
    """
    lowest = values.min(initial=0)
    if not lowest <= _MILDEST:
        return []
    negative, harshest = values <= _MILDEST, values <= lowest / 2
    levels = [(negative, values[negative].max()), (harshest, lowest)]
    return [mask for mask, level in levels if np.abs(values[~mask]).max(initial=0) <= -level / _GAP]


def is_mask_constant(values: Array) -> bool:
    """Whether some values that are known to be huge are a mask's constant, and not activations."""
    least, most = float(values.min()), float(values.max())
    is_one_number = values.size > 1 and most - least <= _SPREAD * abs(least)
    return most <= -_INFINITE or (is_one_number and (most < 0 or least >= _INFINITE))
