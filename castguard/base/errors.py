"""The errors that castguard raises on purpose."""

import contextlib
import difflib
import errno
import importlib.util
import sys
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from castguard.base.text import command_line, listed


class CastguardError(Exception):
    """Base of every error whose message is meant for the user."""


class InputError(CastguardError):
    """The model, the data or an option cannot be used. The command exits with 2."""

    def __init__(self, cause: str, next_step: str) -> None:
        super().__init__(cause, next_step)
        self.cause = cause
        self.next_step = next_step

    def __str__(self) -> str:
        return f"{self.cause.rstrip('. ')}. {self.next_step}"


class GraphError(CastguardError):
    """A graph is invalid, or a runtime refused it."""


class LoadError(GraphError):
    """A runtime refused a graph before it saw any data."""


class Refusal(GraphError):
    """TensorRT refused the node of this name. Without one, its parser refused the whole model."""

    def __init__(self, cause: str, node: str | None = None) -> None:
        super().__init__(cause)
        self.node = node


class IncompleteProfile(GraphError):
    """TensorRT's parser found an input for which the profile has no range."""


class NoCudaRuntime(GraphError):
    """An engine cannot run without libcudart."""


class Hang(GraphError):
    """A backend gave no answer in time."""


class ConversionError(CastguardError):
    """A converter failed, or its result does not follow the plan."""


class BuildError(CastguardError):
    """A model of a bundle was refused or missed its budget, so nothing was published."""


def refusal_of(function: Callable[..., object], *arguments: object) -> str | None:
    """Call a function, and return the message of its GraphError if it raises one."""
    try:
        function(*arguments)
    except GraphError as error:
        return str(error)
    return None


def is_full_disk(error: BaseException) -> bool:
    return isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


def explain_os_error(error: OSError, path: Path | None = None) -> InputError:
    """Return `error` as a cause and a next step. It names `path`, or else the error's own file."""
    cause = f"cannot use {path or error.filename or 'the disk'}: {error.strerror or error}"
    if is_full_disk(error):
        return InputError(cause, "Make room on the disks of the output and of TMPDIR.")
    return InputError(cause, "Check the path and its permissions.")


@contextlib.contextmanager
def explaining_disk_faults(path: Path | None = None) -> Iterator[None]:
    """Raise any OSError as the InputError of `explain_os_error`."""
    try:
        yield
    except OSError as error:
        raise explain_os_error(error, path) from error


def suggest(wanted: str, known: Iterable[str]) -> str:
    """Return a sentence that offers the names nearest to a misspelt one."""
    names = list(dict.fromkeys(known))
    lowered = {name.lower(): name for name in names}
    near = difflib.get_close_matches(wanted.lower(), lowered, n=3, cutoff=0.4)
    if near:
        return f"Did you mean {' or '.join(repr(lowered[name]) for name in near)}?"
    return f"Choose from {listed(names)}." if names else "There are none to choose from."


def install_command(requirement: str) -> str:
    """Return the shell line that installs into this Python: with pip, or else with uv."""
    if importlib.util.find_spec("pip"):
        return command_line([sys.executable, "-m", "pip", "install", requirement])
    return command_line(["uv", "pip", "install", "--python", sys.executable, requirement])


def install_step(extra: str) -> str:
    """Return the advice to install one of castguard's extras."""
    return f"Run `{install_command(f'castguard[{extra}]')}`."
