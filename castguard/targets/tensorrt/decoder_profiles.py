"""Profiles for a decoder, whose lengths must add up at each end for TensorRT to take them."""

import operator
from collections.abc import Sequence

import onnx_graphsurgeon as gs

from castguard.base.errors import InputError
from castguard.base.options import DEFAULTS, Options
from castguard.data.fit import is_dynamic
from castguard.data.rollout import Decoder, Role, find_decoder
from castguard.targets.tensorrt.profile import (
    Dims,
    Profile,
    ShapeRange,
    complete_axis,
    given_ends,
    resolve_profile,
)

_ONE, _NONE = (1, 1, 1), (0, 0, 0)


def resolve_profiles(graph: gs.Graph, options: Options, seen: Profile) -> list[Profile]:
    """Return one profile, or for a decoder with `max_length` one each for prompt and steps."""
    if (decoder := find_decoder(graph, options.state)) is not None:
        return _Lengths(decoder, graph.inputs, options, seen).profiles()
    if options.max_length is not None:
        raise InputError(
            "--max-length is for a decoder that takes input_ids, and gives logits and present.*",
            "Give --minShapes and --maxShapes for this model.",
        )
    return [resolve_profile(graph.inputs, options, seen)]


def fitted_to_data(profiles: list[Profile], graph: gs.Graph, seen: Profile) -> list[Profile]:
    """Widen a single profile, or add one to several, so that the engine takes all the data."""
    if len(profiles) == 1:
        return [profiles[0].joined(seen)]
    return [*profiles, *resolve_profiles(graph, DEFAULTS, seen)]


class _Lengths:
    """Builds a decoder's profiles. A size given for one axis applies to all with its role."""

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
            name.startswith("past") for name, _ in decoder.axes("encoder")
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

    def _range(self, role: Role, data: Dims, given: Sequence[int | None] = ()) -> Dims:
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
