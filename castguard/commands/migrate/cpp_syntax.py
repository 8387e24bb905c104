"""Get tree-sitter through C++ without a preprocessor, or name what stands in its way."""

import re
from collections.abc import Iterator

import tree_sitter
import tree_sitter_cpp
from tree_sitter import Node as Syntax

from castguard.base.text import one_line
from castguard.commands.migrate.edits import Span, UnsafeError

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


def syntax_of(text: str) -> Syntax:
    """Raises UnsafeError if the text does not parse."""
    # One byte for each character, so that tree-sitter's offsets are those of the text.
    code = re.sub(r"[^\x01-\x7f]", "_", text).encode()
    # Compilers allow spaces after a continuation's backslash, and the grammar does not.
    code = re.sub(rb"\\([ \t]+)(?=\r?\n)", rb"\1\\", code)
    for harmless in (_CUDA, _C_LINKAGE, _FORMAT_MACRO):
        code = harmless.sub(lambda found: _blank(found[0]), code)
    code = _CLASS_MACRO.sub(lambda found: found[0].replace(found[1], _blank(found[1]), 1), code)
    return _parse(code)


def _blank(code: bytes) -> bytes:
    return re.sub(rb"[^\n]", b" ", code)


def _closed(check: re.Match[bytes]) -> bytes:
    code = re.sub(rb'"(\\.|[^"])*"', b"", check[1])
    is_whole = code.count(b"(") == code.count(b")") and not re.search(rb";|//", code)
    return check[1] + b";" if is_whole else check[0]


def _parse(code: bytes) -> Syntax:
    """Macros are hidden where that mends an error, but never in a function that builds."""
    parser = tree_sitter.Parser(tree_sitter.Language(tree_sitter_cpp.language()))
    root = parser.parse(code).root_node
    if root.has_error:
        code = _OPEN_CHECK.sub(_closed, code)
        root = parser.parse(code).root_node
    while errors := list(_errors(root)):
        for hidden in _suspects(code, errors[0]):
            trial = bytearray(code)
            for start, end in hidden:
                trial[start:end] = _blank(code[start:end])
            tried = parser.parse(bytes(trial)).root_node
            # There, a macro may be an `if` or a loop around a statement that is to go.
            bodies = [_body_around(tried.descendant_for_byte_range(*span)) for span in hidden]
            is_safe = not any(_BUILD_WORDS.search(code, *b.byte_range) for b in bodies if b)
            if is_safe and len(list(_errors(tried))) < len(errors):
                code, root = bytes(trial), tried
                break
        else:
            raise _refusal(parser, code, errors)
    return root


def _refusal(parser: tree_sitter.Parser, code: bytes, errors: list[Syntax]) -> UnsafeError:
    """It names the `#if` nearest to the error without which the code parses better, if any."""
    place = errors[0].start_byte
    groups = sorted(_conditionals(code), key=lambda group: abs(group[0].start() - place))
    for first, *others in groups[:_MOST_SUSPECTS]:
        trial = bytearray(code)
        for start, stop in (first.span(), (others[0].start(), others[-1].end())):
            trial[start:stop] = _blank(code[start:stop])
        if len(list(_errors(parser.parse(bytes(trial)).root_node))) < len(errors):
            return _split_by(first, "splits a statement")
    return UnsafeError("it does not parse as C++", place)


def _conditionals(code: bytes) -> Iterator[list[re.Match[bytes]]]:
    """The directives of each `#if`, up to its `#endif`."""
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
    """Each macro near an error, then all of them, then the body of the function with them."""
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


def parted_else(text: str, offset: int) -> UnsafeError:
    """The refusal of an `else` that the grammar took for a name."""
    code = text.encode("ascii", "replace")
    earlier = [group[0] for group in _conditionals(code) if group[0].start() < offset]
    if not earlier:
        return UnsafeError("it does not parse as C++", offset)
    return _split_by(max(earlier, key=re.Match.start), "parts an `else` from its `if`")
