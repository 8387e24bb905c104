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
from castguard.report.view import Facts, Figure, Form, Marked, Table, Trend, View, ViewSection

_TREND_IN_WORDS = 4
_Reading = Callable[[HistoryRow], float | None]


def nightly_view(nightly: Nightly) -> View:
    # Faults first.
    models = dict(sorted(nightly.models.items(), key=lambda item: item[1].passed))
    statuses = [model.status for model in models.values()]
    undecided = sum(model.latest.status not in VERDICTS for model in models.values())
    figures = [
        Figure("Run", str(nightly.run), _time(max(m.latest.recorded for m in models.values()))),
        Figure("Passed", f"{sum(m.passed for m in models.values())} of {len(models)}"),
        Figure("Regressed", str(statuses.count("regressed")), "within budget, but worse"),
        Figure("Failed", str(statuses.count("failed")), "did not pass their own check"),
        Figure("No verdict", str(undecided), "bad input, crash or time-out"),
    ]
    sections = [
        ViewSection("Models", [_overview(models)], "Each model's latest result."),
        *(_model_section(name, model) for name, model in models.items()),
    ]
    cases = [_case(name, model) for name, model in models.items()]
    return View(
        "nightly", nightly.config, nightly.passed, nightly.verdict, (), figures, sections, cases
    )


def _overview(models: dict[str, ModelHistory]) -> Table:
    rows: list[view.Row] = [
        [
            ("Model", "name", Marked(name, link=_link_of(model.latest))),
            ("Result", "label", Marked(model.status, _tone(model.status))),
            ("Run", "number", str(model.latest.run)),
            ("Error", "number", fine_error_text(model.latest.error)),
            ("Baseline", "number", fine_error_text(model.baseline.error) if model.baseline else ""),
            ("Low-precision share", "number", percent(model.latest.low_precision_share)),
            ("Latency", "number", _latencies(model.latest)),
            ("Time", "number", f"{model.latest.seconds:.0f} s"),
            ("Task", "text", _task_figure(model.latest)),
        ]
        for name, model in models.items()
    ]
    return view.filled(Table.of(rows, forms=Form.ALL))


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


def _model_section(name: str, model: ModelHistory) -> ViewSection:
    latest, baseline = model.latest, model.baseline
    known = latest.provenance
    facts = [
        ("Baseline", f"run {baseline.run}, {_time(baseline.recorded)}" if baseline else "none yet"),
        ("SHA-256", ", ".join(f"{key} {hash_text(each)}" for key, each in known.hashes.items())),
        ("Versions", ", ".join(f"{tool} {each}" for tool, each in known.versions.items())),
        ("Host", latest.host),
    ]
    badge = Marked(model.status, _tone(model.status), _link_of(latest))
    trends = [each for each in _trends(model) if any(p.value is not None for p in each.points)]
    found = Facts(list(_findings(model)), Form.PAGE if model.passed else Form.BRIEF)
    return ViewSection(name, [found, view.Trends(trends), Facts(facts)], badge=badge)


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
    models = ViewSection("Models", [_overview(nightly.models)])
    summary = View("nightly", nightly.config, nightly.passed, verdict, sections=[models])
    print_view(summary, console, [*lines, ("Dashboard", str(dashboard))])
