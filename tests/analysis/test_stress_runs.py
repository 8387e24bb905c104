"""The stress test's runs of the FP32 model."""

import numpy as np

from castguard.analysis.stress.gauge import Gauge
from graphs import graph_of, rows


def test_a_run_keeps_every_output():
    graph = graph_of(
        """(float[N,4] x) => (float[N,4] y, int64[N,1] label, bool[N,4] nan, seq(float) parts) {
        y = Neg(x) label = ArgMax<axis=1>(x) nan = IsNaN(x) parts = SequenceConstruct(x, y) }"""
    )
    x = rows(shape=(2, 4))
    outputs = Gauge(graph, np.inf).read({"x": x}).outputs
    assert list(outputs) == ["y", "label", "nan", "parts"]
    np.testing.assert_array_equal(outputs["label"][:, 0], x.argmax(1))
    np.testing.assert_array_equal(outputs["parts"], [x, -x])
