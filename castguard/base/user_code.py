"""Run the Python files that users name, such as `--calib app.py` and `--metric app.py:f`."""

import contextlib
import runpy
import sys
from collections.abc import Iterator
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

from castguard.base.errors import CastguardError, InputError, suggest
from castguard.base.files import require_file
from castguard.base.text import one_line


@contextlib.contextmanager
def running_from(folder: Path) -> Iterator[None]:
    """Let code import the modules in `folder`, and print to stderr, as stdout may carry JSON."""
    sys.path.insert(0, str(folder))
    try:
        with contextlib.redirect_stdout(sys.stderr):
            yield
    finally:
        with contextlib.suppress(ValueError):
            sys.path.remove(str(folder))


@contextlib.contextmanager
def explaining_user_errors(what: str) -> Iterator[None]:
    """Raise whatever the user's code raises as an InputError that names `what`."""
    try:
        yield
    except (CastguardError, MemoryError):
        raise
    except (Exception, SystemExit) as error:
        cause = f"{what} raised {type(error).__name__}: {one_line(error)}"
        raise InputError(cause, "Run with --debug for its traceback.") from error


def load_function(text: str, flag: str = "--criterion") -> Any:
    """Return the function named as FILE.py:FUNCTION or MODULE:FUNCTION."""
    place, name = text.rsplit(":", 1)
    with explaining_user_errors(f"loading {flag} {text}"):
        if not place.endswith(".py"):
            return resolve_name(text)
        require_file(path := Path(place), "Python file")
        with running_from(path.resolve().parent):
            defined = runpy.run_path(place, run_name=path.stem)
    functions = {key: value for key, value in defined.items() if callable(value)}
    if name not in functions:
        step = f"Name one as {path}:FUNCTION. {suggest(name, functions)}"
        raise InputError(f"{path} defines no function {name!r}", step)
    wrapped = running_from(path.resolve().parent)(functions[name])
    # Reports show this name, which a callable object lacks.
    wrapped.__name__ = getattr(functions[name], "__name__", name)
    return wrapped
