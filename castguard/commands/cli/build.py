"""`castguard build`: from parsed flags to a request, and from the bundle to the screen."""

import argparse
import dataclasses
from collections.abc import Iterator
from pathlib import Path

from rich.console import Console

from castguard.base.declare import flag_of
from castguard.base.errors import InputError, suggest
from castguard.base.options import SHAPE_OPTIONS, ShapeProfile
from castguard.base.text import counted
from castguard.commands.build import build
from castguard.commands.cli.progress import Progress
from castguard.commands.engines.bundle import Bundle
from castguard.commands.engines.request import BuildRequest
from castguard.data.fit import dims_text
from castguard.data.rollout import find_decoder
from castguard.graph.load import ModelFile
from castguard.report.shared_view import share_text
from castguard.report.terminal import print_lines
from castguard.targets.tensorrt.profile import ShapeRange, abbreviated, inputs_matching


def execute(arguments: argparse.Namespace) -> bool:
    known = {field.name for field in dataclasses.fields(BuildRequest)}
    fields = {name: value for name, value in vars(arguments).items() if name in known}
    if len(fields.get("calib", ())) == 1:
        fields["calib"] *= len(arguments.models)
    request = BuildRequest(**fields, profiles=_profiles(arguments))
    with Progress(arguments.debug) as progress:
        bundle = build(request, [progress])
    if arguments.json:
        print(bundle.report.model_dump_json(indent=1, ensure_ascii=True))
    print_lines(Console(stderr=arguments.json), _summary(bundle))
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


def _summary(bundle: Bundle) -> Iterator[tuple[str, str]]:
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
    yield "Wrote", f"{bundle.path}: manifest.json, {', '.join(manifest.files)}"
