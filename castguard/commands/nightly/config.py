"""Read a nightly config. Everything in it is checked before the first model starts."""

import contextlib
import dataclasses
import math
import os
import tomllib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, get_type_hints

from pydantic import Field, NonNegativeFloat, PositiveInt, TypeAdapter, ValidationError

from castguard.base.errors import InputError, suggest
from castguard.base.files import require_file
from castguard.base.options import Options
from castguard.base.text import one_line
from castguard.base.user_code import load_function
from castguard.verify.criteria import Cosine, Criterion, Custom, MaxError, Tolerance, TopK

FORMAT_VERSION = 1

_EXAMPLE = 'Give each model a table: [models.NAME], then model = "model.onnx".'
_NEEDS_GPU = {"tensorrt", "ort-cuda"}
_LIKE_A_PERCENTAGE = {"error": 5, "share": 1, "latency": 5}

_PATH = str | os.PathLike[str]
_CRITERIA = {kind.__name__: kind for kind in (MaxError, Tolerance, Cosine, TopK, Custom)}
_OPTION_TYPES = get_type_hints(Options, localns={"Data": _PATH, "Criterion": dict[str, Any]})

SETTING_TYPES = {"model": _PATH, "calib": _PATH, "passes": str | Sequence[str], **_OPTION_TYPES}
_PATH_KEYS = {"model", "calib", *(o.name for o in Options.declared.values() if o.is_path)}
_INPUT_KEYS = _PATH_KEYS - {"save_outputs"}
_Table = dict[str, Any]
_TOP_TYPES = {
    "format_version": PositiveInt,
    "output": Annotated[str, Field(min_length=1)],
    "keep_runs": PositiveInt,
    "defaults": _Table,
    "models": _Table,
}
_MODEL_TYPES = {
    **SETTING_TYPES,
    "timeout": Annotated[float, Field(gt=0)],
    "gpu": bool,
    "regression": _Table,
}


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
    settings: _Table
    # Where the paths in `settings` start.
    home: Path
    timeout: float
    # None where it does without a GPU, but runs on one where there is one.
    gpu: bool | None
    tolerances: RegressionLimits

    def arguments(self) -> dict[str, Any]:
        """Return the keywords of `castguard.run`."""
        arguments = dict(self.settings)
        for key in _PATH_KEYS & arguments.keys():
            paths = self._paths(arguments[key])
            arguments[key] = paths if isinstance(arguments[key], list) else paths[0]
        arguments["criteria"] = [_criterion(c, self._load) for c in arguments.get("criteria", ())]
        if "metric" in arguments:
            arguments["metric"] = self._load(arguments["metric"])
        return arguments

    def inputs(self) -> dict[str, list[Path]]:
        """Return the files and folders that the settings read, by key."""
        given = {key: value for key, value in self.settings.items() if key in _INPUT_KEYS}
        criteria = self.settings.get("criteria", ())
        given["criteria"] = _files_of(each.get("function", "") for each in criteria)
        given["metric"] = _files_of([self.settings.get("metric", "")])
        return {key: self._paths(value) for key, value in given.items() if value}

    def _paths(self, value: str | list[str]) -> list[Path]:
        texts = [value] if isinstance(value, str) else value
        return [_path_from(self.home, text) for text in texts]

    def _load(self, function: str) -> Any:
        is_file = _files_of([function])
        return load_function(str(_path_from(self.home, function)) if is_file else function)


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
        top = _checked(content, _TOP_TYPES)
        if not models:
            raise InputError("it lists no models", _EXAMPLE)
    with _place(f"{path}, [defaults]"):
        defaults = _checked_table(top.get("defaults", {}))
    entries = {}
    for name, table in models.items():
        with _place(f"{path}, model {name!r}"):
            entries[name] = _entry(name, defaults, _checked_table(table), home)
    output = _path_from(path.parent, top.get("output", f"{path.stem}.castguard"))
    return Config(path, output, top.get("keep_runs", 30), entries)


def _parse(path: Path) -> dict[str, Any]:
    require_file(path, "config")
    try:
        return tomllib.loads(path.read_text("utf-8-sig"))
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
    values = _checked(table, _MODEL_TYPES)
    types = get_type_hints(RegressionLimits, include_extras=True)
    with _place("regression"):
        return values | {"regression": _checked(values.get("regression", {}), types)}


def _entry(name: str, defaults: _Table, own: _Table, home: Path) -> Entry:
    """Raises InputError for settings that `castguard.run` would refuse. It opens no file."""
    values = defaults | own
    if not name.strip():
        raise InputError("its name is empty", _EXAMPLE)
    if "model" not in values:
        raise InputError("it names no model", 'Add model = "model.onnx".')
    for key in filter(values.get, ("keep_passes", "build")):
        cause = f"{key} writes models or engines, and a nightly run keeps only reports"
        raise InputError(cause, "Remove it. To check that an engine builds, set backends.")
    options = {key: value for key, value in values.items() if key in _OPTION_TYPES}
    options["criteria"] = [_criterion(each, str) for each in values.get("criteria", ())]
    if "max_error" in values:
        MaxError(values["max_error"])
    Options.from_keywords(options)
    backends = set(values.get("backends", ()))
    # None leaves it open whether the worker has a GPU.
    gpu = True if _NEEDS_GPU & backends else None
    if backends == {"simulate"}:
        gpu = False
    settings = {key: value for key, value in values.items() if key in SETTING_TYPES}
    limits = RegressionLimits(**defaults["regression"] | own["regression"])
    return Entry(name, settings, home, values.get("timeout", 3600), values.get("gpu", gpu), limits)


@contextlib.contextmanager
def _place(where: str) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(f"{where}: {error.cause}", error.next_step) from error


def _files_of(functions: Iterable[str]) -> list[str]:
    """Return the files of those functions that are named as FILE.py:FUNCTION."""
    return [place for each in functions if (place := each.rpartition(":")[0]).endswith(".py")]


def _path_from(home: Path, text: str) -> Path:
    return home / os.path.expanduser(text)  # noqa: PTH111 (Path's raises on an unknown user.)


def _criterion(table: Mapping[str, Any], load: Callable[[str], Any]) -> Criterion:
    values = dict(table)
    name = str(values.pop("kind", ""))
    if name not in _CRITERIA:
        raise InputError(f"the kind of a criterion cannot be {name!r}", suggest(name, _CRITERIA))
    kind = _CRITERIA[name]
    values = _checked(values, get_type_hints(kind) | ({"function": str} if kind is Custom else {}))
    for field in dataclasses.fields(kind):
        if field.name not in values and field.default is dataclasses.MISSING:
            raise InputError(f"the criterion {name} has no {field.name}", "Add that key to it.")
    if kind is Custom:
        if ":" not in values["function"]:
            cause = f"function cannot be {values['function']!r}"
            raise InputError(cause, 'Write it like "checks.py:is_close".')
        values["function"] = load(values["function"])
    criterion: Criterion = kind(**values)
    return criterion


def _checked(table: Mapping[str, Any], types: Mapping[str, Any]) -> dict[str, Any]:
    """Return the table after checking that each key is in `types` and each value has its type."""
    return {key: _checked_value(key, value, types) for key, value in table.items()}


def _checked_value(key: str, value: Any, types: Mapping[str, Any]) -> Any:
    if key not in types:
        raise InputError(f"there is no key {key!r}", suggest(key, types))
    problems = []
    # As in `castguard.run`, one item may stand for a list of one.
    for form in (value, [value]):
        try:
            TypeAdapter(types[key]).validate_python(form, strict=True)
            return form
        except ValidationError as error:
            problems.append(error.errors()[0])
    # Where a list is due and one item was given, the fault lies in that item.
    wants_list = problems[0]["type"] in ("is_instance_of", "sequence_str")
    step = problems[wants_list]["msg"].replace("Input should be", "It must be")
    step = step.replace("a valid ", "a ").replace("a integer", "an integer")
    step = step.replace("dictionary", "table")
    raise InputError(f"{key} cannot be {one_line(repr(value), 80)}", f"{step}.")
