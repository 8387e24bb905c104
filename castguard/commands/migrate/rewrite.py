"""The state that the rewrites of one Python or C++ program share: its builds, and the edits."""

import re
from collections import defaultdict
from collections.abc import Iterable

from castguard.commands.migrate import edits
from castguard.commands.migrate.api import Api, Use
from castguard.commands.migrate.edits import Edit
from castguard.commands.migrate.findings import Build, Findings, Request
from castguard.commands.migrate.names import NameResolver, Path
from castguard.commands.migrate.spellings import LAYER_PRECISIONS, look_up
from castguard.commands.migrate.tree import CASES, RETURNS, AstNode, Program
from castguard.commands.migrate.versions import Goal, older_code

_LOADERS = {
    r"(?i)create_?network|network_?from_?onnx_?(path|bytes)": "network",
    r"(?i)create_?config": "config",
    LAYER_PRECISIONS: "pins",
}
# Calls that hand on the file that their first argument, or else their owner, names.
_FILE_WRAPPERS = re.compile(r"open|str|Path|c_str|string|read|read_bytes|load|SerializeToString")
TODO = "TODO(castguard):"


def loader_kind(path: Path) -> str | None:
    """Return what the Polygraphy loader at an import path is for: a value of `_LOADERS`."""
    return look_up(_LOADERS, path[-1]) if path[:1] == ("polygraphy",) else None


class Builds:
    """Groups a program's code by the network that it configures.

    A function or class that makes both a network and a config, and does not share them, is a
    unit of its own. The rest of the file is one more unit, which the others may use.
    """

    def __init__(self, api: Api, goal: Goal, spares_older: bool) -> None:
        self._spares_older = spares_older
        self._api, self._names, self._root, self._goal = api, api.names, api.program.root, goal
        self._older = older_code(api.names, goal.version)
        self._networks = [call for call in api.names.calls if self._product(call) == "network"]
        self._configs = [call for call in api.names.calls if self._product(call) == "config"]
        self._units = self._homes(self._networks) & self._homes(self._configs)
        self.found: dict[AstNode, Build] = {}
        signs = [node for node in self._dla_signs() if not self.is_older(node)]
        self.dla = {self._unit(node): node for node in reversed(signs)}
        for sign in self.dla.values():
            for build in self.served_by(sign):
                build.uses_dla = True
        # For each network, the calls that give it inputs by hand, and those that parse into it.
        self._added: dict[AstNode, list[AstNode]] = defaultdict(list)
        self.parsed: dict[AstNode, list[AstNode]] = defaultdict(list)
        for use in api.uses:
            if use.name == "add_input" and api.may_be(use.owner, "network"):
                for network in self.networks_of(use.node):
                    self._added[network].append(use.node)
        self._find_models()

    def _product(self, call: AstNode) -> str | None:
        """Return "network" or "config" if a call makes one."""
        use = self._api.use(call)
        if use and self._api.creates_network(use):
            return "network"
        if use and use.name == "create_builder_config":
            return "config"
        return loader_kind(self._names.path(call.children[0]))

    def _homes(self, calls: list[AstNode]) -> set[AstNode]:
        """Return the functions and classes that make these objects and do not share them."""
        return {
            outer
            for call in calls
            for outer in call.ancestors()
            if outer.kind == "class"
            or (outer.kind == "function" and not self._escapes(call, outer))
        }

    def _escapes(self, call: AstNode, function: AstNode) -> bool:
        """Whether other code can get at a call's result: it is kept in a field, or returned."""
        if self._api.program.is_python and call.parent and call.parent.kind in ("call", "keyword"):
            return False  # It is used up. In C++, such a call is a smart pointer's.
        statement = call.enclosing("assign", "statement", "function")
        if statement is None or statement is function:
            return _is_returned(call)
        user = statement.children[0]
        use = self._api.use(user)
        if statement.kind == "assign":
            target = user
        elif use and use.name == "reset":
            target = use.owner
        else:
            return _is_returned(call)
        targets = target.bare.children if target.bare.kind == "list" else [target]
        return any(self._is_shared(each, function) for each in targets)

    def _is_shared(self, target: AstNode, function: AstNode) -> bool:
        inside = filter(function.contains, self._names.bindings(target))
        declares = (self._api.program.is_python or each.declared is not None for each in inside)
        is_local = target.kind == "name" and any(declares)
        return not is_local or any(map(_is_returned, self._names.reads(target)))

    def _unit(self, node: AstNode) -> AstNode:
        return next((outer for outer in node.ancestors() if outer in self._units), self._root)

    def _dla_signs(self) -> list[AstNode]:
        signs = [use.node for use in self._api.uses if self._sets_dla(use)]
        for node in self._names.nodes:
            is_keyword = node.matches("keyword", "use_dla")
            is_wish = is_keyword and node.children[0].value not in ("false", "none")
            is_helper = node.callee.lower() in ("enabledla", "enable_dla")
            if is_wish or is_helper or self._names.constant(node, "DeviceType") == "DLA":
                signs.append(node)
        return signs if self._names.uses_tensorrt else []

    def _sets_dla(self, use: Use) -> bool:
        if use.name.lower() != "dla_core" or use.action != "=":
            return False
        is_config = self._api.role(use.owner) == "config"
        return is_config or self._api.is_named_like(use.owner, "config|cfg")

    def is_older(self, node: AstNode, seen: frozenset[AstNode] = frozenset()) -> bool:
        """Whether a version check lets only an older TensorRT reach this code."""
        if not self._older:
            return False
        if not self._older.isdisjoint(node.lineage()):
            return True
        function = node.enclosing("function")
        if function is None or function in seen or not (calls := self._names.calls_to(function)):
            return False
        return all(self.is_older(call, seen | {function}) for call in calls)

    def is_frozen(self, node: AstNode) -> bool:
        """Whether this code stays as it is, for an older TensorRT or for a DLA build."""
        if self._spares_older and self.is_older(node):
            return True
        if not (self._goal.keeps_dla and self.dla):
            return False
        unit = self._unit(node)
        dla_units = [*self.dla, *(self._unit(n) for n, b in self.found.items() if b.uses_dla)]
        serves_dla = any(self._unit(network) in dla_units for network in self.networks_of(node))
        return serves_dla or any(map(unit.contains, dla_units))

    def networks_of(self, node: AstNode, seen: frozenset[AstNode] = frozenset()) -> list[AstNode]:
        """Return the calls that create the networks which a piece of code configures."""
        unit, function = self._unit(node), node.enclosing("function")
        own = [network for network in self._networks if self._unit(network) is unit]
        if function and not any(map(function.contains, own)):
            calls = [] if function in seen else self._names.calls_to(function)
            found = [n for call in calls for n in self.networks_of(call, seen | {function})]
            return list(dict.fromkeys(found)) or own
        # Builds in a row: each begins with its network or its config, whichever comes first.
        configs = [config for config in self._configs if self._unit(config) is unit]
        pairs = zip(own, configs if len(configs) == len(own) else own, strict=True)
        end = (node.enclosing("statement") or node).end
        return [n for n, config in pairs if min(n.start, config.start) < end][-1:] or own[:1]

    def request(self, precision: str, node: AstNode, branches: Iterable[AstNode] = ()) -> None:
        """Record that the build which `node` serves asked for a precision."""
        taken = {n for n in node.ancestors() if n.kind == "arm" or n.matches("other", *CASES)}
        taken |= {n for n in node.lineage() if n.is_child_of("choice")}
        function = node.enclosing("function")
        if function and not any(map(function.contains, self._networks)):
            # A helper counts as a branch, unless a call in this file is sure to reach it.
            is_optional = all(call.enclosing("arm") for call in self._names.calls_to(function))
            taken |= {function} if is_optional else set()
        for build in self.served_by(node):
            build.requests.append(Request(precision, frozenset([*branches, *taken])))

    def served_by(self, node: AstNode) -> list[Build]:
        if networks := self.networks_of(node):
            return [self.found.setdefault(network, Build(network.start)) for network in networks]
        # The network is made in another file.
        return [self.found.setdefault(node.home, Build(node.start))]

    def is_hand_built(self, network: AstNode) -> bool:
        """Whether a network gets `add_input` calls on a path where no model is parsed into it."""
        parsed = [_path_to(call) for call in self.parsed[network]]
        return any(_path_to(call) not in parsed for call in self._added[network])

    def _find_models(self) -> None:
        for call in self._names.calls:
            if call.arguments and self._parses_model(call):
                for network in self.networks_of(call):
                    self.parsed[network].append(call)
                for build in self.served_by(call):
                    build.model = self._file_name(call.arguments[0])

    def _parses_model(self, call: AstNode) -> bool:
        use = self._api.use(call)
        if use and use.name == "parse":
            made_by = " ".join(map(self._api.program.source, self._names.values(use.owner)))
            return bool(re.search(r"(?i)onnx|createParser|^parser$", made_by))
        is_loader = loader_kind(self._names.path(call.children[0])) == "network"
        return is_loader or bool(use and use.name == "parse_from_file")

    def _file_name(self, node: AstNode, depth: int = 6) -> str | None:
        value, *others = self._names.values(node)
        if others or not depth:
            return None
        if value.kind == "string":
            return value.value
        if _FILE_WRAPPERS.fullmatch(value.callee):
            inner = [*value.arguments, *value.children[0].children]
            return self._file_name(inner[0], depth - 1) if inner else None
        # A parameter or a setting, whose value is likely the one model that the file names.
        strings = (each.value for each in self._root.find("string"))
        models = {text for text in strings if re.fullmatch(r"[^{%]*\w\.onnx", text)}
        is_only = len(models) == 1 and len(self._networks) < 2
        return models.pop() if is_only and value.kind in ("name", "member") else None


def _path_to(node: AstNode) -> set[AstNode]:
    """Return the functions and branches that must be entered to reach a node."""
    blocks = (outer for outer in node.ancestors() if outer.kind == "block")
    branches = {b for b in blocks if b.is_child_of("arm") or b.is_child_of("other", *CASES)}
    return branches | {outer for outer in node.ancestors() if outer.kind == "function"}


def _is_returned(node: AstNode) -> bool:
    user = next(outer for outer in node.ancestors() if outer.kind not in ("list", "group"))
    return user.matches("other", *RETURNS, "Yield")


class Rewrite:
    def __init__(self, program: Program, goal: Goal, spares_older: bool = True) -> None:
        """Without `spares_older`, the code for an older TensorRT is rewritten like any other."""
        self.program, self.goal = program, goal
        self.names = NameResolver(program)
        self.api = Api(self.names)
        self.builds = Builds(self.api, goal, spares_older)
        self.findings = Findings()
        self.to_delete: set[AstNode] = set()

    @property
    def uses(self) -> list[Use]:
        """The uses that may be rewritten."""
        return [use for use in self.api.uses if not self.builds.is_frozen(use.node)]

    def replace(self, node: AstNode, text: str) -> None:
        self.findings.edits.append(Edit(node.start, node.end, text))

    def insert(self, offset: int, text: str) -> None:
        self.findings.edits.append(Edit(offset, offset, text))

    def drop_operand(self, operation: AstNode, operand: AstNode) -> None:
        """Delete one side of a binary operation, with the operator."""
        text, (left, right) = self.program.text, operation.children
        if operand is left:
            self.findings.edits.append(Edit(left.start, right.start))
            return
        # On a line of its own, it goes without the comment on the line before.
        before = edits.before_on_line(text, right.start)
        whole = edits.whole_lines(text, right.start - len(before), right.end)
        ends_line = edits.after_on_line(text, right.end).strip()[:1] in "#/"
        is_enclosed = ends_line and "\\" not in text[left.end : right.start]
        is_alone = is_enclosed and before.strip() == operation.value
        self.findings.edits.append(whole if whole and is_alone else Edit(left.end, right.end))

    def delete(self, use: Use) -> bool:
        """Delete a use, if it is a whole statement that does nothing else."""
        statement = use.node.statement
        if not statement or not all(map(self.api.is_pure, [use.owner, *use.arguments])):
            return False
        self.to_delete.add(statement)
        return True

    def leave_todo(self, node: AstNode, text: str) -> None:
        """Add a TODO, listed until it is deleted, above the nearest statement to start a line."""
        source = self.program.text
        *inner, top = (outer.start for outer in node.lineage() if outer.is_child_of("block"))
        first = next((at for at in inner if not edits.before_on_line(source, at).strip()), top)
        start = edits.line_start(source, first)
        line = source[start : edits.next_line(source, start)]
        indent = line[: len(line) - len(line.lstrip(" \t"))]
        end = "\r\n" if line.endswith("\r\n") else "\n"
        self.insert(start, f"{indent}{self.program.spell('#', '//')} {TODO} {text}{end}")
