"""Tell which strings of a program may give trtexec a flag that it has lost."""

import re

from castguard.commands.migrate.rewrite import Rewrite
from castguard.commands.migrate.tree import Node
from castguard.commands.migrate.trtexec_flags import (
    FORMAT_TYPE,
    OWN_FLAG,
    REMOVED_FLAG,
    RETIRED_FLAGS,
    SIGN_OF_TRTEXEC,
)

_TAKES_PROSE = re.compile(
    r"(?i)^(?!.*(run|exec|call)).*(print|log|info|warn|debug|error|add_argument|option)"
)
_OPEN_FLAG = re.compile(r"(^|\s)--(fp|bf|int)?$")
_FORMATTED_FLAG = re.compile(r"(^|\s)--(fp|bf|int)?(\{\w*\}|%[sd]|%\(\w+\)s)(?![\w=])")
_TYPED_FORMAT = re.compile(rf"putIOFormats=\S*{FORMAT_TYPE.pattern}")
_RETIRED_FLAG = re.compile(rf"({'|'.join(RETIRED_FLAGS)})(?![\w-])")
_STARTS_A_PROCESS = re.compile(r"run|call|check_(call|output)|[Pp]open|system|exec\w*")
_ANOTHER_PROGRAM = re.compile(r"""["']?(sys\.executable|python|torchrun|polygraphy|\S*\.py\b)""")
_NAMES_A_TYPE = re.compile(r"(?i)prec|dtype|--(fp|bf|int)")
_COMPARES = ("==", "!=", "in", "not in", "strcmp", "strncmp", "startswith", "compare")
_STRINGS = ("FormattedStringText", "raw_string_literal")


def may_reach_trtexec(rewrite: Rewrite, node: Node) -> bool:
    """Where trtexec is run, any such string may, unless it plainly serves something else."""
    if not (node.kind == "string" or node.matches("other", *_STRINGS)) or not node.parent:
        return False
    text, is_computed = rewrite.program.source(node), _computes_flag(rewrite, node)
    is_lost = REMOVED_FLAG.search(text) or (
        not rewrite.goal.has_weak_typing
        and (_TYPED_FORMAT.search(text) or _RETIRED_FLAG.search(text))
    )
    if not (is_lost or is_computed) or _is_prose(node):
        return False
    if OWN_FLAG.search(text) or _is_beside_trtexec(rewrite, node):
        return True
    is_near = rewrite.goal.trtexec_neighbours or SIGN_OF_TRTEXEC.search(rewrite.program.text)
    return bool(
        is_near and (is_lost or _NAMES_A_TYPE.search(rewrite.program.source(node.parent)))
    ) and not _serves_something_else(rewrite, node)


def _is_prose(string: Node) -> bool:
    call = string.enclosing("call")
    is_docstring = string.parent is not None and string.parent.kind == "statement"
    keyword = string.enclosing("keyword")
    if keyword and keyword.value in ("default", "const"):
        return False
    return is_docstring or bool(call and _TAKES_PROSE.search(call.children[0].value))


def _serves_something_else(rewrite: Rewrite, string: Node) -> bool:
    """Whether it is only compared, or stands in the command of another program."""
    row = string.parent if string.parent and string.parent.kind == "list" else string
    user, first = row.parent or row, (row.children or [row])[0]
    callee = user.children[0].value if user.kind == "call" else ""
    if user.matches("binary", *_COMPARES) or callee in _COMPARES:
        return True
    is_own = any(each.matches("function", callee) for each in rewrite.names.nodes)
    names_one = first.kind == "string" and not first.value.lstrip().startswith("-")
    is_started = names_one and _STARTS_A_PROCESS.fullmatch(callee) and not is_own
    return bool(is_started or _ANOTHER_PROGRAM.match(rewrite.program.source(first)))


def _is_beside_trtexec(rewrite: Rewrite, node: Node) -> bool:
    """Whether its function names the program, or one that calls that function does."""
    home = node.enclosing("function") or rewrite.program.root
    return any(_names_trtexec(rewrite, place) for place in [home, *_callers(rewrite, home)])


def _computes_flag(rewrite: Rewrite, string: Node) -> bool:
    """As in f"--{precision}", "--" + precision and "--%s" % precision."""
    if string.kind == "other":
        return bool(_OPEN_FLAG.search(rewrite.program.source(string)))
    is_added_to = string.parent is not None and string.parent.matches("binary", "+")
    return bool(
        _FORMATTED_FLAG.search(string.value) or (is_added_to and _OPEN_FLAG.search(string.value))
    )


def _names_trtexec(rewrite: Rewrite, place: Node) -> bool:
    """Whether code names the program, itself or through a variable that it reads."""
    reads = (node for node in place.walk() if node.kind in ("name", "member"))
    sources = {place, *(assign for read in reads for assign in rewrite.names.definitions(read))}
    return any(SIGN_OF_TRTEXEC.search(rewrite.program.source(node)) for node in sources)


def _callers(rewrite: Rewrite, function: Node) -> list[Node]:
    """The functions that may put a helper's flags into a command."""
    return [
        node.enclosing("function") or rewrite.program.root
        for node in rewrite.names.nodes
        if function.value and node.kind == "call" and node.children[0].value == function.value
    ]
