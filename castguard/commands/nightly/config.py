"""Read a nightly config. Everything in it is checked before the first model starts."""

import contextlib
import math
import re
import tomllib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Any, get_type_hints

from pydantic import Field, NonNegativeFloat, PositiveInt

from castguard.base.errors import InputError, suggest
from castguard.base.files import require_file
from castguard.base.limits import MOST_BRACKETS
from castguard.base.text import one_line
from castguard.commands.nightly import settings

FORMAT_VERSION = 1

_EXAMPLE = 'Give each model a table: [models.NAME], then model = "model.onnx".'
_NEEDS_GPU = {"tensorrt", "ort-cuda"}
# tomllib takes quadratic time and memory for such a key.
_DEEP_KEY = re.compile(rf"""(?:\.[\w"' \t-]++){{{MOST_BRACKETS}}}""")
_LIKE_A_PERCENTAGE = {"error": 5, "share": 1, "latency": 5}


@dataclass(frozen=True)
class RegressionLimits:
    """How much worse than its baseline a model may get."""

    # The first and the last are fractions of the baseline; `share` is a fraction of all FLOPs.
    error: NonNegativeFloat = 0.25
    share: NonNegativeFloat = 0.01
    latency: NonNegativeFloat = 0.2

    def warnings(self) -> Iterator[str]:
        """Yield a warning for each limit that looks like a percentage, and would pass anything."""
        for key, least in _LIKE_A_PERCENTAGE.items():
            if least <= (value := getattr(self, key)) < math.inf:
                yield (
                    f"regression.{key} is a fraction, so {value:g} allows {value:.0%}. "
                    f"For {value:g}% write {value / 100:g}; to allow anything, inf."
                )


@dataclass(frozen=True)
class Entry:
    name: str
    settings: settings.Settings
    # Where the paths in `settings` start.
    home: Path
    timeout: float
    gpu: bool
    tolerances: RegressionLimits
    # Whether it does without a GPU, but runs on one where there is one.
    prefers_gpu: bool = False


@dataclass(frozen=True)
class Config:
    path: Path
    output: Path
    keep_runs: int
    entries: dict[str, Entry]

    def select(self, names: Sequence[str]) -> list[Entry]:
        """Return the named models in the config's order, or all if there are no names."""
        for name in names:
            if name not in self.entries:
                raise InputError(f"{self.path} has no model {name!r}", suggest(name, self.entries))
        return [entry for entry in self.entries.values() if not names or entry.name in names]


_Table = dict[str, Any]
_TOP_TYPES = {
    "format_version": PositiveInt,
    "output": Annotated[str, Field(min_length=1)],
    "keep_runs": PositiveInt,
    "defaults": _Table,
    "models": _Table,
}
_MODEL_TYPES = {
    **settings.SETTING_TYPES,
    "timeout": Annotated[float, Field(gt=0)],
    "gpu": bool,
    "regression": _Table,
}


def load_config(path: Path) -> Config:
    content, home = _parse(path), path.absolute().parent
    with _place(str(path)):
        version = content.get("format_version")
        if isinstance(version, int) and version > FORMAT_VERSION:
            cause = f"it has format {version}; this castguard reads {FORMAT_VERSION}"
            raise InputError(cause, "Upgrade castguard.")
        if "model" in content:
            raise InputError("there is no top-level key 'model'", _EXAMPLE)
        for key in content.keys() & _MODEL_TYPES.keys():
            table = "defaults.regression" if key == "regression" else "defaults"
            raise InputError(f"{key!r} is a key of a model", f"Put it under [{table}].")
        models = content.get("models", {})
        if not isinstance(models, dict) or not all(isinstance(m, dict) for m in models.values()):
            raise InputError("models is not a table of tables", _EXAMPLE)
        top = settings.checked(content, _TOP_TYPES)
        if not models:
            raise InputError("it lists no models", _EXAMPLE)
    with _place(f"{path}, [defaults]"):
        defaults = _checked_table(top.get("defaults", {}))
    entries = {}
    for name, table in models.items():
        with _place(f"{path}, model {name!r}"):
            entries[name] = _entry(name, defaults, _checked_table(table), home)
    output = settings.path_from(path.parent, top.get("output", f"{path.stem}.castguard"))
    return Config(path, output, top.get("keep_runs", 30), entries)


def _parse(path: Path) -> dict[str, Any]:
    require_file(path, "config")
    try:
        text = path.read_text("utf-8-sig")
        if _DEEP_KEY.search(text):
            raise RecursionError
        return tomllib.loads(text)
    except RecursionError as error:
        raise InputError(f"the config {path} nests too deeply", _EXAMPLE) from error
    except UnicodeDecodeError as error:
        raise InputError(f"the config {path} is not UTF-8 text", "Save it as UTF-8.") from error
    except ValueError as error:
        step = "Put text in quotes, and text with backslashes in single quotes."
        raise InputError(f"{path} is not valid TOML: {one_line(error)}", step) from error


def _checked_table(table: Mapping[str, Any]) -> dict[str, Any]:
    for key, value in table.items():
        if key in ("format_version", "output", "keep_runs"):
            raise InputError(f"{key!r} is a top-level key", "Move it above the first [table].")
        # TOML reads [models.llama-3.2] as the key "2" of the model "llama-3".
        if key not in _MODEL_TYPES and isinstance(value, dict) and "model" in value:
            raise InputError("its name has a dot", 'Put the name in quotes: [models."a.b"].')
    values = settings.checked(table, _MODEL_TYPES)
    types = get_type_hints(RegressionLimits, include_extras=True)
    with _place("regression"):
        return values | {"regression": settings.checked(values.get("regression", {}), types)}


def _entry(name: str, defaults: _Table, own: _Table, home: Path) -> Entry:
    if not name.strip():
        raise InputError("its name is empty", _EXAMPLE)
    values = defaults | own
    given = {key: value for key, value in values.items() if key in settings.SETTING_TYPES}
    settings.validate(given)
    backends = set(values.get("backends", ()))
    gpu = values.get("gpu", bool(_NEEDS_GPU & backends))
    prefers_gpu = "gpu" not in values and backends != {"simulate"}
    tolerances = replace(RegressionLimits(**defaults["regression"]), **own["regression"])
    return Entry(name, given, home, values.get("timeout", 3600), gpu, tolerances, prefers_gpu)


@contextlib.contextmanager
def _place(where: str) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(f"{where}: {error.cause}", error.next_step) from error
