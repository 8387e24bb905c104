"""Migrate files and folders. An error in one file does not stop the others."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from castguard.base.errors import CastguardError
from castguard.base.formats.migration import BuildLines, FileResult, Leftover, Migration
from castguard.base.text import one_line
from castguard.commands.migrate import edits
from castguard.commands.migrate.edits import UnsafeError, line_number
from castguard.commands.migrate.files import Source, find_files, replace_file, unified_diff
from castguard.commands.migrate.findings import Findings
from castguard.commands.migrate.languages import MIGRATIONS, OTHER, PYTHON, language_of
from castguard.commands.migrate.spellings import RELEVANT, REMOVED_FLAG, SIGN_OF_TRTEXEC, mentions
from castguard.commands.migrate.versions import Goal

_SILENCER = "castguard: ignore"
_BUILDS = re.compile(r"create_?[nN]etwork|Create(Config|Network)|trtexec")
_USES = re.compile(
    r"^[ \t]*(?:from|import|#[ \t]*include)\b.*"
    r"|(?<![\w-])[\w-]+(?=\.(?:sh|bash|mk|bat|cmd|ps1|ya?ml)\b)",
    re.MULTILINE,
)
_NO_SOURCE = Source.decode(b"", is_python=False)


@dataclass
class _File:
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


def migrate(
    paths: Sequence[Path], trt_version: str, write: bool, skipped: Sequence[str] = ()
) -> Migration:
    goal = Goal.of(trt_version)
    found = find_files(paths, skipped)
    # Everything is read before anything is written.
    files = [file for path, named in found.items() if (file := _read_file(path, named, goal))]
    files = _with_neighbours(files, found, goal)
    root = _root_of(paths)
    try:
        results = [_finish(file, root, write) for file in files]
    except KeyboardInterrupt as error:
        if not write:
            raise
        problem = "interrupted while writing; each file is whole. Run again to finish."
        raise CastguardError(problem) from error
    return Migration(
        trt_version=trt_version,
        root=str(root),
        files_read=len(files),
        files=[r for r in results if r.status != "unchanged" or r.builds or r.left],
    )


def _with_neighbours(files: list[_File], found: dict[Path, bool], goal: Goal) -> list[_File]:
    """Read again each file whose flags may reach trtexec in another, through an import or a run."""
    runners = [file for file in files if file.names_trtexec]

    def reread(file: _File) -> _File:
        stems = frozenset(
            other.path.stem
            for other in (runners if file.has_flags and not file.is_left_alone else ())
            if other is not file and (other.path.stem in file.uses or file.path.stem in other.uses)
        )
        wider = replace(goal, trtexec_neighbours=stems)
        return (_read_file(file.path, found[file.path], wider) if stems else None) or file

    return list(map(reread, files))


def _root_of(paths: Sequence[Path]) -> Path:
    """Return the folder in which the diff applies: the working folder, if it contains all paths."""
    folders = [path if path.is_dir() else path.parent for path in map(Path.resolve, paths)]
    if all(folder.is_relative_to(Path.cwd()) for folder in folders):
        return Path.cwd()
    return Path(os.path.commonpath(folders))


def _finish(file: _File, root: Path, write: bool) -> FileResult:
    source, findings = file.source, file.findings
    name = file.path.relative_to(root).as_posix()
    result = FileResult(path=name, language=file.language, status="unchanged")
    text = edits.applied(source.text, findings.edits)
    if text != source.text:
        data = source.encode(text)
        result.status = "would change"
        if not source.encoding.startswith("utf-16"):
            result.diff = unified_diff(name, source.data, data).decode("utf-8", "surrogateescape")
        if write:
            try:
                replace_file(file.path, source.data, data)
                result.status = "changed"
            except OSError as error:
                problem = f"it cannot be written ({error.strerror})"
                file.leave_alone(0, problem, "Fix that and run again.")
    if file.is_left_alone:
        result.status = "left alone"

    def line_of(offset: int) -> int:
        """Return the line, in the file as it now is, of an offset into the original text."""
        if result.status == "changed":
            return line_number(text, edits.moved(offset, findings.edits))
        return line_number(source.text, offset)

    for build in sorted(findings.builds, key=lambda build: build.offset):
        if lines := build.run_lines():
            result.builds.append(BuildLines(line=line_of(build.offset), run=lines))
    left: dict[tuple[int, str], Leftover] = {}
    for note in sorted(findings.notes, key=lambda note: note.offset):
        line = edits.after_on_line(source.text, edits.line_start(source.text, note.offset))
        if _SILENCER not in line:
            item = Leftover(line=line_of(note.offset), problem=note.problem, advice=note.advice)
            left.setdefault((item.line, item.advice), item)
    result.left = list(left.values())
    return result


def _read_file(path: Path, is_named: bool, goal: Goal) -> _File | None:
    """Read a file and work out its edits. None if its language cannot contain a build."""
    if (language := language_of(path, is_named)) is None:
        return None
    file = _File(path, language)
    try:
        source = Source.decode(path.read_bytes(), language == PYTHON)
    except (OSError, UnicodeError, LookupError) as error:
        reason = getattr(error, "strerror", None) or error
        file.leave_alone(0, f"it cannot be read ({reason})", "Fix that, or use --skip.")
        return file
    file.names_trtexec = language != "markdown" and bool(SIGN_OF_TRTEXEC.search(source.text))
    file.has_flags = bool(REMOVED_FLAG.search(source.text))
    if file.names_trtexec or file.has_flags:
        file.uses = frozenset(re.findall(r"[\w-]+", " ".join(_USES.findall(source.text))))
    if language == OTHER:
        if mentions(source.text):
            file.source = source
            file.leave_alone(0, "this kind of file is not rewritten", "Migrate it by hand.")
            file.findings.note_mentions(mentions(source.text))
    elif is_named or goal.trtexec_neighbours or RELEVANT.search(source.text):
        file.source = source
        _find_edits(file, is_named, goal)
    return file


def _find_edits(file: _File, is_named: bool, goal: Goal) -> None:
    source = file.source
    try:
        if source.encode(source.text) != source.data:
            raise UnsafeError(f"it cannot be written back as {source.encoding}")
        findings = MIGRATIONS[file.language](source.text, goal=goal)
        findings.edits = edits.settled(findings.edits)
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
        file.leave_alone(offset, problem, "Fix it and run again, or migrate it by hand.")
        file.findings.note_mentions(mentions(source.text))
