"""Rewrite flags: drop a config's precision flags, and make each network strongly typed."""

from collections.abc import Callable, Hashable

from castguard.commands.migrate import spellings
from castguard.commands.migrate.api import OWN, Use
from castguard.commands.migrate.edits import Edit, without_items
from castguard.commands.migrate.findings import FLOAT_TYPES, QUANTIZED, Pin
from castguard.commands.migrate.names import TENSORRT, NameResolver
from castguard.commands.migrate.rewrite import Rewrite, loader_kind
from castguard.commands.migrate.tree import RETURNS, AstNode

_CONSTRAINT_KEYWORDS = ("precision_constraints", "obey_precision_constraints", "strict_types")
REMOVED_KEYWORDS = (*FLOAT_TYPES, *QUANTIZED, *_CONSTRAINT_KEYWORDS, "quantization_flags")
ENUM, STRONG = "NetworkDefinitionCreationFlag", "STRONGLY_TYPED"
REMOVED_CREATION_FLAGS = ("EXPLICIT_BATCH", "EXPLICIT_PRECISION")


def removed_flag(names: NameResolver, node: AstNode) -> str | None:
    flag = names.constant(node, "BuilderFlag")
    return flag if flag in spellings.REMOVED_BUILDER_FLAGS else None


class BuilderFlags:
    def __init__(self, rewrite: Rewrite) -> None:
        self._rewrite, self._names, self._api = rewrite, rewrite.names, rewrite.api
        self._stripped: set[Hashable] = set()

    def run(self) -> None:
        for use in self._rewrite.uses:
            if self._is_sink(use.node):
                self._rewrite_sink(use)
            elif use.name in spellings.QUANTIZATION_SETTERS and self._api.may_be(
                use.owner, "config"
            ):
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
            self._record(value, use.node, set())
        if use.name != "flags":
            if self._is_removed(value):
                self._rewrite.delete(use)
        elif self._changes_nothing(use.action, value, use):
            self._rewrite.delete(use)
        else:
            # Assigning a mask also clears TF32, so an empty mask is still assigned.
            self._strip(value)

    def _record(self, node: AstNode, sink: AstNode, branches: set[AstNode], depth: int = 6) -> None:
        """Record the precisions that an expression can turn on."""
        if node.matches("unary", "~") or self._rewrite.builds.is_frozen(node) or not depth:
            return
        if node.kind == "choice":
            for arm in node.children[1:]:
                self._record(arm, sink, branches | {arm}, depth)
        elif definitions := [d for d in self._names.definitions(node) if d.value != "import"]:
            for assign in definitions:
                arms = {outer for outer in assign.ancestors() if outer.kind == "arm"}
                for value in assign.children[1:]:
                    self._record(value, sink, branches | arms, depth - 1)
        elif (flag := removed_flag(self._names, node)) in spellings.PRECISIONS:
            self._rewrite.builds.request(str(flag).lower(), sink, branches)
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
        if any(self._is_variable(leaf) or self._rewrite.builds.is_frozen(leaf) for leaf in leaves):
            return False
        flags = [leaf for leaf in leaves if not (leaf.is_zero or leaf.matches("constant", "none"))]
        return bool(flags) and all(removed_flag(self._names, flag) for flag in flags)

    def _is_variable(self, node: AstNode) -> bool:
        return any(assign.value != "import" for assign in self._names.definitions(node))

    def _leaves(self, node: AstNode, seen: set[Hashable]) -> list[AstNode]:
        node = node.bare
        if removed_flag(self._names, node) and not self._is_variable(node):
            return [node]
        if node.matches("binary", "<<") and self._api.is_pure(node.children[0]):
            # `1 << 0` is a bit, where a plain 0 is none.
            leaves = self._leaves(node.children[1], seen)
            return [node if leaf.is_zero else leaf for leaf in leaves]
        if node.is_union:
            parts = node.children
        elif node.kind == "choice" and self._api.is_pure(node.children[0]):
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
            if self._api.is_pure(bare):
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


def rewrite_polygraphy(rewrite: Rewrite) -> None:
    steps = {"config": _rewrite_config, "network": _rewrite_network, "pins": _unwrap_pins}
    for call in rewrite.names.calls:
        kind = loader_kind(rewrite.names.path(call.children[0]))
        if kind and not rewrite.builds.is_frozen(call):
            steps[kind](rewrite, call)


def _drop(rewrite: Rewrite, call: AstNode, names: tuple[str, ...]) -> None:
    """Delete these keyword arguments of a call, with their commas."""
    given = call.children[1:]
    gone = [
        i for i, a in enumerate(given) if a.matches("keyword", *names) and rewrite.api.is_pure(a)
    ]
    rewrite.findings.edits += without_items(rewrite.program.text, [a.span for a in given], gone)


def _rewrite_config(rewrite: Rewrite, call: AstNode) -> None:
    for argument in call.children[1:]:
        if argument.matches("keyword", *FLOAT_TYPES, *QUANTIZED):
            value = argument.children[0]
            if not value.matches("constant", "false", "none"):
                branches = [] if value.kind == "constant" else [value]
                rewrite.builds.request(argument.value, call, branches)
    _drop(rewrite, call, REMOVED_KEYWORDS)


def _rewrite_network(rewrite: Rewrite, call: AstNode) -> None:
    given = call.children[1:]
    keywords = {argument.value: argument for argument in given if argument.kind == "keyword"}
    if strong := keywords.get("strongly_typed"):
        value = strong.children[0]
        if rewrite.api.is_pure(value) and not value.matches("constant", "true"):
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


def _unwrap_pins(rewrite: Rewrite, call: AstNode) -> None:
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


class NetworkFlags:
    def __init__(self, rewrite: Rewrite) -> None:
        self._rewrite, self._names, self._program = rewrite, rewrite.names, rewrite.program
        spared = self._shared_with_older_flags()
        creations = filter(rewrite.api.creates_network, rewrite.uses)
        self._calls = [use.node for use in creations if use.node not in spared]
        self._renamed: set[AstNode] = set()

    def _shared_with_older_flags(self) -> set[AstNode]:
        """Return the networks whose flags for an older TensorRT clash with the strong bit."""
        builds = self._rewrite.builds
        nodes = [] if self._rewrite.goal.has_weak_typing else self._names.nodes
        older = (node for node in nodes if node.kind == "member" and builds.is_older(node))
        flags = (node for node in older if removed_flag(self._names, node))
        return {network for flag in flags for network in builds.networks_of(flag)}

    def run(self) -> None:
        for node in self._names.nodes:
            if self._bit(node) in REMOVED_CREATION_FLAGS and node.kind == "binary":
                self._retire(node)
        if self._renamed:
            for node in self._names.nodes:
                if node.matches("assign", "+=") or node.matches("binary", "+"):
                    self._join_bits(node)
        for call in self._calls:
            self._make_strong(call)

    def _join_bits(self, addition: AstNode) -> None:
        """Turn `+` into `|` where the strong bit is added to a mask that now has it."""
        mask, bit = addition.children
        starts = self._names.definitions(mask)
        has_it = any(node in self._renamed for start in starts for node in start.walk())
        if has_it and self._bit(bit) == STRONG:
            plus = self._program.text.index("+", mask.end)
            self._rewrite.findings.edits.append(Edit(plus, plus + 1, "|"))

    def _bit(self, node: AstNode) -> str | None:
        flag = node.shifted
        values = self._names.values(flag) if flag else []
        return self._names.constant(values[0], ENUM) if len(values) == 1 else None

    def _retire(self, bit: AstNode) -> None:
        """Replace a removed flag's bit by the strong bit, or drop it if that is already set."""
        term = _outermost(bit, lambda node: node.kind in ("group", "cast"))
        union = _outermost(term, lambda node: node.is_union or node.kind == "group")
        user = _outermost(union, lambda node: node.kind in ("choice", "group", "keyword")).parent
        flag = self._names.values(bit.children[1])[0]
        if not user or self._rewrite.builds.is_frozen(flag):
            return
        is_stored = user.matches("assign", "=", "|=", "unknown") or user.matches("other", *RETURNS)
        if not (is_stored or user in self._calls):
            return
        if term.parent and term.parent.is_union and self._is_strong(union):
            self._rewrite.drop_operand(term.parent, term)
            # `flags = flags | bit` would be left as `flags = flags`.
            if term.parent.parent is user and user.statement and self._extends(user):
                self._rewrite.to_delete.add(user.statement)
        elif flag.kind == "member":
            enum = self._program.source(flag).removesuffix(flag.value)
            self._rewrite.replace(flag, enum + self._program.spell(STRONG, f"k{STRONG}"))
            self._renamed.add(bit)
        elif flag.kind == "call":  # getattr(Flag, "EXPLICIT_BATCH")
            name = flag.arguments[1]
            self._rewrite.replace(name, self._program.source(name).replace(name.value, STRONG))
            self._renamed.add(bit)

    def _is_strong(self, node: AstNode, depth: int = 6) -> bool:
        """Whether the strong bit is set, whichever way the program goes."""
        node = node.bare
        if node in self._renamed or self._bit(node) == STRONG:
            return True
        if node.is_union:
            return any(self._is_strong(child, depth) for child in node.children)
        if node.kind == "choice":
            return all(self._is_strong(child, depth) for child in node.children[1:])
        starts = self._starts(node) if depth else None
        return starts is not None and all(self._stays_strong(s, node, depth - 1) for s in starts)

    def _starts(self, variable: AstNode) -> list[AstNode] | None:
        """Return the assignments that set a variable anew, if all others only add bits."""
        is_older = self._rewrite.builds.is_older
        definitions = [each for each in self._names.definitions(variable) if not is_older(each)]
        only_adds = all(assign.value in ("=", "|=") for assign in definitions)
        if not (only_adds and self._names.is_in_sight(variable)):
            return None
        return [d for d in definitions if d.value == "=" and not self._extends(d)] or None

    def _extends(self, assign: AstNode) -> bool:
        value, own = assign.children[-1], self._names.variable(assign.children[0])
        return value.is_union and any(self._names.variable(c) == own for c in value.children)

    def _stays_strong(self, start: AstNode, read: AstNode, depth: int) -> bool:
        return self._is_strong(start.children[1], depth) or any(
            start.end <= later.start < read.start
            and later.enclosing("block") is start.enclosing("block")
            and (later.value == "|=" or self._extends(later))
            and self._is_strong(later.children[1], 0)
            for later in self._names.definitions(read)
        )

    def _make_strong(self, call: AstNode) -> None:
        if any(argument.matches("keyword", "*", "**") for argument in call.children):
            return
        if not call.arguments:
            if bit := self._strong_bit(call):
                self._rewrite.insert(call.end - 1, bit)
            return
        flags = call.arguments[0]
        if (blanks := self._blanks(flags)) is not None:
            for blank in blanks:
                # In `(uint32_t)0`, the cast would bind to the shift's first operand.
                follows_cast = self._program.text[: blank.start].rstrip().endswith(")")
                if bit := self._strong_bit(blank):
                    # The braces of `T flags{}` have to stay.
                    is_braced = blank.kind == "list" and blank.parent is not call
                    form = "{{{}}}" if is_braced and not self._program.is_python else "{}"
                    self._rewrite.replace(blank, f"({bit})" if follows_cast else form.format(bit))
        elif bit := self._strong_bit(flags):
            is_logical = flags.matches("binary", "or", "and")
            is_loose = is_logical or flags.kind in ("choice", "assign", "other")
            self._rewrite.insert(flags.start, "(" if is_loose else "")
            self._rewrite.insert(flags.end, f"{')' if is_loose else ''} | {bit}")

    def _blanks(self, node: AstNode, depth: int = 6) -> list[AstNode] | None:
        """Return the empty masks whose replacement makes a mask strong. None if that fails."""
        if self._is_strong(node) or self._rewrite.builds.is_older(node):
            return []
        bare = node.bare
        # Bit 0 was EXPLICIT_BATCH, and a flag that was not shifted did not set its own bit.
        is_first_bit = bare.matches("number", "1") or (bare.shifted and bare.shifted.is_zero)
        is_unshifted = self._names.constant(bare, ENUM) in ("EXPLICIT_BATCH", STRONG)
        if bare.is_zero or is_first_bit or is_unshifted:
            return [bare]
        if bare.kind == "choice":
            parts = bare.children[1:]
        elif depth and (starts := self._starts(bare)) and self._is_private(bare, starts):
            parts = [s.children[1] for s in starts if not self._stays_strong(s, bare, depth - 1)]
        else:
            return None
        found = [self._blanks(part, depth - 1) for part in parts]
        return None if None in found else [blank for each in found for blank in each or []]

    def _is_private(self, variable: AstNode, starts: list[AstNode]) -> bool:
        is_only_passed = self._names.flows_only_to(variable, lambda user: user in self._calls)
        return is_only_passed and not any(map(self._rewrite.builds.is_frozen, starts))

    def _strong_bit(self, at: AstNode) -> str | None:
        if not self._program.is_python:
            return f"1U << static_cast<uint32_t>(nvinfer1::{ENUM}::k{STRONG})"
        if (enum := self._enum_spelling(at)) is None:
            problem = "TensorRT is not imported here, so the network stays weakly typed"
            self._rewrite.findings.note(at.start, problem, f"Pass it the bit of {ENUM}.{STRONG}.")
            return None
        return f"1 << int({enum}.{STRONG})"

    def _enum_spelling(self, at: AstNode) -> str | None:
        """Return how Python code at this place can name the flags' enum, importing it if needed."""
        siblings = []
        for node in self._names.visible_imports(at):
            name, path = node.children[0].value, self._names.path(node.children[1])
            if path == (TENSORRT,):
                return ENUM if name == "*" else f"{name}.{ENUM}"
            if path == (TENSORRT, ENUM):
                return name
            siblings += [node] if len(path) == 2 and path[0] == TENSORRT else []
        for node in at.home.find("member"):
            if self._names.path(node.children[0]) == (TENSORRT,):
                return f"{self._program.source(node.children[0])}.{ENUM}"
        if siblings:
            self._rewrite.insert(siblings[0].start, f"{ENUM}, ")
            return ENUM
        return None


def _outermost(node: AstNode, is_wrapper: Callable[[AstNode], bool]) -> AstNode:
    while node.parent and is_wrapper(node.parent):
        node = node.parent
    return node
