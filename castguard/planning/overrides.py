"""The user's lists, resolved against a graph: nodes to exclude or include, and I/O types."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace

import onnx_graphsurgeon as gs

from castguard.base import dtypes
from castguard.base.errors import InputError, suggest
from castguard.base.options import Options
from castguard.base.patterns import matching, select
from castguard.base.text import listed
from castguard.data.fixed_sizes import override_fixed_sizes
from castguard.data.rollout import Decoder
from castguard.graph import ir, walk
from castguard.targets.tensorrt.profile import with_shapes_spelled_out
from castguard.transforms.unfuse.expansion import origin_of


@dataclass(frozen=True)
class Overrides:
    """Each node comes with the option that chose it. Inclusion wins, as it does in AutoCast."""

    excluded: dict[str, str] = field(default_factory=dict)
    included: dict[str, str] = field(default_factory=dict)
    io_types: dict[str, str] = field(default_factory=dict)
    state: Mapping[str, str] = field(default_factory=dict)


def spelled_out(graph: gs.Graph, options: Options) -> Options:
    """Return the options with names in place of patterns for shapes and state.

    The graph takes the sizes of `--shape` in place of fixed ones.
    """
    options = with_shapes_spelled_out(graph.inputs, options)
    override_fixed_sizes(graph, options.shape)
    options = replace(options, state=_expand_state(graph, options.state))
    ends = {"output": graph.outputs, "input": graph.inputs}
    for pair in options.state.items():
        for name, (side, tensors) in zip(pair, ends.items(), strict=True):
            if name not in (known := [tensor.name for tensor in tensors]):
                cause = f"--state names {name!r}, which is not an {side}"
                raise InputError(cause, suggest(name, known))
    return options


def cache_advice(decoder: Decoder | None, graph: gs.Graph, options: Options) -> str | None:
    """Return how to lower a decoder's caches, unless the user has decided on their type."""
    if decoder is None or not decoder.pairs or options.state:
        return None
    if all(t.dtype != dtypes.FP32 for t in graph.inputs if t.name in decoder.caches.values()):
        return None
    name = options.precision.upper()
    return f"They stay FP32, as declared. {decoder.state_flag} makes them {name}, at half the size."


def check_overrides(graph: gs.Graph, options: Options) -> None:
    """Raise InputError for a pattern that matches nothing, or for I/O types that cannot be."""
    nodes = walk.all_nodes(graph)
    names, op_types = [node.name for node in nodes], sorted({node.op for node in nodes})
    for flag, patterns, op_patterns in (
        ("--exclude", options.exclude, options.exclude_op),
        ("--include", options.include, options.include_op),
        ("--no-quantize", options.no_quantize, options.no_quantize_op),
    ):
        select(patterns, names, flag, "node")
        for pattern in op_patterns:
            if not _op_types(pattern, op_types, f"{flag}-op"):
                cause = f"{flag}-op {pattern!r} matches no op type in the model"
                raise InputError(cause, suggest(pattern, op_types))
    _io_types(graph, options)


def resolve_overrides(graph: gs.Graph, options: Options) -> Overrides:
    nodes = walk.all_nodes(graph)
    included = chosen_nodes(nodes, "--include", options.include, options.include_op)
    excluded = chosen_nodes(nodes, "--exclude", options.exclude, options.exclude_op)
    excluded = {name: option for name, option in excluded.items() if name not in included}
    return Overrides(excluded, included, _io_types(graph, options), options.state)


def _expand_state(graph: gs.Graph, pairs: Mapping[str, str]) -> dict[str, str]:
    """Spell out pairs with a `*`, such as present.*=past_key_values.*."""
    outputs = [tensor.name for tensor in graph.outputs]
    expanded = {}
    for output, source in pairs.items():
        if output in outputs or output.count("*") != 1:
            expanded[output] = source
            continue
        start, end = output.split("*")
        found = [n for n in outputs if n.startswith(start) and n[len(start) :].endswith(end)]
        if not found:
            raise InputError(f"--state {output!r} matches no output", suggest(output, outputs))
        expanded |= {n: source.replace("*", n.removeprefix(start).removesuffix(end)) for n in found}
    return expanded


def _op_types(pattern: str, op_types: list[str], flag: str) -> list[str]:
    """Return the op types that match whole, so that `Mul` does not take MatMul."""
    return [pattern] if pattern in op_types else matching(f"^(?:{pattern})$", op_types, flag)


def chosen_nodes(
    nodes: list[gs.Node], flag: str, patterns: Iterable[str], op_patterns: Iterable[str]
) -> dict[str, str]:
    """Return each node that matches, with the option. A fused node's parts answer for it."""
    known = [(node.name, node.name, node.op) for node in nodes]
    known += [(node.name, *origin) for node in nodes if (origin := origin_of(node))]
    chosen: dict[str, str] = {}
    for pattern in op_patterns:
        op_types = _op_types(pattern, sorted({op for _, _, op in known}), f"{flag}-op")
        chosen |= {node: f"{flag}-op {pattern}" for node, _, op in known if op in op_types}
    for pattern in patterns:
        names = set(matching(pattern, [name for _, name, _ in known], flag))
        chosen |= {node: f"{flag} {pattern}" for node, name, _ in known if name in names}
    return chosen


def _io_types(graph: gs.Graph, options: Options) -> dict[str, str]:
    # An input that is also an output has no room for a Cast.
    stuck = {tensor.name for tensor in set(graph.inputs) & set(graph.outputs)}
    floats = (t.name for t in (*graph.inputs, *graph.outputs) if t.dtype in dtypes.FLOATS)
    names = [name for name in floats if name not in ir.notes_of(graph).inner_outputs]
    types: dict[str, str] = {name: options.precision for name in names if options.low_precision_io}
    for pattern, kind in options.io_type.items():
        chosen = select([pattern], names, "--io-type", "float input or output")
        if stuck.issuperset(chosen):
            cause = f"--io-type cannot change {listed(chosen)}: it is both an input and an output"
            raise InputError(cause, "Leave it out.")
        types |= dict.fromkeys(chosen, kind)
    types = {name: kind for name, kind in types.items() if name not in stuck}
    for output, source in options.state.items():
        if len(kinds := {types[name] for name in (output, source) if name in types}) > 1:
            cause = f"the state {output!r} and {source!r} must share a type"
            raise InputError(cause, "Give both one --io-type.")
        types |= {name: kind for kind in kinds for name in (output, source)}
    return types
