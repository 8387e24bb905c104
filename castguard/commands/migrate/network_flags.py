"""Make each network strongly typed, and keep its other creation flags."""

from collections.abc import Callable

from castguard.commands.migrate.builder_flags import removed_flag
from castguard.commands.migrate.edits import Edit
from castguard.commands.migrate.names import TENSORRT
from castguard.commands.migrate.rewrite import Rewrite
from castguard.commands.migrate.tree import RETURNS, AstNode

ENUM, STRONG = "NetworkDefinitionCreationFlag", "STRONGLY_TYPED"
REMOVED_CREATION_FLAGS = ("EXPLICIT_BATCH", "EXPLICIT_PRECISION")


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
        return {
            network
            for node in (() if self._rewrite.goal.has_weak_typing else self._names.nodes)
            if node.kind == "member" and builds.is_older(node) and removed_flag(self._names, node)
            for network in builds.networks_of(node)
        }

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
        enum = self._enum_spelling(at)
        if enum is None:
            problem = "TensorRT is not imported here, so the network stays weakly typed"
            self._rewrite.findings.note(at.start, problem, f"Pass it the bit of {ENUM}.{STRONG}.")
            return None
        return self._program.spell(
            f"1 << int({enum}.{STRONG})", f"1U << static_cast<uint32_t>({enum}::k{STRONG})"
        )

    def _enum_spelling(self, at: AstNode) -> str | None:
        if not self._program.is_python:
            return f"nvinfer1::{ENUM}"
        siblings = []
        for node in self._names.visible_imports(at):
            name, path = node.children[0].value, self._names.path(node.children[1])
            if path == (TENSORRT,):
                return ENUM if name == "*" else f"{name}.{ENUM}"
            if path == (TENSORRT, ENUM):
                return name
            siblings += [node] if len(path) == 2 and path[0] == TENSORRT else []
        for node in at.home.walk():
            if node.kind == "member" and self._names.path(node.children[0]) == (TENSORRT,):
                return f"{self._program.source(node.children[0])}.{ENUM}"
        if siblings:
            self._rewrite.insert(siblings[0].start, f"{ENUM}, ")
            return ENUM
        return None


def _outermost(node: AstNode, is_wrapper: Callable[[AstNode], bool]) -> AstNode:
    while node.parent and is_wrapper(node.parent):
        node = node.parent
    return node
