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

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field

from castguard.base.text import one_line

JUMPS = ("Continue", "Break", "continue_statement", "break_statement")
RETURNS = ("Return", "return_statement")
_ALTERNATIVES = ("MatchCase", "case_statement", "DictElement")


@dataclass(eq=False, repr=False)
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

    # The rest is filled in by `api.Program`.
    parent: "AstNode | None" = None
    text: str = ""
    # Equal for two expressions that name the same variable, whose assignments and reads follow.
    variable: Hashable = None
    bindings: Sequence["AstNode"] = ()
    reads: Sequence["AstNode"] = ()
    # On a `function`: the calls of its name.
    callers: Sequence["AstNode"] = ()
    # The import path that it names, such as tensorrt.BuilderFlag.FP16.
    path: tuple[str, ...] = ()
    use: "Use | None" = None

    @property
    def span(self) -> tuple[int, int]:
        return self.start, self.end

    @property
    def quoted(self) -> str:
        """Its text, shortened for a message."""
        return f"`{one_line(self.text, 70)}`"

    @property
    def bare(self) -> "AstNode":
        """The expression without its parentheses and casts."""
        return self.children[0].bare if self.kind in ("group", "cast") else self

    @property
    def arguments(self) -> list["AstNode"]:
        """A call's arguments, with keywords stripped of their names."""
        return [c.children[0] if c.kind == "keyword" else c for c in self.children[1:]]

    @property
    def callee(self) -> str:
        """The name of the function or method that a call calls. Empty for any other node."""
        return self.children[0].value if self.kind == "call" else ""

    @property
    def keywords(self) -> dict[str, "AstNode"]:
        """A call's keyword arguments. Starred ones have the names "*" and "**"."""
        return {child.value: child for child in self.children if child.kind == "keyword"}

    @property
    def test(self) -> "AstNode | None":
        """An arm's test. An `else` has none."""
        return self.children[0] if len(self.children) > 1 else None

    @property
    def statement(self) -> "AstNode | None":
        """The statement that this expression is directly in, if any."""
        return self.parent if self.is_child_of("statement") else None

    @property
    def home(self) -> "AstNode":
        """The enclosing function, or else the root."""
        return self.enclosing("function") or self.lineage()[-1]

    @property
    def branches(self) -> set["AstNode"]:
        """The arms, cases and table entries that must all be taken to reach it."""
        arms = {block for block in self.around("block") if block.is_child_of("arm")}
        choices = {each for each in self.lineage() if each.is_child_of("choice")}
        return (
            arms | choices | {each for each in self.around("other") if each.value in _ALTERNATIVES}
        )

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
    def is_atom(self) -> bool:
        """Whether it needs no parentheses beside any operator."""
        return self.kind in ("name", "member", "number", "call", "index", "group", "cast")

    @property
    def is_variable(self) -> bool:
        return any(assign.value != "import" for assign in self.bindings)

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

    def lineage(self) -> list["AstNode"]:
        """Return this node and those around it, innermost first."""
        nodes = [self]
        while nodes[-1].parent:
            nodes.append(nodes[-1].parent)
        return nodes

    def around(self, *kinds: str) -> list["AstNode"]:
        """Return the nodes of these kinds that this one is in, innermost first."""
        return [node for node in self.lineage()[1:] if node.kind in kinds]

    def enclosing(self, *kinds: str) -> "AstNode | None":
        return next(iter(self.around(*kinds)), None)

    def contains(self, other: "AstNode") -> bool:
        return self in other.lineage()

    @property
    def definitions(self) -> Sequence["AstNode"]:
        """The bindings that give a variable a value, unlike a local `int flags;`."""
        return [assign for assign in self.bindings if not _only_declares(assign)] or self.bindings

    def given(self, *operators: str, depth: int = 6) -> list["AstNode"]:
        """Return what a variable gets by these operators or in a loop. Empty if that is not all."""
        found = []
        for assign in self.definitions:
            if assign.value in operators and assign.children[0].kind != "list":
                found.append(assign.children[1])
            elif assign.value == "in" and (items := assign.children[1].elements(depth)):
                found += items
            else:
                return []
        return found

    def values(self, depth: int = 6) -> list["AstNode"]:
        """Return an expression's possible values, through variables, or itself if unknown."""
        node = self.bare
        if node.kind == "choice":
            return [value for arm in node.children[1:] for value in arm.values(depth)]
        given = node.given("=", depth=depth - 1) if depth else []
        return list(dict.fromkeys(v for each in given for v in each.values(depth - 1))) or [node]

    def elements(self, depth: int = 6) -> list["AstNode"]:
        """Return the items of a literal list. Empty if something may have added to it."""
        if not all(r.parent and r.parent.value in ("in", "not in") for r in self.bare.reads):
            return []
        lists = self.values(depth)
        is_literal = all(each.kind == "list" for each in lists)
        return [item for each in lists for item in each.children] if is_literal else []


@dataclass
class Use:
    """`owner.name`, where `action` is "get", "call" or an assignment's operator."""

    node: AstNode
    owner: AstNode
    name: str
    action: str
    arguments: list[AstNode]
    # What the owner is: "config", "layer" and so on, `api.OWN`, `api.FOREIGN`, or None if unknown.
    role: str | None = None


def _only_declares(assign: AstNode) -> bool:
    is_blank = assign.declared is not None and len(assign.children) == 1
    return bool(is_blank and assign.statement and assign.enclosing("function"))
