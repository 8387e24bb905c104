"""What a file is migrated for."""

import re
from dataclasses import dataclass

from castguard.base.errors import InputError

Version = tuple[int, ...]

_FIRST_STRONG, _FIRST_STRONG_DLA = (10, 12), (11, 4, 1)


@dataclass(frozen=True)
class Goal:
    """The TensorRT being moved to."""

    version: Version = (11, 0)
    # The stems of the files that run trtexec, and that use this one or are used by it.
    trtexec_neighbours: frozenset[str] = frozenset()

    @classmethod
    def of(cls, text: str) -> "Goal":
        if not re.fullmatch(r"v?\d{1,4}(\.\d{1,4}){0,3}", text):
            raise InputError(f"--trt-version cannot be {text!r}", "Write it like 10.12 or 11.4.1.")
        version = tuple(map(int, text.removeprefix("v").split(".")))
        if version < _FIRST_STRONG:
            cause = f"strong typing needs TensorRT 10.12 or later, not {text}"
            raise InputError(cause, "Name the version that you are moving to, such as 11.0.")
        return cls(version)

    @property
    def keeps_dla(self) -> bool:
        return self.version < _FIRST_STRONG_DLA

    @property
    def has_weak_typing(self) -> bool:
        """Then a network is weak unless it is told otherwise, and an I/O format needs a type."""
        return self.version < (11,)
