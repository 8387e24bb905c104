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
from castguard.base.options import BUILDERS, Options
from castguard.base.text import command_line, listed, path_argument
from castguard.data.fit import dims_text, is_dynamic, stated_size
from castguard.data.rollout import find_decoder
from castguard.data.samples import Samples
from castguard.graph import ops, walk
from castguard.runtime.batching import Feed
from castguard.targets import cuda
from castguard.targets.base import Target, is_gap_of_rtx
from castguard.targets.tensorrt import builder_flags
from castguard.targets.tensorrt.backend import is_installed
from castguard.targets.tensorrt.profile import (
    abbreviated,
    given_inputs,
    is_a_name,
    profile_of,
    resolve_profiles,
)
from castguard.targets.tensorrt.shapes import Dims, Profile, ShapeRange
from castguard.transforms.guards import Guards
from castguard.verify.evaluator import Evaluator

_MOST_FAULTS = 3
# By default, an engine takes a batch of all the rows of the data, up to this many.
_LARGEST_DEFAULT_BATCH = 32


class DeploymentProfile:
    def __init__(self, graph: gs.Graph, target: Target, evaluator: Evaluator | None) -> None:
        """Without an evaluator there is no data, and the options have to give every size."""
        self.graph, self._target, self._options = graph, target, target.options
        self.evaluator, self._eval_sets, self._batches = evaluator, [], {}
        self._seen = shortest = Profile({}, {})
        # Whether the engine that ships had to be built for the data alone.
        self.is_narrowed = False
        if evaluator is not None:
            reference, samples = evaluator.reference, evaluator.reference.samples
            self._eval_sets, shortest = reference.eval_sets, profile_of(reference.shortest)
            self._batches = _batches_of(samples) if self._options.batch_size is None else {}
            # One sample of each batch, so that a wide warm-up call does not outvote the others.
            places = enumerate(samples.places)
            calls = samples.subset(i for i, (each, row) in places if not row or each.on_extra_axis)
            self._seen = profile_of(calls).joined(profile_of(self._feeds()))
        self._widest, self.for_the_data = (
            resolve_profiles(graph, self._options, _with_batches(sizes, self._batches))
            for sizes in (self._seen.joined(shortest), self._seen)
        )

    @property
    def profiles(self) -> list[Profile]:
        """One profile, or a decoder's two: for the prompt, and for the steps after it."""
        builders = self.evaluator.backends.builders if self.evaluator else []
        is_refused = any(each.refused_shortest.get(self.graph) for each in builders)
        return self.for_the_data if is_refused or self.is_narrowed else self._widest

    @property
    def profile(self) -> Profile:
        """The union of their ranges."""
        return reduce(Profile.joined, self.profiles)

    def _feeds(self) -> Iterator[Feed]:
        return (feed for eval_set in self._eval_sets for feed in eval_set.feeds())

    @property
    def takes_the_data(self) -> bool:
        points = (profile_of([feed]) for feed in self._feeds())
        return all(any(each.joined(point) == each for each in self.profiles) for point in points)

    def commands(
        self, model: Path, original: Path, budget: float, checks: Sequence[Check]
    ) -> dict[str, str]:
        """Return the shell lines by tool."""
        lines = _ShellLines(self.graph, model, self._to_tell(checks), self._target)
        found = {
            "trtexec": lines.trtexec(),
            "castguard": lines.castguard(),
            "polygraphy": lines.polygraphy(original, budget),
        }
        return {tool: line for tool, line in found.items() if line}

    def rows(self, checks: Sequence[Check]) -> dict[str, SpanRow]:
        """Return the range of each input with a free size, over all the profiles."""
        return rows_of(reduce(Profile.joined, self._to_tell(checks)))

    def _to_tell(self, checks: Sequence[Check]) -> list[Profile]:
        """Return what a builder has to be told: a single shape, if one refused the range."""
        is_refused = any(check.profile_warning for check in checks)
        given, parts = given_inputs(self._options), []
        for profile in [self.profiles[-1].pinned()] if is_refused else self.profiles:
            parts.append(part := Profile({}, {}))
            for tensor in self.graph.inputs:
                name, shape = tensor.name, tensor.shape
                if name in profile.values and (name in given or _decides_a_shape(tensor)):
                    part.values[name] = profile.values[name]
                elif name in profile.shapes and (shape is None or any(map(is_dynamic, shape))):
                    part.shapes[name] = profile.shapes[name]
        return parts

    def warnings(self, guards: Guards) -> Iterator[str]:
        options, profile = self._options, self.profile
        is_asked_for = options.build or options.max_length or given_inputs(options)
        if self._target.needs_static_shapes or not is_asked_for:
            return
        if pinned := _pinned_axes(self.graph, options, profile):
            yield (
                f"The profile pins {listed(f'{axis}={size}' for axis, size in pinned.items())}, "
                "which the model leaves free. An engine takes no other size: give --minShapes and "
                "--maxShapes for a range."
            )
        # Rows that proved independent stand for a batch of any size.
        batches = {name: tuple(end[0] for end in profile.shapes[name]) for name in self._batches}
        yield from _beyond_the_data(profile, _with_batches(self._seen, batches))
        # The last profile reaches furthest, and unlike their union its lengths add up.
        largest = {name: span.max for name, span in self.profiles[-1].shapes.items()}
        known_good = {name: span.min for name, span in profile.shapes.items()}
        known_good |= {name: span.max for name, span in self._seen.shapes.items()}
        # Guards would hide what a larger shape does.
        faults = list(faults_of_growth(guards.stripped(self.graph), largest, known_good).items())
        for name, fault in faults[:_MOST_FAULTS]:
            yield (
                f"At the profile's largest shapes, {name!r} {fault}. "
                "Lower --maxShapes, or calibrate with such shapes."
            )
        if len(faults) > _MOST_FAULTS:
            yield f"Those shapes put {len(faults) - _MOST_FAULTS} more nodes at risk."


def rows_of(profile: Profile) -> dict[str, SpanRow]:
    return {
        name: SpanRow(**span._asdict(), by_value=name in profile.values)
        for name, span in (profile.shapes | profile.values).items()
    }


def _pinned_axes(graph: gs.Graph, options: Options, profile: Profile) -> dict[str, int]:
    """Return the size of each axis that could vary, and to which the profile gives only one."""
    decoder = find_decoder(graph, options.state)
    # Of a cache's axes, the heads and their size are constant, whatever the export calls them.
    caches, varying = (decoder.pairs.values(), decoder.roles) if decoder else ((), {})
    return {
        str(size) if is_a_name(size) else f"{tensor.name}[{axis}]": span.max[axis]
        for tensor in graph.inputs
        for span in [profile.shapes[tensor.name]]
        for axis, size in enumerate(tensor.shape or ())
        if span.min[axis] == span.max[axis] != stated_size(size)
        and (tensor.name not in caches or (tensor.name, axis) in varying)
    }


def _beyond_the_data(profile: Profile, seen: Profile) -> list[str]:
    """Return warnings where the profile reaches past the data, or leaves some of it out."""
    larger, outside = [], []
    for ours, theirs in zip(profile, seen, strict=True):
        for name, data in theirs.items():
            pairs = enumerate(zip(ours[name].max, data.max, strict=False))
            if beyond := [(axis, longest) for axis, (most, longest) in pairs if most > longest]:
                axis, longest = beyond[-1]
                larger.append(
                    f"The profile lets {name!r} reach {dims_text(ours[name].max)}, but the data "
                    f"stops at {longest} on axis {axis}. Errors beyond that are unchecked."
                )
            if ours[name].joined(data) != ours[name]:
                sizes = " to ".join(dict.fromkeys(map(dims_text, (data.min, data.max))))
                outside.append(f"The data gives {name!r} {sizes}, which lies outside the profile.")
    # Inputs mostly share their axes, so the first of each kind speaks for the others.
    return [*larger[:1], *outside[:1]]


def _batches_of(samples: Samples) -> dict[str, Dims]:
    """Return the least, usual and greatest batch of each input that was split into single rows."""
    layouts = [layout for layout, row in samples.places if not row]
    rows = [layout.count for layout in layouts]
    # A single file, or a large one, is a stack of samples and no call of an application.
    usual = statistics.median_low(statistics.multimode(rows)) if len(rows) > 1 else 1
    most = min(max(rows), _LARGEST_DEFAULT_BATCH)
    return {
        tensor.name: (1, usual if usual <= most else 1, most)
        for tensor in samples.inputs
        if any(layout.on_batch_axis.get(tensor.name) == 1 for layout in layouts)
        and is_dynamic(tensor.shape[0] if tensor.shape else None)
    }


def _with_batches(profile: Profile, batches: Mapping[str, Dims]) -> Profile:
    shapes = dict(profile.shapes)
    for name, sizes in batches.items():
        ends = zip(sizes, shapes[name], strict=True)
        shapes[name] = ShapeRange(*((batch, *dims[1:]) for batch, dims in ends))
    return Profile(shapes, profile.values)


class _ShellLines:
    """The trtexec, castguard and Polygraphy lines for a model's file."""

    def __init__(
        self, graph: gs.Graph, model: Path, profiles: list[Profile], target: Target
    ) -> None:
        self._graph, self._model, self._profiles = graph, model, profiles
        self._options, self._dla = target.options, target.dla_settings(graph)
        self._builder = _builder_here(target, graph)

    def _shape_flags(self, profile: Profile) -> Iterator[str]:
        """Yield the flags in trtexec's syntax, which quotes a name that has a separator."""
        names = [tensor.name for tensor in self._graph.inputs]
        spans = abbreviated(profile.shapes | profile.values, names)
        quoted = {f"'{n}'" if re.search("[:,]", n) else n: span for n, span in spans.items()}
        for end in ShapeRange._fields if spans else ():
            pairs = (f"{name}:{dims_text(getattr(span, end))}" for name, span in quoted.items())
            yield f"--{end}Shapes={','.join(pairs)}"

    def trtexec(self) -> str | None:
        """Return the line, or None if an input's name has a comma, which trtexec cannot quote."""
        if any("," in name for part in self._profiles[0] for name in part):
            return None
        words = ["trtexec", f"--onnx={self._model}", "--stronglyTyped"]
        words += builder_flags.trtexec_flags(self._options)
        for index, profile in enumerate(self._profiles):
            words += [f"--profile={index}"] if len(self._profiles) > 1 else []
            words += self._shape_flags(profile)
        words += self._dla.trtexec_flags() if self._dla else []
        return command_line([*words, f"--saveEngine={self._model.with_suffix('.engine').name}"])

    def castguard(self) -> str:
        model, options = self._model, self._options
        shapes = list(self._shape_flags(reduce(Profile.joined, self._profiles)))
        if options.max_length:
            shapes = [f"--max-length={options.max_length}", *shapes[::2]]
        words = [_script("castguard"), "build", path_argument(model), f"--builder={self._builder}"]
        words += [f"--target={options.target}"] if self._dla else []
        words += builder_flags.castguard_flags(options)
        name = model.parent.stem if model.parent.suffix == ".castguard" else model.stem
        return command_line([*words, *shapes, f"--output={name}.bundle"])

    def polygraphy(self, original: Path, budget: float) -> str:
        """The reference is `original`, since ONNX Runtime's CPU hides FP16's faults."""
        run = [_script("polygraphy"), "run"]
        record = [*run, path_argument(original), "--onnxrt"]
        compare = [*run, path_argument(self._model), "--trt", "--strongly-typed"]
        spans = self._profiles[-1].shapes | self._profiles[-1].values
        for end in ShapeRange._fields if spans else ():
            sizes = {name: ",".join(map(str, getattr(span, end))) for name, span in spans.items()}
            shapes = [f"{name}:[{dims}]" for name, dims in sizes.items()]
            compare += [f"--trt-{end}-shapes", *shapes]
            record += ["--input-shapes", *shapes] if end == "opt" else []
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
    has_gap = any(map(is_gap_of_rtx, walk.all_nodes(graph)))
    is_needed = has_gap or (is_installed("tensorrt") and cuda.find_gpu())
    return "tensorrt" if is_needed else "tensorrt-rtx"


def _assignments(environment: Mapping[str, str]) -> str:
    if sys.platform == "win32":
        return "".join(f'set "{name}={value}" && ' for name, value in environment.items())
    return "".join(f"{name}={shlex.quote(value)} " for name, value in environment.items())


def _script(name: str) -> str:
    """Return the path of a program of this install, or its name if PATH leads to it."""
    own = shutil.which(name, path=sysconfig.get_path("scripts"))
    return name if own in (None, shutil.which(name)) else str(own)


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
