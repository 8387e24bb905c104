"""Whisper's encoder, on speech synthesised by the Piper voice."""

from pathlib import Path
from typing import Any

from scipy.signal import resample_poly
from transformers import WhisperFeatureExtractor, WhisperModel

from models import hub, samples
from models.export import BATCH, export
from models.piper import Voice
from models.samples import Feed
from models.utterances import UTTERANCES
from models.zoo import ZOO, Recipe


def _speech_splits(hub_id: str) -> dict[str, Feed]:
    extractor = hub.load(WhisperFeatureExtractor, hub_id)
    voice = Voice(ZOO["piper"].hub_id)
    rate = extractor.sampling_rate

    def log_mel(utterances: tuple[str, ...]) -> Feed:
        clips = [resample_poly(voice.speak(ipa), rate, voice.sample_rate) for ipa in utterances]
        features = extractor(clips, sampling_rate=rate, return_tensors="np")
        return {"input_features": features["input_features"]}

    return {split: log_mel(utterances) for split, utterances in UTTERANCES.items()}


def _encode(model: Any, inputs: dict[str, Any]) -> list[Any]:
    return [model(**inputs).last_hidden_state]


def build(recipe: Recipe, folder: Path) -> None:
    splits = _speech_splits(recipe.hub_id)
    export(
        folder,
        hub.load_model(WhisperModel, recipe.hub_id).encoder,
        _encode,
        inputs={"input_features": BATCH},
        outputs={"last_hidden_state": BATCH},
        trace=samples.first(2, splits["calib"]),
        checks=[samples.first(1, splits["calib"]), samples.first(3, splits["test"])],
    )
    samples.save(folder, splits)
