"""Analyse and simplify conditions that test a platform gate, such as `platform_has_fast_fp16`."""

import re

from castguard.commands.migrate.api import FOREIGN, OWN, Api
from castguard.commands.migrate.edits import Edit, applied
from castguard.commands.migrate.tree import AstNode

_FAST_GATES = ("platform_has_fast_fp16", "platform_has_fast_int8")
_TF32_GATE = "platform_has_tf32"
GATES = (*_FAST_GATES, _TF32_GATE)

_PURE_FUNCTIONS = re.compile(
    r"len|range|enumerate|str|bool|any|all|hasattr|getattr|isinstance|list|tuple|set"
    r"|string|string_view|strcmp|strstr|getenv"
)
_PURE_METHODS = re.compile(
    r"get_(layer|input|output|output_type|flag|nb_layers|nb_inputs|nb_outputs)"
    r"|\w+_is_set|platform_has_\w+|lower|upper|startswith|endswith|starts_with|ends_with|split"
    r"|find|rfind|contains|count|compare|c_str|size|empty|string|search|match|fullmatch|getenv"
)
# The parts of comprehensions, slices and f-strings.
_PURE_SYNTAX = re.compile(
    r"GeneratorExp|\w+Comp|Comp\w+|Float|Formatted\w+|Slice|Colon|(Left|Right)\w+"
    r"|\w*(Equal|Than)|char_literal|character"
)


class Conditions:
    """Folds the gates to true: every GPU that TensorRT 10.12 supports has fast FP16 and INT8."""

    def __init__(self, api: Api) -> None:
        self._api, self._program = api, api.program
        self.gates: set[AstNode] = set()

    def is_pure(self, node: AstNode) -> bool:
        """Whether an expression has no side effects."""
        if node.kind == "call" and not self._is_pure_call(node):
            return False
        if node.kind == "assign" and node.value != "in":
            return False
        if node.kind == "other" and not _PURE_SYNTAX.fullmatch(node.value):
            return False
        if node.matches("binary", ">>"):  # It may read from a stream.
            return False
        return all(map(self.is_pure, node.children))

    def _is_pure_call(self, call: AstNode) -> bool:
        if use := self._api.use(call):
            if use.action == "get":
                return True
            if use.name == "get":
                # Python's `mapping.get(key)` and C++'s `pointer.get()`, but not `queue.get()`.
                is_lookup = bool(use.arguments) and use.arguments[0].kind == "string"
                return is_lookup or not (self._program.is_python or use.arguments)
            return bool(_PURE_METHODS.fullmatch(use.name)) and self._api.role(use.owner) != OWN
        return bool(_PURE_FUNCTIONS.fullmatch(call.callee))

    def find_gates(self) -> set[AstNode]:
        """Return the gates that can be taken as true."""
        found = set()
        for use in self._api.uses:
            if use.name not in GATES or use.action not in ("get", "call"):
                continue
            role = self._api.role(use.owner)
            if role == OWN or (role == FOREIGN and self._program.is_python):
                continue
            is_trivial = self.is_pure(use.owner) and self._api.names.uses_tensorrt
            if is_trivial and (use.name in _FAST_GATES or self._only_allows_tf32(use.node)):
                found.add(use.node)
        return found

    def _only_allows_tf32(self, gate: AstNode) -> bool:
        """Whether a gate guards only the TF32 flag, which a GPU without TF32 ignores."""
        arm = gate.enclosing("arm", "statement")
        if not arm or not arm.parent or arm.kind != "arm" or len(arm.parent.children) > 1:
            return False
        test, block = arm.children[0], arm.children[-1]
        operands = test.children if test.matches("binary", "and") else [test]
        uses = [self._api.use(s.children[0]) if s.children else None for s in block.children]
        return gate in operands and all(
            use
            and use.name == "set_flag"
            and [self._api.names.constant(a, "BuilderFlag") for a in use.arguments] == ["TF32"]
            for use in uses
        )

    def truth(self, node: AstNode) -> bool | None:
        """Return an expression's value if the gates decide it and it has no side effects."""
        if node in self.gates:
            return True
        if node.kind == "group":
            return self.truth(node.children[0])
        if node.matches("unary", "not"):
            inner = self.truth(node.children[0])
            return None if inner is None else not inner
        if node.matches("binary", "and", "or"):
            left, right = map(self.truth, node.children)
            decisive = node.value == "or"
            if left is not None:
                return left if left == decisive else right
            if right == decisive and self._is_test(node) and self.is_pure(node.children[0]):
                return right
        return None

    def folding(self, node: AstNode) -> list[Edit]:
        """Return the edits that take the gates out of everything under a node."""
        if (truth := self.truth(node)) is not None:
            value = self._program.spell(str(truth), str(truth).lower())
            return [Edit(*node.span, self._space(node.start - 1) + value + self._space(node.end))]
        if (survivor := self._survivor(node)) is not None:
            before = Edit(node.start, survivor.start, self._space(node.start - 1))
            after = Edit(survivor.end, node.end, self._space(node.end))
            return [before, after, *self.folding(survivor)]
        return [edit for child in node.children for edit in self.folding(child)]

    def _space(self, neighbour: int) -> str:
        """Return a space if a word is at `neighbour`, as in `return(gate)` without parentheses."""
        return " " if self._program.text[neighbour : neighbour + 1].isalnum() else ""

    def _survivor(self, node: AstNode) -> AstNode | None:
        if node.kind == "choice" and (truth := self.truth(node.children[0])) is not None:
            # In C++ the other arm has a say in the result's type.
            return node.children[1 if truth else 2] if self._program.is_python else None
        if node.matches("binary", "and", "or"):
            left, right = node.children
            neutral = node.value == "and"
            if self.truth(left) == neutral and (self._program.is_python or self._is_test(node)):
                return right
            if self.truth(right) == neutral and (self._is_test(node) or _is_boolean(left)):
                return left
        return None

    def _is_test(self, node: AstNode) -> bool:
        """Whether only the truth of the value matters."""
        if (parent := node.parent) is None:
            return False
        if parent.kind == "group" or parent.matches("binary", "and", "or"):
            return self._is_test(parent)
        if parent.kind == "assign":
            return parent.declared == "bool" and parent.value == "=" and not self._program.is_python
        is_first = parent.children[0] is node
        return (is_first and parent.kind in ("arm", "choice")) or parent.matches("unary", "not")

    def negated(self, test: AstNode, edits: list[Edit]) -> str:
        text = self._program.text
        while test.kind == "group" and "\n" not in self._program.source(test):
            test = test.children[0]
        test = self._survivor(test) or test
        if test.matches("unary", "not"):
            return self.operand(test.children[0], edits)
        if test.matches("binary", "==", "!="):
            left, right = (applied(text, edits, child.span) for child in test.children)
            return f"{left} {'!=' if test.value == '==' else '=='} {right}"
        inner = applied(text, edits, test.span)
        is_tight = test.kind in ("name", "member", "call", "index", "group")
        return self._program.spell("not ", "!") + (inner if is_tight else f"({inner})")

    def operand(self, test: AstNode, edits: list[Edit]) -> str:
        """Return a test's text, in parentheses if it needs them beside `and`."""
        inner = applied(self._program.text, edits, test.span)
        is_loose = test.kind in ("choice", "assign", "other") or test.matches("binary", "or")
        return f"({inner})" if is_loose else inner

    def exclude_each_other(self, first: AstNode, second: AstNode) -> bool:
        """Whether two tests compare one thing with different strings."""
        pair = [first.bare, second.bare]
        if not all(t.matches("binary", "==") and t.children[1].kind == "string" for t in pair):
            return False
        subjects = {self._program.source(test.children[0]) for test in pair}
        return len(subjects) == 1 and len({test.children[1].value for test in pair}) == 2


def _is_boolean(node: AstNode) -> bool:
    is_comparison = node.matches("binary", "==", "!=", "<", ">", "<=", ">=", "in", "is", "is not")
    return is_comparison or node.matches("unary", "not")
