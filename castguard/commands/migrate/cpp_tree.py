"""Parse C++ with tree-sitter, into the shared tree.

The grammar has no preprocessor and refuses some valid code. A statement that it cannot read, and
that takes no part in a build, is replaced by a call of the same length that uses the same names.
No rewrite then touches it, or takes its variables as unused.
"""

import re
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import cache
from itertools import chain, pairwise
from typing import NamedTuple

import tree_sitter_cpp
from tree_sitter import Language, Parser, Query, QueryCursor
from tree_sitter import Node as Syntax

from castguard.base.text import one_line
from castguard.commands.migrate.api import Program
from castguard.commands.migrate.edits import Edit, Span, UnsafeError, applied, blanked
from castguard.commands.migrate.tree import AstNode

_CPP = Language(tree_sitter_cpp.language())
_PARSER = Parser(_CPP)
# The grammar takes an `else` for a name where a directive parts it from its `if`.
_FAULTS = Query(
    _CPP,
    '[(ERROR) (MISSING)] @fault ([(identifier) (type_identifier)] @fault (#eq? @fault "else"))',
)
_HARMLESS = (
    r'#if.*__cplusplus.*\s+(extern "C"\s*\{|\}.*)\s+#endif'
    r"|(?:(?<=\bclass )|(?<=\bstruct ))[A-Z][A-Z_0-9]+(?= +(?!final\b)\w+\s*[:{])"
)
# A check that is a block needs no semicolon, and does not govern the statement after it.
_OPEN_CHECK = re.compile(
    r"(?m)(?<!\\\n)(?<!\\\r\n)^([ \t]*[A-Z_]*(?:CHECK|ASSERT)[A-Z_]*\([^;\n]*\))\s(?=\s*[\w}])"
)
_NOT_CODE = r"""//.*|/\*(?s:.*?)\*/|R"(\w*)\((?s:.*?)\)\1"|"(\\(?s:.)|[^"\n])*"|'(\\.\w*|[^'])'"""
_TOKEN = re.compile(r"#[ \t]*(?P<directive>if|el|endif|)(?:.*\\\r?\n)*.*|[{}();]|[^\s{}();#]+")
_CARRIES_ON = re.compile(r"(\s|#.*)*+(else|catch)\b|\s*while\s*\([^{;]*\)\s*;")
_FOLLOWS_BRACE = re.compile(r"\s*([^\w\s}#~\[*]|\*?\w+\s*;)")
_ENUM = re.compile(r"(\w+\s*:\s*|typedef\s+)?enum\b")
_OPENS_DECLARATIONS = re.compile(r"\b(namespace|class|struct|extern)\b[^()]*$")
_MACRO = re.compile(r"\b(_*[A-Z][A-Z_0-9]{2,}|__\w+__)\b( *\([^()]*(\([^()]*\)[^()]*)*\))?")
_BUILD_WORDS = re.compile(
    r"(Builder|Creation|Quantization)Flag|\b(set|clear)Flags?\b|createNetwork|platformHas|addInput"
    r"|set(Compute)?Precision|setOutputType|setType|Int8\w*Calibrator|DynamicRange|DLACore|kDLA"
    r"|enableDLA"
)
_Parts = Iterable[Syntax | AstNode | None]
_OPERATORS = {"&&": "and", "||": "or", "!": "not"}
_CONSTANTS = {"true": "true", "false": "false", "null": "none"}
_NAMES = ("identifier", "field_identifier", "type_identifier", "namespace_identifier", "this")
_CASTS = re.compile(r"(static|reinterpret|dynamic|const)_cast|(std::)?(u?int\d*(_t)?|unsigned)")


def parse_cpp(text: str) -> Program:
    """Return the program's tree. Raises UnsafeError if its build code does not parse."""
    # One byte for each character, so that tree-sitter's offsets are those of the text.
    code = re.sub(r"[^\x01-\x7f]", "_", text)
    # Compilers allow spaces after a continuation's backslash, and the grammar does not.
    code = blanked(re.sub(r"\\([ \t]+)(?=\r?\n)", r"\1\\", code), _HARMLESS)
    code = _Repair(code).run() if _faults(code) else code
    root = _CppTree(text).convert(_PARSER.parse(code.encode()).root_node)
    return Program(text, root, is_python=False)


class _Statement(NamedTuple):
    span: Span
    # The spans that have statements of their own: between its braces, or the arms of its `#if`.
    bodies: list[Span]
    # Its first `#if` that is not in a body.
    split_by: re.Match[str] | None


def _faults(code: str) -> list[int]:
    """Return the offsets of the syntax errors."""
    found = QueryCursor(_FAULTS).captures(_PARSER.parse(f"{code}\n".encode()).root_node)
    # The grammar invents a missing name for valid code, such as a default argument `= {}`.
    return [n.start_byte for n in found.get("fault", []) if not (n.is_missing and n.is_named)]


class _Repair:
    def __init__(self, code: str) -> None:
        bare = blanked(code, _NOT_CODE)
        checks = (c for c in _OPEN_CHECK.finditer(bare) if c[1].count("(") == c[1].count(")"))
        ends = [Edit(check.end(1), check.end(), ";") for check in checks]
        self._code, self._bare = applied(code, ends), applied(bare, ends)
        self._splits: list[re.Match[str]] = []

    def run(self) -> str:
        self._repair((0, len(self._code)), is_in_function=False)
        if not (faults := _faults(self._code)):
            return self._code
        for directive in self._splits:
            problem = "splits a statement, and castguard has no preprocessor"
            raise UnsafeError(f"`{one_line(directive[0], 70)}` {problem}", directive.start())
        raise UnsafeError("it does not parse as C++", min(faults))

    def _repair(self, span: Span, is_in_function: bool) -> None:
        for statement in _statements(self._bare, span):
            start, end = statement.span
            if not _faults(self._code[start:end]):
                continue
            for body in statement.bodies:
                header = self._bare[start : body[0]]
                is_function = header.endswith("{") and not _OPENS_DECLARATIONS.search(header)
                self._repair(body, is_in_function or is_function)
            for text in self._stand_ins(statement, is_in_function):
                if not _faults(text):
                    self._code = self._code[:start] + text + self._code[end:]
                    break
            else:
                self._splits += filter(None, [statement.split_by])

    def _stand_ins(self, statement: _Statement, is_in_function: bool) -> Iterator[str]:
        """Yield texts to parse in the place of a statement, the most faithful first."""
        span, bare = statement.span, self._bare[slice(*statement.span)]
        yield self._code[slice(*span)]
        # In a function, a macro may be an `if` or a loop around a statement that is to go.
        if not is_in_function:
            head = span[0], statement.bodies[-1][0] if statement.bodies else span[1]
            macros = [Edit(*m.span(), " " * len(m[0])) for m in _MACRO.finditer(self._bare, *head)]
            yield from (applied(self._code, [macro], span) for macro in macros)
            yield applied(self._code, macros, span)
        # What ends otherwise is part of an initializer.
        is_whole = "#" in bare or bare[-1] in ";}" or _MACRO.fullmatch(bare)
        if is_whole and not _BUILD_WORDS.search(bare):
            names = ",".join(filter(_is_name, dict.fromkeys(re.findall(r"\w+", bare))))
            yield f"_({names[: len(bare) - 4].rstrip(',')});".ljust(len(bare))[: len(bare)]


@cache
def _is_name(word: str) -> bool:
    """Whether a word is no keyword, and so may be an argument, in a class as in a function."""
    return not _faults(f"struct _ {{ _(_,{word}); void _() {{ _(_,{word}); }} }};")


def _statements(code: str, span: Span) -> Iterator[_Statement]:
    """Split code without comments or strings after `;` and `}`, but never inside an `#if`."""
    tokens = _TOKEN.finditer(code, *span)
    for first in tokens:
        brackets: list[re.Match[str]] = []
        # For each open `#if`, the brackets that were open before it.
        groups: list[list[re.Match[str]]] = []
        bodies, directives, last = [], [], ";"
        for token in chain([first], tokens):
            kind = token["directive"]
            is_outermost = all(bracket[0] != "{" for bracket in brackets)
            if kind and is_outermost and len(groups) == (kind != "if"):
                directives.append(token)
            if kind == "if":
                groups.append(brackets.copy())
            elif kind == "el" and groups:
                brackets = groups[-1].copy()
            elif kind == "endif":
                groups = groups[:-1]
            elif kind is None and (last := token[0]) in "({":
                brackets.append(token)
            elif kind is None and last in ")}" and brackets:
                opening = brackets.pop()
                if last == "}" and not groups and all(b[0] != "{" for b in brackets):
                    bodies.append((opening.end(), token.start()))
            goes_on = last == "}" and _FOLLOWS_BRACE.match(code, token.end(), span[1])
            is_closed = last in ";}" and not (brackets or groups or goes_on)
            if is_closed and not _CARRIES_ON.match(code, token.end(), span[1]):
                break
        is_group = directives[:1] == [first] and directives[-1] is token
        if is_group and [d["directive"] for d in directives].count("if") == 1:
            bodies, directives = [(a.end(), b.start()) for a, b in pairwise(directives)], []
        elif _ENUM.match(code, first.start()):
            bodies = []
        yield _Statement((first.start(), token.end()), bodies, next(iter(directives), None))


def _named(node: Syntax) -> list[Syntax]:
    return [child for child in node.named_children if child.type != "comment"]


class _CppTree:
    def __init__(self, text: str) -> None:
        self._text = text

    def _source(self, node: Syntax | None) -> str:
        return self._text[node.start_byte : node.end_byte] if node else ""

    def _node(self, kind: str, at: Syntax, value: str = "", parts: _Parts = ()) -> AstNode:
        children = [p if isinstance(p, AstNode) else self.convert(p) for p in parts if p]
        # A directive's node takes in the line end.
        end = at.start_byte + len(self._source(at).rstrip())
        return AstNode(kind, at.start_byte, end, value, children)

    def convert(self, node: Syntax) -> AstNode:
        return self._expression(node) or self._declaration(node) or self._statement(node)

    def _expression(self, node: Syntax) -> AstNode | None:
        part, inner = node.child_by_field_name, _named(node)
        operator = self._source(part("operator"))
        match node.type:
            case kind if kind in _NAMES:
                # Not the text's name, which differs where a statement is unreadable.
                return self._node("name", node, (node.text or b"").decode())
            case kind if kind in _CONSTANTS:
                return self._node("constant", node, _CONSTANTS[kind])
            case "number_literal":
                digits = re.sub(r"^0x0*(?=.)|[uUlL]+$", "", self._source(node))
                return self._node("number", node, digits)
            case "string_literal":
                content = self._source(node).partition('"')[2][:-1]
                return self._node("string", node, content.replace("\\\\", "\\"))
            case "qualified_identifier":
                return self._qualified(node)
            case "field_expression":
                return self._node("member", node, self._source(part("field")), [part("argument")])
            case "call_expression":
                arguments = _named(inner[-1])
                is_template = inner[0].type == "template_function"
                callee = inner[0].child_by_field_name("name") if is_template else inner[0]
                if len(arguments) == 1 and _CASTS.fullmatch(self._source(callee)):
                    return self._node("cast", node, "", arguments)
                return self._node("call", node, "", [inner[0], *arguments])
            case "cast_expression" | "pointer_expression":
                return self._node("cast", node, operator, inner[-1:])
            case "parenthesized_expression" if len(inner) == 1:
                return self._node("group", node, "", inner)
            case "binary_expression" | "unary_expression":
                kind = node.type.removesuffix("_expression")
                return self._node(kind, node, _OPERATORS.get(operator, operator), inner)
            case "conditional_expression" if len(inner) == 3:
                return self._node("choice", node, "", inner)
            case "assignment_expression":
                return self._node("assign", node, operator, inner)
            case "update_expression":
                return self._node("assign", node, "unknown", inner)
            case "initializer_list":
                return self._node("list", node, "", inner)
            case "subscript_expression":
                return self._node("index", node, "", [inner[0], *_named(inner[-1])])
        return None

    def _qualified(self, node: Syntax) -> AstNode:
        """Convert `a::b::c`, which tree-sitter nests to the right, to members nested left."""
        names: list[Syntax] = []
        rest = node
        while rest.type == "qualified_identifier" and (name := rest.child_by_field_name("name")):
            names += filter(None, [rest.child_by_field_name("scope")])
            rest = name
        first, *others = [*names, rest]
        path = AstNode("name", node.start_byte, first.end_byte, self._source(first))
        for other in others:
            path = AstNode("member", node.start_byte, other.end_byte, self._source(other), [path])
        return path

    def _declaration(self, node: Syntax) -> AstNode | None:
        part = node.child_by_field_name
        match node.type:
            case "declaration" | "field_declaration":
                kind, declarators = part("type"), node.children_by_field_name("declarator")
                default = part("default_value") or part("value")
                parts = [self._declared(d, kind, "=", default) for d in declarators]
                defined_type = kind if kind and kind.child_by_field_name("body") else None
                return self._node("statement", node, "", [*parts, defined_type])
            case "parameter_declaration" | "optional_parameter_declaration":
                if name := part("declarator"):
                    return self._declared(name, part("type"), "unknown", part("default_value"))
            case "namespace_alias_definition" | "alias_declaration":
                return self._alias(node, self._source(part("name")), _named(node)[-1])
            case "type_definition" if (kind := part("type")) and not part("body"):
                return self._alias(node, self._source(part("declarator")), kind)
            case "using_declaration":
                path = _named(node)[-1]
                is_namespace = any(child.type == "namespace" for child in node.children)
                alias = "*" if is_namespace else self._source(path).rpartition("::")[2]
                return self._alias(node, alias, path)
            case "class_specifier" | "struct_specifier" | "enum_specifier" if part("body"):
                inside = [child for child in _named(node) if child != part("name")]
                return self._node("class", node, self._source(part("name")), inside)
            case "function_definition" | "lambda_expression":
                head = self._source(part("declarator")).partition("(")[0]
                return self._node("function", node, re.split(r"\W", head.strip())[-1], _named(node))
            case "namespace_definition":
                return self._node("namespace", node, self._source(part("name")), [part("body")])
        return None

    def _declared(
        self, declarator: Syntax, kind: Syntax | None, operator: str, value: Syntax | None
    ) -> AstNode:
        value = declarator.child_by_field_name("value") or value
        name = declarator
        while name.type not in _NAMES and name.type != "qualified_identifier" and _named(name):
            if name.type == "function_declarator":
                return self._node("other", declarator, name.type, _named(name))
            name = name.child_by_field_name("declarator") or _named(name)[0]
        given = self.convert(value) if value else None
        is_bracketed = value and value.type in ("argument_list", "initializer_list")
        if value and is_bracketed and len(_named(value)) == 1:
            given = self._node("cast", value, "", _named(value))
        assign = self._node("assign", declarator, operator if value else "unknown", [name, given])
        return replace(assign, declared=self._source(kind))

    def _alias(self, at: Syntax, name: str, path: Syntax) -> AstNode:
        dotted = self._source(path).removeprefix("::").replace("::", ".")
        parts = [self._node("name", at, name), self._node("module", path, dotted)]
        return replace(self._node("assign", at, "import", parts), declared="")

    def _statement(self, node: Syntax) -> AstNode:
        part, inner = node.child_by_field_name, _named(node)
        match node.type:
            case "translation_unit" | "declaration_list" | "field_declaration_list":
                return self._node("block", node, "free", inner)
            case "compound_statement":
                return self._node("block", node, "{", inner)
            case "expression_statement":
                return self._node("statement", node, "", inner)
            case "if_statement":
                return self._node("if", node, "", self._arms(node, node.start_byte))
            case "preproc_if" | "preproc_ifdef":
                return self._node("if", node, "#", self._directive_arms(node))
            case "for_range_loop" if (name := part("declarator")) and (body := part("body")):
                header = self._declared(name, part("type"), "in", part("right"))
                return self._node("loop", node, "", [part("initializer"), header, self._body(body)])
            case "try_statement":
                return self._node("try", node, "", inner)
            case "case_statement" | "labeled_statement" | "attributed_statement":
                head = inner[:1] if node.children[0].type != "default" else []
                rest = [self.convert(child) for child in inner[len(head) :]]
                case = AstNode("block", rest[0].start, rest[-1].end, "bare", rest) if rest else None
                return self._node("other", node, node.type, [*head, case])
        is_body = node.type.endswith("_statement")
        parts = [self._body(c) if is_body and c == part("body") else c for c in inner]
        kind = "loop" if node.type == "for_statement" else "other"
        return self._node(kind, node, node.type, parts)

    def _body(self, node: Syntax) -> AstNode:
        if node.type == "compound_statement":
            return self.convert(node)
        return self._node("block", node, "bare", [node])

    def _arms(self, node: Syntax, start: int) -> list[AstNode]:
        condition, body, *rest = _named(node)
        # A test that declares something, or is `constexpr`, is never rewritten.
        inner = _named(condition)
        is_plain = len(inner) == 1 and inner[0].type != "declaration"
        is_plain &= all(child.type != "constexpr" for child in node.children)
        test = self.convert(inner[0] if is_plain else condition)
        parts = [test, self._body(body)]
        arms = [AstNode("arm", start, body.end_byte, "", parts, header_end=condition.end_byte)]
        for clause in rest:
            start, body = clause.start_byte, _named(clause)[0]
            if body.type == "if_statement":
                return arms + self._arms(body, start)
            block, header_end = [self._body(body)], start + len("else")
            arms.append(AstNode("arm", start, body.end_byte, "", block, header_end=header_end))
        return arms

    def _directive_arms(self, node: Syntax | None) -> list[AstNode]:
        arms = []
        while node:
            part = node.child_by_field_name
            test, following = part("condition") or part("name"), part("alternative")
            inside = [child for child in _named(node) if child not in (test, following)]
            # An `#ifdef` does not test its name's value.
            head = self._node("other", test, "preproc_ifdef") if test and part("name") else test
            block = self._node("block", node, "free", inside)
            arms.append(self._node("arm", node, "", [head, block]))
            node = following
        return arms
