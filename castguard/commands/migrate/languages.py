"""Detect a file's language, and migrate its text."""

import re
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

from castguard.commands.migrate import advice, views
from castguard.commands.migrate.builder_flags import BuilderFlags, rewrite_polygraphy
from castguard.commands.migrate.cpp_tree import parse_cpp
from castguard.commands.migrate.edits import UnsafeError, applied, inverse, moved
from castguard.commands.migrate.findings import Findings, Request
from castguard.commands.migrate.leftovers import leftovers
from castguard.commands.migrate.network_flags import NetworkFlags
from castguard.commands.migrate.pins import Pins
from castguard.commands.migrate.pruning import pruned_edits
from castguard.commands.migrate.python_tree import parse_python, syntax_error_line
from castguard.commands.migrate.rewrite import Rewrite
from castguard.commands.migrate.spellings import PYTHON_BUILD_WORDS, REMOVED_API
from castguard.commands.migrate.tree import Program
from castguard.commands.migrate.trtexec import migrate_commands
from castguard.commands.migrate.versions import Goal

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
    return _migrate_code(text, parse_python, goal)


def _migrate_markdown(text: str, goal: Goal) -> Findings:
    findings = migrate_commands(text, views.markdown_view, goal)
    # An excerpt does not show what its names stand for or who reads them, so it is only listed.
    for span in views.program_fences(text):
        findings.note_mentions(REMOVED_API.finditer(text, *span))
    return findings


def language_of(path: Path, is_named: bool) -> str | None:
    """Return the file's language by its name, or else by its first line. None if it has none."""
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


def _migrate_code(text: str, parse: Callable[[str], Program], goal: Goal) -> Findings:
    rewrite = Rewrite(parse(text), goal)
    findings = rewrite.findings
    NetworkFlags(rewrite).run()
    BuilderFlags(rewrite).run()
    Pins(rewrite).run()
    rewrite_polygraphy(rewrite)
    _collect_builds(rewrite)
    findings.edits = pruned_edits(rewrite)
    # What is left is read from the result, so a second run lists the same.
    result = rewrite
    if findings.edits:
        try:
            result = Rewrite(parse(applied(text, findings.edits)), goal)
        except UnsafeError as error:
            place = moved(error.offset, inverse(findings.edits))
            raise UnsafeError("its rewrite would not parse", place) from error
    back = inverse(findings.edits)
    findings.notes += [replace(note, offset=moved(note.offset, back)) for note in leftovers(result)]
    return findings


def _collect_builds(rewrite: Rewrite) -> None:
    builds, findings = rewrite.builds, rewrite.findings
    for sign in builds.dla.values():
        if builds.is_frozen(sign):
            findings.note(sign.start, advice.DLA_PROBLEM, advice.DLA)
    for network, build in builds.found.items():
        wanted = list(dict.fromkeys(request.precision.upper() for request in build.requests))
        if builds.is_hand_built(network) and wanted:
            means = "casts" if {*wanted} <= {"FP16", "BF16"} else "casts and Q/DQ"
            todo = f"this hand-built network needs {means} to run in {' or '.join(wanted)}."
            rewrite.leave_todo(network, todo)
            if builds.is_parsed(network):
                findings.add_build(build)
        elif wanted:
            findings.add_build(build)
        elif build.pins and not builds.networks_of(network):
            # A helper that only pins layers: its callers are in other files.
            build.requests.append(Request("fp16"))
            findings.add_build(build)


MIGRATIONS: dict[str, Callable[..., Findings]] = {
    PYTHON: _migrate_python,
    "c++": partial(_migrate_code, parse=parse_cpp),
    "shell": partial(migrate_commands, view_of=str),
    "windows": partial(migrate_commands, view_of=views.windows_view),
    "yaml": partial(migrate_commands, view_of=views.yaml_view),
    "markdown": _migrate_markdown,
    "make": partial(migrate_commands, view_of=views.make_view),
    "docker": partial(migrate_commands, view_of=views.docker_view),
}
