"""Parse C++ with tree-sitter, which has no preprocessor and refuses some valid code.

A statement that it cannot read, and that takes no part in a build, is replaced by a call of the
same length that uses the same names. No rewrite then touches it, or takes its variables as unused.
"""

import re
from collections.abc import Iterator
from functools import cache
from itertools import chain, pairwise
from typing import NamedTuple

import tree_sitter_cpp
from tree_sitter import Language, Node, Parser, Query, QueryCursor

from castguard.base.text import one_line
from castguard.commands.migrate.edits import Edit, Span, UnsafeError, applied, blanked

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


class _Statement(NamedTuple):
    span: Span
    # The spans that have statements of their own: between its braces, or the arms of its `#if`.
    bodies: list[Span]
    # Its first `#if` that is not in a body.
    split_by: re.Match[str] | None


def syntax_tree(text: str) -> Node:
    """Return a tree with the text's offsets. Raises UnsafeError if build code does not parse."""
    # One byte for each character, so that tree-sitter's offsets are those of the text.
    code = re.sub(r"[^\x01-\x7f]", "_", text)
    # Compilers allow spaces after a continuation's backslash, and the grammar does not.
    code = blanked(re.sub(r"\\([ \t]+)(?=\r?\n)", r"\1\\", code), _HARMLESS)
    if _faults(code):
        code = _Repair(code).run()
    return _PARSER.parse(code.encode()).root_node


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
