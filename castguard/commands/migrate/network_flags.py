"""Make each network strongly typed, and keep its other creation flags."""

from collections.abc import Callable

from castguard.commands.migrate.api import Use
from castguard.commands.migrate.builder_flags import removed_flag
from castguard.commands.migrate.edits import Edit
from castguard.commands.migrate.masks import flows_only_to, is_union, is_zero, shifted
from castguard.commands.migrate.names import TENSORRT
from castguard.commands.migrate.rewrite import Rewrite
from castguard.commands.migrate.tree import RETURNS, Node

ENUM, STRONG = "NetworkDefinitionCreationFlag", "STRONGLY_TYPED"
REMOVED_CREATION_FLAGS = ("EXPLICIT_BATCH", "EXPLICIT_PRECISION")


class NetworkFlags:
    def __init__(self, rewrite: Rewrite) -> None:
        self._rewrite, self._names, self._program = rewrite, rewrite.names, rewrite.program
        spared = self._shared_with_older_flags()
        self._calls = [
            use
            for use in rewrite.uses
            if rewrite.api.creates_network(use) and use.node not in spared
        ]
        self._renamed: set[Node] = set()

    def _shared_with_older_flags(self) -> set[Node]:
        """The strong bit would clash with an older arm's flags, and TensorRT 11 does without it."""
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
        for use in self._calls:
            self._make_strong(use)

    def _join_bits(self, addition: Node) -> None:
        """A mask that now holds the strong bit would carry into the next if it were added again."""
        mask, bit = addition.children
        starts = self._names.definitions(mask)
        has_it = any(node in self._renamed for start in starts for node in start.walk())
        if has_it and self._bit(bit) == STRONG:
            plus = self._program.text.index("+", mask.end)
            self._rewrite.findings.edits.append(Edit(plus, plus + 1, "|"))

    def _bit(self, node: Node) -> str | None:
        flag = shifted(node)
        values = self._names.values(flag) if flag else []
        return self._names.constant(values[0], ENUM) if len(values) == 1 else None

    def _retire(self, bit: Node) -> None:
        """The bit of a removed flag becomes the strong one, or goes if that is beside it."""
        term = _outermost(bit, lambda node: node.kind in ("group", "cast"))
        union = _outermost(term, lambda node: is_union(node) or node.kind == "group")
        user = _outermost(union, lambda node: node.kind in ("choice", "group", "keyword")).parent
        flag = self._names.values(bit.children[1])[0]
        if not user or not self._takes_mask(user) or self._rewrite.builds.is_frozen(flag):
            return
        if term.parent and is_union(term.parent) and self._is_strong(union):
            self._rewrite.drop_operand(term.parent, term)
            # `flags = flags | bit` would be left as `flags = flags`.
            statement = user.parent if term.parent.parent is user else None
            if statement and statement.kind == "statement" and self._extends(user):
                self._rewrite.doomed.add(statement)
        elif flag.kind == "member":
            enum = self._program.source(flag).removesuffix(flag.value)
            self._rewrite.replace(flag, enum + self._program.spell(STRONG, f"k{STRONG}"))
            self._renamed.add(bit)
        elif flag.kind == "call":  # getattr(Flag, "EXPLICIT_BATCH")
            name = flag.arguments[1]
            self._rewrite.replace(name, self._program.source(name).replace(name.value, STRONG))
            self._renamed.add(bit)

    def _takes_mask(self, node: Node) -> bool:
        is_stored = node.matches("assign", "=", "|=", "unknown")
        is_returned = node.matches("other", *RETURNS)
        return is_stored or is_returned or self._is_creation(node)

    def _is_creation(self, node: Node) -> bool:
        return any(use.node is node for use in self._calls)

    def _is_strong(self, node: Node, depth: int = 6) -> bool:
        """Whether the strong bit is set, whichever way the program goes."""
        node = node.bare
        if node in self._renamed or self._bit(node) == STRONG:
            return True
        if is_union(node):
            return any(self._is_strong(child, depth) for child in node.children)
        if node.kind == "choice":
            return all(self._is_strong(child, depth) for child in node.children[1:])
        starts = self._starts(node) if depth else None
        return starts is not None and all(self._stays_strong(s, node, depth - 1) for s in starts)

    def _starts(self, variable: Node) -> list[Node] | None:
        """The assignments that set a variable anew, if all others only add bits."""
        is_older = self._rewrite.builds.is_older
        definitions = [each for each in self._names.definitions(variable) if not is_older(each)]
        only_adds = all(assign.value in ("=", "|=") for assign in definitions)
        if not (only_adds and self._names.is_in_sight(variable)):
            return None
        return [
            assign for assign in definitions if assign.value == "=" and not self._extends(assign)
        ] or None

    def _extends(self, assign: Node) -> bool:
        value, own = assign.children[-1], self._names.variable(assign.children[0])
        return is_union(value) and any(self._names.variable(c) == own for c in value.children)

    def _stays_strong(self, start: Node, read: Node, depth: int) -> bool:
        return self._is_strong(start.children[1], depth) or any(
            start.end <= later.start < read.start
            and later.enclosing("block") is start.enclosing("block")
            and (later.value == "|=" or self._extends(later))
            and self._is_strong(later.children[1], 0)
            for later in self._names.definitions(read)
        )

    def _make_strong(self, use: Use) -> None:
        if any(argument.matches("keyword", "*", "**") for argument in use.node.children):
            return
        if not use.arguments:
            if bit := self._strong_bit(use.node):
                self._rewrite.insert(use.node.end - 1, bit)
            return
        flags = use.arguments[0]
        if (blanks := self._blanks(flags)) is not None:
            for blank in blanks:
                # In `(uint32_t)0`, the cast would bind to the shift's first operand.
                follows_cast = self._program.text[: blank.start].rstrip().endswith(")")
                if bit := self._strong_bit(blank):
                    # The braces of `T flags{}` have to stay.
                    is_braced = blank.kind == "list" and blank.parent is not use.node
                    form = "{{{}}}" if is_braced and not self._program.is_python else "{}"
                    self._rewrite.replace(blank, f"({bit})" if follows_cast else form.format(bit))
        elif bit := self._strong_bit(flags):
            is_logical = flags.matches("binary", "or", "and")
            is_loose = is_logical or flags.kind in ("choice", "assign", "other")
            self._rewrite.insert(flags.start, "(" if is_loose else "")
            self._rewrite.insert(flags.end, f"{')' if is_loose else ''} | {bit}")

    def _blanks(self, node: Node, depth: int = 6) -> list[Node] | None:
        """The spellings of "no flags" to replace so that the mask is strong, if that is enough."""
        if self._is_strong(node) or self._rewrite.builds.is_older(node):
            return []
        bare = node.bare
        # Bit 0 was EXPLICIT_BATCH, and a flag that was not shifted did not set its own bit.
        is_first_bit = bare.matches("number", "1") or ((by := shifted(bare)) and is_zero(by))
        is_unshifted = self._names.constant(bare, ENUM) in ("EXPLICIT_BATCH", STRONG)
        if is_zero(bare) or is_first_bit or is_unshifted:
            return [bare]
        if bare.kind == "choice":
            parts = bare.children[1:]
        elif depth and (starts := self._starts(bare)) and self._is_private(bare, starts):
            parts = [s.children[1] for s in starts if not self._stays_strong(s, bare, depth - 1)]
        else:
            return None
        found = [self._blanks(part, depth - 1) for part in parts]
        return None if None in found else [blank for each in found for blank in each or []]

    def _is_private(self, variable: Node, starts: list[Node]) -> bool:
        is_frozen = any(map(self._rewrite.builds.is_frozen, starts))
        return not is_frozen and flows_only_to(self._names, variable, self._is_creation)

    def _strong_bit(self, at: Node) -> str | None:
        enum = self._enum_spelling(at)
        if enum is None:
            problem = "TensorRT is not imported here, so the network stays weakly typed"
            self._rewrite.findings.note(at.start, problem, f"Pass it the bit of {ENUM}.{STRONG}.")
            return None
        return self._program.spell(
            f"1 << int({enum}.{STRONG})", f"1U << static_cast<uint32_t>({enum}::k{STRONG})"
        )

    def _enum_spelling(self, at: Node) -> str | None:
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
        function = at.enclosing("function") or self._program.root
        for node in function.walk():
            if node.kind == "member" and self._names.path(node.children[0]) == (TENSORRT,):
                return f"{self._program.source(node.children[0])}.{ENUM}"
        if siblings:
            self._rewrite.insert(siblings[0].start, f"{ENUM}, ")
            return ENUM
        return None


def _outermost(node: Node, is_wrapper: Callable[[Node], bool]) -> Node:
    while node.parent and is_wrapper(node.parent):
        node = node.parent
    return node
