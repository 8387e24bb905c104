"""Convert tree-sitter's tree of C++ into the shared tree."""

import re
from collections.abc import Iterable

from tree_sitter import Node as Syntax

from castguard.commands.migrate.api import Program
from castguard.commands.migrate.cpp_syntax import syntax_tree
from castguard.commands.migrate.tree import AstNode

_Parts = Iterable[Syntax | AstNode | None]
_OPERATORS = {"&&": "and", "||": "or", "!": "not"}
_CONSTANTS = {"true": "true", "false": "false", "null": "none"}
_NAMES = ("identifier", "field_identifier", "type_identifier", "namespace_identifier", "this")
_CASTS = re.compile(r"(static|reinterpret|dynamic|const)_cast|(std::)?(u?int\d*(_t)?|unsigned)")


def parse_cpp(text: str) -> Program:
    """Return the program's tree. Raises UnsafeError if its build code does not parse."""
    return Program(text, _CppTree(text).convert(syntax_tree(text)), is_python=False)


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
        assign.declared = self._source(kind)
        return assign

    def _alias(self, at: Syntax, name: str, path: Syntax) -> AstNode:
        dotted = self._source(path).removeprefix("::").replace("::", ".")
        parts = [self._node("name", at, name), self._node("module", path, dotted)]
        alias = self._node("assign", at, "import", parts)
        alias.declared = ""
        return alias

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
