"""One small syntax tree for Python and C++, so that each rewrite is written once.

    kind       value                     children
    name       the identifier
    module     an imported dotted path
    member     the attribute             object
    call                                 callee, arguments
    keyword    the argument's name       value
    number, string, constant             (a constant is "true", "false" or "none")
    binary, unary   the operator         operands (the logical ones are "and", "or", "not")
    group, cast                          operand
    choice                               test, if true, if false
    list       "tuple" for a tuple       elements
    index                                object, index
    assign     the operator              target, value
    statement                            expressions
    block      "{", "indented", "bare" (needs a statement) or "free"
    if         "#" in the preprocessor   arms
    arm                                  test (but for `else`), block
    loop, try                            anything, with blocks among it
    function, class   the name           parameters or bases, block
    other      the parser's own name     anything

Every binding of a name is an `assign`. Its operator can also be "in" (a loop's variable),
"import", or "unknown" (a parameter, say), and only with "unknown" can the value be missing.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field

from castguard.base.text import one_line

JUMPS = ("Continue", "Break", "continue_statement", "break_statement")
CASES = ("MatchCase", "case_statement")
RETURNS = ("Return", "return_statement")


@dataclass(eq=False)
class AstNode:
    kind: str
    start: int
    end: int
    value: str = ""
    children: list["AstNode"] = field(default_factory=list)
    # On an `assign` that declares its target: the type as written.
    declared: str | None = None
    # On an `arm`: where its keywords and test end.
    header_end: int = 0
    parent: "AstNode | None" = field(default=None, repr=False)

    def __post_init__(self) -> None:
        for child in self.children:
            child.parent = self

    @property
    def span(self) -> tuple[int, int]:
        return self.start, self.end

    @property
    def bare(self) -> "AstNode":
        """The expression without its parentheses and casts."""
        node = self
        while node.kind in ("group", "cast"):
            node = node.children[0]
        return node

    @property
    def arguments(self) -> list["AstNode"]:
        """A call's arguments, with keywords stripped of their names."""
        return [c.children[0] if c.kind == "keyword" else c for c in self.children[1:]]

    @property
    def callee(self) -> str:
        """The name of the function or method that a call calls. Empty for any other node."""
        return self.children[0].value if self.kind == "call" else ""

    @property
    def statement(self) -> "AstNode | None":
        """The statement that this expression is directly in, if any."""
        return self.parent if self.is_child_of("statement") else None

    @property
    def home(self) -> "AstNode":
        """The enclosing function, or else the root."""
        return self.enclosing("function") or self.lineage()[-1]

    @property
    def shifted(self) -> "AstNode | None":
        """The `x` of `1 << int(x)`."""
        node = self.bare
        is_bit = node.matches("binary", "<<") and node.children[0].bare.matches("number", "1")
        return node.children[1].bare if is_bit else None

    @property
    def is_union(self) -> bool:
        return self.matches("binary", "|", "+")

    @property
    def is_zero(self) -> bool:
        node = self.bare
        return node.matches("number", "0") or (node.kind == "list" and not node.children)

    def is_child_of(self, kind: str, *values: str) -> bool:
        return self.parent is not None and self.parent.matches(kind, *values)

    def matches(self, kind: str, *values: str) -> bool:
        return self.kind == kind and (not values or self.value in values)

    def walk(self) -> Iterator["AstNode"]:
        pending = [self]
        while pending:
            yield (node := pending.pop())
            pending += reversed(node.children)

    def find(self, kind: str, *values: str) -> list["AstNode"]:
        """Return the matching nodes at or below this one."""
        return [node for node in self.walk() if node.matches(kind, *values)]

    def ancestors(self) -> Iterator["AstNode"]:
        node = self.parent
        while node:
            yield node
            node = node.parent

    def lineage(self) -> list["AstNode"]:
        return [self, *self.ancestors()]

    def enclosing(self, *kinds: str) -> "AstNode | None":
        return next((node for node in self.ancestors() if node.kind in kinds), None)

    def contains(self, other: "AstNode") -> bool:
        return other is self or self in other.ancestors()


@dataclass(frozen=True)
class Program:
    text: str
    root: AstNode
    is_python: bool

    def source(self, node: AstNode) -> str:
        return self.text[node.start : node.end]

    def quoted(self, node: AstNode) -> str:
        """Return a node's text, shortened for a message."""
        return f"`{one_line(self.source(node), 70)}`"

    def spell(self, python: str, cpp: str) -> str:
        return python if self.is_python else cpp
