"""The state that the rewrites of one Python or C++ program share."""

from castguard.commands.migrate.api import Api, Use
from castguard.commands.migrate.builds import Builds
from castguard.commands.migrate.conditions import Conditions
from castguard.commands.migrate.edits import Edit, before_on_line, line_start, next_line
from castguard.commands.migrate.findings import Findings
from castguard.commands.migrate.goal import Goal
from castguard.commands.migrate.intent import Request
from castguard.commands.migrate.masks import without_operand
from castguard.commands.migrate.names import NameResolver
from castguard.commands.migrate.tree import Node, Program

TODO = "TODO(castguard):"


class Rewrite:
    def __init__(self, program: Program, goal: Goal) -> None:
        self.program, self.goal = program, goal
        self.names = NameResolver(program)
        self.api = Api(self.names)
        self.conditions = Conditions(self.api)
        self.builds = Builds(self.api, goal)
        self.findings = Findings()
        self.doomed: set[Node] = set()

    @property
    def uses(self) -> list[Use]:
        """The uses that may be rewritten."""
        return [use for use in self.api.uses if not self.builds.is_frozen(use.node)]

    def replace(self, node: Node, text: str) -> None:
        self.findings.edits.append(Edit(node.start, node.end, text))

    def insert(self, offset: int, text: str) -> None:
        self.findings.edits.append(Edit(offset, offset, text))

    def keep_only(self, node: Node, part: Node) -> None:
        self.findings.edits += [Edit(node.start, part.start), Edit(part.end, node.end)]

    def drop_operand(self, operation: Node, operand: Node) -> None:
        self.findings.edits.append(without_operand(self.program.text, operation, operand))

    def delete(self, use: Use) -> bool:
        """Delete a use, if it is a whole statement that does nothing else."""
        if not use.statement or not all(map(self.conditions.is_pure, [use.owner, *use.arguments])):
            return False
        self.doomed.add(use.statement)
        return True

    def request(self, precision: str, node: Node, branches: frozenset[Node] = frozenset()) -> None:
        """Record that the build which `node` serves asked for a precision."""
        taken = {outer for outer in node.ancestors() if outer.kind == "arm" or _is_case(outer)}
        taken |= {n for n in [node, *node.ancestors()] if n.parent and n.parent.kind == "choice"}
        if (function := node.enclosing("function")) and self.builds.is_optional(function):
            taken.add(function)
        for build in self.builds.served_by(node):
            build.requests.append(Request(precision, branches | taken))

    def leave_todo(self, node: Node, text: str) -> None:
        """A comment above a statement, which is listed until the user deletes it."""
        source = self.program.text
        statement = next(
            outer
            for outer in [node, *node.ancestors()]
            if outer.parent
            and outer.parent.kind == "block"
            and (not before_on_line(source, outer.start).strip() or not outer.parent.parent)
        )
        start = line_start(source, statement.start)
        line = source[start : next_line(source, start)]
        indent = line[: len(line) - len(line.lstrip(" \t"))]
        end = "\r\n" if line.endswith("\r\n") else "\n"
        self.insert(start, f"{indent}{self.program.spell('#', '//')} {TODO} {text}{end}")


def _is_case(node: Node) -> bool:
    return node.matches("other", "case_statement", "MatchCase")
