"""Load the function of a user's own criterion."""

import importlib
import runpy
from typing import Any

from castguard.base.errors import InputError
from castguard.base.text import one_line


def load_function(text: str, flag: str = "--criterion") -> Any:
    place, name = text.rsplit(":", 1)
    try:
        is_file = place.endswith(".py")
        return (runpy.run_path(place) if is_file else vars(importlib.import_module(place)))[name]
    except Exception as error:  # The user's module may raise anything.
        cause = f"{flag} {text} does not load: {type(error).__name__}: {one_line(error)}"
        raise InputError(
            cause, "Name a function in a .py file or in an importable module."
        ) from error
