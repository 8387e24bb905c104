"""What reading one file yields: edits, things left to the user, and each build's intent."""

from dataclasses import dataclass, field

from castguard.migrate.edits import Edit
from castguard.migrate.intent import Build


@dataclass(frozen=True)
class Note:
    """Something that has to be done by hand."""

    offset: int
    problem: str
    advice: str


@dataclass
class Findings:
    edits: list[Edit] = field(default_factory=list)
    notes: list[Note] = field(default_factory=list)
    builds: list[Build] = field(default_factory=list)

    def note(self, offset: int, problem: str, advice: str) -> None:
        self.notes.append(Note(offset, problem, advice))
