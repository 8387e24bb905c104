"""Read shell text into words, commands and variables, and find the commands that run trtexec.

The text is a *view* of a file (see `views`): as long as the file, with whatever is not shell
blanked out. Documents are rarely valid shell, so nothing here fails.
"""

import re
from collections import defaultdict
from dataclasses import dataclass, field, replace

from castguard.commands.migrate.edits import Span

# In a view: no word, quote or command runs past this.
BARRIER = "\0"

_REFERENCE = re.compile(r"\$+(?:(\w+)|\{(\w+)(?:\[[@*]\]|:?[-+=].*)?\}|\(([\w.-]+)\))|%(\w+)%")
_CONTINUATION = r"\\[ \t]*\r?\n"
_COMMENT = re.compile(r"#[^\n\0]*")
_GAP = re.compile(rf"(?:[ \t\r]|{_CONTINUATION}|{_COMMENT.pattern})*")
_PLACEHOLDER = r"<[^<>\n\0=|&;]*[^\s<>]>|\{\{.*?\}\}"
_REDIRECTION = re.compile(rf"(?!{_PLACEHOLDER})(\d*(&>>?|>[>&|]?|<<<|<&)|<(?!<)(?![^\s<>]+>))")
_HEREDOC = re.compile(r"<<-?[ \t]*(?P<quote>['\"]?)\\?(?P<end>\w+)(?P=quote)")
_SEPARATOR = re.compile(r"[\n\0;&|()]")
_PIECE = re.compile(
    # `--fp16\` at a line's end is a whole word, unless the next line goes straight on.
    rf"{_CONTINUATION}(?=[^ \t\r\n\0])|(?!{_CONTINUATION})\\(?!\w)(?P<escaped>.?)"
    # Also make's `$<`, and the backslash of a Windows path.
    rf"|(?P<literal>{_PLACEHOLDER}|\$[<|]|\\\w)"
)
_CLOSERS = {"(": ")", "{": "}"}
_SHELLS = re.compile(r"(.*/)?((ba|z|da)?sh|ssh|RUN|sbatch)")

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


@dataclass
class Word:
    start: int
    end: int
    # Without quotes and escapes. Variables stay as they were written.
    text: str
    quoted: list[Span] = field(default_factory=list)
    substituted: list[Span] = field(default_factory=list)
    is_array: bool = False
    # False when the quoting around the text hides where the word ends.
    is_whole: bool = True
    # The assignment that the word is a value of, if any.
    home: "Assignment | None" = field(default=None, compare=False, repr=False)

    @property
    def span(self) -> Span:
        return self.start, self.end

    @property
    def flag(self) -> str:
        return self.text.partition("=")[0]

    @property
    def value(self) -> str:
        return self.text.partition("=")[2]

    @property
    def variable(self) -> str | None:
        """The name of the variable that the word consists of, if it is only that."""
        found = _REFERENCE.fullmatch(self.text)
        return next(filter(None, found.groups())) if found else None


@dataclass(eq=False)
class Assignment:
    name: str
    words: list[Word]
    adds: bool = False
    # False when other programs can see the variable.
    is_private: bool = True
    # False when the words are not one row: a loop's values, or several commands.
    is_one_value: bool = True


@dataclass
class _Command:
    words: list[Word] = field(default_factory=list)
    is_redirected: bool = False
    # For a line of a here-document that is only text: the command that it is fed to.
    reader: "_Command | None" = None


class _Lexer:
    def __init__(self, view: str, span: Span) -> None:
        self._view, (self._position, self._end) = view, span

    def commands(self) -> list[_Command]:
        commands, heredocs = [command := _Command()], []
        while self._match(_GAP) and self._position < self._end:
            if heredoc := self._match(_HEREDOC):
                heredocs.append((heredoc["end"], command))
            elif self._match(_REDIRECTION) and self._match(_GAP):
                command.is_redirected = True
                self._word()
            elif separator := self._match(_SEPARATOR):
                command.is_redirected |= separator[0] == "|"
                while separator[0] == "\n" and heredocs:
                    commands += self._heredoc(*heredocs.pop(0))
                commands.append(command := _Command())
            else:
                command.words.append(self._word())
        return [command for command in commands if command.words]

    def _match(self, pattern: re.Pattern[str]) -> re.Match[str] | None:
        if found := pattern.match(self._view, self._position, self._end):
            self._position = found.end()
        return found

    def _heredoc(self, delimiter: str, reader: _Command) -> list[_Command]:
        """Return a here-document's lines: as commands if it is a script, else as text."""
        body = self._match(re.compile(rf"(?m)([^\0]*?)(^[ \t]*{delimiter}\r?$\n?|\0)"))
        if not body:
            return []
        is_script = body[1].lstrip().startswith("#!")
        is_script |= any(_SHELLS.fullmatch(word.text) for word in reader.words)
        lines = _Lexer(self._view, body.span(1)).commands()
        return lines if is_script else [_Command(line.words, reader=reader) for line in lines]

    def _word(self) -> Word:
        word = Word(self._position, self._position, "")
        while self._position < self._end:
            start, character = self._position, self._view[self._position]
            is_array = character == "(" and re.fullmatch(r"\w+\+?=", word.text)
            opens = character in "'\"`" or is_array or word.text[-1:] + character in ("$(", "${")
            if piece := self._match(_PIECE):
                word.text += piece["literal"] or piece["escaped"] or ""
            elif opens and (close := self._close_of(start)):
                self._enclosed(word, start, close)
            elif character in " \t\r\n\0;&|()>\\" or (character == "<" and word.text):
                break
            else:
                word.text += character
                self._position += 1
        word.end = self._position
        word.is_whole = bool(word.quoted) or self._view.count('\\"', *word.span) % 2 == 0
        return word

    def _close_of(self, start: int) -> int | None:
        """Return where the quote or bracket that opens at `start` closes."""
        view, opener = self._view, self._view[start]
        has_escapes = opener != "'" or view[start - 1 : start] == "$"
        position = start + 1
        while position < self._end and (character := view[position]) != BARRIER:
            if character == _CLOSERS.get(opener, opener):
                return position
            is_substitution = character in _CLOSERS and view[position - 1] == "$"
            is_nested = opener in _CLOSERS and character in f"'\"{opener}"
            comment = opener == "(" and _COMMENT.match(view, position, self._end)
            if comment and view[position - 1].isspace() and "\n" in view[start:position]:
                position = comment.end() - 1
            elif has_escapes and character == "\\":
                position += 1
            elif opener != "'" and (is_substitution or is_nested):
                position = self._close_of(position) or position
            position += 1
        return None

    def _enclosed(self, word: Word, start: int, close: int) -> None:
        opener, inside = self._view[start], self._view[start + 1 : close]
        if opener in "'\"":
            word.quoted.append((start + 1, close))
            word.text += re.sub(r'\\(["\\])|\\\r?\n', r"\1", inside) if opener == '"' else inside
            for found in re.finditer(r"\$\(", inside if opener == '"' else ""):
                if inner_close := self._close_of(start + found.end()):
                    word.substituted.append((start + 1 + found.end(), inner_close))
        else:
            word.is_array = opener == "(" and not word.text.endswith("$")
            word.text += self._view[start : close + 1]
            if opener != "{" and not word.is_array:
                word.substituted.append((start + 1, close))
        self._position = close + 1


def _commands_in(view: str, word: Word, span: Span) -> list[_Command]:
    """Return the commands in a part of a word, such as the string after `bash -c`."""
    commands = _Lexer(view, span).commands()
    # In `a"b"`, the quoted part carries on a word. In `a=b` and `a="b"` it starts one.
    is_glued = span[0] - 1 > word.start and not re.search(r"=.?$|\$.$", view[word.start : span[0]])
    for inner in (each for command in commands for each in command.words):
        is_cut = (inner.end == span[1] < word.end - 1) or (inner.start == span[0] and is_glued)
        inner.is_whole &= not is_cut
    return commands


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
        for command in _Lexer(view, (0, len(view))).commands():
            self._add(command)
        # The words of each trtexec command, from the program's name on.
        self.invocations = list(filter(None, map(self._from_trtexec, self.commands)))
        self.others = [words for words in self.commands if not self._from_trtexec(words)]

    def _add(self, command: _Command) -> None:
        words = command.words
        if reader := command.reader:
            programs = {word.text for word in reader.words}
            if not programs.isdisjoint(_LINE_READERS):
                self.tables += words
            elif reader.is_redirected or "tee" in programs:
                self.written += words
        elif not words or self._add_line_assignment(words):
            return
        elif words[0].text in _KEYWORDS:
            self._add(replace(command, words=words[1:]))
        elif len(words) > 2 and words[0].text == "for" and words[2].text == "in":
            self._record(Assignment(words[1].text, words[3:], is_one_value=False))
        else:
            self._add_substitutions(words)
            if words := self._after_assignments(words):
                self._add_program(words, command.is_redirected)

    def _add_program(self, words: list[Word], is_redirected: bool) -> None:
        if _PRINTERS.fullmatch(words[0].text):
            self.tables += words if [w.text for w in words[:2]] == ["printf", "-v"] else []
            is_written = is_redirected and words[0].text in ("echo", "printf")
            (self.written if is_written else self.printed).extend(words)
        elif not _TESTERS.fullmatch(words[0].text):
            self.commands.append(words)
            for word, span in ((w, span) for w in words if not w.substituted for span in w.quoted):
                if _QUOTED_COMMAND.search(self.view, *span):
                    for command in _commands_in(self.view, word, span):
                        self._add(command)

    def _add_substitutions(self, words: list[Word]) -> None:
        for start, end in (span for word in words for span in word.substituted):
            if self._is_make and (function := _MAKE_FUNCTION.match(self.view, start, end)):
                start = function.end()
            for command in _Lexer(self.view, (start, end)).commands():
                self._add(command)

    def _after_assignments(self, words: list[Word]) -> list[Word]:
        declarer = words[0].text
        if declarer in (*_DECLARERS, *_EXPORTERS):
            words = [word for word in words[1:] if not word.text.startswith("-")]
        while words and (name := _ASSIGNED.match(self.view, words[0].start)):
            word, *words = words
            span = name.end(), word.end
            if word.is_array or word.quoted == [(span[0] + 1, span[1] - 1)]:
                span = span[0] + 1, span[1] - 1
            commands = _commands_in(self.view, word, span)
            if declarer == "alias":
                self.commands += [command.words for command in commands]
                continue
            is_private = declarer not in _EXPORTERS and all(_ASSIGNED.match(w.text) for w in words)
            self._assign(name, commands, is_private, word.is_array or len(commands) < 2)
        if declarer == "export":
            for word in words:
                self._record(Assignment(word.text, [], adds=True, is_private=False))
        return words

    def _add_line_assignment(self, words: list[Word]) -> bool:
        """Record make's `A = b c`, batch's `set A=b c` or Docker's `ENV A b c`, if it is one."""
        view, start, end = self.view, words[0].start, words[-1].end
        # A recipe's line starts with a tab.
        is_recipe = not self._is_make or view[view.rfind(BARRIER, 0, start) + 1 : start].strip(" ")
        make = None if is_recipe else _MAKE_ASSIGNMENT.match(view, start)
        batch = _BATCH_ASSIGNMENT.match(view, start, end)
        if not (name := make or batch or _DOCKER_ASSIGNMENT.match(view, start, end)):
            return False
        end -= bool(batch and batch["quote"] and view[end - 1] == '"')
        commands = _Lexer(view, (name.end(), end)).commands()
        is_private = not re.search(r"(^|\s)(export|ENV)\s+[\w.-]", name[0])
        self._assign(name, commands, is_private, is_one_value=bool(make) or len(commands) < 2)
        for command in commands if make else ():
            self._add_substitutions(command.words)
        return True

    def _assign(
        self, name: re.Match[str], commands: list[_Command], is_private: bool, is_one_value: bool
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
            text = _REFERENCE.sub(value, text)
        return text

    def unread(self) -> list[Word]:
        """Return the values of the variables that nothing reads by name."""
        return self.values(*(name for name in self.assignments if not self.reads(name)))

    def reads(self, name: str) -> list[int]:
        """Return the offsets at which a variable is read."""
        reference = rf"[$%][{{(#]*{re.escape(name)}\b"
        return [found.start() for found in re.finditer(reference, self.view)]

    def is_plain(self, name: str) -> bool:
        """Whether a variable is a private row of words: always a trtexec command, or never."""
        assignments = self.assignments[name]
        starts = [each.words for each in assignments if each.words and not each.adds]
        is_mixed = len({bool(self._from_trtexec(words)) for words in starts}) > 1
        return not is_mixed and all(each.is_private and each.is_one_value for each in assignments)

    def _from_trtexec(self, words: list[Word], seen: frozenset[str] = frozenset()) -> list[Word]:
        """Return a command's words from trtexec's name on. Empty if it does not run trtexec."""
        for index, word in enumerate(words):
            name = word.variable or ""
            rows = (each.words for each in self.assignments.get(name, []) if name not in seen)
            is_stored = any(self._from_trtexec(row, seen | {name}) for row in rows)
            is_named = _is_trtexec_path(word.text) or is_stored
            if is_named and (not index or _is_wrapped(words, index)):
                return words[index:]
        return []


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
