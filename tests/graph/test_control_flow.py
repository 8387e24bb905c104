from castguard.graph.walk import loop_of, value_sources
from graphs import graph_of

LOOP = """(int64 n, bool go, float[2] x) => (float[2] last, float[N,2] all) {
    last, all = Loop(n, go, x) <body = b (int64 i, bool c, float[2] s)
    => (bool more, float[2] t, float[2] row) { more = Not(c) t = Neg(s) row = Abs(s) }> }"""
SCAN = """(float[2] x, float[N,2] xs) => (float[2] last, float[N,2] all) {
    last, all = Scan<num_scan_inputs=1, body = b (float[2] s, float[2] e)
    => (float[2] t, float[2] row) { t = Add(s, e) row = Abs(s) }>(x, xs) }"""


def names(tensors):
    return [tensor.name for tensor in tensors]


def test_a_loop_and_a_scan_have_the_same_roles():
    loop, scan = (loop_of(graph_of(text).nodes[0]) for text in (LOOP, SCAN))
    for view in (loop, scan):
        roles = view.initial, view.state_in, view.state_out, view.collected
        assert list(map(names, roles)) == [["x"], ["s"], ["t"], ["row"]]
        sources = {t.name: names(found) for t, found in value_sources(view.node).items()}
        assert (sources["s"], sources["last"], sources["all"]) == (["x", "t"], ["t"], ["row"])
    assert (names(loop.controls), loop.elements) == (["n", "go", "more"], [])
    assert (scan.controls, names(scan.elements)) == ([], ["e"])
