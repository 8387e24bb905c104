"""The comparator's verdict on given outputs."""

import copy
import tempfile
from pathlib import Path

import numpy as np

from castguard.base.options import Options
from castguard.runtime.session import Session
from castguard.verify.compare import Comparator
from castguard.verify.eval_set import DiskCache, EvalSet


def verdict_on(graph, pairs, feeds=None, limits=None, **options):
    """`pairs` has the reference's and the candidate's outputs for each sample."""
    feeds = feeds or [{}] * len(pairs)
    with tempfile.TemporaryDirectory() as folder:
        expected = DiskCache(Path(folder))
        for index, (outputs, _) in enumerate(pairs):
            expected.put(index, outputs)
        data = EvalSet(
            "sample", range(len(pairs)), lambda chosen: [feeds[i] for i in chosen], expected
        )
        comparator = Comparator(graph, Options(**options), limits)
        comparator.learn_outputs(graph, [data])
        return comparator.compare_outputs(data, [outputs for _, outputs in pairs])


def judged(graph, feeds, damage, **options):
    """The verdict on the graph's own outputs, after `damage` has changed a copy of them."""
    pairs = [(each, damage(copy.deepcopy(each))) for each in map(Session(graph).run, feeds)]
    return verdict_on(graph, pairs, feeds, **options)


def rounded(outputs):
    return {
        name: values.astype(np.float16).astype(np.float32) if values.dtype == np.float32 else values
        for name, values in outputs.items()
    }


def changed(name, where, change):
    def damage(outputs):
        outputs[name][where] = change(outputs[name][where])
        return outputs

    return damage


def times(factor, name="y", where=...):
    return changed(name, where, lambda values: values * factor)
