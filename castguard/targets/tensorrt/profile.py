"""Optimization profiles: the user's shapes, completed from the data and a decoder's lengths."""

import fnmatch
import itertools
import math
import operator
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import reduce
from types import MappingProxyType
from typing import Any

import numpy as np
import onnx_graphsurgeon as gs

from castguard.base.declare import flag_of
from castguard.base.errors import InputError, suggest
from castguard.base.options import SHAPE_OPTIONS, Options
from castguard.data import fit
from castguard.data.fit import Shape, dims_text, is_dynamic
from castguard.data.rollout import Decoder, Role, find_decoder
from castguard.graph import ir
from castguard.runtime.batching import Feed
from castguard.targets.tensorrt.shapes import Dims, Profile, ShapeRange

# What is given for one axis: its least, usual and greatest size.
_Ends = Sequence[int | None]

_ONE, _NONE = (1, 1, 1), (0, 0, 0)


def profile_of(feeds: Iterable[Feed]) -> Profile:
    """Return the profile that spans these feeds, with their commonest shapes as opt.

    Of equally common ones it takes the median, since a warm-up call is often the longest.
    """
    points: dict[str, list[Profile]] = defaultdict(list)
    for feed in feeds:
        point = Profile({}, {})
        for name, array in feed.items():
            if isinstance(array, np.ndarray):
                point.shapes[name] = ShapeRange.only(array.shape)
                if fit.may_be_a_shape(array.dtype, array.shape):
                    point.values[name] = ShapeRange.only(tuple(array.ravel().tolist()))
        points[str(point.shapes)].append(point)
    most = max(map(len, points.values()), default=0)
    commonest = [alike[0] for alike in points.values() if len(alike) == most]
    commonest.sort(key=lambda point: sum(math.prod(span.opt) for span in point.shapes.values()))
    usual = commonest[(len(commonest) - 1) // 2] if commonest else Profile({}, {})
    return reduce(Profile.joined, itertools.chain(*points.values()), usual)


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
                if is_a_name(symbol) and sizes.setdefault(symbol, size) != size:
                    cause = f"the axis {symbol!r} is given as both {sizes[symbol]} and {size}"
                    raise InputError(cause, "Give it one size in all inputs.")

    def span(name: str, shape: Shape, ends: list[Dims | None], data: Sequence[Dims]) -> ShapeRange:
        axes = []
        for axis, size in enumerate(shape):
            pairs = zip(ends, by_symbol, strict=True)
            sizes = [end[axis] if end else named.get(size) for end, named in pairs]
            usual = [end[axis] for end in data] if is_dynamic(size) else []
            usual = usual or ([] if (stated := fit.stated_size(size)) is None else [stated] * 3)
            axes.append(settled.get((name, axis)) or complete_axis(name, axis, sizes, usual))
        return ShapeRange(*(tuple(sizes[end] for sizes in axes) for end in range(3)))

    profile = Profile({}, dict(seen.values))
    for tensor in inputs:
        name, declared = tensor.name, tensor.shape
        ends, data = [end.get(name) for end in given], seen.shapes.get(name, ())
        if ir.container_type_of(tensor) is not None:
            raise InputError(f"the input {name!r} is not a tensor", "Export it with plain tensors.")
        if any(ends) and fit.is_given_by_value(tensor, next(filter(None, ends))):
            free = [None] * math.prod(map(int, filter(None, declared or ())))
            profile.values[name] = span(name, free, ends, seen.values.get(name, ()))
            ends = [None] * 3
        if declared is None:
            ranks = {len(dims) for dims in (*ends, *data) if dims is not None}
            if len(ranks) != 1:
                raise InputError(
                    f"the shapes and the data give {name!r} no single rank, and nor does the model",
                    "Give it one rank in --shape, or in each of --minShapes and --maxShapes.",
                )
            declared = [None] * ranks.pop()
        profile.shapes[name] = span(name, declared, ends, data)
    return profile


def inputs_matching(pattern: str, names: Sequence[str]) -> list[str]:
    """Return the names that `pattern` matches whole: exactly, with trtexec's `*`, or as a regex."""
    if pattern in names:
        return [pattern]
    found = [name for name in names if fnmatch.fnmatchcase(name, pattern)]
    with suppress(re.error):
        return found or [name for name in names if re.fullmatch(pattern, name)]
    return []


def abbreviated(spans: Mapping[str, ShapeRange], names: Sequence[str]) -> dict[str, ShapeRange]:
    """Replace a layer's number by `*` wherever all the `names` that this matches share a range."""
    short = {}
    for name, span in spans.items():
        pattern = re.sub(r"\d+", "*", name, count=1)
        alike = [spans.get(other) == span for other in inputs_matching(pattern, names)]
        short[pattern if len(alike) > 2 and all(alike) else name] = span
    return short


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
            if declared is None or fit.is_given_by_value(tensors[name], dims):
                continue
            if len(dims) != len(declared) or not (option == "shape" or fit.fits(dims, declared)):
                given = f"{flag_of(option)} gives {name!r} {dims_text(dims)}"
                cause = f"{given}, but it is {dims_text(declared)}"
                raise InputError(cause, "Keep its rank. Only --shape overrides a fixed size.")
    ends = (options.min_shapes, options.opt_shapes, options.max_shapes)
    return [{n: tuple(dims) for n, dims in {**options.shape, **end}.items()} for end in ends]


def given_inputs(options: Options) -> set[str]:
    """Return the inputs that any shape option names."""
    return {name for option in SHAPE_OPTIONS for name in getattr(options, option)}


def is_a_name(size: int | str | None) -> bool:
    """Whether an axis has a real name, and not a placeholder that unrelated axes share."""
    return isinstance(size, str) and size not in ("", "?", "-1", "None")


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


def resolve_profiles(graph: gs.Graph, options: Options, seen: Profile) -> list[Profile]:
    """Return one profile, or for a decoder with `max_length` one each for prompt and steps."""
    if (decoder := find_decoder(graph, options.state)) is not None:
        return _Lengths(decoder, graph.inputs, options, seen).profiles()
    if options.max_length is not None:
        raise InputError(
            "--max-length is for a decoder that takes input_ids, and gives logits and a KV cache",
            "Give --minShapes and --maxShapes for this model.",
        )
    return [resolve_profile(graph.inputs, options, seen)]


class _Lengths:
    """Builds a decoder's profiles. A size given for one axis applies to all with its role.

    The lengths must add up at each end, or TensorRT refuses the profile.
    """

    def __init__(
        self, decoder: Decoder, inputs: Sequence[gs.Tensor], options: Options, seen: Profile
    ) -> None:
        self._decoder, self._inputs, self._options, self._seen = decoder, inputs, options, seen
        self._ends = given_ends(inputs, options)
        shapes = {tensor.name: tensor.shape or () for tensor in inputs}
        self._free = {(n, axis) for n, axis in decoder.roles if is_dynamic(shapes[n][axis])}
        self._sizes = {(name, axis): shapes[name][axis] for name, axis in decoder.roles}
        # One half of an encoder-decoder's export needs caches that only the other half fills.
        is_second_half = not decoder.encoder_caches and any(
            len(shapes[name]) > 3 for name, _ in decoder.axes("encoder")
        )
        self._takes_a_prompt = (decoder.tokens, 1) in self._free and not is_second_half

    def profiles(self) -> list[Profile]:
        if (most := self._options.max_length) is None:
            return [self._spanning_the_data()]
        decoder, profiles = self._decoder, []
        is_fixed = (decoder.tokens, 1) not in self._free
        if self._takes_a_prompt:
            # A merged export may be given a placeholder for a cache, which it does not read.
            # TensorRT-RTX 1.7 also fails to build its If where the cache is always empty.
            past: Dims = (0, 0, 1) if decoder.branch else _NONE
            new = self._range("new", (1, max(most // 2, 1), most))
            profiles.append(self._profile(new, past, new))
        if decoder.caches:
            # A model that takes one token at a time reads its prompt in steps too.
            past = self._range("past", (0 if is_fixed else 1, most // 2, most - 1))
            profiles.append(self._profile(_ONE, past, _added(_ONE, past)))
        return profiles or [self._spanning_the_data()]

    def _spanning_the_data(self) -> Profile:
        """Return a profile from one token and no cache up to the data's longest of each."""
        new, past = self._data("new"), self._data("past")
        if self._decoder.caches and new and past:
            least = 0 if self._takes_a_prompt else min(past[0], 1)
            new, past = (1, 1, new[2]), (least, (past[2] + 1) // 2, past[2])
        if (tokens := (self._decoder.tokens, 1)) in self._free:
            new = self._range("new", new if self._takes_a_prompt else new or _ONE)
        else:
            new = (int(self._sizes[tokens] or 1),) * 3
        totals = self._given("total")
        if not self._decoder.caches:
            return self._profile(new, _NONE, new)
        left = [None if t is None else max(t - n, 0) for t, n in zip(totals, new, strict=True)]
        given = self._given("past")
        past = self._range("past", past, left if given == [None] * 3 else given)
        total = tuple(t or added for t, added in zip(totals, _added(new, past), strict=True))
        return self._profile(new, past, total)

    def _profile(self, new: Dims, past: Dims, total: Dims) -> Profile:
        decoder = self._decoder
        sizes: dict[Role, Dims] = {"new": new, "past": past, "total": total}
        if decoder.axes("batch"):
            sizes["batch"] = self._range("batch", self._data("batch") or _ONE)
        if decoder.axes("encoder"):
            sizes["encoder"] = self._range("encoder", self._data("encoder"))
        settled = {place: sizes[decoder.roles[place]] for place in self._free}
        # The encoder's caches start empty, unless an axis's name ties them to another input.
        caches = () if past[0] else decoder.encoder_caches.values()
        empty = {(name, axis) for name, axis in decoder.axes("encoder") if name in caches}
        tied = {symbol for place, symbol in self._sizes.items() if place not in empty}
        for place in empty:
            if not isinstance(symbol := self._sizes[place], str) or symbol not in tied:
                settled[place] = (0, *settled[place][1:])
        profile = resolve_profile(self._inputs, self._options, self._seen, settled)
        held = {"past": past, "total": total, "last": tuple(size - 1 for size in total)}
        for name, kind in decoder.lengths.items():
            if len(profile.shapes[name].max) <= 1:
                count = max(profile.shapes[name].max, default=1)
                profile.values[name] = ShapeRange(*((size,) * count for size in held[kind]))
        return profile

    def _range(self, role: Role, data: Dims, given: _Ends = ()) -> Dims:
        name, axis = self._decoder.axes(role)[0]
        return complete_axis(name, axis, given or self._given(role), data)

    def _given(self, role: Role) -> list[int | None]:
        places = self._decoder.axes(role)
        return [
            max((end[name][axis] for name, axis in places if name in end), default=None)
            for end in self._ends
        ]

    def _data(self, role: Role) -> Dims:
        shapes, places = self._seen.shapes, self._decoder.axes(role)
        spans = [[end[axis] for end in shapes[name]] for name, axis in places if name in shapes]
        sizes = tuple(map(max, zip(*spans, strict=True)))
        # The encoder's caches are empty before the first step, which is no size to tune for.
        return tuple(size or sizes[2] for size in sizes) if role == "encoder" else sizes


def _added(first: Dims, second: Dims) -> Dims:
    return tuple(map(operator.add, first, second))
