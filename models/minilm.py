"""MiniLM's published ONNX file, unchanged."""

import shutil
from pathlib import Path
from typing import Any

from transformers import AutoModel

from models import hub, samples, tokens
from models.verify import verify
from models.zoo import MODEL_FILE, Recipe

PYTORCH_ORIGINAL = "sentence-transformers/all-MiniLM-L6-v2"


def _encode(model: Any, inputs: dict[str, Any]) -> list[Any]:
    return [model(**inputs).last_hidden_state]


def build(recipe: Recipe, folder: Path) -> None:
    shutil.copyfile(hub.download(recipe.hub_id, "onnx/model.onnx"), folder / MODEL_FILE)
    splits = tokens.text_splits(recipe.hub_id, (*tokens.INPUTS, "token_type_ids"))
    original = hub.load_model(AutoModel, PYTORCH_ORIGINAL)
    verify(folder / MODEL_FILE, original, _encode, tokens.checks(splits["test"]))
    samples.save(folder, splits)
