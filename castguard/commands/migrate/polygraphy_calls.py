"""Rewrite calls of Polygraphy's loaders, which take TensorRT's flags as keywords."""

from castguard.commands.migrate.builds import is_polygraphy_config, is_polygraphy_network
from castguard.commands.migrate.edits import Edit
from castguard.commands.migrate.findings import FLOAT_TYPES, QUANTIZED, Pin
from castguard.commands.migrate.rewrite import Rewrite
from castguard.commands.migrate.tree import AstNode

_CONSTRAINTS = ("precision_constraints", "obey_precision_constraints", "strict_types")
REMOVED_KEYWORDS = (*FLOAT_TYPES, *QUANTIZED, *_CONSTRAINTS, "quantization_flags")
LAYER_PRECISIONS = ("SetLayerPrecisions", "set_layer_precisions")


def rewrite_polygraphy(rewrite: Rewrite) -> None:
    for call in rewrite.names.calls:
        if rewrite.builds.is_frozen(call):
            continue
        path = rewrite.names.path(call.children[0])
        if is_polygraphy_config(path):
            _rewrite_config(rewrite, call)
        elif is_polygraphy_network(path):
            _rewrite_network(rewrite, call)
        elif path[:1] == ("polygraphy",) and path[-1] in LAYER_PRECISIONS:
            _unwrap_layer_precisions(rewrite, call)


def _drop(rewrite: Rewrite, call: AstNode, names: tuple[str, ...]) -> None:
    given = call.children[1:]
    gone = {
        index
        for index, argument in enumerate(given)
        if argument.matches("keyword", *names) and rewrite.conditions.is_pure(argument)
    }
    rewrite.drop_items(given, gone)


def _rewrite_config(rewrite: Rewrite, call: AstNode) -> None:
    for argument in call.children[1:]:
        if argument.matches("keyword", *FLOAT_TYPES, *QUANTIZED):
            value = argument.children[0]
            if not value.matches("constant", "false", "none"):
                branches = frozenset([] if value.kind == "constant" else [value])
                rewrite.request(argument.value, call, branches)
    _drop(rewrite, call, REMOVED_KEYWORDS)


def _rewrite_network(rewrite: Rewrite, call: AstNode) -> None:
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


def _unwrap_layer_precisions(rewrite: Rewrite, call: AstNode) -> None:
    """Replace `SetLayerPrecisions(network, {"name": type})` by `network`."""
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
    written = rewrite.program.source(table)
    is_whole = len(pins) == written.count(":") and "**" not in written
    if pins and is_whole and network.kind in ("name", "member", "call"):
        rewrite.findings.edits += [Edit(call.start, network.start), Edit(network.end, call.end)]
        for build in rewrite.builds.served_by(call):
            build.pins += pins
