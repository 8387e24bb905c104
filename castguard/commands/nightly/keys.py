"""Check the keys and values of one table of the config."""

from collections.abc import Mapping
from typing import Any

from pydantic import TypeAdapter, ValidationError

from castguard.base.errors import InputError, suggest
from castguard.base.text import one_line


def checked(table: Mapping[str, Any], types: Mapping[str, Any]) -> dict[str, Any]:
    """The table, once each key is one of `types` and each value is of its key's type."""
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
