"""Step a model with state: a decoder with a KV cache, or any model with `--state` pairs."""

import re
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from os.path import commonprefix
from typing import Any, Literal

import numpy as np
import onnx_graphsurgeon as gs

from castguard.base import dtypes
from castguard.base.dtypes import Array
from castguard.data.fit import is_dynamic, stated_size
from castguard.graph import ops, walk
from castguard.runtime.batching import Feed, Run

# What a free axis counts: sequences, this step's tokens, cached tokens, both of those together,
# or the encoder's positions.
Role = Literal["batch", "new", "past", "total", "encoder"]
Length = Literal["past", "total", "last"]

_TOKENS = ("decoder_input_ids", "input_ids", "inputs_embeds")
_POSITIONS = ("position_ids", "decoder_position_ids", "cache_position")
_FROM_ENCODER = ("encoder_hidden_states", "encoder_attention_mask")
_LENGTH = re.compile("seq.*len")
# A converted model may guard, rescale or quantize a cache on its way.
_ELEMENTWISE = {*ops.CASTS, *ops.QUANTIZING, "Clip", "Mul", "Div"}
_APPENDING = ("Concat", "ScatterND", "ScatterElements", "TensorScatter")


class Rollout(ABC):
    """Steps a model with state: each feed is made from the outputs of the step before."""

    @abstractmethod
    def carried(self, feed: Feed) -> Mapping[str, str]:
        """Return the state that the step after `feed` takes, as output name to input name."""

    @abstractmethod
    def _advance(self, feed: Feed, state: Feed, outputs: Mapping[str, Any]) -> Feed:
        """Return the other inputs that change for the next step."""

    def next_state(self, feed: Feed, outputs: Mapping[str, Any]) -> Feed:
        return {name: outputs[output] for output, name in self.carried(feed).items()}

    def next_feed(self, feed: Feed, outputs: Mapping[str, Any]) -> Feed:
        state = self.next_state(feed, outputs)
        return feed | self._advance(feed, state, outputs) | state

    def steps(self, feed: Feed, run: Run) -> Iterator[tuple[Feed, dict[str, Any]]]:
        """Yield each step's feed and outputs, without end, starting with `feed`."""
        while True:
            outputs = run(feed)
            yield feed, outputs
            feed = self.next_feed(feed, outputs)


@dataclass(frozen=True)
class StateRollout(Rollout):
    """Any model with `--state` pairs. What its other inputs are is guessed from their values.

    When the state grows, an input as long as the new state is a mask and grows with it, and an
    integer input that counts up to that length, or equals it, advances. Other inputs, such
    as tokens, come from the next of `samples` where it has the same shape.
    """

    inputs: Sequence[gs.Tensor]
    pairs: Mapping[str, str]
    samples: Iterator[Feed]

    def carried(self, feed: Feed) -> Mapping[str, str]:
        return self.pairs

    def _advance(self, feed: Feed, state: Feed, outputs: Mapping[str, Any]) -> Feed:
        axes = (zip(feed[name].shape, state[name].shape, strict=False) for name in state)
        grown = ((old, new) for lengths in axes for old, new in lengths if new > old)
        before, after = next(grown, (0, 0))
        following, sample = Feed(), next(self.samples)
        for tensor in (each for each in self.inputs if each.name not in state):
            name, values = tensor.name, feed[tensor.name]
            is_counter = _is_positions(values, before, after) or _is_length(values, before, after)
            if after and _is_mask(tensor, values, before, after):
                widths = [(0, 0)] * (values.ndim - 1) + [(0, after - before)]
                following[name] = np.pad(values, widths, mode="edge")
            elif after and is_counter:
                following[name] = np.asarray(values + (after - before), values.dtype)
            elif sample[name].shape == values.shape:
                following[name] = sample[name]
        return following


def _is_mask(tensor: gs.Tensor, values: Array, before: int, after: int) -> bool:
    if values.shape[-1:] != (after,) or not is_dynamic((tensor.shape or [None])[-1]):
        return False
    # After an empty cache, the tokens are as long as the mask.
    return before > 0 or (bool(values.max() <= 1) and not _is_positions(values, before, after))


def _is_positions(values: Array, before: int, after: int) -> bool:
    if values.dtype.kind not in "iu" or not values.size:
        return False
    counted = np.atleast_1d(values)
    return counted.shape[-1] == after - before and bool((counted == np.arange(before, after)).all())


def _is_length(values: Array, before: int, after: int) -> bool:
    """Whether integers equal the state's length, the total with this step, or the last index."""
    is_short = values.dtype.kind in "iu" and values.ndim <= 1 and values.size > 0
    return is_short and values.max() in {after, after - 1, before or after}


@dataclass(frozen=True)
class Decoder(Rollout):
    """A decoder with a KV cache, stepped greedily. The fields say what each tensor is for."""

    tokens: str
    # Output to input. Each step replaces these.
    caches: Mapping[str, str]
    # Output to input. The first step fills these from the encoder, and later ones keep them.
    encoder_caches: Mapping[str, str]
    # A merged export's switch, which is False for the first step.
    branch: str | None
    # Integer inputs that give the cache's length, the total with this step, or the last index.
    lengths: Mapping[str, Length]
    # By input and axis.
    roles: Mapping[tuple[str, int], Role]

    @property
    def pairs(self) -> dict[str, str]:
        return {**self.caches, **self.encoder_caches}

    @property
    def state_flag(self) -> str:
        """The `--state` options that name all its pairs."""
        start, source = (re.sub(r"\d.*", "", name) for name in next(iter(self.pairs.items())))
        if all(name == source + out.removeprefix(start) for out, name in self.pairs.items()):
            return f"--state '{start}*={source}*'"
        return " ".join(f"--state '{output}={name}'" for output, name in self.pairs.items())

    def axes(self, role: Role) -> list[tuple[str, int]]:
        return [place for place, played in self.roles.items() if played == role]

    def cached(self, feed: Feed) -> int:
        """Return the number of tokens in a feed's cache."""
        if self.branch is not None and not feed[self.branch].any():
            return 0
        return max((feed[name].shape[axis] for name, axis in self.axes("past")), default=0)

    def new(self, feed: Feed) -> int:
        return int(feed[self.tokens].shape[1])

    def last_logits(self, outputs: Mapping[str, Any]) -> Array:
        """Return each row's logits for the next token."""
        logits = outputs["logits"]
        return np.asarray(logits.reshape(len(logits), -1, logits.shape[-1])[:, -1], np.float32)

    def choices(self, outputs: Mapping[str, Any]) -> Array:
        """Return the likeliest next token of each row, as a column."""
        return np.asarray(self.last_logits(outputs).argmax(-1, keepdims=True))

    def _advance(self, feed: Feed, state: Feed, outputs: Mapping[str, Any]) -> Feed:
        """Feed the likeliest token. Where the input is an embedding, repeat the last one."""
        total, tokens = self.cached(feed) + self.new(feed), feed[self.tokens]
        following = feed | state
        for name, axis in self.axes("new"):
            last = np.take(feed[name], [-1], axis)
            following[name] = last + 1 if name in _POSITIONS else last
        if tokens.dtype in dtypes.INTEGERS:
            following[self.tokens] = self.choices(outputs).astype(tokens.dtype)
        for name, axis in self.axes("total"):
            following[name] = np.insert(feed[name], feed[name].shape[axis], 1, axis)
        for name, kind in self.lengths.items():
            step = self.new(feed) if kind == "past" else 1
            following[name] = np.asarray(feed[name] + step, feed[name].dtype)
        if self.branch is not None:
            following[self.branch] = np.ones_like(feed[self.branch])
        if self.cached(following) != total:
            raise ValueError(f"its cache has {self.cached(following)} tokens after {total}")
        return following

    def carried(self, feed: Feed) -> Mapping[str, str]:
        return self.caches if self.cached(feed) else self.pairs


def find_decoder(graph: gs.Graph, state: Mapping[str, str]) -> Decoder | None:
    """Return the decoder, if the graph takes tokens and gives logits and a cache.

    `state` adds to its pairs. The half of an export that only reads the prompt has none.
    """
    inputs = {tensor.name: tensor for tensor in graph.inputs}
    tokens = next((n for n in _TOKENS if n in inputs and len(inputs[n].shape or ()) > 1), None)
    if tokens is None or all(tensor.name != "logits" for tensor in graph.outputs):
        return None
    pairs, of_encoder = _find_caches(graph, tokens, state)
    caches = {output: name for output, name in pairs.items() if name not in of_encoder}
    kept = {output: name for output, name in pairs.items() if name in of_encoder}
    roles = dict(_roles(inputs, tokens, [*caches.values()], of_encoder))
    if not ("past" in roles.values() or (not caches and _gives_caches(graph))):
        return None
    flags = (tensor for tensor in graph.inputs if tensor.dtype == dtypes.BOOL)
    tested = {tensor.name for tensor in flags if any(node.op == "If" for node in tensor.outputs)}
    branch = next((name for name in inputs if name == "use_cache_branch" or name in tested), None)
    lengths: dict[str, Length] = {
        name: "past" if "past" in name else "last" if "seqlens" in name else "total"
        for name, tensor in inputs.items()
        if tensor.dtype in dtypes.INTEGERS and _LENGTH.search(name)
    }
    return Decoder(tokens, caches, kept, branch, lengths, roles)


def _roles(
    inputs: Mapping[str, gs.Tensor], tokens: str, caches: list[str], of_encoder: set[str]
) -> Iterator[tuple[tuple[str, int], Role]]:
    # An export that includes the encoder also takes that one's tokens.
    of_encoder = of_encoder | ({"input_ids"} if tokens == "decoder_input_ids" else set())
    has_encoder = not inputs.keys().isdisjoint({*of_encoder, "encoder_hidden_states"})
    # Beside an encoder, a mask without a prefix is the encoder's, unless that has its own.
    is_own = not has_encoder or "encoder_attention_mask" in inputs
    named: dict[str, Role] = {
        **dict.fromkeys((tokens, *_POSITIONS, "token_type_ids"), "new"),
        **dict.fromkeys(caches, "past"),
        **dict.fromkeys((*of_encoder, *_FROM_ENCODER), "encoder"),
        "attention_mask": "total" if is_own else "encoder",
        "decoder_attention_mask": "total",
    }
    for name, tensor in inputs.items():
        shape = tensor.shape or ()
        free = [axis for axis, size in enumerate(shape) if stated_size(size) is None]
        if name not in named or not shape:
            continue
        # Before a cache's length stand the batch and the heads, and at times keys beside values.
        batch = int(len(shape) == 5 or (name in _POSITIONS and len(shape) == 3))
        if len(shape) == 1:
            yield (name, 0), named[name]
            continue
        # Some exports join the batch and the heads in one axis.
        if batch in free and "*" not in str(shape[batch]) and " x " not in str(shape[batch]):
            yield (name, batch), "batch"
        if lengths := [axis for axis in free if axis > batch]:
            is_cache = (name in caches or name in of_encoder) and len(shape) > 2
            usual = len(shape) - 2 if is_cache else batch + 1
            yield (name, usual if usual in lengths else lengths[-1]), named[name]
        elif named[name] == "new":
            yield (name, batch + 1), "new"


def _find_caches(
    graph: gs.Graph, tokens: str, stated: Mapping[str, str]
) -> tuple[dict[str, str], set[str]]:
    """Find the KV caches: the inputs whose values come out again with more appended.

    Returns the input of each output that is fed back, `stated` included, and the encoder's caches.
    """
    inputs = {t.name: t.shape or () for t in graph.inputs if len(t.shape or ()) > 2}
    inputs.pop(tokens, None)
    outputs = [tensor for tensor in graph.outputs if tensor.name != "logits"]
    links = [
        (output.name, source.name, has_grown)
        for output in outputs
        for source, has_grown in _origins(output)
        if source.name in inputs and len(output.shape or ()) in (0, len(inputs[source.name]))
    ]
    grown = {output: name for output, name, has_grown in links if has_grown}
    if not grown:
        return dict(stated), set()
    pairs = {output: name for output, name, _ in links} | grown
    # No node links the encoder's caches of a merged export, which are named like the others.
    for old, new in dict.fromkeys(_difference(*pair) for pair in grown.items()):
        for output in (each.name for each in outputs if each.name not in pairs):
            if (name := output.replace(old, new, 1)) in inputs and name not in pairs.values():
                pairs[output] = name
    pairs |= stated
    like = inputs[next(iter(grown.values()))]
    of_encoder = {
        name
        for name, shape in inputs.items()
        if name not in grown.values()
        and len(shape) == len(like)
        and (name in pairs.values() or (len(shape) > 3 and shape[-1] == like[-1]))
        # State of a fixed size, as of a recurrent layer, is replaced at each step.
        and (name not in pairs.values() or None in map(stated_size, shape[1:]))
    }
    return pairs, of_encoder


def _gives_caches(graph: gs.Graph) -> bool:
    """Whether an output has keys or values by head. The weights of an attention do not count."""
    by_head = (t for t in graph.outputs if len(t.shape or ()) > 3 and t.name != "logits")
    return any(not any(walk.producer_if(t, "Softmax") for t, _ in _origins(o)) for o in by_head)


def _origins(tensor: gs.Tensor) -> list[tuple[gs.Tensor, bool]]:
    """Return the tensors that it has its values from, and whether they have been appended to."""
    return walk.reachable([(tensor, False)], _step_back)


def _step_back(place: tuple[gs.Tensor, bool]) -> Iterator[tuple[gs.Tensor, bool]]:
    tensor, has_grown = place
    if (node := walk.producer(tensor)) is None or tensor.dtype == dtypes.BOOL:
        return
    if walk.bodies(node):
        sources = walk.value_sources(node).get(tensor, [])
    elif "Attention" in node.op:
        # A fused attention gives its caches after its result, in the order in which it takes them.
        mask = ops.traits_of(node).mask_input
        operands = (t for index, t in enumerate(node.inputs) if index and index != mask)
        pasts = [t for t in operands if _is_fed(t) and len(t.shape or ()) > 3]
        presents = zip(node.outputs[1:], pasts, strict=False)
        sources, has_grown = [past for present, past in presents if present is tensor], True
    elif node.op in (*_ELEMENTWISE, "TensorScatter"):
        sources = list(node.inputs[:2])
    else:
        sources = [node.inputs[index] for index in ops.carried_inputs(node)]
    yield from ((source, has_grown or node.op in _APPENDING) for source in sources)


def _is_fed(tensor: gs.Tensor) -> bool:
    source = walk.source(tensor, {*_ELEMENTWISE, "Identity"})
    return isinstance(source, gs.Variable) and not source.inputs


def _difference(first: str, second: str) -> tuple[str, str]:
    """Return two names without the start and the end that they share."""
    start = len(commonprefix([first, second]))  # noqa: RUF071
    end = len(commonprefix([first[start:][::-1], second[start:][::-1]]))  # noqa: RUF071
    return first[start : len(first) - end], second[start : len(second) - end]
