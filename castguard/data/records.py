"""What every form of data is read into."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from castguard.base.dtypes import Array
from castguard.data.stored import StoredArray

# The name that numpy.savez gives its first unnamed array.
UNNAMED = "arr_0"


@dataclass(frozen=True)
class Record:
    """One file's arrays, or one entry of a list: one or more samples."""

    origin: str
    arrays: Mapping[str, StoredArray | Array]


@dataclass
class DataSet:
    """The records of a source of data, and what else a user should know of how it was read."""

    records: list[Record] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
