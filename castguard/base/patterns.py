"""How users name nodes, inputs and outputs."""

import math
import re
from collections.abc import Iterable, Sequence

from castguard.base.errors import InputError, suggest
from castguard.base.text import one_line

_LEAST_COUNT = re.compile(r"\{(\d+)[,}]")
_MOST_REPEATS = 100_000
_SECONDS_FOR_A_NAME = 1.0


def matching(pattern: str, names: Sequence[str], option: str) -> list[str]:
    """Return the names that a regex matches. An exact name matches only itself."""
    if pattern in names:
        return [pattern]
    import regex  # Here, because it is slow to import and most runs have no pattern.

    shown = f"{option} {one_line(repr(pattern), 200)}"
    try:
        re.compile(pattern)
        # Unlike `re`, `regex` can give up in time. But it writes counted repeats out.
        if math.prod(int(count) or 1 for count in _LEAST_COUNT.findall(pattern)) > _MOST_REPEATS:
            raise OverflowError("it repeats more often than any name is long")
        expression = regex.compile(pattern)
        return [name for name in names if expression.search(name, timeout=_SECONDS_FOR_A_NAME)]
    except TimeoutError as error:
        step = "Write it without a repeat inside a repeat."
        raise InputError(f"{shown} takes too long to match", step) from error
    except (re.error, regex.error, OverflowError, RecursionError, ValueError) as error:
        problem = "it nests too deeply" if isinstance(error, RecursionError) else error
        cause = f"{shown} is neither a name nor a regular expression ({problem})"
        raise InputError(cause, suggest(pattern, names)) from error


def select(patterns: Iterable[str], names: Sequence[str], option: str, noun: str) -> list[str]:
    """Return the names that the patterns match. A pattern that matches none is an error."""
    chosen: dict[str, None] = {}
    for pattern in patterns:
        if not (found := matching(pattern, names, option)):
            raise InputError(f"{option} {pattern!r} matches no {noun}", suggest(pattern, names))
        chosen.update(dict.fromkeys(found))
    return list(chosen)
