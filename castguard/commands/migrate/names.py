"""Annotate a tree with what its names stand for: variables and imported paths."""

import re
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator
from itertools import takewhile

from castguard.commands.migrate.tree import AstNode

TENSORRT = "tensorrt"
Path = tuple[str, ...]

_TENSORRT_MODULES = re.compile(r"tensorrt(_rtx|_lean|_dispatch)?(_bindings)?|nvinfer1")
SELF = ("self", "cls", "this")
_BY_VALUE = ("createNetworkV2", "setFlag", "setFlags", "clearFlag")
_LAZY_IMPORTS = ("import_module", "__import__", "lazy_import", "importorskip", "optional_import")
# C++ often gets `using namespace nvinfer1` from a header, which is not read.
_UNMISTAKABLE = re.compile(r"BuilderFlag|NetworkDefinitionCreationFlag|IInt8\w+|createInfer\w+")
_EVIDENCE = re.compile(
    r"NvInfer|NvOnnx|nvinfer1|createNetworkV2|IBuilder|BuilderFlag|\bI\w*Layer\b"
    r"|setInt8Calibrator|getNbLayers|set(Precision|OutputType)\([^()]*\bDataType::k(FLOAT|HALF)\b"
)


class Names:
    def __init__(self, text: str, root: AstNode, is_python: bool) -> None:
        self.text, self.root, self.is_python = text, root, is_python
        self.nodes, self.calls = list(root.walk()), root.find("call")
        for node in self.nodes:
            node.text = text[node.start : node.end]
            for child in node.children:
                child.parent = node
        theirs = {n for inside in root.find("namespace", "nvinfer1") for n in inside.walk()}
        self.classes = {node.value: node for node in root.find("class") if node not in theirs}
        self._declared: set[tuple[AstNode, str]] = set()
        self._link()
        imports = (assign.children for assign in root.find("assign", "import"))
        self._starred = [_imported(path.value) for name, path in imports if name.value == "*"]
        self.uses_tensorrt = not is_python and bool(_EVIDENCE.search(text))
        for node in self.nodes:
            node.path = self._path(node)
        self.uses_tensorrt |= any(map(is_from_tensorrt, root.find("module") + self.calls))

    def spell(self, python: str, cpp: str) -> str:
        return python if self.is_python else cpp

    def _link(self) -> None:
        assigns = self.root.find("assign")
        bound = {target: each for each in assigns for target in _targets(each.children[0])}
        for target, assign in bound.items():
            if target.kind == "name" and (self.is_python or assign.declared is not None):
                self._declared.add((next(self._scopes(target)), target.value))
        for statement in self.root.find("other", "Global", "Nonlocal"):
            self._declared -= {(next(self._scopes(name)), name.value) for name in statement.walk()}
        bindings: dict[Hashable, list[AstNode]] = defaultdict(list)
        reads: dict[Hashable, list[AstNode]] = defaultdict(list)
        calls: dict[str, list[AstNode]] = defaultdict(list)
        for node in self.nodes:
            node.variable = self._variable(node)
            if node.kind in ("name", "member"):
                node.bindings, node.reads = bindings[node.variable], reads[node.variable]
                (bindings if node in bound else reads)[node.variable].append(bound.get(node, node))
            elif node.callee:
                calls[node.callee].append(node)
            elif node.kind == "function":
                node.callers = calls[node.value]

    def _scopes(self, node: AstNode) -> Iterator[AstNode]:
        """Yield a node's scopes, innermost first. In C++, fields are in the file's scope."""
        if self.is_python:
            # A function does not see the names of its class.
            scopes = node.around("function", "class")
            yield from takewhile(lambda scope: scope.kind == "class", scopes)
            yield from node.around("function")
        else:
            scopes = node.around("function", "loop", "block")
            yield from (scope for scope in scopes if scope.kind != "block" or scope.value == "{")
        yield self.root

    def lookup(self, name: str, at: AstNode) -> Hashable:
        """Return the variable that a name would stand for at this place."""
        scopes = (scope for scope in self._scopes(at) if (scope, name) in self._declared)
        return next(scopes, self.root), name

    def _variable(self, node: AstNode) -> Hashable:
        if node.kind == "name":
            return self.lookup(node.value, node)
        if node.kind != "member":
            return node
        owner = node.children[0]
        if owner.matches("name", *SELF, *self.classes):
            home = self.classes.get(owner.value) or node.enclosing("class")
            return (home if self.is_python else self.root), node.value
        return self._variable(owner), node.value

    def is_in_sight(self, node: AstNode) -> bool:
        """Whether the file shows every value that a variable can have."""
        starts = [assign for assign in node.definitions if assign.value in ("=", "in")]
        if self.is_python and node.kind == "member":
            is_own = node.children[0].matches("name", *SELF, *self.classes)
            return is_own and any(assign.enclosing("arm") is None for assign in starts)
        if self.is_python or not starts:
            return bool(starts)
        declarations = [assign for assign in node.bindings if assign.declared is not None]
        types = (self.text[each.parent.start : each.start] for each in declarations if each.parent)
        if any(re.search(r"\bconst(expr)?\b", written) for written in types):
            return True
        is_local = any(assign.enclosing("function") for assign in declarations)
        return is_local and not any(map(_may_alias, node.reads))

    def _path(self, node: AstNode, depth: int = 8) -> Path:
        match node.kind, node.callee, node.arguments:
            case "module", _, _:
                return _imported(node.value)
            case "group", _, _:
                return self._path(node.children[0], depth)
            case "call", "lazy_import_trt", _:
                return (TENSORRT,)
            case "call", callee, [AstNode(kind="string") as name, *_] if callee in _LAZY_IMPORTS:
                return _imported(re.split("[<>=]", name.value)[0])
            case "call", "getattr", [table, AstNode(kind="string") as name, *_]:
                return (*owner, name.value) if (owner := self._path(table, depth)) else ()
        if node.kind not in ("name", "member") or not depth:
            return ()
        if node.kind == "member" and (owner := self._path(node.children[0], depth)):
            return _canonical((*owner, node.value))
        if not node.bindings:
            is_free = node.kind == "name" and node.value not in self.classes
            return self._free_path(node.value) if is_free else ()
        paths = {
            self._path(assign.children[1], depth - 1) if assign.value in ("=", "import") else ()
            for assign in node.definitions
            # As in `except ImportError: trt = None`.
            if not assign.children[-1].matches("constant", "none")
        }
        return paths.pop() if len(paths) == 1 else ()

    def _free_path(self, name: str) -> Path:
        if not self.is_python:
            is_likely = name in ("DataType", "LayerType", "DeviceType", "QuantizationFlag")
            if _UNMISTAKABLE.fullmatch(name) or (is_likely and self.uses_tensorrt):
                return TENSORRT, name
            return (TENSORRT,) if name == "nvinfer1" else ()
        # Which star import a name came from is not known, so only the likely spellings count.
        for module in self._starred:
            if module == (TENSORRT,) and re.fullmatch(r"[A-Z]\w+|b?(float|int)\d+", name):
                return TENSORRT, name
            if module[0] == "polygraphy" and re.search("(?i)config|network|calibrator", name):
                return *module, name
        return ()


def is_from_tensorrt(node: AstNode) -> bool:
    """Whether an expression names TensorRT, Polygraphy, or something in them."""
    return node.path[:1] in [(TENSORRT,), ("polygraphy",)]


def constant(node: AstNode, enum: str) -> str | None:
    """Return the member of a TensorRT enum that an expression names, as Python spells it."""
    return node.path[-1].removeprefix("k") if node.path[:-1] == (TENSORRT, enum) else None


def flows_only_to(variable: AstNode, is_sink: Callable[[AstNode], bool]) -> bool:
    """Whether a variable's value ends up only in nodes for which `is_sink` is true."""
    seen, pending = {variable.variable}, list(variable.reads)
    while pending:
        user = next(inner for inner in pending.pop().lineage() if not _is_passed_on(inner)).parent
        if user and is_sink(user):
            continue
        if not user or user.kind != "assign" or user.children[0].kind not in ("name", "member"):
            return False
        if (target := user.children[0]).variable not in seen:
            seen.add(target.variable)
            pending += target.reads
    return True


def _is_passed_on(node: AstNode) -> bool:
    user = node.parent or node
    if user.kind == "choice":
        return node is not user.children[0]
    return user.kind in ("group", "cast", "keyword") or user.matches("binary", "|", "+", "<<")


def _may_alias(read: AstNode) -> bool:
    """Whether C++ can change a variable through this use, by a reference or a pointer."""
    user = read.parent or read
    if user.kind == "call":
        return user.callee not in _BY_VALUE
    return user.matches("cast", "&") or (user.kind == "assign" and user.text[0] == "&")


def _imported(dotted: str) -> Path:
    first, *rest = dotted.split(".")
    return _canonical((TENSORRT if _TENSORRT_MODULES.fullmatch(first) else first, *rest))


def _canonical(path: Path) -> Path:
    return path[1:] if path[:2] == (TENSORRT, TENSORRT) else path


def _targets(target: AstNode) -> list[AstNode]:
    if target.kind in ("list", "group") or target.matches("other", "StarredElement"):
        return [inner for child in target.children for inner in _targets(child)]
    return [target]
