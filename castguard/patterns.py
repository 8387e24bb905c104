"""How users name nodes, inputs and outputs."""

import re
from collections.abc import Iterable, Sequence

from castguard.errors import InputError, suggest


def matching(pattern: str, names: Sequence[str], option: str) -> list[str]:
    """An exact name selects itself alone, so `Add_1` never takes `Add_10`. Else it is a regex."""
    if pattern in names:
        return [pattern]
    try:
        expression = re.compile(pattern)
    except re.error as error:
        cause = f"{option} {pattern!r} is neither a name nor a regular expression ({error})"
        raise InputError(cause, suggest(pattern, names)) from error
    return [name for name in names if expression.search(name)]


def select(patterns: Iterable[str], names: Sequence[str], option: str, noun: str) -> list[str]:
    """The names that the patterns match. A pattern that matches none is an error."""
    chosen: dict[str, None] = {}
    for pattern in patterns:
        if not (found := matching(pattern, names, option)):
            raise InputError(f"{option} {pattern!r} matches no {noun}", suggest(pattern, names))
        chosen.update(dict.fromkeys(found))
    return list(chosen)
