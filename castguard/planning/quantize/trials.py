"""Try pairs on samples that did not set their scales.

Each sample runs with the scales from the other half of the calibration data. So all of them count,
and the model that ships can still be calibrated on both halves.
"""

import math
from collections.abc import Hashable, Sequence
from dataclasses import replace

import numpy as np
import onnx_graphsurgeon as gs

from castguard.base.dtypes import Array
from castguard.base.formats.plan import Plan
from castguard.graph import edit
from castguard.planning.quantize.calibrated import CalibratedGraph
from castguard.planning.quantize.placement import Methods
from castguard.planning.search.segments import Segments, digest_of
from castguard.runtime.batching import Batching, Feed, Run
from castguard.runtime.kernels import Values
from castguard.runtime.simulate.simulator import Simulator
from castguard.transforms.fp32_graph import Fp32Graph
from castguard.transforms.qdq import insert_pairs
from castguard.verify.evaluator import Evaluation, default_limits


class HeldOutTrials:
    """Runs the FP32 graph with the pairs of some sites. FP16's rounding is small beside theirs."""

    def __init__(self, calibrated: CalibratedGraph, scheme: str) -> None:
        self._calibrated, self._scheme = calibrated, scheme
        fp32, evaluator = calibrated.fp32, calibrated.evaluator
        # A session with pairs has weights of its own, so few are kept.
        self._segments = [Segments(fp32, Simulator(), _with_pairs, 2) for _ in calibrated.folds]
        self._comparator = evaluator.comparator_with(default_limits("fp16", is_quantized=True))
        data, *self._steps = evaluator.reference.tuning_sets
        self._data = replace(data, batching=Batching())
        self.found: dict[Hashable, Evaluation] = {}

    def run(self, methods: Methods, samples: Sequence[int] = ()) -> Evaluation:
        """Judge these sites' pairs on some calibration samples, or else on all the data."""
        calibrated, runs = self._calibrated, dict[int, Run]()

        def run(feed: Feed) -> Values:
            # A metric's own data, and a stream's steps, are in no fold.
            if (fold := calibrated.fold_of.get(digest_of(feed), 0)) not in runs:
                specs = calibrated.specs(self._scheme, fold, methods)
                runs[fold] = self._segments[fold].runner(calibrated.plan.with_pairs(specs))
            return runs[fold](feed)

        if (key := (frozenset(methods.items()), *samples)) not in self.found:
            evaluator, graph = calibrated.evaluator, calibrated.fp32.graph
            evaluator.progress(f"trying pairs on held-out samples, trial {len(self.found) + 1}")
            sets = [self._data.subset(samples)] if samples else [self._data, *self._steps]
            self.found[key] = evaluator.evaluate(graph, sets, None, self._comparator, run)
        return self.found[key]

    def noise(self, methods: Methods, samples: Sequence[int] = ()) -> float:
        """Return a measure of the error that, unlike a count, grows smoothly with it."""
        if not (verdicts := self.run(methods, samples).verdicts):
            return math.inf
        # Nor can a criterion such as top-k, or a user's metric, rank small errors.
        if any(each.measured or each.task == "metric" for each in verdicts[0].outputs):
            return verdicts[0].error
        return math.sqrt(np.square(verdicts[0].sample_ratios).mean())

    def sample_noises(self, methods: Methods) -> Array:
        """Return the noise on each calibration sample."""
        verdicts = self.run(methods).verdicts
        return np.array(verdicts[0].sample_ratios if verdicts else [0] * len(self._data.indices))


def _with_pairs(part: Fp32Graph, plan: Plan) -> gs.Graph:
    insert_pairs(graph := edit.clone(part.graph), plan.quantized, "folded")
    return graph
