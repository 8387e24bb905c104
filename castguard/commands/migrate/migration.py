"""Migrate files and folders."""

import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from castguard.base.errors import CastguardError
from castguard.base.formats.migration import BuildLines, FileResult, Leftover, Migration
from castguard.commands.migrate.discovery import find_files
from castguard.commands.migrate.edits import after_on_line, applied, line_number, line_start, moved
from castguard.commands.migrate.goal import Goal
from castguard.commands.migrate.reading import ReadFile, read_file
from castguard.commands.migrate.source import replace_file, unified_diff

_SILENCER = "castguard: ignore"


def migrate(
    paths: Sequence[Path], trt_version: str, write: bool, skipped: Sequence[str] = ()
) -> Migration:
    goal = Goal.of(trt_version)
    found = find_files(paths, skipped)
    # Everything is read before anything is written.
    files = [file for path, named in found.items() if (file := read_file(path, named, goal))]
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


def _with_neighbours(files: list[ReadFile], found: dict[Path, bool], goal: Goal) -> list[ReadFile]:
    """Read again each file whose flags may reach trtexec in another, through an import or a run."""
    runners = [file for file in files if file.names_trtexec]

    def reread(file: ReadFile) -> ReadFile:
        stems = frozenset(
            other.path.stem
            for other in (runners if file.has_flags and not file.is_left_alone else ())
            if other is not file and (other.path.stem in file.uses or file.path.stem in other.uses)
        )
        wider = replace(goal, trtexec_neighbours=stems)
        return (read_file(file.path, found[file.path], wider) if stems else None) or file

    return list(map(reread, files))


def _root_of(paths: Sequence[Path]) -> Path:
    """The folder in which the diff applies: this one, if it holds everything."""
    folders = [path if path.is_dir() else path.parent for path in map(Path.resolve, paths)]
    if all(folder.is_relative_to(Path.cwd()) for folder in folders):
        return Path.cwd()
    return Path(os.path.commonpath(folders))


def _finish(file: ReadFile, root: Path, write: bool) -> FileResult:
    source, findings = file.source, file.findings
    name = file.path.relative_to(root).as_posix()
    result = FileResult(path=name, language=file.language, status="unchanged")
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
                problem = f"it cannot be written ({error.strerror})"
                file.leave_alone(0, problem, "Mend that and run again.")
    if file.is_left_alone:
        result.status = "left alone"

    def line_of(offset: int) -> int:
        """The line of an offset into the original text, in the file as it is now."""
        if result.status == "changed":
            return line_number(text, moved(offset, findings.edits))
        return line_number(source.text, offset)

    for build in sorted(findings.builds, key=lambda build: build.offset):
        if lines := build.run_lines():
            result.builds.append(BuildLines(line=line_of(build.offset), run=lines))
    left: dict[tuple[int, str], Leftover] = {}
    for note in sorted(findings.notes, key=lambda note: note.offset):
        if _SILENCER not in after_on_line(source.text, line_start(source.text, note.offset)):
            item = Leftover(line=line_of(note.offset), problem=note.problem, advice=note.advice)
            left.setdefault((item.line, item.advice), item)
    result.left = list(left.values())
    return result
