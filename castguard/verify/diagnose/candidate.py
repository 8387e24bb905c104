"""Make somebody's conversion comparable with its reference, without changing what it computes."""

from collections.abc import Sequence
from typing import Any

import onnx_graphsurgeon as gs

from castguard.base import dtypes
from castguard.base.errors import GraphError, InputError, refusal_of
from castguard.base.formats.audit import Fault
from castguard.base.text import listed
from castguard.data.fit import is_dynamic
from castguard.graph import edit, ir, walk
from castguard.graph.canonicalize import canonicalize, restore_inputs, validate_types
from castguard.runtime.kernels import is_random
from castguard.verify.diagnose.events import fault_at
from castguard.verify.diagnose.pairing import DEQUANTIZE, Pairing
from castguard.verify.evaluator import COMPUTING_IN_INTEGERS


def comparable(graph: gs.Graph, reference: gs.Graph) -> tuple[gs.Graph, list[str]]:
    """Narrow the reference's shapes, and return a copy with its I/O names, and warnings."""
    is_compared, graph, warnings = graph is not reference, edit.clone(graph), []
    renamed = _match(graph.inputs, reference.inputs, "input")
    renamed += _match(graph.outputs, reference.outputs, "output")
    if renamed:
        warnings.append(f"Inputs and outputs are matched by their order: {', '.join(renamed)}.")
        graph = canonicalize(graph)
    if is_reduced(reference) and not is_reduced(graph):
        warnings.append("Only the reference has low precision. Are the two models swapped?")
    elif is_compared and not is_reduced(graph) and _types_in(graph) <= _types_in(reference):
        warnings.append("The candidate has no low precision. Is it the converted model?")
    _narrow_shapes(reference.inputs, graph.inputs)
    _align_seeds(graph, reference)
    return graph, warnings


def well_typed(
    graph: gs.Graph, reference: gs.Graph, stale: Sequence[str]
) -> tuple[gs.Graph, Fault | None]:
    """Return the graph with stale types mended, and why a strongly typed runtime must refuse it."""
    if (refusal := refusal_of(validate_types, graph)) is None:
        return graph, _type_fault(graph, "", stale) if stale else None
    bare = edit.clone(graph)
    for tensor in set(walk.all_tensors(bare)).difference(bare.inputs):
        if isinstance(tensor, gs.Variable):
            tensor.dtype = None
    try:
        validate_types(inferred := canonicalize(bare))
    except GraphError:
        # A reference that ONNX refuses too says nothing against the candidate.
        return graph, None if refusal_of(validate_types, reference) else _type_fault(graph, refusal)
    pairs = zip(graph.outputs, inferred.outputs, strict=True)
    stale = [*stale, *(old.name for old, new in pairs if old.dtype != new.dtype)]
    return inferred, _type_fault(graph, refusal, stale)


def follow_reference(graph: gs.Graph, reference: gs.Graph) -> None:
    """Give the candidate the inputs and the inner outputs that the reference got for its data."""
    restore_inputs(graph, {tensor.name for tensor in reference.inputs})
    if not (names := ir.notes_of(reference).inner_outputs):
        return
    made = {tensor.name: tensor for node in graph.nodes for tensor in node.outputs}
    for name, counterpart in Pairing(reference, graph).tensors.items():
        if name in made and counterpart.name in names and counterpart.name not in made:
            made[counterpart.name] = made[name]
            made[name].name = counterpart.name
    edit.show_inner_outputs(graph, names)


def _types_in(graph: gs.Graph) -> set[Any]:
    return {tensor.dtype for tensor in walk.all_tensors(graph)}


def _match(ours: Sequence[gs.Tensor], theirs: Sequence[gs.Tensor], side: str) -> list[str]:
    """Rename inputs or outputs by order. The candidate may lack inputs or have more outputs."""
    extra, missing = (
        [tensor for tensor in dict.fromkeys(these) if tensor.name not in {t.name for t in those}]
        for these, those in ((ours, theirs), (theirs, ours))
    )
    if not (unmatched := extra if side == "input" else missing):
        return []
    if len(extra) > len(missing) and side == "output":
        # Among extra outputs, only its place tells which one was renamed.
        places = zip(ours, theirs, strict=False)
        extra = [own for own, other in places if own in extra and other in missing]
    if len(extra) != len(missing):
        has, lacks = ("candidate", "reference") if side == "input" else ("reference", "candidate")
        names = listed(tensor.name for tensor in unmatched)
        raise InputError(
            f"the {has} has the {side} {names}, and the {lacks} does not",
            "Name the FP32 model first, and then a conversion of that same model.",
        )
    renamed = []
    for own, counterpart in zip(extra, missing, strict=True):
        renamed.append(f"{own.name!r} is {counterpart.name!r}")
        own.name = counterpart.name
    return renamed


def _narrow_shapes(wide: Sequence[gs.Tensor], narrow: Sequence[gs.Tensor]) -> None:
    """Fix the dimensions that the candidate has fixed, so that the data suits both models."""
    shapes = {tensor.name: tensor.shape for tensor in narrow}
    for tensor in wide:
        if tensor.shape and (shape := shapes.get(tensor.name)) and len(shape) == len(tensor.shape):
            pairs = zip(tensor.shape, shape, strict=True)
            tensor.shape = [
                new if is_dynamic(old) and not is_dynamic(new) else old for old, new in pairs
            ]


def _align_seeds(graph: gs.Graph, reference: gs.Graph) -> None:
    """Give random ops the reference's names, from which their seeds come."""
    if random_nodes := list(filter(is_random, walk.all_nodes(graph))):
        counterparts = Pairing(reference, graph).nodes
        taken = {node.name for node in walk.all_nodes(graph)}
        for node in random_nodes:
            if node.name in counterparts and counterparts[node.name].name not in taken:
                node.name = counterparts[node.name].name


def _type_fault(graph: gs.Graph, refusal: str, stale: Sequence[str] | None = None) -> Fault:
    """Blame a tensor whose declared type is `stale`, or else the node that ONNX's refusal names."""
    named = (n.outputs[0] for n in walk.all_nodes(graph) if f"node name: {n.name})" in refusal)
    declared = (tensor for tensor in walk.all_tensors(graph) if tensor.name in (stale or ()))
    found = next(declared, None) or next(named, None)
    tensor = found or graph.outputs[0]
    detail = f"ONNX's type check refuses it, as a strongly typed runtime will: {refusal}"
    advice = "Give its inputs the types that its op takes, with a Cast or another constant."
    if stale is not None:
        detail = (
            f"{tensor.name!r} is declared with a type that its node does not give, which ONNX's "
            "checker and ONNX Runtime refuse."
        )
        advice = "Correct the declared type, or the Cast before it. Inner ones can be deleted."
    fault = fault_at(tensor, "wrong-type", detail, advice, sample="every sample")
    return fault if found else fault.model_copy(update={"node": None, "op": None})


def is_reduced(graph: gs.Graph) -> bool:
    """Whether a graph has any low-precision or quantized tensor."""
    is_quantized = any(
        n.op.startswith((DEQUANTIZE, *COMPUTING_IN_INTEGERS)) for n in walk.all_nodes(graph)
    )
    return is_quantized or not _types_in(graph).isdisjoint(dtypes.LOW_PRECISION)
