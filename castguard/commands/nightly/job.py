"""Run each job in its own process, here or on a Dask cluster, so that a crash costs one model."""

import contextlib
import platform
import signal
import sys
import threading
import time
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, CancelledError, Future, ThreadPoolExecutor, wait
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, cast

from castguard.base import process
from castguard.base.errors import CastguardError, InputError, install_step
from castguard.base.files import temporary_folder
from castguard.base.formats.nightly import JobOutcome, Provenance, Status
from castguard.base.text import one_line
from castguard.commands.nightly.config import Entry
from castguard.runtime.worker import Worker
from castguard.targets.cuda import find_gpu

KEPT_FILES = REPORT, PAGE, LOG = "report.json", "report.html", "log.txt"
_POLL_SECONDS = 0.2
_MOST_LOG_BYTES = 2**20
_GPU = "GPU"
_CLUSTER_POLL_SECONDS = 0.5
_WORKER_ENDS = ("closing", "closed")


@dataclass(frozen=True)
class NightlyJob:
    entry: Entry
    # That of a verdict from an interrupted run. The verdict is kept if this has not changed.
    earlier: Provenance | None = None


class JobResult(NamedTuple):
    """A job's outcome and files. A cluster's workers return them, and never touch the history."""

    # None where the earlier verdict is kept.
    outcome: JobOutcome | None
    files: dict[str, bytes]


# Jobs with their results, in the order in which they finish.
Finished = Generator[tuple[NightlyJob, JobResult], None, None]
Executor = Callable[[Sequence[NightlyJob]], Finished]


def perform(job: NightlyJob, is_cancelled: Callable[[], bool]) -> JobResult:
    """Run `job` in a child process. Raises InterruptedError once `is_cancelled()`."""
    start, entry = time.monotonic(), job.entry
    provenance = Provenance(settings=entry.settings)

    def work() -> JobResult:
        nonlocal provenance
        provenance = worker.call("provenance_of", entry)
        if job.earlier and job.earlier.model_dump_json() == provenance.model_dump_json():
            return JobResult(None, {})
        return cast(JobResult, worker.call("convert", entry))

    with temporary_folder() as scratch, ThreadPoolExecutor(1) as pool:
        # With its temporary files in `scratch`, a killed process leaves none behind.
        environment = {"TMPDIR": str(scratch), "PYTHONIOENCODING": "utf-8:replace"}
        with Worker(f"{__package__}.child", environment=environment, log=scratch / LOG) as worker:
            child, answer, is_late = worker.start(), pool.submit(work), False
            while wait([answer], _POLL_SECONDS).not_done:
                if (is_late := time.monotonic() > start + entry.timeout) or is_cancelled():
                    process.kill_tree(child)
            # A worker outlives an exception that would have ended a program with 1.
            status = None if is_late else 1 if child.poll() is None else child.returncode
        if is_cancelled():
            raise InterruptedError("the job was cancelled")
        with (scratch / LOG).open("rb") as file:
            file.seek(max((scratch / LOG).stat().st_size - _MOST_LOG_BYTES, 0))
            log = file.read()
    has_died = answer.exception() is not None
    outcome, files = _without_answer(status, entry.timeout, log) if has_died else answer.result()
    if outcome:
        outcome.seconds, outcome.host = time.monotonic() - start, platform.node()
        outcome.provenance = provenance
    return JobResult(outcome, files | ({LOG: log} if log else {}))


def without_verdict(status: Status, detail: str) -> JobResult:
    return JobResult(JobOutcome(status=status, detail=detail), {})


def _without_answer(status: int | None, timeout: float, log: bytes) -> JobResult:
    lines = log.decode(errors="replace").strip().splitlines()
    passes = [line.removeprefix("pass ") for line in lines if line.startswith("pass ")]
    where = f"in the pass {passes[-1]!r}" if passes else "before the first pass"
    if status is None:
        return without_verdict("timed out", f"Stopped after {timeout:g} s, {where}")
    if status < 0:
        is_killed = sys.platform != "win32" and -status == signal.SIGKILL
        hint = ", as happens when memory runs out" if is_killed else ""
        name = signal.strsignal(-status)
        return without_verdict("crashed", f"Ended by signal {-status} ({name}) {where}{hint}")
    has_message = lines and not lines[-1].startswith("pass ")
    last_words = f": {one_line(lines[-1], 200)}" if has_message else ""
    return without_verdict("crashed", f"Exited with {status} {where}{last_words}")


def run_locally(jobs: Sequence[NightlyJob], most: int) -> Finished:
    """Yield jobs as they finish: `most` run at a time, but one on the GPU, for its latency."""
    waiting, cancelled = list(jobs), threading.Event()
    running: dict[Future[JobResult], NightlyJob] = {}
    is_open = most > 1 and any(job.entry.gpu is None for job in jobs)
    on_gpu = (True, None) if is_open and find_gpu() is not None else (True,)
    with ThreadPoolExecutor(most) as pool:
        try:
            while waiting or running:
                for job in list(waiting):
                    gpu_is_busy = any(each.entry.gpu in on_gpu for each in running.values())
                    if len(running) < most and not (job.entry.gpu in on_gpu and gpu_is_busy):
                        waiting.remove(job)
                        running[pool.submit(perform, job, cancelled.is_set)] = job
                for future in wait(running, return_when=FIRST_COMPLETED).done:
                    yield running.pop(future), future.result()
        finally:
            cancelled.set()


@contextlib.contextmanager
def connect(address: str, patience: float) -> Iterator[Executor]:
    """Yield an executor that runs jobs on the Dask cluster whose scheduler is at `address`."""
    try:
        import distributed
    except ImportError as error:
        step = install_step("cluster")
        raise InputError("--scheduler needs Dask, which is not installed", step) from error
    try:
        # A client with a malformed address would be left half made, and complain at exit.
        distributed.comm.get_address_host_port(address)
        client = distributed.Client(address, timeout=patience, set_as_default=False)
    except (OSError, ValueError) as error:
        cause = f"cannot reach a Dask scheduler at {address!r} ({one_line(error, 160)})"
        raise InputError(cause, "Give the tcp:// address that `dask scheduler` prints.") from error
    with contextlib.closing(client):
        yield partial(_run_on_cluster, client=client, patience=patience)


def _run_on_cluster(jobs: Sequence[NightlyJob], client: Any, patience: float) -> Finished:
    try:
        # A model that can use a GPU always gets one, or it would run engines on some nights only.
        on_gpu = (True, None) if True in _served_needs(client) else (True,)
        running = {}
        for job in jobs:
            resources = {_GPU: 1} if job.entry.gpu in on_gpu else None
            running[client.submit(_perform_on_worker, job, pure=False, resources=resources)] = job
        # By whether a job needs a GPU: when a worker for it was last seen.
        last_seen = dict.fromkeys((False, True), time.monotonic())
        while running:
            time.sleep(_CLUSTER_POLL_SECONDS)
            last_seen |= dict.fromkeys(_served_needs(client), time.monotonic())
            for future, job in list(running.items()):
                if future.done():
                    yield running.pop(future), _job_result_of(future)
                elif time.monotonic() - last_seen[job.entry.gpu in on_gpu] > patience:
                    # Dask itself would wait for ever.
                    future.cancel()
                    yield running.pop(future), _unserved(job.entry.gpu in on_gpu, patience)
    except (OSError, RuntimeError, CancelledError) as error:
        step = "Finished models are saved; the same command resumes the run."
        raise CastguardError(f"lost the Dask scheduler ({one_line(error, 160)}). {step}") from error


def _served_needs(client: Any) -> set[bool]:
    """Return the needs that the cluster has a worker for: True for a GPU, and False for none."""
    if client.status != "running":
        raise OSError(f"the client is {client.status}")
    workers = client.scheduler_info(n_workers=-1)["workers"].values()
    has_gpu = any(worker["resources"].get(_GPU, 0) >= 1 for worker in workers)
    return {False, has_gpu} if workers else set()


def _unserved(needs_gpu: bool, patience: float) -> JobResult:
    kind, flag = (" with a GPU", f" --resources {_GPU}=1") if needs_gpu else ("", "")
    step = f"Start one with `dask worker ADDRESS{flag}`, or raise --wait."
    return without_verdict("error", f"The cluster had no worker{kind} for {patience:g} s. {step}")


def _perform_on_worker(job: NightlyJob) -> JobResult:
    from distributed import get_worker

    worker = get_worker()
    task = worker.state.tasks[worker.get_current_task()]
    # Dask cannot stop a task's thread, so the task looks whether anybody still waits for it.
    return perform(job, lambda: task.state == "cancelled" or worker.status.name in _WORKER_ENDS)


def _job_result_of(future: Any) -> JobResult:
    try:
        return cast(JobResult, future.result())
    except CancelledError:
        raise
    except Exception as error:  # Such as KilledWorker, or whatever a worker's disk raised.
        cause = f"{type(error).__name__}: {one_line(error, 300)}"
        return without_verdict("crashed", f"Its Dask worker failed: {cause}")
