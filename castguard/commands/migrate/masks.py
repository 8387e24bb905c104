"""Bit masks such as `1 << int(Flag.A) | 1 << int(Flag.B)`, for both kinds of flag."""

from collections.abc import Callable

from castguard.commands.migrate.edits import Edit, after_on_line, before_on_line, whole_lines
from castguard.commands.migrate.names import NameResolver
from castguard.commands.migrate.tree import Node


def shifted(node: Node) -> Node | None:
    """The `x` of `1 << int(x)`."""
    node = node.bare
    if node.matches("binary", "<<") and node.children[0].bare.matches("number", "1"):
        return node.children[1].bare
    return None


def is_union(node: Node) -> bool:
    return node.matches("binary", "|", "+")


def is_zero(node: Node) -> bool:
    node = node.bare
    return node.matches("number", "0") or (node.kind == "list" and not node.children)


def without_operand(text: str, operation: Node, operand: Node) -> Edit:
    left, right = operation.children
    if operand is left:
        return Edit(left.start, right.start)
    # On a line of its own, it goes without the comment on the line before.
    before = before_on_line(text, right.start)
    starts_line = before.strip() == operation.value
    whole = whole_lines(text, right.start - len(before), right.end) if starts_line else None
    is_enclosed = (
        after_on_line(text, right.end).strip()[:1] in "#/"
        and "\\" not in text[left.end : right.start]
    )
    return whole if whole and is_enclosed else Edit(left.end, right.end)


def flows_only_to(names: NameResolver, variable: Node, is_sink: Callable[[Node], bool]) -> bool:
    """Whether a variable's value ends up nowhere but in the statements or calls that take it."""
    seen = {names.variable(variable)}
    pending = list(names.reads(variable))
    while pending:
        node = pending.pop()
        while (parent := node.parent) and _passes_on(parent, node):
            node = parent
        if parent and is_sink(parent):
            continue
        if (
            not parent
            or parent.kind != "assign"
            or parent.children[0].kind not in ("name", "member")
        ):
            return False
        if (target := names.variable(parent.children[0])) not in seen:
            seen.add(target)
            pending += names.reads(parent.children[0])
    return True


def _passes_on(parent: Node, child: Node) -> bool:
    if parent.kind == "choice":
        return child is not parent.children[0]
    return parent.kind in ("group", "cast", "keyword") or parent.matches("binary", "|", "+", "<<")
