"""The options. Each is a library keyword, a flag and a nightly key, and is declared here alone.

A group's docstring is its title in --help. Nothing heavy is imported, so that --help is quick.
"""

import math
import os
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal, Self, get_args

from castguard.base.declare import Group, Shapes, Usage, option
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
# The passes that write a plan into the graph.
_LOWERING = ("autocast", "quantize")


def _mebibytes(size: object) -> float:
    if not (match := re.fullmatch(r"([\d.]+) ?(?:([KMG])(?:I?B)?)?", str(size).upper())):
        raise ValueError(size)
    return float(match[1]) * {"K": 2**-10, "M": 1.0, "G": 1024.0}[match[2] or "M"]


def _tasks(given: Any) -> tuple[str, ...]:
    pairs = [f"{name}={task}" for name, task in given.items()] if hasattr(given, "items") else given
    items = (pairs,) if isinstance(pairs, str) else tuple(pairs)
    if any(str(item).rpartition("=")[2] not in TASKS for item in items):
        raise ValueError(given)
    return items


def _share(given: Any) -> float:
    share = float(str(given).removesuffix("%")) / (100 if str(given).endswith("%") else 1)
    if not 0 <= share <= 1:
        raise ValueError(given)
    return share


def _function(given: Any) -> Any:
    if not callable(given) and ":" not in str(given):
        raise ValueError(given)
    return given


def _drop(given: Any) -> Any:
    if not float(str(given).removesuffix("%")) >= 0:
        raise ValueError(given)
    return given


def _without_tensorrt(usage: Usage) -> str | None:
    return None if set(BUILDERS) & set(usage.backends) else "without TensorRT"


def _without_a_gpu_backend(usage: Usage) -> str | None:
    is_idle = _without_tensorrt(usage) and "ort-cuda" not in usage.backends
    return "without TensorRT or ort-cuda" if is_idle else None


def _without_a_cost_model(usage: Usage) -> str | None:
    return None if usage.options.target == "tensorrt" else f"for --target {usage.options.target}"


def _without_fp16_sums(usage: Usage) -> str | None:
    options = usage.options
    if options.precision != "fp16":
        return f"for {options.precision}, whose sums are always FP32"
    return _without_rules(usage) if options.accumulate == "fp32" else None


def _with_data(usage: Usage) -> str | None:
    return "with --calib" if usage.has_data else None


def _without_data(usage: Usage) -> str | None:
    return None if usage.has_data or usage.options.validation is not None else "without --calib"


def _without_a_search(usage: Usage) -> str | None:
    options = usage.options
    if options.quantize:
        return None
    return "with --plan" if options.plan else _without_rules(usage)


def _without_quantize(usage: Usage) -> str | None:
    return None if usage.options.quantize else "without --quantize"


def _without_rules(usage: Usage) -> str | None:
    return "with --plain" if usage.options.plain else None


@dataclass(frozen=True, kw_only=True)
class ReferenceOptions(Group):
    """reference"""

    batch_size: int | None = option(None, "feed N rows as one sample", least=1, idle=_without_data)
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
    custom_ops: Sequence[FilePath] = option(
        (), "an ONNX Runtime custom-op library with CPU kernels", metavar="LIBRARY", is_path=True
    )
    stress: Literal["on", "off"] = option(
        "on", "also try larger, smaller, masked and longer inputs than the data has"
    )


@dataclass(frozen=True, kw_only=True)
class RangeOptions(Group):
    """ranges"""

    headroom: float = option(
        4.0,
        "leave room for activations X times the largest seen",
        least=1,
        read_by=("plan", "rescale", "guard-casts"),
    )


@dataclass(frozen=True, kw_only=True)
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
    )
    ignore_output: Sequence[str] = option((), "do not judge this output", metavar="REGEX")
    drop_output: Sequence[str] = option(
        (), "remove this output, and what only it needs", metavar="REGEX"
    )
    metric: str | Callable[[Any], float] | None = option(
        None,
        "FUNCTION(session) returns your own measure, such as mAP; more is better",
        metavar="FILE.py:FUNCTION",
        example="checks.py:mean_precision",
        parse=_function,
    )
    metric_drop: float | str = option(
        "1%",
        "how far the metric may fall below FP32's: a number, or a share",
        metavar="DROP",
        example="0.005 or 0.5%",
        parse=_drop,
        idle=lambda usage: None if usage.options.metric else "without --metric",
    )
    validation: "Data | None" = option(
        None, "more data for the verdict, unseen by the plan", metavar="DATA", is_path=True
    )
    random_inputs: bool = option(False, "in place of --calib; they prove little", idle=_with_data)
    seed: int = option(0, "the seed of the random inputs", least=0, idle=_with_data)


@dataclass(frozen=True)
class ShapeProfile(Group):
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


@dataclass(frozen=True, kw_only=True)
class BuilderOptions(Group):
    """engines"""

    plugins: Sequence[FilePath] = option(
        (),
        "a TensorRT plugin library",
        "--plugin",
        metavar="LIBRARY",
        is_path=True,
        idle=_without_tensorrt,
    )
    tf32: bool = option(False, "let a GPU use TF32 for FP32 layers", idle=_without_a_gpu_backend)
    dla_core: int = option(0, "the DLA core to build for", least=0)
    gpu_fallback: bool | None = option(
        None, "let layers leave the DLA (default: where the target allows it)"
    )
    backend_timeout: float = option(
        1800.0, "the time limit of one build or one run", metavar="SECONDS", least=0.001
    )
    workspace_size: float | str | None = option(
        None,
        "the most scratch memory for a layer: MiB, or with K, M or G (default: all of the GPU's)",
        metavar="SIZE",
        example="512 or 2G",
        parse=_mebibytes,
        idle=_without_tensorrt,
    )


@dataclass(frozen=True, kw_only=True)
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
        idle=_without_a_cost_model,
    )


@dataclass(frozen=True, kw_only=True)
class TargetOptions(Group):
    """target"""

    target: TargetName = option("tensorrt", "where the model will run")


@dataclass(frozen=True, kw_only=True)
class BuilderChoice(Group):
    """builder"""

    builder: Builder = option("tensorrt", "what builds the engine")


@dataclass(frozen=True, kw_only=True)
class ConversionOptions(Group):
    """conversion"""

    precision: Precision = option(
        "fp16", "the low precision", "--precision", "--low_precision_type", "-t"
    )
    converter: Literal["auto", "autocast", "builtin"] = option(
        "auto", "what lowers the plan; auto prefers ModelOpt's AutoCast", read_by=_LOWERING
    )
    quantize: str | None = option(
        None,
        "also add Q/DQ pairs; auto takes the fastest format that --gpu has and that passes",
        choices=(*QUANTIZATION_SCHEMES, "auto"),
    )
    calibration_cache: FilePath | None = option(
        None,
        "start from the scales of TensorRT's old INT8 calibrator; implies --quantize int8",
        metavar="FILE",
        is_path=True,
    )
    no_quantize: Sequence[str] = option(
        (), "keep these nodes in FP16 under --quantize", metavar="REGEX", idle=_without_quantize
    )
    no_quantize_op: Sequence[str] = option(
        (), "keep this op type in FP16 under --quantize", metavar="OP", idle=_without_quantize
    )
    plugin_precision: Sequence[str] = option(
        (),
        "a plugin's types, as OP:fp16 or OP:[fp16,fp32]:[fp16] (default: as declared)",
        metavar="OP:TYPE",
        read_by=_LOWERING,
    )
    opset: int | None = option(
        None,
        "the result's opset (default: the model's, but at least 13, or 22 for bf16)",
        least=OLDEST_OPSET,
        read_by=("prepare",),
    )
    overflow: Overflow | None = option(
        None,
        "what a Cast does on overflow (default: assert for --target onnxruntime, and else nan)",
        read_by=(*_LOWERING, "guard-casts"),
    )
    assert_integers: bool | None = option(
        None,
        "guards of integer Casts assert, whatever the others do",
        read_by=(*_LOWERING, "guard-casts"),
    )
    search_time: float = option(
        300.0,
        "the time limit of the search, which may overrun by a few trials; 0 turns it off",
        metavar="SECONDS",
        least=0,
        read_by=("plan",),
        idle=_without_a_search,
    )
    plan: FilePath | None = option(
        None,
        "replay an earlier plan.json, with its quantization and with no search",
        metavar="FILE",
        is_path=True,
        read_by=("plan",),
    )


def _for_the_plan(default: Any, text: str, *flags: str, **more: Any) -> Any:
    return option(default, text, *flags, read_by=("plan",), **more)


@dataclass(frozen=True, kw_only=True)
class PlanOptions(Group):
    """plan (--plan decides all of these)"""

    exclude: Sequence[str] = _for_the_plan((), "keep these nodes in FP32", metavar="REGEX")
    exclude_op: Sequence[str] = _for_the_plan((), "keep this op type in FP32", metavar="OP")
    include: Sequence[str] = _for_the_plan(
        (), "lower these nodes, whatever the exclusions, rules and search say", metavar="REGEX"
    )
    include_op: Sequence[str] = _for_the_plan((), "lower this op type likewise", metavar="OP")
    io_type: Mapping[str, str] = _for_the_plan(
        {},
        "the type of some inputs and outputs: fp32, fp16 or bf16",
        metavar="REGEX=TYPE",
        example="logits=fp16",
        choices=("fp32", "fp16", "bf16"),
    )
    plain: bool = _for_the_plan(False, "lower all that can be, with no rules and no search")
    accumulate: Literal["fp32", "fp16"] | None = _for_the_plan(
        None,
        "ask for FP32 accumulators, or assume the worst FP16 ones, which round after each product",
        idle=_without_fp16_sums,
    )
    low_precision_io: bool = _for_the_plan(False, "lower all float inputs and outputs")
    data_max: float | None = _for_the_plan(
        None,
        "keep nodes in FP32 whose activations pass X",
        "--data-max",
        "--data_max",
        least=0,
        idle=_without_rules,
    )
    init_max: float | None = _for_the_plan(
        None,
        "keep nodes in FP32 whose weights pass X",
        "--init-max",
        "--init_max",
        least=0,
        idle=_without_rules,
    )


@dataclass(frozen=True, kw_only=True)
class StateOptions(Group):
    """models with state"""

    state: Mapping[str, str] = option(
        {},
        "an output that is fed back, such as a KV cache; * pairs many",
        metavar="OUT=IN",
        example="present.*=past.*",
    )
    state_steps: int = option(
        32,
        "steps to check, of a decode or of state that is fed back",
        least=0,
        idle=lambda usage: (
            None if usage.has_steps or not usage.options.state_steps else "without --state"
        ),
    )


@dataclass(frozen=True, kw_only=True)
class PipelineOptions(Group):
    """pipeline"""

    verify: Literal["each", "final"] = option("each", "check after each pass, or only at the end")
    min_share: float | str | None = option(
        None,
        "fail unless this share of the FLOPs is in low precision: 0.9 or 90%%",
        metavar="SHARE",
        example="0.9 or 90%",
        parse=_share,
    )
    keep_passes: bool = option(False, "save the model after each pass that changed it")
    build: bool = option(False, "also build an engine, into DIR/bundle")
    save_outputs: FilePath | None = option(
        None,
        "save the outputs as data for the next model: an .npz or a folder",
        metavar="PATH",
        is_path=True,
    )
    save_as: Mapping[str, str] = option(
        {}, "rename an array in the saved data", metavar="OLD=NEW", example="hidden=encoder_hidden"
    )


@dataclass(frozen=True, kw_only=True)
class RecordOptions(Group):
    """what is kept of each model's feeds"""

    max_samples: int = option(32, "the most feeds", least=1)
    max_size: float | str = option(
        "1G",
        "the most data: MiB, or with K, M or G",
        metavar="SIZE",
        example="512 or 2G",
        parse=_mebibytes,
    )


@dataclass(frozen=True, kw_only=True)
class ScanOptions(RangeOptions, ReferenceOptions):
    pass


@dataclass(frozen=True, kw_only=True)
class CheckOptions(
    BudgetOptions,
    ReferenceOptions,
    TargetOptions,
    BackendOptions,
    ShapeProfile,
    BuilderOptions,
    StateOptions,
):
    pass


@dataclass(frozen=True, kw_only=True)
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
