"""The parts that the reports of `run`, `scan` and `check` have in common."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from castguard.base.findings import by_reason
from castguard.base.formats.audit import CheckReport
from castguard.base.formats.report import Check, CommandReport, DataRow, ModelRow, Report, SetRow
from castguard.base.formats.target import NodePlacement, QuantizedLayer
from castguard.base.schemes import Reason
from castguard.base.text import counted, error_text, joined, latency_text, percent, size_text, where
from castguard.report.view import Case, CaseOutcome, Facts, Form, Marked, Tone, View, ViewSection

_TONES: dict[str, Tone] = {
    "passed": "good",
    "missed": "bad",
    "failed": "bad",
    "unavailable": "warn",
}
RESULTS = {True: "passed", False: "missed", None: "not run"}


def start_view(command: str, model: ModelRow, report: CommandReport, seconds: float = 0.0) -> View:
    """Return a view with the report's verdict and warnings."""
    view = View(command, model.path or "model", report.passed, report.verdict, report.warnings)
    view.cases.append(Case("model", "verdict", outcome(report.passed), report.verdict, seconds))
    return view


def outcome(passed: bool) -> CaseOutcome:
    return "passed" if passed else "failure"


def check_cases(checks: Sequence[Check]) -> Iterator[Case]:
    for check in checks:
        backend, detail = check.backend, check.detail
        if check.status == "unavailable":
            yield Case(backend, "runs", "skipped", detail)
        elif check.status != "ran":
            yield Case(backend, "builds", outcome(not check.is_failure), detail, check.seconds)
        for output in check.outputs:
            yield Case(backend, f"output {output.name}", outcome(output.passed), output.detail)


def result_text(check: Check) -> str:
    return RESULTS[check.passed] if check.status == "ran" else check.status


def status(word: str) -> Marked:
    """Return a check's result as a cell in its colour."""
    return Marked(word, _TONES.get(word, ""))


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


def add_results(view: View, checks: Sequence[Check]) -> None:
    """Add to the summary what a passing verdict leaves out: other tasks, and a decode."""
    if not view.passed:
        return
    rows = [row for check in checks for row in check.outputs if row.task]
    worst = {row.task: row for row in sorted(rows, key=lambda row: row.budget_ratio or 0)}
    told = {row.task for row in rows if row.text in view.verdict}
    view.summary.items += [("Task", row.text) for task, row in worst.items() if task not in told]
    _add_decodes(view.summary, [check for check in checks if check.decode][-1:])


def add_basis(facts: Facts, report: Report | CheckReport, checks: Sequence[Check]) -> None:
    """Add the results in the tasks' terms, and the data and the reference that they rest on."""
    facts.add("Task", *task_lines(checks))
    _add_decodes(facts, checks)
    facts.add("Data", data_text(report.data))
    facts.items += (("Reference", difference) for difference in report.reference_differences)


def _add_decodes(facts: Facts, checks: Sequence[Check]) -> None:
    """Say, for each backend, how its greedy decode compares with FP32's."""
    for check in checks:
        if (row := check.decode) is not None:
            text = "Identical tokens over a greedy decode"
            if row.first_difference is not None:
                text = (
                    f"A greedy decode parts from FP32's at step {row.first_difference}, "
                    f"where the two tokens' logits were {row.lead:.2g} apart"
                )
            count = f"{row.agreeing} of {row.tokens} agree {where(check.backend)}"
            facts.add("Decode", f"{text}: {count}; the cache reached {row.longest_cache} tokens")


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
    built = [check for check in real if check.status == "built"]
    text = f"{joined(counts)} against FP32, {joined(['simulated on the CPU', *ran])}"
    if builders := joined(check.backend for check in built if check.costs[0].engine_bytes):
        return f"{text}; {builders} built an engine, which was not run"
    if built:
        return f"{text}; {built[0].backend} compiled its kernels, but no engine was written or run"
    return text if ran else f"{text}; no engine was built or run"


class NodeReason(NamedTuple):
    node: str
    reason: str
    evidence: str


def reason_lines(
    rows: Iterable[NodeReason | NodePlacement | QuantizedLayer], most: int | None = None
) -> Iterator[str]:
    """Yield a line for each of the `most` commonest reasons, with its count and an example."""
    groups = by_reason(rows)
    for reason, (first, *others) in groups[:most]:
        example = f"{first.node!r}" + (f": {first.evidence}" if first.evidence else "")
        yield f"{len(others) + 1:>5} {reason} ({'e.g. ' if others else ''}{example})"
    if most is not None and len(groups) > most:
        yield f"      and {counted(len(groups) - most, 'more cause')} in the report"


def add_error_figure(view: View, error: float | None, checks: Sequence[Check]) -> None:
    ran = joined(where(check.backend) for check in checks if check.status == "ran")
    view.figure("Error", error_text(error), ran)


def add_samples_figure(view: View, data: DataRow) -> None:
    view.figure("Samples", f"{data.samples:,}", "random" if data.random else "")


def add_backend_tables(
    section: ViewSection, checks: Sequence[Check], last: Sequence[Check]
) -> None:
    """Add each backend's result, and a table of the outputs if there are several.

    The terminal shows the `last` checks, which a run has even after a pass has failed.
    """
    facts = section.facts(Form.TERMINAL)
    for check in last:
        result = ": ".join(filter(None, (result_text(check), check.detail)))
        facts.add("Backend", f"{check.backend} {result}", check.arithmetic)
    table = section.table(checks, "The model as shipped", Form.BRIEF)
    table.column("Backend", "label", lambda check: check.backend)
    table.column("Result", "label", lambda check: status(result_text(check)))
    table.column("Error", "number", lambda check: error_text(check.error))
    table.column("Latency", "number", lambda check: latency_text(check.costs[0].latency_ms))
    table.column("Engine", "number", lambda check: size_text(check.costs[0].engine_bytes))
    table.column("FP32 latency", "number", lambda check: latency_text(check.costs[1].latency_ms))
    table.column("FP32 engine", "number", lambda check: size_text(check.costs[1].engine_bytes))
    table.column("TF32", "number", lambda check: {True: "on", False: "off", None: ""}[check.tf32])
    table.column("Detail", "text", lambda check: "; ".join([check.detail, *check.messages]))
    table.column("Arithmetic", "text", lambda check: check.arithmetic)

    pairs = [(c.backend, output) for c in checks if len(c.outputs) > 1 for output in c.outputs]
    pairs.sort(key=lambda pair: (pair[1].passed, -pair[1].error))
    has_miss = not all(output.passed for _, output in pairs)
    outputs = section.table(pairs, "Outputs", Form.BRIEF if has_miss else Form.PAGE)
    outputs.column("Output", "name", lambda pair: pair[1].name)
    outputs.column("Backend", "label", lambda pair: pair[0])
    outputs.column("Result", "label", lambda pair: status(RESULTS[pair[1].passed]))
    outputs.column("Error", "number", lambda pair: error_text(pair[1].error))
    outputs.column("Detail", "text", lambda pair: pair[1].detail)


def model_text(model: ModelRow | None) -> str | None:
    if model is None:
        return None
    counts = f"{counted(model.nodes, 'node')}, {counted(model.casts, 'Cast')}"
    parts = (model.path, size_text(model.bytes), f"opset {model.opset}", counts)
    return ", ".join(filter(None, parts))


def data_text(data: DataRow) -> str:
    return "; ".join([data.description, *data.also])


def add_about(view: View, versions: Mapping[str, str], commands: Mapping[str, str]) -> Facts:
    """Add the last section: versions and equivalent commands. Returns its list for the models."""
    section = view.section(f"About this {view.command}")
    models = section.facts(Form.BRIEF)
    section.facts().add("Versions", "; ".join(f"{tool}: {each}" for tool, each in versions.items()))
    section.facts(style="name").items += commands.items()
    return models
