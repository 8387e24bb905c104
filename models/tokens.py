"""Turn the passages into the inputs of a text model."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from transformers import AutoTokenizer

from models import hub
from models.prose import PASSAGES
from models.samples import Feed

LENGTH = 48
INPUTS = ("input_ids", "attention_mask")


def text_splits(
    hub_id: str, inputs: Sequence[str] = INPUTS, length: int = LENGTH
) -> dict[str, Feed]:
    """Tokenise each split, truncated or padded on the right to `length`."""
    tokenizer = hub.load(AutoTokenizer, hub_id, padding_side="right")
    if tokenizer.pad_token is None:
        tokenizer.pad_token = tokenizer.eos_token

    def encode(passages: Sequence[str]) -> Feed:
        encoded: Any = tokenizer(
            list(passages),
            padding="max_length",
            truncation=True,
            max_length=length,
            return_token_type_ids="token_type_ids" in inputs,
        )
        return {name: np.array(encoded[name], dtype=np.int64) for name in inputs}

    return {split: encode(passages) for split, passages in PASSAGES.items()}


def probe(feed: Feed, batch: int, length: int) -> Feed:
    """Cut or repeat `feed` to another shape, and mask out two tokens near the start.

    A causal model never looks at padding on the right, so only a hole tests its mask.
    """
    columns = np.arange(length) % feed["input_ids"].shape[1]
    resized = {name: value[:batch].take(columns, axis=1) for name, value in feed.items()}
    resized["attention_mask"][0, 2:4] = 0
    return resized


def checks(feed: Feed) -> list[Feed]:
    """Return `feed` with a shorter and a longer variant, each at another batch size."""
    return [feed, probe(feed, batch=1, length=9), probe(feed, batch=3, length=LENGTH + 13)]
