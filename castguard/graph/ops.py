"""The registry of op traits, keyed by `walk.op_of`: `Op`, or `domain::Op` outside ONNX's domain.

An op gets its traits here and nowhere else. A heavy op needs a formula for the FLOPs of one `Call`.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from math import prod
from typing import Any, NamedTuple

import onnx_graphsurgeon as gs

from castguard.base import dtypes
from castguard.graph.walk import op_of, with_nested

Shape = tuple[int, ...]

# The one assumption of proved bounds: no single dimension is longer, as TensorRT requires.
LONGEST_DIMENSION = 2**31 - 1
# In place of the indices of a variadic op's inputs.
EVERY_INPUT = range(2**31)


class Call(NamedTuple):
    attrs: Mapping[str, Any]
    # The values, with None for an input that is left out.
    inputs: Sequence[Any]
    output: Shape

    def shape(self, index: int) -> Shape:
        """Return an input's shape, or () if it is left out."""
        return getattr(self.inputs[index], "shape", ()) if index < len(self.inputs) else ()


Formula = Callable[[Call], int]


class Normalization(NamedTuple):
    """The input indices of a norm, whose result does not depend on the scale of its data."""

    # The tensors whose sum is normalized.
    data: tuple[int, ...] = (0,)
    # Scale and bias, which the result is proportional to.
    affine: tuple[int, ...] = (1, 2)
    # Given statistics, each with the power of the data's scale that it has.
    statistics: Mapping[int, int] = {}
    default_epsilon: float = 1e-5


@dataclass(frozen=True, slots=True)
class Traits:
    # The inputs whose elements the first output copies.
    carries: tuple[int, ...] | range = ()
    # Each element of the first output (of each output, for Split) is one of the first input's.
    selects: bool = False
    # It computes, but given rounded inputs its results need no rounding.
    exact: bool = False
    # f(s * x, ...) == s * f(x, ...) for s > 0, when all these inputs are scaled alike.
    homogeneous_inputs: tuple[int, ...] | range = ()
    # The inputs whose values decide a shape.
    shape_inputs: tuple[int, ...] = ()
    # The inputs that are positions on a grid.
    coordinate_inputs: tuple[int, ...] = ()
    # The input that goes into a softmax, where any very negative value becomes zero.
    mask_input: int | None = None
    normalization: Normalization | None = None
    # An op that has a formula is compute-heavy. All others are memory-bound.
    flops: Formula | None = None
    sums: bool = False
    compares: bool = False
    # The least and greatest value of the first output, whatever the inputs.
    bounds: tuple[float, float] | None = None
    # Why it has to stay in FP32, though its schema allows low precision.
    fp32_only: str | None = None


def _matmul_flops(call: Call) -> int:
    return 2 * prod(call.output) * call.shape(0)[-2 if call.attrs.get("transA") else -1]


def _conv_flops(call: Call) -> int:
    return 2 * prod(call.output) * prod(call.shape(1)[1:])


def _conv_transpose_flops(call: Call) -> int:
    return 2 * prod(call.shape(0)) * prod(call.shape(1)[1:])


def _recurrent_flops(call: Call) -> int:
    return 2 * prod(call.shape(0)[:2]) * (prod(call.shape(1)) + prod(call.shape(2)))


def _einsum_flops(call: Call) -> int:
    sizes: dict[str, int] = {}
    for index, term in enumerate(call.attrs["equation"].replace(" ", "").split("->")[0].split(",")):
        shape, (before, _, after) = call.shape(index), term.partition("...")
        end = len(shape) - len(after)
        named = [*zip(before, shape, strict=False), *zip(after, shape[end:], strict=True)]
        for label, size in (*named, ("...", prod(shape[len(before) : end]))):
            sizes[label] = max(sizes.get(label, 0), size)
    return 2 * prod(sizes.values())


def _attention_flops(call: Call) -> int:
    return 2 * (prod(call.shape(0)) + prod(call.output)) * call.shape(1)[-2]


def _projected_attention_flops(call: Call) -> int:
    """Count the projection to queries, keys and values, and then the attention."""
    source = call.shape(0)
    return 2 * prod(source) * call.shape(1)[-1] + 4 * prod(call.output) * source[1]


def _multi_head_attention_flops(call: Call) -> int:
    query, key, past = call.shape(0), call.shape(1) or call.shape(0), call.shape(6)
    # With five axes, the query packs the keys and values too. With four, a key's heads come first.
    queries = prod(query) // 3 if len(query) == 5 else prod(query)
    keys = key[2] if len(key) == 4 else key[1]
    if past:
        # A cache that is updated in place is longer than the part in use.
        is_in_place = len(call.inputs) > 8 and call.inputs[8] is not None
        keys += call.inputs[8].item() if is_in_place else past[2]
    return 2 * (queries + prod(call.output)) * keys


def _group_query_attention_flops(call: Call) -> int:
    """Count scores and weighted sums over all keys; input 6 is total_sequence_length."""
    return 4 * prod(call.output) * int(call.inputs[6].item())


_NO_TRAITS = Traits()
REGISTRY: dict[str, Traits] = {}


def _declare(names: str, domain: str = "", **traits: Any) -> frozenset[str]:
    """Give these ops more traits, and return them as a family."""
    family = [f"{domain}::{name}" if domain else name for name in names.split()]
    REGISTRY.update({op: replace(REGISTRY.get(op, _NO_TRAITS), **traits) for op in family})
    return frozenset(family)


CASTS = _declare("Cast CastLike")
# These read a shape, never a value, so the type of their input does not matter.
SHAPE_READERS = _declare("Shape Size")
QUANTIZING = _declare("QuantizeLinear DequantizeLinear DynamicQuantizeLinear")
RANDOM = _declare("RandomNormal RandomUniform RandomNormalLike RandomUniformLike")
RANDOM |= _declare("Bernoulli Multinomial")
_declare("Equal Less LessOrEqual Greater GreaterOrEqual", compares=True)
_declare("ReduceSum ReduceMean ReduceL1 ReduceL2 ReduceSumSquare ReduceLogSum", sums=True)
_declare("ReduceLogSumExp ReduceProd CumSum GlobalAveragePool GlobalLpPool", sums=True)

_SELECTS = {"selects": True, "carries": (0,)}
# The output has exactly the first input's elements.
REARRANGING = _declare("Identity Reshape Flatten Squeeze Unsqueeze Transpose", "", **_SELECTS)
REARRANGING |= _declare("DepthToSpace SpaceToDepth", "", **_SELECTS)
_declare("Gather GatherElements GatherND Slice Split Expand Tile Compress", "", **_SELECTS)
_declare("ReverseSequence MaxPool GlobalMaxPool TopK", "", **_SELECTS)
_declare("Concat Min Max", carries=EVERY_INPUT)
_declare("Where", carries=(1, 2))
_declare("ScatterND ScatterElements", carries=(0, 2))
_declare("Relu Abs Neg Clip Trilu ConstantOfShape If Loop Scan ReduceMax ReduceMin", exact=True)

_declare("Neg Abs Relu LeakyRelu PRelu Trilu CumSum Resize Dropout Cast", homogeneous_inputs=(0,))
_declare("ReduceSum ReduceMean ReduceMax ReduceMin ReduceL1 ReduceL2", homogeneous_inputs=(0,))
_declare("AveragePool GlobalAveragePool", homogeneous_inputs=(0,))
_declare("Add Sub Sum Mean Clip", homogeneous_inputs=EVERY_INPUT)
_declare("Pad", homogeneous_inputs=(0, 2))

_declare("Reshape Expand Tile Pad Split", shape_inputs=(1,))
_declare("ConstantOfShape Loop", shape_inputs=(0,))
_declare("Slice", shape_inputs=(1, 2))
_declare("Range", shape_inputs=(0, 1, 2), coordinate_inputs=(0, 1, 2))
_declare("Resize", shape_inputs=(2, 3), coordinate_inputs=(1, 2))
_declare("GridSample RoiAlign", coordinate_inputs=(1,))

_declare("Sigmoid HardSigmoid Softmax Hardmax", bounds=(0, 1))
_declare("Tanh Erf Sin Cos Sign Softsign", bounds=(-1, 1))
_declare("ArgMax ArgMin NonZero NonMaxSuppression", bounds=(0, LONGEST_DIMENSION))
_declare("Atan", bounds=(-1.5708, 1.5708))

_declare("BitCast", fp32_only="it reads the bits of its type")
_declare("OptionalGetElement", fp32_only="its result's type is not tied to its input's")
_declare("MeanVarianceNormalization", fp32_only="its definition adds an FP32 epsilon")

_declare("LayerNormalization SimplifiedLayerNormalization", normalization=Normalization())
_declare("InstanceNormalization GroupNormalization RMSNormalization", normalization=Normalization())
_declare("BatchNormalization", normalization=Normalization(statistics={3: 1, 4: 2}))

# These are linear in each of their first two inputs, and add the third.
PRODUCTS = _declare("MatMul Gemm", flops=_matmul_flops) | _declare("Conv", flops=_conv_flops)
PRODUCTS |= _declare("ConvTranspose", flops=_conv_transpose_flops)
RECURRENT = _declare("LSTM GRU RNN", flops=_recurrent_flops)
_declare("Einsum", flops=_einsum_flops)
_declare("Attention", flops=_attention_flops, mask_input=3)
_declare("Softmax", mask_input=0)

_ORT = "com.microsoft"
_declare("FusedMatMul FusedMatMulActivation FusedGemm GemmFastGelu", _ORT, flops=_matmul_flops)
_declare("TransposeMatMul MatMulNBits MatMulBnb4", _ORT, flops=_matmul_flops)
_declare("FusedConv", _ORT, flops=_conv_flops)
# Their additive mask is `attention_bias`. The inputs with "mask" in their names are integers.
_declare("Attention", _ORT, flops=_projected_attention_flops, mask_input=5)
_declare("MultiHeadAttention", _ORT, flops=_multi_head_attention_flops, mask_input=5)
_declare("GroupQueryAttention", _ORT, flops=_group_query_attention_flops, mask_input=10)
_SKIP_NORM = Normalization(data=(0, 1, 4), affine=(2, 3), default_epsilon=1e-12)
_SKIP_RMS_NORM = _SKIP_NORM._replace(data=(0, 1, 3), affine=(2,))
_declare("SkipLayerNormalization", _ORT, normalization=_SKIP_NORM)
_declare("SkipSimplifiedLayerNormalization", _ORT, normalization=_SKIP_RMS_NORM)

HEAVY = frozenset(op for op, traits in REGISTRY.items() if traits.flops)
SELECTING = frozenset(op for op, traits in REGISTRY.items() if traits.selects)
SUMMING = frozenset(op for op, traits in REGISTRY.items() if traits.sums)
SHAPING = {op: traits.shape_inputs for op, traits in REGISTRY.items() if traits.shape_inputs}


def traits_of(node: gs.Node) -> Traits:
    """Return the traits of a node's op. An op that is not registered has none."""
    return REGISTRY.get(op_of(node), _NO_TRAITS)


def is_bilinear(node: gs.Node) -> bool:
    """Whether a heavy op is linear in each of its first two inputs."""
    return op_of(node) in PRODUCTS or (op_of(node) == "Einsum" and len(node.inputs) == 2)


def has_heavy_op(node: gs.Node) -> bool:
    """Whether a node is compute-heavy, or has such a node in a body."""
    return any(op_of(each) in HEAVY for each in with_nested(node))


def is_float_cast(node: gs.Node) -> bool:
    """Whether a node is a Cast among FP32, FP16 and BF16."""
    return op_of(node) in CASTS and {node.inputs[0].dtype, node.outputs[0].dtype} <= dtypes.PLANNED


def given_inputs(node: gs.Node, indices: tuple[int, ...] | range) -> list[int]:
    """Return those of the input indices that the node does not leave out."""
    return [i for i, tensor in enumerate(node.inputs) if i in indices and tensor.name]


def carried_inputs(node: gs.Node) -> list[int]:
    """Return the inputs whose elements the first output copies, or [] if it computes new ones."""
    carries = traits_of(node).carries
    if not carries or node.attrs.get("reduction", "none") != "none":
        return []
    return list(carries[: len(node.inputs)])


def axes_read(node: gs.Node) -> list[int | str | None]:
    """Return the declared sizes of the axes that a Shape or Size node reads."""
    return list(node.inputs[0].shape or ())[node.attrs.get("start") : node.attrs.get("end")]
