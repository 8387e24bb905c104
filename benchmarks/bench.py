"""What every section shares: its interface, and the rows that are kept between runs."""

import importlib
import json
import shutil
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Protocol, cast

from filelock import FileLock

from models.zoo import ZOO

# A row's name within its section, such as ("minilm", "autocast"). No part holds a dot.
Key = tuple[str, ...]
Kept = Mapping[Key, Any]
# The header, then the rows.
Table = list[list[str]]


@dataclass(frozen=True)
class Bench:
    """The settings of a run. A row is kept as `out`/SECTION/KEY.json, beside its folder."""

    out: Path = Path("build/bench")
    models: Sequence[str] = tuple(ZOO)
    timeout: float = 900

    def folder(self, section: str, key: Key) -> Path:
        return self.out / section / ".".join(key)

    def record(self, section: str, key: Key) -> Path:
        return Path(f"{self.folder(section, key)}.json")

    def kept(self, section: str) -> Kept:
        records = sorted((self.out / section).glob("*.json"))
        return {tuple(path.stem.split(".")): json.loads(path.read_text()) for path in records}

    def keep(self, section: str, key: Key, measure: Callable[[Path], Any]) -> Any:
        """The kept row, or else what `measure` gives in the row's emptied folder."""
        folder, record = self.folder(section, key), self.record(section, key)
        with FileLock(f"{folder}.lock"):
            if not record.exists():
                shutil.rmtree(folder, ignore_errors=True)
                folder.mkdir(parents=True)
                (draft := folder / "row.json").write_text(json.dumps(measure(folder)))
                draft.replace(record)
            return json.loads(record.read_text())


class Section(Protocol):
    """A module of this package. A row that is a dict with a true `fault` fails the command."""

    def rows(self, bench: Bench) -> Iterable[Key]:
        """In the order in which they run."""

    def measure(self, bench: Bench, key: Key, folder: Path) -> Any:
        """One row, as JSON's types."""

    def tables(self, kept: Kept) -> Mapping[str, Table]:
        """By the name of their block. `kept` is never empty."""

    def headline(self, kept: Kept) -> str | None:
        """For a headline section: the README's line, which says what its figures rest on."""


def section_named(name: str) -> Section:
    return cast(Section, importlib.import_module(f"benchmarks.{name.replace('-', '_')}"))


def measure_row(bench: Bench, name: str, key: Key) -> Any:
    """A section's row, measured unless it is kept."""
    return bench.keep(name, key, partial(section_named(name).measure, bench, key))


def grid(kept: Kept, columns: Mapping[str, str], cell: Callable[[Any], str]) -> Table:
    """The zoo's models by the titled `columns`, without the rows and columns that did not run."""
    names = [name for name in ZOO if any((name, column) in kept for column in columns)]
    ran = [column for column in columns if any((name, column) in kept for name in names)]
    rows = [[n, *(cell(kept[n, c]) if (n, c) in kept else "not run" for c in ran)] for n in names]
    return [["model", *(columns[column] for column in ran)], *rows]
