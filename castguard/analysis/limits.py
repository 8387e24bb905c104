"""What the planning rules are given, and what they answer."""

from dataclasses import dataclass
from typing import NamedTuple

import onnx_graphsurgeon as gs

from castguard.base import dtypes
from castguard.base.dtypes import DType


@dataclass(frozen=True)
class Limits:
    """The magnitudes that low precision may hold."""

    dtype: DType
    headroom: float
    data_max: float | None = None
    init_max: float | None = None

    @property
    def largest(self) -> float:
        """The largest magnitude for an activation, which leaves headroom for unseen data."""
        return dtypes.limits(self.dtype)[1] / self.headroom

    @property
    def smallest(self) -> float:
        return dtypes.smallest_normal(self.dtype)


class KeepFp32(NamedTuple):
    """A reason to keep a node in FP32."""

    node: gs.Node
    reason: str
    evidence: str
