"""Check a model's settings, and turn them into the arguments of `castguard.run`."""

import dataclasses
import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, get_type_hints

from pydantic import TypeAdapter, ValidationError

from castguard.base.declare import declarations
from castguard.base.errors import InputError, suggest
from castguard.base.options import Options
from castguard.base.text import one_line
from castguard.base.user_code import load_function
from castguard.verify.criteria import Cosine, Criterion, Custom, MaxError, Tolerance, TopK

Settings = Mapping[str, Any]

_PATH = str | os.PathLike[str]
_CRITERIA = {kind.__name__: kind for kind in (MaxError, Tolerance, Cosine, TopK, Custom)}
_OPTION_TYPES = get_type_hints(Options, localns={"Data": _PATH, "Criterion": dict[str, Any]})

SETTING_TYPES = {"model": _PATH, "calib": _PATH, "passes": str | Sequence[str], **_OPTION_TYPES}
_PATH_KEYS = {"model", "calib", *(o.name for o in declarations(Options).values() if o.is_path)}
_DESTINATIONS = {"save_outputs"}


def validate(settings: Settings) -> None:
    """Raise InputError for settings that `castguard.run` would refuse. It opens no file."""
    if "model" not in settings:
        raise InputError("it names no model", 'Add model = "model.onnx".')
    for key in ("keep_passes", "build"):
        if settings.get(key):
            cause = f"{key} writes models or engines, and a nightly run keeps only reports"
            raise InputError(cause, "Remove it. To check that an engine builds, set backends.")
    options = {key: value for key, value in settings.items() if key in _OPTION_TYPES}
    options["criteria"] = [_criterion(each, str) for each in settings.get("criteria", ())]
    if "max_error" in settings:
        MaxError(settings["max_error"])
    Options.from_keywords(options)


def arguments_of(settings: Settings, home: Path) -> dict[str, Any]:
    """Return the keywords of `castguard.run`. Paths start from `home`, the config's folder."""

    def load(function: str) -> Any:
        file = _file_of(function, home)
        return load_function(f"{file}:{function.rpartition(':')[2]}" if file else function)

    arguments = dict(settings)
    for key in _PATH_KEYS & settings.keys():
        paths = _paths(settings[key], home)
        arguments[key] = paths if isinstance(settings[key], list) else paths[0]
    arguments["criteria"] = [_criterion(each, load) for each in settings.get("criteria", ())]
    if "metric" in settings:
        arguments["metric"] = load(settings["metric"])
    return arguments


def inputs_of(settings: Settings, home: Path) -> dict[str, list[Path]]:
    """Return the files and folders that the settings read, by key."""
    keys = [key for key in settings if key in _PATH_KEYS - _DESTINATIONS]
    inputs = {key: _paths(settings[key], home) for key in keys}
    functions = (each.get("function", "") for each in settings.get("criteria", ()))
    inputs["criteria"] = [file for each in functions if (file := _file_of(each, home))]
    inputs["metric"] = list(filter(None, [_file_of(settings.get("metric", ""), home)]))
    return {key: paths for key, paths in inputs.items() if paths}


def path_from(home: Path, text: str) -> Path:
    return home / os.path.expanduser(text)  # noqa: PTH111 (Path's raises on an unknown user.)


def _paths(value: str | list[str], home: Path) -> list[Path]:
    return [path_from(home, text) for text in ([value] if isinstance(value, str) else value)]


def _file_of(function: str, home: Path) -> Path | None:
    place = function.rpartition(":")[0]
    return path_from(home, place) if place.endswith(".py") else None


def _criterion(table: Mapping[str, Any], load: Callable[[str], Any]) -> Criterion:
    values = dict(table)
    name = str(values.pop("kind", ""))
    if name not in _CRITERIA:
        raise InputError(f"the kind of a criterion cannot be {name!r}", suggest(name, _CRITERIA))
    kind = _CRITERIA[name]
    values = checked(values, get_type_hints(kind) | ({"function": str} if kind is Custom else {}))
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


def checked(table: Mapping[str, Any], types: Mapping[str, Any]) -> dict[str, Any]:
    """Return the table after checking that each key is in `types` and each value has its type."""
    for key in table:
        if key not in types:
            raise InputError(f"there is no key {key!r}", suggest(key, types))
    return {key: _checked_value(key, value, types[key]) for key, value in table.items()}


def _checked_value(key: str, value: Any, kind: Any) -> Any:
    adapter: TypeAdapter[Any] = TypeAdapter(kind)
    problems = []
    # As in `castguard.run`, one item may stand for a list of one.
    for form in (value, [value]):
        try:
            adapter.validate_python(form, strict=True)
        except ValidationError as error:
            problems.append(error.errors()[0])
        else:
            return form
    # Where a list is due and one item was given, the fault lies in that item.
    wants_list = problems[0]["type"] in ("is_instance_of", "sequence_str")
    step = problems[wants_list]["msg"].replace("Input should be", "It must be")
    step = step.replace("a valid ", "a ").replace("a integer", "an integer")
    step = step.replace("dictionary", "table")
    raise InputError(f"{key} cannot be {one_line(repr(value), 80)}", f"{step}.")
