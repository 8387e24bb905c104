"""The profile that a model is to ship with, and what speaks against it."""

from collections.abc import Iterator

import onnx_graphsurgeon as gs

from castguard.analysis.growth import faults_of_growth
from castguard.backends.profile import (
    Profile,
    beyond_the_data,
    pinned_axes,
    profile_of,
    resolve_profile,
)
from castguard.guards.guards import Guards
from castguard.options import SHAPE_OPTIONS, Options
from castguard.pipeline.reference import Reference

_MOST_FAULTS = 3


class Shipping:
    def __init__(self, graph: gs.Graph, options: Options, reference: Reference | None) -> None:
        self._graph, self._options = graph, options
        suites = reference.suites if reference else []
        self._seen = profile_of(feed for suite in suites for feed in suite.feeds())
        self.profile: Profile = resolve_profile(graph.inputs, options, self._seen)

    @property
    def takes_the_data(self) -> bool:
        return self.profile.joined(self._seen) == self.profile

    def warnings(self, guards: Guards) -> Iterator[str]:
        options, profile = self._options, self.profile
        if options.for_dla or not (
            options.build or any(getattr(options, o) for o in SHAPE_OPTIONS)
        ):
            return
        yield from pinned_axes(self._graph.inputs, profile)
        yield from beyond_the_data(profile, self._seen)
        largest = {name: span.most for name, span in profile.shapes.items()}
        known_good = {name: span.least for name, span in profile.shapes.items()}
        known_good |= {name: span.most for name, span in self._seen.shapes.items()}
        # Guards would hide what a larger shape does.
        faults = list(faults_of_growth(guards.stripped(self._graph), largest, known_good).items())
        for name, fault in faults[:_MOST_FAULTS]:
            yield (
                f"At the profile's largest shapes, {name!r} {fault}. "
                "Lower --maxShapes, or calibrate with such shapes."
            )
        if len(faults) > _MOST_FAULTS:
            yield f"Those shapes put {len(faults) - _MOST_FAULTS} more nodes at risk."
