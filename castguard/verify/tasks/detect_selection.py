"""What follows from a detector's own TopK or NMS: where it cuts, and what moves with its rows."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from castguard.base import dtypes
from castguard.base.dtypes import Array
from castguard.verify.meters import Outputs
from castguard.verify.tasks.base import Evidence
from castguard.verify.tasks.detect_layout import THRESHOLD, Layout, Rows

# More rows than this, and as many on both sides, are taken for a TopK whose k is computed.
_FEW_ROWS = 8


@dataclass(frozen=True)
class Selection:
    is_batched: bool
    # The least score that the graph lets through, and the most rows.
    threshold: float
    caps: Collection[float | None]
    # Other outputs: those with something for each row, such as a mask, and counts of the rows.
    beside: Sequence[str]
    counts: Sequence[str]

    def cutoff(self, count: int, rivals: Array) -> float:
        """The score that one of `count` rows needs to be among the other side's `rivals`."""
        is_full = count == len(rivals) > 0 and (count in self.caps or count > _FEW_ROWS)
        return max(THRESHOLD, self.threshold, float(rivals.min()) if is_full else 0)

    def aligned(
        self,
        reference: Outputs,
        candidate: Outputs,
        images: Sequence[tuple[Rows, Rows]],
        places: Sequence[Mapping[int, int]],
    ) -> Outputs:
        """The other outputs, in which only the detections of both sides can differ."""
        aligned = {name: reference[name].copy() for name in self.beside}
        for name, ours in aligned.items():
            for image, rows in enumerate(places):
                batch = (image,) if self.is_batched else ()
                for row, place in rows.items():
                    ours[*batch, row] = candidate[name][*batch, place]
        gained = np.array([_filled(second) - _filled(first) for first, second in images])
        for name in self.counts:
            if np.array_equal(np.ravel(candidate[name]), reference[name].ravel() + gained):
                aligned[name] = reference[name]
        return aligned


def _filled(rows: Rows) -> int:
    return int((rows.scores.max(1, initial=0) > 0).sum())


def selection_of(layout: Layout, evidence: Evidence, lowest_score: float) -> Selection | None:
    """None if the rows keep their places."""
    selections, (name, *_) = evidence.selections, layout.axes
    if name not in selections.names:
        return None
    beside, counts = [], []
    for other in selections.names:
        if other in layout.axes or not isinstance(evidence.examples[0].get(other), np.ndarray):
            continue
        pairs = [(each[other], layout.table(each).shape[:2]) for each in evidence.examples]
        start = 0 if layout.is_batched else 1
        if all(values.shape[: 2 - start] == rows[start:] for values, rows in pairs) and any(
            rows[1] > 1 for _, rows in pairs
        ):
            beside.append(other)
        elif all(v.size == rows[0] and v.dtype in dtypes.NUMBERS for v, rows in pairs):
            counts.append(other)
    threshold = max((level for level in selections.thresholds if level <= lowest_score), default=0)
    return Selection(layout.is_batched, threshold, selections.caps, beside, counts)
