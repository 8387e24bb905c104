"""The TensorRT version to migrate to, and the code that only older versions reach."""

import operator
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

from castguard.base.errors import InputError
from castguard.commands.migrate.cpp_tree import parse_cpp
from castguard.commands.migrate.edits import Span, UnsafeError
from castguard.commands.migrate.names import TENSORRT, NameResolver
from castguard.commands.migrate.spellings import REMOVED_API
from castguard.commands.migrate.tree import RETURNS, AstNode

Version = tuple[int, ...]

_FIRST_STRONG, _FIRST_STRONG_DLA = (10, 12), (11, 4, 1)
_OLD_VERSIONS = [(major, minor) for major in range(5, 11) for minor in (0, 2, 4, 5, 6, 16)]
_FUTURE = (99, 0)
_OPERATORS: dict[str, Callable[[Any, Any], Any]] = {
    **{"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge},
    **{"==": operator.eq, "!=": operator.ne, "+": operator.add, "*": operator.mul},
    "in": lambda item, items: item in items,
    "not in": lambda item, items: item not in items,
}
_SHELL_OPERATORS = {"-lt": "<", "-le": "<=", "-gt": ">", "-ge": ">=", "-eq": "==", "-ne": "!="}
_PARTS = ("major", "minor", "patch")
_DIRECTIVE = re.compile(r"#\s*(?:(?:el)?if\b((?:.*\\\r?\n)*.*)|(else))")
_SHELL_KEYWORD = re.compile(r"(?:^|;)[ \t]*(if|elif|else|fi)\b([^;\n]*)", re.MULTILINE)
_SHELL_TEST = re.compile(
    r"""(?i)\s*[\[(]+\s*"?\$?\{?\w*(?:trt|tensorrt)\w*major\w*\}?"?\s*(-\w\w|[<>=!]=?)\s*"?(\d+)"?"""
    r"\s*[\])]+\s*"
)

# Whether a branch is taken on some version. None where that depends on more than the version.
_Taken = Callable[[Version], bool | None]


@dataclass(frozen=True)
class Goal:
    """The TensorRT being moved to."""

    version: Version = (11, 0)
    # The stems of the files that run trtexec, and that use this one or are used by it.
    trtexec_neighbours: frozenset[str] = frozenset()

    @classmethod
    def of(cls, text: str) -> "Goal":
        if not re.fullmatch(r"v?\d{1,4}(\.\d{1,4}){0,3}", text):
            raise InputError(f"--trt-version cannot be {text!r}", "Write it like 10.12 or 11.4.1.")
        version = tuple(map(int, text.removeprefix("v").split(".")))
        if version < _FIRST_STRONG:
            cause = f"strong typing needs TensorRT 10.12 or later, not {text}"
            raise InputError(cause, "Name the version that you are moving to, such as 11.0.")
        return cls(version)

    @property
    def keeps_dla(self) -> bool:
        return self.version < _FIRST_STRONG_DLA

    @property
    def has_weak_typing(self) -> bool:
        """Whether networks are weakly typed by default, and an I/O format needs a type."""
        return self.version < (11,)


def _is_older(taken: _Taken, goal: Version) -> bool:
    is_shut = taken(goal) is False and taken(_FUTURE) is False
    return is_shut and any(taken(old) is not False for old in _OLD_VERSIONS)


def _arm_taken(tests: list[_Taken], version: Version) -> bool | None:
    """Return whether a version takes the last arm of an `if` and `elif` chain."""
    *earlier, own = (test(version) for test in tests)
    if own is False or any(earlier):
        return False
    return None if None in earlier else own


def older_code(names: NameResolver, goal: Version) -> set[AstNode]:
    """Return the blocks, statements and expressions that no version from `goal` on reaches."""
    if not re.search(r"__version__|NV_TENSORRT_|getInferLib|hasattr", names.program.text):
        return set()
    return {node for node, taken in _branches(names) if _is_older(taken, goal)}


def _branches(names: NameResolver) -> Iterator[tuple[AstNode, _Taken]]:
    for node in names.nodes:
        if node.kind == "choice":
            test = _test(names, node.children[0])
            yield node.children[1], test
            yield node.children[2], partial(_arm_taken, [test, _always])
        elif node.kind == "if":
            tests: list[_Taken] = []
            for arm in node.children:
                tests.append(_arm_test(names, arm))
                yield arm.children[-1], (taken := partial(_arm_taken, list(tests)))
                if node.parent and _leaves(arm.children[-1]):
                    later = (each for each in node.parent.children if each.start >= node.end)
                    yield from ((each, partial(_arm_taken, [taken, _always])) for each in later)


def _always(version: Version) -> bool:
    return True


def _leaves(block: AstNode) -> bool:
    last = block.children[-1] if block.children else block
    last = last.children[0] if last.kind == "statement" and last.children else last
    return last.matches("other", *RETURNS, "Raise", "throw_statement")


def _arm_test(names: NameResolver, arm: AstNode) -> _Taken:
    if not arm.is_child_of("if", "#"):
        return _test(names, arm.children[0]) if len(arm.children) > 1 else _always
    found = _DIRECTIVE.match(names.program.text, arm.start)
    if found and found[2]:
        return _always
    if found and "NV_TENSORRT_" in found[1]:
        try:
            test = NameResolver(parse_cpp(f"bool test = ({found[1]}\n);"))
            return _test(test, next(n for n in test.nodes if n.kind == "group"))
        except UnsafeError:
            pass
    return lambda version: None


def _test(names: NameResolver, test: AstNode) -> _Taken:
    return lambda version: _Evaluation(names, version).truth(test)


class _Evaluation:
    """Evaluates an expression for one version, as the program would: text is compared as text."""

    def __init__(self, names: NameResolver, version: Version) -> None:
        self._names, self._version = names, (*version, 0, 0)[:3]

    def truth(self, node: AstNode) -> bool | None:
        node = node.bare
        if node.matches("binary", "and", "or"):
            sides, decisive = [self.truth(side) for side in node.children], node.value == "or"
            return decisive if decisive in sides else None if None in sides else not decisive
        try:
            return bool(self._value(node))
        except (LookupError, TypeError, ValueError, AttributeError, RecursionError):
            return None

    def _value(self, node: AstNode) -> Any:
        """Return an expression's value. Raises LookupError if it is not known."""
        parts, source = node.children, self._names.program.source(node)
        if node.kind == "cast" and source.startswith("int("):
            return int(self._value(parts[0]))
        if node.kind in ("group", "cast"):
            return self._value(parts[0])
        if node.kind == "string":
            return node.value
        if node.kind == "number" or node.matches("other", "Float"):
            return float(node.value if node.kind == "number" else source)
        if node.kind == "list":
            return tuple(map(self._value, parts))
        if node.matches("unary", "not"):
            return not self._value(parts[0])
        if node.matches("binary", "and", "or"):
            if (truth := self.truth(node)) is None:
                raise LookupError(node)
            return truth
        if node.kind == "binary":
            return _OPERATORS[node.value](*map(self._value, parts))
        if node.kind == "index":
            if end := re.search(r"\[0?:(\d+)\]$", source):
                return self._value(parts[0])[: int(end[1])]
            return self._value(parts[0])[int(self._value(parts[1]))]
        if node.matches("other", "GeneratorExp", "ListComp") and "int(" in source:
            loop = next(each for each in node.walk() if each.matches("assign", "in"))
            return tuple(map(int, self._value(loop.children[1])))
        return self._call(node) if node.kind == "call" else self._variable(node)

    def _variable(self, node: AstNode) -> Any:
        major, minor, patch = self._version
        if self._names.path(node) == (TENSORRT, "__version__"):
            return f"{major}.{minor}.{patch}"
        if node.value == "NV_TENSORRT_VERSION":
            return major * 10_000 + minor * 100 + patch
        if (part := node.value.removeprefix("NV_TENSORRT_").lower()) in _PARTS:
            if node.value.isupper() and part.upper() != node.value:
                return self._version[_PARTS.index(part)]
            if node.kind == "member" and not self._names.definitions(node):
                return self._value(node.children[0])[_PARTS.index(part)]
        (assign,) = self._names.definitions(node)
        if assign.value != "=":
            raise LookupError(node)
        target, value = assign.children[0].bare, self._value(assign.children[1])
        is_unpacked = target.kind == "list"
        return value[[t.value for t in target.children].index(node.value)] if is_unpacked else value

    def _call(self, call: AstNode) -> Any:
        callee, arguments = call.children[0], call.arguments
        match callee.value:
            case "defined" if arguments[0].value.startswith("NV_TENSORRT_"):
                return True
            case "getInferLibVersion":
                return self._variable(AstNode("name", 0, 0, "NV_TENSORRT_VERSION"))
            case "hasattr" if self._names.path(arguments[0])[:1] == (TENSORRT,):
                owner = self._names.path(arguments[0])[-1]
                if REMOVED_API.search(f"{owner}.{self._value(arguments[1])}"):
                    return self._version < (11,)
            case "split" | "startswith":
                text: str = self._value(callee.children[0])
                found = getattr(text, callee.value)(self._value(arguments[0]))
                return tuple(found) if callee.value == "split" else found
            case "map" if arguments[0].matches("name", "int"):
                return tuple(map(int, self._value(arguments[1])))
            case "tuple" | "list":
                return self._value(arguments[0])
            case "parse" | "parse_version" | "version" | "Version" | "LooseVersion":
                return (*map(int, self._value(arguments[0]).split(".")), 0, 0)[:3]
        raise LookupError(call)


def older_shell_arms(view: str, goal: Version) -> Iterator[Span]:
    """Yield the arms of `if [ $TRT_MAJOR -lt 11 ]` and the like that `goal` does not reach."""
    # For each open `if`: its tests so far, and where its current arm starts.
    open_ifs: list[tuple[list[_Taken], int]] = []
    for found in _SHELL_KEYWORD.finditer(view):
        tests: list[_Taken] = []
        if found[1] != "if":
            if not open_ifs:
                continue
            tests, start = open_ifs.pop()
            if _is_older(partial(_arm_taken, tests), goal):
                yield start, found.start()
        if found[1] == "else":
            open_ifs.append(([*tests, _always], found.end(1)))
        elif found[1] != "fi":
            open_ifs.append(([*tests, _shell_test(found[2])], found.end()))


def _shell_test(text: str) -> _Taken:
    if not (found := _SHELL_TEST.fullmatch(text)):
        return lambda version: None
    compare = _OPERATORS.get({"=": "==", **_SHELL_OPERATORS}.get(found[1], found[1]))
    return lambda version: compare(version[0], int(found[2])) if compare else None
