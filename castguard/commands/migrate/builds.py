"""Tell the builds in one program apart: which code serves which, and which can use DLA."""

import re
from collections import defaultdict

from castguard.commands.migrate.api import Api, Use
from castguard.commands.migrate.goal import Goal
from castguard.commands.migrate.intent import Build
from castguard.commands.migrate.names import Path
from castguard.commands.migrate.tree import RETURNS, Node
from castguard.commands.migrate.version_guards import older_code

_POLYGRAPHY_NETWORKS = re.compile(r"(?i)create_?network|network_?from_?onnx_?(path|bytes)")
_POLYGRAPHY_CONFIGS = re.compile(r"(?i)create_?config")
# Calls that hand on the file that their first argument, or else their owner, names.
_FILE_WRAPPERS = re.compile(r"open|str|Path|c_str|string|read|read_bytes|load|SerializeToString")


def is_polygraphy_network(path: Path) -> bool:
    return path[:1] == ("polygraphy",) and bool(_POLYGRAPHY_NETWORKS.fullmatch(path[-1]))


def is_polygraphy_config(path: Path) -> bool:
    return path[:1] == ("polygraphy",) and bool(_POLYGRAPHY_CONFIGS.fullmatch(path[-1]))


class Builds:
    """A function or class that makes both a network and a config, and keeps them, stands alone.

    The rest of the file is one more such unit, which the others may lean on.
    """

    def __init__(self, api: Api, goal: Goal) -> None:
        self._api, self._names, self._root = api, api.names, api.program.root
        calls = [node for node in api.names.nodes if node.kind == "call"]
        self._callers: dict[str, list[Node]] = defaultdict(list)
        for call in calls:
            self._callers[call.children[0].value].append(call)
        self._older = older_code(api.names, goal.version)
        self._networks = [call for call in calls if self._makes_network(call)]
        self._configs = [call for call in calls if self._makes_config(call)]
        self._units = self._homes(self._networks) & self._homes(self._configs)
        self.found: dict[Node, Build] = {}
        self.dla = {
            self._unit(node): node
            for node in reversed(self._dla_signs())
            if not self.is_older(node)
        }
        self._goal = goal
        for sign in self.dla.values():
            for build in self.served_by(sign):
                build.uses_dla = True
        # For each network, the calls that give it inputs by hand, and those that parse into it.
        self._added: dict[Node, list[Node]] = defaultdict(list)
        self._parsed: dict[Node, list[Node]] = defaultdict(list)
        for use in api.uses:
            if use.name == "add_input" and api.may_be(use.owner, "network"):
                for network in self.networks_of(use.node):
                    self._added[network].append(use.node)
        self._find_models(calls)

    def _makes_network(self, call: Node) -> bool:
        if (use := self._api.use(call)) and self._api.creates_network(use):
            return True
        return is_polygraphy_network(self._names.path(call.children[0]))

    def _makes_config(self, call: Node) -> bool:
        if (use := self._api.use(call)) and use.name == "create_builder_config":
            return True
        return is_polygraphy_config(self._names.path(call.children[0]))

    def _homes(self, calls: list[Node]) -> set[Node]:
        """The functions and classes that make these objects, and keep them to themselves."""
        return {
            outer
            for call in calls
            for outer in call.ancestors()
            if outer.kind == "class" or (outer.kind == "function" and not self._leaves(call, outer))
        }

    def _leaves(self, call: Node, function: Node) -> bool:
        """Whether other code can get at a call's result: it is kept in a field, or returned."""
        if self._api.program.is_python and call.parent and call.parent.kind in ("call", "keyword"):
            return False  # It is used up. In C++, such a call is a smart pointer's.
        statement = call.enclosing("assign", "statement", "function")
        if statement is None or statement is function:
            return _is_returned(call)
        user = statement.children[0]
        use = self._api.use(user)
        if statement.kind == "assign":
            holder = user
        elif use and use.name == "reset":
            holder = use.owner
        else:
            return _is_returned(call)
        holders = holder.bare.children if holder.bare.kind == "list" else [holder]
        return any(self._is_shared(each, function) for each in holders)

    def _is_shared(self, holder: Node, function: Node) -> bool:
        is_local = holder.kind == "name" and any(
            function.holds(binding)
            and (self._api.program.is_python or binding.declared is not None)
            for binding in self._names.bindings(holder)
        )
        return not is_local or any(map(_is_returned, self._names.reads(holder)))

    def _unit(self, node: Node) -> Node:
        return next((outer for outer in node.ancestors() if outer in self._units), self._root)

    def _dla_signs(self) -> list[Node]:
        signs = [use.node for use in self._api.uses if self._sets_dla(use)]
        for node in self._names.nodes:
            is_wish = node.matches("keyword", "use_dla") and node.children[0].value not in (
                "false",
                "none",
            )
            is_helper = node.kind == "call" and node.children[0].value.lower() in (
                "enabledla",
                "enable_dla",
            )
            if is_wish or is_helper or self._names.constant(node, "DeviceType") == "DLA":
                signs.append(node)
        return signs if self._names.uses_tensorrt else []

    def _sets_dla(self, use: Use) -> bool:
        if use.name.lower() != "dla_core" or use.action != "=":
            return False
        return self._api.role(use.owner) == "config" or self._api.is_named_like(
            use.owner, "config|cfg"
        )

    def is_older(self, node: Node, seen: frozenset[Node] = frozenset()) -> bool:
        """Whether a test of the version keeps this code for an older TensorRT."""
        if not self._older:
            return False
        if not self._older.isdisjoint([node, *node.ancestors()]):
            return True
        function = node.enclosing("function")
        if function is None or function in seen or not (calls := self._callers.get(function.value)):
            return False
        return all(self.is_older(call, seen | {function}) for call in calls)

    def is_frozen(self, node: Node) -> bool:
        """Whether this code stays as it is, for an older TensorRT or for a DLA build."""
        if self.is_older(node):
            return True
        if not (self._goal.keeps_dla and self.dla):
            return False
        unit = self._unit(node)
        dla_units = [*self.dla, *(self._unit(n) for n, b in self.found.items() if b.uses_dla)]
        return any(map(unit.holds, dla_units)) or any(
            self._unit(network) in dla_units for network in self.networks_of(node)
        )

    def networks_of(self, node: Node, seen: frozenset[Node] = frozenset()) -> list[Node]:
        """The calls that make the networks which a piece of code configures."""
        unit, function = self._unit(node), node.enclosing("function")
        own = [network for network in self._networks if self._unit(network) is unit]
        if function and not any(map(function.holds, own)):
            calls = [] if function in seen else self._callers.get(function.value, [])
            found = [n for call in calls for n in self.networks_of(call, seen | {function})]
            return list(dict.fromkeys(found)) or own
        # Builds in a row: each begins with its network or its config, whichever comes first.
        configs = [config for config in self._configs if self._unit(config) is unit]
        pairs = zip(own, configs if len(configs) == len(own) else own, strict=True)
        end = (node.enclosing("statement") or node).end
        return [n for n, config in pairs if min(n.start, config.start) < end][-1:] or own[:1]

    def is_optional(self, function: Node) -> bool:
        """Whether no call in this file is sure to reach a function."""
        calls = self._callers.get(function.value, [])
        makes_network = any(map(function.holds, self._networks))
        return not makes_network and all(call.enclosing("arm") for call in calls)

    def build_of(self, network: Node) -> Build:
        return self.found.setdefault(network, Build(network.start))

    def served_by(self, node: Node) -> list[Build]:
        if networks := self.networks_of(node):
            return [self.build_of(network) for network in networks]
        # The network is made in another file.
        return [self.found.setdefault(node.enclosing("function") or self._root, Build(node.start))]

    def is_hand_built(self, network: Node) -> bool:
        """Whether it gets inputs by hand on some path, other than one on which it is parsed."""
        parsed = [_path_to(call) for call in self._parsed[network]]
        return any(_path_to(call) not in parsed for call in self._added[network])

    def is_parsed(self, network: Node) -> bool:
        return bool(self._parsed[network])

    def _find_models(self, calls: list[Node]) -> None:
        for call in calls:
            use = self._api.use(call)
            is_parse = use and (
                use.name == "parse_from_file"
                or (use.name == "parse" and self._is_parser(use.owner))
            )
            if call.arguments and (
                is_parse or is_polygraphy_network(self._names.path(call.children[0]))
            ):
                for network in self.networks_of(call):
                    self._parsed[network].append(call)
                for build in self.served_by(call):
                    build.model = self._file_name(call.arguments[0])

    def _is_parser(self, node: Node) -> bool:
        made_by = " ".join(map(self._api.program.source, self._names.values(node)))
        return bool(re.search(r"(?i)onnx|createParser|^parser$", made_by))

    def _file_name(self, node: Node, depth: int = 6) -> str | None:
        value, *others = self._names.values(node)
        if others or not depth:
            return None
        if value.kind == "string":
            return value.value
        if value.kind == "call" and _FILE_WRAPPERS.fullmatch(value.children[0].value):
            inner = [*value.arguments, *value.children[0].children]
            return self._file_name(inner[0], depth - 1) if inner else None
        argument = self._only_argument(value)
        return self._file_name(argument, depth - 1) if argument else None

    def _only_argument(self, node: Node) -> Node | None:
        """What a parameter is given, if its function is called once."""
        definitions = self._names.definitions(node)
        function = definitions[0].enclosing("function") if len(definitions) == 1 else None
        if not function or len(calls := self._callers.get(function.value, [])) != 1:
            return None
        body, given = function.children[-1], calls[0].children[1:]
        parameters = [
            assign
            for assign in function.walk()
            if assign.kind == "assign" and assign.end <= body.start
            if not self._names.is_self(assign.children[0])
        ]
        if definitions[0] not in parameters:
            return None
        position = parameters.index(definitions[0])
        named = [each.children[0] for each in given if each.matches("keyword", node.value)]
        placed = [each for each in given[position : position + 1] if each.kind != "keyword"]
        return next(iter([*named, *placed, *definitions[0].children[1:]]), None)


def _path_to(node: Node) -> set[Node]:
    """The function that holds a node, and the branches that have to be taken to reach it."""
    return {
        outer
        for outer in node.ancestors()
        if outer.kind == "function" or (outer.kind == "block" and _is_branch(outer))
    }


def _is_branch(block: Node) -> bool:
    owner = block.parent
    return owner is not None and (
        owner.kind == "arm" or owner.value in ("case_statement", "MatchCase")
    )


def _is_returned(node: Node) -> bool:
    user = next(outer for outer in node.ancestors() if outer.kind not in ("list", "group"))
    return user.matches("other", *RETURNS, "Yield")
