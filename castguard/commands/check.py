"""`castguard.check`: judge anyone's conversion, and name the first node at fault."""

import contextlib
import copy
import os
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import onnx_graphsurgeon as gs

from castguard.analysis.coverage import Coverage, blank_tensors, lowered_unchecked
from castguard.analysis.ranges import measure
from castguard.base.declare import takes_options
from castguard.base.errors import InputError
from castguard.base.formats.audit import CheckReport, Reproducer
from castguard.base.formats.report import Check, ModelRow
from castguard.base.options import DEFAULTS, CheckOptions, FilePath, Options
from castguard.base.pace import Steps
from castguard.base.text import command_line, path_argument
from castguard.commands.assemble import data_row, source_row, tool_versions
from castguard.commands.engines.deployment import DeploymentProfile
from castguard.commands.job import drop_outputs, scratch_folder
from castguard.commands.output import REPRODUCER, AuditFolder, write_npz
from castguard.data.fixed_sizes import override_fixed_sizes
from castguard.data.sources import Data, data_files
from castguard.graph.canonicalize import restore_inputs
from castguard.graph.model_file import Model, ModelFile, save_model
from castguard.planning.overrides import spelled_out
from castguard.targets.base import target_for
from castguard.transforms.guards import Guards
from castguard.verify.checks import Checker, verdict_of
from castguard.verify.diagnose.candidate import comparable, follow_reference, is_reduced, well_typed
from castguard.verify.diagnose.explain import Explanation
from castguard.verify.diagnose.saved_outputs import judge_by_saved
from castguard.verify.evaluator import Evaluator, low_precision_of, open_evaluator, quantized_layers
from castguard.verify.plugins import made_checkable
from castguard.verify.stress import stress_candidate


@takes_options(CheckOptions)
def check(
    reference: Model | None,
    candidate: Model,
    calib: Data | None = None,
    output: FilePath | None = None,
    reference_outputs: Data | None = None,
    reproducer: FilePath | None = None,
    progress: Callable[[str], None] = lambda text: None,
    **options: Any,
) -> CheckReport:
    """Compare `candidate` with the FP32 model `reference`, or with saved `reference_outputs`.

    `output` and `reproducer` are folders, and may be the same one. The keywords are `run`'s for
    the target, the budget and the backends. Bad input raises InputError; a missed budget does not.
    """
    settings, saved = Options.from_keywords(options, CheckOptions), reference_outputs
    _require_a_reference(reference, saved, calib, settings)
    source = None if reference is None else ModelFile(reference)
    converted = ModelFile(candidate)
    baseline = source or converted
    data = [*data_files(calib), *data_files(settings.validation), *data_files(saved)]
    inputs = [*(source.files if source else ()), *converted.files, *data]
    dropped = drop_outputs(baseline.graph, settings.drop_output)
    if source is not None:
        drop_outputs(converted.graph, dropped.intersection(t.name for t in converted.graph.outputs))
    for each in filter(None, (source, converted)):
        each.graph = made_checkable(each.graph, settings)
    restore_inputs(baseline.graph, {tensor.name for tensor in converted.graph.inputs})
    graph, warnings = comparable(converted.graph, baseline.graph)
    graph, type_fault = well_typed(graph, baseline.graph, converted.stale_tensors)
    settings = spelled_out(graph, settings)
    # Without a reference model, the candidate's own FP32 form shows where it goes wrong.
    original = source.graph if source else graph
    override_fixed_sizes(original, settings.shape)
    precision: Any = low_precision_of(graph)
    target = target_for(replace(settings, precision=precision))
    with contextlib.ExitStack() as stack:
        progress = stack.enter_context(Steps(progress)).begin
        scratch = stack.enter_context(scratch_folder())
        places = {Path(p).resolve(): Path(p) for p in (output, reproducer) if p is not None}
        folders = {key: stack.enter_context(AuditFolder(p, inputs)) for key, p in places.items()}
        evaluator = stack.enter_context(open_evaluator(original, calib, target, scratch, progress))
        follow_reference(graph, original)
        if source is None:
            # Saved outputs are taken to come from a model that is not quantized.
            evaluator.quantized_in_reference = 0
        warnings += evaluator.reference.warnings
        fp32_matches = saved is None or judge_by_saved(saved, evaluator, graph, warnings)
        deployment = DeploymentProfile(graph, target, evaluator)
        warnings += [*evaluator.comparator.notes, *deployment.warnings(Guards())]
        checks = _checks(graph, evaluator, warnings)
        explanation = Explanation(graph, evaluator, checks)
        explanation.add_faults(blames_drift=fp32_matches)
        if type_fault is not None:
            explanation.faults.insert(len(explanation.causes), type_fault)
        report = _report(graph, source_row(converted), evaluator, explanation, warnings)
        refusals = evaluator.reference.refusals
        if report.passed and not refusals and is_reduced(graph):
            # Without a reference model, a quantized candidate has no FP32 form to stress beside it.
            has_fp32 = source is not None or not quantized_layers(graph)
            refusals = _beyond_the_data(graph, evaluator, report, has_fp32)
        if refusals:
            report.passed, report.verdict = False, "; ".join(refusals)
        budget = evaluator.comparator_for(graph).tightest_error
        report.commands = deployment.commands(converted.path, baseline.path, budget, checks)
        if source is not None:
            report.reference = source_row(source)
            report.reference_differences = evaluator.reference.differences
        if isinstance(saved, str | os.PathLike):
            report.reference_outputs = os.fspath(saved)
        elif saved is not None:
            report.reference_outputs = "the given arrays"
        if reproducer is not None and any(each.is_failure for each in checks):
            progress("cutting out a reproducer")
            _add_reproducer(report, explanation, folders[Path(reproducer).resolve()], settings)
        elif reproducer is not None and not report.passed:
            report.warnings.append("There is no reproducer: no sample shows the fault.")
        for folder in folders.values():
            folder.publish(report)
    return report


def _beyond_the_data(
    graph: gs.Graph, evaluator: Evaluator, report: CheckReport, has_fp32: bool
) -> list[str]:
    """Run the stress test and the coverage check, and return their reasons to fail."""
    reference, refusals = evaluator.reference, list[str]()
    ranges = copy.copy(reference.ranges or measure(reference.graph, [reference.samples]))
    if evaluator.options.stress == "on" and has_fp32:
        evaluator.progress("running the stress test")
        summary = stress_candidate(graph, evaluator, ranges)
        report.holds = summary.section().summary
        report.warnings += (f"{fault}." for fault in summary.faults(are_sent=False))
        refusals += summary.faults(are_sent=True)
    coverage = Coverage(graph, blank_tensors(reference.graph, ranges), reference.exercise)
    return [*refusals, *lowered_unchecked(graph, coverage.unchecked())]


def _require_a_reference(
    model: Model | None, saved: Data | None, calib: Data | None, options: Options
) -> None:
    if model is None and saved is None:
        step = "Name the FP32 model before it, or add --reference-outputs."
        raise InputError("there is nothing to compare the candidate with", step)
    if saved is not None and calib is None:
        raise InputError("--reference-outputs needs the inputs that gave them", "Add --calib.")
    if saved is not None and options.validation is not None:
        cause = "--reference-outputs covers the data in --calib alone"
        raise InputError(cause, "Leave --validation out.")


def _checks(graph: gs.Graph, evaluator: Evaluator, warnings: list[str]) -> list[Check]:
    checker, backends = Checker(evaluator), evaluator.backends
    # The simulator remembers its verdicts, so it does not run again below.
    simulated = checker.check(graph, backends.simulate)
    if simulated.is_failure:
        named = evaluator.options.backends
        idle = [each.name for each in backends.real if not each.runs and each.name not in named]
        detail = "it could only build a model that has failed already"
        checks = checker.checks(graph, idle)
        checks += [Check(backend=name, status="unavailable", detail=detail) for name in idle]
        # The diagnosis and the stress test must be of the arithmetic that gave the verdict.
        backends.simulate = checker.simulator_of_engine(checks) or backends.simulate
    else:
        checks, more = checker.final_checks(graph)
        warnings += [*more, *filter(None, (each.profile_warning for each in checks))]
    checks[0].seconds += simulated.seconds
    return checks


def _report(
    graph: gs.Graph, row: ModelRow, evaluator: Evaluator, found: Explanation, warnings: list[str]
) -> CheckReport:
    # The probes may add a cause.
    probes = found.probe() if evaluator.options.probes else None
    checks, first = found.checks, next(iter(found.causes), None)
    blame = f", first by {first.kind} at {first.place}" if first else ""
    passed, verdict = verdict_of(checks, blame)
    if passed and blame:
        passed, verdict = False, f"Not strongly typed{blame}"
    narrowest = min(quantized_layers(graph), default=evaluator.options.precision)
    return CheckReport(
        passed=passed,
        verdict=verdict,
        error=max((each.error for each in checks if each.error is not None), default=None),
        precision=narrowest if is_reduced(graph) else "fp32",
        reference=None,
        candidate=row,
        data=data_row(evaluator.reference.samples, evaluator.reference.other_data),
        checks=list(checks),
        faults=found.faults,
        paired_tensors=found.paired_tensors,
        total_tensors=found.total_tensors,
        probes=probes,
        warnings=[*evaluator.backends.alerts, *warnings, *found.warnings],
        alerts=evaluator.backends.alerts,
        versions=tool_versions(evaluator.backends.versions),
    )


def _add_reproducer(
    report: CheckReport, found: Explanation, folder: AuditFolder, options: Options
) -> None:
    if (cut := found.reproducer()) is None:
        report.warnings.append("No part of the candidate fails alone in the simulator.")
        return
    model, inputs, expected = REPRODUCER
    save_model(cut.graph, folder.staging / model)
    write_npz(folder.staging / inputs, cut.inputs)
    write_npz(folder.staging / expected, cut.expected)
    paths = [path_argument(folder.path / name) for name in REPRODUCER]
    words = ["castguard", "check", paths[0], "--calib", paths[1], "--reference-outputs", paths[2]]
    words += ["--max-error", f"{found.threshold:g}"]
    # These decide the arithmetic.
    words += ["--target", options.target] if options.target != DEFAULTS.target else []
    words += ["--gpu", options.gpu] if options.gpu else []
    report.reproducer = Reproducer(
        folder=str(folder.path),
        model=model,
        inputs=inputs,
        expected=expected,
        nodes=[node.name for node in cut.graph.nodes],
        command=command_line(words),
    )
