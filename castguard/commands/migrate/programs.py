"""Migrate a Python or C++ program: run the rewrites, and list what is left to do by hand."""

import re
from collections.abc import Callable, Iterator

from castguard.commands.migrate import advice, flags, spellings
from castguard.commands.migrate.api import (
    ENUM,
    OWN,
    STRONG,
    TENSORRT,
    Program,
    constant,
    data_type,
    is_from_tensorrt,
)
from castguard.commands.migrate.edits import UnsafeError, applied, before_on_line, moved_back
from castguard.commands.migrate.findings import UNKNOWN_CACHE, Findings, Note, Request
from castguard.commands.migrate.pins import PIN_NAMES, is_surely_layer, pin_advice, rewrite_pins
from castguard.commands.migrate.pruning import Pruning
from castguard.commands.migrate.python_tree import parse_python, syntax_error_line
from castguard.commands.migrate.rewrite import TODO, Rewrite, loader_kind
from castguard.commands.migrate.spellings import GATES, REMOVED_API, SIGN_OF_TRTEXEC
from castguard.commands.migrate.tree import AstNode, Use
from castguard.commands.migrate.versions import Goal

_REMOVED_MEMBERS = {
    r"int8_calibrator|[gs]et_calibration_profile": advice.CALIBRATOR,
    r"((re)?set_|get_|get_tensors_with_)?dynamic_range(_min|_max|_is_set)?": advice.DYNAMIC_RANGE,
    "|".join([*spellings.QUANTIZATION_SETTERS, "get_quantization_flag"]): advice.DELETE,
    r"algorithm_selector": advice.SELECTOR,
    r"(fp16|int8)_mode|strict_type_constraints": advice.FLAG,
    "|".join(GATES): "Delete the test. Setting the TF32 flag is harmless on a GPU that lacks it.",
}
_REMOVED_TYPES = {
    r"IInt8\w*Calibrator\w*|CalibrationAlgoType|Calibrator": advice.CALIBRATOR,
    r"IAlgorithmSelector|TacticRe(corder|player)": advice.SELECTOR,
    r"QuantizationFlag": advice.DELETE,
    r"SetTensorDatatypes|set_tensor_datatypes": advice.IO_TYPE,
    spellings.LAYER_PRECISIONS: advice.PIN,
}
_CALIBRATOR = re.compile(r"int8_calibrator|Int8\w*Calibrator|\bcalibrator *=")
_CACHE_FILE = re.compile(r"""(?i)["']([\w./-]*(?:calib|int8)[\w./-]*\.(?:cache|table|bin))["']""")
# These name TensorRT's members even in a file that does not import it.
_UNMISTAKABLE = (*GATES, "int8_calibrator", "set_dynamic_range")
# A `trt` that is passed in, or comes through another module, is probably TensorRT.
_FLAGS = rf"BuilderFlag\.({'|'.join(spellings.REMOVED_BUILDER_FLAGS)})|{ENUM}\.EXPLICIT_BATCH"
_PROBABLE_FLAG = re.compile(rf"(\w*\.)*(trt|tensorrt)\.({_FLAGS})")
_TAKES_PROSE = re.compile(
    r"(?i)^(?!.*(run|exec|call)).*(print|log|info|warn|debug|error|add_argument|option)"
)
# As in f"--{precision}", "--%s" or "--" + precision.
_COMPUTED_FLAG = re.compile(r"""(?<![\w-])--(fp|bf|int)?(["']\s*\+|\{(?!\w*\}=)|%[sd(](?!=))""")
_RETIRED_FLAG = re.compile(
    rf"({'|'.join(advice.RETIRED_FLAGS)})\b|putIOFormats=\S*{spellings.FORMAT_TYPE.pattern}"
)
_STARTS_A_PROCESS = re.compile(r"run|call|check_(call|output)|[Pp]open|system|exec\w*")
_ANOTHER_PROGRAM = re.compile(r"""["']?(sys\.executable|python|torchrun|polygraphy|\S*\.py\b)""")
_NAMES_A_TYPE = re.compile(r"(?i)prec|dtype|--(fp|bf|int)")
_COMPARES = ("==", "!=", "in", "not in", "strcmp", "strncmp", "startswith", "compare")
_PRECISION = re.compile(r"fp16|bf16|int8|fp8")
_FOR_FLAGS = (advice.FLAG, advice.TRTEXEC, advice.UNKNOWN_USE)
_CLEARS = re.compile(r"(?i)(clear|get)_?flag\(|~")
_STRINGS = ("FormattedStringText", "raw_string_literal")


def migrate_python(text: str, goal: Goal) -> Findings:
    # LibCST takes about a second for a long file, and most that import TensorRT only run engines.
    may_build = goal.trtexec_neighbours or spellings.PYTHON_BUILD_WORDS.search(text)
    if not may_build and syntax_error_line(text) is None:
        return Findings()
    return migrate_code(text, parse_python, goal)


def migrate_code(text: str, parse: Callable[[str], Program], goal: Goal) -> Findings:
    rewrite = _rewritten(Rewrite(parse(text), goal))
    findings = rewrite.findings
    findings.edits = Pruning(rewrite).run()
    _note_guarded(rewrite)
    # What is left is read from the result, so a second run lists the same.
    result = rewrite
    if findings.edits:
        try:
            result = Rewrite(parse(applied(text, findings.edits)), goal)
        except UnsafeError as error:
            offset = moved_back(error.offset, findings.edits)
            raise UnsafeError("its rewrite would not parse", offset) from error
    for note in _leftovers(result):
        findings.note(moved_back(note.offset, findings.edits), note.problem, note.advice)
    return findings


def _rewritten(rewrite: Rewrite) -> Rewrite:
    flags.NetworkFlags(rewrite).run()
    flags.BuilderFlags(rewrite).run()
    rewrite_pins(rewrite)
    flags.rewrite_polygraphy(rewrite)
    _collect_builds(rewrite)
    return rewrite


def _note_guarded(rewrite: Rewrite) -> None:
    """List the precisions that only an older TensorRT gets, unless the file converts its model."""
    older = {node.start: node for node in rewrite.program.nodes if node in rewrite.older}
    called = (".".join(call.children[0].path) for call in rewrite.program.calls)
    if not older or any(map(spellings.CONVERTER.search, called)):
        return
    # What the older arms ask for is what a migration of them would find.
    whole = _rewritten(Rewrite(rewrite.program, rewrite.goal, spares_older=False))
    for note in _leftovers(whole):
        asked = _PRECISION.findall(note.problem.lower())
        # A flag that is picked at run time is most likely FP16.
        asked = asked or ([] if note.advice == advice.UNKNOWN_USE else ["fp16"])
        is_cleared = _CLEARS.search(before_on_line(rewrite.program.text, note.offset))
        if note.offset in older and note.advice in _FOR_FLAGS and asked and not is_cleared:
            for build in whole.builds.served_by(older[note.offset]):
                build.requests = build.requests or list(map(Request, asked))
                rewrite.findings.note_guarded(note.offset, build)


def _collect_builds(rewrite: Rewrite) -> None:
    builds, findings = rewrite.builds, rewrite.findings
    for sign in builds.dla.values():
        if sign in rewrite.frozen:
            findings.note(sign.start, advice.DLA_PROBLEM, advice.DLA)
    for node in filter(_picks_flag_by_name, rewrite.nodes):
        keys = node.children[2 if node.callee else 1].values()
        for precision in _PRECISION.findall(" ".join(key.value.lower() for key in keys)):
            builds.request(precision, node)
    caches = set(_CACHE_FILE.findall(rewrite.program.text))
    for network, build in builds.found.items():
        if _CALIBRATOR.search(rewrite.program.text):
            build.calibration_cache = min(caches) if len(caches) == 1 else UNKNOWN_CACHE
        wanted = list(dict.fromkeys(request.precision.upper() for request in build.requests))
        if builds.is_hand_built(network) and wanted:
            means = "casts" if {*wanted} <= {"FP16", "BF16"} else "casts and Q/DQ"
            todo = f"this hand-built network needs {means} to run in {' or '.join(wanted)}."
            rewrite.leave_todo(network, todo)
            if builds.parses_into(network):
                findings.add_build(build)
        elif wanted:
            findings.add_build(build)
        elif build.pins and not builds.networks_of(network):
            # A helper that only pins layers: its callers are in other files.
            build.requests.append(Request("fp16"))
            findings.add_build(build)


def _leftovers(rewrite: Rewrite) -> Iterator[Note]:
    """Yield a note for each use of weak typing that remains in a rewritten program."""
    program = rewrite.program
    for use in rewrite.uses:
        at, quoted = use.node.start, use.node.quoted
        if found := _member_advice(program, use):
            yield Note(at, f"{quoted} is not possible with strong typing", found)
        elif _hides_its_flags(program, use):
            yield Note(at, "its flags are not in sight", f"Add the bit of {STRONG}.")
        elif _numbers_its_flags(use):
            next_step = "Name the flags that stay, and drop the others."
            yield Note(at, f"{quoted} gives flags by number; bit 0 was FP16", next_step)
        elif use.node.callee == "createNetwork" and use.role == "builder":
            yield Note(at, f"{quoted} is gone", f"Call createNetworkV2 with k{STRONG}.")
    for node in rewrite.nodes:
        if node.kind == "call":
            yield from _polygraphy_notes(program, node)
        if _picks_flag_by_name(node):
            yield Note(node.start, f"{node.quoted} may pick a precision flag", advice.FLAG)
        elif found := _path_advice(program, node):
            yield Note(node.start, f"{node.quoted} is gone from TensorRT 11", found)
        elif node.matches("other", "preproc_arg") and (api := REMOVED_API.search(node.text)):
            yield Note(node.start, f"this macro uses `{api[0]}`", advice.UNKNOWN_USE)
        elif _may_reach_trtexec(rewrite, node):
            yield Note(node.start, f"{node.quoted} may be passed to trtexec", advice.TRTEXEC)
    for todo in re.finditer(rf"(?:#|//) {re.escape(TODO)} (.*)", program.text):
        next_step = "Delete the comment once the graph has the types that you want."
        yield Note(todo.start(), todo[1].strip().rstrip("."), next_step)


def _member_advice(program: Program, use: Use) -> str | None:
    is_typed = bool(use.arguments and data_type(use.arguments[-1]))
    if use.role == OWN or use.owner.path[:1] == (TENSORRT,):
        return None
    if use.name in PIN_NAMES:
        is_common_word = use.name == "precision" and not program.is_named_like(use.owner, "layer")
        is_possible = program.may_be(use, "layer") and not is_common_word
        is_pin = is_surely_layer(program, use) or is_typed or is_possible
        is_pin |= use.name == "set_output_type" and len(use.arguments) == 2 and use.role is None
        return pin_advice(use) if is_pin else None
    if use.name == "dtype" and use.action in ("=", "unknown"):
        is_likely = is_typed or program.is_named_like(use.owner, "tensor$")
        return advice.IO_TYPE if use.role == "tensor" or (is_likely and not use.role) else None
    if program.is_unrelated(use) or (use.name.endswith("_mode") and use.role != "builder"):
        return None
    is_possible = program.uses_tensorrt or use.name in _UNMISTAKABLE
    return spellings.look_up(_REMOVED_MEMBERS, use.name) if is_possible else None


def _picks_flag_by_name(node: AstNode) -> bool:
    """Whether a node is `BuilderFlag[name]` or `getattr(BuilderFlag, name)`, for a removed flag."""
    parts = node.arguments if node.callee == "getattr" else node.children
    if len(parts) < 2 or not (node.kind == "index" or node.callee == "getattr"):
        return False
    table, key, enum = parts[0], parts[1], (TENSORRT, "BuilderFlag")
    is_kept = key.kind == "string" and key.value not in spellings.REMOVED_BUILDER_FLAGS
    return not is_kept and table.path in (enum, (*enum, "__members__"))


def _path_advice(program: Program, node: AstNode) -> str | None:
    # A variable is listed at its value, and an import at its use.
    is_alias = node.is_variable or node.is_child_of("assign", "import")
    if is_alias or node.kind not in ("name", "member", "call"):
        return None
    if flag := flags.removed_flag(node):
        return advice.FLAG if flag in spellings.PRECISIONS else advice.DELETE
    if constant(node, "BuilderFlag") == "WEIGHTLESS":
        return "Use STRIP_PLAN."
    if constant(node, ENUM) in flags.REMOVED_CREATION_FLAGS:
        return f"Delete it, and create the network with the bit of {STRONG}."
    if is_from_tensorrt(node):
        return spellings.look_up(_REMOVED_TYPES, node.path[-1])
    if program.is_python and _PROBABLE_FLAG.fullmatch(".".join(node.path) or node.text):
        return "If this is TensorRT, import it in this file and run `castguard migrate` again."
    return None


def _polygraphy_notes(program: Program, call: AstNode) -> Iterator[Note]:
    callee, *given = call.children
    if callee.path == ("functools", "partial") and given:
        callee, *given = given
    strong = call.keywords.get("strongly_typed")
    if loader_kind(callee) == "network" and not (strong and strong.children[0].value == "true"):
        yield Note(call.start, "this network may be weakly typed", "Pass strongly_typed=True.")
    others = {"calibrator": advice.CALIBRATOR, "algorithm_selector": advice.SELECTOR}
    for position, argument in enumerate(given if loader_kind(callee) == "config" else ()):
        # The first positional argument is TF32, and the next ones are precisions.
        is_hidden = argument.value in ("*", "**") if argument.kind == "keyword" else position > 0
        is_removed = argument.matches("keyword", *flags.REMOVED_KEYWORDS, *others)
        if is_removed or (is_hidden and re.search(r"\b(fp16|bf16|int8|fp8)\b", program.text)):
            problem = f"{argument.quoted} can ask for weak typing"
            yield Note(argument.start, problem, others.get(argument.value, advice.FLAG))


def _hides_its_flags(program: Program, use: Use) -> bool:
    """Whether `create_network` has starred arguments, is called on the class, or is stored."""
    if use.name != "create_network":
        return False
    if program.creates_network(use):
        return bool({"*", "**"} & set(use.node.keywords))
    # A `trt` that comes through another module is probably TensorRT.
    is_made = any("trt.Builder(" in value.text for value in use.owner.values())
    is_class = use.owner.path == (TENSORRT, "Builder")
    is_stored = program.creates_network(use, use.action)
    return is_class or is_stored or (is_made and STRONG not in program.text)


def _numbers_its_flags(use: Use) -> bool:
    if (use.role, use.name) != ("config", "flags") or use.action not in ("=", "|="):
        return False
    masks = (argument.bare for argument in use.arguments)
    return any((mask.shifted or mask).kind == "number" and not mask.is_zero for mask in masks)


def _may_reach_trtexec(rewrite: Rewrite, node: AstNode) -> bool:
    """Whether a node is a string with a removed flag that the program may pass to trtexec."""
    if not (node.kind == "string" or node.matches("other", *_STRINGS)) or not node.parent:
        return False
    is_retired = not rewrite.goal.has_weak_typing and _RETIRED_FLAG.search(node.text)
    is_lost = is_retired or spellings.REMOVED_FLAG.search(node.text)
    # The `{` or `+` can come after the node's end.
    places = (node.start + dashes.start() for dashes in re.finditer("--", node.text))
    is_computed = any(_COMPUTED_FLAG.match(rewrite.program.text, at) for at in places)
    if not (is_lost or is_computed) or _is_prose(node):
        return False
    if spellings.OWN_FLAG.search(node.text) or _is_beside_trtexec(node):
        return True
    is_near = rewrite.goal.trtexec_neighbours or SIGN_OF_TRTEXEC.search(rewrite.program.text)
    is_suspect = is_lost or _NAMES_A_TYPE.search(node.parent.text)
    return bool(is_near and is_suspect) and not _serves_something_else(rewrite.program, node)


def _is_prose(string: AstNode) -> bool:
    call, keyword = string.enclosing("call"), string.enclosing("keyword")
    if keyword and keyword.value in ("default", "const"):
        return False
    return bool(string.statement or (call and _TAKES_PROSE.search(call.callee)))


def _serves_something_else(program: Program, string: AstNode) -> bool:
    """Whether a string is only compared, or is part of another program's command."""
    row = string.parent if string.parent and string.parent.kind == "list" else string
    user, first = row.parent or row, (row.children or [row])[0]
    if user.matches("binary", *_COMPARES) or user.callee in _COMPARES:
        return True
    is_own = program.root.find("function", user.callee)
    names_one = first.kind == "string" and not first.value.lstrip().startswith("-")
    is_started = names_one and _STARTS_A_PROCESS.fullmatch(user.callee) and not is_own
    return bool(is_started or _ANOTHER_PROGRAM.match(first.text))


def _is_beside_trtexec(node: AstNode) -> bool:
    """Whether a node's function, a caller of it, or a variable that they read names trtexec."""
    places = {each.home for each in [node, *node.home.callers]}
    places |= {assign for place in places for each in place.walk() for assign in each.definitions}
    return any(SIGN_OF_TRTEXEC.search(place.text) for place in places)
