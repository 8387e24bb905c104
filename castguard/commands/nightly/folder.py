"""The output folder of nightly runs: the history, the dashboard, and each result's files."""

import contextlib
import hashlib
import itertools
import re
from collections.abc import Iterator, Mapping
from pathlib import Path

from castguard.base.errors import InputError, explaining_disk_faults
from castguard.base.files import try_lock
from castguard.commands.nightly.job import KEPT_FILES

_RESULT_FOLDER = re.compile(r"runs/\d+/[a-z0-9][\w.-]*")


class Folder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.history = path / "history.sqlite"
        self.dashboard = path / "index.html"

    @contextlib.contextmanager
    def opened(self) -> Iterator[None]:
        """Make the folder, and explain any fault of its disk."""
        another = "Choose another folder with -o."
        with explaining_disk_faults():
            if self.path.exists() and not self.path.is_dir():
                raise InputError(f"the output folder {self.path} is a file", another)
            if self.dashboard.exists() and not self.history.exists():
                cause = f"{self.dashboard} is in the way, with no history beside it"
                raise InputError(cause, "Move it away, or choose another folder with -o.")
            self.path.mkdir(parents=True, exist_ok=True)
            yield

    def store(self, run: int, model: str, files: Mapping[str, bytes]) -> str | None:
        """Write `files` to a new folder, and return its path from this one. None without files."""
        if not files:
            return None
        first = f"runs/{run}/{_file_name(model)}"
        names = itertools.chain([first], (f"{first}.{n}" for n in itertools.count(2)))
        name = next(name for name in names if not (self.path / name).exists())
        (self.path / name).mkdir(parents=True)
        for file, content in files.items():
            (self.path / name / file).write_bytes(content)
        return name

    def remove(self, name: str) -> None:
        """Remove what `store` wrote, and nothing that anybody put beside it."""
        if _RESULT_FOLDER.fullmatch(name):
            with contextlib.suppress(OSError):
                for file in KEPT_FILES:
                    (self.path / name / file).unlink(missing_ok=True)
                (self.path / name).rmdir()
                (self.path / name).parent.rmdir()

    def claim(self, run: int, until: contextlib.ExitStack) -> bool:
        """Take a run for this process, unless a living one has it."""
        return try_lock(self._lock(run), until)

    def release(self, run: int) -> None:
        """Remove the lock file of a finished run, which nobody will try to claim."""
        with contextlib.suppress(OSError):
            self._lock(run).unlink()

    def _lock(self, run: int) -> Path:
        return self.path / f".run-{run}.lock"


def _file_name(model: str) -> str:
    """A model's name may be anything, such as `../x`. Lower case suits every file system."""
    plain = re.sub(r"[^a-z0-9_]+", "-", model.lower()).strip("-_")[:60]
    if plain == model:
        return plain
    return f"{plain or 'model'}-{hashlib.sha256(model.encode()).hexdigest()[:8]}"
