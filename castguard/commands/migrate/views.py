"""Make a file's shell view: text of the same length, with all that is not shell blanked out."""

import re
from collections.abc import Iterator
from contextlib import suppress

import yaml

from castguard.commands.migrate.edits import Span, UnsafeError, blanked, next_line
from castguard.commands.migrate.shell import BARRIER

_FENCE = re.compile(
    r"^[ \t>]*(?:[-*] +|\d+\. +)?(?P<fence>`{3,}|~{3,})[ \t{.]*(?P<language>[\w+-]*)[^`\n]*\n"
    r"(?P<body>(?s:.*?))(?:^[ \t>]*(?P=fence)[`~]*[ \t\r]*$|\Z)",
    re.MULTILINE,
)
_PROGRAMS = re.compile(r"(?i:py\w*|c|cpp|c\+\+|cuda)")
_NOT_SHELL = re.compile(rf"(?i){_PROGRAMS.pattern}|diff|patch|log|output|json|js|cmake")
_CODE_SPAN = re.compile(r"(?<!`)(`+)(?!`)(?P<code>(?:(?!\n\s*\n)[^\0])+?)(?<!`)\1(?!`)")
_BARE_COMMAND = re.compile(
    r"^(?:(?: {4}|\t).*?|[ \t>$]*\S*)trtexec(?:\.exe)?(?=[ \t]+[-\\])(?:.*\\[ \t]*\r?\n)*.*",
    re.MULTILINE,
)
# In a notebook's cell, a line that starts with ! is the shell's.
_SHELL_ESCAPE = re.compile(r"^[ \t]*!(?:.*\\[ \t]*\r?\n)*.*", re.MULTILINE)
_LINE_END = re.compile(r"(?P<continued>\\[ \t]*\r?\n)|\n")
# A comment or an empty line does not end a continued instruction.
_GAP_IN_INSTRUCTION = re.compile(r"([\\`][ \t]*\r?\n)(?:[ \t]*(?:#.*)?\r?\n)+")
_EXEC_FORM = re.compile(
    r'(?i)^[ \t]*(?:RUN|CMD|ENTRYPOINT)[ \t]+(\[(?:"(?:\\.|[^"])*"|[\s,\\])*\])', re.MULTILINE
)
_HTML_CODE = re.compile(r"<code\b[^>]*>(?P<code>[^<\0]*)</code>")
_PROGRAM = re.compile(r"\S*trtexec(\.exe)?")


def _only(text: str, parts: Iterator[tuple[int, str]]) -> str:
    view = [BARRIER] * len(text)
    for start, part in parts:
        view[start : start + len(part)] = part
    return "".join(view)


def windows_view(text: str) -> str:
    """Return the text as a shell script. Batch continues lines with ^, PowerShell with `."""
    view = re.sub(r"[\^`](?=[ \t]*\r?\n)", r"\\", re.sub(r"\\", "/", text))
    view = re.sub(r"!(\w+)!", r"%\1%", view)  # Batch's delayed expansion of a variable.
    return blanked(view, r"(?i:^[ \t]*@?(rem\b|::).*)|<#(?s:.*?)#>|^[ \t]*@")


def make_view(text: str) -> str:
    view = blanked(text, r"(?<=^\t)(?<!\\\n\t)(?<!\\\r\n\t)[ \t]*[@+-]+")
    return _LINE_END.sub(lambda found: found["continued"] or BARRIER, view)


def docker_view(text: str) -> str:
    view = _GAP_IN_INSTRUCTION.sub(lambda found: found[1].ljust(len(found[0])), text)
    if re.match(r"(?i)#\s*escape\s*=\s*`", text):
        view = windows_view(view)
    for found in _EXEC_FORM.finditer(view):
        words = re.sub(r'("(?:\\.|[^"])*")|[][,]', lambda part: part[1] or " ", found[1])
        view = view[: found.start(1)] + words + view[found.end(1) :]
    return view


def markdown_view(text: str) -> str:
    # Commands that were pasted from a web page contain no-break spaces.
    return _only(text, _markdown_parts(text.replace("\xa0", " ")))


def _markdown_parts(text: str) -> Iterator[tuple[int, str]]:
    prose = _FENCE.sub(lambda found: BARRIER * len(found[0]), text)
    for command in _BARE_COMMAND.finditer(prose):
        if not re.search("`|</?code", command[0]):
            yield command.start(), blanked(command[0], r"^[ \t]*>")
    for span in [*_CODE_SPAN.finditer(prose), *_HTML_CODE.finditer(prose)]:
        # Without a file to work on, it is prose about a flag and not a command.
        if re.search("--(onnx|saveEngine|loadEngine)", span["code"]):
            is_block = prose.endswith("<pre>", 0, span.start())
            yield span.start("code"), span["code"] if is_block else _folded(span["code"])
    for fence in _FENCE.finditer(text):
        if not _NOT_SHELL.fullmatch(fence["language"]):
            yield fence.start("body"), _fence_view(fence)
        elif fence["language"].lower().startswith("py"):
            for escape in _SHELL_ESCAPE.finditer(text, *fence.span("body")):
                yield escape.start(), escape[0]


def markdown_code(text: str) -> str:
    """Return the text with only its code blocks, and its code spans that have a command."""
    spans = (span for span in _CODE_SPAN.finditer(text) if " --" in span["code"])
    blocks = [*spans, *_FENCE.finditer(text), *re.finditer(r"(?m)^( {4}|\t)(?![-*] ).*\n?", text)]
    return _only(text, ((each.start(), each[0]) for each in blocks)).replace(BARRIER, "\n")


def program_fences(text: str) -> list[Span]:
    """Return the spans of a Markdown file's Python and C++ code blocks."""
    return [f.span("body") for f in _FENCE.finditer(text) if _PROGRAMS.fullmatch(f["language"])]


def _fence_view(fence: re.Match[str]) -> str:
    body = blanked(fence["body"], r"^[ \t]*(>[ \t]*)+")
    if re.search(r"(?m) [\^`][ \t\r]*$", body):
        return windows_view(body)
    known = {"yaml": yaml_view, "yml": yaml_view, "dockerfile": docker_view, "makefile": make_view}
    with suppress(KeyError, UnsafeError):
        return known[fence["language"].lower()](body)
    return body


def _folded(text: str) -> str:
    """Replace line ends by spaces, except before an empty line."""
    return re.sub(r"(?<!\\)(?<!\\\r)\n(?![ \t\r]*(\n|\Z))", " ", text)


def yaml_view(text: str) -> str:
    # PyYAML refuses control characters and bytes that did not decode.
    readable = re.sub(r"[^\t\r\n\x20-\x7e]", "_", text)
    # A template's braces and directives are not YAML.
    readable = blanked(readable, r"^[ \t]*\{[{%].*[}%]\}[ \t]*(?=\r?$)")
    readable = blanked(readable, r"\{\{.*?\}\}", "_")
    try:
        documents = list(yaml.compose_all(readable, yaml.SafeLoader))
    except yaml.MarkedYAMLError as error:
        place = error.problem_mark.index if error.problem_mark else 0
        raise UnsafeError("it does not parse as YAML", place) from error
    seen: set[int] = set()
    return _only(text, (part for root in documents for part in _yaml_parts(text, root, seen)))


def _yaml_parts(text: str, node: yaml.Node, seen: set[int]) -> Iterator[tuple[int, str]]:
    if id(node) in seen:
        return
    seen.add(id(node))
    if isinstance(node, yaml.ScalarNode):
        yield _scalar(text, node)
    elif isinstance(node, yaml.MappingNode):
        values = {key.value: value for key, value in node.value if isinstance(key.value, str)}
        # Kubernetes and Compose keep a program and its arguments under two keys.
        for program, arguments in (("command", "args"), ("entrypoint", "command")):
            words = [word for key in (program, arguments) for word in _items(values.get(key))]
            if program in values and arguments in values and _is_command(words):
                seen.update(id(values[key]) for key in (program, arguments))
                yield _joined(text, words)
        for key, value in node.value:
            if key.value in ("env", "environment") and isinstance(value, yaml.SequenceNode):
                # Any program can read these, so they are plain values and not the shell's own.
                for item in value.value:
                    parts = _yaml_parts(text, item, seen)
                    yield from ((start, blanked(part, r"\A\w+=")) for start, part in parts)
            elif key.value not in ("name", "description", "title", "summary"):
                yield from _yaml_parts(text, value, seen)
    elif _is_command(node.value) and len(_items(node)) == len(node.value):
        yield _joined(text, node.value)
    else:
        for item in node.value:
            yield from _yaml_parts(text, item, seen)


def _items(node: yaml.Node | None) -> list[yaml.Node]:
    items = node.value if isinstance(node, yaml.SequenceNode) else [node]
    return [item for item in items if isinstance(item, yaml.ScalarNode)]


def _is_command(words: list[yaml.Node]) -> bool:
    places = [word.start_mark.index for word in words]
    has_program = any(isinstance(w.value, str) and _PROGRAM.fullmatch(w.value) for w in words)
    return has_program and places == sorted(places)


def _joined(text: str, words: list[yaml.Node]) -> tuple[int, str]:
    start, view = words[0].start_mark.index, ""
    for word in words:
        view = view.ljust(word.start_mark.index - start)
        view += text[word.start_mark.index : word.end_mark.index]
    return start, view


def _scalar(text: str, node: yaml.ScalarNode) -> tuple[int, str]:
    start, end = node.start_mark.index, node.end_mark.index
    if anchor := re.compile(r"([&!]\S*\s+)+").match(text, start, end):
        start = anchor.end()
    if node.style in ("|", ">"):
        start = min(next_line(text, start), end)
    elif node.style:
        start, end = start + 1, end - 1
    body = text[start:end]
    if node.style == '"':
        body = body.replace("\\n", " \n")
    if node.style == ">":
        # A line that is indented further keeps the line ends around it.
        indent = len(body.lstrip("\r\n")) - len(body.lstrip())
        folded = rf"(?<!\\)(?<!\\\r)(?<!\n)(?<!\n\r)\n(?= *-| {{{indent}}}\S)"
        return start, re.sub(folded, " ", body)
    return start, body if node.style == "|" else _folded(body)
