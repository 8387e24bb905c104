"""Run one recipe so that its folder appears whole or not at all."""

import importlib
import tempfile
from pathlib import Path

from models.errors import ZooError
from models.zoo import MODEL_FILE, find


def build(name: str, out: Path) -> bool:
    """Write `out/name`. Return False, having changed nothing, if it is already there."""
    recipe = find(name)
    folder = out / name
    if (folder / MODEL_FILE).is_file():
        return False
    if folder.exists():
        raise ZooError(f"{folder} exists but holds no {MODEL_FILE}; remove it and run again")
    module, function = recipe.builder.split(":")
    try:
        out.mkdir(parents=True, exist_ok=True)
        # Staged beside its destination: a rename is atomic only within one file system.
        with tempfile.TemporaryDirectory(dir=out, prefix=f".{name}-") as scratch:
            staged = Path(scratch) / name
            staged.mkdir()
            getattr(importlib.import_module(f"models.{module}"), function)(recipe, staged)
            staged.rename(folder)
    except ModuleNotFoundError as error:
        raise ZooError(f"cannot import {error.name}; run: pip install -e '.[zoo]'") from error
    except OSError as error:
        raise ZooError(f"cannot write {folder} ({error}); choose another --out") from error
    return True
