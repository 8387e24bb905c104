"""Take the precision flags out of a builder's config, and out of calls of Polygraphy's loaders."""

from collections.abc import Hashable

from castguard.commands.migrate.api import OWN, Use
from castguard.commands.migrate.builds import is_polygraphy_config, is_polygraphy_network
from castguard.commands.migrate.edits import Edit
from castguard.commands.migrate.findings import FLOAT_TYPES, QUANTIZED, Pin
from castguard.commands.migrate.names import NameResolver
from castguard.commands.migrate.rewrite import Rewrite
from castguard.commands.migrate.spellings import (
    PRECISIONS,
    QUANTIZATION_SETTERS,
    REMOVED_BUILDER_FLAGS,
)
from castguard.commands.migrate.tree import AstNode

_CONSTRAINT_KEYWORDS = ("precision_constraints", "obey_precision_constraints", "strict_types")
REMOVED_KEYWORDS = (*FLOAT_TYPES, *QUANTIZED, *_CONSTRAINT_KEYWORDS, "quantization_flags")
LAYER_PRECISIONS = ("SetLayerPrecisions", "set_layer_precisions")


def removed_flag(names: NameResolver, node: AstNode) -> str | None:
    flag = names.constant(node, "BuilderFlag")
    return flag if flag in REMOVED_BUILDER_FLAGS else None


class BuilderFlags:
    def __init__(self, rewrite: Rewrite) -> None:
        self._rewrite, self._names, self._api = rewrite, rewrite.names, rewrite.api
        self._stripped: set[Hashable] = set()

    def run(self) -> None:
        for use in self._rewrite.uses:
            if self._is_sink(use.node):
                self._rewrite_sink(use)
            elif use.name in QUANTIZATION_SETTERS and self._api.may_be(use.owner, "config"):
                self._rewrite.delete(use)

    def _is_sink(self, node: AstNode) -> bool:
        use = self._api.use(node)
        if not use or len(use.arguments) != 1 or self._api.role(use.owner) == OWN:
            return False
        if use.name == "flags":
            return use.action in ("=", "|=", "+=", "&=")
        return use.action == "call" and use.name in ("set_flag", "clear_flag")

    def _rewrite_sink(self, use: Use) -> None:
        value = use.arguments[0]
        if use.name != "clear_flag":
            self._record(value, use.node, frozenset())
        if use.name != "flags":
            if self._is_removed(value):
                self._rewrite.delete(use)
            else:
                self._strip_list(value)
        elif self._changes_nothing(use.action, value, use):
            self._rewrite.delete(use)
        else:
            # Assigning a mask also clears TF32, so an empty mask is still assigned.
            self._strip(value)

    def _record(
        self, node: AstNode, sink: AstNode, branches: frozenset[AstNode], depth: int = 6
    ) -> None:
        """Record the precisions that an expression can turn on."""
        if node.matches("unary", "~") or not depth:
            return
        if node.kind == "choice":
            for arm in node.children[1:]:
                self._record(arm, sink, branches | {arm}, depth)
        elif definitions := [d for d in self._names.definitions(node) if d.value != "import"]:
            for assign in definitions:
                arms = {outer for outer in assign.ancestors() if outer.kind == "arm"}
                for value in assign.children[1:]:
                    self._record(value, sink, branches | arms, depth - 1)
        elif (flag := removed_flag(self._names, node)) in PRECISIONS:
            self._rewrite.request(str(flag).lower(), sink, branches)
        else:
            for child in node.children:
                is_alternative = node.matches("other", "DictElement")
                self._record(child, sink, branches | {node} if is_alternative else branches, depth)

    def _changes_nothing(self, operator: str, value: AstNode, target: Use) -> bool:
        if operator == "&=":
            return self._is_full(value)
        if operator != "=":
            return self._is_removed(value)
        value = value.bare
        if not (value.is_union or value.matches("binary", "&")):
            return False
        for old, change in (value.children, value.children[::-1]):
            read = self._api.use(old)
            config = self._names.variable(read.owner) if read and read.name == "flags" else None
            is_same = config == self._names.variable(target.owner)
            if is_same and self._changes_nothing(f"{value.value}=", change, target):
                return True
        return False

    def _is_full(self, node: AstNode) -> bool:
        return node.bare.matches("unary", "~") and self._is_removed(node.bare.children[0])

    def _is_removed(self, node: AstNode) -> bool:
        """Whether an expression consists only of removed flags."""
        leaves = self._leaves(node, set())
        if any(map(self._is_variable, leaves)):
            return False
        flags = [leaf for leaf in leaves if not (leaf.is_zero or leaf.matches("constant", "none"))]
        return bool(flags) and all(removed_flag(self._names, flag) for flag in flags)

    def _is_variable(self, node: AstNode) -> bool:
        return any(assign.value != "import" for assign in self._names.definitions(node))

    def _leaves(self, node: AstNode, seen: set[Hashable]) -> list[AstNode]:
        node = node.bare
        if removed_flag(self._names, node) and not self._is_variable(node):
            return [node]
        if node.matches("binary", "<<") and self._rewrite.conditions.is_pure(node.children[0]):
            # `1 << 0` is a bit, where a plain 0 is none.
            leaves = self._leaves(node.children[1], seen)
            return [node if leaf.is_zero else leaf for leaf in leaves]
        if node.is_union:
            parts = node.children
        elif node.kind == "choice" and self._rewrite.conditions.is_pure(node.children[0]):
            parts = node.children[1:]
        elif self._names.is_in_sight(node):
            if (variable := self._names.variable(node)) in seen:
                return []
            seen = seen | {variable}
            parts = []
            for assign in self._names.definitions(node):
                if assign.value in ("=", "|=", "+=") and assign.children[0].kind != "list":
                    parts.append(assign.children[1])
                elif assign.value == "in" and (items := self._names.elements(assign.children[1])):
                    parts += items
                else:
                    return [node]
        else:
            return [node]
        return [leaf for part in parts for leaf in self._leaves(part, seen)]

    def _strip(self, node: AstNode) -> None:
        """Take the removed flags out of a mask that is still needed."""
        bare = node.bare
        if self._is_removed(bare):
            if self._rewrite.conditions.is_pure(bare):
                # In C++'s `T mask{x}`, the brackets have to stay.
                has_brackets = node.kind == "cast" and self._rewrite.program.source(node)[0] in "({"
                self._rewrite.replace(bare if has_brackets else node, "0")
        elif bare.is_union or bare.matches("binary", "&"):
            is_neutral = self._is_removed if bare.is_union else self._is_full
            for operand in bare.children:
                if is_neutral(operand):
                    self._rewrite.drop_operand(bare, operand)
                else:
                    self._strip(operand)
        elif bare.kind == "choice" or bare.matches("unary", "~"):
            for child in bare.children[-2:]:
                self._strip(child)
        elif self._may_edit(bare):
            for assign in self._names.definitions(bare):
                self._strip_definition(assign)

    def _may_edit(self, variable: AstNode) -> bool:
        """Whether a variable is used only by configs, and has not been edited yet."""
        key = self._names.variable(variable)
        if key in self._stripped:
            return False
        self._stripped.add(key)
        is_frozen = any(map(self._rewrite.builds.is_frozen, self._names.definitions(variable)))
        return not is_frozen and self._names.flows_only_to(variable, self._is_sink)

    def _strip_definition(self, assign: AstNode) -> None:
        if assign.value not in ("=", "|=", "+=", "&=") or self._is_sink(assign):
            return
        value, statement = assign.children[1], assign.statement
        is_neutral = self._is_full(value) if assign.value == "&=" else self._is_removed(value)
        if is_neutral and assign.value != "=" and statement:
            self._rewrite.to_delete.add(statement)
        else:
            self._strip(value)

    def _strip_list(self, flag: AstNode) -> None:
        """Take the removed flags out of `for flag in (FP16, TF32): config.set_flag(flag)`."""
        definitions = self._names.definitions(flag)
        if len(definitions) != 1 or definitions[0].value != "in" or not self._may_edit(flag):
            return
        loop, source = definitions[0].parent, definitions[0].children[1]
        is_alone = loop and len(loop.children[-1].children) == 1
        if not (is_alone and len(self._names.reads(source)) < 2 and self._names.elements(source)):
            return
        for items in self._names.values(source):
            gone = {index for index, item in enumerate(items.children) if self._is_removed(item)}
            kept = [item for index, item in enumerate(items.children) if index not in gone]
            if items.value == "tuple" and gone and len(kept) == 1:
                self._rewrite.replace(items, f"{self._rewrite.program.source(kept[0])},")
            else:
                self._rewrite.drop_items(items.children, gone)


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
