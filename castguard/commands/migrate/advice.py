"""What to do about each thing that cannot be rewritten. Shared by all languages."""

CALIBRATOR = (
    "Delete it, and give its calibration data to `castguard run --quantize int8`, "
    "which writes the scales into the graph as Q/DQ pairs. Its cache goes in --calibration-cache."
)
DYNAMIC_RANGE = (
    "Delete it, and put Q/DQ pairs in the graph: with `castguard run --quantize int8`, "
    "or by hand with a scale of range / 127."
)
IO_TYPE = (
    "The graph now sets the types of inputs and outputs. Convert with `castguard run --io-type "
    "NAME=TYPE` or add a Cast, and check the buffers that the caller passes."
)
CAST = "Cast the tensor with a cast layer, or set the type where the layer is made."
EXCLUDE = "Name the nodes that must stay in FP32 with `castguard run --exclude`."
PIN = f"Delete it. {EXCLUDE}"
FLAG = "Delete it, and put that precision in the graph with `castguard run`."
UNKNOWN_USE = "Take it out, and put any precision that it stood for in the graph: `castguard run`."
DELETE = "Delete it: strong typing has no use for it."
SELECTOR = "Delete it. An editable timing cache is the way to pin kernels."
TRTEXEC = (
    "Drop the precision flags by hand, add --stronglyTyped, "
    "and put the precision in the graph with `castguard run`."
)
FOUR_BITS = "castguard does not quantize to 4 bits. Add the Q/DQ pairs with ModelOpt."
DLA = (
    "DLA on Orin takes a strongly typed network only from TensorRT 11.4.1, and 10.8 to 11.3 have "
    "no DLA. Stay on 10.7, or pass --trt-version 11.4.1."
)
GUARDED = (
    "The code can stay. Convert the model with the `castguard run` line, and build from the result."
)
POLYGRAPHY = "Drop the precision flags, add --strongly-typed, and give it the converted model."
ORT = "Serve the converted model. Keep the setting while ONNX Runtime is built for TensorRT 10."
DEEPSTREAM = (
    "Point it at the converted model and delete the old engine. In nvinfer, set strongly-typed=1."
)
TORCH = (
    "Compile with enable_autocast=True and autocast_low_precision_type, or cast the module. "
    "Or export it to ONNX for the `castguard run` line."
)
GUARDED_PROBLEM = "only an older TensorRT gets this precision"
DLA_PROBLEM = "this build can use DLA, so it is left alone"
# The other flags that trtexec 11 lost.
RETIRED_FLAGS = {"--restricted": "Delete it.", "--weightless": "Use --stripWeights."}
