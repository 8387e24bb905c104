"""Run a config's models, compare each with its baseline, and record the results."""

import json
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass

from castguard.base import text
from castguard.base.errors import InputError
from castguard.base.files import write_text
from castguard.base.formats.nightly import VERDICTS, HistoryRow, JobOutcome, ModelHistory, Nightly
from castguard.base.text import counted, fine_error_text, latency_text, percent, where
from castguard.commands.nightly.config import Config, Entry, RegressionLimits
from castguard.commands.nightly.history import DASHBOARD, History, now
from castguard.commands.nightly.job import Executor, NightlyJob
from castguard.commands.nightly.view import nightly_view
from castguard.report.html import render_html

_TREND_RUNS = 60
# Smaller rises are noise: FP32 sums in another order, and the jitter of a kernel launch.
_LEAST_ERROR_RISE = 1e-6
_LEAST_LATENCY_RISE_MS = 0.05
# A near-tie that flips moves a task's figure by this much.
_LEAST_RATIO_RISE = 0.1
_IN_VERDICT = {"error": "could not run"}
_FILES = {"model": "model file", "calib": "calibration data", "validation": "validation data"}


@dataclass(frozen=True)
class NightlyRunner:
    config: Config
    history: History
    # Takes each line of progress.
    say: Callable[[str], None]

    def run(self, entries: Sequence[Entry], execute: Executor, resume: bool) -> Nightly:
        """Run and record `entries`. With `resume`, continue an interrupted run of the same ones."""
        names = [entry.name for entry in entries]
        with ExitStack() as stack:
            run, is_resumed = self.history.begin_run(names, resume, stack)
            what = "resuming run" if is_resumed else "run"
            self.say(f"{what} {run}: {counted(len(names), 'model')}")
            # Whatever stops the run, the dashboard shows the models that it did finish.
            stack.callback(self._write_dashboard)
            jobs = self._jobs(run, entries)
            finished = stack.enter_context(closing(execute(jobs)))
            for count, (job, (outcome, files)) in enumerate(finished, 1):
                news = "kept from before the interruption"
                if outcome is not None:
                    result = self._record(run, job.entry, outcome, files)
                    news = f"{result.status} in {result.seconds:.0f} s"
                self.say(f"[{count}/{len(jobs)}] {job.entry.name}: {news}")
            self.history.finish_run(run, self.config.keep_runs)
        return self._document(names, run)

    def accept(self, entries: Sequence[Entry]) -> Nightly:
        """Make each model's latest result its baseline, if that result is within budget."""
        names = [entry.name for entry in entries]
        with self.history.transaction():
            latest = {name: row for name in names for row in self.history.results(name, 1)}
            accepted = [name for name in latest if latest[name].status in ("passed", "regressed")]
            for name in accepted:
                self.history.set_baseline(latest[name])
        if not accepted:
            cause = f"the latest result of {text.listed(names)} is missing or not within budget"
            raise InputError(cause, "Fix the model or its budget, and run the config again.")
        for name in names:
            if name not in latest:
                news = "not accepted, since it has no result yet"
            elif name not in accepted:
                news = f"not accepted, since its latest result is {latest[name].status!r}"
            else:
                news = f"run {latest[name].run} is now the baseline"
            self.say(f"{name}: {news}")
        self._write_dashboard()
        return self._document(names)

    def _jobs(self, run: int, entries: Sequence[Entry]) -> list[NightlyJob]:
        """Return a job for each entry, untried ones first, so that retries cannot starve them."""
        untried, tried = [], []
        for entry in entries:
            if last := self.history.results(entry.name, 1, run):
                is_valid = self._is_still_valid(last[0], entry)
                tried.append(NightlyJob(entry, last[0].provenance if is_valid else None))
            else:
                untried.append(NightlyJob(entry))
        return [*untried, *tried]

    def _is_still_valid(self, result: HistoryRow, entry: Entry) -> bool:
        """Whether `result` is a verdict that the entry's present limits would not change."""
        baseline = self.history.baseline(entry.name)
        if baseline is None or baseline.run != result.baseline_run:
            return result.status in VERDICTS
        regressions = list(_regressions(baseline, result, entry.tolerances))
        return result.status in VERDICTS and regressions == result.regressions

    def _record(
        self, run: int, entry: Entry, outcome: JobOutcome, files: dict[str, bytes]
    ) -> HistoryRow:
        result = HistoryRow(**dict(outcome), model=entry.name, run=run, recorded=now())
        result.folder = self.history.store(run, entry.name, files) if files else None
        with self.history.transaction():
            if (baseline := self.history.baseline(entry.name)) is not None:
                result.baseline_run = baseline.run
                result.changes = list(_changes(baseline, result))
                result.regressions = list(_regressions(baseline, result, entry.tolerances))
            if result.status == "passed" and result.regressions:
                result.status = "regressed"
            self.history.add(result)
            if baseline is None and result.status == "passed":
                self.history.set_baseline(result)
        return result

    def _write_dashboard(self) -> None:
        # In a transaction, so that of two runs the one that writes last has seen all results.
        with self.history.transaction():
            document = self._document(list(self.config.entries))
            if document.models:
                write_text(self.history.folder / DASHBOARD, render_html(nightly_view(document)))

    def _document(self, names: Sequence[str], run: int | None = None) -> Nightly:
        """Return the results of `run`, or else each model's latest."""
        models = {}
        for name in names:
            if results := self.history.results(name, _TREND_RUNS, run):
                *earlier, latest = reversed(results)
                baseline = self.history.baseline(name)
                models[name] = ModelHistory(latest=latest, baseline=baseline, earlier=earlier)
        failed = {name: model.status for name, model in models.items() if not model.passed}
        faults = [f"{name!r} {_IN_VERDICT.get(status, status)}" for name, status in failed.items()]
        passed = f"{len(models) - len(faults)} of {counted(len(models), 'model')} passed"
        return Nightly(
            passed=not faults,
            verdict="; ".join([passed, *faults]),
            config=str(self.config.path),
            run=max((model.latest.run for model in models.values()), default=0),
            models=models,
        )


def _regressions(baseline: JobOutcome, now: JobOutcome, allowed: RegressionLimits) -> Iterator[str]:
    if not now.backends:
        return
    for name, old in baseline.backends.items():
        if (new := now.backends.get(name)) is None:
            if _backends_asked(baseline) == _backends_asked(now):
                yield f"it no longer runs {where(name)}"
            continue
        if old.task_ratio is not None and new.task_ratio is not None:
            if _rose(old.task_ratio, new.task_ratio, allowed.error, _LEAST_RATIO_RISE):
                before, after = percent(old.task_ratio), percent(new.task_ratio)
                yield f"{where(name)} it uses {after} of its task's limits, up from {before}"
        elif _rose(old.error, new.error, allowed.error, _LEAST_ERROR_RISE):
            before, after = fine_error_text(old.error), fine_error_text(new.error)
            yield f"error {where(name)} rose from {before} to {after}"
        if _rose(old.latency_ms, new.latency_ms, allowed.latency, _LEAST_LATENCY_RISE_MS):
            before, after = latency_text(old.latency_ms), latency_text(new.latency_ms)
            yield f"latency {where(name)} rose from {before} to {after}"
    old_share, new_share = baseline.low_precision_share, now.low_precision_share
    if old_share is not None and new_share is not None and old_share - new_share > allowed.share:
        before, after = percent(old_share), percent(new_share)
        yield f"{now.precision.upper()} share fell from {before} to {after}"


def _changes(baseline: JobOutcome, now: JobOutcome) -> Iterator[str]:
    # A process that died early has told nothing about its files and tools.
    if not now.provenance.versions:
        return
    both = [name for name in baseline.backend_versions if name in now.backend_versions]
    for old, new in zip(_conditions(baseline, both), _conditions(now, both), strict=True):
        for key in old | new:
            missing = "default" if key.startswith("option ") else "absent"
            before, after = old.get(key, missing), new.get(key, missing)
            if before != after:
                yield f"{key} ({text.one_line(before, 80)} -> {text.one_line(after, 80)})"


def _conditions(outcome: JobOutcome, backends: list[str]) -> Iterator[dict[str, str]]:
    """Yield what a result depends on, in words: its files, options, tools and machine."""
    known, as_json = outcome.provenance, json.JSONEncoder(ensure_ascii=False, sort_keys=True).encode
    yield {_FILES.get(key, f"{key} file"): text.hash_text(sha) for key, sha in known.hashes.items()}
    yield {f"option {key}": as_json(value) for key, value in known.settings.items()}
    yield known.versions
    yield {"host": outcome.host} | {f"backend {b}": outcome.backend_versions[b] for b in backends}


def _rose(old: float | None, new: float | None, fraction: float, least: float) -> bool:
    return old is not None and new is not None and new - old > max(least, old * fraction)


def _backends_asked(outcome: JobOutcome) -> set[str]:
    return set(outcome.provenance.settings.get("backends", ()))
