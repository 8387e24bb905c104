"""The state that the rewrites of one Python or C++ program share."""

from castguard.commands.migrate import edits
from castguard.commands.migrate.api import Api, Use
from castguard.commands.migrate.builds import Builds
from castguard.commands.migrate.edits import Edit
from castguard.commands.migrate.findings import Findings, Request
from castguard.commands.migrate.names import NameResolver
from castguard.commands.migrate.tree import CASES, AstNode, Program
from castguard.commands.migrate.versions import Goal

TODO = "TODO(castguard):"


class Rewrite:
    def __init__(self, program: Program, goal: Goal) -> None:
        self.program, self.goal = program, goal
        self.names = NameResolver(program)
        self.api = Api(self.names)
        self.builds = Builds(self.api, goal)
        self.findings = Findings()
        self.to_delete: set[AstNode] = set()

    @property
    def uses(self) -> list[Use]:
        """The uses that may be rewritten."""
        return [use for use in self.api.uses if not self.builds.is_frozen(use.node)]

    def replace(self, node: AstNode, text: str) -> None:
        self.findings.edits.append(Edit(node.start, node.end, text))

    def insert(self, offset: int, text: str) -> None:
        self.findings.edits.append(Edit(offset, offset, text))

    def drop_items(self, items: list[AstNode], gone: set[int]) -> None:
        """Delete the arguments or list elements at these indices, with their commas."""
        spans = [item.span for item in items]
        self.findings.edits += edits.without_items(self.program.text, spans, gone)

    def drop_operand(self, operation: AstNode, operand: AstNode) -> None:
        """Delete one side of a binary operation, with the operator."""
        text, (left, right) = self.program.text, operation.children
        if operand is left:
            self.findings.edits.append(Edit(left.start, right.start))
            return
        # On a line of its own, it goes without the comment on the line before.
        before = edits.before_on_line(text, right.start)
        whole = edits.whole_lines(text, right.start - len(before), right.end)
        ends_line = edits.after_on_line(text, right.end).strip()[:1] in "#/"
        is_enclosed = ends_line and "\\" not in text[left.end : right.start]
        is_alone = is_enclosed and before.strip() == operation.value
        self.findings.edits.append(whole if whole and is_alone else Edit(left.end, right.end))

    def delete(self, use: Use) -> bool:
        """Delete a use, if it is a whole statement that does nothing else."""
        statement = use.node.statement
        if not statement or not all(map(self.api.is_pure, [use.owner, *use.arguments])):
            return False
        self.to_delete.add(statement)
        return True

    def request(
        self, precision: str, node: AstNode, branches: frozenset[AstNode] = frozenset()
    ) -> None:
        """Record that the build which `node` serves asked for a precision."""
        taken = {n for n in node.ancestors() if n.kind == "arm" or n.matches("other", *CASES)}
        taken |= {n for n in node.lineage() if n.is_child_of("choice")}
        if (function := node.enclosing("function")) and self.builds.is_optional(function):
            taken.add(function)
        for build in self.builds.served_by(node):
            build.requests.append(Request(precision, branches | taken))

    def leave_todo(self, node: AstNode, text: str) -> None:
        """Add a TODO, listed until it is deleted, above the nearest statement to start a line."""
        source = self.program.text
        *inner, top = (outer.start for outer in node.lineage() if outer.is_child_of("block"))
        first = next((at for at in inner if not edits.before_on_line(source, at).strip()), top)
        start = edits.line_start(source, first)
        line = source[start : edits.next_line(source, start)]
        indent = line[: len(line) - len(line.lstrip(" \t"))]
        end = "\r\n" if line.endswith("\r\n") else "\n"
        self.insert(start, f"{indent}{self.program.spell('#', '//')} {TODO} {text}{end}")
