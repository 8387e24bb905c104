"""The options. Each is a library keyword, a flag and a nightly key, and is declared here alone.

A group's docstring is its title in --help. Nothing heavy is imported, so that --help is quick.
"""

import math
import os
import re
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, Literal, Self, get_args

from castguard.base.declare import Group, Shapes, option
from castguard.base.errors import InputError
from castguard.base.schemes import QUANTIZATION_SCHEMES

if TYPE_CHECKING:
    from castguard.data.sources import Data
    from castguard.verify.criteria import Criterion

FilePath = str | os.PathLike[str]
Precision = Literal["fp16", "bf16"]
Overflow = Literal["nan", "saturate", "flag", "assert", "none"]
TargetName = Literal["tensorrt", "onnxruntime", "webgpu", "dla-orin", "dla-woa"]
Builder = Literal["tensorrt", "tensorrt-rtx"]

BUILDERS: tuple[str, ...] = get_args(Builder)
BUILD_PRECISIONS = ("fp32", "fp16", "bf16", *QUANTIZATION_SCHEMES)
BACKENDS = ("simulate", *BUILDERS, "ort-cuda", "ort-webgpu")
TASKS = ("detect", "classify", "segment", "ctc", "tokens", "embed", "audio", "tensor")
DEFAULT_PASSES = (
    "prepare",
    "unfuse",
    "scan-casts",
    "ranges",
    "guard-casts",
    "rescale",
    "plan",
    "autocast",
    "quantize",
    "specialize",
    "place",
)
DEFAULT_MAX_ERROR = {"fp16": 1e-2, "bf16": 5e-2}
# Guards need Clip on integers and reductions with their axes as inputs.
OLDEST_OPSET = 13


def _mebibytes(size: object) -> float:
    if not (match := re.fullmatch(r"([\d.]+) ?(?:([KMG])(?:I?B)?)?", str(size).upper())):
        raise ValueError(size)
    return float(match[1]) * {"K": 2**-10, "M": 1.0, "G": 1024.0}[match[2] or "M"]


def _tasks(given: Any) -> tuple[str, ...]:
    pairs = [f"{name}={task}" for name, task in given.items()] if hasattr(given, "items") else given
    return (pairs,) if isinstance(pairs, str) else tuple(pairs)


def _share(given: Any) -> float:
    return float(str(given).removesuffix("%")) / (100 if str(given).endswith("%") else 1)


# The kinds of value that several options take.
_patterns = partial(option, (), metavar="REGEX")
_path = partial(option, None, metavar="FILE", is_path=True)
_libraries = partial(option, (), metavar="LIBRARY", is_path=True)
_size = partial(option, metavar="SIZE", example="512 or 2G", parse=_mebibytes)


class ReferenceOptions(Group):
    """reference"""

    batch_size: int | None = option(None, "feed N rows as one sample", least=1)
    trust: Sequence[str] = option(
        (), "a Cast of the original model whose wrap or rounding is deliberate", metavar="NODE"
    )
    widen: Sequence[str] = option(
        (), "a Cast between integers whose wrap is a bug: make it 64 bits wide", metavar="NODE"
    )
    op_reference: Mapping[str, str] = option(
        {},
        "what computes an op without a CPU kernel: FILE.py:FUNCTION or FILE.onnx",
        metavar="OP=SOURCE",
        example="MyPlugin=ops.py:my_plugin",
    )
    custom_ops: Sequence[FilePath] = _libraries(
        "an ONNX Runtime custom-op library with CPU kernels"
    )
    stress: Literal["on", "off"] = option(
        "on", "also try larger, smaller, masked and longer inputs than the data has"
    )


class RangeOptions(Group):
    """ranges"""

    headroom: float = option(4.0, "leave room for activations X times the largest seen", least=1)


class BudgetOptions(Group):
    """budget"""

    max_error: float | None = option(None)
    criteria: Sequence["Criterion"] = option(())
    task: Sequence[str] | Mapping[str, str] = option(
        (),
        f"what the outputs are for: {', '.join(TASKS)} (default: read from the graph)",
        metavar="[OUTPUT=]TASK",
        example=f"{' or '.join(TASKS)}, or like logits=tokens",
        kind="list",
        parse=_tasks,
        accepts=lambda items: all(str(item).rpartition("=")[2] in TASKS for item in items),
    )
    ignore_output: Sequence[str] = _patterns("do not judge this output")
    drop_output: Sequence[str] = _patterns("remove this output, and what only it needs")
    metric: str | Callable[[Any], float] | None = option(
        None,
        "FUNCTION(session) returns your own measure, such as mAP; more is better",
        metavar="FILE.py:FUNCTION",
        example="checks.py:mean_precision",
        accepts=lambda given: callable(given) or ":" in str(given),
    )
    metric_drop: float | str = option(
        "1%",
        "how far the metric may fall below FP32's: a number, or a share",
        metavar="DROP",
        example="0.005 or 0.5%",
        accepts=lambda given: float(str(given).removesuffix("%")) >= 0,
    )
    validation: "Data | None" = _path(
        "more data for the verdict, unseen by the plan", metavar="DATA"
    )
    random_inputs: bool = option(False, "in place of --calib; they prove little")
    seed: int = option(0, "the seed of the random inputs", least=0)


class ShapeProfile(Group, kw_only=False):
    """shapes, by input name"""

    min_shapes: Shapes = option(
        {}, "an engine's least shapes (default: the least that run)", "--min-shapes", "--minShapes"
    )
    opt_shapes: Shapes = option(
        {}, "the shapes that an engine is tuned for", "--opt-shapes", "--optShapes"
    )
    max_shapes: Shapes = option({}, "the greatest that it takes", "--max-shapes", "--maxShapes")
    shape: Shapes = option({}, "the one shape that an input will have", "--shape", "--shapes")
    max_length: int | None = option(
        None, "a decoder's most tokens: gives a profile for the prompt and one for steps", least=2
    )


class BuilderOptions(Group):
    """engines"""

    plugins: Sequence[FilePath] = _libraries("a TensorRT plugin library", "--plugin")
    tf32: bool = option(False, "let a GPU use TF32 for FP32 layers")
    dla_core: int = option(0, "the DLA core to build for", least=0)
    gpu_fallback: bool | None = option(
        None, "let layers leave the DLA (default: where the target allows it)"
    )
    backend_timeout: float = option(
        1800.0, "the time limit of one build or one run", metavar="SECONDS", least=0.001
    )
    workspace_size: float | str | None = _size(
        None,
        "the most scratch memory for a layer: MiB, or with K, M or G (default: all of the GPU's)",
    )


class BackendOptions(Group):
    """backends"""

    backends: Sequence[str] = option(
        (),
        "where to check, besides simulate; repeatable (default: the target's own, if installed)",
        "--backend",
        choices=BACKENDS,
    )
    probes: bool = option(
        True, "skip the diagnosis and the speed report's extra runs", "--no-probes"
    )
    gpu: str | None = option(
        None,
        "the GPU to plan and estimate for, such as L4 (the estimate's default: this one, or A10)",
        metavar="NAME",
    )


class TargetOptions(Group):
    """target"""

    target: TargetName = option("tensorrt", "where the model will run")


class BuilderChoice(Group):
    """builder"""

    builder: Builder = option("tensorrt", "what builds the engine")


class ConversionOptions(Group):
    """conversion"""

    precision: Precision = option(
        "fp16", "the low precision", "--precision", "--low_precision_type", "-t"
    )
    converter: Literal["auto", "autocast", "builtin"] = option(
        "auto", "what lowers the plan; auto prefers ModelOpt's AutoCast"
    )
    quantize: str | None = option(
        None,
        "also add Q/DQ pairs; auto takes the fastest format that --gpu has and that passes",
        choices=(*QUANTIZATION_SCHEMES, "auto"),
    )
    calibration_cache: FilePath | None = _path(
        "start from the scales of TensorRT's old INT8 calibrator; implies --quantize int8"
    )
    no_quantize: Sequence[str] = _patterns("keep these nodes in FP16 under --quantize")
    no_quantize_op: Sequence[str] = option(
        (), "keep this op type in FP16 under --quantize", metavar="OP"
    )
    plugin_precision: Sequence[str] = option(
        (),
        "a plugin's types, as OP:fp16 or OP:[fp16,fp32]:[fp16] (default: as declared)",
        metavar="OP:TYPE",
    )
    opset: int | None = option(
        None,
        "the result's opset (default: the model's, but at least 13, or 22 for bf16)",
        least=OLDEST_OPSET,
    )
    overflow: Overflow | None = option(
        None,
        "what a Cast does on overflow (default: assert for --target onnxruntime, and else nan)",
    )
    assert_integers: bool | None = option(
        None, "guards of integer Casts assert, whatever the others do"
    )
    search_time: float = option(
        300.0,
        "the time limit of the search, which may overrun by a few trials; 0 turns it off",
        metavar="SECONDS",
        least=0,
    )
    plan: FilePath | None = _path(
        "replay an earlier plan.json, with its quantization and with no search"
    )


class PlanOptions(Group):
    """plan (--plan decides all of these)"""

    exclude: Sequence[str] = _patterns("keep these nodes in FP32")
    exclude_op: Sequence[str] = option((), "keep this op type in FP32", metavar="OP")
    include: Sequence[str] = _patterns(
        "lower these nodes, whatever the exclusions, rules and search say"
    )
    include_op: Sequence[str] = option((), "lower this op type likewise", metavar="OP")
    io_type: Mapping[str, str] = option(
        {},
        "the type of some inputs and outputs: fp32, fp16 or bf16",
        metavar="REGEX=TYPE",
        example="logits=fp16",
        choices=("fp32", "fp16", "bf16"),
    )
    plain: bool = option(False, "lower all that can be, with no rules and no search")
    accumulate: Literal["fp32", "fp16"] | None = option(
        None,
        "ask for FP32 accumulators, or assume the worst FP16 ones, which round after each product",
    )
    low_precision_io: bool = option(False, "lower all float inputs and outputs")
    data_max: float | None = option(
        None, "keep nodes in FP32 whose activations pass X", "--data-max", "--data_max", least=0
    )
    init_max: float | None = option(
        None, "keep nodes in FP32 whose weights pass X", "--init-max", "--init_max", least=0
    )


class StateOptions(Group):
    """models with state"""

    state: Mapping[str, str] = option(
        {},
        "an output that is fed back, such as a KV cache; * pairs many",
        metavar="OUT=IN",
        example="present.*=past.*",
    )
    state_steps: int = option(
        32, "steps to check, of a decode or of state that is fed back", least=0
    )


class PipelineOptions(Group):
    """pipeline"""

    verify: Literal["each", "final"] = option("each", "check after each pass, or only at the end")
    min_share: float | str | None = option(
        None,
        "fail unless this share of the FLOPs is in low precision: 0.9 or 90%%",
        metavar="SHARE",
        example="0.9 or 90%",
        parse=_share,
        accepts=lambda share: 0 <= share <= 1,
    )
    keep_passes: bool = option(False, "save the model after each pass that changed it")
    build: bool = option(False, "also build an engine, into DIR/bundle")
    save_outputs: FilePath | None = _path(
        "save the outputs as data for the next model: an .npz or a folder", metavar="PATH"
    )
    save_as: Mapping[str, str] = option(
        {}, "rename an array in the saved data", metavar="OLD=NEW", example="hidden=encoder_hidden"
    )


class RecordOptions(Group):
    """what is kept of each model's feeds"""

    max_samples: int = option(32, "the most feeds", least=1)
    max_size: float | str = _size("1G", "the most data: MiB, or with K, M or G")


class ScanOptions(RangeOptions, ReferenceOptions):
    """The options of `scan`."""


class CheckOptions(
    BudgetOptions,
    ReferenceOptions,
    TargetOptions,
    BackendOptions,
    ShapeProfile,
    BuilderOptions,
    StateOptions,
):
    """The options of `check`."""


class Options(
    ConversionOptions, BuilderChoice, CheckOptions, RangeOptions, PlanOptions, PipelineOptions
):
    @classmethod
    def from_keywords(cls, keywords: Mapping[str, Any], among: type[Group] | None = None) -> Self:
        """`among` is the group that a command takes, if not all."""
        (among or cls).require_known(keywords)
        if "builder" in keywords and not keywords.get("build"):
            raise InputError("--builder says what --build builds with", "Give both.")
        if keywords.get("calibration_cache") and not keywords.get("quantize"):
            return cls(**{**keywords, "quantize": "int8"})
        return cls(**keywords)

    def __post_init__(self) -> None:
        super().__post_init__()
        for criterion in self.criteria:
            if not hasattr(criterion, "measure"):
                step = "Give one of castguard's, such as MaxError, or Custom around a function."
                raise InputError(f"{criterion!r} is not a criterion", step)
        if self.assert_integers and self.overflow in ("flag", "none"):
            cause = f"--assert-integers contradicts --overflow {self.overflow}"
            raise InputError(cause, "Leave one out.")
        if math.isinf(self.headroom):
            raise InputError("--headroom is infinite", "Give a finite factor.")
        if self.save_as and self.save_outputs is None:
            raise InputError("--save-as renames what --save-outputs saves", "Give both.")


SHAPE_OPTIONS = ("shape", "min_shapes", "opt_shapes", "max_shapes")
DEFAULTS = Options()


def idle_options(
    options: Options, passes: Sequence[Any], backends: Collection[str], data: bool, state: bool
) -> Iterator[str]:
    """Yield a warning for each option that was given, and that nothing in this run reads.

    `backends` includes the target's builders, whose commands are printed even where none is
    installed. `data` and `state` say whether there is --calib, and state that is fed back.
    """
    ran, has_tensorrt = {step.name for step in passes}, any(name in backends for name in BUILDERS)
    has_gpu, lowering = has_tensorrt or "ort-cuda" in backends, {"autocast", "quantize"}
    no_plan, no_lowering = "without the pass 'plan'", "without the pass 'autocast'"
    # Each rule has a condition, the words for it, and the options that it makes idle.
    rules = [
        ("prepare" not in ran, "without the pass 'prepare'", ["opset"]),
        ("plan" not in ran, no_plan, ["search_time", "plan", *PlanOptions.declared]),
        (not ran & {"plan", "rescale", "guard-casts"}, no_plan, ["headroom"]),
        (not ran & lowering, no_lowering, ["converter", "plugin_precision"]),
        (not ran & {*lowering, "guard-casts"}, no_lowering, ["overflow", "assert_integers"]),
        (data, "with --calib", ["random_inputs", "seed"]),
        (not data and options.validation is None, "without --calib", ["batch_size"]),
        (not state and options.state_steps, "without --state", ["state_steps"]),
        (not options.metric, "without --metric", ["metric_drop"]),
        (not has_tensorrt, "without TensorRT", ["plugins", "workspace_size"]),
        (not has_gpu, "without TensorRT or ort-cuda", ["tf32"]),
        (options.target != "tensorrt", f"for --target {options.target}", ["gpu"]),
        (not options.quantize, "without --quantize", ["no_quantize", "no_quantize_op"]),
        (options.plan and not options.quantize, "with --plan", ["search_time"]),
        (options.plain and not options.quantize, "with --plain", ["search_time"]),
        (options.plain, "with --plain", ["data_max", "init_max"]),
        (options.precision == "bf16", "for bf16, whose sums are always FP32", ["accumulate"]),
        (options.plain and options.accumulate == "fp32", "with --plain", ["accumulate"]),
    ]
    for name, declared in Options.declared.items():
        reasons = [words for holds, words, names in rules if holds and name in names]
        is_given = (value := getattr(options, name)) is not False and value != declared.default
        # A pass reads the options that its fields are named like.
        if reasons and is_given and not any(name in vars(step) for step in passes):
            yield f"{declared.flag} has no effect {reasons[0]}."
