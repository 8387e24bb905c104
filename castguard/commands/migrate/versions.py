"""The TensorRT version to migrate to, and the code that only older versions reach."""

import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from operator import add, eq, ge, gt, le, lt, mul, ne
from typing import Any, TypeVar

from castguard.base.errors import InputError
from castguard.commands.migrate.cpp_tree import parse_cpp
from castguard.commands.migrate.edits import Span, UnsafeError
from castguard.commands.migrate.names import TENSORRT, NameResolver
from castguard.commands.migrate.spellings import REMOVED_API
from castguard.commands.migrate.tree import RETURNS, AstNode

Version = tuple[int, ...]
_Place = TypeVar("_Place")

_FIRST_STRONG, _FIRST_STRONG_DLA = (10, 12), (11, 4, 1)
_OLD_VERSIONS = [(major, minor) for major in range(5, 11) for minor in (0, 2, 4, 5, 6, 16)]
_FUTURE = (99, 0)
_OPERATORS: dict[str, Callable[[Any, Any], Any]] = {
    **{"<": lt, "<=": le, ">": gt, ">=": ge, "==": eq, "!=": ne, "+": add, "*": mul},
    **{"-lt": lt, "-le": le, "-gt": gt, "-ge": ge, "-eq": eq, "-ne": ne, "=": eq},
    "in": lambda item, items: item in items,
    "not in": lambda item, items: item not in items,
}
_PARTS = ("major", "minor", "patch")
_DIRECTIVE = re.compile(r"#\s*(?:(?:el)?if\b((?:.*\\\r?\n)*.*)|(else))")
_SHELL_KEYWORD = re.compile(r"(?:^|;)[ \t]*(if|elif|else|fi)\b([^;\n]*)", re.MULTILINE)
_SHELL_TEST = re.compile(
    r"""(?i)\s*[\[(]+\s*"?\$?\{?\w*(?:trt|tensorrt)\w*major\w*\}?"?\s*(-\w\w|[<>=!]=?)\s*"?(\d+)"?"""
    r"\s*[\])]+\s*"
)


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


def _only_older(unreached: Callable[[Version], set[_Place]], goal: Version) -> set[_Place]:
    """Return the places that some older version reaches, and none from `goal` on."""
    shut = unreached(goal) & unreached(_FUTURE)
    return shut - shut.intersection(*map(unreached, _OLD_VERSIONS)) if shut else shut


def _is_taken(truths: list[bool | None]) -> bool | None:
    """Return whether the last arm of an `if` chain is taken. None is a test that is not known."""
    *earlier, own = truths
    if own is False or any(earlier):
        return False
    return None if None in earlier else own


def older_code(names: NameResolver, goal: Version) -> set[AstNode]:
    """Return the blocks, statements and expressions that no version from `goal` on reaches."""
    if not re.search(r"__version__|NV_TENSORRT_|getInferLib|hasattr", names.program.text):
        return set()
    return _only_older(lambda version: set(_Evaluation(names, version).unreached()), goal)


def _leaves(block: AstNode) -> bool:
    last = block.children[-1] if block.children else block
    last = last.children[0] if last.kind == "statement" and last.children else last
    return last.matches("other", *RETURNS, "Raise", "throw_statement")


@lru_cache
def _condition(directive: str) -> NameResolver:
    return NameResolver(parse_cpp(f"bool test = ({directive}\n);"))


class _Evaluation:
    """Evaluates an expression for one version, as the program would: text is compared as text."""

    def __init__(self, names: NameResolver, version: Version) -> None:
        self._names, self._version = names, (*version, 0, 0)[:3]

    def unreached(self) -> Iterator[AstNode]:
        for node in self._names.nodes:
            if node.kind == "choice" and (truth := self.truth(node.children[0])) is not None:
                yield node.children[2 if truth else 1]
            truths = []
            for arm in node.children if node.kind == "if" else ():
                truths.append(self._arm_truth(arm))
                if (is_taken := _is_taken(truths)) is False:
                    yield arm.children[-1]
                elif is_taken and node.parent and _leaves(arm.children[-1]):
                    yield from (each for each in node.parent.children if each.start >= node.end)

    def _arm_truth(self, arm: AstNode) -> bool | None:
        if not arm.is_child_of("if", "#"):
            return self.truth(arm.children[0]) if len(arm.children) > 1 else True
        found = _DIRECTIVE.match(self._names.program.text, arm.start)
        if found and "NV_TENSORRT_" in (found[1] or ""):
            with suppress(UnsafeError, IndexError):
                names = _condition(found[1])
                return _Evaluation(names, self._version).truth(names.program.root.find("group")[0])
        return True if found and found[2] else None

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


def older_shell_arms(view: str, goal: Version) -> set[Span]:
    """Return the arms of `if [ $TRT_MAJOR -lt 11 ]` and the like that `goal` does not reach."""
    return _only_older(lambda version: set(_unreached_shell_arms(view, version[0])), goal)


def _unreached_shell_arms(view: str, major: int) -> Iterator[Span]:
    # For each open `if`: its tests so far, and where its current arm starts.
    open_ifs: list[tuple[list[bool | None], int]] = []
    for found in _SHELL_KEYWORD.finditer(view):
        truths: list[bool | None] = []
        if found[1] != "if" and open_ifs:
            truths, start = open_ifs.pop()
            if _is_taken(truths) is False:
                yield start, found.start()
        if found[1] == "else":
            open_ifs.append(([*truths, True], found.end(1)))
        elif found[1] != "fi":
            test = _SHELL_TEST.fullmatch(found[2])
            compare = test and _OPERATORS.get(test[1])
            truth = compare(major, int(test[2])) if test and compare else None
            open_ifs.append(([*truths, truth], found.end()))
