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
from dataclasses import replace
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


def _unified_diff(name: str, old: bytes, new: bytes) -> str:
    """Return a diff that `git apply` and `patch -p1` take."""
    before, after = (io.BytesIO(data).readlines() for data in (old, new))
    headers = _header(f"a/{name}"), _header(f"b/{name}")
    lines = difflib.diff_bytes(difflib.unified_diff, before, after, *headers)
    no_line_end = b"\n\\ No newline at end of file\n"
    diff = b"".join(line if line.endswith(b"\n") else line + no_line_end for line in lines)
    return diff.decode("utf-8", "surrogateescape")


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
    line = ""
    with suppress(OSError), path.open("rb") as file:
        line = file.readline(200).decode("utf-8-sig", "replace")
    for language, pattern in _INTERPRETERS.items():
        if line.startswith("#!") and re.search(pattern, line):
            return language
    # A model that a wildcard took along is not worth reading.
    is_binary = re.search("[\0-\b]", line)
    return OTHER if is_named and not is_binary else None


class _File:
    def __init__(self, path: Path, language: str, is_named: bool) -> None:
        """Read a file. Its text is kept only if it has to do with TensorRT."""
        self.path, self._language, self._is_named = path, language, is_named
        self._findings, self._is_left_alone = Findings(), False
        try:
            self._data = path.read_bytes()
            text = self._decoded()
        except (OSError, UnicodeError, LookupError) as error:
            reason, text = getattr(error, "strerror", None) or error, ""
            self._leave_alone(0, f"it cannot be read ({reason})", "Fix that, or use --skip.")
        self._has_flags = language != SETTINGS and bool(spellings.REMOVED_FLAG.search(text))
        may_run = language not in ("markdown", SETTINGS)
        self.names_trtexec = may_run and bool(SIGN_OF_TRTEXEC.search(text))
        # The stems of the files that it may import, include or run.
        lines = _USES.findall(text) if self.names_trtexec or self._has_flags else []
        self._uses = set(re.findall(r"[\w-]+", " ".join(lines)))
        signs = (spellings.RELEVANT, spellings.REMOVED_API, frontends.SIGN)
        is_kept = is_named or self._has_flags or any(sign.search(text) for sign in signs)
        self._text, self._data = (text, self._data) if text and is_kept else ("", b"")

    def _decoded(self) -> str:
        """Decode reversibly: bytes that are not UTF-8 pass through, whatever their encoding."""
        self._mark = next((mark for mark in _MARKS if self._data.startswith(mark)), b"")
        self._encoding = _MARKS.get(self._mark, "utf-8")
        if self._language == PYTHON and not self._mark:
            with suppress(SyntaxError):
                self._encoding = tokenize.detect_encoding(io.BytesIO(self._data).readline)[0]
        text = self._data.removeprefix(self._mark).decode(self._encoding, "surrogateescape")
        self._line_end = "\r" if "\r" in text and "\n" not in text else "\n"
        return text.replace(self._line_end, "\n")

    def _encoded(self, text: str) -> bytes:
        text = text.replace("\n", self._line_end)
        return self._mark + text.encode(self._encoding, "surrogateescape")

    def _leave_alone(self, offset: int, problem: str, next_step: str) -> None:
        self._is_left_alone = True
        self._findings.note(offset, f"{problem}, so it is left alone", next_step)

    def examine(self, goal: Goal, runners: list["_File"]) -> None:
        """Work out the edits, the builds, and what is left to do. `runners` name trtexec."""
        text, stem = self._text, self.path.stem
        others = (each for each in runners if each is not self) if self._has_flags else ()
        near = {o.path.stem for o in others if o.path.stem in self._uses or stem in o._uses}
        is_relevant = self._is_named or near or spellings.RELEVANT.search(text)
        if self._language in MIGRATIONS and is_relevant and text:
            self._find_edits(replace(goal, trtexec_neighbours=frozenset(near)))
        elif self._language == OTHER and (found := mentions(text)):
            self._leave_alone(0, "this kind of file is not rewritten", "Migrate it by hand.")
            self._findings.note_mentions(found)
        if frontends.SIGN.search(text):
            self._findings.notes += frontends.lost_settings(text, self._language, self.path, goal)

    def _find_edits(self, goal: Goal) -> None:
        text, offset = self._text, 0
        try:
            if self._encoded(text) != self._data:
                raise UnsafeError(f"it cannot be written back as {self._encoding}")
            findings = MIGRATIONS[self._language](text, goal=goal)
            self._findings = replace(findings, edits=edits.settled(findings.edits))
            return
        except UnsafeError as error:
            offset, problem = error.offset, str(error)
        except (RecursionError, MemoryError):
            problem = "it nests too deeply"
        except Exception as error:
            problem = f"castguard failed on it ({type(error).__name__}: {one_line(error)})"
        # Much C++ that includes TensorRT is beyond a parser without macros, and builds nothing.
        if mentions(text) or _BUILDS.search(text) or self._is_named or self._language == PYTHON:
            self._leave_alone(offset, problem, "Fix it and run again, or migrate it by hand.")
            self._findings.note_mentions(mentions(text))

    def finish(self, root: Path, original: Path | None) -> FileResult:
        """Return the result. With a path at which to keep the `original`, write the file too."""
        name, changes = self.path.relative_to(root).as_posix(), self._findings.edits
        result = FileResult(path=name, language=self._language, status="unchanged")
        if (text := edits.applied(self._text, changes)) != self._text:
            result.status, data = "would change", self._encoded(text)
            if not self._encoding.startswith("utf-16"):
                result.diff = _unified_diff(name, self._data, data)
            has_pins = any(_PIN.search(self._text, start, end) for start, end, _ in changes)
            try:
                if original:
                    _replace_file(self.path, self._data, data, original if has_pins else None)
                    result.status = "changed"
            except OSError as error:
                problem = f"it cannot be written ({error.strerror})"
                self._leave_alone(0, problem, "Fix that and run again.")
        result.status = "left alone" if self._is_left_alone else result.status
        self._list_findings(result, changes if result.status == "changed" else [])
        return result

    def _list_findings(self, result: FileResult, written: list[edits.Edit]) -> None:
        """Add the notes and the builds, with their lines in the file as it now is."""
        text, builds = edits.applied(self._text, written), self._findings.builds
        for note in sorted(self._findings.notes, key=lambda note: note.offset):
            start = edits.line_start(self._text, note.offset)
            if _SILENCER in edits.after_on_line(self._text, start):
                continue
            line = line_number(text, edits.moved(note.offset, written))
            if not any((each.line, each.advice) == (line, note.advice) for each in result.left):
                result.left.append(Leftover(line=line, problem=note.problem, advice=note.advice))
            builds += filter(None, [note.build])
        runs: dict[int, dict[str, None]] = defaultdict(dict)
        for build in sorted(builds, key=lambda build: build.offset):
            line = line_number(text, edits.moved(build.offset, written))
            runs[line] |= dict.fromkeys(build.run_lines())
        result.builds = [BuildLines(line=at, run=list(run)) for at, run in runs.items() if run]


def migrate(
    paths: Sequence[Path], trt_version: str, write: bool, skipped: Sequence[str] = ()
) -> Migration:
    """Migrate the files at or under `paths`. An error in one file does not stop the others."""
    goal, found = Goal.of(trt_version), _find_files(paths, skipped).items()
    # Everything is read before anything is written.
    files = [_File(p, kind, named) for p, named in found if (kind := _language_of(p, named))]
    runners = [file for file in files if file.names_trtexec]
    for file in files:
        file.examine(goal, runners)
    folders = [path if path.is_dir() else path.parent for path in map(Path.resolve, paths)]
    home = Path(os.path.commonpath(folders))
    # The folder in which the diff applies.
    root = Path.cwd() if home.is_relative_to(Path.cwd()) else home
    kept = next_numbered(home / f"migrate.{EARLIER}")
    done = Migration(trt_version=trt_version, root=str(root), files_read=len(files), files=[])
    try:
        for file in files:
            original = kept / f"{file.path.relative_to(home)}{_ORIGINAL}"
            result = file.finish(root, original if write else None)
            if result.status != "unchanged" or result.builds or result.left:
                done.files.append(result)
    except KeyboardInterrupt as error:
        if not write:
            raise
        problem = "interrupted while writing; each file is whole. Run again to finish."
        raise CastguardError(problem) from error
    done.kept = kept.relative_to(root).as_posix() if kept.exists() else None
    return done
