"""Run each model's job in its own process, so that a crash or a hang costs only that model."""

import contextlib
import pickle
import platform
import signal
import subprocess
import threading
import time
from collections.abc import Callable, Generator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from dataclasses import dataclass
from pathlib import Path

from pydantic import TypeAdapter

from castguard.base import process
from castguard.base.formats.nightly import JobOutcome, Provenance
from castguard.base.staging import temporary_folder
from castguard.base.text import one_line
from castguard.commands.nightly.config import Entry
from castguard.targets.cuda import find_gpu

# The files in the scratch folder of the process.
JOB, PROVENANCE, OUTCOME, LOG = "job.pickle", "provenance.json", "outcome.json", "log.txt"
REPORT, PAGE = "report.json", "report.html"
KEPT_FILES = (REPORT, PAGE, LOG)
_POLL_SECONDS = 0.2
_MOST_LOG_BYTES = 2**20


@dataclass(frozen=True)
class NightlyJob:
    entry: Entry
    # That of a verdict from an interrupted run. The verdict is kept if this has not changed.
    earlier: Provenance | None = None


@dataclass(frozen=True)
class JobResult:
    """A job's outcome and files. A cluster's workers return them, and never touch the history."""

    # None where the earlier verdict is kept.
    outcome: JobOutcome | None
    files: dict[str, bytes]


def perform(job: NightlyJob, is_cancelled: Callable[[], bool]) -> JobResult:
    """Run `job` in a child process. Raises InterruptedError once `is_cancelled()`."""
    start = time.monotonic()
    with temporary_folder() as scratch:
        (scratch / JOB).write_bytes(pickle.dumps(job))
        status = _supervise(scratch, start + job.entry.timeout, is_cancelled)
        kept = {name: _read(scratch / name) for name in (REPORT, PAGE)}
        kept[LOG] = _read(scratch / LOG, _MOST_LOG_BYTES)
        if answer := _read(scratch / OUTCOME):
            outcome = TypeAdapter[JobOutcome | None](JobOutcome | None).validate_json(answer)
        else:
            outcome = _without_answer(status, job.entry.timeout, kept[LOG])
        if outcome is not None:
            outcome.seconds, outcome.host = time.monotonic() - start, platform.node()
            outcome.provenance = Provenance(settings=dict(job.entry.settings))
            if known := _read(scratch / PROVENANCE):
                outcome.provenance = Provenance.model_validate_json(known)
    return JobResult(outcome, {name: content for name, content in kept.items() if content})


def _supervise(scratch: Path, deadline: float, is_cancelled: Callable[[], bool]) -> int | None:
    """Run the child, and return its exit status, or None after a time-out."""
    # With its temporary files in `scratch`, a killed process leaves none behind.
    environment = {"TMPDIR": str(scratch), "PYTHONIOENCODING": "utf-8:replace"}
    with (scratch / LOG).open("wb") as log:
        child = process.spawn(f"{__package__}.child", [str(scratch)], environment, log, log)
    try:
        while time.monotonic() < deadline:
            if is_cancelled():
                raise InterruptedError("the job was cancelled")
            with contextlib.suppress(subprocess.TimeoutExpired):
                return child.wait(_POLL_SECONDS)
        return None
    finally:
        process.end(child)


def _without_answer(status: int | None, timeout: float, log: bytes) -> JobOutcome:
    lines = log.decode(errors="replace").strip().splitlines()
    passes = [line.removeprefix("pass ") for line in lines if line.startswith("pass ")]
    where = f"in the pass {passes[-1]!r}" if passes else "before the first pass"
    if status is None:
        return JobOutcome(status="timed out", detail=f"Stopped after {timeout:g} s, {where}")
    if status < 0:
        hint = ", as happens when memory runs out" if -status == signal.SIGKILL else ""
        detail = f"Ended by signal {-status} ({signal.strsignal(-status)}) {where}{hint}"
        return JobOutcome(status="crashed", detail=detail)
    has_message = lines and not lines[-1].startswith("pass ")
    last_words = f": {one_line(lines[-1], 200)}" if has_message else ""
    return JobOutcome(status="crashed", detail=f"Exited with {status} {where}{last_words}")


def _read(path: Path, last_bytes: int | None = None) -> bytes:
    """Return the file or its end, or nothing if the process did not get as far as writing it."""
    try:
        with path.open("rb") as file:
            if last_bytes is not None:
                file.seek(max(path.stat().st_size - last_bytes, 0))
            return file.read()
    except FileNotFoundError:
        return b""


def run_locally(
    jobs: Sequence[NightlyJob], most: int
) -> Generator[tuple[NightlyJob, JobResult], None, None]:
    """Yield jobs as they finish: `most` run at a time, but one on the GPU, for its latency."""
    waiting, cancelled = list(jobs), threading.Event()
    running: dict[Future[JobResult], NightlyJob] = {}
    has_gpu = most > 1 and any(job.entry.prefers_gpu for job in jobs) and find_gpu() is not None

    def takes_gpu(job: NightlyJob) -> bool:
        return job.entry.gpu or (job.entry.prefers_gpu and has_gpu)

    with ThreadPoolExecutor(most) as pool:
        try:
            while waiting or running:
                for job in list(waiting):
                    gpu_is_busy = any(map(takes_gpu, running.values()))
                    if len(running) < most and not (takes_gpu(job) and gpu_is_busy):
                        waiting.remove(job)
                        running[pool.submit(perform, job, cancelled.is_set)] = job
                for future in wait(running, return_when=FIRST_COMPLETED).done:
                    yield running.pop(future), future.result()
        finally:
            cancelled.set()
