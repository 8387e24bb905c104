"""Graphs that are right on their calibration data in plain FP16, and wrong on an ordinary input."""

import numpy as np

from castguard.graph.canonicalize import canonicalize
from castguard.graph.protobuf import import_model
from castguard.runtime.session import Session
from castguard.runtime.simulate.rounding_model import simulated
from graphs import rows, weights
from hard_cases import Case

F = np.float32
ONE, AXIS_1, AXIS_2, LAST = F(1), np.array([1]), np.array([2]), np.array([-1])


def run_simulated(model, feed):
    """Each FP16 tensor is rounded. NumPy would add up the long sums in FP16 as well, and slowly."""
    return list(Session(simulated(canonicalize(import_model(model)))).run(feed).values())


def clips(levels, shape=(1, 512), seed=1):
    noise = rows(seed, shape=(len(levels), *shape))
    return {"x": noise * F(levels).reshape(-1, *[1] * len(shape))}


SPEECH = np.geomspace(0.1, 0.003, 6)
_PHASES = np.outer(np.arange(1, 17), np.arange(32)) * np.pi / 16
COSINES, SINES = (F(wave(_PHASES) * np.hanning(32)) for wave in (np.cos, np.sin))
BANK = F(np.maximum(1 - abs(np.arange(16)[:, None] - 2 * np.arange(8)) / 2, 0))


def spectrum_by_conv(ending, pause=3e-5, **constants):
    text = f"""(float[N,1,T] x) => (float[N,16,U] y) {{
        re = Conv<strides=[16]>(x, C) im = Conv<strides=[16]>(x, S) a = Mul(re, re) b = Mul(im, im) p = Add(a, b)
        {ending} y = Conv(l, K) }}"""
    constants |= {"C": COSINES[:, None], "S": SINES[:, None], "K": weights(shape=(16, 16, 1))}
    return Case(text, constants, clips(SPEECH), clips([pause] * 2, seed=2))


def spectrum_by_matmul(ending, width=16, pause=3e-5, **constants):
    text = f"""(float[N,T,32] x) => (float[N,T,8] y) {{
        re = MatMul(x, C) im = MatMul(x, S) a = Pow(re, two) b = Pow(im, two) p = Add(a, b) {ending} y = MatMul(l, K) }}"""
    constants |= {"C": COSINES.T, "S": SINES.T, "K": weights(shape=(width, 8)), "two": F(2)}
    return Case(text, constants, clips(SPEECH, (12, 32)), clips([pause] * 2, (12, 32), 2))


def longer(signature, body, short, long, offset=0.3, scale=1.0, **constants):
    feeds = (
        {"x": F(offset) + rows(seed, scale, shape)} for seed, shape in enumerate((short, long))
    )
    return Case(f"{signature} {{ {body} }}", constants, *feeds)


def disparity(body, farthest, **constants):
    def feed(seed, least):
        return {"x": F(np.linspace(least, 4, 12))[:, None] + rows(seed, shape=(12, 32))}

    constants["M"] = np.full((32, 8), 1 / 32, F)
    text = f"(float[N,32] x) => (float[N,8] y) {{ h = MatMul(x, M) {body} }}"
    return Case(text, constants, feed(1, 0), feed(2, farthest))


def boxes(result, body, seen=90, unseen=320, **constants):
    def feed(seed, largest):
        return {"x": F(np.random.default_rng(seed).uniform(10, largest, (1, 12, 2)))}

    text = f"""(float[1,N,2] x) => ({result} y) {{
        size = MatMul(x, I) w, h = Split<axis=2, num_outputs=2>(size) area = Mul(w, h) {body} }}"""
    return Case(text, constants | {"I": np.eye(2, dtype=F)}, feed(1, seen), feed(2, unseen))


def padded(mask, body, encode=lambda keep: keep, **constants):
    def feed(seed, first):
        keep = np.arange(8) < np.array([[first], [4], [6], [8]])
        return {"x": rows(seed, shape=(4, 8, 32)), "m": encode(keep)}

    text = f"(float[N,T,32] x, {mask} m) => (float[N,32] y) {{ h = MatMul(x, W) {body} }}"
    return Case(text, constants | {"t": AXIS_1, "c": AXIS_2}, feed(1, 2), feed(2, 0))


def narrow_ends(signature, body, feed, **constants):
    return Case(f"{signature} {{ {body} }}", constants, feed, feed)


_FEATURES = "a = MatMul(x, Q) b = MatMul(x, K) v = MatMul(x, U) c = Elu(a) d = Elu(b) q = Add(c, one) k = Add(d, one)"
_PROJECTIONS = {name: weights(seed, shape=(16, 16)) for seed, name in enumerate("QKU")} | {
    "one": ONE
}
_MAX_POOL = (
    "u = Unsqueeze(m, c) k = Where(u, h, low) p = ReduceMax<keepdims=0>(k, t) a = MatMul(p, V)"
)
_NETWORK = "h = MatMul(f, W) r = Relu(h) o = MatMul(r, V)"

CASES = {
    "a log spectrum with a floor": spectrum_by_conv("c = Max(p, floor) l = Log(c)", floor=F(1e-10)),
    "decibels with an epsilon": spectrum_by_conv(
        "c = Add(p, eps) n = Log(c) l = Mul(n, k)", 1e-5, eps=F(1e-12), k=F(4.34)
    ),
    "the log of a magnitude": spectrum_by_conv(
        "r = Sqrt(p) c = Clip(r, floor) l = Log(c)", floor=F(1e-5)
    ),
    "a log spectrum without a floor": spectrum_by_matmul("l = Log(p)"),
    "a compressed spectrum": spectrum_by_matmul("l = Pow(p, root)", root=F(0.15)),
    "a log mel spectrum": spectrum_by_matmul(
        "m = MatMul(p, bank) c = Max(m, floor) l = Log(c)", 8, bank=BANK, floor=F(1e-10)
    ),
    "a spectrum over its own sum": spectrum_by_matmul(
        "s = ReduceSum(p, last) l = Div(p, s)", last=LAST
    ),
    "linear attention": longer(
        "(float[1,T,16] x) => (float[1,T,16] y)",
        f"{_FEATURES} t = Transpose<perm=[0,2,1]>(k) kv = MatMul(t, v) top = MatMul(q, kv)"
        " ks = ReduceSum(t, axes) sum = MatMul(q, ks) safe = Add(sum, eps) y = Div(top, safe)",
        (1, 256, 16),
        (1, 4096, 16),
        **_PROJECTIONS,
        axes=AXIS_2,
        eps=F(1e-6),
    ),
    "linear attention without a batch": longer(
        "(float[T,16] x) => (float[T,16] y)",
        f"{_FEATURES} kv = Gemm<transA=1>(k, v) top = MatMul(q, kv) y = LayerNormalization(top, g)",
        (40, 16),
        (4000, 16),
        offset=1,
        **_PROJECTIONS,
        g=np.ones(16, F),
    ),
    "the Gram matrix of an image": longer(
        "(float[N,4,H,L] x) => (float[N,4,4] y)",
        "c = Conv(x, K) f = Reshape(c, flat) t = Transpose<perm=[0,2,1]>(f) g = MatMul(f, t)"
        " n = ReduceL2(g, last) y = Div(g, n)",
        (2, 4, 16, 16),
        (1, 4, 256, 256),
        scale=3,
        K=weights(shape=(4, 4, 1, 1)),
        flat=np.array([0, 4, -1]),
        last=LAST,
    ),
    "a sum over time before a layer": longer(
        "(float[N,T,32] x) => (float[N,32] y)",
        "h = MatMul(x, W) r = Abs(h) s = ReduceSum<keepdims=0>(r, t) y = MatMul(s, V)",
        (3, 20, 32),
        (1, 4096, 32),
        scale=30,
        t=AXIS_1,
    ),
    "depth over a softplus": disparity("d = Softplus(h) y = Div(k, d)", -6, k=F(400)),
    "depth over a sigmoid": disparity("d = Sigmoid(h) y = Reciprocal(d)", -14),
    "depth as an exponential": disparity("n = Neg(h) e = Exp(n) y = Mul(e, k)", -8, k=F(80)),
    "depth that a layer reads": disparity(
        "d = Softplus(h) z = Div(k, d) y = MatMul(z, P)", -6, k=F(400), P=abs(weights(shape=(8, 8)))
    ),
    "the overlap of boxes": boxes(
        "float[1,N,N]",
        "u = Transpose<perm=[0,2,1]>(w) v = Transpose<perm=[0,2,1]>(h) iw = Min(w, u) ih = Min(h, v) common = Mul(iw, ih)"
        " other = Mul(u, v) both = Add(area, other) union = Sub(both, common) safe = Add(union, eps) y = Div(common, safe)",
        eps=F(1e-7),
    ),
    "a level from a box's area": boxes("float[1,N,1]", "s = Sqrt(area) y = Log(s)"),
    "areas that a layer reads": boxes(
        "float[1,N,8]", "y = MatMul(area, P)", P=weights(scale=1e-3, shape=(1, 8))
    ),
    "the area of boxes in whole pixels": Case(
        "(int16[N,2] x) => (float[N,1] y) { f = Cast<to=1>(x) size = MatMul(f, I) w, h = Split<axis=1, num_outputs=2>(size)"
        " area = Mul(w, h) s = Sqrt(area) y = MatMul(s, P) }",
        {"I": np.eye(2, dtype=F), "P": F([[0.5]])},
        {"x": np.int16([[90, 80], [20, 45]])},
        {"x": np.int16([[300, 310]])},
    ),
    "volumes": boxes("float[1,N,1]", "v = Mul(area, w) y = Pow(v, third)", 20, 75, third=F(1 / 3)),
    "a max pool of only padding": padded("bool[N,T]", f"{_MAX_POOL} y = Tanh(a)", low=F(-1e9)),
    "a max pool with a modest constant": padded(
        "bool[N,T]", f"{_MAX_POOL} y = Identity(a)", low=F(-5e4)
    ),
    "a max pool before a norm": padded(
        "bool[N,T]", f"{_MAX_POOL} y = LayerNormalization(a, g)", low=F(-1e9), g=np.ones(32, F)
    ),
    "a max pool whose mask marks the padding": padded(
        "float[N,T]",
        "u = Unsqueeze(m, c) b = Mul(u, low) k = Add(h, b) p = ReduceMax<keepdims=0>(k, t) a = MatMul(p, V) y = Sigmoid(a)",
        lambda keep: F(~keep),
        low=F(-1e30),
    ),
    "a max pool over given lengths": padded(
        "int64[N]",
        "n = Unsqueeze(m, t) keep = Less(places, n) u = Unsqueeze(keep, c) k = Where(u, h, low)"
        " p = ReduceMax<keepdims=0>(k, t) a = MatMul(p, V) y = Tanh(a)",
        lambda keep: keep.sum(1),
        low=F(-1e9),
        places=np.arange(8),
    ),
    "a mean pool of only padding": padded(
        "int64[N,T]",
        "f = Cast<to=1>(m) u = Unsqueeze(f, c) k = Mul(h, u) s = ReduceSum<keepdims=0>(k, t)"
        " n = ReduceSum<keepdims=0>(u, t) d = Max(n, eps) p = Div(s, d) y = MatMul(p, V)",
        lambda keep: keep.astype(np.int64),
        eps=F(1e-9),
    ),
    "FP16 at both ends": narrow_ends(
        "(float[N,32] x) => (float[N,32] y)",
        f"low = Cast<to=10>(x) f = Cast<to=1>(low) {_NETWORK} out = Cast<to=10>(o) y = Cast<to=1>(out)",
        {"x": rows()},
    ),
    "an FP16 interface": narrow_ends(
        "(float16[N,32] x) => (float16[N,32] y)",
        f"t = Identity(x) f = Cast<to=1>(t) {_NETWORK} y = Cast<to=10>(o)",
        {"x": rows().astype(np.float16)},
    ),
    "FP16 tables": narrow_ends(
        "(int64[N] i) => (float16[N,32] y)",
        f"a = Gather(E, i) b = Gather(P, i) e = Add(a, b) f = Cast<to=1>(e) {_NETWORK} y = Cast<to=10>(o)",
        {"i": np.arange(6)},
        E=rows(3).astype(np.float16),
        P=rows(4).astype(np.float16),
    ),
}
