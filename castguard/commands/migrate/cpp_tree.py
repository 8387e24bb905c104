"""Parse C++ with tree-sitter, without a preprocessor, into the shared tree."""

import re
from collections.abc import Iterable, Iterator

import tree_sitter
import tree_sitter_cpp
from tree_sitter import Node as Syntax

from castguard.base.text import one_line
from castguard.commands.migrate.edits import Span, UnsafeError
from castguard.commands.migrate.tree import AstNode, Program

_Parts = Iterable[Syntax | AstNode | None]
_OPERATORS = {"&&": "and", "||": "or", "!": "not"}
_CONSTANTS = {"true": "true", "false": "false", "null": "none"}
_NAMES = ("identifier", "field_identifier", "type_identifier", "namespace_identifier", "this")
_CASTS = re.compile(r"(static|reinterpret|dynamic|const)_cast|(std::)?(u?int\d*(_t)?|unsigned)")
_PARSER = tree_sitter.Parser(tree_sitter.Language(tree_sitter_cpp.language()))
_CUDA = re.compile(rb"<<<[^;]*?>>>|\b__(global|device|host|shared|constant|forceinline)__\b")
_CLASS_MACRO = re.compile(rb"(?:\bclass|\bstruct) +([A-Z][A-Z_0-9]+) +(?!final\b)\w+\s*[:{]")
_MACRO = re.compile(rb"\b_*[A-Z][A-Z_0-9]{2,}\b(\([^()]*(\([^()]*\)[^()]*)*\))?")
# A check that is a block needs no semicolon, and does not govern the statement after it.
_OPEN_CHECK = re.compile(
    rb"(?<!\\\n)(?<!\\\r\n)^([ \t]*[A-Z_]*(?:CHECK|ASSERT)[A-Z_]*\(.*\))\s(?=(?:\s|//.*\n)*[\w}])",
    re.MULTILINE,
)
# The grammar does not join these to the string before them.
_FORMAT_MACRO = re.compile(rb"\b(PRI|SCN)[diouxX](8|16|32|64|PTR|MAX)\b")
_C_LINKAGE = re.compile(rb'#if.*__cplusplus.*\s+(extern "C"\s*\{|\}.*)\s+#endif')
_CONDITIONAL = re.compile(rb"^[ \t]*#[ \t]*(if|el|endif)(?:.*\\\r?\n)*.*", re.MULTILINE)
_MOST_SUSPECTS = 20
_BUILD_WORDS = re.compile(
    rb"Flag|createNetwork|platformHas|Precision|OutputType|setType|Calibrat|DynamicRange|DLA"
)


def parse_cpp(text: str) -> Program:
    """Return the program's tree. Raises UnsafeError if the text does not parse."""
    # One byte for each character, so that tree-sitter's offsets are those of the text.
    code = re.sub(r"[^\x01-\x7f]", "_", text).encode()
    # Compilers allow spaces after a continuation's backslash, and the grammar does not.
    code = re.sub(rb"\\([ \t]+)(?=\r?\n)", rb"\1\\", code)
    for harmless in (_CUDA, _C_LINKAGE, _FORMAT_MACRO):
        code = harmless.sub(lambda found: _blank(found[0]), code)
    code = _CLASS_MACRO.sub(lambda found: found[0].replace(found[1], _blank(found[1]), 1), code)
    return Program(text, _CppTree(text).convert(_parse(code)), is_python=False)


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
                if self._source(node) == "else":
                    raise _parted_else(self._text, node.start_byte)
                return self._node("name", node, self._source(node))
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
                if self._source(kind) == "else":
                    raise _parted_else(self._text, node.start_byte)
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
            arms.append(self._node("arm", node, "", [self._node("block", node, "free", inside)]))
            node = following
        return arms


def _blank(code: bytes) -> bytes:
    return re.sub(rb"[^\n]", b" ", code)


def _without(code: bytes, spans: list[Span]) -> bytes:
    for start, end in spans:
        code = code[:start] + _blank(code[start:end]) + code[end:]
    return code


def _closed(check: re.Match[bytes]) -> bytes:
    code = re.sub(rb'"(\\.|[^"])*"', b"", check[1])
    is_whole = code.count(b"(") == code.count(b")") and not re.search(rb";|//", code)
    return check[1] + b";" if is_whole else check[0]


def _parse(code: bytes) -> Syntax:
    """Parse, and blank out macros that cause errors, except in a function that builds an engine."""
    root = _PARSER.parse(code).root_node
    if root.has_error:
        code = _OPEN_CHECK.sub(_closed, code)
        root = _PARSER.parse(code).root_node
    while errors := list(_errors(root)):
        for hidden in _suspects(code, errors[0]):
            trial = _without(code, hidden)
            tried = _PARSER.parse(trial).root_node
            # There, a macro may be an `if` or a loop around a statement that is to go.
            bodies = [_body_around(tried.descendant_for_byte_range(*span)) for span in hidden]
            is_safe = not any(_BUILD_WORDS.search(code, *b.byte_range) for b in bodies if b)
            if is_safe and len(list(_errors(tried))) < len(errors):
                code, root = trial, tried
                break
        else:
            raise _refusal(code, errors)
    return root


def _refusal(code: bytes, errors: list[Syntax]) -> UnsafeError:
    """Return the error to report. It names the nearest `#if` that breaks the syntax, if any."""
    place = errors[0].start_byte
    groups = sorted(_conditionals(code), key=lambda group: abs(group[0].start() - place))
    for first, *others in groups[:_MOST_SUSPECTS]:
        trial = _without(code, [first.span(), (others[0].start(), others[-1].end())])
        if len(list(_errors(_PARSER.parse(trial).root_node))) < len(errors):
            return _split_by(first, "splits a statement")
    return UnsafeError("it does not parse as C++", place)


def _conditionals(code: bytes) -> Iterator[list[re.Match[bytes]]]:
    """Yield the directives of each `#if`, up to its `#endif`."""
    opened: list[list[re.Match[bytes]]] = []
    for directive in _CONDITIONAL.finditer(code):
        if directive[1] == b"if":
            opened.append([])
        if opened:
            opened[-1].append(directive)
            if directive[1] == b"endif":
                yield opened.pop()


def _split_by(directive: re.Match[bytes], harm: str) -> UnsafeError:
    line = one_line(directive[0].decode(), 70)
    return UnsafeError(f"`{line}` {harm}, and castguard has no preprocessor", directive.start())


def _suspects(code: bytes, error: Syntax) -> Iterator[list[Span]]:
    """Yield spans to blank out: each macro near an error, all of them, then the function's body."""
    line = code.rfind(b"\n", 0, error.start_byte)
    nearby = code.rfind(b"\n", 0, max(line, 0)) + 1, code.find(b"\n", line + 1) + 1 or len(code)
    if macros := [macro.span() for macro in _MACRO.finditer(code, *nearby)]:
        yield from ([macro] for macro in macros)
        yield macros
        if body := _body_around(error):
            yield [(body.start_byte + 1, body.end_byte - 1)]


def _errors(node: Syntax) -> Iterator[Syntax]:
    # The grammar invents a missing name for valid code, such as a default argument `= {}`.
    if node.is_error or (node.is_missing and not node.is_named):
        yield node
    else:
        for child in node.children:
            if child.has_error:
                yield from _errors(child)


def _body_around(node: Syntax | None) -> Syntax | None:
    body = None
    while node:
        body = node if node.type == "compound_statement" else body
        node = node.parent
    return body


def _parted_else(text: str, offset: int) -> UnsafeError:
    """Return the error for an `else` that the grammar took for a name."""
    code = text.encode("ascii", "replace")
    earlier = [group[0] for group in _conditionals(code) if group[0].start() < offset]
    if not earlier:
        return UnsafeError("it does not parse as C++", offset)
    return _split_by(max(earlier, key=re.Match.start), "parts an `else` from its `if`")
