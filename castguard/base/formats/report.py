"""The format of report.json. A new field needs a default, so that older reports still open."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal

from pydantic import Field

from castguard.base.findings import Section
from castguard.base.formats.plan import Plan
from castguard.base.formats.probes import Probes
from castguard.base.formats.record import Number, Record, load_document
from castguard.base.formats.target import Dla, Quantization, Speed


class FindingRow(Record):
    message: str
    node: str | None = None
    severity: Literal["info", "warning"] = "info"


class SectionRow(Record):
    """A part of the report that a pass added."""

    title: str
    summary: str = ""
    columns: list[str] = []
    rows: list[list[str]] = []

    @classmethod
    def of(cls, section: Section) -> "SectionRow":
        columns = [str(title) for title in section.columns]
        rows = [[str(cell) for cell in row] for row in section.rows]
        if len(set(columns)) < len(columns) or any(len(row) != len(columns) for row in rows):
            cause = f"the section {section.title!r} needs one cell for each of its columns"
            raise ValueError(cause)
        return cls(title=section.title, summary=section.summary, columns=columns, rows=rows)


class OutputRow(Record):
    name: str
    error: float
    passed: bool
    detail: str
    # The task that judged it, if any, and the share of its limits that it used.
    task: str | None = None
    budget_ratio: float | None = None

    @property
    def text(self) -> str:
        return self.detail if self.task == "metric" else f"output {self.name!r}: {self.detail}"


class SetRow(Record):
    """The result on the calibration data, the validation data or the fed-back steps."""

    unit: str
    samples: int
    passed: bool
    budget_ratio: float
    # Of its worst output.
    detail: str
    # Each task's result, in its users' words.
    figures: list[str] = []


class KernelRow(Record):
    """What a real backend ran: a node, or a fused layer of an engine."""

    node: str
    op: str
    provider: str
    type: str
    # For a layer of an engine: the ONNX nodes that it computes.
    nodes: list[str] = []
    # None unless the kernel's name shows it.
    accumulator: Literal["fp16", "fp32"] | None = None


class Cost(Record):
    latency_ms: float | None = None
    engine_bytes: int | None = None


class DecodeRow(Record):
    """A greedy decode: at how many steps a backend chose the reference's token."""

    tokens: int = 0
    agreeing: int = 0
    longest_cache: int = 0
    # The first step that differs, and by how much the reference's logit led the one chosen there.
    first_difference: int | None = None
    lead: float | None = None


class Check(Record):
    """One graph on one backend. Only a check that `ran` has an error and a verdict."""

    backend: str
    status: Literal["ran", "built", "failed", "unavailable"]
    passed: bool | None = None
    error: float | None = None
    detail: str = ""
    seconds: float = 0.0
    outputs: list[OutputRow] = []
    sets: list[SetRow] = []
    # The sample that came nearest to the budget, or went furthest past it.
    worst_sample: int | None = None
    tf32: bool | None = None
    cost: Cost | None = None
    decode: DecodeRow | None = None
    # The ONNX node at which a builder refused the graph.
    refused_node: str | None = None
    # Why the engine was built for one shape alone.
    profile_warning: str | None = None
    # The errors and warnings that the vendor's library logged.
    messages: list[str] = []
    # How the simulator added the terms of products.
    arithmetic: str | None = None
    # The rest is for the final graph alone.
    fp32_cost: Cost | None = None
    kernels: list[KernelRow] = []
    # Only in reports without `arithmetic`: the simulated error with sequential FP16 sums.
    pessimistic_error: float | None = None

    @property
    def costs(self) -> tuple[Cost, Cost]:
        """The graph's cost and the FP32 model's. They are empty where nothing was measured."""
        return self.cost or Cost(), self.fp32_cost or Cost()

    @property
    def is_failure(self) -> bool:
        return self.status == "failed" or self.passed is False


class Changes(Record):
    """Counts of nodes."""

    added: int = 0
    removed: int = 0
    modified: int = 0


class Stage(Record):
    name: str
    # Its place among the stages that are listed, from 1. It is not stored.
    number: int = Field(default=0, exclude=True)
    seconds: float = 0.0
    changed: bool = False
    changes: Changes = Changes()
    findings: list[FindingRow] = []
    sections: list[SectionRow] = []
    checks: list[Check] = []
    # Why the pass, or the graph that it left, stopped the run.
    failure: str | None = None
    snapshot: str | None = None


def last_checks(stages: Sequence[Stage]) -> list[Check]:
    """Return the checks of the last stage that has any."""
    return next((stage.checks for stage in reversed(stages) if stage.checks), [])


class CastRow(Record):
    node: str
    op: str
    source: str
    target: str
    added: bool
    risk: str
    possible: list[str]
    seen: list[str]
    evidence: Literal["proved", "observed", "unknown"]
    minimum: Number | None = None
    maximum: Number | None = None
    threshold: tuple[Number, Number] | None = None
    action: Literal["none", "widened", "clipped", "trusted", "removed"] = "none"


class GuardRow(Record):
    cast: str
    clip: str
    bounds: tuple[Number, Number]
    stub: Literal["nan", "saturate", "flag", "assert"]
    row: int | None = None


class RangeRow(Record):
    count: int
    minimum: Number | None
    maximum: Number | None
    smallest_nonzero: float | None
    spread: float
    nans: int
    infs: int
    exponents: dict[int, int]
    proved: tuple[Number, Number] | None = None


class ModelRow(Record):
    path: str | None
    bytes: int
    opset: int
    nodes: int
    casts: int


class DataRow(Record):
    description: str
    samples: int
    random: bool
    # What else the verdict covers: validation data, fed-back steps.
    also: list[str] = []


class Fit(Record):
    """How far the plan was fitted to the calibration data."""

    # How many calibration samples were held out: no search has seen them.
    unseen: int
    # The held-out samples that an earlier plan missed, and that the search then saw.
    missed: int = 0
    # Where the plan of the rules alone missed the budget.
    first_miss: str | None = None


class SpanRow(Record):
    """The shapes that an optimization profile gives one input."""

    min: list[int]
    opt: list[int]
    max: list[int]
    # The input is itself a shape, and these are its values.
    by_value: bool = False


class Conversion(Record):
    converter: Literal["autocast", "builtin"]
    reason: str


class CommandReport(Record):
    """What the reports of `run`, `check` and `scan` have in common."""

    format: str
    format_version: int = 1
    passed: bool
    verdict: str
    warnings: list[str] = []
    versions: dict[str, str] = {}
    # Every file that the command wrote in its output folder. A later one replaces these alone.
    files: list[str] = []
    # By file: the SHA-256 that shows whether it has been edited since.
    checksums: dict[str, str] = {}
    # The folder to which it moved the earlier results that had passed or been edited.
    kept: str | None = None


class Report(CommandReport):
    format: Literal["castguard-report"] = "castguard-report"
    # The worst relative L2 error of the final graph, over outputs and the backends that ran.
    error: float | None
    precision: str
    # The graph's low-precision share of the compute-heavy ops' FLOPs. None if there are none.
    low_precision_share: float | None
    input: ModelRow
    output: ModelRow | None
    data: DataRow
    reference_differences: list[str]
    conversion: Conversion | None
    stages: list[Stage]
    casts: list[CastRow]
    guards: list[GuardRow]
    flag_output: str | None
    plan: Plan | None
    autocast_exclusions: list[str]
    ranges: dict[str, RangeRow]
    options: dict[str, Any]
    # How to lower a decoder's caches, if they kept their declared type.
    cache_advice: str | None = None
    # Those of the warnings that the summary puts first.
    alerts: list[str] = []
    # Shell lines that do the same with other tools, by the tool's name.
    commands: dict[str, str] = {}
    # What to type next, where the model passed and its target needs an engine.
    build_command: str | None = None
    # By input with a free size: the shapes that such an engine takes.
    profile: dict[str, SpanRow] = {}
    # False where it passed only because nearly all of the work stayed in FP32.
    gained: bool = True
    # Where it missed the budget: the first node at fault, and what happens there.
    cause: str | None = None
    # What to try, where it did not pass or gained nothing.
    next_step: str | None = None
    fit: Fit | None = None
    # What the held-out samples say of new data.
    unseen: str | None = None
    probes: Probes | None = None
    dla: Dla | None = None
    quantization: Quantization | None = None
    speed: Speed | None = None

    @property
    def final_checks(self) -> list[Check]:
        """The checks of the final graph, or none if a pass failed."""
        return [] if self.stages[-1].failure else last_checks(self.stages)

    def add_alert(self, text: str) -> None:
        if text not in self.alerts:
            self.alerts.append(text)
            self.warnings.insert(len(self.alerts) - 1, text)


def load_report(path: str | os.PathLike[str]) -> Report:
    """Open a report.json of this or any earlier release."""
    return load_document(Path(path), Report)
