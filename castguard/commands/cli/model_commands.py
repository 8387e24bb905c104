"""`run`, `scan`, `check` and `build`: from parsed flags to the library, and on to the screen.

Each returns whether it passed. `castguard.NAME` imports only the command that is used.
"""

import argparse
import dataclasses
import os
import re
import shlex
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

from rich.console import Console

import castguard
from castguard.base.declare import flag_of
from castguard.base.errors import InputError, explaining_disk_faults, suggest
from castguard.base.files import StagedFolder, check_destination
from castguard.base.formats.audit import CheckReport, ScanReport
from castguard.base.formats.report import Report
from castguard.base.options import SHAPE_OPTIONS, CheckOptions, Options, ScanOptions, ShapeProfile
from castguard.base.text import counted, percent, printable
from castguard.base.user_code import load_function
from castguard.commands import autocast
from castguard.commands.cli import report_flags
from castguard.commands.cli.parser import keywords_from
from castguard.commands.cli.progress import Progress
from castguard.commands.output import PAGE, default_folder
from castguard.data.fit import dims_text
from castguard.data.rollout import find_decoder
from castguard.graph import walk
from castguard.graph.canonicalize import optional_inputs, restore_inputs
from castguard.graph.model_file import ModelFile, save_model
from castguard.pipeline.manager import PassManager
from castguard.report.shared_view import share_text, was_quantized
from castguard.report.terminal import print_lines, print_view
from castguard.report.view import Line
from castguard.targets.tensorrt.profile import abbreviated, inputs_matching
from castguard.targets.tensorrt.shapes import ShapeRange
from castguard.verify.criteria import Cosine, Criterion, Custom, MaxError, Tolerance, TopK

# `re.escape` puts a backslash before these, which would double that of their escape.
_ESCAPED = re.compile(r"\\([\t-\r])")
# Below this share of FLOPs in FP32, TF32 gains too little to mention.
_WORTH_TF32 = 0.05


def run(arguments: argparse.Namespace) -> bool:
    if (arguments.model is None) == (arguments.onnx_path is None):
        raise InputError("one model is needed", "Run `castguard run model.onnx --calib calib.npz`.")
    if arguments.json and arguments.print_exclusions:
        raise InputError("--json and --print-exclusions both print", "Leave one out.")
    model = Path(arguments.model or arguments.onnx_path)
    habits = _AutoCastHabits(arguments, model)
    if (output := habits.folder).suffix == ".onnx":
        step = f"Use -o {output.with_suffix('')}, or --output_path {output}."
        raise InputError(f"the output is a folder, not a model file like {output}", step)
    options = keywords_from(arguments, Options) | {"criteria": list(_criteria(arguments))}
    if any(name in arguments for name in autocast.LISTS):
        nodes = walk.all_nodes(ModelFile(model).graph)
        habits.notes += autocast.add_lists(vars(arguments), nodes, options)

    report_flags.check(arguments)
    with Progress(arguments) as progress:
        passes = PassManager(arguments.passes, [progress])
        result = castguard.run(model, arguments.calib, output, passes, **options)
    report = result.report
    notes = [*habits.finish(result.model_path), *_tf32_note(report)]
    names = ", ".join(dict.fromkeys(re.sub("/.*", "/", name) for name in report.files))
    last_lines = [("Wrote", "; ".join([f"{result.folder}: {names}", *habits.written])), *notes]
    if result.model_path and report.gained and not report.build_command:
        last_lines.insert(0, ("Next", f"Load {result.model_path} in place of {model}."))
    _deliver(arguments, report, last_lines, is_piped=arguments.print_exclusions)
    if arguments.print_exclusions:
        # A regular expression reads an escape such as \x1b as that character.
        patterns = (printable(_ESCAPED.sub(r"\1", p)) for p in report.autocast_exclusions)
        flags = ["--data_max", "inf", "--nodes_to_exclude", *patterns]
        print(shlex.join(["--low_precision_type", report.precision, "--keep_io_types", *flags]))
    return result.passed


def _tf32_note(report: Report) -> Iterator[Line]:
    """Yield a note if the build line turns TF32 off and enough FP32 work would gain from it."""
    share, options = report.low_precision_share, report.options
    is_off = report.build_command and options["target"] == "tensorrt" and not options["tf32"]
    if is_off and share is not None and 1 - share >= _WORTH_TF32 and not was_quantized(report):
        gain = "--tf32 makes them faster and less exact, which only a run on a GPU can check."
        yield "Note", f"TF32 is off for the {percent(1 - share)} of FLOPs in FP32. {gain}"


def scan(arguments: argparse.Namespace) -> bool:
    report_flags.check(arguments)
    model, output = arguments.model, arguments.output
    options = keywords_from(arguments, ScanOptions)
    with Progress(arguments) as display:
        report = castguard.scan(model, arguments.calib, output, display.progress, **options)
    _deliver(arguments, report, [] if output is None else [("Wrote", str(Path(output, PAGE)))])
    return report.passed


def check(arguments: argparse.Namespace) -> bool:
    report_flags.check(arguments)
    reference, candidate = arguments.reference, arguments.candidate
    if candidate is None:
        reference, candidate = None, reference
    output, reproducer = arguments.output, arguments.reproducer
    if reproducer == "":
        reproducer = output or default_folder(Path(candidate), ".check")
    options = keywords_from(arguments, CheckOptions)
    options["criteria"] = list(_criteria(arguments))
    options |= {"reference_outputs": arguments.reference_outputs, "reproducer": reproducer}
    with Progress(arguments) as display:
        report = castguard.check(
            reference, candidate, arguments.calib, output, progress=display.progress, **options
        )
    pages = {Path(folder, PAGE): None for folder in (output, reproducer) if folder}
    _deliver(arguments, report, [("Wrote", str(page)) for page in pages])
    return report.passed


def _deliver(
    arguments: argparse.Namespace,
    report: Report | ScanReport | CheckReport,
    last_lines: Iterable[Line],
    is_piped: bool = False,
) -> None:
    """Write and print the report in each form. If stdout has data, the summary goes to stderr."""
    report_flags.write(arguments, report)
    if arguments.json:
        print(report.model_dump_json(indent=1, ensure_ascii=True))
    console = Console(stderr=arguments.json or is_piped, quiet=arguments.quiet and report.passed)
    print_view(report, console, [*_kept(report.kept), *last_lines], arguments.verbose)


def _kept(folder: Path | str | None) -> Iterator[Line]:
    if folder:
        names = ", ".join(sorted(path.name for path in Path(folder).iterdir()))
        yield "Kept", f"what this replaced, in {folder}: {names}"


def _criteria(arguments: argparse.Namespace) -> Iterator[Criterion]:
    """Yield the criteria that the budget's flags state."""

    def given(option: str, parse: Callable[[str], Any], example: str) -> dict[str | None, Any]:
        values = {}
        for text in getattr(arguments, option) or ():
            output, _, value = text.rpartition("=")
            try:
                values[output or None] = parse(value)
            except ValueError as error:
                step = f"Write it like {example} or logits={example}."
                raise InputError(f"{flag_of(option)} cannot be {text!r}", step) from error
        return values

    for output, limit in given("max_error", float, "1e-2").items():
        yield MaxError(limit, output=output)
    rtols, atols = given("rtol", float, "1e-2"), given("atol", float, "1e-3")
    for output in rtols | atols:
        rtol, atol = (each.get(output, each.get(None, 0.0)) for each in (rtols, atols))
        yield Tolerance(rtol, atol, output=output)
    for output, minimum in given("min_cosine", float, "0.999").items():
        yield Cosine(minimum, output=output)
    for output, (k, share) in given("top_k", _k_and_share, "5:0.99").items():
        yield TopK(k, share, output=output)
    for output, function in given("criterion", load_function, "checks.py:is_close").items():
        yield Custom(function, output=output)


def _k_and_share(text: str) -> tuple[int, float]:
    k, _, share = text.partition(":")
    return int(k), float(share or 1)


def build(arguments: argparse.Namespace) -> bool:
    known = {field.name for field in dataclasses.fields(castguard.BuildRequest)}
    fields = {name: value for name, value in vars(arguments).items() if name in known}
    if len(fields.get("calib", ())) == 1:
        fields["calib"] *= len(arguments.models)
    request = castguard.BuildRequest(**fields, profiles=_profiles(arguments))
    with Progress(arguments) as progress:
        bundle = castguard.build(request, [progress])
    if arguments.json:
        print(bundle.report.model_dump_json(indent=1, ensure_ascii=True))
    print_lines(Console(stderr=arguments.json, quiet=arguments.quiet), _bundle_lines(bundle))
    return True


def _profiles(arguments: argparse.Namespace) -> list[ShapeProfile]:
    given = {option: getattr(arguments, option, {}) for option in SHAPE_OPTIONS}
    most = getattr(arguments, "max_length", None)
    if not most and not any(given.values()):
        return []
    graphs = [ModelFile(Path(model)).graph for model in arguments.models]
    inputs = [[tensor.name for tensor in graph.inputs] for graph in graphs]
    every = [name for names in inputs for name in names]
    for option, shapes in given.items():
        for name in (name for name in shapes if not inputs_matching(name, every)):
            cause = f"{flag_of(option)} names {name!r}, which is not an input"
            raise InputError(cause, suggest(name, every))
    # The length is for the decoders among the models. If there is none, the first refuses it.
    decoders = [graph for graph in graphs if find_decoder(graph, {})] or graphs
    return [
        ShapeProfile(
            **{o: {n: s[n] for n in s if inputs_matching(n, names)} for o, s in given.items()},
            max_length=most if graph in decoders else None,
        )
        for graph, names in zip(graphs, inputs, strict=True)
    ]


def _bundle_lines(bundle: "castguard.Bundle") -> Iterator[Line]:
    manifest = bundle.manifest
    yield "BUILT", f"{counted(len(manifest.engines), 'engine')}, by {manifest.builder_version}"
    for row, about in zip(manifest.engines, bundle.report.engines, strict=True):
        yield "Engine", f"{row.file}: {row.precision.upper()}; {about.check.detail}"
        if about.run is not None:
            yield "", f"{about.run.verdict}; {share_text(about.run)}"
        for index, rows in enumerate([row.profile, *row.other_profiles]):
            spans = {n: ShapeRange(*map(tuple, (r.min, r.opt, r.max))) for n, r in rows.items()}
            label = f"profile {index}, " if row.other_profiles else ""
            for name, span in abbreviated(spans, list(spans)).items():
                yield "", f"{label}{name}: {' to '.join(dict.fromkeys(map(dims_text, span)))}"
        for warning in about.warnings:
            yield "Warning", warning
    yield from _kept(bundle.kept)
    yield "Wrote", f"{bundle.path}: manifest.json, {', '.join(manifest.files)}"


class _AutoCastHabits:
    """Does for AutoCast's flags what AutoCast would, and notes where castguard differs.

    `folder` is the run's output; AutoCast's model file is a copy.
    """

    def __init__(self, arguments: argparse.Namespace, model: Path) -> None:
        self._arguments = arguments
        self.written: list[str] = []
        self.notes = [
            f"--{name} has no effect: {reason}."
            for name, (_, reason) in autocast.IDLE.items()
            if name in arguments
        ]
        named = arguments.output_path and Path(arguments.output_path)
        is_file = named and named.suffix.lower() == ".onnx"
        self._file: Path | None = named if is_file else None
        beside = named.with_suffix(".castguard") if is_file else named
        self.folder = Path(arguments.output or beside or default_folder(model, ".castguard"))
        if arguments.onnx_path and not (named or arguments.output):
            precision = getattr(arguments, "precision", Options.precision)
            self._file = model.parent / f"{model.stem}.{precision}.onnx"
            if not (self._file.exists() or os.access(model.parent, os.W_OK)):
                self.notes.append(f"{self._file} is not written: its folder is read-only.")
                self._file = None
        if file := self._file:
            check_destination(file, "--output_path")
            self._names = [file.name, f"{file.name}.data"]
            self._place = StagedFolder(file.parent, ModelFile(model).files, of=file)
            self._place.require_free(self._names, ())

    def finish(self, converted: Path | None) -> Iterator[Line]:
        """Copy the model that passed to AutoCast's file. Yields the summary's last lines."""
        arguments, file = self._arguments, self._file
        is_told = any(name in arguments for name in ("low_precision_io", "io_type", "plan"))
        if converted and arguments.onnx_path and not is_told:
            self.notes.append(
                "Inputs and outputs keep their types, where AutoCast would have lowered them. "
                "--low-precision-io does that."
            )
        if file and converted:
            with explaining_disk_faults(file), self._place as place:
                # Not a plain copy: the name of external weights follows the model's.
                restore_inputs(graph := ModelFile(converted).graph, optional_inputs(graph))
                saved = save_model(graph, place.staging / file.name, with_defaults=True)
                place.keep(self._names)
                place.replace_files(self._names, [path.name for path in reversed(saved)])
            yield from _kept(place.kept)
            self.written = [str(file.with_name(path.name)) for path in saved]
        elif file and file.exists():
            yield "Warning", f"{file} is from an earlier run; this one did not replace it."
        yield from (("Note", note) for note in self.notes)
