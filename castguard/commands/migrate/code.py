"""Migrate one Python or C++ program."""

from collections.abc import Callable
from dataclasses import replace

from castguard.commands.migrate import advice
from castguard.commands.migrate.builder_flags import BuilderFlags, removed_flag
from castguard.commands.migrate.edits import Edit, UnsafeError, applied, inverse, moved
from castguard.commands.migrate.findings import Findings
from castguard.commands.migrate.goal import Goal
from castguard.commands.migrate.intent import Request
from castguard.commands.migrate.leftovers import leftovers
from castguard.commands.migrate.network_flags import NetworkFlags
from castguard.commands.migrate.pins import Pins
from castguard.commands.migrate.polygraphy_calls import rewrite_polygraphy
from castguard.commands.migrate.pruning import Pruning
from castguard.commands.migrate.rewrite import Rewrite
from castguard.commands.migrate.tree import Node, Program


def migrate_code(text: str, parse: Callable[[str], Program], goal: Goal) -> Findings:
    rewrite = Rewrite(parse(text), goal)
    findings = rewrite.findings
    NetworkFlags(rewrite).run()
    BuilderFlags(rewrite).run()
    Pins(rewrite).run()
    rewrite_polygraphy(rewrite)
    _collect_builds(rewrite)
    findings.edits = _pruned(rewrite)
    # What is left is read from the result, so a second run lists the same.
    result = rewrite
    if findings.edits:
        try:
            result = Rewrite(parse(applied(text, findings.edits)), goal)
        except UnsafeError as error:
            place = moved(error.offset, inverse(findings.edits))
            raise UnsafeError("its rewrite would not parse", place) from error
    back = inverse(findings.edits)
    findings.notes += [replace(note, offset=moved(note.offset, back)) for note in leftovers(result)]
    return findings


def _collect_builds(rewrite: Rewrite) -> None:
    builds, findings = rewrite.builds, rewrite.findings
    for sign in builds.dla.values():
        if builds.is_frozen(sign):
            findings.note(sign.start, advice.DLA_PROBLEM, advice.DLA)
    for network, build in builds.found.items():
        wanted = list(dict.fromkeys(request.precision.upper() for request in build.requests))
        if builds.is_hand_built(network) and wanted:
            means = "casts" if {*wanted} <= {"FP16", "BF16"} else "casts and Q/DQ"
            todo = f"this hand-built network needs {means} to run in {' or '.join(wanted)}."
            rewrite.leave_todo(network, todo)
            if builds.is_parsed(network):
                findings.add_build(build)
        elif wanted:
            findings.add_build(build)
        elif build.pins and not builds.networks_of(network):
            # A helper that only pins layers: its callers are in other files.
            build.requests.append(Request("fp16"))
            findings.add_build(build)


def _pruned(rewrite: Rewrite) -> list[Edit]:
    """All edits. Deleting a statement can orphan a variable, whose deletion can empty a branch."""
    conditions = rewrite.conditions
    conditions.gates = {g for g in conditions.find_gates() if not rewrite.builds.is_frozen(g)}
    while True:
        pruning = Pruning(rewrite.api, conditions, rewrite.doomed, rewrite.findings.edits)
        if not (orphans := _orphans(rewrite, pruning) - rewrite.doomed):
            return pruning.edits
        rewrite.doomed |= orphans


def _orphans(rewrite: Rewrite, pruning: Pruning) -> set[Node]:
    """The statements that set a variable which held removed flags or gates, and is not read."""
    names, found = rewrite.names, set()
    for assign in names.nodes:
        if assign.kind != "assign" or not _holds_removed(rewrite, assign):
            continue
        target = assign.children[0]
        definitions, reads = names.bindings(target), names.reads(target)
        statements = [d.parent for d in definitions if d.parent and _is_plain(rewrite, d)]
        outside = [read for read in reads if not any(d.holds(read) for d in definitions)]
        is_unread = bool(outside) and all(map(pruning.removes, outside))
        # Other files may read a field or a global, which is harmless while it holds a gate.
        is_local = target.kind == "name" and assign.enclosing("function")
        is_needed = not is_local and not any(
            removed_flag(names, node) for d in definitions for node in d.walk()
        )
        if is_unread and len(statements) == len(definitions) and not is_needed:
            found.update(statements)
    return found


def _holds_removed(rewrite: Rewrite, assign: Node) -> bool:
    return any(
        node in rewrite.conditions.gates or removed_flag(rewrite.names, node)
        for value in assign.children[1:]
        for node in value.walk()
    )


def _is_plain(rewrite: Rewrite, assign: Node) -> bool:
    statement = assign.parent
    return (
        statement is not None
        and statement.kind == "statement"
        and len(statement.children) == 1
        and assign.children[0].kind != "list"
        and all(map(rewrite.conditions.is_pure, assign.children))
        and not rewrite.builds.is_frozen(assign)
    )
