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
    block      "{", "indented", "bare" (must hold a statement) or "free"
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

JUMPS = ("Continue", "Break", "continue_statement", "break_statement")
RETURNS = ("Return", "return_statement")


@dataclass(eq=False)
class Node:
    kind: str
    start: int
    end: int
    value: str = ""
    children: list["Node"] = field(default_factory=list)
    # On an `assign` that declares its target: the type as written.
    declared: str | None = None
    # On an `arm`: where its keywords and test end.
    header_end: int = 0
    parent: "Node | None" = field(default=None, repr=False)

    def __post_init__(self) -> None:
        for child in self.children:
            child.parent = self

    @property
    def span(self) -> tuple[int, int]:
        return self.start, self.end

    @property
    def bare(self) -> "Node":
        """The expression without its parentheses and casts."""
        node = self
        while node.kind in ("group", "cast"):
            node = node.children[0]
        return node

    @property
    def arguments(self) -> list["Node"]:
        """A call's arguments, with keywords stripped of their names."""
        return [c.children[0] if c.kind == "keyword" else c for c in self.children[1:]]

    def matches(self, kind: str, *values: str) -> bool:
        return self.kind == kind and (not values or self.value in values)

    def walk(self) -> Iterator["Node"]:
        pending = [self]
        while pending:
            yield (node := pending.pop())
            pending += reversed(node.children)

    def ancestors(self) -> Iterator["Node"]:
        node = self.parent
        while node:
            yield node
            node = node.parent

    def enclosing(self, *kinds: str) -> "Node | None":
        return next((node for node in self.ancestors() if node.kind in kinds), None)

    def holds(self, other: "Node") -> bool:
        return other is self or self in other.ancestors()


@dataclass(frozen=True)
class Program:
    text: str
    root: Node
    is_python: bool

    def source(self, node: Node) -> str:
        return self.text[node.start : node.end]

    def quoted(self, node: Node, most: int = 70) -> str:
        """A node's text for a message."""
        text = " ".join(self.source(node).split())
        return f"`{text if len(text) <= most else text[:most] + '...'}`"

    def spell(self, python: str, cpp: str) -> str:
        return python if self.is_python else cpp
