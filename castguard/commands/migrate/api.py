"""Uses of TensorRT's objects, spelled alike for Python and C++, and which object each is."""

import re
from typing import NamedTuple

from castguard.commands.migrate.names import SELF, TENSORRT, NameResolver
from castguard.commands.migrate.tree import AstNode

# An object of this file's own making, and one from some other library.
OWN, FOREIGN = "own", "foreign"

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
    r"|\w*(Equal|Than)|char_literal|character"
)


class Use(NamedTuple):
    """`owner.name`, where `action` is "get", "call" or an assignment's operator."""

    node: AstNode
    owner: AstNode
    name: str
    action: str
    arguments: list[AstNode]


class Api:
    def __init__(self, names: NameResolver) -> None:
        self.names, self.program = names, names.program
        members = (node for node in names.nodes if node.kind == "member")
        self.uses = [use for node in members if (use := self._use_of(node))]
        self.uses += [use for node in names.calls if (use := _looked_up(node))]
        self._by_node = {use.node: use for use in self.uses}
        self._roles: dict[AstNode, str | None] = {}

    def use(self, node: AstNode) -> Use | None:
        return self._by_node.get(node.bare)

    def _use_of(self, member: AstNode) -> Use | None:
        owner, parent = member.children[0], member.parent
        user = parent if parent and parent.children[0] is member else member
        if self.program.is_python:
            if user.kind == "call":
                return Use(user, owner, member.value, "call", user.arguments)
            if user.kind == "assign":
                return Use(user, owner, member.value, user.value, user.children[1:])
            return Use(member, owner, member.value, "get", [])
        if user.kind != "call":
            return None
        name = re.sub(r"(?<=[a-z0-9])(?=[A-Z])|(?<=DLA)(?=[A-Z])", "_", member.value).lower()
        if accessor := _ACCESSOR.fullmatch(name):
            action = "get" if accessor[1] == "get" else "="
            name = "dtype" if name == "set_type" else accessor[2]
            return Use(user, owner, name, action, user.arguments)
        return Use(user, owner, name, "call", user.arguments)

    def data_type(self, node: AstNode) -> str | None:
        """Return the TensorRT data type of an expression: None if unknown, "mixed" for several."""
        found = set()
        for value in self.names.values(node):
            path = self.names.path(value)
            is_ours = path[:-1] in [(TENSORRT,), (TENSORRT, "DataType")]
            found.add(_DATA_TYPES.get(path[-1].removeprefix("k")) if is_ours else None)
        return None if None in found else found.pop() if len(found) == 1 else "mixed"

    def role(self, node: AstNode) -> str | None:
        """Return what an object is: a key of `_TYPES`, OWN, FOREIGN, or None if unknown."""
        node = node.bare
        if node not in self._roles:
            self._roles[node] = None  # A variable can be defined by itself.
            self._roles[node] = self._role(node)
        return self._roles[node]

    def may_be(self, node: AstNode, role: str) -> bool:
        """Whether an object has the role, or has no known role in a file that uses TensorRT."""
        return self.role(node) == role or (self.role(node) is None and self.names.uses_tensorrt)

    def _role(self, node: AstNode) -> str | None:
        if node.matches("name", *SELF):
            return OWN
        if node.kind == "call":
            return self._result_role(node)
        if node.kind == "index":
            return "layer" if self._is_network(node.children[0]) else None
        if node.matches("other", "compound_literal_expression"):
            return self._type_role(self.program.source(node.children[0]))
        bindings = self.names.bindings(node)
        given = (each for each in bindings if not each.children[-1].matches("constant", "none"))
        roles = set(map(self._defined_role, given)) - {None}
        return roles.pop() if len(roles) == 1 else None

    def _defined_role(self, assign: AstNode) -> str | None:
        declared = self._type_role(assign.declared or "")
        if declared in (*_TYPES, OWN) or assign.value not in ("=", "in"):
            return declared
        target, value = assign.children
        if assign.value == "in":
            source = value.bare
            if source.kind == "call" and source.children[0].matches("name", "enumerate"):
                source = source.children[min(1, len(source.children) - 1)]
            return "layer" if self._is_network(source) else declared
        return None if target.bare.kind == "list" else self.role(value) or declared

    def _type_role(self, written: str) -> str | None:
        words = re.findall(r"\w+", written)
        if self.names.classes.keys() & set(words) and not re.search(r"\bI[A-Z]\w+.*,", written):
            return OWN
        for role, pattern in _TYPES.items():
            if re.search(pattern, written):
                return role
        return None if set(words) <= {"auto", "Any", "object", "T"} else FOREIGN

    def _result_role(self, call: AstNode) -> str | None:
        callee = call.children[0]
        path = self.names.path(callee)
        if path in [(TENSORRT, "Builder"), (TENSORRT, "createInferBuilder")]:
            return "builder"
        if callee.kind == "name" and callee.value in self.names.classes:
            return OWN
        if self.program.is_python and path and path[0] not in (TENSORRT, "polygraphy"):
            # A function of the user's own package may well return a TensorRT object.
            return FOREIGN if path[-1][:1].isupper() else None
        if "<" in (written := self.program.source(callee)) and callee.value != "get":
            wrapped = self._type_role(written.partition("<")[2])
            if wrapped in (*_TYPES, OWN) and not re.search(r"->|\.", written):
                return wrapped
        return self._method_role(use) if (use := self.use(call)) else None

    def _method_role(self, use: Use) -> str | None:
        owner = self.role(use.owner)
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
        if use.name in ("get_input", "get_output") and self.may_be(use.owner, "layer"):
            return "tensor"
        return None

    def _is_network(self, node: AstNode) -> bool:
        role = self.role(node)
        return role == "network" or (role is None and self.is_named_like(node, "network|^net$"))

    def is_named_like(self, node: AstNode, pattern: str) -> bool:
        return self.names.uses_tensorrt and bool(re.search(pattern, node.bare.value.lower()))

    def creates_network(self, use: Use) -> bool:
        method = self.program.spell("create_network", "create_network_v2")
        if use.action != "call" or use.name != method:
            return False
        if self.names.path(use.owner) == (TENSORRT, "Builder"):
            return False  # Called on the class, its first argument is not the flags.
        role = self.role(use.owner)
        if role in ("builder", OWN) or not self.program.is_python:
            return role != OWN
        given = (value for argument in use.arguments for value in self.names.values(argument))
        parts = (node for value in given for node in value.walk())
        has_flag = any(self.names.constant(node, "NetworkDefinitionCreationFlag") for node in parts)
        builds = self.also_uses(use, "create_builder_config", "build_serialized_network")
        is_likely = builds or self.is_named_like(use.owner, "builder")
        return has_flag or (role is None and is_likely)

    def also_uses(self, use: Use, *names: str) -> bool:
        """Whether the same variable is used with one of these members elsewhere."""
        owners = (self.names.variable(other.owner) for other in self.uses if other.name in names)
        return self.names.variable(use.owner) in owners

    def is_pure(self, node: AstNode) -> bool:
        """Whether an expression has no side effects."""
        if node.kind == "call" and not self._is_pure_call(node):
            return False
        if node.kind == "assign" and node.value != "in":
            return False
        if node.kind == "other" and not _PURE_SYNTAX.fullmatch(node.value):
            return False
        if node.matches("binary", ">>"):  # It may read from a stream.
            return False
        return all(map(self.is_pure, node.children))

    def _is_pure_call(self, call: AstNode) -> bool:
        if use := self.use(call):
            if use.action == "get":
                return True
            if use.name == "get":
                # Python's `mapping.get(key)` and C++'s `pointer.get()`, but not `queue.get()`.
                is_lookup = bool(use.arguments) and use.arguments[0].kind == "string"
                return is_lookup or not (self.program.is_python or use.arguments)
            return bool(_PURE_METHODS.fullmatch(use.name)) and self.role(use.owner) != OWN
        return bool(_PURE_FUNCTIONS.fullmatch(call.callee))


def _looked_up(node: AstNode) -> Use | None:
    """Return the use made by `getattr(owner, "name")` or `setattr(owner, "name", value)`."""
    if not node.children[0].matches("name", "getattr", "setattr"):
        return None
    arguments = node.arguments
    if len(arguments) < 2 or arguments[1].kind != "string":
        return None
    action, given = ("get", []) if node.callee == "getattr" else ("=", arguments[2:])
    return Use(node, arguments[0], arguments[1].value, action, given)
