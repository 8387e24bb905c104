"""A script's commands and variables, and which of its commands run trtexec."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from castguard.migrate.shell import Command, Lexer, Word, commands_in

_PROGRAM = re.compile(r"(?i)[!@]?(.*[/\\}):-])?trtexec(\.exe)?\}?")
_PROGRAM_VARIABLE = re.compile(
    r"(?i)(\$\w*:?|%)[({]*\w*trt_?exec(_?(bin|path|exe|cmd))?\b.*(?<!\s)"
)
_REFERENCE = re.compile(r"\$+(?:(\w+)|\{(\w+)(?:\[[@*]\]|:?[-+=].*)?\}|\((\w+)\))|%(\w+)%")
_ASSIGNED = re.compile(r"(\w+)\+?=")
_MAKE_ASSIGNMENT = re.compile(r"(export +|override +)?(\w+)[ \t]*[:+?]{0,2}=")
_DECLARERS = ("local", "declare", "readonly", "typeset", "set", "alias")
_EXPORTERS = ("export", "ENV", "ARG")
_KEYWORDS = ("if", "then", "else", "elif", "do", "while", "until", "{", "!", "$", "RUN")
_PRINTERS = re.compile(
    r"(?i).*(echo|printf?|log|info|warn|warning|error|die|grep|write-host)|sed|awk|\[+|test"
)
_WRAPPERS = re.compile(
    r"(.*/)?(sudo|time|env|exec|eval|nohup|nice|timeout|taskset|numactl|stdbuf|xargs|srun|ssh|call"
    r"|docker|nvidia-docker|podman|singularity|apptainer|nsys|ncu|gdb|(ba|z|da)?sh|CMD|ENTRYPOINT)"
)


@dataclass
class Assignment:
    name: str
    words: list[Word]
    # False when other programs can see the variable.
    is_private: bool = True
    # False for a loop's variable, which takes one word at a time.
    is_one_value: bool = True


class Script:
    def __init__(self, view: str, is_make: bool) -> None:
        self.view, self._is_make = view, is_make
        self.commands: list[list[Word]] = []
        self.assignments: dict[str, list[Assignment]] = defaultdict(list)
        # Text that is printed, and text that is written to a file or a pipe.
        self.printed: list[Word] = []
        self.written: list[Word] = []
        for command in Lexer(view).commands():
            self._add(command)

    def _add(self, command: Command) -> None:
        words = command.words
        if self._add_make_assignment(words):
            return
        while words and words[0].text in _KEYWORDS:
            words = words[1:]
        if len(words) > 2 and words[0].text == "for" and words[2].text == "in":
            self._assign(Assignment(words[1].text, words[3:], is_one_value=False))
            return
        for word in words:
            for span in word.substituted:
                self._add_inner(word, span)
        declarer = words[0].text if words else ""
        if declarer in (*_DECLARERS, *_EXPORTERS):
            words = [word for word in words[1:] if not word.text.startswith("-")]
        while words and (assigned := _ASSIGNED.match(self.view, words[0].start)):
            word, *words = words
            is_private = declarer not in _EXPORTERS and all(_ASSIGNED.match(w.text) for w in words)
            self._add_assignment(word, assigned, is_private, is_alias=declarer == "alias")
        if words and _PRINTERS.fullmatch(words[0].text):
            (
                self.written if command.is_redirected and "echo" in words[0].text else self.printed
            ).extend(words)
        elif words:
            self.commands.append(words)
            for word in words:
                for span in word.quoted:
                    if (
                        re.search(r"(?i)trt_?exec\S*\s", self.view[slice(*span)])
                        and not word.substituted
                    ):
                        self._add_inner(word, span)

    def _add_inner(self, word: Word, span: tuple[int, int]) -> None:
        for command in commands_in(self.view, word, span):
            if self._is_make and command.words[0].text == "shell":
                del command.words[0]
            self._add(command)

    def _add_make_assignment(self, words: list[Word]) -> bool:
        if (
            not (self._is_make and words)
            or self.view[words[0].start - 1 : words[0].start] not in "\0"
        ):
            return False
        if found := _MAKE_ASSIGNMENT.match(self.view, words[0].start):
            value = Lexer(self.view, (found.end(), words[-1].end)).commands()
            self._assign(Assignment(found[2], _words_of(value), "export" not in found[0].split()))
        return found is not None

    def _add_assignment(
        self, word: Word, name: re.Match[str], is_private: bool, is_alias: bool
    ) -> None:
        span = name.end(), word.end
        if word.is_array or word.quoted == [(span[0] + 1, span[1] - 1)]:
            span = span[0] + 1, span[1] - 1
        commands = commands_in(self.view, word, span)
        if is_alias:
            self.commands += [command.words for command in commands]
        else:
            self._assign(Assignment(name[1], _words_of(commands), is_private))

    def _assign(self, assignment: Assignment) -> None:
        self.assignments[assignment.name].append(assignment)

    def variable(self, word: Word) -> str | None:
        """The variable that a word consists of."""
        found = _REFERENCE.fullmatch(word.text)
        return next(filter(None, found.groups())) if found else None

    def expanded(
        self, words: list[Word], seen: frozenset[str] = frozenset()
    ) -> Iterator[tuple[Word, Assignment | None]]:
        """The words, each variable followed by every word that it is ever given."""
        for word in words:
            yield word, None
            if (name := self.variable(word)) and name not in seen:
                for assignment in self.assignments.get(name, []):
                    for inner, home in self.expanded(assignment.words, seen | {name}):
                        yield inner, home or assignment

    def literal(self, text: str) -> str:
        """The text with each variable that has one plain value filled in."""

        def value(found: re.Match[str]) -> str:
            assignments = self.assignments.get(next(filter(None, found.groups())), [])
            given = " ".join(word.text for each in assignments for word in each.words)
            is_plain = len(assignments) == 1 and assignments[0].is_one_value
            return given if is_plain and given and not re.search(r"`|\$[\d@(]", given) else found[0]

        for _ in range(3):
            text = _REFERENCE.sub(value, text)
        return text

    def invocations(self) -> Iterator[list[Word]]:
        """Each run of trtexec, from its own name on."""
        for words in self.commands:
            for index, word in enumerate(words):
                if self._names_trtexec(word) and (not index or self._is_wrapped(words, index)):
                    yield words[index:]
                    break

    def _names_trtexec(self, word: Word) -> bool:
        candidates = [word]
        if self.variable(word):
            candidates += [inner for inner, _ in self.expanded([word])]
        return any(
            (
                (_PROGRAM.fullmatch(each.text) or _PROGRAM_VARIABLE.fullmatch(each.text))
                and not each.text.startswith("-")
                and not re.search(r"\s-", each.text)
            )
            or each.text in ("$(which trtexec)", "$(command -v trtexec)")
            for each in candidates
        )

    @staticmethod
    def _is_wrapped(words: list[Word], index: int) -> bool:
        if "trt" in words[index - 1].text.lower() and words[index - 1].text.startswith("-"):
            return False
        if any(re.search(r"python[\d.]*$|\.py$", word.text) for word in words[:index]):
            return False
        has_model = any(word.text.startswith("--onnx=") for word in words[index:])
        return has_model or bool(_WRAPPERS.fullmatch(words[0].text))


def _words_of(commands: Iterable[Command]) -> list[Word]:
    return [word for command in commands for word in command.words]
