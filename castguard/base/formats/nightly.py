"""What the history stores about each model, and the document that `--json` prints."""

from typing import Any, Literal

from castguard.base.formats.record import Record

# The first three are verdicts on the model. With the others there was no verdict.
Status = Literal["passed", "regressed", "failed", "error", "crashed", "timed out"]
VERDICTS = ("passed", "regressed", "failed")


class Provenance(Record):
    """Everything that a result depends on."""

    # SHA-256 by the config's key: model, calib, validation and so on.
    hashes: dict[str, str] = {}
    settings: dict[str, Any] = {}
    versions: dict[str, str] = {}


class Measurement(Record):
    """What one backend measured on the final graph."""

    error: float
    latency_ms: float | None = None
    # The share of its limits that it used, where a task decided. That then stands for the error.
    task_ratio: float | None = None
    # What the tasks found, in their users' words.
    figure: str = ""


class JobOutcome(Record):
    """The result of converting one model, before it is compared with its baseline."""

    status: Status
    detail: str
    seconds: float = 0.0
    host: str = ""
    precision: str = ""
    error: float | None = None
    low_precision_share: float | None = None
    backends: dict[str, Measurement] = {}
    # As the backends report them, which may name the GPU. Known only after the run.
    backend_versions: dict[str, str] = {}
    provenance: Provenance = Provenance()


class HistoryRow(JobOutcome):
    """A row of the history."""

    model: str
    run: int
    recorded: str
    # Where its report and log are, from the output folder. None once they are removed.
    folder: str | None = None
    # The run that it was compared with, and what that showed.
    baseline_run: int | None = None
    regressions: list[str] = []
    changes: list[str] = []


class ModelHistory(Record):
    latest: HistoryRow
    baseline: HistoryRow | None
    # Oldest first, without `latest`.
    earlier: list[HistoryRow]

    @property
    def status(self) -> Status | Literal["accepted"]:
        """The latest status, or "accepted" for a regression that was made the baseline."""
        is_accepted = self.latest.status == "regressed" and self.latest == self.baseline
        return "accepted" if is_accepted else self.latest.status

    @property
    def passed(self) -> bool:
        return self.status in ("passed", "accepted")


class Nightly(Record):
    format: Literal["castguard-nightly"] = "castguard-nightly"
    format_version: int = 1
    passed: bool
    verdict: str
    config: str
    run: int
    models: dict[str, ModelHistory]
