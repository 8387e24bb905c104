"""The parts that the reports of `run`, `scan` and `check` have in common."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import NamedTuple

from castguard.base.findings import by_reason
from castguard.base.formats.audit import CheckReport, ScanReport
from castguard.base.formats.report import (
    Check,
    Cost,
    DataRow,
    ModelRow,
    Report,
    SetRow,
    last_checks,
)
from castguard.base.formats.target import NodePlacement, QuantizedLayer
from castguard.base.schemes import Reason
from castguard.base.text import counted, error_text, joined, latency_text, percent, size_text, where
from castguard.report import view
from castguard.report.view import Case, Facts, Figure, Form, Line, Marked, Row, Table, ViewSection

_TONES: dict[str, view.Tone] = {
    "passed": "good",
    "missed": "bad",
    "failed": "bad",
    "unavailable": "warn",
}


def result_text(check: Check) -> str:
    if check.status != "ran":
        return check.status
    return "passed" if check.passed else "missed"


def share_text(report: Report) -> str:
    if report.low_precision_share is None:
        return "no MatMul, Gemm or Conv to count FLOPs of"
    share, low = report.low_precision_share, report.precision.upper()
    if (done := report.quantization) and (narrow := done.quantized_share):
        rest = percent(max(share - narrow, 0))
        return f"{percent(narrow)} of FLOPs in {done.format.upper()}, and {rest} in {low}"
    rest = ", beside the layers that were quantized already" if was_quantized(report) else ""
    return f"{percent(share)} of FLOPs in {low}{rest}"


def was_quantized(report: Report) -> bool:
    """Whether the model's own Q/DQ pairs stay FP32, so that no share counts their 8-bit layers."""
    decisions = report.plan.nodes.values() if report.plan else ()
    return any(each.reason == Reason.ALREADY_QUANTIZED for each in decisions)


def task_lines(checks: Sequence[Check]) -> list[str]:
    """Return each task's result on each set of data, from the last backend that ran."""
    # A metric reads its own data, and says so itself.
    lines = (
        text if text.startswith("metric: ") else f"{text}, on {counted(row.samples, row.unit)}"
        for row in _last_sets(checks)
        for text in row.figures
    )
    return list(dict.fromkeys(lines))


def result_lines(report: Report | CheckReport, checks: Sequence[Check]) -> list[Line]:
    """Return the results that a passing verdict leaves out: other tasks', and a decode's."""
    rows = [row for check in checks for row in check.outputs if row.task]
    worst = {row.task: row for row in sorted(rows, key=lambda row: row.budget_ratio or 0)}
    told = {row.task for row in rows if row.text in report.verdict}
    tasks = [("Task", row.text) for task, row in worst.items() if task not in told]
    return [*tasks, *list(decode_lines(checks))[-1:]] if report.passed else []


def _last_sets(checks: Sequence[Check]) -> list[SetRow]:
    return next((check.sets for check in reversed(checks) if check.sets), [])


def checked_text(checks: Sequence[Check], data: DataRow) -> str | None:
    """Say what the verdict rests on: which data, and what was simulated, built or run."""
    if not (sets := _last_sets(checks)):
        return None
    counts = [counted(row.samples, row.unit) for row in sets]
    if data.random:
        counts[0] = counted(sets[0].samples, "random sample")
    if any(row.task == "metric" for check in checks for row in check.outputs):
        counts.insert(0, "your metric")
    real = [check for check in checks if check.backend != "simulate"]
    ran = [f"run on {check.backend}" for check in real if check.status == "ran"]
    built = joined(check.backend for check in real if check.status == "built")
    text = f"{joined(counts)} against FP32, {joined(['simulated on the CPU', *ran])}"
    if built:
        return f"{text}; {built} built an engine, which was not run"
    return text if ran else f"{text}; no engine was built or run"


def status(word: str) -> Marked:
    """Return a check's result as a cell in its colour."""
    return Marked(word, _TONES.get(word, ""))


def final_checks(report: Report) -> list[Check]:
    """Return the checks of the final graph, or none if a pass failed."""
    return [] if report.stages[-1].failure else last_checks(report.stages)


def decode_lines(checks: Sequence[Check]) -> Iterator[tuple[str, str]]:
    """Yield, for each backend, how its greedy decode compares with FP32's."""
    for check in checks:
        if (row := check.decode) is not None:
            text = "Identical tokens over a greedy decode"
            if row.first_difference is not None:
                text = (
                    f"A greedy decode parts from FP32's at step {row.first_difference}, "
                    f"where the two tokens' logits were {row.lead:.2g} apart"
                )
            count = f"{row.agreeing} of {row.tokens} agree {where(check.backend)}"
            yield "Decode", f"{text}: {count}; the cache reached {row.longest_cache} tokens"


class NodeReason(NamedTuple):
    node: str
    reason: str
    evidence: str


def reason_lines(
    rows: Iterable[NodeReason | NodePlacement | QuantizedLayer], most: int | None = None
) -> Iterator[Line]:
    """Yield a line for each of the `most` commonest reasons, with its count and an example."""
    groups = by_reason(rows)
    for reason, (first, *others) in groups[:most]:
        example = f"{first.node!r}" + (f": {first.evidence}" if first.evidence else "")
        yield "", f"{len(others) + 1:>5} {reason} ({'e.g. ' if others else ''}{example})"
    if most is not None and len(groups) > most:
        yield "", f"      and {counted(len(groups) - most, 'more cause')} in the report"


def samples_figure(data: DataRow) -> Figure:
    return Figure("Samples", f"{data.samples:,}", "random" if data.random else "")


def error_figure(error: float | None, checks: Sequence[Check]) -> list[Figure]:
    ran = joined(where(check.backend) for check in checks if check.status == "ran")
    return [] if error is None else [Figure("Error", error_text(error), ran)]


def backend_table(checks: Sequence[Check]) -> Table:
    def cost_cells(cost: Cost | None, latency_title: str, size_title: str) -> Row:
        latency, size = (cost.latency_ms, cost.engine_bytes) if cost else (None, None)
        return [
            (latency_title, "number", latency_text(latency)),
            (size_title, "number", "" if size is None else size_text(size)),
        ]

    rows: list[Row] = [
        [
            ("Backend", "label", check.backend),
            ("Result", "label", status(result_text(check))),
            ("Error", "number", error_text(check.error)),
            *cost_cells(check.cost, "Latency", "Engine"),
            *cost_cells(check.fp32_cost, "FP32 latency", "FP32 engine"),
            ("TF32", "number", "" if check.tf32 is None else "on" if check.tf32 else "off"),
            ("Detail", "text", "; ".join([check.detail, *check.messages])),
            ("Arithmetic", "text", check.arithmetic or ""),
        ]
        for check in checks
    ]
    return Table.of(rows, "The model as shipped", Form.BRIEF)


def output_table(checks: Sequence[Check]) -> Table:
    """Return a row for each output and backend. `backend_table` covers a single output."""
    outputs = [(c.backend, output) for c in checks if len(c.outputs) > 1 for output in c.outputs]
    rows: list[Row] = [
        [
            ("Output", "name", output.name),
            ("Backend", "label", backend),
            ("Result", "label", status("passed" if output.passed else "missed")),
            ("Error", "number", error_text(output.error)),
            ("Detail", "text", output.detail),
        ]
        for backend, output in sorted(outputs, key=lambda each: (each[1].passed, -each[1].error))
    ]
    has_miss = not all(output.passed for _, output in outputs)
    return Table.of(rows, "Outputs", Form.BRIEF if has_miss else Form.PAGE)


def comparison(
    title: str, columns: Mapping[str, Mapping[str, str]], caption: str = "", forms: Form = Form.PAGE
) -> Table:
    """Return a table with a row for each figure that one of the `columns` has a value for."""
    names = dict.fromkeys(name for each in columns.values() for name in each if each[name])
    rows = [[name, *(each[name] for each in columns.values())] for name in names]
    return Table({title: "text", **dict.fromkeys(columns, "number")}, rows, caption, forms)


def model_text(model: ModelRow) -> str:
    counts = f"{counted(model.nodes, 'node')}, {counted(model.casts, 'Cast')}"
    parts = (model.path, size_text(model.bytes), f"opset {model.opset}", counts)
    return ", ".join(filter(None, parts))


def data_text(data: DataRow) -> str:
    return "; ".join([data.description, *data.also])


def about_section(
    title: str, models: Sequence[Line], versions: Mapping[str, str], commands: Mapping[str, str]
) -> ViewSection:
    """Return the last section: the models, the tools' versions and the equivalent commands."""
    tools = "; ".join(f"{name}: {version}" for name, version in versions.items())
    code = Facts(list(commands.items()), style="name")
    return ViewSection(title, [Facts(models, Form.BRIEF), Facts([("Versions", tools)]), code])


def verdict_case(report: Report | ScanReport | CheckReport, seconds: float = 0.0) -> Case:
    return Case("model", "verdict", outcome(report.passed), report.verdict, seconds)


def outcome(passed: bool) -> view.CaseOutcome:
    return "passed" if passed else "failure"


def check_cases(checks: Sequence[Check]) -> Iterator[Case]:
    for check in checks:
        case = partial(Case, check.backend)
        if check.status == "unavailable":
            yield case("runs", "skipped", check.detail)
        elif check.status != "ran":
            yield case("builds", outcome(not check.is_failure), check.detail, check.seconds)
        for output in check.outputs:
            yield case(f"output {output.name}", outcome(output.passed), output.detail)
