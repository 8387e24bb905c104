import tracemalloc

import numpy as np
import pytest

from castguard.analysis.bounds import Bounds
from castguard.analysis.casts import scan_casts
from castguard.analysis.ranges import RangeObserver
from castguard.analysis.stats import Stats
from castguard.base import dtypes
from castguard.graph import walk
from castguard.runtime.session import Stepper
from graphs import graph_of, model_of, rows, run_ort, run_truly, weights


def ranges_of(graph, *feeds):
    meter = RangeObserver(graph)
    for feed in feeds:
        meter.run(feed)
    return meter.close()


@pytest.mark.parametrize(
    ("source", "target", "values", "risk"),
    [
        ("float", 10, [1, 70000], "float-overflow"),
        ("float", 10, [1e-8, -2e-8], "float-underflow"),
        ("double", 1, [1, 1e300], "float-overflow"),
        ("int64", 10, [1, 2049], "integer-resolution"),
        ("int64", 10, [1, 70000], "float-overflow"),
        ("int64", 1, [1, 2**24 + 1], "integer-resolution"),
        ("int64", 6, [1, 2**31], "integer-wrap"),
        ("int32", 3, [1, -129], "integer-wrap"),
        ("int32", 12, [1, -1], "sign-loss"),
        ("uint8", 3, [1, 128], "sign-loss"),
        ("float", 6, [1, 2**31], "float-to-int-range"),
        ("float", 6, [1, np.inf], "float-to-int-range"),
        ("float", 6, [1, np.nan], "float-to-int-nan"),
        ("float", 10, [1, 65504], None),
        ("int64", 10, [1, 2048], None),
        ("int64", 6, [-(2**31), 2**31 - 1], None),
        ("float", 2, [-0.9, 255.9], None),
    ],
)
def test_what_a_cast_is_seen_to_do(source, target, values, risk):
    graph = graph_of(
        f"({source}[2] x) => (float[2] y) {{ c = Cast<to={target}>(x) y = Cast<to=1>(c) }}"
    )
    feed = {"x": np.array(values, graph.inputs[0].dtype)}
    scan = scan_casts(graph, ranges_of(graph, feed))[0]
    assert scan.evidence == "observed"
    assert (scan.seen[0] if scan.seen else None) == risk


@pytest.mark.parametrize(
    ("source", "target"),
    [
        ("float16", 1),
        ("int32", 7),
        ("uint8", 10),
        ("bool", 1),
        ("float", 9),
        ("float", 16),
        ("int32", 11),
    ],
)
def test_harmless_by_type(source, target):
    graph = graph_of(
        f"({source}[2] x) => (float[2] y) {{ c = Cast<to={target}>(x) y = Cast<to=1>(c) }}"
    )
    assert (scan_casts(graph)[0].risk, scan_casts(graph)[0].evidence) == ("harmless", "proved")


def test_cast_like_and_nested_casts_are_scanned():
    graph = graph_of(
        "(int64[2] x, int32[2] like, bool c) => (int32[2] y) { y = If(c) <then_branch = t () => (int32[2] a)"
        " { a = CastLike(x, like) }, else_branch = e () => (int32[2] b) { b = Identity(like) }> }"
    )
    assert [(s.node.op, s.risk, s.evidence) for s in scan_casts(graph)] == [
        ("CastLike", "integer-wrap", "unknown")
    ]


@pytest.mark.parametrize(
    ("source", "target", "expected"),
    [
        ("float32", "int32", (-(2**31), 2147483520)),
        ("float32", "int64", (-(2**63), 2**63 - 2**39)),
        ("float16", "int16", (-32768, 32752)),
        ("bfloat16", "float16", (-65280, 65280)),
        ("int64", "float16", (-65504, 65504)),
        ("int8", "uint32", (0, 127)),
    ],
)
def test_clip_bounds_are_exact_in_the_source_type(source, target, expected):
    assert dtypes.exact_limits(np.dtype(source), np.dtype(target)) == expected


def test_stats_match_numpy_across_chunks_and_threads():
    values = rows(3, 50, (700_001,)) + np.float32(1000)
    values[[5, 9, 600_000, 7, 8]] = [np.nan, np.inf, -np.inf, 0, -(2.0**-20)]
    stats = Stats.of(values[:100])
    stats.add(values[100:])
    finite = values[np.isfinite(values)].astype(np.float64)
    assert (stats.count, stats.nans, stats.infs, stats.zeros) == (finite.size, 1, 2, 1)
    assert (stats.minimum, stats.maximum, stats.smallest_nonzero) == (
        -(2.0**-20),
        finite.max(),
        2.0**-20,
    )
    assert stats.spread == pytest.approx(finite.std(), rel=1e-4)
    exponents, counts = np.unique(np.frexp(finite[finite != 0])[1] - 1, return_counts=True)
    assert stats.histogram() == dict(zip(exponents.tolist(), counts.tolist(), strict=True))
    assert stats.scaled(-3).histogram() == Stats.of(values / 8).histogram()


def test_integer_stats_are_exact_and_empty_tensors_add_nothing():
    stats = Stats.of(np.array([2**63 - 1, -5]))
    stats.add(np.zeros((0, 3), np.int64))
    assert (stats.count, stats.minimum, stats.maximum) == (2, -5, 2**63 - 1)


def test_ranges_cover_every_sample_and_only_the_branch_taken():
    graph = graph_of(
        "(float[2] x, bool c) => (float[2] y) { y = If(c) <then_branch = t () => (float[2] a) { i = Identity(x) a = Neg(i) },"
        " else_branch = e () => (float[2] b) { b = Abs(x) }> }"
    )
    taken = {"x": np.float32([1, 2]), "c": np.array(True)}
    assert "b" not in ranges_of(graph, taken).tensors
    seen = ranges_of(graph, {"x": np.float32([-9, 0]), "c": np.array(False)}, taken).tensors
    assert (seen["x"].minimum, seen["i"].minimum, seen["a"].minimum, seen["b"].maximum) == (
        -9,
        1,
        -2,
        9,
    )


def test_only_live_tensors_are_held():
    chain = " ".join(f"t{i + 1} = Neg(t{i})" for i in range(40))
    stepper = Stepper(graph_of(f"(float[N] t0) => (float[N] t40) {{ {chain} }}"))
    stepper.run({"t0": np.ones(1000, np.float32)})
    assert stepper.peak_bytes == 2 * 4000


def test_memory_does_not_grow_with_the_samples():
    meter = RangeObserver(graph_of("(float[N] x) => (float[N] y) { a = Exp(x) y = Neg(a) }"))
    tracemalloc.start()
    sizes = []
    for seed in range(200):
        meter.run({"x": rows(seed, shape=(1000,))})
        sizes.append(tracemalloc.get_traced_memory()[0])
    tracemalloc.stop()
    assert sizes[-1] - sizes[20] < 40_000


CONTROL_FLOW = [
    "n = Constant<value=int64 {9}>() s, y = Loop(n, go, x) <body = l (int64 i, bool k, float[3,4] a)"
    " => (bool k2, float[3,4] a2, float[3,4] o) { three = Constant<value=int64 {3}>() k2 = Less(i, three) a2 = Add(a, x) o = Neg(a2) }>",
    "z = ReduceSum<keepdims=0>(x) s, r = Scan<num_scan_inputs=1, scan_input_axes=[1], scan_input_directions=[1],"
    " scan_output_axes=[1], scan_output_directions=[1], body = l (float a, float[3] e) => (float a2, float[3] o)"
    " { t = ReduceSum<keepdims=0>(e) a2 = Add(a, t) o = Mul(e, a2) }>(z, x) y = Unsqueeze(r, axes)",
    "e = SequenceEmpty<dtype=1>() q = SequenceInsert(e, x) p = SequenceInsert(q, x) y = ConcatFromSequence<axis=0, new_axis=1>(p)",
    "k = Constant<value_float=0.1>() f = Cast<to=17>(x) g = DequantizeLinear(f, k) y = Unsqueeze(g, axes)",
]


@pytest.mark.parametrize("body", CONTROL_FLOW, ids=["loop", "scan", "sequence", "fp8"])
def test_stepping_gives_what_onnx_runtime_gives(body):
    text, feed = (
        f"(float[3,4] x, bool go) => (float[K,3,4] y) {{ {body} }}",
        {"x": rows(shape=(3, 4)), "go": np.array(True)},
    )
    (expected,) = (run_truly if "Dequantize" in body else run_ort)(
        model_of(text, axes=np.array([0])), feed
    )
    np.testing.assert_allclose(
        Stepper(graph_of(text, axes=np.array([0]))).run(feed)["y"], expected, rtol=1e-6
    )


def test_flops():
    graph = graph_of(
        "(float[1,4,8,8] x) => (float[1,6,8,5] y) { [conv] c = Conv<group=2, pads=[1,1,1,1]>(x, K)"
        ' [mm] m = MatMul(c, M) [ein] y = Einsum<equation="...ij,jk->...ik">(m, E) }',
        K=weights(shape=(6, 2, 3, 3)),
        M=weights(shape=(8, 7)),
        E=weights(shape=(7, 5)),
    )
    flops = ranges_of(graph, {"x": rows(shape=(1, 4, 8, 8))}).flops
    assert flops == {"conv": 2 * 384 * 18, "mm": 2 * 48 * 7 * 8, "ein": 2 * 48 * 5 * 7}


def test_proved_bounds_are_tight_and_hold():
    graph = graph_of(
        "(float[N,32] x, int64[N] n) => (float[N,32] y, int64[N] m, int64[2] s) { t = Tanh(x) a = Mul(t, three) b = Relu(a)"
        " c = Sub(b, three) e = Exp(c) y = Min(e, three) m = Mod(n, seven) s = Shape(x) free = Mul(x, b) }",
        three=np.float32(3),
        seven=np.array(7),
    )
    bounds = Bounds(graph)
    proved = {tensor.name: bounds.of(tensor) for tensor in walk.all_tensors(graph)}
    assert [proved[name] for name in "abcms"] == [(-3, 3), (0, 3), (-3, 0), (0, 6), (0, 2**31 - 1)]
    assert proved["free"].magnitude == np.inf
    seen = ranges_of(graph, {"x": rows(scale=1e4), "n": np.arange(-3, 3) * 10**12}).tensors
    for name, stats in seen.items():
        assert proved[name].low <= stats.minimum and stats.maximum <= proved[name].high, name


@pytest.mark.parametrize("test", ["Less", "LessOrEqual", "Greater", "GreaterOrEqual"])
@pytest.mark.parametrize("operands", ["m, three", "three, m"])
@pytest.mark.parametrize("branches", ["m, three", "three, m"])
def test_a_wheres_condition_narrows_the_bounds_of_an_index(test, operands, branches):
    graph = graph_of(
        f"(int64[N] n) => (int64[N] y) {{ m = Mod(n, seven) c = {test}({operands}) y = Where(c, {branches}) }}",
        three=np.array(3),
        seven=np.array(7),
    )
    seen = ranges_of(graph, {"n": np.arange(7)}).tensors["y"]
    assert Bounds(graph).of(graph.outputs[0]) == (seen.minimum, seen.maximum)


@pytest.mark.parametrize("size", [1000, 2**16, 2**16 + 1, 2**19 + 6])
def test_the_histogram_counts_each_exponent(size):
    generator = np.random.default_rng(0)
    values = np.float32(generator.standard_normal(size) * 2.0 ** generator.integers(-90, 90, size))
    values[::7] = 0
    exponents, counts = np.unique(np.frexp(values[values != 0])[1] - 1, return_counts=True)
    assert Stats.of(values).histogram() == dict(zip(exponents, counts, strict=True))
