"""The optimization profile that a model ships with: its warnings, and the lines that build it."""

import re
import shlex
import shutil
import statistics
import sys
import sysconfig
from collections.abc import Iterator, Mapping, Sequence
from functools import reduce
from pathlib import Path

import onnx_graphsurgeon as gs

from castguard.analysis.growth import faults_of_growth
from castguard.base import dtypes
from castguard.base.errors import install_command
from castguard.base.formats.report import Check, SpanRow
from castguard.base.options import BUILDERS, SHAPE_OPTIONS, Options
from castguard.base.text import command_line, path_argument
from castguard.data.fit import dims_text, is_dynamic
from castguard.data.samples import Samples
from castguard.graph import ops, walk
from castguard.runtime.batching import Feed
from castguard.targets import cuda
from castguard.targets.base import Target, needs_full_tensorrt
from castguard.targets.tensorrt import builder_flags
from castguard.targets.tensorrt import profile as trt_profile
from castguard.targets.tensorrt.backend import is_installed
from castguard.targets.tensorrt.profile import (
    Dims,
    Profile,
    ShapeRange,
    abbreviated,
    profile_of,
    resolve_profiles,
)
from castguard.transforms.guards import Guards
from castguard.verify.reference import Reference

_MOST_FAULTS = 3
# By default, an engine takes a batch of all the rows of the data, up to this many.
_LARGEST_DEFAULT_BATCH = 32
_ENDS = ("min", "opt", "max")
_Spans = Mapping[str, ShapeRange]


class DeploymentProfile:
    def __init__(self, graph: gs.Graph, target: Target, reference: Reference | None) -> None:
        self._graph, self._target, options = graph, target, target.options
        self._eval_sets = reference.eval_sets if reference else []
        self._split = _split_inputs(reference, options) if reference else {}
        usual = profile_of(_one_per_call(reference.samples) if reference else ())
        self._seen = usual.joined(profile_of(self._feeds()))
        runnable = self._seen.joined(profile_of(reference.shortest if reference else ()))
        # A decoder may have two: for the prompt, and for the steps after it.
        self.profiles = resolve_profiles(graph, options, _with_batches(runnable, self._split))
        # The union of their ranges.
        self.profile = reduce(Profile.joined, self.profiles)

    def _feeds(self) -> Iterator[Feed]:
        return (feed for eval_set in self._eval_sets for feed in eval_set.feeds())

    @property
    def takes_the_data(self) -> bool:
        points = (profile_of([feed]) for feed in self._feeds())
        return all(any(each.takes(point) for each in self.profiles) for point in points)

    def commands(
        self, model: Path, original: Path, budget: float, checks: Sequence[Check]
    ) -> dict[str, str]:
        """Return the shell lines by tool."""
        lines = ShellLines(self._graph, model, self._accepted(checks), self._target)
        return lines.by_tool(original, budget)

    def rows(self, checks: Sequence[Check]) -> dict[str, SpanRow]:
        """Return the range of each input with a free size, over all the profiles."""
        profile = reduce(Profile.joined, self._accepted(checks))
        return _needed(self._graph, profile, self._target.options).rows()

    def _accepted(self, checks: Sequence[Check]) -> list[Profile]:
        """Return the profiles, or one of a single shape if a builder refused the range."""
        is_refused = any(check.profile_warning for check in checks)
        return [self.profiles[-1].pinned()] if is_refused else self.profiles

    def warnings(self, guards: Guards) -> Iterator[str]:
        options, profile = self._target.options, self.profile
        if self._target.needs_static_shapes or not (
            options.build or options.max_length or any(getattr(options, o) for o in SHAPE_OPTIONS)
        ):
            return
        yield from trt_profile.pinned_axes(self._graph, options, profile)
        # Rows that proved independent stand for a batch of any size.
        spans = {name: profile.shapes[name] for name in self._split}
        batches = {name: (span.min[0], span.opt[0], span.max[0]) for name, span in spans.items()}
        yield from trt_profile.beyond_the_data(profile, _with_batches(self._seen, batches))
        # The last profile reaches furthest, and unlike their union its lengths add up.
        largest = {name: span.max for name, span in self.profiles[-1].shapes.items()}
        known_good = {name: span.min for name, span in profile.shapes.items()}
        known_good |= {name: span.max for name, span in self._seen.shapes.items()}
        # Guards would hide what a larger shape does.
        faults = list(faults_of_growth(guards.stripped(self._graph), largest, known_good).items())
        for name, fault in faults[:_MOST_FAULTS]:
            yield (
                f"At the profile's largest shapes, {name!r} {fault}. "
                "Lower --maxShapes, or calibrate with such shapes."
            )
        if len(faults) > _MOST_FAULTS:
            yield f"Those shapes put {len(faults) - _MOST_FAULTS} more nodes at risk."


def _one_per_call(samples: Samples) -> Samples:
    """Return one sample of each batch, so that a wide warm-up call does not outvote the others."""
    places = enumerate(samples.places)
    return samples.subset(i for i, (layout, row) in places if not row or layout.on_extra_axis)


def _split_inputs(reference: Reference, options: Options) -> dict[str, Dims]:
    """Return the least, usual and greatest batch of each input that was split into single rows."""
    layouts = [layout for layout, row in reference.samples.places if not row]
    rows = [layout.count for layout in layouts]
    # A single file, or a large one, is a stack of samples and no call of an application.
    usual = statistics.median_low(statistics.multimode(rows)) if len(rows) > 1 else 1
    batch = (
        1,
        usual if usual <= _LARGEST_DEFAULT_BATCH else 1,
        min(max(rows), _LARGEST_DEFAULT_BATCH),
    )
    return {
        tensor.name: batch
        for tensor in reference.samples.inputs
        if options.batch_size is None
        and any(layout.on_batch_axis.get(tensor.name) == 1 for layout in layouts)
        and is_dynamic(tensor.shape[0] if tensor.shape else None)
    }


def _with_batches(profile: Profile, batches: Mapping[str, Dims]) -> Profile:
    shapes = dict(profile.shapes)
    for name, sizes in batches.items():
        ends = zip(sizes, shapes[name], strict=True)
        shapes[name] = ShapeRange(*((batch, *dims[1:]) for batch, dims in ends))
    return Profile(shapes, profile.values)


class ShellLines:
    """The trtexec, castguard and Polygraphy lines for a model's file."""

    def __init__(
        self, graph: gs.Graph, model: Path, profiles: list[Profile], target: Target
    ) -> None:
        self._graph, self._model, self._profiles = graph, model, profiles
        self._options, self._dla = target.options, target.dla_settings(graph)
        self._builder = _builder_here(target, graph)

    def by_tool(self, original: Path, budget: float) -> dict[str, str]:
        """Return the lines that exist.

        Polygraphy's reference is `original`, since ONNX Runtime's CPU hides FP16's faults.
        """
        lines = {
            "trtexec": self._trtexec(),
            "castguard": self._castguard(),
            "polygraphy": self._polygraphy(original, budget),
        }
        return {tool: line for tool, line in lines.items() if line}

    def _short_spans(self, profile: Profile) -> _Spans:
        names = [tensor.name for tensor in self._graph.inputs]
        return abbreviated(_needed(self._graph, profile, self._options).spans, names)

    def _trtexec(self) -> str | None:
        """Return the line, or None if an input's name has a comma, which trtexec cannot quote."""
        profiles = [self._short_spans(profile) for profile in self._profiles]
        if any("," in name for name in profiles[0]):
            return None
        words = ["trtexec", f"--onnx={self._model}", "--stronglyTyped"]
        words += builder_flags.trtexec_flags(self._options)
        for index, spans in enumerate(profiles):
            words += [f"--profile={index}"] if len(profiles) > 1 else []
            words += _shape_flags(spans)
        words += self._dla.trtexec_flags() if self._dla else []
        return command_line([*words, f"--saveEngine={self._model.with_suffix('.engine').name}"])

    def _castguard(self) -> str:
        model, options = self._model, self._options
        shapes = list(_shape_flags(self._short_spans(reduce(Profile.joined, self._profiles))))
        if options.max_length:
            shapes = [f"--max-length={options.max_length}", *shapes[::2]]
        words = [_script("castguard"), "build", path_argument(model), f"--builder={self._builder}"]
        words += [f"--target={options.target}"] if options.target.startswith("dla") else []
        words += builder_flags.castguard_flags(options)
        name = model.parent.stem if model.parent.suffix == ".castguard" else model.stem
        return command_line([*words, *shapes, f"--output={name}.bundle"])

    def _polygraphy(self, original: Path, budget: float) -> str:
        run = [_script("polygraphy"), "run"]
        record = [*run, path_argument(original), "--onnxrt"]
        compare = [*run, path_argument(self._model), "--trt", "--strongly-typed"]
        for end, shapes in _ends(_needed(self._graph, self._profiles[-1], self._options).spans):
            listed = [f"{name}:[{','.join(map(str, dims))}]" for name, dims in shapes.items()]
            compare += [f"--trt-{end}-shapes", *listed]
            record += ["--input-shapes", *listed] if end == "opt" else []
        compare += builder_flags.polygraphy_flags(self._options, self._builder)
        compare += self._dla.polygraphy_flags() if self._dla else []
        record += ["--save-inputs", "inputs.json", "--save-outputs", "reference.json"]
        compare += ["--load-inputs", "inputs.json", "--load-outputs", "reference.json"]
        # Either tolerance is enough to pass, so an absolute one would pass any small output.
        compare += ["--check-error-stat", "median", "--rtol", f"{budget:g}", "--atol", "0"]
        environment = cuda.runtime_environment(self._builder)
        if self._builder == "tensorrt-rtx":
            environment["POLYGRAPHY_USE_TENSORRT_RTX"] = "1"
        return f"{command_line(record)} && {_assignments(environment)}{command_line(compare)}"


def _needed(graph: gs.Graph, profile: Profile, options: Options) -> Profile:
    """Return the part of a profile that a builder has to be told."""
    given = {name for option in SHAPE_OPTIONS for name in getattr(options, option)}
    needed = Profile({}, {})
    for tensor in graph.inputs:
        name, is_free = tensor.name, tensor.shape is None or any(map(is_dynamic, tensor.shape))
        if name in profile.values and (name in given or _decides_a_shape(tensor)):
            needed.values[name] = profile.values[name]
        elif name in profile.shapes and is_free:
            needed.shapes[name] = profile.shapes[name]
    return needed


def next_command(commands: Mapping[str, str], target: Target, graph: gs.Graph) -> str:
    """Return the line that builds the engine: trtexec's if it is installed or for a DLA."""
    if "trtexec" in commands and (shutil.which("trtexec") or target.needs_static_shapes):
        return commands["trtexec"]
    if is_installed(builder := _builder_here(target, graph)):
        return commands["castguard"]
    extra = "rtx" if builder == "tensorrt-rtx" else "tensorrt"
    return f"{install_command(f'castguard[{extra}]')} && {commands['castguard']}"


def _builder_here(target: Target, graph: gs.Graph) -> str:
    """Return the requested builder, else TensorRT if it runs here or must, else TensorRT-RTX."""
    options = target.options
    if options.build or target.needs_static_shapes:
        return options.builder
    for name in options.backends:
        if name in BUILDERS:
            return name
    is_needed = needs_full_tensorrt(graph) or (is_installed("tensorrt") and cuda.find_gpu())
    return "tensorrt" if is_needed else "tensorrt-rtx"


def _assignments(environment: Mapping[str, str]) -> str:
    if sys.platform == "win32":
        return "".join(f'set "{name}={value}" && ' for name, value in environment.items())
    return "".join(f"{name}={shlex.quote(value)} " for name, value in environment.items())


def _script(name: str) -> str:
    """Return the path of a program of this install, or its name if PATH leads to it."""
    own = shutil.which(name, path=sysconfig.get_path("scripts"))
    return name if own in (None, shutil.which(name)) else str(own)


def _shape_flags(spans: _Spans) -> Iterator[str]:
    for end, shapes in _ends(spans):
        pairs = (f"{_trtexec_name(name)}:{dims_text(dims)}" for name, dims in shapes.items())
        yield f"--{end}Shapes={','.join(pairs)}"


def _decides_a_shape(tensor: gs.Tensor) -> bool:
    """Whether its values reach a shape through integer arithmetic."""

    def consumers(tensors: list[gs.Tensor]) -> list[gs.Node]:
        integers = [t for t in tensors if dtypes.is_integer(t.dtype)]
        return [n for t in integers for n in t.outputs if walk.op_of(n) not in ops.SHAPE_READERS]

    nodes = walk.reachable(consumers([tensor]), lambda node: consumers(node.outputs))
    reached = {tensor, *(result for node in nodes for result in node.outputs)}
    return any(
        walk.operand(node, index) in reached
        for node in nodes
        for index in ops.SHAPING.get(walk.op_of(node), ())
        if node.op != "Loop"
    )


def _ends(spans: _Spans) -> list[tuple[str, dict[str, Dims]]]:
    return [
        (end, {name: span[index] for name, span in spans.items()})
        for index, end in enumerate(_ENDS if spans else ())
    ]


def _trtexec_name(name: str) -> str:
    return f"'{name}'" if re.search("[:,]", name) else name
