"""The content of the nightly dashboard, and its summary in the terminal."""

from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

from rich.console import Console

from castguard.base.formats.nightly import VERDICTS, HistoryRow, ModelHistory, Nightly
from castguard.base.text import fine_error_text, hash_text, latency_text, percent
from castguard.commands.nightly.job import LOG, PAGE
from castguard.report import view
from castguard.report.terminal import print_view
from castguard.report.view import Form, Marked, Trend, View, ViewSection

_TREND_IN_WORDS = 4
_Reading = Callable[[HistoryRow], float | None]


def nightly_view(nightly: Nightly) -> View:
    # Faults first.
    models = dict(sorted(nightly.models.items(), key=lambda item: item[1].passed))
    statuses = [model.status for model in models.values()]
    undecided = sum(model.latest.status not in VERDICTS for model in models.values())
    page = View("nightly", nightly.config, nightly.passed, nightly.verdict)
    page.figure("Run", str(nightly.run), _time(max(m.latest.recorded for m in models.values())))
    page.figure("Passed", f"{sum(m.passed for m in models.values())} of {len(models)}")
    page.figure("Regressed", str(statuses.count("regressed")), "within budget, but worse")
    page.figure("Failed", str(statuses.count("failed")), "did not pass their own check")
    page.figure("No verdict", str(undecided), "bad input, crash or time-out")
    _add_overview(page.section("Models", "Each model's latest result."), models)
    for name, model in models.items():
        _add_model(page, name, model)
        page.cases.append(_case(name, model))
    return page


def _add_overview(section: ViewSection, models: dict[str, ModelHistory]) -> None:
    latest = {name: model.latest for name, model in models.items()}
    baselines = {name: model.baseline.error for name, model in models.items() if model.baseline}
    table = view.Table(list(models), forms=Form.ALL)
    table.column("Model", "name", lambda name: Marked(name, link=_link_of(latest[name])))
    table.column("Result", "label", lambda n: Marked(models[n].status, _tone(models[n].status)))
    table.column("Run", "number", lambda name: str(latest[name].run))
    table.column("Error", "number", lambda name: fine_error_text(latest[name].error))
    table.column("Baseline", "number", lambda name: fine_error_text(baselines.get(name)))
    table.column("Low-precision share", "number", lambda n: percent(latest[n].low_precision_share))
    table.column("Latency", "number", lambda name: _latencies(latest[name]))
    table.column("Time", "number", lambda name: f"{latest[name].seconds:.0f} s")
    table.column("Task", "text", lambda name: _task_figure(latest[name]))
    section.blocks.append(table.shown_in(Form.PAGE))


def _task_figure(result: HistoryRow) -> str:
    """Return the task's result on the last backend that has one; the simulator comes first."""
    return next((found.figure for found in reversed(result.backends.values()) if found.figure), "")


def _findings(model: ModelHistory) -> Iterator[tuple[str, str]]:
    """Yield the model's verdict, its regressions, and what changed since its baseline."""
    latest = model.latest
    if latest.status != "regressed":
        yield "Verdict" if latest.status in VERDICTS else "Cause", latest.detail
    if latest.regressions:
        yield f"Worse than run {latest.baseline_run}", "; ".join(latest.regressions)
    elif _has_improved(model):
        yield "Improved", "The error is under half its baseline's. --accept makes it the baseline."
    if latest.baseline_run is not None and latest.provenance.versions:
        changes = "; ".join(latest.changes) or "nothing that castguard records"
        yield f"Changed since run {latest.baseline_run}", changes
    if model.earlier and latest.error is not None:
        recent = [*model.earlier, latest][-_TREND_IN_WORDS:]
        errors = (fine_error_text(each.error) or each.status for each in recent)
        yield "Error trend", ", ".join(errors)


def _has_improved(model: ModelHistory) -> bool:
    now, before = model.latest.error, model.baseline.error if model.baseline else None
    return model.passed and now is not None and before is not None and now < before / 2


def _add_model(page: View, name: str, model: ModelHistory) -> None:
    latest, baseline, known = model.latest, model.baseline, model.latest.provenance
    section = page.section(name, badge=Marked(model.status, _tone(model.status), _link_of(latest)))
    found = section.facts(Form.PAGE if model.passed else Form.BRIEF)
    found.items += ((label, text) for label, text in _findings(model) if text)
    trends = [each for each in _trends(model) if any(p.value is not None for p in each.points)]
    section.blocks.append(view.Trends(trends))
    facts, hashes = section.facts(), known.hashes.items()
    since = f"run {baseline.run}, {_time(baseline.recorded)}" if baseline else "none yet"
    facts.add("Baseline", since)
    facts.add("SHA-256", ", ".join(f"{key} {hash_text(each)}" for key, each in hashes))
    facts.add("Versions", ", ".join(f"{tool} {each}" for tool, each in known.versions.items()))
    facts.add("Host", latest.host)


def _trends(model: ModelHistory) -> Iterator[Trend]:
    results = [*model.earlier, model.latest]

    def trend(title: str, read: _Reading, text: Callable[[float | None], str]) -> Trend:
        points = []
        for each in results:
            label = f"{each.status}, {_time(each.recorded)}"
            note = Marked(label, _tone(each.status), _link_of(each))
            points.append(view.Point(f"run {each.run}", read(each), text(read(each)), note))
        baseline = read(model.baseline) if model.baseline else None
        return Trend(title, points, baseline, text(baseline))

    yield trend("Error", lambda result: result.error, fine_error_text)
    precision = next((each.precision for each in reversed(results) if each.precision), "")
    yield trend(f"{precision.upper()} share", lambda each: each.low_precision_share, percent)
    for backend in dict.fromkeys(name for each in results for name in each.backends):
        yield trend(f"Latency on {backend}", partial(_latency_on, backend), latency_text)


def _latency_on(backend: str, result: HistoryRow) -> float | None:
    return result.backends[backend].latency_ms if backend in result.backends else None


def _latencies(result: HistoryRow) -> str:
    timed = {name: m.latency_ms for name, m in result.backends.items() if m.latency_ms is not None}
    return ", ".join(f"{latency_text(latency)} on {name}" for name, latency in timed.items())


def _case(name: str, model: ModelHistory) -> view.Case:
    outcome: view.CaseOutcome = "passed"
    if not model.passed:
        outcome = "failure" if model.status in VERDICTS else "error"
    message = ". ".join(f"{label}: {text.rstrip('.')}" for label, text in _findings(model))
    return view.Case("models", name, outcome, message, model.latest.seconds)


def _tone(status: str) -> view.Tone:
    return "good" if status in ("passed", "accepted") else "bad"


def _link_of(result: HistoryRow) -> str:
    if result.folder is None:
        return ""
    return f"{result.folder}/{PAGE if result.status in VERDICTS else LOG}"


def _time(stamp: str) -> str:
    return f"{stamp[:10]} {stamp[11:16]} UTC"


def print_summary(nightly: Nightly, dashboard: Path, console: Console) -> None:
    """Print the dashboard's overview and the findings of each model that did not pass."""
    lines: list[view.Line] = []
    for name, model in nightly.models.items():
        if not model.passed:
            lines.append((Marked(model.status.capitalize(), "bad"), name))
            lines += [("", f"{label}: {text}") for label, text in _findings(model)]
            if link := _link_of(model.latest):
                lines.append(("", f"See {dashboard.parent / link}"))
    if any(model.status == "regressed" for model in nightly.models.values()):
        step = "If a regression is intended, --accept --only NAME makes it the baseline."
        lines.append(("Next", step))
    verdict = f"Run {nightly.run}: {nightly.verdict}"
    summary = View("nightly", nightly.config, nightly.passed, verdict)
    _add_overview(summary.section("Models"), nightly.models)
    print_view(summary, console, [*lines, ("Dashboard", str(dashboard))])
