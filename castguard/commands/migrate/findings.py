"""What reading one file yields: edits, things left to the user, and each build's intent."""

from dataclasses import dataclass, field

from castguard.commands.migrate import advice
from castguard.commands.migrate.edits import Edit
from castguard.commands.migrate.intent import FOUR_BITS, Build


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

    def add_build(self, build: Build) -> None:
        self.builds.append(build)
        if any(request.precision in FOUR_BITS for request in build.requests):
            self.note(build.offset, "this build asked for 4 bits", advice.FOUR_BITS)

    def note(self, offset: int, problem: str, next_step: str) -> None:
        self.notes.append(Note(offset, problem, next_step))
