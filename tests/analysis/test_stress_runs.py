"""The stress test's runs of the FP32 model."""

import numpy as np

from castguard.analysis.ranges import RangeObserver
from graphs import graph_of, rows


def test_a_run_keeps_every_output():
    graph = graph_of(
        """(float[N,4] x) => (float[N,4] y, int64[N,1] label, bool[N,4] nan, seq(float) parts) {
        y = Neg(x) label = ArgMax<axis=1>(x) nan = IsNaN(x) parts = SequenceConstruct(x, y) }"""
    )
    x = rows(shape=(2, 4))
    outputs = RangeObserver(graph).run_min_max({"x": x}, np.inf).outputs
    assert list(outputs) == ["y", "label", "nan", "parts"]
    np.testing.assert_array_equal(outputs["label"][:, 0], x.argmax(1))
    np.testing.assert_array_equal(outputs["parts"], [x, -x])


def test_a_min_max_run_agrees_with_the_full_statistics():
    text = """(float[N,4] x) => (float[N,1] y) {
        p = MatMul(x, W) c = CumSum(p, one) [sum] y = ReduceSum(c, axes) }"""
    graph = graph_of(text, W=rows(shape=(4, 6)), one=np.int64(1), axes=np.array([1]))
    observer, feed = RangeObserver(graph), {"x": rows(shape=(3, 4))}
    reading = observer.run_min_max(feed, np.inf)
    observer.run(feed)
    ranges = observer.close()
    assert reading.extremes == {n: (s.minimum, s.maximum) for n, s in ranges.tensors.items()}
    assert reading.flops == ranges.flops and ranges.flops.total() == 2 * 3 * 4 * 6
    assert reading.terms.items() >= ranges.reduced_length.items() >= {("sum", 6)}


def test_a_min_max_run_stops_at_its_limit_of_work():
    observer = RangeObserver(graph_of("(float[N,4] x) => (float[N,4] y) { y = Neg(x) }"))
    reading = observer.run_min_max({"x": rows(shape=(2, 4))}, most_work=1)
    assert "far more work" in reading.failure and not reading.outputs
