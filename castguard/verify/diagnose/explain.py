"""Explain a candidate's verdict: the faults, the probes, and a reproducer on request."""

import math
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from functools import partial

import numpy as np
import onnx_graphsurgeon as gs

from castguard.base import dtypes
from castguard.base.errors import InputError
from castguard.base.formats.audit import Fault
from castguard.base.formats.probes import Probes
from castguard.base.formats.report import Check
from castguard.base.text import error_text, one_line
from castguard.data.fit import fits, shape_text
from castguard.graph import walk
from castguard.verify.compare import Comparator
from castguard.verify.criteria import MaxError
from castguard.verify.diagnose.comparison import fault_at
from castguard.verify.diagnose.diagnosis import Diagnosis
from castguard.verify.diagnose.localize import (
    Cut,
    FailingSample,
    FaultLocalizer,
    crashing_sample,
    failing_samples,
    smallest_failing,
)
from castguard.verify.diagnose.lockstep import Lockstep
from castguard.verify.diagnose.probes import Prober, probe_warnings
from castguard.verify.evaluator import COMPUTING_IN_INTEGERS, Evaluator

_FEW_PAIRED = 0.5


class Explanation:
    """What the diagnosis and the probes found in a candidate. The simulator's check comes first."""

    def __init__(self, graph: gs.Graph, evaluator: Evaluator, checks: Sequence[Check]) -> None:
        self._graph, self._evaluator, self._checks = graph, evaluator, checks
        self._reference = evaluator.reference
        # The sample that shows the most.
        self._sample = FailingSample(self._reference.eval_sets[0], 0)
        # The relative error from which a tensor counts as wrong.
        self.threshold = _threshold(evaluator.comparator_for(graph), checks)
        self.paired_tensors = self.total_tensors = 0
        self.faults: list[Fault] = []
        self.probes: Probes | None = None
        self.warnings: list[str] = []
        self.reproducer: Callable[[], Cut | None] = lambda: None

    def add_faults(self, blames_drift: bool = True) -> None:
        """Find the nodes at fault. Without `blames_drift`, an output may fail with none."""
        try:
            self._localize(blames_drift)
        except (InputError, OSError):
            raise
        except Exception as error:  # The verdict stands without its explanation.
            reason = f"{type(error).__name__}: {one_line(error)}"
            self.warnings.append(f"The search for the node at fault failed: {reason}")

    def _localize(self, blames_drift: bool) -> None:
        graph, evaluator, sets = self._graph, self._evaluator, self._reference.eval_sets
        lockstep = Lockstep(self._reference.graph, graph, evaluator.simulator)
        made = [t.name for node in walk.all_nodes(graph) for t in node.outputs if t.name]
        paired = sum(name in lockstep.pairing.tensors for name in made)
        self.paired_tensors, self.total_tensors = paired, len(made)
        if self._checks[0].status == "ran":
            # The simulator remembers these verdicts.
            worst, others = failing_samples(sets, evaluator.evaluate(graph).verdicts)
        else:
            worst, others = [crashing_sample(evaluator.simulator, graph, sets)], []
        diagnosis = Diagnosis(lockstep, self.threshold)
        localizer = FaultLocalizer(self._reference, diagnosis, blames_drift)
        findings = localizer.localize(worst, others, evaluator.progress)
        self.faults, self._sample = [finding.row() for finding in findings], worst[0]
        culprit = next((fault for fault in self.faults if fault.role == "cause"), None)
        if self._checks[0].is_failure and (at_the_ends := list(self._interface_faults(culprit))):
            # The node that was named only follows from these.
            rest = self.faults[culprit is not None :]
            self.faults = at_the_ends + [fault for fault in rest if fault.role != "follower"]
        elif culprit is not None:
            self._sample = findings[0].sample
            self.reproducer = partial(smallest_failing, findings[0], diagnosis)
            if paired < _FEW_PAIRED * len(made):
                self.warnings.append(
                    f"Only {paired:,} of the candidate's {len(made):,} tensors were found in the "
                    "reference. The fault may lie a little before the node that is named."
                )
            if any(node.op.startswith(COMPUTING_IN_INTEGERS) for node in walk.all_nodes(graph)):
                self.warnings.append(
                    "Integer tensors are not compared, so the fault may lie in any integer node or "
                    "QuantizeLinear before the one that is named. The Q/DQ form shows which."
                )
        elif self._checks[0].is_failure and blames_drift:
            self.warnings.append(
                f"No node went wrong when {self._sample.name} ran alone. Its rows may depend on "
                "others that ran with it; --batch-size says how many belong together."
            )

    def _interface_faults(self, culprit: Fault | None) -> Iterator[Fault]:
        """Yield the faults of inputs and outputs, which no comparison of nodes can show."""
        feed, has_run = self._sample.feed, self._checks[0].status == "ran"
        fault = partial(fault_at, sample=self._sample.name)
        for tensor in self._graph.inputs:
            if not isinstance(values := feed.get(tensor.name), np.ndarray):
                continue
            if not has_run and tensor.shape is not None and not fits(values.shape, tensor.shape):
                detail = (
                    f"The candidate takes {tensor.name!r} with shape {shape_text(tensor.shape)}, "
                    f"and the reference is fed {list(values.shape)}."
                )
                advice = "Export both models with the same input shapes."
                yield fault(tensor, "crash", detail, advice)
            # The node that reads cut-off fractions would get the blame.
            is_blamed = any(not culprit or culprit.node == node.name for node in tensor.outputs)
            is_cut = dtypes.is_integer(tensor.dtype) and values.dtype in dtypes.FLOATS
            if has_run and is_blamed and is_cut and (values != np.rint(values)).any():
                detail = (
                    f"The input {tensor.name!r} is {dtypes.name_of(tensor.dtype).upper()}, "
                    "and the data's fractions are cut off."
                )
                advice = "Make this input a float. If it is quantized, start with a QuantizeLinear."
                yield fault(tensor, "lost-resolution", detail, advice)
        floats = {t.name for t in self._reference.graph.outputs if dtypes.is_float(t.dtype)}
        failed = floats.intersection(self._sample.failed if culprit is None else ())
        for tensor in self._graph.outputs:
            if tensor.name in failed and dtypes.is_integer(tensor.dtype):
                detail = (
                    f"It gives the output {tensor.name!r} as "
                    f"{dtypes.name_of(tensor.dtype).upper()}, where the reference has floats."
                )
                advice = (
                    "Make this output a float. If it is quantized, end with a DequantizeLinear."
                )
                yield fault(tensor, "divergence", detail, advice)

    def add_probes(self) -> None:
        evaluator, reference, checks = self._evaluator, self._reference, self._checks
        evaluator.progress("probing")
        # A real backend that misses what the simulator passes has only the probes to explain it.
        missed = next((each for each in checks if each.passed is False and checks[0].passed), None)
        if missed is not None:
            self._sample = FailingSample(reference.eval_sets[0], missed.worst_sample or 0)
        feed, sample = self._sample.feed, self._sample.name
        prober = Prober(reference.graph, reference.ranges, feed, sample, evaluator.simulator)
        prober.add_final(self._graph, None, checks, evaluator.worth_exposing(checks))
        self.probes = prober.probes()
        self.warnings += probe_warnings(self.probes)
        for column in prober.columns:
            if missed and (column.backend, column.against) == (missed.backend, "reference"):
                self._add_backend_fault(missed, column.errors)

    def _add_backend_fault(self, check: Check, errors: Mapping[str, float]) -> None:
        """Name the start of the chain of wrong tensors that ends in a backend's failed output."""
        graph, threshold = self._graph, self.threshold

        def producers(tensors: Iterable[gs.Tensor]) -> list[gs.Node]:
            # A tensor that was not exposed may be wrong.
            return [
                n for t in tensors if errors.get(t.name, math.inf) > threshold for n in t.inputs
            ]

        failed = {row.name for row in check.outputs if not row.passed}
        ends = producers(tensor for tensor in graph.outputs if tensor.name in failed)
        chain = set(walk.reachable(ends, lambda node: producers(walk.reads(node))))
        made = (tensor for node in graph.nodes if node in chain for tensor in node.outputs)
        if (tensor := next((t for t in made if errors.get(t.name, 0) > threshold), None)) is None:
            return
        is_nan = math.isinf(error := errors[tensor.name])
        result = f"has a relative error of {error_text(error)}"
        if is_nan:
            result = "contains NaN or Inf, or has another shape"
        fault = fault_at(
            tensor,
            "nan" if is_nan else "divergence",
            f"On {check.backend} its result {result}, though the simulator passes.",
            "The kernel may sum or square in low precision. Keep this node in FP32.",
            effect="This was seen with tensors exposed, which changes what is fused.",
            backend=check.backend,
            sample=self._sample.name,
        )
        self.faults.insert(0, fault)


def _threshold(comparator: Comparator, checks: Sequence[Check]) -> float:
    """Return the tightest budget of the outputs that fail on the first backend that has any.

    The budget of an output that passes could make plain rounding a cause.
    """
    by_backend = ({row.name for row in each.outputs if not row.passed} for each in checks)
    failed: Collection[str] = next(filter(None, by_backend), ())
    names = [name for name in comparator.criteria if name in failed] or list(comparator.criteria)
    return min(
        criterion.limit if isinstance(criterion, MaxError) else comparator.default.limit
        for name in names
        for criterion in comparator.criteria[name] or [comparator.default]
    )
