"""Decide which sites give up some speed first: those with the most noise for their time."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from castguard.planning.quantize.placement import Methods, Site
from castguard.planning.quantize.trials import HeldOutTrials

# Sites are compared on so many noisy samples, and at first so many at a time.
_SAMPLES, _GROUP = 3, 4
# A sample with this many times their noise has it from other sites.
_OTHER_CAUSE = 1.5
# The careful method costs about this share of the time that leaving a site in FP16 does.
_COST_OF_CARE = 0.15
# Beyond this, noise says only that something broke.
_BROKEN = 1e6


@dataclass(eq=False)
class _Group:
    """Sites that move together: from the plain method to the careful one, and then to FP16."""

    methods: Methods
    # With only these quantized.
    noise: float
    # Their time in FP16, which stands for what they can gain.
    seconds: float
    # The same sites by the careful method, unless that has been tried or is no option.
    careful: Methods | None

    @property
    def urgency(self) -> float:
        return self.noise**2 / (self.seconds * (_COST_OF_CARE if self.careful else 1))


class Ranking:
    def __init__(
        self, trials: HeldOutTrials, careful: Methods, seconds: Mapping[Site, float], runs: int
    ) -> None:
        """After so many `runs` of a sample, groups are no longer cut into single sites."""
        self._trials, self._careful = trials, careful
        self._seconds, self._most_trials = seconds, max(runs // _SAMPLES, 2)
        self._samples: list[int] = []
        # For each site that has moved.
        self.evidence: dict[Site, str] = {}

    def follow(self, methods: Methods) -> None:
        """Rank these sites anew, unless the samples of the last ranking still show their noise."""
        noises = self._trials.sample_noises(methods)
        if self._samples and noises.max() <= _OTHER_CAUSE * noises[self._samples].max():
            return
        # Neighbours are often alike, and each kind of sample may have a culprit of its own.
        parts = filter(len, np.array_split(np.arange(len(noises)), _SAMPLES))
        self._samples = [int(part[noises[part].argmax()]) for part in parts]
        self._trials_left = self._most_trials
        # Each later ranking may take half as much.
        self._most_trials = max(self._most_trials // 2, 2)
        items, size = [*methods.items()], math.ceil(2 * len(methods) / self._trials_left)
        size = max(size, _GROUP)
        self._groups = [self._group(dict(items[i : i + size])) for i in range(0, len(items), size)]

    def moves(self, times: float) -> Iterator[Methods]:
        """Move sites until there should be so many times less noise, and yield each plan."""
        groups, times = self._groups, min(times, _BROKEN)
        while groups and times >= 1:
            group, before = max(groups, key=lambda each: each.urgency), self._total()
            if len(group.methods) > 1 and self._trials_left > 0:
                place = groups.index(group)
                groups[place : place + 1] = [self._group(dict([x])) for x in group.methods.items()]
                continue
            why = f"it made {(group.noise / (before or 1)) ** 2:.0%} of the squared error left"
            self.evidence |= dict.fromkeys(group.methods, why)
            if not group.careful:
                groups.remove(group)
            elif (noise := self._noise(group.careful)) < group.noise:
                group.methods, group.noise = group.careful, noise
            group.careful = None
            # Where these samples show no noise at all, each step takes out one group.
            times *= self._total() / before if before else 0
            yield {site: method for group in groups for site, method in group.methods.items()}

    def _total(self) -> float:
        """Independent errors add in squares."""
        return math.hypot(*(group.noise for group in self._groups))

    def _group(self, methods: Methods) -> _Group:
        careful = {site: self._careful[site] for site in methods if site in self._careful}
        # A site without a layer has no time of its own.
        least = sum(self._seconds.values()) / len(self._seconds) / 10 or 1
        seconds = sum(least + self._seconds[site] for site in methods)
        return _Group(
            methods, self._noise(methods), seconds, None if careful == methods else careful
        )

    def _noise(self, methods: Methods) -> float:
        self._trials_left -= 1
        return min(self._trials.noise(methods, self._samples), _BROKEN)
