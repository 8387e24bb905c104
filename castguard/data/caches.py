"""Find a decoder's KV caches: the inputs whose values come out again with more appended."""

from collections.abc import Iterator, Mapping
from os.path import commonprefix
from typing import NamedTuple

import onnx_graphsurgeon as gs

from castguard.base import dtypes
from castguard.data.fit import stated_size
from castguard.graph import ops, walk

# A converted model may guard, rescale or quantize a cache on its way.
_ELEMENTWISE = {*ops.CASTS, *ops.QUANTIZING, "Clip", "Mul", "Div"}
_APPENDING = ("Concat", "ScatterND", "ScatterElements", "TensorScatter")


class Caches(NamedTuple):
    # Output to input. Each step replaces these.
    own: dict[str, str]
    # Output to input. The first step fills these from the encoder, and later ones keep them.
    kept: dict[str, str]
    # The inputs with the encoder's keys and values, whether or not an output fills them.
    of_encoder: set[str]


def find_caches(graph: gs.Graph, tokens: str, stated: Mapping[str, str]) -> Caches:
    """Pair the outputs with the inputs that they are fed back to. `stated` adds pairs."""
    inputs = {t.name: t.shape or () for t in graph.inputs if len(t.shape or ()) > 2}
    inputs.pop(tokens, None)
    outputs = [tensor for tensor in graph.outputs if tensor.name != "logits"]
    links = [
        (output.name, source.name, has_grown)
        for output in outputs
        for source, has_grown in _origins(output)
        if source.name in inputs and len(output.shape or ()) in (0, len(inputs[source.name]))
    ]
    grown = {output: name for output, name, has_grown in links if has_grown}
    if not grown:
        return Caches(dict(stated), {}, set())
    pairs = {output: name for output, name, _ in links} | grown
    # No node links the encoder's caches of a merged export, which are named like the others.
    for old, new in dict.fromkeys(_difference(*pair) for pair in grown.items()):
        for output in (each.name for each in outputs if each.name not in pairs):
            if (name := output.replace(old, new, 1)) in inputs and name not in pairs.values():
                pairs[output] = name
    pairs |= stated
    like = inputs[next(iter(grown.values()))]
    of_encoder = {
        name
        for name, shape in inputs.items()
        if name not in grown.values()
        and len(shape) == len(like)
        and (name in pairs.values() or (len(shape) > 3 and shape[-1] == like[-1]))
        # State of a fixed size, as of a recurrent layer, is replaced at each step.
        and (name not in pairs.values() or None in map(stated_size, shape[1:]))
    }
    own = {output: name for output, name in pairs.items() if name not in of_encoder}
    return Caches(own, {o: n for o, n in pairs.items() if n in of_encoder}, of_encoder)


def gives_caches(graph: gs.Graph) -> bool:
    """Whether an output has keys or values by head. The weights of an attention do not count."""
    by_head = (t for t in graph.outputs if len(t.shape or ()) > 3 and t.name != "logits")
    return any(not any(walk.producer_if(t, "Softmax") for t, _ in _origins(o)) for o in by_head)


def _origins(tensor: gs.Tensor) -> list[tuple[gs.Tensor, bool]]:
    """Return the tensors that it has its values from, and whether they have been appended to."""
    return walk.reachable([(tensor, False)], _step_back)


def _step_back(place: tuple[gs.Tensor, bool]) -> Iterator[tuple[gs.Tensor, bool]]:
    tensor, has_grown = place
    if (node := walk.producer(tensor)) is None or tensor.dtype == dtypes.BOOL:
        return
    if walk.bodies(node):
        sources = walk.value_sources(node).get(tensor, [])
    elif "Attention" in node.op:
        # A fused attention gives its caches after its result, in the order in which it takes them.
        mask = ops.traits_of(node).mask_input
        operands = (t for index, t in enumerate(node.inputs) if index and index != mask)
        pasts = [t for t in operands if _is_fed(t) and len(t.shape or ()) > 3]
        presents = zip(node.outputs[1:], pasts, strict=False)
        sources, has_grown = [past for present, past in presents if present is tensor], True
    elif node.op in (*_ELEMENTWISE, "TensorScatter"):
        sources = list(node.inputs[:2])
    else:
        sources = [node.inputs[index] for index in ops.carried_inputs(node)]
    yield from ((source, has_grown or node.op in _APPENDING) for source in sources)


def _is_fed(tensor: gs.Tensor) -> bool:
    source = walk.source(tensor, {*_ELEMENTWISE, "Identity"})
    return isinstance(source, gs.Variable) and not source.inputs


def _difference(first: str, second: str) -> tuple[str, str]:
    """Return two names without the start and the end that they share."""
    start = len(commonprefix([first, second]))  # noqa: RUF071
    end = len(commonprefix([first[start:][::-1], second[start:][::-1]]))  # noqa: RUF071
    return first[start : len(first) - end], second[start : len(second) - end]
