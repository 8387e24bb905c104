"""Annotate a tree with what its names stand for: variables, import paths and TensorRT's objects."""

import re
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator
from itertools import takewhile

from castguard.commands.migrate.tree import AstNode, Use

TENSORRT = "tensorrt"
# An object of this file's own making, and one from some other library.
OWN, FOREIGN = "own", "foreign"
ENUM, STRONG = "NetworkDefinitionCreationFlag", "STRONGLY_TYPED"
Path = tuple[str, ...]

_TENSORRT_MODULES = re.compile(r"tensorrt(_rtx|_lean|_dispatch)?(_bindings)?|nvinfer1")
_SELF = ("self", "cls", "this")
_BY_VALUE = ("createNetworkV2", "setFlag", "setFlags", "clearFlag")
_LAZY_IMPORTS = ("import_module", "__import__", "lazy_import", "importorskip", "optional_import")
# C++ often gets `using namespace nvinfer1` from a header, which is not read.
_UNMISTAKABLE = re.compile(r"BuilderFlag|NetworkDefinitionCreationFlag|IInt8\w+|createInfer\w+")
_EVIDENCE = re.compile(
    r"NvInfer|NvOnnx|nvinfer1|createNetworkV2|IBuilder|BuilderFlag|\bI\w*Layer\b"
    r"|setInt8Calibrator|getNbLayers|set(Precision|OutputType)\([^()]*\bDataType::k(FLOAT|HALF)\b"
)
_TYPES = {
    "config": r"\bIBuilderConfig\b",
    "builder": r"\bIBuilder\b|\b(trt|tensorrt)\.Builder\b",
    "network": r"\bINetworkDefinition\b",
    "layer": r"\bI([A-Z]\w*)?Layer\b",
    "tensor": r"\bITensor\b",
}
_SPELLED_ALIKE = ("int8", "fp8", "int4", "fp4", "int32", "int64", "uint8", "bool")
_DATA_TYPES = {
    **dict.fromkeys(("float32", "FLOAT"), "fp32"),
    **dict.fromkeys(("float16", "HALF"), "fp16"),
    **dict.fromkeys(("bfloat16", "BF16"), "bf16"),
    **{name: name for name in _SPELLED_ALIKE},
    **{name.upper(): name for name in _SPELLED_ALIKE},
}
# C++ has accessors for these, where Python has attributes.
_ACCESSOR = re.compile(
    r"(get|set)_(flags|precision|compute_precision|quantization_flags|int8_calibrator|type|name"
    r"|default_device_type|dla_core|algorithm_selector|fp16_mode|int8_mode)"
)
_ACTIONS = {"get": "get", "set": "="}
_PURE_FUNCTIONS = re.compile(
    r"len|range|enumerate|str|bool|any|all|hasattr|getattr|isinstance|list|tuple|set"
    r"|string|string_view|strcmp|strstr|getenv"
)
_PURE_METHODS = re.compile(
    r"get_(layer|input|output|output_type|flag|nb_layers|nb_inputs|nb_outputs)"
    r"|\w+_is_set|platform_has_\w+|lower|upper|startswith|endswith|starts_with|ends_with|split"
    r"|find|rfind|contains|count|compare|c_str|size|empty|string|search|match|fullmatch|getenv"
)
# The parts of comprehensions, slices and f-strings.
_PURE_SYNTAX = re.compile(
    r"GeneratorExp|\w+Comp|Comp\w+|Float|Formatted\w+|Slice|Colon|(Left|Right)\w+"
    r"|\w*(Equal|Than)|char_literal|character|preproc_(ifdef|defined)"
)


class Program:
    """A parsed file, with every node annotated."""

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
        found = [*map(self._use_of, root.find("member")), *map(_looked_up, self.calls)]
        self.uses = list(filter(None, found))
        by_node = {use.node: use for use in self.uses}
        for node in self.nodes:
            node.use = by_node.get(node.bare)
        self._roles: dict[AstNode, str | None] = {}
        for use in self.uses:
            use.role = self._role(use.owner)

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
        if owner.matches("name", *_SELF, *self.classes):
            home = self.classes.get(owner.value) or node.enclosing("class")
            return (home if self.is_python else self.root), node.value
        return self._variable(owner), node.value

    def is_in_sight(self, node: AstNode) -> bool:
        """Whether the file shows every value that a variable can have."""
        starts = [assign for assign in node.definitions if assign.value in ("=", "in")]
        if self.is_python and node.kind == "member":
            is_own = node.children[0].matches("name", *_SELF, *self.classes)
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

    def _use_of(self, member: AstNode) -> Use | None:
        owner, parent, name = member.children[0], member.parent, member.value
        user = parent if parent and parent.children[0] is member else member
        if user.kind == "call":
            name, action = (name, "call") if self.is_python else _as_in_python(name)
            return Use(user, owner, name, action, user.arguments)
        if not self.is_python:
            return None
        if user.kind == "assign":
            return Use(user, owner, name, user.value, user.children[1:])
        return Use(member, owner, name, "get", [])

    def may_be(self, use: Use, role: str) -> bool:
        """Whether the owner has the role, or has no known role in a file that uses TensorRT."""
        return self._role(use.owner) == role or (not self._role(use.owner) and self.uses_tensorrt)

    def is_unrelated(self, use: Use) -> bool:
        """Whether the owner is surely not TensorRT's. In C++, a foreign type may be an alias."""
        return use.role == OWN or (use.role == FOREIGN and self.is_python)

    def _role(self, node: AstNode) -> str | None:
        node = node.bare
        if node not in self._roles:
            self._roles[node] = None  # A variable can be defined by itself.
            self._roles[node] = self._new_role(node)
        return self._roles[node]

    def _new_role(self, node: AstNode) -> str | None:
        if node.matches("name", *_SELF):
            return OWN
        if node.kind == "call":
            return self._result_role(node)
        if node.kind == "index":
            return "layer" if self._is_network(node.children[0]) else None
        if node.matches("other", "compound_literal_expression"):
            return self._type_role(node.children[0].text)
        given = (
            each for each in node.bindings if not each.children[-1].matches("constant", "none")
        )
        roles = set(map(self._defined_role, given)) - {None}
        return roles.pop() if len(roles) == 1 else None

    def _defined_role(self, assign: AstNode) -> str | None:
        declared = self._type_role(assign.declared or "")
        if declared in (*_TYPES, OWN) or assign.value not in ("=", "in"):
            return declared
        target, value = assign.children
        if assign.value == "in":
            inner = value.bare.arguments[:1] if value.bare.callee == "enumerate" else [value]
            return "layer" if any(map(self._is_network, inner)) else declared
        return None if target.bare.kind == "list" else self._role(value) or declared

    def _type_role(self, written: str) -> str | None:
        words = set(re.findall(r"\w+", written))
        if self.classes.keys() & words and not re.search(r"\bI[A-Z]\w+.*,", written):
            return OWN
        known = (role for role, pattern in _TYPES.items() if re.search(pattern, written))
        return next(known, None if words <= {"auto", "Any", "object", "T"} else FOREIGN)

    def _result_role(self, call: AstNode) -> str | None:
        callee = call.children[0]
        if callee.path in [(TENSORRT, "Builder"), (TENSORRT, "createInferBuilder")]:
            return "builder"
        if callee.kind == "name" and callee.value in self.classes:
            return OWN
        if self.is_python and callee.path and not is_from_tensorrt(callee):
            # A function of the user's own package may well return a TensorRT object.
            return FOREIGN if callee.path[-1][:1].isupper() else None
        wrapped = self._type_role(callee.text.partition("<")[2])
        if wrapped in (*_TYPES, OWN) and not re.search(r"->|\.|::get$", callee.text):
            return wrapped
        return self._method_role(call.use) if call.use else None

    def _method_role(self, use: Use) -> str | None:
        owner = self._role(use.owner)
        if use.name == "get" and not use.arguments:
            return owner
        if owner == OWN:
            return None
        if use.name == "create_builder_config":
            return "config"
        if self.creates_network(use):
            return "network"
        if self._is_network(use.owner):
            if use.name in ("add_input", "get_input", "get_output"):
                return "tensor"
            if use.name == "get_layer" or use.name.startswith("add_"):
                return "layer"
        is_tensor = use.name in ("get_input", "get_output") and self.may_be(use, "layer")
        return "tensor" if is_tensor else None

    def _is_network(self, node: AstNode) -> bool:
        role = self._role(node)
        return role == "network" or (role is None and self.is_named_like(node, "network|^net$"))

    def is_named_like(self, node: AstNode, pattern: str) -> bool:
        return self.uses_tensorrt and bool(re.search(pattern, node.bare.value.lower()))

    def creates_network(self, use: Use, action: str = "call") -> bool:
        if (use.name, use.action) != (self.spell("create_network", "create_network_v2"), action):
            return False
        if use.owner.path == (TENSORRT, "Builder"):
            return False  # Called on the class, its first argument is not the flags.
        role = self._role(use.owner)
        if role in ("builder", OWN) or not self.is_python:
            return role != OWN
        given = (value for argument in use.arguments for value in argument.values())
        has_flag = any(constant(node, ENUM) for value in given for node in value.walk())
        builds = self.also_uses(use, "create_builder_config", "build_serialized_network")
        return has_flag or (role is None and (builds or self.is_named_like(use.owner, "builder")))

    def also_uses(self, use: Use, *names: str) -> bool:
        """Whether the same variable is used with one of these members elsewhere."""
        return any(u.name in names and u.owner.variable == use.owner.variable for u in self.uses)

    def is_pure(self, node: AstNode) -> bool:
        """Whether an expression has no side effects."""
        if node.kind == "call" and not self._is_pure_call(node):
            return False
        if node.kind == "other" and not _PURE_SYNTAX.fullmatch(node.value):
            return False
        # `>>` may read from a stream.
        writes = (node.kind == "assign" and node.value != "in") or node.matches("binary", ">>")
        return not writes and all(map(self.is_pure, node.children))

    def _is_pure_call(self, call: AstNode) -> bool:
        if (use := call.use) is None:
            return bool(_PURE_FUNCTIONS.fullmatch(call.callee))
        if use.name == "get" and use.action != "get":
            # Python's `mapping.get(key)` and C++'s `pointer.get()`, but not `queue.get()`.
            return use.arguments[0].kind == "string" if use.arguments else not self.is_python
        return use.action == "get" or (use.role != OWN and bool(_PURE_METHODS.fullmatch(use.name)))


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


def _as_in_python(method: str) -> tuple[str, str]:
    """Return the name and the action of a call of a C++ method."""
    name = re.sub(r"(?<=[a-z0-9])(?=[A-Z])|(?<=DLA)(?=[A-Z])", "_", method).lower()
    if accessor := _ACCESSOR.fullmatch(name):
        return "dtype" if name == "set_type" else accessor[2], _ACTIONS[accessor[1]]
    return name, "call"


def _looked_up(call: AstNode) -> Use | None:
    """Return the use made by `getattr(owner, "name")` or `setattr(owner, "name", value)`."""
    match call.children[0].text, call.arguments:
        case "getattr", [owner, AstNode(kind="string") as name, *_]:
            return Use(call, owner, name.value, "get", [])
        case "setattr", [owner, AstNode(kind="string") as name, *given]:
            return Use(call, owner, name.value, "=", given)
    return None


def data_type(node: AstNode) -> str | None:
    """Return the TensorRT data type of an expression: None if unknown, "mixed" for several."""
    found = set()
    for value in node.values():
        is_ours = value.path[:-1] in [(TENSORRT,), (TENSORRT, "DataType")]
        found.add(_DATA_TYPES.get(value.path[-1].removeprefix("k")) if is_ours else None)
    return None if None in found else found.pop() if len(found) == 1 else "mixed"
