"""The shell lines that build and compare a model as this run did, for this install."""

import re
import shlex
import shutil
import sys
import sysconfig
from collections.abc import Iterator, Mapping, Sequence
from functools import reduce
from pathlib import Path

import onnx_graphsurgeon as gs

from castguard.base import dtypes
from castguard.base.errors import install_command
from castguard.base.options import BUILDERS, SHAPE_OPTIONS, Options
from castguard.base.text import command_line
from castguard.data.fit import dims_text, is_dynamic
from castguard.graph import ops, walk
from castguard.targets import cuda
from castguard.targets.base import Target
from castguard.targets.dla.building import DlaSettings
from castguard.targets.tensorrt import builder_flags
from castguard.targets.tensorrt.backend import is_installed
from castguard.targets.tensorrt.profile import Dims, Profile, ShapeRange, abbreviated

_ENDS = ("min", "opt", "max")
_Spans = Mapping[str, ShapeRange]


def commands_for(
    graph: gs.Graph,
    model: Path,
    original: Path,
    profiles: list[Profile],
    target: Target,
    budget: float,
) -> dict[str, str]:
    """Return the trtexec, castguard and Polygraphy lines for `model`, by tool.

    Polygraphy's reference is `original`, since ONNX Runtime's CPU hides FP16's faults.
    """
    options, dla = target.options, target.dla_settings(graph)
    names = [tensor.name for tensor in graph.inputs]
    each = [abbreviated(_spans(graph, profile, options), names) for profile in profiles]
    together = abbreviated(_spans(graph, reduce(Profile.joined, profiles), options), names)
    last, builder = _spans(graph, profiles[-1], options), _builder_here(target)
    commands = {
        "trtexec": _trtexec(model, each, options, dla),
        "castguard": _castguard(model, together, options, builder),
        "polygraphy": _polygraphy(model, original, last, options, dla, builder, budget),
    }
    return {tool: line for tool, line in commands.items() if line}


def _spans(graph: gs.Graph, profile: Profile, options: Options) -> _Spans:
    """Return the part of a profile that a builder has to be told."""
    given = {name for option in SHAPE_OPTIONS for name in getattr(options, option)}
    spans = {
        tensor.name: profile.shapes[tensor.name]
        for tensor in graph.inputs
        if tensor.name in profile.shapes
        and (tensor.shape is None or any(map(is_dynamic, tensor.shape)))
    }
    given |= {t.name for t in graph.inputs if t.name in profile.values and _decides_a_shape(t)}
    return spans | {name: span for name, span in profile.values.items() if name in given}


def next_command(commands: Mapping[str, str], target: Target) -> str:
    """Return the line that builds the engine: trtexec's if it is installed or for a DLA."""
    if "trtexec" in commands and (shutil.which("trtexec") or target.needs_static_shapes):
        return commands["trtexec"]
    if is_installed(builder := _builder_here(target)):
        return commands["castguard"]
    extra = "rtx" if builder == "tensorrt-rtx" else "tensorrt"
    return f"{install_command(f'castguard[{extra}]')} && {commands['castguard']}"


def _builder_here(target: Target) -> str:
    """Return the requested builder, else TensorRT if it can run here, else TensorRT-RTX."""
    options = target.options
    if options.build or target.needs_static_shapes:
        return options.builder
    for name in options.backends:
        if name in BUILDERS:
            return name
    return "tensorrt" if is_installed("tensorrt") and cuda.find_gpu() else "tensorrt-rtx"


def _trtexec(
    model: Path, profiles: Sequence[_Spans], options: Options, dla: DlaSettings | None
) -> str | None:
    """Return the trtexec line, or None if an input's name has a comma, which it cannot quote."""
    if any("," in name for name in profiles[0]):
        return None
    shapes = []
    for index, spans in enumerate(profiles):
        shapes += [f"--profile={index}"] if len(profiles) > 1 else []
        shapes += _shape_flags(spans)
    return command_line(
        [
            "trtexec",
            f"--onnx={model}",
            "--stronglyTyped",
            *builder_flags.trtexec_flags(options),
            *shapes,
            *(dla.trtexec_flags() if dla else ()),
            f"--saveEngine={model.with_suffix('.engine').name}",
        ]
    )


def _castguard(model: Path, spans: _Spans, options: Options, builder: str) -> str:
    is_dla, shapes = options.target.startswith("dla"), list(_shape_flags(spans))
    if options.max_length:
        shapes = [f"--max-length={options.max_length}", *shapes[::2]]
    name = model.parent.stem if model.parent.suffix == ".castguard" else model.stem
    return command_line(
        [
            _script("castguard"),
            "build",
            _as_argument(model),
            f"--builder={builder}",
            *([f"--target={options.target}"] if is_dla else ()),
            *builder_flags.castguard_flags(options),
            *shapes,
            f"--output={name}.bundle",
        ]
    )


def _polygraphy(
    model: Path,
    original: Path,
    spans: _Spans,
    options: Options,
    dla: DlaSettings | None,
    builder: str,
    budget: float,
) -> str:
    record = [_script("polygraphy"), "run", _as_argument(original), "--onnxrt"]
    compare = [_script("polygraphy"), "run", _as_argument(model), "--trt", "--strongly-typed"]
    for end, shapes in _ends(spans):
        listed = [f"{name}:[{','.join(map(str, dims))}]" for name, dims in shapes.items()]
        compare += [f"--trt-{end}-shapes", *listed]
        record += ["--input-shapes", *listed] if end == "opt" else []
    compare += [*builder_flags.polygraphy_flags(options), *(dla.polygraphy_flags() if dla else ())]
    record += ["--save-inputs", "inputs.json", "--save-outputs", "reference.json"]
    compare += ["--load-inputs", "inputs.json", "--load-outputs", "reference.json"]
    # Either tolerance is enough to pass, so an absolute one would pass any small output.
    compare += ["--check-error-stat", "median", "--rtol", f"{budget:g}", "--atol", "0"]
    environment = cuda.runtime_environment(builder)
    if builder == "tensorrt-rtx":
        environment["POLYGRAPHY_USE_TENSORRT_RTX"] = "1"
    return f"{command_line(record)} && {_assignments(environment)}{command_line(compare)}"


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


def _as_argument(path: Path) -> str:
    return f"./{path}" if str(path).startswith("-") else str(path)
