"""What the names in a program stand for: variables, their values, and imported paths."""

import re
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator

from castguard.commands.migrate.tree import AstNode, Program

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


class NameResolver:
    def __init__(self, program: Program) -> None:
        self.program, root = program, program.root
        self.nodes = list(root.walk())
        self.assigns = [node for node in self.nodes if node.kind == "assign"]
        self.calls = [node for node in self.nodes if node.kind == "call"]
        self._callers: dict[str, list[AstNode]] = defaultdict(list)
        for call in self.calls:
            self._callers[call.callee].append(call)
        self._declared: set[tuple[AstNode, str]] = set()
        theirs = {n for inside in root.find("namespace", "nvinfer1") for n in inside.walk()}
        self.classes = {node.value: node for node in root.find("class") if node not in theirs}
        self._definitions: dict[Hashable, list[AstNode]] = defaultdict(list)
        self._reads: dict[Hashable, list[AstNode]] = defaultdict(list)
        self._index()
        self._imports = [assign for assign in self.assigns if assign.value == "import"]
        imported = (assign.children for assign in self._imports)
        self._starred = [_imported(path.value) for name, path in imported if name.value == "*"]
        paths = (self.path(node) for node in self.nodes if node.kind in ("module", "call"))
        self.uses_tensorrt = any(path[:1] in [(TENSORRT,), ("polygraphy",)] for path in paths)
        self.uses_tensorrt |= not program.is_python and bool(_EVIDENCE.search(program.text))

    def _index(self) -> None:
        bound = {target: each for each in self.assigns for target in _targets(each.children[0])}
        for target, assign in bound.items():
            if target.kind == "name" and (self.program.is_python or assign.declared is not None):
                self._declared.add((next(self._scopes(target)), target.value))
        for statement in self.program.root.find("other", "Global", "Nonlocal"):
            self._declared -= {(next(self._scopes(name)), name.value) for name in statement.walk()}
        for node in self.nodes:
            if node in bound:
                self._definitions[self.variable(node)].append(bound[node])
            elif node.kind in ("name", "member"):
                self._reads[self.variable(node)].append(node)

    def _scopes(self, node: AstNode) -> Iterator[AstNode]:
        """Yield a node's scopes, innermost first. In C++, fields are in the file's scope."""
        is_nested = False
        for outer in node.ancestors():
            if outer.kind == "function":
                is_nested = True
                yield outer
            elif self.program.is_python:
                if outer.kind == "class" and not is_nested:
                    yield outer
            elif outer.matches("block", "{") or outer.kind == "loop":
                yield outer
        yield self.program.root

    def _lookup(self, name: str, at: AstNode) -> Hashable:
        scopes = (scope for scope in self._scopes(at) if (scope, name) in self._declared)
        return next(scopes, self.program.root), name

    def variable(self, node: AstNode) -> Hashable:
        """Return a key that is equal for two expressions that name the same variable."""
        if node.kind == "name":
            return self._lookup(node.value, node)
        if node.kind != "member":
            return node
        owner = node.children[0]
        if owner.matches("name", *SELF, *self.classes):
            home = self.classes.get(owner.value) or node.enclosing("class")
            return (home if self.program.is_python else self.program.root), node.value
        return self.variable(owner), node.value

    def bindings(self, node: AstNode) -> list[AstNode]:
        return self._definitions.get(self.variable(node), [])

    def definitions(self, node: AstNode) -> list[AstNode]:
        """Return the bindings that give a variable a value, unlike a local `int flags;`."""
        bindings = self.bindings(node)
        return [assign for assign in bindings if not _only_declares(assign)] or bindings

    def reads(self, node: AstNode) -> list[AstNode]:
        return self._reads.get(self.variable(node), [])

    def calls_to(self, function: AstNode) -> list[AstNode]:
        return self._callers.get(function.value, [])

    def flows_only_to(self, variable: AstNode, is_sink: Callable[[AstNode], bool]) -> bool:
        """Whether a variable's value ends up only in nodes for which `is_sink` is true."""
        seen, pending = {self.variable(variable)}, list(self.reads(variable))
        while pending:
            node = pending.pop()
            while (parent := node.parent) and _passes_on(parent, node):
                node = parent
            if parent and is_sink(parent):
                continue
            target = parent.children[0] if parent and parent.kind == "assign" else None
            if target is None or target.kind not in ("name", "member"):
                return False
            if self.variable(target) not in seen:
                seen.add(self.variable(target))
                pending += self.reads(target)
        return True

    def is_in_sight(self, node: AstNode) -> bool:
        """Whether the file shows every value that a variable can have."""
        starts = [assign for assign in self.definitions(node) if assign.value in ("=", "in")]
        if self.program.is_python and node.kind == "member":
            is_own = node.children[0].matches("name", *SELF, *self.classes)
            return is_own and any(assign.enclosing("arm") is None for assign in starts)
        if self.program.is_python or not starts:
            return bool(starts)
        declarations = [assign for assign in self.bindings(node) if assign.declared is not None]
        if any(_is_constant(self.program, assign) for assign in declarations):
            return True
        is_local = any(assign.enclosing("function") for assign in declarations)
        return is_local and not any(_may_alias(self.program, read) for read in self.reads(node))

    def visible_imports(self, at: AstNode) -> Iterator[AstNode]:
        for node in self._imports:
            arm = node.enclosing("arm")
            if arm and "TYPE_CHECKING" in self.program.text[arm.start : arm.header_end]:
                continue
            if self._lookup(node.children[0].value, at) == self.variable(node.children[0]):
                yield node

    def values(self, node: AstNode, depth: int = 6) -> list[AstNode]:
        """Return an expression's possible values, through variables, or itself if unknown."""
        node = node.bare
        if node.kind == "choice":
            return [value for arm in node.children[1:] for value in self.values(arm, depth)]
        if not depth:
            return [node]
        found = []
        for assign in self.definitions(node):
            if assign.value == "=" and assign.children[0].kind != "list":
                found += self.values(assign.children[1], depth - 1)
            elif assign.value == "in" and (items := self.elements(assign.children[1], depth - 1)):
                found += [value for item in items for value in self.values(item, depth - 1)]
            else:
                return [node]
        return list(dict.fromkeys(found)) or [node]

    def elements(self, node: AstNode, depth: int = 6) -> list[AstNode] | None:
        """Return the items of a literal list, or None if something may have added to it."""
        for read in self.reads(node.bare):
            user = read.parent
            if not user or user.value not in ("in", "not in"):
                return None
        values = self.values(node, depth)
        if all(value.kind == "list" for value in values):
            return [item for value in values for item in value.children]
        return None

    def path(self, node: AstNode, depth: int = 8) -> Path:
        """Return the import path that an expression names, such as tensorrt.BuilderFlag.FP16."""
        if node.kind == "module":
            return _imported(node.value)
        if node.kind == "group":
            return self.path(node.children[0], depth)
        if node.kind == "call":
            return self._call_path(node, depth)
        if node.kind not in ("name", "member") or not depth:
            return ()
        if node.kind == "member" and (owner := self.path(node.children[0], depth)):
            return _canonical((*owner, node.value))
        if definitions := self.definitions(node):
            paths = {
                self.path(assign.children[1], depth - 1) if assign.value in ("=", "import") else ()
                for assign in definitions
                # As in `except ImportError: trt = None`.
                if not assign.children[-1].matches("constant", "none")
            }
            return paths.pop() if len(paths) == 1 else ()
        return self._free_path(node.value) if node.kind == "name" else ()

    def _call_path(self, call: AstNode, depth: int) -> Path:
        callee, arguments = call.callee, call.arguments
        if callee == "lazy_import_trt":
            return (TENSORRT,)
        if callee in _LAZY_IMPORTS and arguments and arguments[0].kind == "string":
            return _imported(re.split("[<>=]", arguments[0].value)[0])
        if callee == "getattr" and len(arguments) > 1 and arguments[1].kind == "string":
            owner = self.path(arguments[0], depth)
            return (*owner, arguments[1].value) if owner else ()
        return ()

    def _free_path(self, name: str) -> Path:
        if name in self.classes:
            return ()
        if not self.program.is_python:
            if name == "nvinfer1":
                return (TENSORRT,)
            is_likely = name in ("DataType", "LayerType", "DeviceType", "QuantizationFlag")
            if _UNMISTAKABLE.fullmatch(name) or (is_likely and _EVIDENCE.search(self.program.text)):
                return TENSORRT, name
            return ()
        # Which star import a name came from is not known, so only the likely spellings count.
        for module in self._starred:
            if module == (TENSORRT,) and re.fullmatch(r"[A-Z]\w+|b?(float|int)\d+", name):
                return TENSORRT, name
            if module[0] == "polygraphy" and re.search("(?i)config|network|calibrator", name):
                return *module, name
        return ()

    def constant(self, node: AstNode, enum: str) -> str | None:
        """Return the member of a TensorRT enum that an expression names, as Python spells it."""
        path = self.path(node)
        if len(path) == 3 and path[:2] == (TENSORRT, enum):
            return path[2].removeprefix("k")
        return None


def _passes_on(parent: AstNode, child: AstNode) -> bool:
    if parent.kind == "choice":
        return child is not parent.children[0]
    return parent.kind in ("group", "cast", "keyword") or parent.matches("binary", "|", "+", "<<")


def _only_declares(assign: AstNode) -> bool:
    is_blank = assign.declared is not None and len(assign.children) == 1
    return bool(is_blank and assign.statement and assign.enclosing("function"))


def _is_constant(program: Program, declaration: AstNode) -> bool:
    start = declaration.parent.start if declaration.parent else declaration.start
    return bool(re.search(r"\bconst(expr)?\b", program.text[start : declaration.start]))


def _may_alias(program: Program, read: AstNode) -> bool:
    """Whether C++ can change a variable through this use, by a reference or a pointer."""
    user = read.parent or read
    if user.kind == "call":
        return user.callee not in _BY_VALUE
    return user.matches("cast", "&") or (user.kind == "assign" and program.source(user)[0] == "&")


def _imported(dotted: str) -> Path:
    first, *rest = dotted.split(".")
    return _canonical((TENSORRT if _TENSORRT_MODULES.fullmatch(first) else first, *rest))


def _canonical(path: Path) -> Path:
    return path[1:] if path[:2] == (TENSORRT, TENSORRT) else path


def _targets(target: AstNode) -> Iterator[AstNode]:
    if target.kind in ("name", "member"):
        yield target
    elif target.kind in ("list", "group") or target.matches("other", "StarredElement"):
        for child in target.children:
            yield from _targets(child)
