"""Delete statements, and the branches and loops that were there only for them.

A gate is a test of the platform, such as `platform_has_fast_fp16`.
"""

import re
from typing import NamedTuple

from castguard.commands.migrate import edits
from castguard.commands.migrate.api import FOREIGN, OWN, Use
from castguard.commands.migrate.edits import Edit
from castguard.commands.migrate.flags import removed_flag
from castguard.commands.migrate.rewrite import Rewrite
from castguard.commands.migrate.spellings import GATES, TF32_GATE
from castguard.commands.migrate.tree import JUMPS, AstNode

_BLANK = r"(\s|//.*\n|/\*(?s:.*?)\*/)*+"
_ELSE, _NEXT_IS_ELSE = re.compile(rf"el(?=if)|else{_BLANK}"), re.compile(rf"{_BLANK}else\b")
# Making an object of any other type may have effects.
_PLAIN_TYPE = re.compile(
    r"(\w+::)?(auto|bool|char|unsigned|size_t|u?int\w*|string\w*|I[A-Z]\w+|\w+Type)"
)
_TEXT_LITERALS = ("FormattedString", "raw_string_literal")


class _Conditions:
    """Folds the gates to true: every GPU that TensorRT 10.12 supports has fast FP16 and INT8."""

    def __init__(self, rewrite: Rewrite) -> None:
        self._api, self._program = rewrite.api, rewrite.program
        self.gates = {use.node for use in rewrite.uses if self._is_true_gate(use)}

    def _is_true_gate(self, use: Use) -> bool:
        if use.name not in GATES or use.action not in ("get", "call"):
            return False
        role = self._api.role(use.owner)
        if role == OWN or (role == FOREIGN and self._program.is_python):
            return False
        is_trivial = self._api.is_pure(use.owner) and self._api.names.uses_tensorrt
        return is_trivial and (use.name != TF32_GATE or self._only_allows_tf32(use.node))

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
            if right == decisive and self._is_test(node) and self._api.is_pure(node.children[0]):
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

    def negated(self, test: AstNode, folds: list[Edit]) -> str:
        text = self._program.text
        while test.kind == "group" and "\n" not in self._program.source(test):
            test = test.children[0]
        test = self._survivor(test) or test
        if test.matches("unary", "not"):
            return self.operand(test.children[0], folds)
        if test.matches("binary", "==", "!="):
            left, right = (edits.applied(text, folds, child.span) for child in test.children)
            return f"{left} {'!=' if test.value == '==' else '=='} {right}"
        inner = edits.applied(text, folds, test.span)
        is_tight = test.kind in ("name", "member", "call", "index", "group")
        return self._program.spell("not ", "!") + (inner if is_tight else f"({inner})")

    def operand(self, test: AstNode, folds: list[Edit]) -> str:
        """Return a test's text, in parentheses if it needs them beside `and`."""
        inner = edits.applied(self._program.text, folds, test.span)
        is_loose = test.kind in ("choice", "assign", "other") or test.matches("binary", "or")
        return f"({inner})" if is_loose else inner


def _is_boolean(node: AstNode) -> bool:
    is_comparison = node.matches("binary", "==", "!=", "<", ">", "<=", ">=", "in", "is", "is not")
    return is_comparison or node.matches("unary", "not")


class _Arm(NamedTuple):
    node: AstNode
    test: AstNode | None  # None when the arm is sure to be taken.

    @property
    def block(self) -> AstNode:
        return self.node.children[-1]


class _Pruning:
    def __init__(self, rewrite: Rewrite, conditions: _Conditions) -> None:
        self._names, self._program = rewrite.names, rewrite.program
        self._text, self._is_pure = rewrite.program.text, rewrite.api.is_pure
        self._conditions, self._to_delete = conditions, rewrite.to_delete
        self._touched = {n for node in self._to_delete | conditions.gates for n in node.lineage()}
        self._inner_edits = rewrite.findings.edits + conditions.folding(self._program.root)
        self.edits = list(self._inner_edits)
        self.removed: set[AstNode] = set()
        self._visit(self._program.root)

    def removes(self, node: AstNode) -> bool:
        is_cut = any(e.start <= node.start and node.end <= e.end for e in self._inner_edits)
        return is_cut or any(outer in self.removed for outer in node.lineage())

    def _is_gone(self, node: AstNode) -> bool:
        if node not in self._touched:
            return False
        if node.kind == "if":
            return not self._kept_arms(node)
        if node.kind == "try":
            return self._is_empty(node.children[0])
        if node.kind == "loop":
            # A pragma would fall to the next statement.
            line_end = max(edits.line_start(self._text, node.start) - 1, 0)
            previous_line = edits.before_on_line(self._text, line_end)
            return "#pragma" not in previous_line and self._is_inert(node, node)
        if node.kind == "block":
            return self._is_empty(node)
        return node in self._to_delete or self._is_true_assertion(node)

    def _is_true_assertion(self, statement: AstNode) -> bool:
        call = statement.children[0] if statement.kind == "statement" else statement
        is_assertion = call.kind == "call" and call.children[0].matches("name", "assert", "ASSERT")
        return is_assertion and bool(call.arguments and self._conditions.truth(call.arguments[0]))

    def _is_empty(self, block: AstNode) -> bool:
        return all(self._is_gone(s) or self._program.source(s) == "pass" for s in block.children)

    def _is_inert(self, node: AstNode, loop: AstNode) -> bool:
        """Whether a part of a loop only picks layers, in variables that nothing else reads."""
        if node is not loop and self._is_gone(node):
            return True
        effects = (child.kind != "assign" and child.value not in JUMPS for child in node.children)
        if node.kind == "statement" and any(effects):
            return False
        if node.kind in ("loop", "block", "if", "arm", "statement"):
            return all(self._is_inert(child, loop) for child in node.children)
        if node.kind == "assign":
            target, *value = node.children
            targets = target.bare.children if target.bare.kind == "list" else [target]
            is_local = all(each.kind == "name" and self._stays_in(each, loop) for each in targets)
            is_plain = self._program.is_python or _PLAIN_TYPE.fullmatch(node.declared or "auto")
            return is_local and bool(is_plain) and all(map(self._is_pure, value))
        return node.matches("other", *JUMPS) or self._is_pure(node)

    def _stays_in(self, variable: AstNode, loop: AstNode) -> bool:
        definitions = self._names.bindings(variable)
        if not self._program.is_python:
            # A field is declared elsewhere, and a reference writes to something else.
            declared = [d for d in definitions if d.declared is not None and loop.contains(d)]
            is_reference = any("&" in self._program.source(d) for d in declared)
            return bool(declared) and not (is_reference and len(definitions) > 1)
        function = loop.enclosing("function")
        if function and function.find("other", "Global", "Nonlocal"):
            return False
        reads = (read for read in self._names.reads(variable) if not loop.contains(read))
        return all(any(_rebinds(each, read, loop) for each in definitions) for read in reads)

    def _kept_arms(self, node: AstNode) -> list[_Arm]:
        if node.value == "#":
            arms = [_Arm(arm, None) for arm in node.children]
            return [] if all(self._is_empty(arm.block) for arm in arms) else arms
        arms = []
        for written in node.children:
            test = written.children[0] if len(written.children) > 1 else None
            truth = self._conditions.truth(test) if test else True
            if truth is not False:
                arms.append(_Arm(written, None if truth else test))
            if truth:
                break
        kept: list[_Arm] = []
        for arm in reversed(arms):
            if not (self._is_empty(arm.block) and self._can_skip(arm, kept)):
                kept.insert(0, arm)
        return kept

    def _can_skip(self, arm: _Arm, later: list[_Arm]) -> bool:
        """Whether an empty arm can go without letting a later one run in its place."""
        if arm.test is None:
            return True
        excluded = (each.test and self._exclude_each_other(arm.test, each.test) for each in later)
        return self._is_pure(arm.test) and all(excluded)

    def _exclude_each_other(self, first: AstNode, second: AstNode) -> bool:
        """Whether two tests compare one thing with different strings."""
        pair = [first.bare, second.bare]
        if not all(t.matches("binary", "==") and t.children[1].kind == "string" for t in pair):
            return False
        subjects = {self._program.source(test.children[0]) for test in pair}
        return len(subjects) == 1 and len({test.children[1].value for test in pair}) == 2

    def _visit(self, node: AstNode) -> None:
        if node not in self._touched:
            return
        if node.kind == "block":
            self._visit_block(node)
        elif node.matches("if", ""):
            self._visit_if(node)
        else:
            for child in node.children:
                self._visit(child)

    def _visit_block(self, block: AstNode) -> None:
        statements = block.children
        gone = {index for index, statement in enumerate(statements) if self._is_gone(statement)}
        self.removed.update(statements[index] for index in gone)
        for index, statement in enumerate(statements):
            if index not in gone:
                self._visit(statement)
        if len(gone) == len(statements) and block.value in ("indented", "bare"):
            self.edits.append(Edit(*statements[0].span, self._program.spell("pass", "{}")))
            gone.remove(0)
        self.edits += edits.without_items(self._text, [each.span for each in statements], gone)

    def _visit_if(self, node: AstNode) -> None:
        count = len(self.edits)
        kept = self._kept_arms(node)
        tests = {arm.node: self._test_text(arm) for arm in kept}
        if len(kept) > 1 and (skip := kept[-2].test) and self._can_invert(kept[-2]):
            # `if a: nothing, else: b` is `if not a: b`.
            last = kept.pop()
            parts = [self._conditions.negated(skip, self._inner_edits)]
            parts += [self._conditions.operand(last.test, self._inner_edits)] if last.test else []
            tests[last.node] = self._program.spell(" and ", " && ").join(parts)
            kept[-1] = last
        self._drop_arms(node, [arm.node for arm in kept])
        if tests[kept[0].node] is None:
            self._unwrap(node, kept[0].node)
        else:
            for arm in kept:
                self._set_header(arm, tests[arm.node], is_first=arm is kept[0])
        if len(self.edits) > count and self._precedes_else(node):
            # Without braces, an outer `else` could now pair with this `if`.
            self.edits += [Edit(node.start, node.start, "{ "), Edit(node.end, node.end, " }")]
        for arm in kept:
            self._visit(arm.block)

    def _precedes_else(self, node: AstNode) -> bool:
        return not self._program.is_python and bool(_NEXT_IS_ELSE.match(self._text, node.end))

    def _can_invert(self, arm: _Arm) -> bool:
        is_plain = not arm.node.children[0].matches("other", "condition_clause")
        return is_plain and self._is_empty(arm.block)

    def _test_text(self, arm: _Arm) -> str | None:
        return edits.applied(self._text, self._inner_edits, arm.test.span) if arm.test else None

    def _drop_arms(self, node: AstNode, kept: list[AstNode]) -> None:
        arms = node.children
        first = arms.index(kept[0])
        if first:
            self.edits.append(Edit(node.start, kept[0].start))
        self.removed.update(arm for arm in arms if arm not in kept)
        for previous, arm in zip(arms[first:], arms[first + 1 :], strict=False):
            if arm in kept:
                continue
            gap = self._text[previous.end : arm.start]
            # A line comment before the arm must keep its line end.
            start = arm.start if gap.strip() else previous.end
            # Before an outer `else`, the line stays for the closing brace.
            whole = None if self._precedes_else(node) else edits.whole_lines(self._text, *arm.span)
            self.edits.append(whole or Edit(start, arm.end))

    def _set_header(self, arm: _Arm, test: str | None, is_first: bool) -> None:
        node = arm.node
        had_test = len(node.children) > 1
        if test is None:
            if had_test:
                self.edits.append(Edit(node.start, node.header_end, "else"))
        elif had_test and test == self._test_text(arm):
            if is_first and (keyword := _ELSE.match(self._text, node.start)):
                self.edits.append(Edit(*keyword.span()))
        else:
            word = "if" if is_first else self._program.spell("elif", "else if")
            header = self._program.spell(f"{word} {test}", f"{word} ({test})")
            self.edits.append(Edit(node.start, node.header_end, header))

    def _unwrap(self, node: AstNode, arm: AstNode) -> None:
        """Put an arm that is always taken in the place of its `if`."""
        block, text = arm.children[-1], self._text
        statements = block.children
        is_spread = "\n" in text[arm.header_end : statements[0].start]
        starts_line = not edits.before_on_line(text, node.start).strip()
        if block.value == "indented":
            header_end = edits.next_line(text, arm.header_end)
        elif is_spread and starts_line and block.value != "bare" and self._can_unbrace(node, block):
            header_end = edits.next_line(text, block.start)
            self.edits.append(
                Edit(edits.line_start(text, block.end - 1), edits.next_line(text, block.end))
            )
        else:
            self.edits.append(Edit(arm.start, block.start))
            return
        self.edits.append(Edit(edits.line_start(text, node.start), header_end))
        self._dedent(block, header_end, len(edits.before_on_line(text, node.start)))

    def _can_unbrace(self, node: AstNode, block: AstNode) -> bool:
        text = self._text
        closing = edits.before_on_line(text, block.end - 1) + edits.after_on_line(text, node.end)
        is_laid_out = not (edits.after_on_line(text, block.start + 1) + closing).strip()
        # The braces end the life of whatever is declared between them, also by a directive's arm.
        declares = any(
            n.declared is not None or n.value == "function_declarator" for n in block.walk()
        )
        return is_laid_out and not declares and bool(node.parent and node.parent.value != "bare")

    def _dedent(self, block: AstNode, line: int, outer: int) -> None:
        indent = edits.before_on_line(self._text, block.children[0].start)
        literals = [n.span for n in block.walk() if n.kind == "string" or n.value in _TEXT_LITERALS]
        while line < block.children[-1].end and len(indent) > outer and indent.isspace():
            is_code = not any(start < line < end for start, end in literals)
            if is_code and self._text.startswith(indent, line):
                self.edits.append(Edit(line + outer, line + len(indent)))
            line = edits.next_line(self._text, line)


def _rebinds(assign: AstNode, read: AstNode, loop: AstNode) -> bool:
    """Whether another loop binds a name before it reads it, and so does not see `loop`'s value."""
    home = assign.enclosing("arm", "loop")
    if assign.value not in ("=", "in") or home is None or home.kind != "loop":
        return False
    return home.contains(read) and not home.contains(loop) and assign.end <= read.start


def pruned_edits(rewrite: Rewrite) -> list[Edit]:
    """Return all edits. It repeats, since a deletion can leave a variable unused."""
    conditions = _Conditions(rewrite)
    while True:
        pruning = _Pruning(rewrite, conditions)
        if not (orphans := _orphans(rewrite, pruning, conditions.gates) - rewrite.to_delete):
            return pruning.edits
        rewrite.to_delete |= orphans


def _orphans(rewrite: Rewrite, pruning: _Pruning, gates: set[AstNode]) -> set[AstNode]:
    """Return the statements that put removed flags or gates in a variable that nothing reads."""
    names, found = rewrite.names, set()
    for assign in names.assigns:
        given = (node for value in assign.children[1:] for node in value.walk())
        if not any(node in gates or removed_flag(names, node) for node in given):
            continue
        target = assign.children[0]
        definitions, reads = names.bindings(target), names.reads(target)
        statements = [d.parent for d in definitions if d.parent and _is_plain(rewrite, d)]
        outside = [read for read in reads if not any(d.contains(read) for d in definitions)]
        is_unread = bool(outside) and all(map(pruning.removes, outside))
        # Other files may read a field or a global, which is harmless while its value is a gate.
        is_local = target.kind == "name" and assign.enclosing("function")
        has_flag = any(removed_flag(names, node) for d in definitions for node in d.walk())
        if is_unread and len(statements) == len(definitions) and (is_local or has_flag):
            found.update(statements)
    return found


def _is_plain(rewrite: Rewrite, assign: AstNode) -> bool:
    is_alone = assign.statement is not None and len(assign.statement.children) == 1
    is_pure = all(map(rewrite.api.is_pure, assign.children))
    is_unpacking = assign.children[0].kind == "list"
    return is_alone and is_pure and not is_unpacking and not rewrite.builds.is_frozen(assign)
