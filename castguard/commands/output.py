"""The output folder. It appears whole or not at all, and other people's files in it are safe."""

import contextlib
import json
import re
from collections.abc import Collection
from pathlib import Path
from typing import ClassVar, Self

from castguard.base.errors import InputError
from castguard.base.staging import move_all, staging_folder
from castguard.base.text import listed

MODEL, REJECTED_MODEL = "model.onnx", "rejected.onnx"
REPORT, PAGE, PLAN = "report.json", "report.html", "plan.json"
BUILD_SCRIPT = "build-engine.sh"
_USUAL_NAMES = (
    MODEL,
    f"{MODEL}.data",
    REJECTED_MODEL,
    f"{REJECTED_MODEL}.data",
    REPORT,
    PAGE,
    PLAN,
    BUILD_SCRIPT,
)
BUNDLE = "bundle"
_IN_SUBFOLDER = re.compile(rf"(passes/\d+-|{BUNDLE}/\w)[\w.-]+")
_ANOTHER_FOLDER = "Choose another folder with -o."


class OutputFolder:
    """Files are written to `staging`, and moved into `path` by `publish`."""

    # The reports whose lists of files are believed, and the names that those may hold.
    FORMATS: ClassVar[tuple[str, ...]] = ("castguard-report",)
    USUAL_NAMES: ClassVar[tuple[str, ...]] = _USUAL_NAMES

    def __init__(self, path: Path, inputs: Collection[Path]) -> None:
        self.path, self._cleanup = path, contextlib.ExitStack()
        self._inputs = {file.resolve() for file in inputs}
        if path.exists() and not path.is_dir():
            raise InputError(f"the output folder {path} is a file", _ANOTHER_FOLDER)
        self.require_free(self.USUAL_NAMES)

    def __enter__(self) -> Self:
        self.staging = self._cleanup.enter_context(staging_folder(self.path))
        return self

    def __exit__(self, *_: object) -> None:
        self._cleanup.close()

    def staged(self) -> list[str]:
        files = (file for file in self.staging.rglob("*") if file.is_file())
        return sorted(file.relative_to(self.staging).as_posix() for file in files)

    @property
    def holds_a_model(self) -> bool:
        """Whether an earlier run, which passed, left its model here."""
        return MODEL in self._earlier_files() and (self.path / MODEL).exists()

    def publish(self) -> None:
        if not self.path.exists():
            move_all([(self.staging, self.path)])
            return
        names = self.staged()
        self.require_free(names)
        # The old model goes first and the new one comes last, and a report lists the files that are
        # there. So even a kill among these few renames leaves no model beside another's report.
        old = sorted(self._earlier_files(), key=lambda name: (name != MODEL, name == REPORT))
        new = sorted(names, key=lambda name: (name != REPORT, name == MODEL))
        moves = [(self.path / name, self.staging / "earlier" / name) for name in old]
        moves += [(self.staging / name, self.path / name) for name in new]
        move_all(move for move in moves if move[0].exists())
        for subfolder in ("passes", BUNDLE):
            with contextlib.suppress(OSError):
                (self.path / subfolder).rmdir()

    def _earlier_files(self) -> set[str]:
        """What an earlier run says that it wrote here."""
        try:
            report = json.loads((self.path / REPORT).read_bytes())
            files = report["files"] if report["format"] in self.FORMATS else []
            return {
                name for name in files if name in self.USUAL_NAMES or _IN_SUBFOLDER.fullmatch(name)
            }
        except (OSError, ValueError, LookupError, TypeError, RecursionError):
            return set()

    def require_free(self, names: Collection[str]) -> None:
        earlier = self._earlier_files()
        for name in (*names, *earlier):
            if (self.path / name).resolve() in self._inputs:
                raise InputError(
                    f"the output would replace the input {self.path / name}", _ANOTHER_FOLDER
                )
        if foreign := [n for n in names if n not in earlier and (self.path / n).exists()]:
            cause = f"{self.path} holds {listed(foreign)}, which castguard did not write"
            raise InputError(
                cause,
                f"Move {'it' if len(foreign) == 1 else 'them'} away, "
                "or choose another folder with -o.",
            )
