"""The output folder of nightly runs: each result's files, and the history in SQLite."""

import contextlib
import hashlib
import itertools
import json
import re
import sqlite3
from collections.abc import Iterator, Mapping, Sequence
from datetime import UTC, datetime
from pathlib import Path

from castguard.base.errors import InputError, explaining_disk_faults
from castguard.base.files import try_lock
from castguard.base.formats.nightly import HistoryRow
from castguard.commands.nightly.job import KEPT_FILES

FORMAT, FORMAT_VERSION = "castguard-history", 1
HISTORY, DASHBOARD = "history.sqlite", "index.html"

_ANOTHER_FOLDER = "Choose another folder with -o."
_BUSY_SECONDS = 120
_LARGEST_INTEGER = 2**63 - 1
_TABLES = (
    "CREATE TABLE format (name TEXT NOT NULL, version INTEGER NOT NULL)",
    """CREATE TABLE runs (
    id INTEGER PRIMARY KEY, started TEXT NOT NULL, finished TEXT, models TEXT NOT NULL)""",
    """CREATE TABLE results (
    id INTEGER PRIMARY KEY, run INTEGER NOT NULL REFERENCES runs, model TEXT NOT NULL,
    recorded TEXT NOT NULL, status TEXT NOT NULL, detail TEXT NOT NULL, seconds REAL NOT NULL,
    host TEXT NOT NULL, precision TEXT NOT NULL, error REAL, low_precision_share REAL,
    backends TEXT NOT NULL, backend_versions TEXT NOT NULL, provenance TEXT NOT NULL, folder TEXT,
    baseline_run INTEGER REFERENCES runs, regressions TEXT NOT NULL, changes TEXT NOT NULL)""",
    "CREATE INDEX results_by_model ON results (model, run)",
    """CREATE TABLE baselines (
    model TEXT PRIMARY KEY, result INTEGER NOT NULL REFERENCES results, since TEXT NOT NULL)""",
)
_JSON_COLUMNS = ("backends", "backend_versions", "provenance", "regressions", "changes")
_STORED = re.compile(r"runs/\d+/[a-z0-9][\w.-]*")


def now() -> str:
    return datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%SZ")


class History:
    """Results are only ever added, each in one transaction."""

    def __init__(self, connection: sqlite3.Connection, folder: Path) -> None:
        """Create the tables in an empty file, or else check its format."""
        self.folder, path = folder, folder / HISTORY
        connection.row_factory = sqlite3.Row
        self._connection, self._sql = connection, connection.execute
        with self.transaction():
            tables = {row["name"] for row in self._sql("SELECT name FROM sqlite_master")}
            if not tables:
                for statement in _TABLES:
                    self._sql(statement)
                self._sql("INSERT INTO format VALUES (?, ?)", (FORMAT, FORMAT_VERSION))
                return
        row = self._sql("SELECT * FROM format").fetchone() if "format" in tables else None
        if row is None or row[0] != FORMAT:
            raise InputError(f"{path} is not a castguard history", _ANOTHER_FOLDER)
        if row[1] > FORMAT_VERSION:
            cause = f"the history {path} has format {row[1]}; this castguard reads {FORMAT_VERSION}"
            raise InputError(cause, "Upgrade castguard.")

    @contextlib.contextmanager
    def transaction(self) -> Iterator[None]:
        """Commit the block whole or not at all. While it lasts, no other run can write."""
        self._sql("BEGIN IMMEDIATE")
        with self._connection:
            yield

    def begin_run(
        self, models: Sequence[str], resume: bool, until: contextlib.ExitStack
    ) -> tuple[int, bool]:
        """Lock a run. Return it, and whether it is an interrupted one of exactly these models."""
        names = json.dumps(sorted(models))
        with self.transaction():
            sql = "SELECT id, finished FROM runs WHERE models = ? ORDER BY id DESC LIMIT 1"
            last = self._sql(sql, (names,)).fetchone()
            if resume and last and not last["finished"] and try_lock(self._lock(last["id"]), until):
                return last["id"], True
            sql = "INSERT INTO runs (started, models) VALUES (?, ?)"
            run = self._sql(sql, (now(), names)).lastrowid or 0
            try_lock(self._lock(run), until)
            return run, False

    def finish_run(self, run: int, keep: int) -> None:
        """End a run, and remove the files of all but each model's baseline and last `keep`."""
        sql = (
            "SELECT id, folder FROM (SELECT id, folder, "
            "row_number() OVER (PARTITION BY model ORDER BY id DESC) AS age FROM results) "
            "WHERE age > ? AND folder IS NOT NULL AND id NOT IN (SELECT result FROM baselines)"
        )
        with self.transaction():
            self._sql("UPDATE runs SET finished = ? WHERE id = ?", (now(), run))
            old = dict(self._sql(sql, (min(keep, _LARGEST_INTEGER),)))
            self._connection.executemany("UPDATE results SET folder = NULL WHERE id = ?", zip(old))
        # What anybody put beside these files stays.
        for folder in (self.folder / name for name in old.values() if _STORED.fullmatch(name)):
            with contextlib.suppress(OSError):
                for file in KEPT_FILES:
                    (folder / file).unlink(missing_ok=True)
                folder.rmdir()
                folder.parent.rmdir()
        with contextlib.suppress(OSError):
            self._lock(run).unlink()

    def _lock(self, run: int) -> Path:
        return self.folder / f".run-{run}.lock"

    def store(self, run: int, model: str, files: Mapping[str, bytes]) -> str:
        """Write `files` to a new folder, and return its path from the history's."""
        first = f"runs/{run}/{_file_name(model)}"
        names = itertools.chain([first], (f"{first}.{n}" for n in itertools.count(2)))
        name = next(name for name in names if not (self.folder / name).exists())
        (self.folder / name).mkdir(parents=True)
        for file, content in files.items():
            (self.folder / name / file).write_bytes(content)
        return name

    def add(self, result: HistoryRow) -> None:
        values = json.loads(result.model_dump_json())
        values |= {column: json.dumps(values[column]) for column in _JSON_COLUMNS}
        # JSON writes infinity as a string, where SQLite has a number for it.
        values["error"] = result.error
        places = ", ".join(f":{column}" for column in values)
        self._sql(f"INSERT INTO results ({', '.join(values)}) VALUES ({places})", values)

    def results(self, model: str, most: int, from_run: int | None = None) -> list[HistoryRow]:
        """Return the model's last result in each run, newest first, from `from_run` back."""
        latest = "SELECT max(id) FROM results WHERE model = :model"
        where = (
            f"id IN ({latest} GROUP BY run) AND id <= ({latest} AND run = coalesce(:run, run)) "
            "ORDER BY id DESC LIMIT :most"
        )
        return list(self._select(where, model=model, run=from_run, most=most))

    def baseline(self, model: str) -> HistoryRow | None:
        where = "id = (SELECT result FROM baselines WHERE model = :model)"
        return next(self._select(where, model=model), None)

    def _select(self, where: str, **values: object) -> Iterator[HistoryRow]:
        for row in self._sql(f"SELECT * FROM results WHERE {where}", values).fetchall():
            decoded = {key: json.loads(row[key]) for key in _JSON_COLUMNS}
            yield HistoryRow.model_validate(dict(row) | decoded)

    def set_baseline(self, result: HistoryRow) -> None:
        sql = (
            "INSERT OR REPLACE INTO baselines "
            "SELECT model, max(id), ? FROM results WHERE model = ? AND run = ?"
        )
        self._sql(sql, (now(), result.model, result.run))


@contextlib.contextmanager
def open_history(folder: Path) -> Iterator[History]:
    """Make the folder if needed. Any fault of its disk or its database raises InputError."""
    path = folder / HISTORY
    try:
        with explaining_disk_faults():
            if folder.exists() and not folder.is_dir():
                raise InputError(f"the output folder {folder} is a file", _ANOTHER_FOLDER)
            if (folder / DASHBOARD).exists() and not path.exists():
                cause = f"{folder / DASHBOARD} is in the way, with no history beside it"
                raise InputError(cause, "Move it away, or choose another folder with -o.")
            folder.mkdir(parents=True, exist_ok=True)
            connection = sqlite3.connect(path, timeout=_BUSY_SECONDS, isolation_level=None)
            with contextlib.closing(connection):
                yield History(connection, folder)
    except sqlite3.Error as error:
        step = "Restore it from a copy, or move it away to start a new history."
        if isinstance(error, sqlite3.OperationalError):
            step = "Check the space and permissions of its folder, and that nothing else locks it."
        raise InputError(f"cannot use the history {path}: {error}", step) from error


def _file_name(model: str) -> str:
    """Return a safe lower-case folder name for a model, whose name may be like `../x`."""
    plain = re.sub(r"[^a-z0-9_]+", "-", model.lower()).strip("-_")[:60]
    if plain == model:
        return plain
    return f"{plain or 'model'}-{hashlib.sha256(model.encode()).hexdigest()[:8]}"
