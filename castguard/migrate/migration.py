"""Migrate files and folders."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from castguard.errors import InputError
from castguard.migrate import advice
from castguard.migrate.diff import unified_diff
from castguard.migrate.discovery import find_files
from castguard.migrate.edits import (
    UnsafeError,
    after_on_line,
    applied,
    line_number,
    line_start,
    moved,
    settled,
)
from castguard.migrate.findings import Findings, Note
from castguard.migrate.languages import (
    MIGRATIONS,
    OTHER,
    PYTHON,
    language_by_first_line,
    language_by_name,
)
from castguard.migrate.mentions import RELEVANT, mentions
from castguard.migrate.schema import BuildLines, FileResult, Leftover, Migration
from castguard.migrate.source import Source, replace_file

_FIRST_STRONG, _FIRST_STRONG_DLA = (10, 12), (11, 4, 1)
_SILENCER = "castguard: ignore"


@dataclass
class _File:
    path: Path
    language: str
    source: Source
    findings: Findings
    is_left_alone: bool = False


def migrate(
    paths: Sequence[Path], trt_version: str, write: bool, skipped: Sequence[str] = ()
) -> Migration:
    keeps_dla = _parse_version(trt_version) < _FIRST_STRONG_DLA
    found = find_files(paths, skipped)
    # Everything is read before anything is written.
    files = [file for path, named in found.items() if (file := _read(path, named, keeps_dla))]
    root = _root_of(paths)
    results = [_finish(file, root, write) for file in files]
    return Migration(
        trt_version=trt_version,
        root=str(root),
        files_read=len(files),
        files=[r for r in results if r.status != "unchanged" or r.builds or r.left],
    )


def _parse_version(text: str) -> tuple[int, ...]:
    if not re.fullmatch(r"v?\d{1,4}(\.\d{1,4}){0,3}", text):
        raise InputError(f"--trt-version cannot be {text!r}", "Write it like 10.12 or 11.4.1.")
    version = tuple(map(int, text.removeprefix("v").split(".")))
    if version < _FIRST_STRONG:
        cause = f"strong typing needs TensorRT 10.12 or later, not {text}"
        raise InputError(cause, "Name the version that you are moving to, such as 11.0.")
    return version


def _root_of(paths: Sequence[Path]) -> Path:
    """The folder in which the diff applies: this one, if it holds everything."""
    folders = [path if path.is_dir() else path.parent for path in map(Path.resolve, paths)]
    here = Path.cwd()
    return (
        here if all(f.is_relative_to(here) for f in folders) else Path(os.path.commonpath(folders))
    )


def _read(path: Path, is_named: bool, keeps_dla: bool) -> _File | None:
    language = language_by_name(path.name)
    source = Source.decode(b"", is_python=False)
    try:
        if language is None and (is_named or not path.suffix):
            with path.open("rb") as file:
                language = language_by_first_line(file.readline(200).decode("utf-8-sig", "replace"))
        if language is None and not is_named:
            return None
        source = Source.decode(path.read_bytes(), language == PYTHON)
    except (OSError, UnicodeError) as error:
        problem = f"it cannot be read ({getattr(error, 'strerror', None) or error})"
        note = Note(0, problem, "Mend that, or leave it out with --skip.")
        return (
            _File(path, language or OTHER, source, Findings(notes=[note]), True)
            if language or is_named
            else None
        )
    language = language or OTHER
    is_relevant = mentions(source.text) if language == OTHER else RELEVANT.search(source.text)
    if not is_relevant and (language == OTHER or not is_named):
        return _File(path, language, Source.decode(b"", is_python=False), Findings())
    try:
        if source.encode(source.text) != source.data:
            raise UnsafeError(f"it cannot be written back as {source.encoding}")
        findings = MIGRATIONS[language](source.text, keeps_dla=keeps_dla)
        findings.edits = settled(findings.edits)
    except (UnsafeError, RecursionError) as error:
        failure = error if isinstance(error, UnsafeError) else UnsafeError("it nests too deeply")
        return _left_alone(_File(path, language, source, Findings()), failure, is_named)
    return _File(path, language, source, findings)


def _left_alone(file: _File, error: UnsafeError, is_named: bool) -> _File:
    found = mentions(file.source.text)
    builds = re.search(r"create_?[nN]etwork|Create(Config|Network)|trtexec", file.source.text)
    # Much C++ that includes TensorRT is beyond a parser without macros, and builds nothing.
    if found or builds or is_named or file.language == PYTHON:
        file.is_left_alone = True
        next_step = "Migrate it by hand" + (
            "." if file.language == OTHER else ", or mend it and run again."
        )
        file.findings.note(error.offset, f"{error}, so it is left alone", next_step)
    for mention in found:
        next_step = advice.TRTEXEC if mention[0].startswith("--") else advice.FLAG
        file.findings.note(mention.start(), f"`{mention[0]}` is gone from TensorRT 11", next_step)
    return file


def _finish(file: _File, root: Path, write: bool) -> FileResult:
    source, findings = file.source, file.findings
    name = file.path.relative_to(root).as_posix()
    status = "left alone" if file.is_left_alone else "unchanged"
    result = FileResult.model_validate({"path": name, "language": file.language, "status": status})
    text = applied(source.text, findings.edits)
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
                result.status = "left alone"
                findings.note(
                    0, f"it was not written: {error.strerror}", "Mend that and run again."
                )

    def line_of(offset: int) -> int:
        """In the file as it is now."""
        if result.status == "changed":
            return line_number(text, moved(offset, findings.edits))
        return line_number(source.text, offset)

    for build in sorted(findings.builds, key=lambda build: build.offset):
        if lines := build.run_lines():
            result.builds.append(BuildLines(line=line_of(build.offset), run=lines))
    left = {
        (line_of(note.offset), note.advice): note
        for note in sorted(findings.notes, key=lambda note: -note.offset)
        if _SILENCER not in after_on_line(source.text, line_start(source.text, note.offset))
    }
    result.left = [
        Leftover(line=line, problem=note.problem, advice=note.advice)
        for (line, _), note in reversed(left.items())
    ]
    return result
