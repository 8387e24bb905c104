"""Name the first tensor that goes wrong on a real backend, where the simulator finds nothing."""

import math
from collections.abc import Collection, Iterable

import onnx_graphsurgeon as gs

from castguard.base import dtypes
from castguard.base.formats.audit import Fault
from castguard.base.text import error_text
from castguard.graph import walk
from castguard.verify.diagnose.probes.errors import Column


def backend_fault(
    graph: gs.Graph, column: Column, failed: Collection[str], threshold: float, sample: str
) -> Fault | None:
    """The start of the chain of wrong tensors that ends in a failed output."""
    errors = column.errors

    def producers(tensors: Iterable[gs.Tensor]) -> list[gs.Node]:
        """A tensor that was not exposed may be wrong."""
        return [n for t in tensors if errors.get(t.name, math.inf) > threshold for n in t.inputs]

    ends = producers(tensor for tensor in graph.outputs if tensor.name in failed)
    chain = set(walk.reachable(ends, lambda node: producers(walk.reads(node))))
    for node in (node for node in graph.nodes if node in chain):
        for tensor in (t for t in node.outputs if errors.get(t.name, 0) > threshold):
            error = errors[tensor.name]
            result = f"has a relative error of {error_text(error)}"
            if math.isinf(error):
                result = "holds NaN or Inf, or has another shape"
            return Fault(
                kind="nan" if math.isinf(error) else "divergence",
                role="cause",
                node=node.name,
                op=node.op,
                tensor=tensor.name,
                type=dtypes.name_of(tensor.dtype),
                backend=column.backend,
                sample=sample,
                detail=f"On {column.backend} its result {result}, though the simulator passes.",
                effect="This was seen with tensors exposed, which changes what is fused.",
                advice="The kernel may sum or square in low precision. Keep this node in FP32.",
            )
    return None
