"""Read one file and work out its migration. No fault in a file stops the others."""

import re
from dataclasses import dataclass, field
from pathlib import Path

from castguard.base.text import one_line
from castguard.commands.migrate import advice
from castguard.commands.migrate.edits import UnsafeError, settled
from castguard.commands.migrate.findings import Findings
from castguard.commands.migrate.goal import Goal
from castguard.commands.migrate.languages import MIGRATIONS, OTHER, PYTHON, language_of
from castguard.commands.migrate.mentions import RELEVANT, mentions
from castguard.commands.migrate.source import Source
from castguard.commands.migrate.trtexec_flags import REMOVED_FLAG, SIGN_OF_TRTEXEC

_BUILDS = re.compile(r"create_?[nN]etwork|Create(Config|Network)|trtexec")
_USES = re.compile(
    r"^[ \t]*(?:from|import|#[ \t]*include)\b.*"
    r"|(?<![\w-])[\w-]+(?=\.(?:sh|bash|mk|bat|cmd|ps1|ya?ml)\b)",
    re.MULTILINE,
)
_NO_SOURCE = Source.decode(b"", is_python=False)


@dataclass
class ReadFile:
    path: Path
    language: str
    # Kept only for a file that has to do with TensorRT.
    source: Source = _NO_SOURCE
    findings: Findings = field(default_factory=Findings)
    is_left_alone: bool = False
    names_trtexec: bool = False
    has_flags: bool = False
    # The stems of the files that it may import, include or run.
    uses: frozenset[str] = frozenset()

    def leave_alone(self, offset: int, problem: str, next_step: str) -> None:
        self.is_left_alone = True
        self.findings.note(offset, f"{problem}, so it is left alone", next_step)


def read_file(path: Path, is_named: bool, goal: Goal) -> ReadFile | None:
    """Read a file and work out its edits. None if its language cannot hold a build."""
    if (language := language_of(path, is_named)) is None:
        return None
    file = ReadFile(path, language)
    try:
        source = Source.decode(path.read_bytes(), language == PYTHON)
    except (OSError, UnicodeError, LookupError) as error:
        reason = getattr(error, "strerror", None) or error
        file.leave_alone(0, f"it cannot be read ({reason})", "Mend that, or use --skip.")
        return file
    file.names_trtexec = language != "markdown" and bool(SIGN_OF_TRTEXEC.search(source.text))
    file.has_flags = bool(REMOVED_FLAG.search(source.text))
    if file.names_trtexec or file.has_flags:
        file.uses = frozenset(re.findall(r"[\w-]+", " ".join(_USES.findall(source.text))))
    if language == OTHER:
        if mentions(source.text):
            file.source = source
            file.leave_alone(0, "this kind of file is not rewritten", "Migrate it by hand.")
            _list_mentions(file)
    elif is_named or goal.trtexec_neighbours or RELEVANT.search(source.text):
        file.source = source
        _migrate(file, is_named, goal)
    return file


def _migrate(file: ReadFile, is_named: bool, goal: Goal) -> None:
    source = file.source
    try:
        if source.encode(source.text) != source.data:
            raise UnsafeError(f"it cannot be written back as {source.encoding}")
        findings = MIGRATIONS[file.language](source.text, goal=goal)
        findings.edits = settled(findings.edits)
        file.findings = findings
        return
    except UnsafeError as error:
        offset, problem = error.offset, str(error)
    except (RecursionError, MemoryError):
        offset, problem = 0, "it nests too deeply"
    except Exception as error:
        offset, problem = 0, f"castguard failed on it ({type(error).__name__}: {one_line(error)})"
    # Much C++ that includes TensorRT is beyond a parser without macros, and builds nothing.
    matters = mentions(source.text) or _BUILDS.search(source.text)
    if matters or is_named or file.language == PYTHON:
        file.leave_alone(offset, problem, "Mend it and run again, or migrate it by hand.")
        _list_mentions(file)


def _list_mentions(file: ReadFile) -> None:
    for found in mentions(file.source.text):
        next_step = advice.TRTEXEC if found[0].startswith("--") else advice.UNKNOWN_USE
        file.findings.note(found.start(), f"`{found[0]}` is gone from TensorRT 11", next_step)
