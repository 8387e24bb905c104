"""What one run keeps for its later steps, and when it gives that back."""

import weakref

import numpy as np
import pytest

from castguard.graph.weights import Weight
from castguard.runtime import kernels
from castguard.runtime.session import Stepper
from castguard.runtime.worker import SharedWorker
from graphs import graph_of, rows


def test_a_shared_worker_stays_only_once_it_is_needed_again():
    worker = SharedWorker("os")
    first, second, third = (worker.call("getpid") for _ in range(3))
    assert first != second == third


@pytest.mark.parametrize("exponent", [0, -3])
def test_an_fp16_copy_stays_in_memory_as_long_as_its_source(exponent):
    source = Weight(np.dtype("float32"), (4,), lambda: np.full(4, 8, np.float32))
    narrow = (source.scaled(exponent) if exponent else source).astype(np.dtype("float16"))
    held = source.read()
    copy = weakref.ref(narrow.read())
    assert copy().tolist() == [2 ** (3 + exponent)] * 4
    del held
    assert copy() is None


def test_graphs_share_kernels_within_a_run_unless_their_opsets_differ(monkeypatch):
    opened, open_session = [], kernels.open_session
    monkeypatch.setattr(
        kernels, "open_session", lambda *a, **k: opened.append(a) or open_session(*a, **k)
    )
    text = "(float[2,3,4] x) => (float[2,3,4] y) { y = Softmax<axis=1>(x) }"
    feed = {"x": rows(shape=(2, 3, 4))}
    with kernels.sharing_kernels():
        old, new, _ = (Stepper(graph_of(text, opset=n)).run(feed)["y"] for n in (11, 13, 13))
        assert len(opened) == 2
    # Before opset 13, a Softmax took all the axes from its own on as one.
    assert np.allclose(old.sum((1, 2)), 1) and np.allclose(new.sum(1), 1)
