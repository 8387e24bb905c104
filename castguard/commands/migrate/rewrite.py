"""The state that the rewrites of one Python or C++ program share: its builds, and the edits."""

import re
from collections.abc import Iterable

from castguard.commands.migrate import edits
from castguard.commands.migrate.api import Program, constant
from castguard.commands.migrate.edits import Edit
from castguard.commands.migrate.findings import Build, Findings, Request
from castguard.commands.migrate.spellings import LAYER_PRECISIONS, look_up
from castguard.commands.migrate.tree import RETURNS, AstNode, Use
from castguard.commands.migrate.versions import Goal, older_code

_LOADERS = {
    r"(?i)create_?network|network_?from_?onnx_?(path|bytes)": "network",
    r"(?i)create_?config": "config",
    LAYER_PRECISIONS: "pins",
}
# Calls that hand on the file that their first argument, or else their owner, names.
_FILE_WRAPPERS = re.compile(r"open|str|Path|c_str|string|read|read_bytes|load|SerializeToString")
TODO = "TODO(castguard):"


def loader_kind(node: AstNode) -> str | None:
    """Return what the Polygraphy loader that a node names is for: a value of `_LOADERS`."""
    return look_up(_LOADERS, node.path[-1]) if node.path[:1] == ("polygraphy",) else None


class Builds:
    """Groups a program's code by the network that it configures.

    A function or class that makes both a network and a config, and does not share them, is a
    unit of its own. The rest of the file is one more unit, which the others may use.
    """

    def __init__(self, program: Program, older: set[AstNode]) -> None:
        self._program = program
        self._networks = [call for call in program.calls if self._product(call) == "network"]
        self._configs = [call for call in program.calls if self._product(call) == "config"]
        self._units = self._homes(self._networks) & self._homes(self._configs)
        self.found: dict[AstNode, Build] = {}
        signs = [node for node in program.nodes if self._asks_for_dla(node) and node not in older]
        # The first sign of DLA in each unit.
        self.dla = {self._unit(sign): sign for sign in reversed(signs)}
        for sign in signs:
            for build in self.served_by(sign):
                build.uses_dla = True
        self._parses = [call for call in program.calls if call.arguments and _parses_model(call)]
        for call in self._parses:
            for build in self.served_by(call):
                build.model = self._file_name(call.arguments[0])

    def _product(self, call: AstNode) -> str | None:
        """Return "network" or "config" if a call makes one."""
        if call.use and self._program.creates_network(call.use):
            return "network"
        is_config = call.use and call.use.name == "create_builder_config"
        return "config" if is_config else loader_kind(call.children[0])

    def _homes(self, calls: list[AstNode]) -> set[AstNode]:
        """Return the functions and classes that make these objects and do not share them."""
        places = ((call, home) for call in calls for home in call.around("class", "function"))
        return {home for call, home in places if home.kind == "class" or self._keeps(home, call)}

    def _keeps(self, function: AstNode, call: AstNode) -> bool:
        """Whether no other code can get at a call's result, through a field or a `return`."""
        if self._program.is_python and call.parent and call.parent.kind in ("call", "keyword"):
            return True  # It is used up. In C++, such a call is a smart pointer's.
        match call.enclosing("assign", "statement", "function"):
            case AstNode(kind="assign", children=[target, *_]):
                targets = target.bare.children if target.bare.kind == "list" else [target]
                return all(self._is_private(each, function) for each in targets)
            case AstNode(kind="statement", children=[AstNode(use=Use(name="reset") as use), *_]):
                return self._is_private(use.owner, function)
        return not _is_returned(call)

    def _is_private(self, target: AstNode, function: AstNode) -> bool:
        inside = filter(function.contains, target.bindings)
        is_local = any(self._program.is_python or each.declared is not None for each in inside)
        return is_local and target.kind == "name" and not any(map(_is_returned, target.reads))

    def _unit(self, node: AstNode) -> AstNode:
        return next(
            (each for each in node.lineage()[1:] if each in self._units), self._program.root
        )

    def _asks_for_dla(self, node: AstNode) -> bool:
        if not self._program.uses_tensorrt:
            return False
        if (use := node.use) and (use.name.lower(), use.action) == ("dla_core", "="):
            return use.role == "config" or self._program.is_named_like(use.owner, "config|cfg")
        if node.matches("keyword", "use_dla"):
            return node.children[0].value not in ("false", "none")
        is_helper = node.callee.lower() in ("enabledla", "enable_dla")
        return is_helper or constant(node, "DeviceType") == "DLA"

    def dla_code(self) -> set[AstNode]:
        """Return the code of the builds that can use DLA, with the code that they may share."""
        units = {*self.dla, *(self._unit(at) for at, build in self.found.items() if build.uses_dla)}
        around = {outer for unit in units for outer in unit.lineage()}
        return {
            node
            for node in (self._program.nodes if units else ())
            if self._unit(node) in around or units & set(map(self._unit, self.networks_of(node)))
        }

    def networks_of(self, node: AstNode, seen: frozenset[AstNode] = frozenset()) -> list[AstNode]:
        """Return the calls that create the networks which a piece of code configures."""
        unit, function = self._unit(node), node.enclosing("function")
        own = [network for network in self._networks if self._unit(network) is unit]
        if function and not any(map(function.contains, own)):
            calls = [] if function in seen else function.callers
            found = [n for call in calls for n in self.networks_of(call, seen | {function})]
            return list(dict.fromkeys(found)) or own
        # Builds in a row: each begins with its network or its config, whichever comes first.
        configs = [config for config in self._configs if self._unit(config) is unit]
        pairs = zip(own, configs if len(configs) == len(own) else own, strict=True)
        end = (node.enclosing("statement") or node).end
        return [n for n, config in pairs if min(n.start, config.start) < end][-1:] or own[:1]

    def request(self, precision: str, node: AstNode, branches: Iterable[AstNode] = ()) -> None:
        """Record that the build which `node` serves asked for a precision."""
        taken, function = node.branches.union(branches), node.enclosing("function")
        # A helper counts as a branch, unless a call in this file is sure to reach it.
        is_helper = function and not any(map(function.contains, self._networks))
        if function and is_helper and all(call.enclosing("arm") for call in function.callers):
            taken.add(function)
        for build in self.served_by(node):
            build.requests.append(Request(precision, frozenset(taken)))

    def served_by(self, node: AstNode) -> list[Build]:
        if networks := self.networks_of(node):
            return [self.found.setdefault(network, Build(network.start)) for network in networks]
        # The network is made in another file.
        return [self.found.setdefault(node.home, Build(node.start))]

    def parses_into(self, network: AstNode) -> list[AstNode]:
        return [call for call in self._parses if network in self.networks_of(call)]

    def is_hand_built(self, network: AstNode) -> bool:
        """Whether a network gets `add_input` calls on a path where no model is parsed into it."""
        parsed = [(call.home, call.branches) for call in self.parses_into(network)]
        inputs = (use for use in self._program.uses if use.name == "add_input")
        added = (use.node for use in inputs if self._program.may_be(use, "network"))
        unparsed = (call for call in added if (call.home, call.branches) not in parsed)
        return any(network in self.networks_of(call) for call in unparsed)

    def _file_name(self, node: AstNode, depth: int = 6) -> str | None:
        value, *others = node.values()
        if others or not depth:
            return None
        if value.kind == "string":
            return value.value
        if _FILE_WRAPPERS.fullmatch(value.callee):
            inner = [*value.arguments, *value.children[0].children]
            return self._file_name(inner[0], depth - 1) if inner else None
        # A parameter or a setting, whose value is likely the one model that the file names.
        strings = (each.value for each in self._program.root.find("string"))
        models = {text for text in strings if re.fullmatch(r"[^{%]*\w\.onnx", text)}
        is_only = len(models) == 1 and len(self._networks) < 2
        return models.pop() if is_only and value.kind in ("name", "member") else None


def _parses_model(call: AstNode) -> bool:
    if call.use and call.use.name == "parse":
        made_by = " ".join(value.text for value in call.use.owner.values())
        return bool(re.search(r"(?i)onnx|createParser|^parser$", made_by))
    is_loader = loader_kind(call.children[0]) == "network"
    return is_loader or bool(call.use and call.use.name == "parse_from_file")


def _is_returned(node: AstNode) -> bool:
    user = next(outer for outer in node.lineage()[1:] if outer.kind not in ("list", "group"))
    return user.matches("other", *RETURNS, "Yield")


class Rewrite:
    def __init__(self, program: Program, goal: Goal, spares_older: bool = True) -> None:
        """Without `spares_older`, the code for an older TensorRT is rewritten like any other."""
        self.program, self.goal = program, goal
        self.older = older_code(program, goal.version)
        self.builds = Builds(program, self.older)
        # The code that stays as it is, for a DLA build or for an older TensorRT.
        self.frozen = self.builds.dla_code() if goal.keeps_dla else set()
        self.frozen |= self.older if spares_older else set()
        self.nodes = [node for node in program.nodes if node not in self.frozen]
        self.uses = [use for use in program.uses if use.node not in self.frozen]
        self.findings = Findings()
        self.to_delete: set[AstNode] = set()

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
        if not statement or not all(map(self.program.is_pure, [use.owner, *use.arguments])):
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
