"""Load the function that --criterion, --metric or --op-reference names."""

from pathlib import Path
from pkgutil import resolve_name
from typing import Any

from castguard.base.user_code import explaining_user_errors, function_in_file, running_from


def load_function(text: str, flag: str = "--criterion") -> Any:
    """Return the function named as FILE.py:FUNCTION or MODULE:FUNCTION."""
    place, name = text.rsplit(":", 1)
    with explaining_user_errors(f"loading {flag} {text}"):
        if not place.endswith(".py"):
            return resolve_name(text)
        function = function_in_file(Path(place), name)
    wrapped = running_from(Path(place).resolve().parent)(function)
    # Reports show this name, which a callable object lacks.
    wrapped.__name__ = getattr(function, "__name__", name)
    return wrapped
