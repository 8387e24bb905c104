"""Check an ONNX file against the PyTorch model that it came from."""

from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from models.errors import ZooError
from models.runtime import open_session
from models.samples import Feed

#: Takes the model and its inputs by name; returns the outputs in the graph's order.
Forward = Callable[[Any, dict[str, Any]], Sequence[Any]]

#: Relative L2 error. Above FP32 reordering noise, below anything that FP16 would cause.
TOLERANCE = 1e-4


def verify(path: Path, model: Any, forward: Forward, feeds: Iterable[Feed]) -> None:
    """Raise a ZooError unless the file agrees with PyTorch, and heeds its mask, on each feed."""
    session = open_session(path)
    names = [output.name for output in session.get_outputs()]
    for feed in feeds:
        with torch.no_grad():
            expected = forward(model, {name: torch.tensor(value) for name, value in feed.items()})
        actual = session.run(None, feed)
        for name, got, wanted in zip(names, actual, expected, strict=True):
            error = _relative_error(got, wanted.numpy())
            if not error <= TOLERANCE:  # written so that NaN fails
                raise _bad_export(f"{name} differs from PyTorch by {error:.1e}")

        mask = feed.get("attention_mask")
        if mask is not None and not mask.all():
            unmasked = session.run(names[:1], feed | {"attention_mask": np.ones_like(mask)})
            if np.array_equal(unmasked[0], actual[0]):
                raise _bad_export("attention_mask has no effect")


def _relative_error(actual: Any, expected: Any) -> float:
    if actual.shape != expected.shape:
        return float("inf")
    return float(np.linalg.norm(actual - expected) / np.linalg.norm(expected))


def _bad_export(reason: str) -> ZooError:
    return ZooError(f"bad export: {reason}; install the tested versions of torch and transformers")
