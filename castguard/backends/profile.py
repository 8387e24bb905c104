"""Optimization profiles, taken from the data."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from castguard.data.batching import Feed

# A shape tensor has one element for each dimension of some tensor, and TensorRT allows eight.
_MOST_SHAPE_ELEMENTS = 8


class Span(NamedTuple):
    least: tuple[int, ...]
    usual: tuple[int, ...]
    most: tuple[int, ...]


class Profile(NamedTuple):
    """`values` is for the inputs that TensorRT may find to be shapes themselves."""

    shapes: dict[str, Span]
    values: dict[str, Span]


def profile_of(feeds: Iterable[Feed]) -> Profile:
    """The usual shapes are the first feed's, so that they agree with each other."""
    profile = Profile({}, {})
    for feed in feeds:
        for name, array in feed.items():
            _widen(profile.shapes, name, array.shape)
            if array.dtype.kind == "i" and array.ndim <= 1 and array.size <= _MOST_SHAPE_ELEMENTS:
                _widen(profile.values, name, tuple(np.ravel(array).tolist()))
    return profile


def _widen(spans: dict[str, Span], name: str, seen: tuple[int, ...]) -> None:
    least, usual, most = spans.get(name, Span(seen, seen, seen))
    if len(seen) == len(usual):
        spans[name] = Span(tuple(map(min, least, seen)), usual, tuple(map(max, most, seen)))
