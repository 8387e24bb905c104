"""Error by groups of channels of like scale, so that small channels cannot hide behind large."""

from dataclasses import dataclass

import numpy as np

from castguard.base.dtypes import Array
from castguard.verify.criteria import ratio_of_energies

# Longer axes are time, pixels or a vocabulary.
_MOST_CHANNELS = 4096
# A step this large between neighbouring scales starts a new group.
_GAP = 8
# So does this distance from a group's largest channel, once scales are well measured.
_SPAN = 256
_WELL_MEASURED = 16
# With fewer non-zero values, a channel is small by chance and not by nature.
_FEWEST_DENSE, _FEWEST_SPARSE = 3, 16
# Training leaves some channels at 1e-7 or 1e-30. Beside ordinary ones, they mean zero.
_DEAD = 1e-6


@dataclass(frozen=True)
class GroupError:
    error: float
    axis: int
    channels: list[int]

    @property
    def place(self) -> str:
        shown = ", ".join(map(str, self.channels[:4])) + (", ..." if len(self.channels) > 4 else "")
        return f"channel{'s' if len(self.channels) > 1 else ''} {shown} of axis {self.axis}"


class ChannelPool:
    """Sums over samples, for the two axes on which channels are found: 1 and the last."""

    def __init__(self) -> None:
        # Rows: signal energy, error energy, non-zero values, values. None once the length varies.
        self._sums: dict[int, Array | None] = {}

    def add(self, reference: Array, candidate: Array) -> None:
        if not reference.ndim:
            return
        for axis in (1, -1) if reference.ndim > 2 else (-1,):
            length = reference.shape[axis]
            sums = self._sums.setdefault(axis, np.zeros((4, min(length, _MOST_CHANNELS))))
            if sums is None or sums.shape[1] != length:
                self._sums[axis] = None
            elif reference.size:
                signal = np.moveaxis(reference, axis, 0).reshape(length, -1)
                error = signal - np.moveaxis(candidate, axis, 0).reshape(length, -1)
                sums[0] += np.einsum("ij,ij->i", signal, signal, dtype=float)
                sums[1] += np.einsum("ij,ij->i", error, error, dtype=float)
                sums[2] += np.count_nonzero(signal, axis=1)
                sums[3] += signal.shape[1]

    def worst(self) -> GroupError | None:
        groups = [
            GroupError(ratio_of_energies(sums[1, group].sum(), sums[0, group].sum()), axis, group)
            for axis, sums in self._sums.items()
            if sums is not None
            for group in _groups(sums)
        ]
        return max(groups, key=lambda group: group.error, default=None)


def _groups(sums: Array) -> list[list[int]]:
    signal, _, nonzero, values = sums
    is_dense = (nonzero == values) & (nonzero >= _FEWEST_DENSE)
    scale = np.sqrt(signal / np.maximum(nonzero, 1))
    is_alive = scale > _DEAD * min(scale.max(initial=0), 1)
    measured = np.flatnonzero((is_dense | (nonzero >= _FEWEST_SPARSE)) & is_alive)
    groups: list[list[int]] = []
    for channel in measured[np.argsort(-scale[measured], kind="stable")].tolist():
        is_alike = bool(groups) and scale[groups[-1][-1]] < _GAP * scale[channel]
        if is_alike and nonzero[channel] >= _WELL_MEASURED:
            is_alike = scale[groups[-1][0]] < _SPAN * scale[channel]
        if not is_alike:
            groups.append([])
        groups[-1].append(channel)
    return [sorted(group) for group in groups]
