"""A script's commands and variables, and which of its commands run trtexec."""

import re
from collections import defaultdict
from collections.abc import Iterator

from castguard.commands.migrate.shell import (
    BARRIER,
    REFERENCE,
    Assignment,
    Command,
    Lexer,
    Word,
    commands_in,
)

_PROGRAM = re.compile(
    r"(?i)[!@]?((?!-)((?!\s-).)*[/\\}):-])?trtexec(\.exe)?\}?|\$\((which|command -v) trtexec\)"
)
_PROGRAM_VARIABLE = re.compile(
    # In make, a variable such as $(Q) often stands before it to silence the line.
    r"(?i)(\$[({]\w+[)}])*(\$\w*:?|%)[({]*\w*trt_?exec(_?(bin|path|exe|cmd))?\b\S*"
)
_ASSIGNED = re.compile(r"(?P<name>\w+)(?P<adds>\+)?=")
_MAKE_ASSIGNMENT = re.compile(
    r"([^\0=:]+:[ \t]*)?(export +|override +)?(?P<name>[\w.-]+)[ \t]*((?P<adds>\+)|[:?]{0,2})="
)
_BATCH_ASSIGNMENT = re.compile(r'(?i)set[ \t]+(?P<quote>"?)(?P<name>\w+)(?P<adds>)=')
_DOCKER_ASSIGNMENT = re.compile(r"ENV[ \t]+(?P<name>\w+)(?P<adds>)[ \t]+")
# What comes before the command in a make function. Other functions' arguments end at a comma.
_MAKE_FUNCTION = re.compile(r"shell\s|foreach\s[^,]*,[^,]*,")
_QUOTED_COMMAND = re.compile(r"(?i)trt_?exec\S*\s")
_PYTHON = re.compile(r"python[\d.]*$|\.py$")
_DECLARERS = ("local", "declare", "readonly", "typeset", "alias")
_EXPORTERS = ("export", "ENV", "ARG")
_KEYWORDS = ("if", "then", "else", "elif", "do", "while", "until", "{", "!", "$", "RUN")
_PRINTERS = re.compile(
    r"(?i)echo|printf?|write-host|((log|print|echo)_?)?(info|warn|warning|error|debug)|log|die"
)
# These do not run their arguments either, but what they do depends on them.
_TESTERS = re.compile(r"e?grep|sed|awk|\[+|test")
_LINE_READERS = ("done", "read", "mapfile", "readarray")
_WRAPPERS = re.compile(
    r"(.*/)?(sudo|time|env|exec|eval|nohup|nice|timeout|taskset|numactl|stdbuf|xargs|srun|ssh|call"
    r"|docker|nvidia-docker|podman|singularity|apptainer|nsys|ncu|gdb|(ba|z|da)?sh|CMD|ENTRYPOINT)"
)


class Script:
    def __init__(self, view: str, is_make: bool) -> None:
        self.view, self._is_make = view, is_make
        self.commands: list[list[Word]] = []
        self.assignments: dict[str, list[Assignment]] = defaultdict(list)
        # Text that is printed, and text that is written to a file or a pipe.
        self.printed: list[Word] = []
        self.written: list[Word] = []
        # Text that fills variables, by `read` from a here-document or by `printf -v`.
        self.tables: list[Word] = []
        for command in Lexer(view).commands():
            self._add(command)

    def _add(self, command: Command) -> None:
        words = command.words
        if reader := command.reader:
            programs = {word.text for word in reader.words}
            if not programs.isdisjoint(_LINE_READERS):
                self.tables += words
            elif reader.is_redirected or "tee" in programs:
                self.written += words
            return
        if not words or self._add_make_assignment(words):
            return
        while words and words[0].text in _KEYWORDS:
            words = words[1:]
        if words and self._add_line_assignment(words):
            return
        if len(words) > 2 and words[0].text == "for" and words[2].text == "in":
            self._record(Assignment(words[1].text, words[3:], is_one_value=False))
            return
        for word in words:
            for span in word.substituted:
                self._add_inner(word, span)
        words = self._after_assignments(words)
        if words and _PRINTERS.fullmatch(words[0].text):
            self.tables += words if [w.text for w in words[:2]] == ["printf", "-v"] else []
            is_written = command.is_redirected and words[0].text in ("echo", "printf")
            (self.written if is_written else self.printed).extend(words)
        elif words and not _TESTERS.fullmatch(words[0].text):
            self.commands.append(words)
            for word in words:
                if word.substituted:
                    continue
                for span in word.quoted:
                    if _QUOTED_COMMAND.search(self.view, *span):
                        self._add_inner(word, span)

    def _after_assignments(self, words: list[Word]) -> list[Word]:
        declarer = words[0].text if words else ""
        if declarer in (*_DECLARERS, *_EXPORTERS):
            words = [word for word in words[1:] if not word.text.startswith("-")]
        while words and (name := _ASSIGNED.match(self.view, words[0].start)):
            word, *words = words
            span = name.end(), word.end
            if word.is_array or word.quoted == [(span[0] + 1, span[1] - 1)]:
                span = span[0] + 1, span[1] - 1
            commands = commands_in(self.view, word, span)
            if declarer == "alias":
                self.commands += [command.words for command in commands]
                continue
            is_private = declarer not in _EXPORTERS and all(_ASSIGNED.match(w.text) for w in words)
            self._assign(name, commands, is_private, word.is_array or len(commands) < 2)
        if declarer == "export":
            for word in words:
                self._record(Assignment(word.text, [], adds=True, is_private=False))
        return words

    def _add_inner(self, word: Word, span: tuple[int, int]) -> None:
        function = _MAKE_FUNCTION.match(self.view, *span) if self._is_make else None
        if function:
            commands = list(Lexer(self.view, (function.end(), span[1])).commands())
        else:
            commands = commands_in(self.view, word, span)
        for command in commands:
            self._add(command)

    def _add_line_assignment(self, words: list[Word]) -> bool:
        """Record batch's `set A=b c` or Docker's `ENV A b c`. Return whether it is one."""
        start, end = words[0].start, words[-1].end
        batch = _BATCH_ASSIGNMENT.match(self.view, start, end)
        if not (name := batch or _DOCKER_ASSIGNMENT.match(self.view, start, end)):
            return False
        end -= bool(batch and batch["quote"] and self.view[end - 1] == '"')
        commands = list(Lexer(self.view, (name.end(), end)).commands())
        self._assign(name, commands, is_private=bool(batch), is_one_value=len(commands) < 2)
        return True

    def _add_make_assignment(self, words: list[Word]) -> bool:
        start = words[0].start
        # A recipe's line starts with a tab.
        before = self.view[self.view.rfind(BARRIER, 0, start) + 1 : start] if self._is_make else ""
        is_statement = self._is_make and not before.strip(" ")
        if name := _MAKE_ASSIGNMENT.match(self.view, start) if is_statement else None:
            commands = list(Lexer(self.view, (name.end(), words[-1].end)).commands())
            self._assign(name, commands, "export" not in name[0].split(), is_one_value=True)
            for word in (word for command in commands for word in command.words):
                for span in word.substituted:
                    self._add_inner(word, span)
        return name is not None

    def _assign(
        self, name: re.Match[str], commands: list[Command], is_private: bool, is_one_value: bool
    ) -> None:
        words = [word for command in commands for word in command.words]
        adds = bool(name["adds"]) or any(word.variable == name["name"] for word in words)
        self._record(Assignment(name["name"], words, adds, is_private, is_one_value))

    def _record(self, assignment: Assignment) -> None:
        self.assignments[assignment.name].append(assignment)
        for word in assignment.words:
            word.home = assignment

    def expanded(self, words: list[Word], seen: frozenset[str] = frozenset()) -> list[Word]:
        """Return the words, each variable followed by every word that it is ever given."""
        found = []
        for word in words:
            found.append(word)
            if (name := word.variable) and name not in seen:
                found += self.expanded(self.values(name), seen | {name})
        return found

    def values(self, *names: str) -> list[Word]:
        """Return every word that these variables are ever given."""
        return [w for name in names for each in self.assignments.get(name, []) for w in each.words]

    def literal(self, text: str) -> str:
        """Return the text with each variable that has one plain value filled in."""

        def value(found: re.Match[str]) -> str:
            name = next(filter(None, found.groups()))
            assignments = [each for each in self.assignments.get(name, []) if each.words]
            given = " ".join(word.text for word in self.values(name))
            is_plain = len(assignments) == 1 and assignments[0].is_one_value
            return given if is_plain and given and not re.search(r"`|\$[\d@(]", given) else found[0]

        for _ in range(3):
            text = REFERENCE.sub(value, text)
        return text

    def invocations(self) -> Iterator[list[Word]]:
        """Yield the words of each trtexec command, from the program's name on."""
        for words in self.commands:
            if (index := self._program_index(words)) is not None:
                yield words[index:]

    def embedded(self, word: Word) -> list[Word]:
        """Return the values of the variables that are only part of a word, as in `--onnx=$JOB`."""
        names = [] if word.variable else re.findall(r"[$%][{(]?(\w+)", word.text)
        return self.values(*names)

    def unread(self) -> list[Word]:
        """Return the values of the variables that nothing reads by name."""
        return self.values(*(name for name in self.assignments if not self.reads(name)))

    def reads(self, name: str) -> list[int]:
        """Return the offsets at which a variable is read."""
        reference = rf"[$%][{{(#]*{re.escape(name)}\b"
        return [found.start() for found in re.finditer(reference, self.view)]

    def runs_other_programs(self, name: str) -> bool:
        """Whether a variable is a trtexec command at one time, and something else at another."""
        starts = [each.words for each in self.assignments[name] if each.words and not each.adds]
        return len({self._program_index(words) is None for words in starts}) > 1

    def _program_index(self, words: list[Word], seen: frozenset[str] = frozenset()) -> int | None:
        for index, word in enumerate(words):
            if self._names_trtexec(word, seen) and (not index or _is_wrapped(words, index)):
                return index
        return None

    def _names_trtexec(self, word: Word, seen: frozenset[str]) -> bool:
        if _is_trtexec_path(word.text):
            return True
        name = word.variable
        return (name is not None and name not in seen) and any(
            self._program_index(assignment.words, seen | {name}) is not None
            for assignment in self.assignments.get(name, [])
        )


def may_run_trtexec(words: list[Word]) -> bool:
    has_script = any(_PYTHON.search(word.text) for word in words)
    # A comma parts the arguments of a make function, as in `$(call log,trtexec ...)`.
    names = (name for word in words for name in (word.text, word.text.rpartition(",")[2]))
    # Whatever the program's variable is called, no other takes this option.
    saves_engine = any(word.text.startswith("--saveEngine=") for word in words)
    return not has_script and (saves_engine or any(map(_is_trtexec_path, names)))


def _is_trtexec_path(text: str) -> bool:
    return bool(_PROGRAM.fullmatch(text) or _PROGRAM_VARIABLE.fullmatch(text))


def _is_wrapped(words: list[Word], index: int) -> bool:
    """Whether the words before trtexec's name run it, and do not only mention it."""
    before, after = [word.text for word in words[:index]], words[index + 1 :]
    if re.match("(?i)-.*trt", before[-1]) or any(_PYTHON.search(text) for text in before):
        return False
    if any(_PYTHON.search(word.text) and word.text[0] != "-" for word in after):
        return False
    has_model = any(word.text.startswith("--onnx=") for word in after)
    only_options = all(word.text[:1] in "-$%" for word in after)
    return has_model or (only_options and bool(_WRAPPERS.fullmatch(before[0])))
