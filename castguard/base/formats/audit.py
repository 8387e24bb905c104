"""The reports of `scan` and `check`. A new field needs a default, so that older ones still open."""

import os
from pathlib import Path
from typing import Literal

from castguard.base.formats.probes import Probes
from castguard.base.formats.record import Number, Record, load_document
from castguard.base.formats.report import CastRow, Check, CommandReport, DataRow, ModelRow

# fault: it goes wrong on the data, or must. risk: it may, and neither proof nor data says
# otherwise. Both fail the scan. note: worth a look. safe: proved, or seen with room to spare.
Level = Literal["fault", "risk", "note", "safe"]

Kind = Literal[
    "overflow",
    "underflow",
    "saturation",
    "integer-wrap",
    "lost-resolution",
    "nan",
    "divergence",
    "crash",
    "wrong-type",
]
# cause: it goes wrong even on the reference's inputs, and that reaches a failed output.
# follower: it goes wrong only because its inputs have. harmless: no failed output shows it.
Role = Literal["cause", "follower", "harmless"]


class AuditedCast(CastRow):
    level: Level
    detail: str
    # What to do. Empty for a safe Cast.
    advice: str = ""


class ScanReport(CommandReport):
    format: Literal["castguard-scan"] = "castguard-scan"
    model: ModelRow
    # None without --calib.
    data: DataRow | None
    # The worst level first, and in the graph's order within a level.
    casts: list[AuditedCast]


class Fault(Record):
    """Something that went wrong at one node. Names are the candidate's."""

    kind: Kind
    role: Role
    # None where a graph's input does not fit its own type.
    node: str | None
    op: str | None
    tensor: str
    type: str
    # The reference's node, where its name differs. For an added Cast: the node before it.
    reference_node: str | None = None
    # The If, Loop and Scan nodes around it, outermost first, each with its branch or turn.
    inside: list[str] = []
    backend: str = "simulate"
    # Such as "sample 3". A wrong type needs none, and has "every sample".
    sample: str
    # The worst element: where it is, what it should be, and what it is.
    index: list[int] = []
    expected: Number | None = None
    got: Number | None = None
    # How many of the tensor's elements are affected.
    affected: int = 0
    size: int = 0
    # One sentence with the values.
    detail: str
    # Where its effect first shows, or where that ends. May be empty.
    effect: str = ""
    # What to do. Only a cause has it.
    advice: str = ""
    # For a follower: the node of the cause that it follows.
    follows: str | None = None

    @property
    def place(self) -> str:
        return f"{self.op} {self.node!r}" if self.node else f"tensor {self.tensor!r}"


class Reproducer(Record):
    """The smallest part of the candidate that still fails. Paths are in `folder`."""

    folder: str
    model: str
    inputs: str
    expected: str
    nodes: list[str]
    # A shell line that checks it again.
    command: str


class CheckReport(CommandReport):
    format: Literal["castguard-check"] = "castguard-check"
    # The worst relative L2 error, over outputs and the backends that ran.
    error: float | None
    # The candidate's narrowest format: fp32, fp16, bf16, int8 or fp8. It sets the default budget.
    precision: str
    # None where saved outputs are the only reference.
    reference: ModelRow | None
    reference_outputs: str | None = None
    candidate: ModelRow
    data: DataRow
    reference_differences: list[str] = []
    # One for each backend, on the candidate as it is shipped.
    checks: list[Check]
    # The causes, with the first node at fault at their head; then followers; then harmless events.
    faults: list[Fault] = []
    # How many of the candidate's computed tensors have a counterpart in the reference.
    paired_tensors: int = 0
    total_tensors: int = 0
    # The stress test's summary: the inputs beyond the data on which the candidate passes too.
    holds: str = ""
    probes: Probes | None = None
    reproducer: Reproducer | None = None
    # The trtexec and Polygraphy lines for the candidate.
    commands: dict[str, str] = {}
    # Those of the warnings that the summary puts first.
    alerts: list[str] = []

    @property
    def culprit(self) -> Fault | None:
        """The first node at fault."""
        return next((fault for fault in self.faults if fault.role == "cause"), None)


def load_scan(path: str | os.PathLike[str]) -> ScanReport:
    """Open a scan's report of this or any earlier release."""
    return load_document(Path(path), ScanReport)


def load_check(path: str | os.PathLike[str]) -> CheckReport:
    """Open a check's report of this or any earlier release."""
    return load_document(Path(path), CheckReport)
