"""Hash a model's inputs, and read the versions of the tools."""

import contextlib
import hashlib
import platform
from collections.abc import Iterable
from importlib import import_module, metadata
from pathlib import Path

from castguard.base.errors import InputError
from castguard.base.formats.nightly import Provenance
from castguard.commands.nightly.settings import Settings, inputs_of
from castguard.data.sources import data_files
from castguard.graph.load import ModelFile

_TOOLS = (
    "ml_dtypes",
    "numpy",
    "nvidia-modelopt",
    "onnx",
    "onnx-graphsurgeon",
    "onnxruntime",
    "onnxruntime-ep-webgpu",
    "onnxruntime-gpu",
    "polygraphy",
    "tensorrt",
    "tensorrt-rtx",
)


def provenance_of(settings: Settings, home: Path) -> Provenance:
    hashes = {}
    for key, paths in inputs_of(settings, home).items():
        # The run itself says what is wrong with a file that cannot be read.
        with contextlib.suppress(InputError, OSError):
            files = _model_files(paths[0]) if key == "model" else _data_files(paths)
            hashes[key] = _digest(files)
    return Provenance(hashes=hashes, settings=dict(settings), versions=_versions())


def _model_files(path: Path) -> list[Path]:
    try:
        return [path, *sorted(ModelFile(path).files - {path})]
    except InputError:
        return [path]


def _data_files(paths: list[Path]) -> list[Path]:
    return [file for path in paths for file in data_files(path)]


def _digest(files: Iterable[Path]) -> str:
    """What sha256sum prints for one file; for more, the SHA-256 of their digests."""
    digests = []
    for path in files:
        with path.open("rb") as file:
            digests.append(hashlib.file_digest(file, "sha256").hexdigest())
    return (
        digests[0] if len(digests) == 1 else hashlib.sha256("".join(digests).encode()).hexdigest()
    )


def _versions() -> dict[str, str]:
    # Every commit between two releases has one version number, so the source is hashed too.
    folders = [import_module(name).__path__[0] for name in ("castguard", "castguard.passes")]
    sources = sorted({file for folder in folders for file in Path(folder).rglob("*.py")})
    versions = {
        "castguard": f"{metadata.version('castguard')}+{_digest(sources)[:8]}",
        "python": platform.python_version(),
    }
    for name in _TOOLS:
        with contextlib.suppress(metadata.PackageNotFoundError):
            versions[name] = metadata.version(name)
    return versions
