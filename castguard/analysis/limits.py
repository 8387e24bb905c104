"""The range of values that a low-precision tensor is allowed."""

from dataclasses import dataclass

from castguard.base import dtypes
from castguard.base.dtypes import DType


@dataclass(frozen=True)
class Limits:
    """The magnitudes that a tensor may have in the low-precision `dtype`."""

    dtype: DType
    headroom: float
    data_max: float | None = None
    init_max: float | None = None

    @property
    def largest(self) -> float:
        """The largest magnitude for an activation, which leaves headroom for other data."""
        return dtypes.limits(self.dtype)[1] / self.headroom

    @property
    def smallest(self) -> float:
        return dtypes.smallest_normal(self.dtype)
