"""Rewrite flags: drop a config's precision flags, and make each network strongly typed."""

import re
from collections.abc import Callable, Hashable
from itertools import permutations

from castguard.commands.migrate import spellings
from castguard.commands.migrate.api import (
    ENUM,
    OWN,
    STRONG,
    TENSORRT,
    constant,
    data_type,
    flows_only_to,
)
from castguard.commands.migrate.edits import Edit, without_items
from castguard.commands.migrate.findings import FLOAT_TYPES, QUANTIZED, Pin
from castguard.commands.migrate.rewrite import Rewrite, loader_kind
from castguard.commands.migrate.tree import RETURNS, AstNode, Use

_CONSTRAINT_KEYWORDS = ("precision_constraints", "obey_precision_constraints", "strict_types")
REMOVED_KEYWORDS = (*FLOAT_TYPES, *QUANTIZED, *_CONSTRAINT_KEYWORDS, "quantization_flags")
REMOVED_CREATION_FLAGS = ("EXPLICIT_BATCH", "EXPLICIT_PRECISION")
_SETS_BITS = ("=", "|=", "+=")
_PLUS = re.compile(r"#.*|//.*|/\*(?s:.*?)\*/|(?P<plus>\+)")


def removed_flag(node: AstNode) -> str | None:
    flag = constant(node, "BuilderFlag")
    return flag if flag in spellings.REMOVED_BUILDER_FLAGS else None


def _is_sink(node: AstNode) -> bool:
    """Whether a node gives a config a flag or a mask."""
    if not (use := node.use) or len(use.arguments) != 1 or use.role == OWN:
        return False
    if use.name == "flags":
        return use.action in (*_SETS_BITS, "&=")
    return use.action == "call" and use.name in ("set_flag", "clear_flag")


class BuilderFlags:
    def __init__(self, rewrite: Rewrite) -> None:
        self._rewrite, self._program = rewrite, rewrite.program
        self._stripped: set[Hashable] = set()

    def run(self) -> None:
        for use in self._rewrite.uses:
            if use.name in spellings.QUANTIZATION_SETTERS and self._program.may_be(use, "config"):
                self._rewrite.delete(use)
            elif _is_sink(use.node):
                if use.name != "clear_flag":
                    self._record(use.arguments[0], use.node, set())
                if self._changes_nothing(use):
                    self._rewrite.delete(use)
                elif use.name == "flags":
                    self._strip(use.arguments[0])

    def _record(self, node: AstNode, sink: AstNode, branches: set[AstNode], depth: int = 6) -> None:
        """Record the precisions that an expression can turn on."""
        if node.matches("unary", "~") or node in self._rewrite.frozen or not depth:
            return
        if node.is_variable:
            for value in (each for assign in node.definitions for each in assign.children[1:]):
                self._record(value, sink, branches | node.branches, depth - 1)
        elif (flag := removed_flag(node)) in spellings.PRECISIONS:
            self._rewrite.builds.request(str(flag).lower(), sink, branches | node.branches)
        else:
            for child in node.children:
                self._record(child, sink, branches, depth)

    def _changes_nothing(self, use: Use) -> bool:
        if use.action != "=":
            return self._is_neutral(use.action, use.arguments[0])
        # Assigning a mask also clears TF32, unless it starts from the config's own.
        mask = use.arguments[0].bare
        return mask.matches("binary", "|", "+", "&") and any(
            old.use
            and (old.use.name, old.use.owner.variable) == ("flags", use.owner.variable)
            and self._is_neutral(mask.value, change)
            for old, change in permutations(mask.children)
        )

    def _is_neutral(self, operator: str, operand: AstNode) -> bool:
        """Whether an operand sets only removed flags or, for `&`, clears only those."""
        if not operator.startswith("&"):
            return self._is_removed(operand)
        return operand.bare.matches("unary", "~") and self._is_removed(operand.bare.children[0])

    def _is_removed(self, node: AstNode) -> bool:
        """Whether an expression consists only of removed flags."""
        leaves = self._leaves(node, set())
        if any(leaf.is_variable or leaf in self._rewrite.frozen for leaf in leaves):
            return False
        flags = [leaf for leaf in leaves if not (leaf.is_zero or leaf.matches("constant", "none"))]
        return bool(flags) and all(map(removed_flag, flags))

    def _leaves(self, node: AstNode, seen: set[Hashable]) -> list[AstNode]:
        node, parts = node.bare, []
        if node.variable in seen:
            return []
        if node.matches("binary", "<<") and self._program.is_pure(node.children[0]):
            # `1 << 0` is a bit, where a plain 0 is none.
            return [node if leaf.is_zero else leaf for leaf in self._leaves(node.children[1], seen)]
        if node.is_union or (node.kind == "choice" and self._program.is_pure(node.children[0])):
            parts = node.children[-2:]
        elif self._program.is_in_sight(node):
            parts = node.given(*_SETS_BITS)
        leaves = [leaf for part in parts for leaf in self._leaves(part, seen | {node.variable})]
        return leaves if parts else [node]

    def _strip(self, node: AstNode) -> None:
        """Take the removed flags out of a mask that is still needed."""
        bare = node.bare
        if self._is_removed(bare):
            if self._program.is_pure(bare):
                # In C++'s `T mask{x}`, the brackets have to stay.
                has_brackets = node.kind == "cast" and node.text[0] in "({"
                self._rewrite.replace(bare if has_brackets else node, "0")
        elif bare.matches("binary", "|", "+", "&"):
            for operand in bare.children:
                if self._is_neutral(bare.value, operand):
                    self._rewrite.drop_operand(bare, operand)
                else:
                    self._strip(operand)
        elif bare.kind == "choice" or bare.matches("unary", "~"):
            for child in bare.children[-2:]:
                self._strip(child)
        elif bare.variable not in self._stripped:
            self._stripped.add(bare.variable)
            if self._rewrite.frozen.isdisjoint(bare.definitions) and flows_only_to(bare, _is_sink):
                for assign in bare.definitions:
                    self._strip_definition(assign)

    def _strip_definition(self, assign: AstNode) -> None:
        if assign.value not in (*_SETS_BITS, "&=") or _is_sink(assign):
            return
        operator, value = assign.value, assign.children[1]
        if operator != "=" and assign.statement and self._is_neutral(operator, value):
            self._rewrite.to_delete.add(assign.statement)
        else:
            self._strip(value)


def rewrite_polygraphy(rewrite: Rewrite) -> None:
    steps = {"config": _rewrite_config, "network": _rewrite_network, "pins": _unwrap_pins}
    for call in rewrite.nodes:
        if call.kind == "call" and (kind := loader_kind(call.children[0])):
            steps[kind](rewrite, call)


def _drop(rewrite: Rewrite, call: AstNode, names: tuple[str, ...]) -> None:
    """Delete these keyword arguments of a call, with their commas."""
    given, program = call.children[1:], rewrite.program
    gone = [a.span for a in given if a.matches("keyword", *names) and program.is_pure(a)]
    rewrite.findings.edits += without_items(program.text, [a.span for a in given], gone)


def _rewrite_config(rewrite: Rewrite, call: AstNode) -> None:
    for name, keyword in call.keywords.items():
        value = keyword.children[0]
        if name in FLOAT_TYPES + QUANTIZED and not value.matches("constant", "false", "none"):
            rewrite.builds.request(name, call, [] if value.kind == "constant" else [value])
    _drop(rewrite, call, REMOVED_KEYWORDS)


def _rewrite_network(rewrite: Rewrite, call: AstNode) -> None:
    given, keywords = call.children[1:], call.keywords
    if strong := keywords.get("strongly_typed"):
        if rewrite.program.is_pure(strong) and not strong.children[0].matches("constant", "true"):
            rewrite.replace(strong.children[0], "True")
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
        Pin(name.value, kind)
        for name, *_, value in entries
        if name.kind == "string" and (kind := data_type(value))
    ]
    # A `**` in the table, or a name that is not literal, leaves the call to be listed.
    is_whole = len(pins) == len(entries) and "**" not in table.text
    if pins and is_whole and network.kind in ("name", "member", "call"):
        rewrite.findings.edits += [Edit(call.start, network.start), Edit(network.end, call.end)]
        for build in rewrite.builds.served_by(call):
            build.pins += pins


class NetworkFlags:
    def __init__(self, rewrite: Rewrite) -> None:
        self._rewrite, self._program = rewrite, rewrite.program
        # The strong bit would clash with the flags that a network has on an older TensorRT.
        older = () if rewrite.goal.has_weak_typing else rewrite.older
        flags = (node for node in older if node.kind == "member" and removed_flag(node))
        spared = {network for flag in flags for network in rewrite.builds.networks_of(flag)}
        creations = filter(self._program.creates_network, rewrite.uses)
        self._calls = [use.node for use in creations if use.node not in spared]
        self._renamed: set[AstNode] = set()

    def run(self) -> None:
        for shift in self._program.root.find("binary", "<<"):
            if _bit(shift) in REMOVED_CREATION_FLAGS:
                self._retire(shift)
        for node in self._rewrite.nodes if self._renamed else ():
            is_sum = node.matches("assign", "+=") or node.matches("binary", "+")
            if is_sum and any(map(_is_network_mask, node.children)):
                # Both sides may now have the strong bit, and a sum would carry it.
                tokens = _PLUS.finditer(self._program.text, node.children[0].end)
                plus = next(token for token in tokens if token["plus"])
                self._rewrite.findings.edits.append(Edit(*plus.span(), "|"))
        for call in self._calls:
            if not {"*", "**"} & set(call.keywords):
                self._make_strong(call)

    def _shows_bit(self, mask: AstNode) -> bool:
        """Whether a mask has the strong bit, whatever the values of its variables."""
        return self._blanks(mask, 0) == []

    def _retire(self, bit: AstNode) -> None:
        """Replace a removed flag's bit by the strong bit, or drop it if that is already set."""
        term = _outermost(bit, lambda node: node.kind in ("group", "cast"))
        union = _outermost(term, lambda node: node.is_union or node.kind == "group")
        user = _outermost(union, lambda node: node.kind in ("choice", "group", "keyword")).parent
        flag = bit.children[1].values()[0]
        if not user or self._rewrite.frozen & {bit, flag}:
            return
        is_stored = user.matches("assign", "=", "|=", "unknown") or user.matches("other", *RETURNS)
        if not (is_stored or user in self._calls):
            return
        if term.parent and term.parent.is_union and self._shows_bit(union):
            self._rewrite.drop_operand(term.parent, term)
        elif flag.kind != "name":
            # As `Flag.EXPLICIT_BATCH`, or as `getattr(Flag, "EXPLICIT_BATCH")`.
            self._rewrite.replace(flag, flag.text.replace(str(_bit(bit)), STRONG, 1))
            self._renamed.add(bit)

    def _starts(self, variable: AstNode) -> list[AstNode]:
        """Return the assignments that set a variable anew, if all others only add bits."""
        definitions = [each for each in variable.definitions if each not in self._rewrite.older]
        only_adds = all(assign.value in ("=", "|=") for assign in definitions)
        is_known = only_adds and self._program.is_in_sight(variable)
        return [assign for assign in definitions if not _extends(assign)] if is_known else []

    def _gets_bit_later(self, start: AstNode, read: AstNode) -> bool:
        """Whether the strong bit is sure to be added between an assignment and a read."""
        return any(
            start.end <= later.start < read.start
            and later.enclosing("block") is start.enclosing("block")
            and self._shows_bit(later.children[1])
            for later in filter(_extends, read.definitions)
        )

    def _make_strong(self, call: AstNode) -> None:
        if not call.arguments:
            if bit := self._strong_bit(call):
                self._rewrite.insert(call.end - 1, bit)
        elif (blanks := self._blanks(flags := call.arguments[0])) is not None:
            for blank in blanks:
                # In `(uint32_t)0`, the cast would bind to the shift's first operand.
                follows_cast = self._program.text[: blank.start].rstrip().endswith(")")
                if bit := self._strong_bit(blank):
                    # The braces of `T flags{}` have to stay.
                    is_braced = blank.kind == "list" and blank.parent is not call
                    form = "{{{}}}" if is_braced and not self._program.is_python else "{}"
                    self._rewrite.replace(blank, f"({bit})" if follows_cast else form.format(bit))
        elif bit := self._strong_bit(flags):
            is_tight = flags.is_atom or flags.matches("binary", "|", "<<")
            self._rewrite.insert(flags.start, "" if is_tight else "(")
            self._rewrite.insert(flags.end, f" | {bit}" if is_tight else f") | {bit}")

    def _blanks(self, node: AstNode, depth: int = 6) -> list[AstNode] | None:
        """Return the empty masks whose replacement makes a mask strong, or None if that fails.

        The list is empty if the mask has the strong bit already, whichever way the program goes.
        """
        bare = node.bare
        if bare in self._renamed or _bit(bare) == STRONG or bare in self._rewrite.older:
            return []
        if bare.is_union:
            return [] if [] in (self._blanks(child, depth) for child in bare.children) else None
        # Bit 0 was EXPLICIT_BATCH, and a flag that was not shifted did not set its own bit.
        is_first_bit = bare.matches("number", "1") or (bare.shifted and bare.shifted.is_zero)
        if bare.is_zero or is_first_bit or constant(bare, ENUM) in ("EXPLICIT_BATCH", STRONG):
            return [bare]
        if bare.kind == "choice":
            found = [self._blanks(arm, depth) for arm in bare.children[1:]]
        elif depth and (starts := self._starts(bare)):
            weak = (start for start in starts if not self._gets_bit_later(start, bare))
            found = [self._blanks(start.children[1], depth - 1) for start in weak]
            is_private = flows_only_to(bare, lambda user: user in self._calls)
            if any(found) and not (is_private and self._rewrite.frozen.isdisjoint(starts)):
                return None
        else:
            return None
        return None if None in found else [blank for each in found for blank in each or []]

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
        for node in self._program.root.find("assign", "import"):
            (name, module), arm = node.children, node.enclosing("arm")
            is_for_types = arm and arm.test and "TYPE_CHECKING" in arm.test.text
            if is_for_types or self._program.lookup(name.value, at) != name.variable:
                continue
            if module.path == (TENSORRT,):
                return ENUM if name.value == "*" else f"{name.value}.{ENUM}"
            if module.path == (TENSORRT, ENUM):
                return name.value
            siblings += [node] if module.path[:-1] == (TENSORRT,) else []
        for node in at.home.find("member"):
            if node.children[0].path == (TENSORRT,):
                return f"{node.children[0].text}.{ENUM}"
        if siblings:
            self._rewrite.insert(siblings[0].start, f"{ENUM}, ")
        return ENUM if siblings else None


def _bit(node: AstNode) -> str | None:
    """Return the network flag whose bit an expression is."""
    values = node.shifted.values() if node.shifted else []
    return constant(values[0], ENUM) if len(values) == 1 else None


def _is_network_mask(node: AstNode, depth: int = 6) -> bool:
    """Whether an expression can have a network flag's bit, also through variables."""
    bare = node.bare
    parts = [value for assign in bare.definitions for value in assign.children[1:]]
    parts += bare.children[-2:] if bare.is_union or bare.kind == "choice" else []
    return bool(_bit(bare) or (depth and any(_is_network_mask(part, depth - 1) for part in parts)))


def _extends(assign: AstNode) -> bool:
    """Whether an assignment adds bits to its variable."""
    target, value = assign.children[0], assign.children[-1]
    is_operand = value.is_union and any(each.variable == target.variable for each in value.children)
    return is_operand or assign.value == "|="


def _outermost(node: AstNode, is_wrapper: Callable[[AstNode], bool]) -> AstNode:
    while node.parent and is_wrapper(node.parent):
        node = node.parent
    return node
