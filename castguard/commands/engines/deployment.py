"""The optimization profile that a model ships with, and the warnings about it."""

from collections.abc import Iterator, Mapping, Sequence
from functools import reduce
from pathlib import Path

import onnx_graphsurgeon as gs

from castguard.analysis.growth import faults_of_growth
from castguard.base.formats.report import Check
from castguard.base.options import SHAPE_OPTIONS, Options
from castguard.commands.engines.commands import commands_for
from castguard.data.fit import is_dynamic
from castguard.runtime.batching import Feed
from castguard.targets.base import Target
from castguard.targets.tensorrt.decoder_profiles import resolve_profiles
from castguard.targets.tensorrt.profile import (
    Profile,
    ShapeRange,
    beyond_the_data,
    pinned_axes,
    profile_of,
)
from castguard.transforms.guards import Guards
from castguard.verify.reference import Reference

_MOST_FAULTS = 3
# By default, an engine takes a batch of all the rows of the data, up to this many.
_LARGEST_DEFAULT_BATCH = 32


class DeploymentProfile:
    def __init__(self, graph: gs.Graph, target: Target, reference: Reference | None) -> None:
        self._graph, self._target, options = graph, target, target.options
        self._eval_sets = reference.eval_sets if reference else []
        self._split = _split_inputs(reference, options) if reference else {}
        batches = {
            name: (1, min(rows, _LARGEST_DEFAULT_BATCH)) for name, rows in self._split.items()
        }
        self._seen = profile_of(self._feeds())
        # A decoder may have two: for the prompt, and for the steps after it.
        self.profiles = resolve_profiles(graph, options, _with_batches(self._seen, batches))
        # The union of their ranges.
        self.profile = reduce(Profile.joined, self.profiles)

    def _feeds(self) -> Iterator[Feed]:
        return (feed for eval_set in self._eval_sets for feed in eval_set.feeds())

    @property
    def takes_the_data(self) -> bool:
        points = (profile_of([feed]) for feed in self._feeds())
        return all(any(each.takes(point) for each in self.profiles) for point in points)

    def commands(
        self, model: Path, original: Path, budget: float, checks: Sequence[Check]
    ) -> dict[str, str]:
        """Return the shell lines by tool. They pin the shape if a builder refused the range."""
        is_refused = any(check.profile_warning for check in checks)
        profiles = [self.profiles[-1].pinned()] if is_refused else self.profiles
        return commands_for(self._graph, model, original, profiles, self._target, budget)

    def warnings(self, guards: Guards) -> Iterator[str]:
        options, profile = self._target.options, self.profile
        if self._target.needs_static_shapes or not (
            options.build or options.max_length or any(getattr(options, o) for o in SHAPE_OPTIONS)
        ):
            return
        yield from pinned_axes(self._graph.inputs, profile)
        # Rows that proved independent stand for a batch of any size.
        spans = {name: profile.shapes[name] for name in self._split}
        batches = {name: (span.min[0], span.max[0]) for name, span in spans.items()}
        yield from beyond_the_data(profile, _with_batches(self._seen, batches))
        # The last profile reaches furthest, and unlike their union its lengths add up.
        largest = {name: span.max for name, span in self.profiles[-1].shapes.items()}
        known_good = {name: span.min for name, span in profile.shapes.items()}
        known_good |= {name: span.max for name, span in self._seen.shapes.items()}
        # Guards would hide what a larger shape does.
        faults = list(faults_of_growth(guards.stripped(self._graph), largest, known_good).items())
        for name, fault in faults[:_MOST_FAULTS]:
            yield (
                f"At the profile's largest shapes, {name!r} {fault}. "
                "Lower --maxShapes, or calibrate with such shapes."
            )
        if len(faults) > _MOST_FAULTS:
            yield f"Those shapes put {len(faults) - _MOST_FAULTS} more nodes at risk."


def _split_inputs(reference: Reference, options: Options) -> dict[str, int]:
    """Return the number of rows of each input whose data castguard split into single rows."""
    layout, _ = reference.samples.places[0]
    return {
        tensor.name: layout.count
        for tensor in reference.samples.inputs
        if options.batch_size is None
        and layout.on_batch_axis.get(tensor.name) == 1
        and is_dynamic(tensor.shape[0] if tensor.shape else None)
    }


def _with_batches(profile: Profile, batches: Mapping[str, tuple[int, int]]) -> Profile:
    shapes = dict(profile.shapes)
    for name, (least, most) in batches.items():
        ends = zip((least, least, most), shapes[name], strict=True)
        shapes[name] = ShapeRange(*((batch, *dims[1:]) for batch, dims in ends))
    return Profile(shapes, profile.values)
