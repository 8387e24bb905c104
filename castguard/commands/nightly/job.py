"""What passes between a nightly run and the process that converts one model."""

from dataclasses import dataclass

from castguard.base.formats.nightly import JobOutcome, Provenance
from castguard.commands.nightly.config import Entry

# The files in the scratch folder of the process.
JOB, PROVENANCE, OUTCOME, LOG = "job.pickle", "provenance.json", "outcome.json", "log.txt"
REPORT, PAGE = "report.json", "report.html"
KEPT_FILES = (REPORT, PAGE, LOG)


@dataclass(frozen=True)
class NightlyJob:
    entry: Entry
    # Of the verdict that an interrupted run already has. It stands if this is still the same.
    earlier: Provenance | None = None


@dataclass(frozen=True)
class JobResult:
    """A job's answer. It carries its files, so a cluster's workers never touch the history."""

    # None where the earlier verdict stands.
    outcome: JobOutcome | None
    files: dict[str, bytes]
