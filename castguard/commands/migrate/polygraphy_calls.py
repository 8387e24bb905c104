"""Polygraphy's loaders, which take as keywords what TensorRT takes as flags."""

from castguard.commands.migrate.builds import is_polygraphy_config, is_polygraphy_network
from castguard.commands.migrate.edits import without_items
from castguard.commands.migrate.intent import LOW, QUANTIZED, Pin
from castguard.commands.migrate.rewrite import Rewrite
from castguard.commands.migrate.tree import Node

_CONSTRAINTS = ("precision_constraints", "obey_precision_constraints", "strict_types")
REMOVED_KEYWORDS = (*LOW, *QUANTIZED, *_CONSTRAINTS, "quantization_flags")
LAYER_PRECISIONS = ("SetLayerPrecisions", "set_layer_precisions")


def rewrite_polygraphy(rewrite: Rewrite) -> None:
    for call in rewrite.names.nodes:
        if call.kind != "call" or rewrite.builds.is_frozen(call):
            continue
        path = rewrite.names.path(call.children[0])
        if is_polygraphy_config(path):
            _rewrite_config(rewrite, call)
        elif is_polygraphy_network(path):
            _rewrite_network(rewrite, call)
        elif path[:1] == ("polygraphy",) and path[-1] in LAYER_PRECISIONS:
            _unwrap_layer_precisions(rewrite, call)


def _drop(rewrite: Rewrite, call: Node, names: tuple[str, ...]) -> None:
    given = call.children[1:]
    gone = {
        index
        for index, argument in enumerate(given)
        if argument.matches("keyword", *names) and rewrite.conditions.is_pure(argument)
    }
    rewrite.findings.edits += without_items(rewrite.program.text, [a.span for a in given], gone)


def _rewrite_config(rewrite: Rewrite, call: Node) -> None:
    for argument in call.children[1:]:
        if argument.matches("keyword", *LOW, *QUANTIZED):
            value = argument.children[0]
            if not value.matches("constant", "false", "none"):
                branches = frozenset([] if value.kind == "constant" else [value])
                rewrite.request(argument.value, call, branches)
    _drop(rewrite, call, REMOVED_KEYWORDS)


def _rewrite_network(rewrite: Rewrite, call: Node) -> None:
    given = call.children[1:]
    keywords = {argument.value: argument for argument in given if argument.kind == "keyword"}
    if strong := keywords.get("strongly_typed"):
        value = strong.children[0]
        if rewrite.conditions.is_pure(value) and not value.matches("constant", "true"):
            rewrite.replace(value, "True")
        _drop(rewrite, call, ("explicit_batch",))
    elif {"*", "**"} & set(keywords) or len(given) - len(keywords) > 1:
        return
    elif "explicit_batch" in keywords:
        rewrite.replace(keywords["explicit_batch"], "strongly_typed=True")
    elif given:
        rewrite.insert(given[-1].end, ", strongly_typed=True")
    else:
        rewrite.insert(call.end - 1, "strongly_typed=True")


def _unwrap_layer_precisions(rewrite: Rewrite, call: Node) -> None:
    """`SetLayerPrecisions(network, {"name": type})` becomes `network`."""
    if len(call.arguments) != 2 or call.children[1].matches("keyword", "layer_precisions", "*"):
        return
    network, table = call.arguments
    entries = [child.children for child in table.children if child.matches("other", "DictElement")]
    pins = [
        Pin(entry[0].value, kind)
        for entry in entries
        if entry[0].kind == "string" and (kind := rewrite.api.data_type(entry[-1]))
    ]
    # A `**` in the table, or a name that is not literal, leaves the call to be listed.
    is_whole = len(pins) == rewrite.program.source(table).count(
        ":"
    ) and "**" not in rewrite.program.source(table)
    if pins and is_whole and network.kind in ("name", "member", "call"):
        rewrite.keep_only(call, network)
        for build in rewrite.builds.served_by(call):
            build.pins += pins
