"""Find weak typing by its spelling alone, where there is no syntax tree to go by."""

import re

from castguard.commands.migrate.trtexec_flags import REMOVED_FLAG

REMOVED_API = re.compile(
    r"BuilderFlag(\.|::k)(FP16|BF16|INT8|FP8|INT4|FP4|\w+_PRECISION_CONSTRAINTS)\b"
    r"|(?<=Flag\.)EXPLICIT_BATCH|kEXPLICIT_BATCH|platform_has_(fast_\w+|tf32)|platformHas(Fast\w+|Tf32)"
    r"|IInt8\w*Calibrator\w*|(->set(Compute)?Precision|->setOutputType|\.set_output_type)(?=\()"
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


def mentions(text: str) -> list[re.Match[str]]:
    flags = REMOVED_FLAG.finditer(text) if "trtexec" in text.lower() else iter(())
    return sorted([*REMOVED_API.finditer(text), *flags], key=re.Match.start)
