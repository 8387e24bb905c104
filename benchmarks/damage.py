"""Damage of graded size to a model's outputs, and which grades a user would mind.

The grades go by what the user sees or hears. Nothing here reads castguard's limits or its tasks.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from scipy.ndimage import uniform_filter
from scipy.special import logsumexp, softmax

from castguard.base.dtypes import Array

Change = Callable[[Array, float], Array]


class Scale(NamedTuple):
    title: str
    harmless: Sequence[float]
    # These count as neither.
    between: Sequence[float]
    harmful: Sequence[float]


SCORES = Scale("scores lowered, %", (1, 2), (5,), (10, 20))
BOXES = Scale("boxes moved, px", (0.5, 1), (2, 4), (8, 12))
CHOICES = Scale("characters, tokens or labels changed, %", (), (), (1, 5, 20))
ERASED = Scale("a square of the mask erased, px", (1, 2), (4, 8), (16, 32))
GAIN = Scale("sound made quieter, dB", (0.1, 0.3), (1,), (2, 6))
HISS = Scale("noise on sound, dB below it", (80, 70), (60, 50, 40), (30, 20))
NOISE = Scale("noise on a tensor, %", (0.1, 0.3), (1, 3), (5, 10))
SCALES = (SCORES, BOXES, CHOICES, ERASED, GAIN, HISS, NOISE)


def _lowered(scores: Array, percent: float, where: Any = ...) -> Array:
    scores[where] *= 1 - percent / 100
    return scores


def _moved(boxes: Array, pixels: float, where: Any, side: int = 1) -> Array:
    boxes[where] += pixels / side
    return boxes


def _less_sure(logits: Array, percent: float) -> Array:
    """The best class gives up a share of its probability, and the others divide it."""
    best = logits.argmax(-1)[..., None]
    share = np.take_along_axis(softmax(logits.astype(float), -1), best, -1) * (1 - percent / 100)
    np.put_along_axis(logits, best, -np.inf, -1)
    level = logsumexp(logits, -1, keepdims=True) + np.log(share / (1 - share))
    np.put_along_axis(logits, best, level, -1)
    return logits


def _more_background(logits: Array, percent: float) -> Array:
    """Every class gives up a share of its probability to the last."""
    kept, objects = 1 - percent / 100, softmax(logits.astype(float), -1)[..., :-1].sum(-1)
    logits[..., -1] = logsumexp(logits[..., :-1], -1) + np.log(1 / (kept * objects) - 1)
    return logits


def _chosen_otherwise(scores: Array, percent: float, blank: int = -1) -> Array:
    """At least one best class changes places with another, drawn at random."""
    rows, random = scores.reshape(-1, scores.shape[-1]), np.random.default_rng(0)
    places = random.permutation(np.flatnonzero(rows.argmax(1) != blank))
    for row in places[: int(np.ceil(len(places) * percent / 100))]:
        pair = [
            best := rows[row].argmax(),
            (best + random.integers(1, rows.shape[1])) % rows.shape[1],
        ]
        rows[row, pair] = rows[row, pair[::-1]]
    return rows.reshape(scores.shape)


def _erased(mask: Array, side: float) -> Array:
    """Where the mask is densest."""
    size = int(side)
    density = uniform_filter(mask[0, 0], size, mode="constant")
    top, left = (max(i - size // 2, 0) for i in np.unravel_index(density.argmax(), density.shape))
    mask[..., top : top + size, left : left + size] = 0
    return mask


def _noisy(values: Array, percent: float) -> Array:
    noise = np.random.default_rng(0).standard_normal(values.shape, np.float32)
    values += noise * np.sqrt(np.mean(values**2)) * percent / 100
    return values


# A scale, the place of the output that it damages, and how.
Damage = tuple[Scale, int, Change]

_LOGITS: list[Damage] = [(SCORES, 0, _less_sure), (CHOICES, 0, _chosen_otherwise)]
_TENSOR: list[Damage] = [(NOISE, 0, _noisy)]
DAMAGES: dict[str, list[Damage]] = {
    **dict.fromkeys(("t5-small", "flan-t5-base", "minilm", "minilm-fused"), _TENSOR),
    **dict.fromkeys(("whisper-tiny", "whisper-enc"), _TENSOR),
    **dict.fromkeys(("distilgpt2", "smollm2", "smollm2-kv", "whisper-dec"), _LOGITS),
    **dict.fromkeys(("resnet-50", "vit"), _LOGITS),
    "piper": [
        (GAIN, 0, lambda wave, level: wave * 10 ** (-level / 20)),
        (HISS, 0, lambda wave, level: _noisy(wave, 100 * 10 ** (-level / 20))),
    ],
    "detr": [
        (SCORES, 0, _more_background),
        (BOXES, 1, partial(_moved, where=np.s_[..., :2], side=480)),
    ],
    "yolo": [
        (SCORES, 0, partial(_lowered, where=np.s_[:, 4:])),
        (BOXES, 0, partial(_moved, where=np.s_[:, :2])),
    ],
    "ocr-det": [(SCORES, 0, _lowered), (ERASED, 0, _erased)],
    "ocr-rec": [(SCORES, 0, _lowered), (CHOICES, 0, partial(_chosen_otherwise, blank=0))],
    "vad": [(SCORES, 0, _lowered)],
}
