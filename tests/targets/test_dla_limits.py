"""Each limit in the tables, from both sides. This tests the prediction, not any hardware."""

import numpy as np
import pytest

from castguard.base.options import Options
from castguard.targets.base import target_for
from castguard.targets.dla.limits import table_of
from castguard.targets.dla.placement import Placement
from castguard.transforms.guards import Guards
from graphs import graph_of


def ones(*shape):
    return np.ones(shape, np.float16)


def case(body, shape="1,4,8,8", kind="float16", more="", **constants):
    """The node under test is named `it`, and reads `x` unless `body` says otherwise."""
    body = body if "[it]" in body else f"[it] y = {body}"
    return f"({kind}[{shape}] x{more}) => (y) {{ {body} }}", constants


def conv(kernel=(3, 3), attrs="", op="Conv", channels=1):
    shape = ",".join(["1", "2"] + ["140"] * len(kernel))
    return case(f"{op}<group=1{attrs}>(x, K)", shape, K=ones(channels * 2, 2, *kernel))


def deconv(kernel=(2, 2), attrs=""):
    return case(f"ConvTranspose{attrs}(x, K)", "1,2,8,8", K=ones(2, 1, *kernel))


def pool(window, attrs=""):
    return case(f"MaxPool<kernel_shape=[{window},{window}]{attrs}>(x)", "1,4,40,40")


def clip(low, high):
    return case("Clip(x, a, b)", a=np.float16(low), b=np.float16(high))


def resize(scales, mode="nearest", coordinates="half_pixel", shape="1,4,8,8"):
    attrs = f'mode="{mode}", coordinate_transformation_mode="{coordinates}"'
    return case(f'Resize<{attrs}>(x, "", s)', shape, s=np.float32(scales))


def sliced(axis=1, step=1, shape="2,4,8,8"):
    values = {"a": [0], "b": [1], "c": [axis], "d": [step]}
    return case("Slice(x, a, b, c, d)", shape, **values)


def quantized(rest, zero=np.int8, kind=np.float16):
    body = f"q = QuantizeLinear(x, s, z) d = DequantizeLinear(q, s, z) {rest}"
    name = "float16" if kind is np.float16 else "float"
    return case(body, kind=name, s=kind(0.5), z=zero(0))


def dequantizer(kind):
    body = "[it] y = DequantizeLinear(x, s)"
    return case(body, kind="int8", s=kind(0.5))


RELU, CONV, ADD = case("Relu(x)"), conv(), case("Add(x, x)")
COMPARED = quantized("[it] c = Less(d, d) y = Cast<to=10>(c)")
CAST = quantized("c = Less(d, d) [it] y = Cast<to=10>(c)")
TWO_ACTIVATIONS, WEIGHTED = case("MatMul(x, x)"), case("MatMul(x, K)", K=ones(8, 8))

# A part of what the limit says; a node just inside it; a node just outside.
ORIN = [
    ("known when", RELU, case("Relu(x)", "N,4,8,8")),
    ("only FP16 and INT8", RELU, case("Relu(x)", kind="float")),
    ("FP32 scales", quantized("[it] y = Relu(d)"), quantized("[it] y = Relu(d)", kind=np.float32)),
    ("at most 4096", case("Relu(x)", "4096,1,1,1"), case("Relu(x)", "17,241,1,1,1")),
    ("C, H and W", case("Relu(x)", "1,8192,1,1"), case("Relu(x)", "1,8193,1,1")),
    ("1 GiB", case("Relu(x)", "1,8,8192,8191"), case("Relu(x)", "1,8,8192,8192")),
    ("must be 2D", CONV, conv((3, 3, 3))),
    ("need 4D", sliced(), sliced(shape="2,4,8")),
    ("documented for 4D", RELU, case("Relu(x)", "4,8,8")),
    ("Conv's kernel", conv((32, 1)), conv((33, 1))),
    ("Conv's stride", conv(attrs=",strides=[8,1]"), conv(attrs=",strides=[1,9]")),
    ("0 to 31", conv((32, 32), ",pads=[0,0,0,31]"), conv((32, 32), ",pads=[0,0,0,32]")),
    ("less than its kernel", conv(attrs=",pads=[2,2,2,2]"), conv(attrs=",pads=[0,3,0,0]")),
    ("less than its kernel", conv(attrs=',auto_pad="SAME_UPPER",dilations=[2,2]'), conv(attrs=',auto_pad="SAME_UPPER",dilations=[3,3]')),
    ("Conv's dilation", conv(attrs=",dilations=[32,1]"), conv(attrs=",dilations=[33,1]")),
    # 512 channels of 160 columns take 5 banks a row, and the kernel takes one.
    ("convolution buffer", *(case("Conv(x, K)", f"1,512,8,{width}", K=ones(1, 512, 3, 3)) for width in (160, 161))),
    ("computed at run time", CONV, case("Conv(x, x)")),
    ("no padding", deconv(), deconv(attrs="<pads=[0,1,0,0]>")),
    ("one group", deconv(), deconv(attrs="<group=2>")),
    ("no dilation", deconv(), deconv(attrs="<dilations=[1,2]>")),
    ("ConvTranspose's kernel", deconv((32, 32)), deconv((33, 1))),
    ("ConvTranspose's kernel", deconv((1, 96)), deconv((2, 96))),
    ("ConvTranspose's stride", deconv(attrs="<strides=[32,32]>"), deconv(attrs="<strides=[1,33]>")),
    ("ConvTranspose's stride", deconv(attrs="<strides=[128,1]>"), deconv(attrs="<strides=[64,64]>")),
    ("pool's window", pool(8), pool(9)),
    ("pool's stride", pool(2, ",strides=[16,16]"), pool(2, ",strides=[17,1]")),
    ("pool's padding", pool(8, ",pads=[7,7,7,7]"), pool(8, ",pads=[8,0,0,0]")),
    ("dilated pooling", pool(2), pool(2, ",dilations=[2,2]")),
    ("global pool", case("GlobalMaxPool(x)"), case("GlobalMaxPool(x)", "1,4,9,8")),
    ("start at 0", clip(0, 6), clip(-1, 6)),
    ("between 1 and 127", clip(0, 127), clip(0, 128)),
    ("between 1 and 127", clip(0, 1), clip(0, 0.5)),
    ("slope", case("PRelu(x, K)", K=ones(4, 1, 1)), case("PRelu(x, x)")),
    ("broadcasting", ADD, case("Add(x, K)", K=ones(4, 1, 1))),
    ("of INT8 values", COMPARED, case("[it] c = Less(x, x) y = Cast<to=10>(c)")),
    ("followed by a Cast", COMPARED, quantized("[it] c = Less(d, d) y = Where(c, d, d)")),
    ("only after a comparison", CAST, case("Cast<to=3>(x)")),
    ("along the batch", case("Softmax<axis=1>(x)", "2,8192,1,1"), case("Softmax<axis=0>(x)", "2,1,1,1")),
    ("at most 1024", case("Softmax(x)", "1,1,2,1024"), case("Softmax(x)", "1,1,2,1025")),
    ("approximate", case("Softmax(x)", "1,1,1,8192"), case("Softmax(x)", "1,1,2,8")),
    ("must be nearest", resize([1, 1, 2, 2]), resize([1, 1, 2, 2], coordinates="asymmetric")),
    ("must be nearest", resize([1, 1, 2, 2], "linear"), resize([1, 1, 2, 2], "linear", "align_corners")),
    ("channels alone", resize([1, 1, 2, 2]), resize([1, 2, 2, 2])),
    ("whole numbers", resize([1, 1, 3, 3]), resize([1, 1, 2.5, 3])),
    ("scales must be 1 to 32", resize([1, 1, 32, 1]), resize([1, 1, 33, 1])),
    ("linear Resize's", resize([1, 1, 4, 4], "linear"), resize([1, 1, 4, 5], "linear")),
    ("cut the batch", sliced(axis=1), sliced(axis=0)),
    ("step", sliced(step=1), sliced(step=2)),
    ("along the channels", case("Concat<axis=-3>(x, x)"), case("Concat<axis=2>(x, x)")),
    ("two inputs", case("Concat<axis=1>(x, x)"), case("Concat<axis=1>(x)")),
    ("involves the batch", case("Transpose<perm=[0,2,1,3]>(x)", "4,4,8,8"), case("Transpose<perm=[1,0,2,3]>(x)", "4,4,8,8")),
    ("LRN", case("LRN<size=9>(x)"), case("LRN<size=11>(x)")),
    ("second input", WEIGHTED, TWO_ACTIVATIONS),
]  # fmt: skip
WINDOWS_ON_ARM = [
    ("known when", RELU, case("Relu(x)", "1,4,H,8")),
    ("only in FP16", RELU, case("Relu(x)", kind="float")),
    ("Q/DQ must be", dequantizer(np.float16), dequantizer(np.float32)),
    ("between FP32 and FP16", case("Cast<to=1>(x)"), case("Cast<to=6>(x)")),
    ("UINT8 is only", case("[it] y = QuantizeLinear(x, s)", s=np.float16(1)), case("[it] q = QuantizeLinear(x, s) y = DequantizeLinear(q, s)", s=np.float16(1))),
    ("batch must be 1", RELU, case("Relu(x)", "2,4,8,8")),
    ("3D", TWO_ACTIVATIONS, case("MatMul(x, x)", "1,8,8")),
    ("need 4D", RELU, case("Relu(x)", "1,8")),
    ("scalar or 1D", case("Add(x, K)", K=ones(1, 4, 8, 8)), case("Add(x, K)", K=ones(8))),
    ("broadcasting", ADD, case("Add(x, K)", K=ones(1, 1, 1, 8))),
    ("two activations", TWO_ACTIVATIONS, WEIGHTED),
]  # fmt: skip
CASES = {"dla-orin": ORIN, "dla-woa": WINDOWS_ON_ARM}


def row_of(target, text, constants):
    """None for a Q or DQ that breaks no limit."""
    graph = graph_of(text, opset=20, **constants)
    placement = Placement(graph, target_for(Options(target=target)).dla_settings(graph), Guards())
    return next((row for row in placement.rows.values() if row.node == "it"), None)


def limit_saying(target, words):
    (limit,) = [limit for limit in table_of(target).limit if words in limit.says]
    return limit


@pytest.mark.parametrize(
    ("target", "words", "inside", "outside"),
    [pytest.param(t, *each, id=f"{t}: {each[0]}") for t in CASES for each in CASES[t]],
)
def test_both_sides_of_a_limit(target, words, inside, outside):
    limit = limit_saying(target, words)
    within, beyond = row_of(target, *inside), row_of(target, *outside)
    assert within is None or (within.device == "DLA" and within.reason != limit.says)
    assert (beyond.device, beyond.reason) == (limit.outside, limit.says)
    assert beyond.source


@pytest.mark.parametrize("target", CASES)
def test_every_limit_is_tested_and_has_a_source(target):
    table = table_of(target)
    assert {limit_saying(target, words) for words, *_ in CASES[target]} == set(table.limit)
    assert {entry.source for entry in (*table.limit, *table.support)} <= table.sources.keys()


@pytest.mark.parametrize(
    ("target", "op", "device"),
    [
        ("dla-orin", "Abs(x)", "DLA"),
        ("dla-orin", "Erf(x)", "GPU"),
        ("dla-orin", "LayerNormalization(x, x)", "GPU"),
        ("dla-orin", "Sin(x)", "unknown"),
        ("dla-orin", "GlobalAveragePool(x)", "unknown"),
        ("dla-orin", "Softplus(x)", "unknown"),
        ("dla-woa", "GlobalAveragePool(x)", "DLA"),
        ("dla-woa", "ReduceMean(x)", "GPU"),
        ("dla-woa", "Erf(x)", "unknown"),
    ],
)
def test_whole_op_types(target, op, device):
    row = row_of(target, *case(op))
    assert row.device == device and bool(row.reason) == (device != "DLA")
