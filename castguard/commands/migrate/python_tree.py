"""Parse Python with LibCST, into the shared tree."""

import ast
import re
import warnings
from collections.abc import Iterable, Iterator, Sequence

import libcst as cst
from libcst.helpers import get_full_name_for_node
from libcst.metadata import MetadataWrapper, PositionProvider

from castguard.commands.migrate.api import Program
from castguard.commands.migrate.edits import Span, UnsafeError
from castguard.commands.migrate.tree import AstNode

_Parts = Iterable[cst.CSTNode | AstNode | None]
_BLANK = cst.BaseParenthesizableWhitespace | cst.TrailingWhitespace | cst.EmptyLine
_LAYOUT = _BLANK | cst.Comma | cst.Semicolon | cst.LeftParen | cst.RightParen
_CONSTANTS = {"True": "true", "False": "false", "None": "none"}
_FLAG_ENUM = re.compile(r"(Builder|Creation)Flag$")
_LINE_END = re.compile(r"\r\n?|\n")


def parse_python(text: str) -> Program:
    # LibCST refuses bytes that did not decode, and drops form feeds.
    readable = re.sub("[\ud800-\udfff]", "_", re.sub("\f(?=\r?\n)", " ", text))
    lines = [0, *(match.end() for match in _LINE_END.finditer(text))]
    # This comes first, since LibCST's native parser would crash on what nests too deeply.
    refused_line = syntax_error_line(readable)
    try:
        module = cst.parse_module(readable)
    except (cst.ParserSyntaxError, cst.CSTValidationError) as error:
        line = min(refused_line or 1, len(lines))
        raise UnsafeError("it does not parse as Python", lines[line - 1]) from error
    if module.code.rstrip() != readable.rstrip():
        raise UnsafeError("LibCST does not reproduce its layout")
    statements = _PythonTree(module, lines).statements(module.body)
    return Program(text, AstNode("block", 0, len(text), "free", statements), is_python=True)


def syntax_error_line(text: str) -> int | None:
    """Return the line that Python's own parser refuses, if any. LibCST may know newer syntax.

    Code that nests too deeply raises RecursionError or MemoryError.
    """
    try:
        with warnings.catch_warnings(action="ignore"):
            ast.parse(text)
    except (SyntaxError, ValueError) as error:
        if "too many nested" in str(error):
            raise RecursionError from error
        return getattr(error, "lineno", None) or 1
    return None


class _PythonTree:
    def __init__(self, module: cst.Module, lines: list[int]) -> None:
        self._module, self._lines = module, lines
        self._places = MetadataWrapper(module, unsafe_skip_copy=True).resolve(PositionProvider)

    def _span(self, node: cst.CSTNode) -> Span:
        start, end = self._places[node].start, self._places[node].end
        return self._lines[start.line - 1] + start.column, self._lines[end.line - 1] + end.column

    def _node(self, kind: str, at: cst.CSTNode, value: str = "", parts: _Parts = ()) -> AstNode:
        children = [p if isinstance(p, AstNode) else self._convert(p) for p in parts if p]
        return AstNode(kind, *self._span(at), value, children)

    def statements(self, body: Sequence[cst.CSTNode]) -> list[AstNode]:
        statements = []
        for line in body:
            for part in line.body if isinstance(line, cst.SimpleStatementLine) else [line]:
                if isinstance(part, cst.BaseSmallStatement):
                    inner = self._convert(part.value if isinstance(part, cst.Expr) else part)
                    start, end = self._span(part)
                    span = min(start, inner.start), max(end, inner.end)
                    statements.append(AstNode("statement", *span, children=[inner]))
                else:
                    statements.append(self._convert(part))
        return statements

    def _convert(self, node: cst.CSTNode) -> AstNode:
        converted = self._expression(node) or self._binding(node) or self._compound(node)
        if isinstance(node, cst.BaseExpression) and node.lpar:
            span = self._span(node.lpar[0])[0], self._span(node.rpar[-1])[1]
            return AstNode("group", *span, children=[converted])
        return converted

    def _expression(self, node: cst.CSTNode) -> AstNode | None:
        match node:
            case cst.Name(value=name) if name in _CONSTANTS:
                return self._node("constant", node, _CONSTANTS[name])
            case cst.Name():
                return self._node("name", node, node.value)
            case cst.Integer():
                return self._node("number", node, str(node.evaluated_value))
            case cst.SimpleString():
                with warnings.catch_warnings(action="ignore"):
                    return self._node("string", node, str(node.evaluated_value))
            case cst.Attribute(
                attr=cst.Name(value="value"), value=cst.Attribute(value=enum) as member
            ) if _FLAG_ENUM.search(get_full_name_for_node(enum) or ""):
                # `BuilderFlag.FP16.value` is `int(BuilderFlag.FP16)`.
                return self._node("cast", node, "", [member])
            case cst.Attribute():
                return self._node("member", node, node.attr.value, [node.value])
            case cst.Call(func=cst.Name(value="int"), args=[cst.Arg(star="", keyword=None) as one]):
                return self._node("cast", node, "", [one.value])
            case cst.Call():
                return self._node("call", node, "", [node.func, *node.args])
            case cst.Arg() if node.star or node.keyword:
                value = self._convert(node.value)
                name = node.keyword.value if node.keyword else node.star
                return AstNode("keyword", self._span(node)[0], value.end, name, [value])
            case cst.Arg() | cst.Element() | cst.Index():
                return self._convert(node.value)
            case cst.BinaryOperation() | cst.BooleanOperation():
                operator = self._operator(node.operator)
                return self._node("binary", node, operator, [node.left, node.right])
            case cst.Comparison(comparisons=[right]):
                operator = self._operator(right.operator)
                return self._node("binary", node, operator, [node.left, right.comparator])
            case cst.UnaryOperation():
                return self._node("unary", node, self._operator(node.operator), [node.expression])
            case cst.IfExp():
                return self._node("choice", node, "", [node.test, node.body, node.orelse])
            case cst.List() | cst.Set() | cst.Tuple():
                return self._node("list", node, type(node).__name__.lower(), node.elements)
            case cst.Subscript(slice=[index]):
                return self._node("index", node, "", [node.value, index.slice])
            case cst.Assert():
                callee = self._node("name", node, "assert")
                return self._node("call", node, "", [callee, *self._parts(node)])
        return None

    def _operator(self, operator: cst.CSTNode) -> str:
        return " ".join(re.sub(r"#.*|\\", "", self._module.code_for_node(operator)).split())

    def _binding(self, node: cst.CSTNode) -> AstNode | None:
        match node:
            case cst.Assign(targets=[cst.AssignTarget(target=to)]) | cst.NamedExpr(target=to):
                return self._node("assign", node, "=", [to, node.value])
            case cst.AssignTarget(target=bound) | cst.AsName(name=bound):
                return self._node("assign", bound, "unknown", [bound])
            case cst.AugAssign():
                operator = self._operator(node.operator)
                return self._node("assign", node, operator, [node.target, node.value])
            case cst.WithItem(asname=cst.AsName(name=target)):
                return self._node("assign", node, "=", [target, node.item])
            case cst.CompFor():
                header = self._node("assign", node, "in", [node.target, node.iter])
                return self._node("other", node, "CompFor", [header, *node.ifs, node.inner_for_in])
            case cst.AnnAssign():
                operator = "=" if node.value else "unknown"
                assign = self._node("assign", node, operator, [node.target, node.value])
            case cst.Param():
                assign = self._node("assign", node, "unknown", [node.name, node.default])
            case cst.Import() | cst.ImportFrom():
                return self._node("other", node, "Import", self._imports(node))
            case _:
                return None
        if node.annotation:
            assign.declared = self._module.code_for_node(node.annotation.annotation)
        return assign

    def _imports(self, node: cst.Import | cst.ImportFrom) -> Iterator[AstNode]:
        package = ""
        if isinstance(node, cst.ImportFrom):
            module = get_full_name_for_node(node.module) if node.module else ""
            package = f"{'.' * len(node.relative)}{module}."
        if isinstance(node.names, cst.ImportStar):
            yield self._import(node, "*", package[:-1])
            return
        for alias in node.names:
            name = alias.evaluated_name if alias.asname else alias.evaluated_name.partition(".")[0]
            yield self._import(alias, alias.evaluated_alias or name, package + name)

    def _import(self, at: cst.CSTNode, name: str, path: str) -> AstNode:
        parts = [self._node("name", at, name), self._node("module", at, path)]
        return self._node("assign", at, "import", parts)

    def _compound(self, node: cst.CSTNode) -> AstNode:
        match node:
            case cst.IndentedBlock() | cst.SimpleStatementSuite():
                body = self.statements(node.body)
                layout = "indented" if isinstance(node, cst.IndentedBlock) else "bare"
                return AstNode("block", body[0].start, body[-1].end, layout, body)
            case cst.If():
                arms = self._arms(node)
                return AstNode("if", arms[0].start, arms[-1].end, children=arms)
            case cst.For():
                header = self._node("assign", node.target, "in", [node.target, node.iter])
                kind = "other" if node.orelse or node.asynchronous else "loop"
                return self._node(kind, node, "For", [header, node.body, node.orelse])
            case cst.Try(orelse=None, finalbody=None):
                return self._node("try", node, "", [node.body, *node.handlers])
            case cst.FunctionDef() | cst.Lambda():
                name = node.name.value if isinstance(node, cst.FunctionDef) else ""
                return self._node("function", node, name, [*self._parts(node.params), node.body])
            case cst.ClassDef():
                return self._node("class", node, node.name.value, [*node.bases, node.body])
        return self._node("other", node, type(node).__name__, self._parts(node))

    def _parts(self, node: cst.CSTNode) -> list[AstNode]:
        """Convert a node's children, leaving out punctuation and white space."""
        return [self._convert(child) for child in node.children if not isinstance(child, _LAYOUT)]

    def _arms(self, branch: cst.If | cst.Else) -> list[AstNode]:
        start, block = self._span(branch)[0], self._convert(branch.body)
        if isinstance(branch, cst.Else):
            return [AstNode("arm", start, block.end, "", [block], header_end=start + len("else"))]
        test = self._convert(branch.test)
        arm = AstNode("arm", start, block.end, "", [test, block], header_end=test.end)
        return [arm, *self._arms(branch.orelse)] if branch.orelse else [arm]
