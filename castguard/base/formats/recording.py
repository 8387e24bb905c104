"""The format of recording.json, which lists one model's recorded feeds.

A new field needs a default.
"""

from pathlib import Path
from typing import Annotated, Literal

from pydantic import StringConstraints

from castguard.base.formats.record import Record, load_document

RECORDING = "recording.json"
# A model that the application opened from memory is saved under this name.
SAVED_MODEL = "model.onnx"

# A file beside recording.json, named for its content.
ArrayFile = Annotated[str, StringConstraints(pattern=r"^[0-9a-f]+\.npy$")]


class Recording(Record):
    format: Literal["castguard-recording"] = "castguard-recording"
    format_version: int = 1
    # The file that the application opened. None if it opened the model from memory.
    model: str | None
    # How often the application ran the model.
    calls: int
    # Each feed that was kept, by input name, in the order of the calls.
    samples: list[dict[str, ArrayFile]]
    warnings: list[str] = []

    @property
    def array_files(self) -> list[str]:
        return sorted({file for sample in self.samples for file in sample.values()})


def load_recording(path: Path) -> Recording:
    return load_document(path, Recording)
