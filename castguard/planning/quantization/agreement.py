"""Top-1 agreement with the reference, the figure by which quantized classifiers are judged."""

from collections import defaultdict

import numpy as np
import onnx_graphsurgeon as gs

from castguard.base import dtypes
from castguard.targets.backend import Backend
from castguard.verify.criteria import TopK
from castguard.verify.eval_set import EvalSet


def top1_agreement(graph: gs.Graph, backend: Backend, eval_set: EvalSet) -> dict[str, float]:
    """For each float output of shape [rows, scores]."""
    names = [t.name for t in graph.outputs if t.dtype in dtypes.FLOATS and len(t.shape or ()) == 2]
    if not names:
        return {}
    criterion, figures = TopK(1), defaultdict(list)
    with backend.load(graph, eval_set.feeds()) as loaded:
        assert loaded.run is not None
        results = eval_set.batching.run_each(loaded.run, eval_set.feeds())
        for index, outputs in zip(eval_set.indices, results, strict=True):
            expected = eval_set.expected.get(index)
            for name in names:
                old, new = (np.asarray(side[name], np.float64) for side in (expected, outputs))
                if old.shape[-1] > 1:
                    figures[name].append(
                        criterion.measure(old, new) if old.shape == new.shape else 0.0
                    )
    return {name: criterion.combine(each) for name, each in figures.items()}
