"""The output folder. It appears whole or not at all, and other people's files in it are safe."""

import contextlib
import json
import re
import shutil
from collections.abc import Collection, Iterator
from pathlib import Path
from types import TracebackType
from typing import ClassVar, Self

from castguard.errors import InputError, listed
from castguard.staging import create_staging

MODEL, REJECTED_MODEL = "model.onnx", "rejected.onnx"
REPORT, PAGE, PLAN = "report.json", "report.html", "plan.json"
_USUAL_NAMES = (
    MODEL,
    f"{MODEL}.data",
    REJECTED_MODEL,
    f"{REJECTED_MODEL}.data",
    REPORT,
    PAGE,
    PLAN,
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
        self.path = path
        self._inputs = {file.resolve() for file in inputs}
        if path.exists() and not path.is_dir():
            raise InputError(f"the output folder {path} is a file", _ANOTHER_FOLDER)
        self._require_free(self.USUAL_NAMES)

    def __enter__(self) -> Self:
        self.staging = create_staging(self.path)
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        shutil.rmtree(self.staging, ignore_errors=True)

    def staged(self) -> list[str]:
        files = (file for file in self.staging.rglob("*") if file.is_file())
        return sorted(file.relative_to(self.staging).as_posix() for file in files)

    def publish(self) -> None:
        if not self.path.exists():
            self.path.parent.mkdir(parents=True, exist_ok=True)
            self.staging.rename(self.path)
            return
        names = self.staged()
        self._require_free(names)
        # The old model goes first and the new one comes last, and the report that lists the files
        # is never absent. So even a kill here leaves no model beside another run's report.
        for name in sorted(self._earlier_files() - {REPORT}, key=lambda name: name != MODEL):
            (self.path / name).unlink(missing_ok=True)
        for subfolder in ("passes", BUNDLE):
            with contextlib.suppress(OSError):
                (self.path / subfolder).rmdir()
        for name in sorted(names, key=lambda name: (name != REPORT, name == MODEL)):
            (self.path / name).parent.mkdir(exist_ok=True)
            (self.staging / name).replace(self.path / name)

    def _earlier_files(self) -> set[str]:
        """What an earlier run says that it wrote here."""
        try:
            report = json.loads((self.path / REPORT).read_bytes())
            files = report["files"] if report["format"] in self.FORMATS else []
            return {
                name for name in files if name in self.USUAL_NAMES or _IN_SUBFOLDER.fullmatch(name)
            }
        except (OSError, ValueError, LookupError, TypeError):
            return set()

    def _require_free(self, names: Collection[str]) -> None:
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


@contextlib.contextmanager
def explaining_disk_faults() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        cause = f"cannot use {error.filename or 'the disk'}: {error.strerror or error}"
        step = "Check the space and permissions of the output folder and of TMPDIR."
        raise InputError(cause, step) from error
