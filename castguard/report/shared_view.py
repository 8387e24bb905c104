"""The parts that the reports of `run`, `scan` and `check` have in common."""

from collections.abc import Iterator, Mapping, Sequence

from castguard.base.formats.report import CastRow, Check, Cost, DataRow, ModelRow, Report
from castguard.base.text import counted, error_text, interval, latency_text, number, size_text
from castguard.report import wording
from castguard.report.view import (
    Case,
    CaseOutcome,
    Cell,
    Figure,
    Marked,
    Style,
    Table,
    Tone,
    styled,
)

_TONES: dict[str, Tone] = {
    "passed": "good",
    "missed": "bad",
    "failed": "bad",
    "unavailable": "warn",
}
CAST_COLUMNS: dict[str, Style] = {
    "Cast": "name",
    **styled("label", "Types", "Risk", "Evidence"),
    **styled("number", "Least", "Greatest", "Suggested Clip"),
}


def status(word: str) -> Marked:
    return Marked(word, _TONES.get(word, ""))


def final_checks(report: Report) -> list[Check]:
    """The checks of the graph that the run ended with. A failed pass leaves none."""
    if report.stages[-1].failure:
        return []
    return next((stage.checks for stage in reversed(report.stages) if stage.checks), [])


def error_figure(error: float | None, checks: Sequence[Check]) -> list[Figure]:
    ran = ", ".join(check.backend for check in checks if check.status == "ran")
    return [] if error is None else [Figure("Error", error_text(error), f"on {ran}")]


def backend_table(checks: Sequence[Check]) -> Table:
    def cost_cells(cost: Cost | None) -> list[str]:
        latency, size = (cost.latency_ms, cost.engine_bytes) if cost else (None, None)
        return [latency_text(latency), "" if size is None else size_text(size)]

    rows: list[list[Cell]] = [
        [
            check.backend,
            status(wording.result_text(check)),
            error_text(check.error),
            error_text(check.pessimistic_error),
            *cost_cells(check.cost),
            *cost_cells(check.fp32_cost),
            "" if check.tf32 is None else "on" if check.tf32 else "off",
            "; ".join([check.detail, *check.messages]),
        ]
        for check in checks
    ]
    figures = ("Error", "With FP16 sums", "Latency", "Engine", "FP32 latency", "FP32 engine")
    columns = {
        **styled("label", "Backend", "Result"),
        **styled("number", *figures, "TF32"),
        **styled("text", "Detail"),
    }
    return Table(columns, rows, "The model as shipped", is_brief=True)


def output_table(checks: Sequence[Check]) -> Table | None:
    """A row for each output and backend. None for one output, which `backend_table` covers."""
    if all(len(check.outputs) < 2 for check in checks):
        return None
    outputs = [(check.backend, output) for check in checks for output in check.outputs]
    rows: list[list[Cell]] = [
        [
            output.name,
            backend,
            status("passed" if output.passed else "missed"),
            error_text(output.error),
            output.detail,
        ]
        for backend, output in sorted(outputs, key=lambda each: (each[1].passed, -each[1].error))
    ]
    columns: dict[str, Style] = {
        "Output": "name",
        **styled("label", "Backend", "Result"),
        "Error": "number",
        "Detail": "text",
    }
    return Table(columns, rows, "Outputs", is_brief=not all(out.passed for _, out in outputs))


def cast_cells(cast: CastRow) -> list[Cell]:
    return [
        cast.node,
        f"{cast.source} → {cast.target}",
        Marked(f"{cast.risk} (seen)", "warn") if cast.seen else cast.risk,
        cast.evidence,
        number(cast.minimum),
        number(cast.maximum),
        interval(cast.threshold),
    ]


def model_text(model: ModelRow) -> str:
    counts = f"{counted(model.nodes, 'node')}, {counted(model.casts, 'Cast')}"
    parts = (model.path, size_text(model.bytes), f"opset {model.opset}", counts)
    return ", ".join(filter(None, parts))


def data_text(data: DataRow | None) -> str:
    return "; ".join([data.description, *data.also]) if data else "none"


def versions_text(versions: Mapping[str, str]) -> str:
    return "; ".join(f"{name}: {version}" for name, version in versions.items())


def verdict_case(passed: bool, verdict: str, seconds: float = 0.0) -> Case:
    return Case("model", "verdict", "passed" if passed else "failure", verdict, seconds)


def check_cases(checks: Sequence[Check]) -> Iterator[Case]:
    outcome: CaseOutcome
    for check in checks:
        if check.status == "unavailable":
            yield Case(check.backend, "runs", "skipped", check.detail)
        elif check.status != "ran":
            outcome = "failure" if check.is_failure else "passed"
            yield Case(check.backend, "builds", outcome, check.detail, check.seconds)
        for output in check.outputs:
            outcome = "passed" if output.passed else "failure"
            yield Case(check.backend, f"output {output.name}", outcome, output.detail)
