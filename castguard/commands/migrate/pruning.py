"""Delete statements, and the branches and loops that were there only for them.

A gate is a test of the platform, such as `platform_has_fast_fp16`.
"""

import re
from itertools import pairwise

from castguard.commands.migrate import edits
from castguard.commands.migrate.edits import Edit
from castguard.commands.migrate.flags import removed_flag
from castguard.commands.migrate.rewrite import Rewrite
from castguard.commands.migrate.spellings import GATES, TF32_GATE
from castguard.commands.migrate.tree import JUMPS, AstNode, Use

_BLANK = r"(\s|//.*\n|/\*(?s:.*?)\*/)*+"
_ELSE, _NEXT_IS_ELSE = re.compile(rf"el(?=if)|else{_BLANK}"), re.compile(rf"{_BLANK}else\b")
# Making an object of any other type may have effects.
_PLAIN_TYPE = re.compile(
    r"(\w+::)?(auto|bool|char|unsigned|size_t|u?int\w*|string\w*|I[A-Z]\w+|\w+Type)"
)
_SETS_TF32 = re.compile(r"[\w.>-]+set_?[fF]lag\([\s\w.:=]*TF32[\s,]*\);?")
_TEXT_LITERALS = ("FormattedString", "raw_string_literal")


class _Conditions:
    """Folds the gates to true: every GPU that TensorRT 10.12 supports has fast FP16 and INT8."""

    def __init__(self, rewrite: Rewrite) -> None:
        self._program = rewrite.program
        self.gates = {use.node for use in rewrite.uses if self._is_true_gate(use)}
        # The edits within expressions: those of the rewrites, and those that take the gates out.
        self.edits = rewrite.findings.edits + self._folding(rewrite.program.root)

    def _is_true_gate(self, use: Use) -> bool:
        program = self._program
        if use.name not in GATES or use.action not in ("get", "call") or program.is_unrelated(use):
            return False
        is_trivial = program.is_pure(use.owner) and program.uses_tensorrt
        return is_trivial and (use.name != TF32_GATE or _only_allows_tf32(use.node))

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
            is_decided = right == decisive and self._is_test(node)
            return right if is_decided and self._program.is_pure(node.children[0]) else None
        return None

    def _folding(self, node: AstNode) -> list[Edit]:
        """Return the edits that take the gates out of everything under a node."""
        if (truth := self.truth(node)) is not None:
            value = self._program.spell(str(truth), str(truth).lower())
            return [Edit(*node.span, self._space(node.start - 1) + value + self._space(node.end))]
        if (survivor := self._survivor(node)) is not None:
            before = Edit(node.start, survivor.start, self._space(node.start - 1))
            after = Edit(survivor.end, node.end, self._space(node.end))
            return [before, after, *self._folding(survivor)]
        return [edit for child in node.children for edit in self._folding(child)]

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
            if self.truth(right) == neutral and self._is_test(node):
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

    def text_of(self, test: AstNode | None) -> str:
        return edits.applied(self._program.text, self.edits, test.span) if test else ""

    def negated(self, test: AstNode) -> str:
        while test.kind == "group" and "\n" not in test.text:
            test = test.children[0]
        test = self._survivor(test) or test
        if test.matches("unary", "not"):
            return self.operand(test.children[0])
        if test.matches("binary", "==", "!="):
            left, right = map(self.text_of, test.children)
            return f"{left} {'!=' if test.value == '==' else '=='} {right}"
        inner = self.text_of(test)
        return self._program.spell("not ", "!") + (inner if test.is_atom else f"({inner})")

    def operand(self, test: AstNode) -> str:
        """Return a test's text, in parentheses if it needs them beside `and`."""
        is_loose = test.kind in ("choice", "assign", "other") or test.matches("binary", "or")
        return f"({self.text_of(test)})" if is_loose else self.text_of(test)


def _only_allows_tf32(gate: AstNode) -> bool:
    """Whether a gate guards only the TF32 flag, which a GPU without TF32 ignores."""
    match gate.enclosing("if", "statement"):
        case AstNode(kind="if", children=[AstNode(children=[test, block])]):
            operands = test.children if test.matches("binary", "and") else [test]
            return gate in operands and all(_SETS_TF32.fullmatch(s.text) for s in block.children)
    return False


class Pruning:
    def __init__(self, rewrite: Rewrite) -> None:
        self._program, self._text = rewrite.program, rewrite.program.text
        self._conditions, self._frozen = _Conditions(rewrite), rewrite.frozen
        self._to_delete = rewrite.to_delete

    def run(self) -> list[Edit]:
        """Return all edits. It repeats, since a deletion can leave a variable unused."""
        self._touched = {n for at in self._to_delete | self._conditions.gates for n in at.lineage()}
        self._edits = list(self._conditions.edits)
        self._removed: set[AstNode] = set()
        self._visit(self._program.root)
        unused = filter(self._is_orphan, self._program.root.find("assign"))
        orphans = {each.statement for assign in unused for each in assign.children[0].bindings}
        if orphans <= self._to_delete:
            return self._edits
        self._to_delete.update(filter(None, orphans))
        return self.run()

    def _is_orphan(self, assign: AstNode) -> bool:
        """Whether it puts a removed flag or a gate in a variable that nothing reads any more."""
        target, gates = assign.children[0], self._conditions.gates
        given = (node for value in assign.children[1:] for node in value.walk())
        if not any(node in gates or removed_flag(node) for node in given):
            return False
        inside = [node for each in target.bindings for node in each.walk()]
        outside = set(target.reads).difference(inside)
        is_unread = outside and all(map(self._removes, outside))
        # Other files may read a field or a global, which is harmless while its value is a gate.
        is_local = target.kind == "name" and assign.enclosing("function")
        may_go = is_local or any(map(removed_flag, inside))
        return bool(is_unread and may_go and all(map(self._is_plain, target.bindings)))

    def _is_plain(self, assign: AstNode) -> bool:
        is_alone = assign.statement is not None and len(assign.statement.children) == 1
        is_pure = all(map(self._program.is_pure, assign.children))
        is_unpacking = assign.children[0].kind == "list"
        return is_alone and is_pure and not is_unpacking and assign not in self._frozen

    def _removes(self, node: AstNode) -> bool:
        is_cut = any(e.start <= node.start and node.end <= e.end for e in self._conditions.edits)
        return is_cut or not self._removed.isdisjoint(node.lineage())

    def _is_gone(self, node: AstNode) -> bool:
        if node not in self._touched:
            return False
        if node.matches("if", "#"):
            return all(self._is_empty(arm.children[-1]) for arm in node.children)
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
        return all(self._is_gone(s) or s.text == "pass" for s in block.children)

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
            return is_local and bool(is_plain) and all(map(self._program.is_pure, value))
        return node.matches("other", *JUMPS) or self._program.is_pure(node)

    def _stays_in(self, variable: AstNode, loop: AstNode) -> bool:
        definitions = variable.bindings
        if not self._program.is_python:
            # A field is declared elsewhere, and a reference writes to something else.
            declared = [d for d in definitions if d.declared is not None and loop.contains(d)]
            is_reference = any("&" in d.text for d in declared)
            return bool(declared) and not (is_reference and len(definitions) > 1)
        reads = (read for read in variable.reads if not loop.contains(read))
        return all(any(_rebinds(each, read, loop) for each in definitions) for read in reads)

    def _kept_arms(self, node: AstNode) -> dict[AstNode, AstNode | None]:
        """Return the arms that are still needed, with the test of each that may not be taken."""
        arms: dict[AstNode, AstNode | None] = {}
        for arm in node.children:
            truth = self._conditions.truth(arm.test) if arm.test else True
            if truth is not False:
                arms[arm] = None if truth else arm.test
            if truth:
                break
        for arm, test in reversed(list(arms.items())):
            # An empty arm can go unless that lets a later one run in its place.
            later = (_excludes(test, arms[other]) for other in arms if other.start > arm.start)
            is_idle = not test or (self._program.is_pure(test) and all(later))
            if is_idle and self._is_empty(arm.children[-1]):
                del arms[arm]
        return arms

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
        gone = list(filter(self._is_gone, block.children))
        self._removed.update(gone)
        for statement in block.children:
            if statement not in gone:
                self._visit(statement)
        if gone == block.children and block.value in ("indented", "bare"):
            self._edits.append(Edit(*gone.pop(0).span, self._program.spell("pass", "{}")))
        spans = [[each.span for each in row] for row in (block.children, gone)]
        self._edits += edits.without_items(self._text, *spans)

    def _visit_if(self, node: AstNode) -> None:
        count, kept = len(self._edits), self._kept_arms(node)
        tests = {arm: self._conditions.text_of(test) for arm, test in kept.items()}
        # A C++ test that declares something cannot be joined with another.
        can_join = not any(test and test.value == "condition_clause" for test in kept.values())
        match list(kept.items())[-2:] if can_join else []:
            case [(empty, AstNode() as skip), (last, test)] if self._is_empty(empty.children[-1]):
                # `if a: nothing, else: b` is `if not a: b`.
                parts = [self._conditions.negated(skip)]
                parts += [self._conditions.operand(test)] if test else []
                tests[last] = self._program.spell(" and ", " && ").join(parts)
                del tests[empty]
        first = next(iter(tests))
        self._drop_arms(node, list(tests))
        if not tests[first]:
            self._unwrap(node, first)
        else:
            for arm, text in tests.items():
                self._set_header(arm, text, is_first=arm is first)
        if len(self._edits) > count and self._precedes_else(node):
            # Without braces, an outer `else` could now pair with this `if`.
            self._edits += [Edit(node.start, node.start, "{ "), Edit(node.end, node.end, " }")]
        for arm in tests:
            self._visit(arm.children[-1])

    def _precedes_else(self, node: AstNode) -> bool:
        return not self._program.is_python and bool(_NEXT_IS_ELSE.match(self._text, node.end))

    def _drop_arms(self, node: AstNode, kept: list[AstNode]) -> None:
        self._removed.update(arm for arm in node.children if arm not in kept)
        if kept[0] is not node.children[0]:
            self._edits.append(Edit(node.start, kept[0].start))
        for previous, arm in pairwise(node.children):
            if arm in kept or arm.start < kept[0].start:
                continue
            gap = self._text[previous.end : arm.start]
            # A line comment before the arm must keep its line end.
            start = arm.start if gap.strip() else previous.end
            # Before an outer `else`, the line stays for the closing brace.
            whole = None if self._precedes_else(node) else edits.whole_lines(self._text, *arm.span)
            self._edits.append(whole or Edit(start, arm.end))

    def _set_header(self, arm: AstNode, test: str, is_first: bool) -> None:
        if test != self._conditions.text_of(arm.test):
            word = "if" if is_first else self._program.spell("elif", "else if")
            header = self._program.spell(f"{word} {test}", f"{word} ({test})")
            self._edits.append(Edit(arm.start, arm.header_end, header if test else "else"))
        elif is_first and (keyword := _ELSE.match(self._text, arm.start)):
            self._edits.append(Edit(*keyword.span()))

    def _unwrap(self, node: AstNode, arm: AstNode) -> None:
        """Put an arm that is always taken in the place of its `if`."""
        block, text = arm.children[-1], self._text
        is_spread = "\n" in text[arm.header_end : block.children[0].start]
        starts_line = not edits.before_on_line(text, node.start).strip()
        if block.value == "indented":
            header_end = edits.next_line(text, arm.header_end)
        elif is_spread and starts_line and block.value != "bare" and self._can_unbrace(node, block):
            header_end = edits.next_line(text, block.start)
            closing = edits.line_start(text, block.end - 1), edits.next_line(text, block.end)
            self._edits.append(Edit(*closing))
        else:
            self._edits.append(Edit(arm.start, block.start))
            return
        self._edits.append(Edit(edits.line_start(text, node.start), header_end))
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
                self._edits.append(Edit(line + outer, line + len(indent)))
            line = edits.next_line(self._text, line)


def _excludes(test: AstNode | None, other: AstNode | None) -> bool:
    """Whether two tests compare one thing with different strings."""
    pair = [each.bare for each in (test, other) if each and each.bare.matches("binary", "==")]
    strings = {each.children[1].value for each in pair if each.children[1].kind == "string"}
    return len(strings) == 2 and len({each.children[0].text for each in pair}) == 1


def _rebinds(assign: AstNode, read: AstNode, loop: AstNode) -> bool:
    """Whether another loop binds a name before it reads it, and so does not see `loop`'s value."""
    home = assign.enclosing("arm", "loop")
    if assign.value not in ("=", "in") or home is None or home.kind != "loop":
        return False
    return home.contains(read) and not home.contains(loop) and assign.end <= read.start
