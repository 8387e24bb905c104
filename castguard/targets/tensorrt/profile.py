"""Optimization profiles: the user's shapes, completed from the data."""

import fnmatch
import math
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from types import MappingProxyType
from typing import Any, NamedTuple

import numpy as np
import onnx_graphsurgeon as gs

from castguard.base import dtypes
from castguard.base.declare import flag_of
from castguard.base.errors import InputError, suggest
from castguard.base.options import SHAPE_OPTIONS, Options
from castguard.base.text import listed
from castguard.data.fit import dims_text, fits, is_dynamic
from castguard.graph import ir
from castguard.runtime.batching import Feed

# TensorRT's limit. A Pad of five axes already takes ten.
_MOST_SHAPE_ELEMENTS = 64

Dims = tuple[int, ...]
# What is given for one axis: its least, usual and greatest size.
_Ends = Sequence[int | None]


class ShapeRange(NamedTuple):
    min: Dims
    opt: Dims
    max: Dims

    @classmethod
    def only(cls, dims: Dims) -> "ShapeRange":
        return cls(dims, dims, dims)

    def joined(self, other: "ShapeRange") -> "ShapeRange":
        if len(other.opt) != len(self.opt):
            return self
        low, high = map(min, self.min, other.min), map(max, self.max, other.max)
        return ShapeRange(tuple(low), self.opt, tuple(high))


class Profile(NamedTuple):
    """An optimization profile. `values` is for the inputs that may be shape tensors."""

    shapes: dict[str, ShapeRange]
    values: dict[str, ShapeRange]

    def joined(self, other: "Profile") -> "Profile":
        shapes, values = (
            theirs | {name: span.joined(theirs.get(name, span)) for name, span in ours.items()}
            for ours, theirs in zip(self, other, strict=True)
        )
        return Profile(shapes, values)

    def takes(self, other: "Profile") -> bool:
        return self.joined(other) == self

    def pinned(self) -> "Profile":
        """Return the profile that takes only the opt shapes."""
        return Profile(*({n: ShapeRange.only(s.opt) for n, s in part.items()} for part in self))


def profile_of(feeds: Iterable[Feed]) -> Profile:
    """Return the profile that spans these feeds. Its opt shapes are the first feed's."""
    profile = Profile({}, {})
    for feed in feeds:
        point = Profile({}, {})
        for name, array in feed.items():
            if isinstance(array, np.ndarray):
                point.shapes[name] = ShapeRange.only(array.shape)
                if _may_be_a_shape(array.dtype, array.shape):
                    point.values[name] = ShapeRange.only(tuple(array.ravel().tolist()))
        profile = profile.joined(point)
    return profile


def resolve_profile(
    inputs: Sequence[gs.Tensor],
    options: Options,
    seen: Profile,
    settled: Mapping[tuple[str, int], Dims] = MappingProxyType({}),
) -> Profile:
    """Complete the user's shapes from the data. A given size applies to all axes of its name.

    `settled` has the least, usual and greatest size of the axes that are decided already.
    """
    given = given_ends(inputs, options)
    by_symbol: list[dict[object, int]] = [{}, {}, {}]
    for tensor in inputs:
        for sizes, end in zip(by_symbol, given, strict=True):
            for symbol, size in zip(tensor.shape or (), end.get(tensor.name, ()), strict=False):
                if _is_a_name(symbol) and sizes.setdefault(symbol, size) != size:
                    cause = f"the axis {symbol!r} is given as both {sizes[symbol]} and {size}"
                    raise InputError(cause, "Give it one size in all inputs.")
    profile = Profile({}, dict(seen.values))
    for tensor in inputs:
        name, ends = tensor.name, [end.get(tensor.name) for end in given]
        if any(ends) and _is_given_by_value(tensor, next(filter(None, ends))):
            free = [None] * math.prod(map(int, filter(None, tensor.shape or ())))
            profile.values[name] = _span(name, free, ends, by_symbol, seen.values, {})
            ends = [None] * 3
        declared = tensor.shape
        if ir.container_type_of(tensor) is not None:
            raise InputError(f"the input {name!r} is not a tensor", "Export it with plain tensors.")
        if declared is None:
            ranks = {len(dims) for dims in (*ends, *seen.shapes.get(name, ())) if dims is not None}
            if len(ranks) != 1:
                raise InputError(
                    f"the shapes and the data give {name!r} no single rank, and nor does the model",
                    "Give it one rank in --shape, or in each of --minShapes and --maxShapes.",
                )
            declared = [None] * ranks.pop()
        profile.shapes[name] = _span(name, declared, ends, by_symbol, seen.shapes, settled)
    return profile


def inputs_matching(pattern: str, names: Sequence[str]) -> list[str]:
    """Return the names that `pattern` matches whole: exactly, with trtexec's `*`, or as a regex."""
    if pattern in names:
        return [pattern]
    found = [name for name in names if fnmatch.fnmatchcase(name, pattern)]
    with suppress(re.error):
        return found or [name for name in names if re.fullmatch(pattern, name)]
    return []


def with_shapes_spelled_out(inputs: Sequence[gs.Tensor], options: Options) -> Options:
    """Replace the patterns in the shape options by names. Raises InputError on a misfit.

    An input's own name outranks a pattern, and a later pattern an earlier one.
    """
    names = [tensor.name for tensor in inputs]
    spelled: dict[str, Any] = {}
    for option in SHAPE_OPTIONS:
        given = sorted(getattr(options, option).items(), key=lambda item: item[0] in names)
        spelled[option] = {
            name: dims
            for pattern, dims in given
            for name in inputs_matching(pattern, names) or [pattern]
        }
    given_ends(inputs, options := replace(options, **spelled))
    return options


def abbreviated(spans: Mapping[str, ShapeRange], names: Sequence[str]) -> dict[str, ShapeRange]:
    """Replace a layer's number by `*` wherever all the `names` that this matches share a range."""
    short = {}
    for name, span in spans.items():
        pattern = re.sub(r"\d+", "*", name, count=1)
        alike = [spans.get(other) == span for other in inputs_matching(pattern, names)]
        short[pattern if len(alike) > 2 and all(alike) else name] = span
    return short


def given_ends(inputs: Sequence[gs.Tensor], options: Options) -> list[dict[str, Dims]]:
    """Return the min, opt and max shapes that the user gave. Raises InputError on a misfit."""
    tensors = {tensor.name: tensor for tensor in inputs}
    for option in SHAPE_OPTIONS:
        for name, dims in getattr(options, option).items():
            if name not in tensors:
                cause = f"{flag_of(option)} names {name!r}, which is not an input"
                raise InputError(cause, suggest(name, tensors))
            if option != "shape" and name in options.shape:
                raise InputError(f"--shape and {flag_of(option)} both give {name!r}", "Keep one.")
            declared = tensors[name].shape
            if declared is not None and not (
                fits(dims, declared) or _is_given_by_value(tensors[name], dims)
            ):
                given = f"{flag_of(option)} gives {name!r} {dims_text(dims)}"
                cause = f"{given}, but it is {dims_text(declared)}"
                raise InputError(cause, "Change only the free dimensions.")
    ends = (options.min_shapes, options.opt_shapes, options.max_shapes)
    return [{n: tuple(dims) for n, dims in {**options.shape, **end}.items()} for end in ends]


def pinned_axes(inputs: Sequence[gs.Tensor], profile: Profile) -> Iterator[str]:
    """Yield a warning if the profile gives a free axis only one size."""
    pinned = {
        str(size) if _is_a_name(size) else f"{tensor.name}[{axis}]": span.max[axis]
        for tensor in inputs
        for span in [profile.shapes[tensor.name]]
        for axis, size in enumerate(tensor.shape or ())
        if is_dynamic(size) and span.min[axis] == span.max[axis]
    }
    if pinned:
        yield (
            f"The profile pins {listed(f'{axis}={size}' for axis, size in pinned.items())}, which "
            "the model leaves free. An engine takes no other size: give --minShapes and "
            "--maxShapes for a range."
        )


def beyond_the_data(profile: Profile, seen: Profile) -> Iterator[str]:
    """Yield warnings where the profile reaches past the data, or leaves some of it out."""
    larger, outside = [], []
    spans = [
        (n, ours[n], data)
        for ours, theirs in zip(profile, seen, strict=True)
        for n, data in theirs.items()
    ]
    for name, span, data in spans:
        pairs = enumerate(zip(span.max, data.max, strict=False))
        if beyond := [(axis, longest) for axis, (most, longest) in pairs if most > longest]:
            axis, longest = beyond[-1]
            larger.append(
                f"The profile lets {name!r} reach {dims_text(span.max)}, but the data stops at "
                f"{longest} on axis {axis}. Errors beyond that are unchecked."
            )
        if span.joined(data) != span:
            sizes = " to ".join(dict.fromkeys(map(dims_text, (data.min, data.max))))
            outside.append(f"The data gives {name!r} {sizes}, which lies outside the profile.")
    # Inputs mostly share their axes, so the first of each kind speaks for the others.
    yield from (*larger[:1], *outside[:1])


def _is_a_name(size: int | str | None) -> bool:
    """Whether an axis has a real name, and not a placeholder that unrelated axes share."""
    return isinstance(size, str) and size not in ("", "?", "-1", "None")


def _may_be_a_shape(dtype: dtypes.DType | None, shape: Sequence[int | str | None]) -> bool:
    is_short = all(isinstance(size, int) and 0 <= size <= _MOST_SHAPE_ELEMENTS for size in shape)
    return dtype in {dtypes.INT32, dtypes.INT64} and len(shape) <= 1 and is_short


def _is_given_by_value(tensor: gs.Tensor, dims: Sequence[int]) -> bool:
    """Whether `dims` are a shape tensor's values and not its shape, as in trtexec."""
    shape = tensor.shape
    return (
        shape is not None
        and _may_be_a_shape(tensor.dtype, shape)
        and len(dims) == (shape[0] if shape else 1)
    )


def _span(
    name: str,
    declared: Sequence[int | str | None],
    ends: Sequence[Dims | None],
    by_symbol: Sequence[Mapping[object, int]],
    seen: Mapping[str, ShapeRange],
    settled: Mapping[tuple[str, int], Dims],
) -> ShapeRange:
    axes, span = [], seen.get(name, ())
    for axis, size in enumerate(declared):
        pairs = zip(ends, by_symbol, strict=True)
        given = [end[axis] if end else sizes.get(size) for end, sizes in pairs]
        data = [end[axis] for end in span] if is_dynamic(size) else [int(size or 0)] * 3
        axes.append(settled.get((name, axis)) or complete_axis(name, axis, given, data))
    return ShapeRange(*(tuple(sizes[end] for sizes in axes) for end in range(3)))


def complete_axis(name: str, axis: int, given: _Ends, data: Sequence[int]) -> Dims:
    """Return an axis's min, opt and max size: those given, and otherwise the data's."""
    known = [size for size in given if size is not None]
    if not known and not data:
        raise InputError(
            f"nothing gives a size to axis {axis} of the input {name!r}",
            "Give --calib, --shape, or --minShapes and --maxShapes.",
        )
    if known != sorted(known):
        cause = f"axis {axis} of {name!r} is given as {', '.join(map(str, known))}"
        raise InputError(cause, "Order its sizes as least <= usual <= greatest.")
    low, opt, high = given
    # As in trtexec, the usual shape alone is the only one.
    sizes = known if low is high is None and known else [*known, *data]
    low, high = min(sizes) if low is None else low, max(sizes) if high is None else high
    if opt is None:
        opt = min(max(data[1], low), high) if data else high
    return low, opt, high
