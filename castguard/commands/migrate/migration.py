"""Migrate files and folders: find and decode each file, and then diff or replace it."""

import codecs
import difflib
import errno
import io
import os
import re
import shutil
import subprocess
import tokenize
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from fnmatch import fnmatch
from functools import partial
from pathlib import Path

from castguard.base.errors import CastguardError, InputError, suggest
from castguard.base.files import EARLIER, atomic_write, make_parents, next_numbered
from castguard.base.formats.migration import BuildLines, FileResult, Leftover, Migration
from castguard.base.text import one_line
from castguard.commands.migrate import edits, frontends, spellings, views
from castguard.commands.migrate.cpp_tree import parse_cpp
from castguard.commands.migrate.edits import UnsafeError, line_number
from castguard.commands.migrate.findings import Findings
from castguard.commands.migrate.programs import migrate_code, migrate_python
from castguard.commands.migrate.spellings import SIGN_OF_TRTEXEC, mentions
from castguard.commands.migrate.trtexec import migrate_commands
from castguard.commands.migrate.versions import Goal

_SKIPPED_FOLDERS = {".git", ".hg", ".svn", ".tox", "__pycache__", "node_modules", "site-packages"}
# A folder that contains one of these is an environment or a build tree.
_GENERATED_SIGNS = {"pyvenv.cfg", "conda-meta", "CMakeCache.txt"}
_MARKS = {
    codecs.BOM_UTF8: "utf-8",
    codecs.BOM_UTF16_LE: "utf-16-le",
    codecs.BOM_UTF16_BE: "utf-16-be",
}

PYTHON, OTHER, SETTINGS = "python", "other", "settings"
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
    # Searched only for the settings of `frontends`.
    SETTINGS: r".*\.(pbtxt|txt|json|ini|cfg|conf|config|properties|service|envrc|j2|jinja2?|tmpl"
    r"|template|in|c|cs|go|java|js|rs|ts)|\.env\..*",
}
_INTERPRETERS = {PYTHON: r"python", "shell": r"\b(ba|z|da|k)?sh\b", "make": r"\bmake\b"}

# The ending of a copy that --write keeps, which no compiler or test runner then picks up.
_ORIGINAL = ".orig"
# In removed text: a choice for single layers or tensors, which took work to find.
_PIN = re.compile(r"(?i)precision|type|range|format|calib")
# A larger text or JSON file is data.
_MOST_SETTINGS_BYTES = 2**20
_SILENCER = "castguard: ignore"
_BUILDS = re.compile(r"create_?[nN]etwork|Create(Config|Network)|trtexec")
_USES = re.compile(
    r"^[ \t]*(?:from|import|#[ \t]*include)\b.*"
    r"|(?<![\w-])[\w-]+(?=\.(?:sh|bash|mk|bat|cmd|ps1|ya?ml)\b)",
    re.MULTILINE,
)


def _find_files(paths: Sequence[Path], skipped: Sequence[str]) -> dict[Path, bool]:
    """Return each file's real path, and whether the user named it."""
    files: dict[Path, bool] = {}
    for path in paths:
        if path.is_dir():
            for file in _walk(path.resolve(), skipped):
                files.setdefault(file, False)
        elif path.is_file():
            files[path.resolve()] = True
        elif path.is_symlink() and not path.exists():
            raise InputError(f"{path} is a link that leads nowhere", "Check its target.")
        elif path.exists():
            raise InputError(f"{path} is neither a file nor a folder", "Name source files.")
        else:
            siblings = [sibling.name for sibling in path.parent.glob("*")]
            hint = suggest(path.name, siblings) if siblings else "Check the path."
            raise InputError(f"{path} does not exist", hint)
    return files


def _walk(root: Path, skipped: Sequence[str]) -> Iterator[Path]:
    ignored = _ignored_by_git(root)

    def is_wanted(path: Path) -> bool:
        spellings = path.name, path.relative_to(root).as_posix()
        is_skipped = any(fnmatch(s, glob.rstrip("/")) for glob in skipped for s in spellings)
        # A link's target is reached by its own name, or is not part of the tree.
        return not (is_skipped or path in ignored or path.is_symlink())

    for parent, folders, files in os.walk(root, onerror=_refuse):
        folder = Path(parent)
        if folder != root and _GENERATED_SIGNS & {*folders, *files}:
            folders.clear()
            continue
        kept = sorted(set(folders) - _SKIPPED_FOLDERS)
        folders[:] = [name for name in kept if is_wanted(folder / name)]
        yield from (p for name in sorted(files) if is_wanted(p := folder / name) and p.is_file())


def _refuse(error: OSError) -> None:
    cause = f"cannot read the folder {error.filename}: {error.strerror}"
    raise InputError(cause, "Check its permissions, or leave it out with --skip.")


def _ignored_by_git(root: Path) -> set[Path]:
    git = ["git", "-c", "core.fsmonitor=false"]
    listing = ["ls-files", "-z", "--others", "--ignored", "--exclude-standard", "--directory"]
    try:
        done = subprocess.run([*git, *listing], cwd=root, capture_output=True, check=True)
    except (OSError, subprocess.CalledProcessError):
        return set()  # There is no git, or no repository.
    return {root / os.fsdecode(name) for name in done.stdout.split(b"\0") if name}


@dataclass(frozen=True)
class _Source:
    data: bytes = b""
    text: str = ""
    mark: bytes = b""
    encoding: str = "utf-8"
    ends_lines_with_cr: bool = False

    @classmethod
    def decode(cls, data: bytes, is_python: bool) -> "_Source":
        """Decode reversibly: bytes that are not UTF-8 pass through, whatever their encoding."""
        mark = next((mark for mark in _MARKS if data.startswith(mark)), b"")
        encoding = _MARKS.get(mark, "utf-8")
        if is_python and not mark:
            with suppress(SyntaxError):
                encoding = tokenize.detect_encoding(io.BytesIO(data).readline)[0]
        text = data[len(mark) :].decode(encoding, "surrogateescape")
        uses_cr = "\r" in text and "\n" not in text
        return cls(data, text.replace("\r", "\n") if uses_cr else text, mark, encoding, uses_cr)

    def encode(self, text: str) -> bytes:
        text = text.replace("\n", "\r") if self.ends_lines_with_cr else text
        return self.mark + text.encode(self.encoding, "surrogateescape")


def _replace_file(path: Path, old: bytes, new: bytes, original: Path | None) -> None:
    """Replace a file atomically, with its mode and owner if allowed. `original` gets a copy."""
    if not os.access(path, os.W_OK):
        raise OSError(errno.EACCES, "it is read-only")
    if path.read_bytes() != old:
        raise OSError(errno.EAGAIN, "it changed while castguard ran")
    for target in filter(None, (original, path)):
        # The source may be private, or lie in a private folder.
        make_parents(target, 0o700)
        with atomic_write(target, durable=True) as draft:
            draft.touch(0o600, exist_ok=False)
            draft.write_bytes(new if target == path else old)
            if hasattr(os, "chown"):
                with suppress(PermissionError):
                    os.chown(draft, path.stat().st_uid, path.stat().st_gid)
            shutil.copymode(path, draft)


def _unified_diff(name: str, old: bytes, new: bytes) -> bytes:
    """Return a diff that `git apply` and `patch -p1` take."""
    before, after = (io.BytesIO(data).readlines() for data in (old, new))
    headers = _header(f"a/{name}"), _header(f"b/{name}")
    lines = difflib.diff_bytes(difflib.unified_diff, before, after, *headers)
    no_line_end = b"\n\\ No newline at end of file\n"
    return b"".join(line if line.endswith(b"\n") else line + no_line_end for line in lines)


def _header(name: str) -> bytes:
    raw = os.fsencode(name)
    escaped = re.sub(rb'[\x00-\x1f\x7f"\\]', lambda found: b"\\%03o" % found[0][0], raw)
    if escaped != raw:
        return b'"%s"' % escaped
    # The tab tells `patch` where a name with spaces ends.
    return raw + b"\t" if b" " in raw else raw


def _migrate_markdown(text: str, goal: Goal) -> Findings:
    findings = migrate_commands(text, views.markdown_view, goal)
    # An excerpt does not show what its names stand for or who reads them, so it is only listed.
    for span in views.program_fences(text):
        findings.note_mentions(spellings.REMOVED_API.finditer(text, *span))
    return findings


MIGRATIONS: dict[str, Callable[..., Findings]] = {
    PYTHON: migrate_python,
    "c++": partial(migrate_code, parse=parse_cpp),
    "shell": partial(migrate_commands, view_of=str),
    "windows": partial(migrate_commands, view_of=views.windows_view),
    "yaml": partial(migrate_commands, view_of=views.yaml_view),
    "markdown": _migrate_markdown,
    "make": partial(migrate_commands, view_of=views.make_view),
    "docker": partial(migrate_commands, view_of=views.docker_view),
}


def _language_of(path: Path, is_named: bool) -> str | None:
    """Return the file's language by its name, or else by its first line. None if it has none."""
    if path.suffix == _ORIGINAL and not is_named:
        return None
    for language, pattern in _FILE_NAMES.items():
        if re.fullmatch(pattern, path.name.lower().removesuffix(_ORIGINAL)):
            if language == SETTINGS and is_named:
                return OTHER
            is_data = language == SETTINGS and path.stat().st_size > _MOST_SETTINGS_BYTES
            return None if is_data else language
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


@dataclass
class _File:
    path: Path
    language: str
    is_named: bool
    # Kept only for a file that has to do with TensorRT.
    source: _Source = field(default_factory=_Source)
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
    """Migrate the files at or under `paths`. An error in one file does not stop the others."""
    goal = Goal.of(trt_version)
    found = _find_files(paths, skipped)
    # Everything is read before anything is written.
    files = [file for path, named in found.items() if (file := _read_file(path, named))]
    runners = [file for file in files if file.names_trtexec]
    for file in files:
        _examine(file, replace(goal, trtexec_neighbours=_neighbours(file, runners)))
    home = Path(
        os.path.commonpath([p if p.is_dir() else p.parent for p in map(Path.resolve, paths)])
    )
    # The folder in which the diff applies.
    root = Path.cwd() if home.is_relative_to(Path.cwd()) else home
    kept = next_numbered(home / f"migrate.{EARLIER}")
    originals = [kept / f"{file.path.relative_to(home)}{_ORIGINAL}" for file in files]
    try:
        pairs = zip(files, originals, strict=True)
        results = [_finish(file, root, original if write else None) for file, original in pairs]
    except KeyboardInterrupt as error:
        if not write:
            raise
        problem = "interrupted while writing; each file is whole. Run again to finish."
        raise CastguardError(problem) from error
    shown = [each for each in results if each.status != "unchanged" or each.builds or each.left]
    done = Migration(trt_version=trt_version, root=str(root), files_read=len(files), files=shown)
    done.kept = kept.relative_to(root).as_posix() if kept.exists() else None
    return done


def _neighbours(file: _File, runners: list[_File]) -> frozenset[str]:
    """Return the stems of the files whose trtexec may get this one's flags, by import or a run."""
    return frozenset(
        other.path.stem
        for other in (runners if file.has_flags else ())
        if other is not file and (other.path.stem in file.uses or file.path.stem in other.uses)
    )


def _finish(file: _File, root: Path, original: Path | None) -> FileResult:
    """Return a file's result. With a path at which to keep the `original`, write it too."""
    source, findings = file.source, file.findings
    name = file.path.relative_to(root).as_posix()
    result = FileResult(path=name, language=file.language, status="unchanged")
    text = edits.applied(source.text, findings.edits)
    if text != source.text:
        data = source.encode(text)
        result.status = "would change"
        if not source.encoding.startswith("utf-16"):
            result.diff = _unified_diff(name, source.data, data).decode("utf-8", "surrogateescape")
        if original:
            has_pins = any(_PIN.search(source.text, start, end) for start, end, _ in findings.edits)
            try:
                _replace_file(file.path, source.data, data, original if has_pins else None)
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

    left: dict[tuple[int, str], Leftover] = {}
    builds = list(findings.builds)
    for note in sorted(findings.notes, key=lambda note: note.offset):
        line = edits.after_on_line(source.text, edits.line_start(source.text, note.offset))
        if _SILENCER not in line:
            item = Leftover(line=line_of(note.offset), problem=note.problem, advice=note.advice)
            left.setdefault((item.line, item.advice), item)
            builds += filter(None, [note.build])
    runs: dict[int, dict[str, None]] = defaultdict(dict)
    for build in sorted(builds, key=lambda build: build.offset):
        runs[line_of(build.offset)] |= dict.fromkeys(build.run_lines())
    result.builds = [BuildLines(line=at, run=list(lines)) for at, lines in runs.items() if lines]
    result.left = list(left.values())
    return result


def _read_file(path: Path, is_named: bool) -> _File | None:
    """Read a file. None if its language cannot contain a build."""
    if (language := _language_of(path, is_named)) is None:
        return None
    file = _File(path, language, is_named)
    try:
        source = _Source.decode(path.read_bytes(), language == PYTHON)
    except (OSError, UnicodeError, LookupError) as error:
        reason = getattr(error, "strerror", None) or error
        file.leave_alone(0, f"it cannot be read ({reason})", "Fix that, or use --skip.")
        return file
    text, may_run = source.text, language not in ("markdown", SETTINGS)
    file.has_flags = language != SETTINGS and bool(spellings.REMOVED_FLAG.search(text))
    file.names_trtexec = may_run and bool(SIGN_OF_TRTEXEC.search(text))
    if file.names_trtexec or file.has_flags:
        file.uses = frozenset(re.findall(r"[\w-]+", " ".join(_USES.findall(text))))
    signs = (spellings.RELEVANT, spellings.REMOVED_API, frontends.SIGN)
    if is_named or file.has_flags or any(sign.search(text) for sign in signs):
        file.source = source
    return file


def _examine(file: _File, goal: Goal) -> None:
    """Work out a file's edits, its builds, and what is left to do by hand."""
    text = file.source.text
    is_relevant = file.is_named or goal.trtexec_neighbours or spellings.RELEVANT.search(text)
    if file.language in MIGRATIONS and is_relevant and not file.is_left_alone:
        _find_edits(file, goal)
    elif file.language == OTHER and (found := mentions(text)):
        file.leave_alone(0, "this kind of file is not rewritten", "Migrate it by hand.")
        file.findings.note_mentions(found)
    if frontends.SIGN.search(text):
        file.findings.notes += frontends.lost_settings(text, file.language, file.path, goal)


def _find_edits(file: _File, goal: Goal) -> None:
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
    if matters or file.is_named or file.language == PYTHON:
        file.leave_alone(offset, problem, "Fix it and run again, or migrate it by hand.")
        file.findings.note_mentions(mentions(source.text))
