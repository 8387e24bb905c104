"""Split shell text into commands and words, keeping each word's place.

The text is a *view* of a file (see `views`): as long as the file, with whatever is not shell
blanked out. Documents are rarely valid shell, so nothing here fails.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field

from castguard.commands.migrate.edits import Span, next_line

# In a view: no word, quote or command runs past this.
BARRIER = "\0"

REFERENCE = re.compile(r"\$+(?:(\w+)|\{(\w+)(?:\[[@*]\]|:?[-+=].*)?\}|\(([\w.-]+)\))|%(\w+)%")
_GAP = re.compile(r"(?:[ \t\r]|\\[ \t]*\r?\n)*")
_REDIRECTION = re.compile(r"\d*(?:&>>?|>[>&|]?|<<<|<&)|<(?!<)(?![^\s<>]+>)")
_HEREDOC = re.compile(r"<<-?[ \t]*(?P<quote>['\"]?)\\?(?P<end>\w+)(?P=quote)")
_PLACEHOLDER = re.compile(r"<[^<>\n\0=|&;]*[^\s<>]>|\{\{.*?\}\}")
# Also make's `$<`, and the backslash of a Windows path.
_LITERAL = re.compile(rf"{_PLACEHOLDER.pattern}|\$[<|]|\\\w")
_CONTINUATION = re.compile(r"\\[ \t]*\r?\n")
_CLOSERS = {"(": ")", "{": "}"}
_SHELLS = re.compile(r"(.*/)?((ba|z|da)?sh|ssh|RUN|sbatch)")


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
        found = REFERENCE.fullmatch(self.text)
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
class Command:
    words: list[Word] = field(default_factory=list)
    is_redirected: bool = False
    # For a line of a here-document that is only text: the command that it is fed to.
    reader: "Command | None" = None


class Lexer:
    def __init__(self, view: str, span: Span | None = None) -> None:
        self._view = view
        self._position, self._end = span or (0, len(view))
        self._heredocs: list[tuple[str, Command]] = []

    def commands(self) -> Iterator[Command]:
        command, is_target = Command(), False
        while self._match(_GAP) and self._position < self._end:
            character = self._view[self._position]
            if character == "#":
                self._position = self._find("\n\0", self._position) or self._end
            elif heredoc := self._match(_HEREDOC):
                self._heredocs.append((heredoc["end"], command))
            elif not self._peek(_PLACEHOLDER) and self._match(_REDIRECTION):
                command.is_redirected = is_target = True
            elif character in "\n\0;&|()":
                self._position += 1
                command.is_redirected |= character == "|"
                if command.words:
                    yield command
                command, is_target = Command(), False
                if character == "\n":
                    yield from self._heredoc_commands()
            else:
                word = self._word()
                command.words += [] if is_target else [word]
                is_target = False
        if command.words:
            yield command

    def _peek(self, pattern: re.Pattern[str]) -> re.Match[str] | None:
        return pattern.match(self._view, self._position, self._end)

    def _match(self, pattern: re.Pattern[str]) -> re.Match[str] | None:
        if found := self._peek(pattern):
            self._position = found.end()
        return found

    def _find(self, characters: str, start: int) -> int | None:
        found = re.compile(f"[{characters}]").search(self._view, start, self._end)
        return found.start() if found else None

    def _heredoc_commands(self) -> Iterator[Command]:
        """Yield a here-document's lines: as commands if it is a script, else as text."""
        for delimiter, reader in self._heredocs:
            closing = re.compile(rf"^[ \t]*{delimiter}\r?$|\0", re.MULTILINE)
            if found := closing.search(self._view, self._position, self._end):
                is_script = self._view[self._position : found.start()].lstrip().startswith("#!")
                is_script |= any(_SHELLS.fullmatch(word.text) for word in reader.words)
                for line in Lexer(self._view, (self._position, found.start())).commands():
                    yield line if is_script else Command(line.words, reader=reader)
                after = found.end() if found[0] == BARRIER else next_line(self._view, found.end())
                self._position = min(after, self._end)
        self._heredocs.clear()

    def _word(self) -> Word:
        word, view = Word(self._position, self._position, ""), self._view
        while self._position < self._end:
            start = self._position
            character = view[start]
            if continuation := self._peek(_CONTINUATION):
                # `--fp16\` at a line's end is a whole word, unless the next line goes straight on.
                if view[continuation.end() : continuation.end() + 1] in " \t\r\n\0":
                    break
                self._position = continuation.end()
            elif literal := self._match(_LITERAL):
                word.text += literal[0]
            elif character == "\\":
                word.text += view[start + 1 : min(start + 2, self._end)]
                self._position = min(start + 2, self._end)
            elif (close := self._closing(start, word)) is not None:
                self._enclosed(word, start, close)
            elif character in " \t\r\n\0;&|()>" or (character == "<" and word.text):
                break
            else:
                word.text += character
                self._position += 1
        word.end = self._position
        is_quote_open = not word.quoted and view.count('\\"', *word.span) % 2
        word.is_whole = not is_quote_open
        return word

    def _closing(self, start: int, word: Word) -> int | None:
        """Return where the quote or bracket that opens at `start` closes."""
        opener = self._view[start]
        if opener in _CLOSERS:
            is_array = opener == "(" and re.fullmatch(r"\w+\+?=", word.text)
            if not (is_array or word.text.endswith("$")):
                return None
        return self._close_of(start) if opener in "'\"`({" else None

    def _close_of(self, start: int) -> int | None:
        view, opener = self._view, self._view[start]
        closer = _CLOSERS.get(opener, opener)
        has_escapes = opener != "'" or view[start - 1 : start] == "$"
        position = start + 1
        while position < self._end and view[position] != BARRIER:
            character = view[position]
            if character == closer:
                return position
            is_substitution = character in _CLOSERS and view[position - 1] == "$"
            is_nested = opener in _CLOSERS and character in f"'\"{opener}"
            is_comment = character == "#" and view[position - 1].isspace()
            if is_comment and opener == "(" and "\n" in view[start:position]:
                position = self._find("\n\0", position) or self._end
                continue
            if has_escapes and character == "\\":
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


def commands_in(view: str, word: Word, span: Span) -> list[Command]:
    """Return the commands in a part of a word, such as the string after `bash -c`."""
    commands = list(Lexer(view, span).commands())
    if span in word.substituted:
        return commands
    # In `a"b"`, the quoted part carries on a word. In `a=b` and `a="b"` it starts one.
    is_glued = span[0] - 1 > word.start and not re.search(r"=.?$|\$.$", view[word.start : span[0]])
    for inner in (each for command in commands for each in command.words):
        is_cut = (inner.end == span[1] < word.end - 1) or (inner.start == span[0] and is_glued)
        inner.is_whole &= not is_cut
    return commands
