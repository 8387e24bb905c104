"""A config and its history: run the models, compare each with its baseline, and record it."""

import contextlib
from collections.abc import Callable, Generator, Iterator, Sequence

from castguard.base.errors import InputError
from castguard.base.files import write_text
from castguard.base.formats.nightly import VERDICTS, HistoryRow, JobOutcome, ModelHistory, Nightly
from castguard.base.text import counted, listed
from castguard.commands.nightly import compare
from castguard.commands.nightly.config import Config, Entry
from castguard.commands.nightly.folder import Folder
from castguard.commands.nightly.history import History, now, open_history
from castguard.commands.nightly.job import JobResult, NightlyJob
from castguard.commands.nightly.view import nightly_view
from castguard.report.html import render_html

Executor = Callable[[Sequence[NightlyJob]], Generator[tuple[NightlyJob, JobResult], None, None]]

_TREND_RUNS = 60


class NightlyRunner:
    def __init__(self, config: Config, folder: Folder, history: History) -> None:
        self._config, self._folder, self._history = config, folder, history

    def run(
        self, entries: Sequence[Entry], execute: Executor, resume: bool, say: Callable[[str], None]
    ) -> Nightly:
        """Run and record `entries`. With `resume`, continue an interrupted run of the same ones."""
        names = [entry.name for entry in entries]
        with contextlib.ExitStack() as stack:
            run, is_resumed = self._claim_run(names, resume, stack)
            say(f"{'resuming run' if is_resumed else 'run'} {run}: {counted(len(names), 'model')}")
            # Whatever stops the run, the dashboard shows the models that it did finish.
            stack.callback(self._write_dashboard)
            jobs = self._jobs(run, entries)
            finished = stack.enter_context(contextlib.closing(execute(jobs)))
            for count, (job, job_result) in enumerate(finished, 1):
                news = "kept from before the interruption"
                if job_result.outcome is not None:
                    result = self._record(run, job.entry, job_result.outcome, job_result.files)
                    news = f"{result.status} in {result.seconds:.0f} s"
                say(f"[{count}/{len(jobs)}] {job.entry.name}: {news}")
            with self._history.transaction():
                self._history.finish_run(run)
                old_folders = self._history.forget_old_folders(self._config.keep_runs)
            for name in old_folders:
                self._folder.remove(name)
        self._folder.release(run)
        return self._document(names, run)

    def accept(self, entries: Sequence[Entry], say: Callable[[str], None]) -> Nightly:
        """Make each model's latest result its baseline, if that result is within budget."""
        names = [entry.name for entry in entries]
        with self._history.transaction():
            latest = [result for name in names for result in self._history.results(name, 1)]
            accepted = [result for result in latest if result.status in ("passed", "regressed")]
            for result in accepted:
                self._history.set_baseline(result)
        if not accepted:
            cause = f"the latest result of {listed(names)} is missing or not within budget"
            raise InputError(cause, "Mend the model or its budget, and run the config again.")
        for name in names:
            match next((result for result in latest if result.model == name), None):
                case None:
                    say(f"{name}: not accepted, since it has no result yet")
                case result if result in accepted:
                    say(f"{name}: run {result.run} is now the baseline")
                case result:
                    say(f"{name}: not accepted, since its latest result is {result.status!r}")
        self._write_dashboard()
        return self._document(names)

    def _claim_run(
        self, names: Sequence[str], resume: bool, stack: contextlib.ExitStack
    ) -> tuple[int, bool]:
        with self._history.transaction():
            run = self._history.unfinished_run(names) if resume else None
            if run is not None and self._folder.claim(run, stack):
                return run, True
            run = self._history.begin_run(names)
            self._folder.claim(run, stack)
            return run, False

    def _jobs(self, run: int, entries: Sequence[Entry]) -> list[NightlyJob]:
        """Return a job for each entry, untried ones first, so that retries cannot starve them."""
        untried, tried = [], []
        for entry in entries:
            if last := self._history.results(entry.name, 1, run):
                tried.append(
                    NightlyJob(entry, last[0].provenance if self._stands(last[0], entry) else None)
                )
            else:
                untried.append(NightlyJob(entry))
        return [*untried, *tried]

    def _stands(self, result: HistoryRow, entry: Entry) -> bool:
        """Whether `result` is a verdict that still holds under the entry's tolerances."""
        baseline = self._history.baseline(entry.name)
        if baseline is None or baseline.run != result.baseline_run:
            return result.status in VERDICTS
        regressions = list(compare.regressions(baseline, result, entry.tolerances))
        return result.status in VERDICTS and regressions == result.regressions

    def _record(
        self, run: int, entry: Entry, outcome: JobOutcome, files: dict[str, bytes]
    ) -> HistoryRow:
        folder = self._folder.store(run, entry.name, files)
        result = HistoryRow(
            **dict(outcome), model=entry.name, run=run, recorded=now(), folder=folder
        )
        with self._history.transaction():
            if (baseline := self._history.baseline(entry.name)) is not None:
                result.baseline_run = baseline.run
                result.changes = list(compare.changes(baseline, result))
                result.regressions = list(compare.regressions(baseline, result, entry.tolerances))
            if result.status == "passed" and result.regressions:
                result.status = "regressed"
            self._history.add(result)
            if baseline is None and result.status == "passed":
                self._history.set_baseline(result)
        return result

    def _write_dashboard(self) -> None:
        # In a transaction, so that of two runs the one that writes last has seen all results.
        with self._history.transaction():
            document = self._document(list(self._config.entries))
            if document.models:
                write_text(self._folder.dashboard, render_html(nightly_view(document)))

    def _document(self, names: Sequence[str], run: int | None = None) -> Nightly:
        """The results of `run`, or else each model's latest."""
        models = {}
        for name in names:
            if results := self._history.results(name, _TREND_RUNS, run):
                baseline = self._history.baseline(name)
                models[name] = ModelHistory(
                    latest=results[0], baseline=baseline, earlier=results[:0:-1]
                )
        faults = [
            f"{name!r} {'could not run' if model.status == 'error' else model.status}"
            for name, model in models.items()
            if not model.passed
        ]
        passed = f"{len(models) - len(faults)} of {counted(len(models), 'model')} passed"
        return Nightly(
            passed=not faults,
            verdict="; ".join([passed, *faults]),
            config=str(self._config.path),
            run=max((model.latest.run for model in models.values()), default=0),
            models=models,
        )


@contextlib.contextmanager
def open_runner(config: Config, folder: Folder) -> Iterator[NightlyRunner]:
    with folder.opened(), open_history(folder.history) as history:
        yield NightlyRunner(config, folder, history)
