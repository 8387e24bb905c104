"""Widening a graph's floats reaches the types that attributes and containers state."""

import numpy as np
import pytest

from castguard.graph import edit, retype
from castguard.graph.canonicalize import validate
from castguard.runtime.session import Session
from graphs import graph_of

BODIES = {
    "sequence": "e = SequenceEmpty<dtype=10>() s = SequenceInsert(e, x) y = ConcatFromSequence<axis=0>(s)",
    "fill": "n = Shape(x) z = ConstantOfShape<value=float16[1] {0}>(n) y = Add(x, z)",
    "attribute": "i = EyeLike<dtype=10, k=5>(x) y = Add(x, i)",
}


@pytest.mark.parametrize("body", BODIES)
def test_widening_a_copy_makes_it_all_fp32_and_leaves_the_original(body):
    graph = graph_of(f"(float16[2,2] x) => (float16[2,2] y) {{ {BODIES[body]} }}")
    retype.widen_floats(wide := edit.clone(graph))
    validate(wide, with_declared_types=True)
    validate(graph, with_declared_types=True)
    x = np.full((2, 2), 1e6, np.float32)
    np.testing.assert_array_equal(Session(wide).run({"x": x})["y"], x)
