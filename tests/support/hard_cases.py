"""Graphs that break converters."""

from typing import NamedTuple

import numpy as np

from graphs import error, model_of, rows, run_truly, weights

ROW = "(float[N,32] x) => (float[N,32] y)"


class Case(NamedTuple):
    text: str
    constants: dict
    calibration: dict
    unseen: dict
    # What the author meant, where the model's own Casts say otherwise.
    meant: str | None = None

    @property
    def options(self):
        """What the user has to say: that a wrap is a bug."""
        return {"widen": ["Cast_n"]} if "Cast<to=6>(ids)" in self.text else {}


def plain(body, scale=1.0, meant=None, **constants):
    return Case(
        f"{ROW} {{ {body} }}",
        constants,
        {"x": rows(1, scale)},
        {"x": rows(2, scale)},
        meant and f"{ROW} {{ {meant} }}",
    )


def with_extra(signature, body, name, seen, unseen, **constants):
    return Case(
        f"{signature} {{ {body} }}",
        constants,
        {"x": rows(1), name: seen},
        {"x": rows(2), name: unseen},
    )


def keep_first(counts):
    return (np.arange(32) < np.array(counts)[:, None]).astype(np.float32)


def last_row_huge(seed):
    values = rows(seed, shape=(200, 32))
    values[-1] *= 1000
    return {"x": values}


AXES = np.array([1])
EMPTY = np.zeros((0, 32), np.float32)
IDS = "(int64[N] ids) => (float[N,32] y) {{ n = Cast<to={0}>(ids) size = Constant<value={1} {{29}}>() b = Mod(n, size) e = Gather(E, b) y = MatMul(e, W) }}"
JOINED = "(float[N,32] x, float[P,32] past) => (float[M,32] y, float[M,32] z) {{ a = Concat<axis=0>(past, x) h = MatMul(a, W) l = Cast<to={}>(h) y = Cast<to=1>(l) z = Add(y, a) }}"

CASES = {
    "squares overflow into quiet zeros": plain(
        "h = MatMul(x, W) s = Mul(h, h) m = ReduceMean(s, axes) r = Sqrt(m) n = Div(h, r) y = MatMul(n, V)",
        W=weights(scale=300),
        axes=AXES,
    ),
    "residual beyond the format": plain(
        "h = MatMul(x, W) r = Add(h, x) n = LayerNormalization(r, g) y = MatMul(n, V)",
        scale=100,
        W=weights(scale=800),
        g=np.ones(32, np.float32),
    ),
    "the author's Cast overflows": plain(
        "a = Abs(x) h = Cast<to=10>(a) r = Sqrt(h) w = Cast<to=1>(r) y = MatMul(w, W)",
        scale=1e5,
        meant="a = Abs(x) w = Sqrt(a) y = MatMul(w, W)",
    ),
    "zero times a mask constant": with_extra(
        "(float[N,32] x, float[N,32] keep) => (float[N,32] y)",
        "s = MatMul(x, W) off = Sub(one, keep) bias = Mul(off, big) t = Add(s, bias) y = Softmax(t)",
        "keep",
        keep_first([1, 5, 9, 20, 31, 32]),
        keep_first([0, 2, 7, 16, 30, 32]),
        one=np.float32(1),
        big=np.float32(-1e12),
    ),
    "an epsilon and an unseen zero row": plain(
        "h = MatMul(x, W) n = ReduceL2(h, axes) d = Max(n, eps) y = Div(h, d)",
        axes=AXES,
        eps=np.float32(1e-12),
    )._replace(unseen={"x": rows(2) * np.float32([[0], [1], [1], [1], [1], [1]])}),
    "weights below the subnormals": plain(
        "h = MatMul(x, W) y = Mul(h, k)", W=weights(scale=1e-7), k=np.float32(1e8)
    ),
    "a length through floats": with_extra(
        "(float[N,32] x, int64[N] n) => (float[N,32] y, int64[N] frames)",
        "y = MatMul(x, W) f = Cast<to=1>(n) h = Div(f, two) c = Ceil(h) frames = Cast<to=7>(c)",
        "n",
        np.arange(11, 71, 10),
        np.arange(4097, 8297, 700),
        two=np.float32(2),
    ),
    "angles at late positions": with_extra(
        "(float[N,32] x, int64[N,1] pos) => (float[N,32] y)",
        "p = Cast<to=1>(pos) a = Mul(p, freq) s = Sin(a) q = MatMul(x, W) y = Mul(q, s)",
        "pos",
        np.arange(6)[:, None],
        np.arange(2001, 8001, 1000)[:, None],
        freq=np.geomspace(1, 1e-4, 32, dtype=np.float32),
    ),
    "a variance that cancels": plain(
        "m = ReduceMean(x, axes) s = Mul(x, x) e = ReduceMean(s, axes) mm = Mul(m, m) v = Sub(e, mm)"
        " r = Sqrt(v) c = Sub(x, m) n = Div(c, r) y = MatMul(n, W)",
        axes=AXES,
    )._replace(calibration={"x": 15 + rows(1, 0.1)}, unseen={"x": 15 + rows(2, 0.1)}),
    "an outlier in the last sample": plain("h = MatMul(x, W) s = Mul(h, h) y = Sqrt(s)")._replace(
        calibration=last_row_huge(1), unseen=last_row_huge(2)
    ),
    "an overflow inside a branch": plain(
        "top = ReduceMax<keepdims=0>(x) c = Greater(top, zero)"
        " y = If(c) <then_branch = t () => (float[N,32] a) { h = MatMul(x, W) s = Mul(h, h) a = Sqrt(s) },"
        " else_branch = e () => (float[N,32] b) { b = Neg(x) }>",
        W=weights(scale=200),
        zero=np.float32(0),
    ),
    "one constant as scales and as data": Case(
        '(float[N,4,2,2] x) => (float[N,4,4,4] y) { c = Conv(x, K) r = Resize(c, "", k) y = Mul(r, k) }',
        {"K": weights(shape=(4, 4, 1, 1)), "k": np.float32([1, 1, 2, 2])},
        {"x": rows(1, shape=(6, 4, 2, 2))},
        {"x": rows(2, shape=(6, 4, 2, 2))},
    ),
    "a Cast makes an output, and an input is empty": Case(
        JOINED.format(10),
        {},
        {"x": rows(1), "past": EMPTY},
        {"x": rows(2), "past": EMPTY},
        JOINED.format(1),
    ),
    "ids wrap in INT32": Case(
        IDS.format(6, "int32"),
        {"E": weights(3, 8, (29, 32))},
        {"ids": 2**33 + 977 * np.arange(6)},
        {"ids": 2**39 + 131 * np.arange(6)},
        IDS.format(7, "int64"),
    ),
}


def assert_right_on_unseen_data(case, converted, limit):
    expected = run_truly(model_of(case.meant or case.text, **case.constants), case.unseen)
    for wanted, got in zip(expected, run_truly(converted, case.unseen), strict=True):
        assert got.dtype == wanted.dtype
        if wanted.dtype.kind == "i":
            np.testing.assert_array_equal(got, wanted)
        else:
            assert error(wanted, got) < limit
