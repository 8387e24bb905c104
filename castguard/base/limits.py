"""Limits on what a file may declare. Each is far above real use, and is checked before any work."""

import math
from collections.abc import Iterable

from castguard.base.errors import InputError

# Graphs within graphs. Protobuf itself stops at about 32.
MOST_NESTING = 24
# After local functions are inlined.
MOST_NODES = 2_000_000
# In one tensor of a model. The largest embedding tables have about 2**32.
MOST_ELEMENTS = 2**34
# One input of one sample, which has to be in memory several times.
MOST_SAMPLE_BYTES = 2**32
MOST_SAMPLES = 1_000_000
# Of a simulated Loop that has only its condition to end it.
MAX_ITERATIONS = 100_000


def require_at_most(what: str, amount: int, limit: int, unit: str, next_step: str) -> None:
    if amount > limit:
        raise InputError(f"{what} {amount:,} {unit}; the limit is {limit:,}", next_step)


def require_possible_tensor(name: str, shape: Iterable[int | str | None]) -> None:
    elements = math.prod(size for size in shape if isinstance(size, int) and size > 0)
    step = "Check its shape, and export the model again."
    require_at_most(f"the tensor {name!r} declares", elements, MOST_ELEMENTS, "elements", step)


def require_possible_sample(name: str, size: int) -> None:
    step = "Give smaller samples: see --batch-size and --shape."
    require_at_most(f"one sample of {name!r} takes", size, MOST_SAMPLE_BYTES, "bytes", step)
