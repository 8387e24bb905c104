"""Make somebody's conversion comparable with its reference, without changing what it computes."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import onnx_graphsurgeon as gs

from castguard.base import dtypes
from castguard.base.errors import GraphError, InputError
from castguard.base.formats.audit import Fault
from castguard.base.text import listed
from castguard.data.fit import is_dynamic
from castguard.graph import edit, walk
from castguard.graph.canonicalize import canonicalize, validate_types
from castguard.runtime.session import is_random
from castguard.verify.budget import COMPUTING_IN_INTEGERS
from castguard.verify.diagnose.pairing import DEQUANTIZE, Pairing


@dataclass(frozen=True)
class Candidate:
    graph: gs.Graph
    warnings: list[str]
    # Why a strongly typed runtime must refuse it.
    type_fault: Fault | None = None


def prepare_candidate(graph: gs.Graph, reference: gs.Graph, stale: Sequence[str] = ()) -> Candidate:
    """A copy with the reference's input and output names. Narrows `reference`'s shapes too."""
    is_compared, graph, warnings = graph is not reference, edit.clone(graph), []
    renamed = [
        *_match(graph.inputs, reference.inputs, "input", every_ours=True),
        *_match(graph.outputs, reference.outputs, "output", every_ours=False),
    ]
    if renamed:
        warnings.append(f"Inputs and outputs are matched by their order: {', '.join(renamed)}.")
        graph = canonicalize(graph)
    if is_reduced(reference) and not is_reduced(graph):
        warnings.append("Only the reference has low precision. Are the two models swapped?")
    elif is_compared and not is_reduced(graph) and _types_in(graph) <= _types_in(reference):
        warnings.append("The candidate has no low precision. Is it the converted model?")
    _narrow_shapes(reference.inputs, graph.inputs)
    _draw_alike(graph, reference)
    if (refusal := _type_error(graph)) is None:
        return Candidate(graph, warnings, _stale_fault(graph, stale) if stale else None)
    if (inferred := _retyped(graph)) is None:
        # A reference that ONNX refuses too says nothing against the candidate.
        return Candidate(
            graph, warnings, None if _type_error(reference) else _fault(graph, refusal)
        )
    ends = [
        t for t, new in zip(graph.outputs, inferred.outputs, strict=True) if t.dtype != new.dtype
    ]
    return Candidate(
        inferred, warnings, _stale_fault(graph, [*stale, *(t.name for t in ends)], refusal)
    )


def _stale_fault(graph: gs.Graph, names: Sequence[str], refusal: str = "") -> Fault:
    fault = _fault(graph, refusal)
    if tensor := next((t for t in walk.all_tensors(graph) if t.name in names), None):
        node = tensor.inputs[0]
        fault.node, fault.op, fault.tensor = node.name, node.op, tensor.name
    fault.detail = (
        f"{fault.tensor!r} is declared with a type that its node does not give, which ONNX's "
        "checker and ONNX Runtime refuse."
    )
    fault.advice = "Correct the declared type, or the Cast before it. Inner ones can be deleted."
    return fault


def _types_in(graph: gs.Graph) -> set[Any]:
    return {tensor.dtype for tensor in walk.all_tensors(graph)}


def _match(
    ours: Sequence[gs.Tensor], theirs: Sequence[gs.Tensor], side: str, every_ours: bool
) -> list[str]:
    """The candidate may lack inputs and have more outputs, but not the other way round."""
    strange, missing = (
        [tensor for tensor in dict.fromkeys(these) if tensor.name not in {t.name for t in those}]
        for these, those in ((ours, theirs), (theirs, ours))
    )
    if not (unmatched := strange if every_ours else missing):
        return []
    if len(strange) > len(missing) and not every_ours:
        # Among extra outputs, only its place tells which one was renamed.
        strange = [
            own
            for own, counterpart in zip(ours, theirs, strict=False)
            if own in strange and counterpart in missing
        ]
    if len(strange) != len(missing):
        has, lacks = ("candidate", "reference") if every_ours else ("reference", "candidate")
        names = listed(tensor.name for tensor in unmatched)
        raise InputError(
            f"the {has} has the {side} {names}, and the {lacks} does not",
            "Name the FP32 model first, and then a conversion of that same model.",
        )
    renamed = [
        f"{own.name!r} is {counterpart.name!r}"
        for own, counterpart in zip(strange, missing, strict=True)
    ]
    for own, counterpart in zip(strange, missing, strict=True):
        own.name = counterpart.name
    return renamed


def _narrow_shapes(wide: Sequence[gs.Tensor], narrow: Sequence[gs.Tensor]) -> None:
    """The data is read for the reference, and must suit a candidate whose batch was fixed."""
    shapes = {tensor.name: tensor.shape for tensor in narrow}
    for tensor in wide:
        if tensor.shape and (shape := shapes.get(tensor.name)) and len(shape) == len(tensor.shape):
            pairs = zip(tensor.shape, shape, strict=True)
            tensor.shape = [
                new if is_dynamic(old) and not is_dynamic(new) else old for old, new in pairs
            ]


def _draw_alike(graph: gs.Graph, reference: gs.Graph) -> None:
    """A random op's seed comes from its name."""
    if random_nodes := list(filter(is_random, walk.all_nodes(graph))):
        counterparts, taken = (
            Pairing(reference, graph).nodes,
            {n.name for n in walk.all_nodes(graph)},
        )
        for node in random_nodes:
            if node.name in counterparts and counterparts[node.name].name not in taken:
                node.name = counterparts[node.name].name


def _type_error(graph: gs.Graph) -> str | None:
    try:
        validate_types(graph)
    except GraphError as error:
        return str(error)
    return None


def _fault(graph: gs.Graph, refusal: str) -> Fault:
    """ONNX's message names the nodes that it refuses."""
    named = [node for node in walk.all_nodes(graph) if f"node name: {node.name})" in refusal]
    node = named[0] if named else None
    tensor = node.outputs[0] if node else graph.outputs[0]
    return Fault(
        kind="wrong-type",
        role="cause",
        node=node.name if node else None,
        op=node.op if node else None,
        tensor=tensor.name,
        type=dtypes.name_of(tensor.dtype),
        sample="every sample",
        detail=f"ONNX's type check refuses it, as a strongly typed runtime will: {refusal}",
        advice="Give its inputs the types that its op takes, with a Cast or another constant.",
    )


def _retyped(graph: gs.Graph) -> gs.Graph | None:
    """A copy that has forgotten its declared types, if its nodes agree without them."""
    bare = edit.clone(graph)
    for tensor in set(walk.all_tensors(bare)).difference(bare.inputs):
        if isinstance(tensor, gs.Variable):
            tensor.dtype = None
    try:
        inferred = canonicalize(bare)
    except GraphError:
        return None
    return None if _type_error(inferred) else inferred


def is_reduced(graph: gs.Graph) -> bool:
    """Whether a graph has any low-precision or quantized tensor."""
    is_quantized = any(
        n.op.startswith((DEQUANTIZE, *COMPUTING_IN_INTEGERS)) for n in walk.all_nodes(graph)
    )
    return is_quantized or not _types_in(graph).isdisjoint(dtypes.LOW_PRECISION)
