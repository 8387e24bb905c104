"""Tasks whose output is read as a whole: an embedding or a sound."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

import numpy as np
import onnx_graphsurgeon as gs

from castguard.base import dtypes
from castguard.base.dtypes import Array
from castguard.base.text import counted
from castguard.graph import ops, walk
from castguard.runtime.batching import Feed
from castguard.verify.criteria import Cosine
from castguard.verify.error import energy
from castguard.verify.meters import Outputs
from castguard.verify.tasks.base import Evidence, PooledTask, Score, Task, TooLittleData

_FRAME, _BANDS, _SHORTEST_SOUND = 1024, 24, 4096
# What is this far below the strongest band is not heard.
_AUDIBLE_DB = 60
# Listeners notice about 1 dB.
_LIMIT_DB = 0.5
# A filter's waveform must pass as a tensor too, at this many budgets.
_FILTER_FACTOR = 10
_PCM = np.dtype(np.int16)
_NARROWEST_HIDDEN_STATE = 64
# A quantized model's least cosines. A mean over tokens can be right while the tokens are not.
_POOLED_COSINE, _TOKEN_COSINE = 0.99, 0.97


@dataclass(frozen=True)
class Embed(PooledTask):
    """Judges the vectors along the last axis by their cosine with the reference's."""

    name, enough = "embed", ("embedding", 8)

    @classmethod
    def fit(cls, name: str, evidence: Evidence, stated: bool) -> Self | None:
        first = evidence.arrays(name)[0]
        if first.dtype not in dtypes.FLOATS or not first.ndim or first.shape[-1] < 2:
            return None
        head = evidence.maps.meanings[name].head
        is_wide = first.shape[-1] >= _NARROWEST_HIDDEN_STATE and first.ndim <= 3
        if evidence.tolerances.is_pooled and is_wide and head and _ends_a_norm(head):
            return cls((name,), evidence.tolerances)
        is_signed = first.shape[-1] >= 16 and first.min(initial=0) < 0
        if stated or (is_signed and np.allclose(np.linalg.norm(first, axis=-1), 1, atol=1e-4)):
            return cls((name,), evidence.tolerances, tensor_factor=None if stated else 1)
        return None

    @property
    def _least_cosine(self) -> float:
        return 1 - 1e-3 * self.tolerances.slack**2

    def _score(self, first: Array, second: Array) -> Score:
        distance = _distance(first, second)
        ratio = math.sqrt(distance / (1 - self._least_cosine))
        return Score(ratio, {"all": math.prod(first.shape[:-1])}, distance=distance)

    def result(self, total: Score) -> tuple[float, str]:
        text = f"{counted(total.counts['all'], 'embedding')}, cosine at least"
        text += f" {1 - total.worst('distance'):.6f}"
        return total.ratio, f"{text} (limit {self._least_cosine:g})" if total.ratio > 1 else text

    def tally(self, reference: Outputs, candidate: Outputs, feed: Callable[[], Feed]) -> Score:
        """Count embeddings. Tokens are pooled into one: by their mean, or by taking the first."""
        total, ((first, second),) = Score(), self.pairs(reference, candidate)
        is_live = _live_tokens(feed(), first) if first.ndim == 3 else None
        count = len(first) if first.ndim == 3 else first.size // first.shape[-1]
        first, second = (x.reshape(count, -1, x.shape[-1]) for x in (first, second))
        for row, (old, new) in enumerate(zip(first, second, strict=True)):
            if is_live is not None and is_live[row].any():
                old, new = old[is_live[row]], new[is_live[row]]
            # Without a mask, the first token may be the class token.
            pools = [(old.mean(0), new.mean(0)), *[(old[0], new[0])] * (is_live is None)]
            # As a cosine would be, if the lengths were right.
            tokens = energy(old - new) / (2 * energy(old) or 1) if len(old) > 1 else 0
            distances = max(_distance(*pair) for pair in pools), tokens
            total.add(Score(0, {"evidence": 1}, distances=distances))
        total.ratio, _ = self.pooled_result(total)
        return total

    def pooled_result(self, total: Score) -> tuple[float, str]:
        pooled, tokens = np.mean(total.figures["distances"], 0)
        figure = f"{counted(total.counts['evidence'], 'embedding')}, mean cosine {1 - pooled:.4f}"
        figure += f" (at least {_POOLED_COSINE})"
        figure += f", of single tokens {1 - tokens:.3f} (at least {_TOKEN_COSINE})" * bool(tokens)
        shares = pooled / (1 - _POOLED_COSINE), tokens / (1 - _TOKEN_COSINE)
        return math.sqrt(max(0, *shares)), figure


def _live_tokens(feed: Feed, tokens: Array) -> Array | None:
    """Return the input that marks the tokens which are not padding, if there is one."""
    marks = (x for x in feed.values() if np.shape(x) == tokens.shape[:2])
    # Token types are zeros and ones too, but start at zero and leave out more.
    masks = [x > 0 for x in marks if np.isin(x, (0, 1)).all() and x.any()]
    return max(masks, key=lambda mask: (mask[:, 0].sum(), mask.sum()), default=None)


def _distance(first: Array, second: Array) -> float:
    return 1 - Cosine(0).measure(first.astype(float), second.astype(float))


def _ends_a_norm(head: gs.Node) -> bool:
    """Whether a node is a layer norm, or the scale or bias of one that is written out."""
    while head.op in ("Add", "Mul", "Cast") and len(before := [*walk.producers(head)]) == 1:
        head = before[0]
    if norm := ops.traits_of(head).normalization:
        return not norm.statistics
    divisors = (walk.source(t, frozenset({"Reciprocal", "Cast"})) for t in head.inputs)
    inverses = (n.inputs[1] for n in walk.producers(head) if n.op == "Div")
    is_root = any(walk.producer_if(each, "Sqrt") for each in (*divisors, *inverses))
    return head.op in ("Div", "Mul") and is_root


@dataclass(frozen=True)
class Audio(Task):
    """Judges a waveform along its longest axis by its level in frequency bands, ignoring phase."""

    name = "audio"

    full_scale: float

    @classmethod
    def fit(cls, name: str, evidence: Evidence, stated: bool) -> Self | None:
        arrays = evidence.arrays(name)
        if arrays[0].dtype not in {*dtypes.FLOATS, _PCM} or not arrays[0].ndim:
            return None
        full_scale = 2**15 if arrays[0].dtype == _PCM else 1
        if not stated:
            ops = {node.op for node in walk.all_nodes(evidence.graph)}
            upsamples = not ops.isdisjoint({"ConvTranspose", "DFT", "STFT"})
            if not (upsamples and all(_looks_like_sound(each / full_scale) for each in arrays)):
                return None
        if not any(max(values.shape) >= _FRAME and values.any() for values in arrays):
            raise TooLittleData("it is silent or too short on this data")
        # A filter's input is as long as its output, and its phase may matter.
        is_filter = any(
            2 * max(x.shape, default=0) > max(arrays[0].shape) for x in evidence.feed.values()
        )
        factor = _FILTER_FACTOR if is_filter and not stated else None
        return cls((name,), evidence.tolerances, full_scale, tensor_factor=factor)

    def _score(self, first: Array, second: Array) -> Score:
        first, second = (_band_powers(side / self.full_scale) for side in (first, second))
        floor = max(first.max(initial=0) * 10 ** (-_AUDIBLE_DB / 10), 1e-8)
        off = np.abs(10 * np.log10((second + floor) / (first + floor)))
        heard = np.maximum(first, second) > floor
        mean = float(off[heard].mean()) if heard.any() else 0.0
        # A click or a dropout is short, and would vanish in the mean.
        burst = float(off.mean(-1).max(initial=0)) / 8
        ratio = max(mean, burst) / (_LIMIT_DB * self.tolerances.slack)
        return Score(ratio, {"all": 1}, spectrum=mean)

    def result(self, total: Score) -> tuple[float, str]:
        limit = _LIMIT_DB * self.tolerances.slack
        text = f"{counted(total.counts['all'], 'clip')}, {total.within('spectrum', limit, ' dB')}"
        is_burst = total.ratio > 1 >= total.worst("spectrum") / limit
        return total.ratio, f"{text}, but with a burst of noise" if is_burst else text


def _looks_like_sound(values: Array) -> bool:
    length = max(values.shape)
    if length < _SHORTEST_SOUND or values.size > 8 * length:
        return False
    return bool(np.abs(values).max() <= 2 and abs(values.mean()) <= values.std() / 4)


def _band_powers(wave: Array) -> Array:
    """Return powers as [channel, frame, band], with bands that widen as the ear's do."""
    wave = np.moveaxis(wave, int(np.argmax(wave.shape)), -1)
    wave = np.pad(wave.reshape(-1, wave.shape[-1]), [(0, 0), (_FRAME // 2, _FRAME // 2)])
    frames = np.lib.stride_tricks.sliding_window_view(wave, _FRAME, -1)[:, :: _FRAME // 4]
    powers = np.abs(np.fft.rfft(frames * np.hanning(_FRAME))) ** 2
    edges = np.geomspace(16, _FRAME // 2 + 16, _BANDS, endpoint=False).astype(int) - 16
    return np.add.reduceat(powers, np.unique(edges.clip(0)), -1)
