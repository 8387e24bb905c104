"""The TensorRT version to migrate to, and the code that only older versions reach."""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from operator import add, eq, ge, gt, le, lt, mul, ne
from typing import Any, TypeVar

from castguard.base.errors import InputError
from castguard.commands.migrate.api import TENSORRT, Program
from castguard.commands.migrate.edits import Span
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


def older_code(program: Program, goal: Version) -> set[AstNode]:
    """Return the nodes that no version from `goal` on reaches, by a branch or by a call."""
    if not re.search(r"__version__|NV_TENSORRT_|getInferLib|hasattr", program.text):
        return set()
    forks = [node for node in program.nodes if node.kind in ("if", "choice")]
    found = _only_older(lambda version: set(_Evaluation(version).unreached(forks)), goal)
    called = {function for function in program.root.find("function") if function.callers}
    older: set[AstNode] = set()
    while found:
        older.update(node for place in found for node in place.walk())
        found = {function for function in called - older if older.issuperset(function.callers)}
    return older


def _leaves(block: AstNode) -> bool:
    last = block.children[-1] if block.children else block
    last = last.children[0] if last.kind == "statement" and last.children else last
    return last.matches("other", *RETURNS, "Raise", "throw_statement")


class _Evaluation:
    """Evaluates an expression for one version, as the program would: text is compared as text."""

    def __init__(self, version: Version) -> None:
        self._version = major, minor, patch = (*version, 0, 0)[:3]
        parts = {"MAJOR": major, "MINOR": minor, "PATCH": patch}
        parts["VERSION"] = major * 10_000 + minor * 100 + patch
        self._macros = {f"NV_TENSORRT_{name}": value for name, value in parts.items()}

    def unreached(self, forks: list[AstNode]) -> Iterator[AstNode]:
        for node in forks:
            if node.kind == "choice" and (truth := self._truth(node.children[0])) is not None:
                yield node.children[2 if truth else 1]
            truths = []
            for arm in node.children if node.kind == "if" else ():
                truths.append(self._truth(arm.test) if arm.test else True)
                if (is_taken := _is_taken(truths)) is False:
                    yield arm.children[-1]
                elif is_taken and node.parent and _leaves(arm.children[-1]):
                    yield from (each for each in node.parent.children if each.start >= node.end)

    def _truth(self, node: AstNode) -> bool | None:
        try:
            return bool(self._value(node))
        except (LookupError, TypeError, ValueError, AttributeError, RecursionError):
            return None

    def _value(self, node: AstNode) -> Any:
        """Return an expression's value. Raises LookupError if it is not known."""
        match node.kind, node.value, node.children:
            case "group" | "cast", _, [inner]:
                return int(self._value(inner)) if node.text[:4] == "int(" else self._value(inner)
            case "string", text, _:
                return text
            case ("number", _, _) | ("other", "Float", _):
                return float(node.value if node.kind == "number" else node.text)
            case "list", _, items:
                return tuple(map(self._value, items))
            case "unary", "not", [operand]:
                return not self._value(operand)
            case "binary", "and" | "or", sides:
                truths, decisive = list(map(self._truth, sides)), node.value == "or"
                if decisive in truths or None not in truths:
                    return any(truths) if decisive else all(truths)
            case "binary", operator, sides:
                return _OPERATORS[operator](*map(self._value, sides))
            case "index", _, [row, index]:
                end = re.search(r"\[0?:(\d+)\]$", node.text)
                return self._value(row)[slice(int(end[1])) if end else int(self._value(index))]
            case "other", "GeneratorExp" | "ListComp", _ if "int(" in node.text:
                return tuple(map(int, self._value(node.find("assign", "in")[0].children[1])))
            case "other", "preproc_defined", _ if "NV_TENSORRT_" in node.text:
                return True
            case "call", _, [callee, *_]:
                return self._call(callee, node.arguments)
        return self._variable(node)

    def _variable(self, node: AstNode) -> Any:
        if node.path == (TENSORRT, "__version__"):
            return ".".join(map(str, self._version))
        if node.value in self._macros:
            return self._macros[node.value]
        if node.kind == "member" and not node.definitions:
            return self._value(node.children[0])[_PARTS.index(node.value.lower())]
        (assign,) = node.definitions
        if assign.value != "=":
            raise LookupError(node)
        target, value = assign.children[0].bare, self._value(assign.children[1])
        is_unpacked = target.kind == "list"
        return value[[t.value for t in target.children].index(node.value)] if is_unpacked else value

    def _call(self, callee: AstNode, arguments: list[AstNode]) -> Any:
        match callee.value:
            case "getInferLibVersion":
                return self._macros["NV_TENSORRT_VERSION"]
            case "hasattr" if arguments[0].path[:1] == (TENSORRT,):
                if REMOVED_API.search(f"{arguments[0].path[-1]}.{self._value(arguments[1])}"):
                    return self._version < (11,)
            case "split":
                return tuple(self._value(callee.children[0]).split(self._value(arguments[0])))
            case "startswith":
                return self._value(callee.children[0]).startswith(self._value(arguments[0]))
            case "map" if arguments[0].matches("name", "int"):
                return tuple(map(int, self._value(arguments[1])))
            case "tuple" | "list":
                return self._value(arguments[0])
            case "parse" | "parse_version" | "version" | "Version" | "LooseVersion":
                return (*map(int, self._value(arguments[0]).split(".")), 0, 0)[:3]
        raise LookupError(callee)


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
