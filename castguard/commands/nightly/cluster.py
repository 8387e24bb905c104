"""Run jobs on a Dask cluster. This is the only module that imports `distributed`."""

import contextlib
import time
from collections.abc import Generator, Iterator, Sequence
from concurrent.futures import CancelledError
from dataclasses import replace
from typing import Any

from castguard.base.errors import CastguardError, InputError, install_step
from castguard.base.formats.nightly import JobOutcome
from castguard.base.text import one_line
from castguard.commands.nightly.job import JobResult, NightlyJob, perform

GPU = "GPU"
_POLL_SECONDS = 0.5
_WORKER_ENDS = ("closing", "closed")


class Cluster:
    def __init__(self, client: Any, patience: float) -> None:
        self._client, self._patience = client, patience

    def run(
        self, jobs: Sequence[NightlyJob]
    ) -> Generator[tuple[NightlyJob, JobResult], None, None]:
        if True in self._served_needs():
            # Else a model would run engines on some nights, and only build them on others.
            jobs = [
                replace(job, entry=replace(job.entry, gpu=True)) if job.entry.prefers_gpu else job
                for job in jobs
            ]
        running = {
            self._client.submit(
                _perform_on_worker, job, pure=False, resources={GPU: 1} if job.entry.gpu else None
            ): job
            for job in jobs
        }
        # By whether a job needs a GPU: when a worker for it was last seen.
        last_seen = dict.fromkeys((False, True), time.monotonic())
        while running:
            time.sleep(_POLL_SECONDS)
            last_seen |= dict.fromkeys(self._served_needs(), time.monotonic())
            for future, job in list(running.items()):
                if future.done():
                    yield running.pop(future), _job_result_of(future)
                elif time.monotonic() - last_seen[job.entry.gpu] > self._patience:
                    # Dask itself would wait for ever.
                    future.cancel()
                    yield running.pop(future), self._unserved(job)

    def _served_needs(self) -> set[bool]:
        try:
            if self._client.status != "running":
                raise OSError(f"the client is {self._client.status}")
            workers = self._client.scheduler_info(n_workers=-1)["workers"].values()
        except (OSError, RuntimeError) as error:
            raise _lost(error) from error
        has_gpu = any(worker["resources"].get(GPU, 0) >= 1 for worker in workers)
        return {False, has_gpu} if workers else set()

    def _unserved(self, job: NightlyJob) -> JobResult:
        kind, flag = (" with a GPU", f" --resources {GPU}=1") if job.entry.gpu else ("", "")
        detail = (
            f"The cluster had no worker{kind} for {self._patience:g} s. "
            f"Start one with `dask worker ADDRESS{flag}`, or raise --wait."
        )
        return JobResult(JobOutcome(status="error", detail=detail), {})


@contextlib.contextmanager
def connect(address: str, patience: float) -> Iterator[Cluster]:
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
    try:
        yield Cluster(client, patience)
    finally:
        client.close()


def _perform_on_worker(job: NightlyJob) -> JobResult:
    from distributed import get_worker

    worker = get_worker()
    task = worker.state.tasks[worker.get_current_task()]
    # Dask cannot stop a task's thread, so the task looks whether anybody still waits for it.
    return perform(job, lambda: task.state == "cancelled" or worker.status.name in _WORKER_ENDS)


def _job_result_of(future: Any) -> JobResult:
    try:
        job_result: JobResult = future.result()
    except CancelledError as error:
        raise _lost(error) from error
    except Exception as error:  # Such as KilledWorker, or whatever a worker's disk raised.
        detail = f"Its Dask worker failed: {type(error).__name__}: {one_line(error, 300)}"
        return JobResult(JobOutcome(status="crashed", detail=detail), {})
    return job_result


def _lost(error: BaseException) -> CastguardError:
    return CastguardError(
        f"lost the Dask scheduler ({one_line(error, 160)}). "
        "Finished models are saved; the same command resumes the run."
    )
