"""How the trtexec flags and API names that TensorRT 11 removed are spelled."""

import re

PRECISIONS = ("FP16", "BF16", "INT8", "FP8", "INT4", "FP4")
_CONSTRAINTS = ("OBEY_PRECISION_CONSTRAINTS", "PREFER_PRECISION_CONSTRAINTS", "STRICT_TYPES")
REMOVED_BUILDER_FLAGS = (*PRECISIONS, *_CONSTRAINTS, "REJECT_EMPTY_ALGORITHMS")
QUANTIZATION_SETTERS = ("set_quantization_flag", "clear_quantization_flag", "quantization_flags")
LAYER_PRECISIONS = "SetLayerPrecisions|set_layer_precisions"
TF32_GATE = "platform_has_tf32"
GATES = ("platform_has_fast_fp16", "platform_has_fast_int8", TF32_GATE)

PRECISION_FLAGS = {
    **{f"--{name}": (name,) for name in ("fp16", "bf16", "int8", "fp8", "int4")},
    "--best": ("fp16", "int8"),
}
PIN_FLAGS = ("--layerPrecisions", "--layerOutputTypes")
VALUE_FLAGS = (*PIN_FLAGS, "--precisionConstraints", "--calib", "--calibProfile")
REMOVED_FLAGS = (*PRECISION_FLAGS, *VALUE_FLAGS)
REMOVED_FLAG = re.compile(rf"(?:(?<![\w-])|(?<=:-))({'|'.join(REMOVED_FLAGS)})(?![\w-])")
# These name trtexec as surely as its name does.
OWN_FLAG = re.compile(r"--(precisionConstraints|layerPrecisions|layerOutputTypes|\w+putIOFormats)")
SIGN_OF_TRTEXEC = re.compile(r"(?i:trt_?exec)|--saveEngine")
STRONG_FLAG = "--stronglyTyped"
FORMAT_FLAGS = ("--inputIOFormats", "--outputIOFormats")
FORMAT_TYPE = re.compile(r"\b(fp32|fp16|bf16|fp8|int64|int32|int8|int4|uint8|bool):")
SHAPE_FLAGS = ("--shapes", "--minShapes", "--optShapes", "--maxShapes")
SHAPES = re.compile(r"(('[^']+'|[^,$'\"]+):\d+(x\d+)*(,|$))+")
REMOVED_API = re.compile(
    r"BuilderFlag(\.|::k)(FP16|BF16|INT8|FP8|INT4|FP4|\w+_PRECISION_CONSTRAINTS)\b"
    r"|(?<=Flag\.)EXPLICIT_BATCH|kEXPLICIT_BATCH|platform_has_(fast_\w+|tf32)|platformHas(Fast\w+|Tf32)"
    r"|IInt8\w*Calibrator\w*|(->set(Compute)?Precision|->setOutputType|\.set_output_type)(?=\()"
)
# The functions and commands that put a precision in a graph.
CONVERTER = re.compile(
    r"\bcastguard[. ](run|convert)\b|\bmodelopt\.onnx\.(autocast|quantization)"
    r"|convert_float_to_float16|auto_convert_mixed_precision|--fp-to-fp16"
)
# A file with none of these words is not worth parsing.
RELEVANT = re.compile(
    r"(?i:tensorrt|trt_?exec|nvinfer|polygraphy)|\btrt\b|BuilderFlag|createNetworkV2|platform_?[hH]as"
    r"|set(Compute)?Precision|setOutputType|[sS]etDynamicRange|Int8\w*Calibrator|castguard\)"
    r"|--saveEngine|create_builder_config|int8_calibrator|set_(output_type|dynamic_range)"
    r"|getNbLayers|--(precisionConstraints|layerPrecisions|layerOutputTypes|(in|out)putIOFormats)"
)
PYTHON_BUILD_WORDS = re.compile(
    r"(Builder|Creation|Quantization)Flag|_flag\(|(?i:create_?(network|config)|from_?onnx|trtexec)"
    r"|platform_has|[._'\"]precision|Precisions|output_type|\.dtype *=[^=]"
    r"|(?i:calibrat|quantization_flag|algorithm_?selector|tensor_?datatypes)|dynamic_range|(16|8)_mode|castguard\)"
    r"|--(saveEngine|precisionConstraints|layer[PO]|(in|out)putIOFormats)|\.flags\b"
)


def look_up(table: dict[str, str], name: str) -> str | None:
    """Return the value of the first pattern that matches the whole name."""
    return next((value for pattern, value in table.items() if re.fullmatch(pattern, name)), None)


def mentions(text: str) -> list[re.Match[str]]:
    flags = REMOVED_FLAG.finditer(text) if "trtexec" in text.lower() else iter(())
    return sorted([*REMOVED_API.finditer(text), *flags], key=re.Match.start)
