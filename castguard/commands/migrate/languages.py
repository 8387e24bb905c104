"""Tell a file's language, and hand it to the code that migrates it."""

import re
from collections.abc import Callable
from functools import partial
from pathlib import Path

from castguard.commands.migrate import advice, views
from castguard.commands.migrate.code import migrate_code
from castguard.commands.migrate.cpp_tree import parse_cpp
from castguard.commands.migrate.findings import Findings
from castguard.commands.migrate.goal import Goal
from castguard.commands.migrate.mentions import PYTHON_BUILD_WORDS, REMOVED_API
from castguard.commands.migrate.python_tree import parse_python, syntax_error_line
from castguard.commands.migrate.trtexec import migrate_commands

PYTHON, OTHER = "python", "other"

_FILE_NAMES = {
    PYTHON: r".*\.pyw?",
    "c++": r".*\.(cc|cp|cpp|cxx|c\+\+|cu|cuh|h|hh|hpp|hxx|inl|ipp|tpp)",
    "shell": r".*\.(sh|bash|zsh|ksh|slurm|sbatch)",
    "windows": r".*\.(bat|cmd|ps1)",
    "yaml": r".*\.ya?ml",
    "markdown": r".*\.(md|mdx|markdown)",
    "make": r"(gnu)?makefile(\..*)?|.*\.(mk|mak|make)",
    "docker": r"(docker|container)file([._-].*)?|.*\.(docker|container)file",
    # Build code that is listed, but not rewritten.
    OTHER: r".*\.(ipynb|cmake|pyx|rst|toml|env|bzl)|cmakelists\.txt|(jenkins|just|earth)file",
}
_INTERPRETERS = {PYTHON: r"python", "shell": r"\b(ba|z|da|k)?sh\b", "make": r"\bmake\b"}


def _migrate_python(text: str, goal: Goal) -> Findings:
    # LibCST takes about a second for a long file, and most that import TensorRT only run engines.
    may_build = goal.trtexec_neighbours or PYTHON_BUILD_WORDS.search(text)
    if not may_build and syntax_error_line(text) is None:
        return Findings()
    return migrate_code(text, parse_python, goal)


def _migrate_markdown(text: str, goal: Goal) -> Findings:
    findings = migrate_commands(text, views.markdown_view, goal)
    # An excerpt does not show what its names stand for or who reads them, so it is only listed.
    for span in views.program_fences(text):
        for found in REMOVED_API.finditer(text, *span):
            problem = f"`{found[0]}` is gone from TensorRT 11"
            findings.note(found.start(), problem, advice.UNKNOWN_USE)
    return findings


MIGRATIONS: dict[str, Callable[..., Findings]] = {
    PYTHON: _migrate_python,
    "c++": partial(migrate_code, parse=parse_cpp),
    "shell": partial(migrate_commands, view_of=views.shell_view),
    "windows": partial(migrate_commands, view_of=views.windows_view),
    "yaml": partial(migrate_commands, view_of=views.yaml_view),
    "markdown": _migrate_markdown,
    "make": partial(migrate_commands, view_of=views.make_view),
    "docker": partial(migrate_commands, view_of=views.docker_view),
}


def language_of(path: Path, is_named: bool) -> str | None:
    """The file's language by its name, or else by its first line. None if it has none."""
    for language, pattern in _FILE_NAMES.items():
        if re.fullmatch(pattern, path.name.lower()):
            return language
    if path.suffix and not is_named:
        return None
    try:
        with path.open("rb") as file:
            line = file.readline(200).decode("utf-8-sig", "replace")
    except OSError:
        return OTHER if is_named else None
    for language, pattern in _INTERPRETERS.items():
        if line.startswith("#!") and re.search(pattern, line):
            return language
    # A model that a wildcard took along is not worth reading.
    is_binary = re.search("[\0-\b]", line)
    return OTHER if is_named and not is_binary else None
