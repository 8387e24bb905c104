"""Migrate the trtexec commands of one file."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise
from pathlib import PurePath

from castguard.commands.migrate import advice
from castguard.commands.migrate.edits import (
    Edit,
    UnsafeError,
    applied,
    before_on_line,
    without_items,
)
from castguard.commands.migrate.findings import Findings
from castguard.commands.migrate.goal import Goal
from castguard.commands.migrate.intent import Build, Request
from castguard.commands.migrate.script import Assignment, Script, may_run_trtexec
from castguard.commands.migrate.shell import Word
from castguard.commands.migrate.trtexec_flags import (
    FORMAT_FLAGS,
    FORMAT_TYPE,
    OWN_FLAG,
    PIN_FLAGS,
    PRECISION_FLAGS,
    REMOVED_FLAG,
    REMOVED_FLAGS,
    RETIRED_FLAGS,
    SHAPE_FLAGS,
    SHAPES,
    STRONG_FLAG,
    VALUE_FLAGS,
    asks_for_dla,
    pins_of,
)
from castguard.commands.migrate.version_guards import older_shell_arms
from castguard.commands.migrate.views import make_view

_BUILD_FLAGS = ("--onnx", "--saveEngine", *REMOVED_FLAGS)
_COMPUTED_FLAG = re.compile(r"--([$%]|\{\{|(fp|bf|int)[$%{])")
_OUTSIDE_VALUE = re.compile(r"[$%@].*")
_VARIABLE = re.compile(r"[$%]")
_FUNCTION = re.compile(r"(?<![\w-])([\w-]+) *\(\)|\bfunction +([\w-]+)")
_SIGN_OF_TRTEXEC = re.compile(r"(?i:trt_?exec)|^--saveEngine=")
# A variable or key that is named after trtexec, and a script that is.
_NAMED_SETTING = re.compile(r"""(?i)trt_?exec[\w.-]*["']?[ \t]*([:+?]?=|:)""")
_SECTION = re.compile(r"(?im)^[ \t-]*\w*trt_?exec\w*:[ \t\r]*$")
_NAMED_SCRIPT = re.compile(r"(?i).*trt_?exec[\w-]*\.(sh|bash|bat|cmd|ps1)")
_COMPUTED_NAME = re.compile(r"\$[({](!|[\w.-]*\$)")
# The commands that can run a shell function.
_RUNNERS = re.compile(r"time|eval|parallel|xargs|\w*retry\w*")
_NEXT_KEY = re.compile(r"""(^|,)[ \t]*["']?(args|command)["']? *:""", re.MULTILINE)
_REDIRECTS = re.compile(r"[<>]")
_MAY_BE_PASSED = "this may be passed to trtexec"
_CASE_LABEL = re.compile(r"[\w|=* -]*\)")


@dataclass
class _Argument:
    word: Word
    # The assignment that it stands in, if it comes through a variable.
    home: Assignment | None

    @property
    def flag(self) -> str:
        return self.word.text.partition("=")[0]

    @property
    def value(self) -> str:
        return self.word.text.partition("=")[2]


def migrate_commands(text: str, view_of: Callable[[str], str], goal: Goal) -> Findings:
    view, guards_flags = view_of(text), False
    for start, end in older_shell_arms(view, goal.version):
        guards_flags |= bool(REMOVED_FLAG.search(view, start, end))
        view = view[:start] + re.sub(r"[^\n\0]", " ", view[start:end]) + view[end:]
    # The strong flag would clash with an older arm's flags, and TensorRT 11 does without it.
    adds_strong_flag = goal.has_weak_typing or not guards_flags
    findings = _Migration(text, Script(view, view_of is make_view), goal, adds_strong_flag).run()
    try:
        view_of(applied(text, findings.edits))
    except UnsafeError as error:
        raise UnsafeError("its rewrite would not parse", findings.edits[0].start) from error
    return findings


class _Migration:
    def __init__(self, text: str, script: Script, goal: Goal, adds_strong_flag: bool) -> None:
        self._adds_strong_flag = adds_strong_flag
        self._text, self._script, self._goal = text, script, goal
        self._findings = Findings()
        self._invocations = list(script.invocations())
        # The commands that may be rewritten. One that is held back holds its variables back too.
        self._open = self._invocations

    def run(self) -> Findings:
        while held := [words for words in self._open if self._is_held_back(words)]:
            self._open = [words for words in self._open if words not in held]
        for words in self._invocations:
            self._record_intent(words)
        for words in self._open:
            self._rewrite(words)
        self._note_unreached()
        return self._findings

    def _arguments(self, words: list[Word]) -> list[_Argument]:
        return [_Argument(word, home) for word, home in self._script.expanded(words)]

    def _is_dla(self, words: list[Word]) -> bool:
        return any(
            asks_for_dla(a.flag, self._script.literal(a.value)) for a in self._arguments(words)
        )

    def _is_held_back(self, words: list[Word]) -> bool:
        """A command is migrated whole or not at all, as a precision flag conflicts with ours."""
        arguments = self._arguments(words)
        if self._goal.keeps_dla and self._is_dla(words):
            if not any(argument.flag == "--loadEngine" for argument in arguments):
                self._findings.note(words[0].start, advice.DLA_PROBLEM, advice.DLA)
            return True
        obstacles = [argument.word for argument in arguments[1:] if self._is_obstacle(argument)]
        parts = (
            word for argument in arguments[1:] for word in self._script.embedded(argument.word)
        )
        obstacles += [word for word in parts if REMOVED_FLAG.search(word.text)]
        obstacles += self._hidden_assignments(arguments)
        obstacles += self._default_arguments(words)
        if outside := self._outside_words(arguments):
            obstacles += self._stray_flags() + self._flags_behind(outside)
        elif len(arguments) == 1:
            # Its arguments are elsewhere, as when YAML has `args` above `command`.
            obstacles += self._stray_flags()
        for word in obstacles:
            problem = (
                f"`{word.text}` can give trtexec a precision flag, so its command is left alone"
            )
            self._findings.note(word.start, problem, advice.TRTEXEC)
        return bool(obstacles)

    def _is_obstacle(self, argument: _Argument) -> bool:
        word = argument.word
        loses_types = not self._goal.has_weak_typing
        if argument.flag in REMOVED_FLAGS or (loses_types and self._type_prefixes(argument)):
            return not word.is_whole or not (argument.home is None or self._may_edit(argument.home))
        if argument.flag in FORMAT_FLAGS and loses_types:
            # The type can be in a variable.
            is_computed = _VARIABLE.search(argument.value) is not None
            return is_computed and ":" in self._script.literal(argument.value)
        return bool(REMOVED_FLAG.search(word.text) or _COMPUTED_FLAG.match(word.text))

    def _type_prefixes(self, argument: _Argument) -> list[re.Match[str]]:
        if argument.flag not in FORMAT_FLAGS:
            return []
        return list(FORMAT_TYPE.finditer(self._text, *argument.word.span))

    def _outside_words(self, arguments: list[_Argument]) -> list[Word]:
        """Words such as "$@", whose values the file does not give."""
        return [
            argument.word
            for argument in arguments[1:]
            if _OUTSIDE_VALUE.fullmatch(argument.word.text)
            and "trtexec" not in argument.word.text.lower()
            and self._script.variable(argument.word) not in self._script.assignments
        ]

    def _hidden_assignments(self, arguments: list[_Argument]) -> list[Word]:
        """Flags given to a command's variables in other ways, such as `: ${FLAGS:=--fp16}`."""
        names = {self._script.variable(argument.word) for argument in arguments[1:]} - {None}
        if not names:
            return []
        setting = re.compile(rf"\b({'|'.join(re.escape(str(n)) for n in names)})\s*[:+]?=")
        return [
            word
            for words in self._script.commands
            if words[-1] not in (each[-1] for each in self._invocations)
            and setting.search(self._script.view, words[0].start, words[-1].end)
            for word in words
            if REMOVED_FLAG.search(word.text)
        ]

    def _default_arguments(self, words: list[Word]) -> list[Word]:
        """The flags in a Dockerfile's CMD, which is appended to its ENTRYPOINT."""
        commands = self._script.commands
        if not any(row[0].text == "ENTRYPOINT" and row[-1] is words[-1] for row in commands):
            return []
        rows = (row for row in commands if row[0].text == "CMD" and not may_run_trtexec(row))
        return [word for row in rows for word in row if REMOVED_FLAG.search(word.text)]

    def _flags_behind(self, outside: list[Word]) -> list[Word]:
        """The flags that reach a command in words such as `${TABLE[$key]}`, `$A$B` or `$(pick)`."""
        script = self._script
        names = {name for word in outside for name in re.findall(r"\w+", word.text)}
        rows = [each.words for name in sorted(names) for each in script.assignments.get(name, [])]
        rows += [] if names.isdisjoint(self._functions()) else [script.printed]
        rows += [script.unread()] if any(_COMPUTED_NAME.search(w.text) for w in outside) else []
        rows.append(script.tables)
        return [word for row in rows for word in row if REMOVED_FLAG.search(word.text)]

    def _functions(self) -> set[str]:
        return {found[1] or found[2] for found in _FUNCTION.finditer(self._script.view)}

    def _stray_flags(self) -> list[Word]:
        """Precision flags given to the script's own functions, or stored as plain values."""
        view = self._script.view
        # `set --` fills "$@", and make and batch files run their functions with `call`.
        own = self._functions()
        functions = own | {"set", "call"}
        return [
            word
            for first, *rest in self._script.commands
            if (first.text in functions and not (first.text == "call" and may_run_trtexec(rest)))
            or (_RUNNERS.fullmatch(first.text) and any(word.text in own for word in rest))
            or (first.text.startswith("-") and not _CASE_LABEL.match(view, first.end))
            for word in [first, *rest]
            if REMOVED_FLAG.search(word.text)
        ]

    def _may_edit(self, home: Assignment, seen: frozenset[str] = frozenset()) -> bool:
        """Whether a variable serves nothing but trtexec commands that are being rewritten."""
        script, name = self._script, home.name
        if name in seen:
            return True
        is_plain = all(each.is_private and each.is_one_value for each in script.assignments[name])
        if not is_plain or script.holds_other_programs(name):
            return False
        uses = [
            word
            for words in self._open
            for word in words
            # An emptied "$FLAG" would still be an argument.
            if word is words[0] or not word.quoted or "[@]" in word.text
        ]
        for other in (each for assignments in script.assignments.values() for each in assignments):
            passed = [word for word in other.words if script.variable(word) == name]
            uses += passed if passed and self._may_edit(other, seen | {name}) else []
        harmless = [word for word in uses if script.variable(word) == name] + script.printed
        spelling = re.escape(name)
        # `${FLAG:+other}` and `${FLAG:-other}` test whether it is empty.
        if re.search(rf"\$\{{{spelling}:?[-+=?](?!\}})", script.view):
            return False
        return all(
            any(word.start <= found.start() < word.end for word in harmless)
            for found in re.finditer(rf"[$%][{{(#]*{spelling}\b", script.view)
        )

    def _record_intent(self, words: list[Word]) -> None:
        arguments, literal = self._arguments(words), self._script.literal
        build = Build(words[0].start, uses_dla=self._is_dla(words))
        if (build.uses_dla and self._goal.keeps_dla) or any(
            a.flag == "--loadEngine" for a in arguments
        ):
            return
        for argument in arguments:
            flag, value = literal(argument.flag), literal(argument.value)
            # Each assignment to a variable may be the only one that runs.
            branches = frozenset([id(argument.home)] if argument.home else [])
            build.requests += [Request(name, branches) for name in PRECISION_FLAGS.get(flag, ())]
            if flag == "--onnx" and argument.word.is_whole:
                build.model = value.strip('"')
            elif flag in PIN_FLAGS and _VARIABLE.search(value):
                problem = f"the layers of {flag} are only known at run time"
                self._findings.note(argument.word.start, problem, advice.EXCLUDE)
            elif flag in PIN_FLAGS:
                build.pins += pins_of(value)
            elif flag in SHAPE_FLAGS and SHAPES.fullmatch(value):
                build.shapes[flag] = value
        in_fp16 = {a.flag for a in arguments if self._io_types(a) == {"fp16"}}
        build.has_fp16_io = in_fp16 == set(FORMAT_FLAGS)
        self._findings.add_build(build)

    def _io_types(self, argument: _Argument) -> set[str]:
        return {found[1] for found in self._type_prefixes(argument)}

    def _rewrite(self, words: list[Word]) -> None:
        arguments, edits = self._arguments(words), self._findings.edits
        count = len(edits)
        for argument in arguments if not self._goal.has_weak_typing else ():
            edits += [Edit(*found.span()) for found in self._type_prefixes(argument)]
            self._retire(argument)
        flags = {argument.flag for argument in arguments}
        is_build = "--loadEngine" not in flags and not flags.isdisjoint(_BUILD_FLAGS)
        gone = _removed(words)
        if is_build and STRONG_FLAG not in flags and self._adds_strong_flag:
            gone = self._add_strong_flag(words, arguments, gone)
        self._delete(words, gone)
        for home in {id(a.home): a.home for a in arguments if a.home}.values():
            self._delete(home.words, _removed(home.words))
        if len(edits) <= count:
            return
        for argument in arguments:
            if types := self._io_types(argument) - {"fp32"}:
                problem = f"{argument.flag} asked for {' and '.join(sorted(types))}"
                self._findings.note(argument.word.start, problem, advice.IO_TYPE)
        for word in self._outside_words(arguments):
            problem = f"`{word.text}` is set outside this file"
            self._findings.note(word.start, problem, "Check that it holds no precision flag.")

    def _retire(self, argument: _Argument) -> None:
        flag, word = argument.flag, argument.word
        if flag not in RETIRED_FLAGS:
            return
        successor, start = RETIRED_FLAGS[flag], self._text.find(flag, *word.span)
        if successor and start >= 0 and (argument.home is None or self._may_edit(argument.home)):
            self._findings.edits.append(Edit(start, start + len(flag), successor))
        else:
            self._findings.note(word.start, f"trtexec 11 has no {flag}", advice.retired(successor))

    def _add_strong_flag(
        self, words: list[Word], arguments: list[_Argument], gone: list[int]
    ) -> list[int]:
        """Returns the words that are still to be deleted."""
        models = [argument for argument in arguments if argument.flag == "--onnx"]
        # After `bash -c "$COMMAND"` the flag would not reach trtexec, so it goes in the variable.
        is_stored = any(a.home and a.flag.startswith("--") for a in self._arguments(words[:1]))
        if is_stored and models and all(a.home and self._may_edit(a.home) for a in models):
            places = [(a.word, a.home.words) for a in models if a.home]
        elif gone:
            self._findings.edits.append(self._respelled(words[gone[-1]], words))
            return gone[:-1]
        else:
            direct = [a.word for a in models if a.home is None and a.value and a.word.is_whole]
            places = [(direct[0] if direct else words[0], words)]
        for word, row in places:
            separator = self._separator(word, row)
            self._findings.edits.append(
                Edit(word.end, word.end, separator + self._respelled(word, row).text)
            )
        return gone

    def _lists(self, words: list[Word]) -> list[list[Word]]:
        """A command's words, parted at a redirection or a YAML key, which no edit may span."""
        lists = [words[:1]]
        for previous, word in pairwise(words):
            gap = previous.end, word.start
            if _NEXT_KEY.search(self._text, *gap) or _REDIRECTS.search(self._script.view, *gap):
                lists.append([])
            lists[-1].append(word)
        return lists

    def _separator(self, word: Word, row: list[Word]) -> str:
        """A space, unless the word is an item of a YAML or JSON list."""
        words = next(each for each in self._lists(row) if word in each)
        if len(words) > 1:
            gap = self._text[words[-2].end : words[-1].start]
        else:
            gap = self._text[max(word.start - 80, 0) : word.start] if len(row) > 1 else ""
        if item := re.search(r"\r?\n *- +\Z", gap):
            return item[0]
        is_flow = gap.lstrip().startswith(",") if len(words) > 1 else gap.rstrip().endswith("[")
        return ", " if is_flow else " "

    def _respelled(self, word: Word, row: list[Word]) -> Edit:
        """The strong flag in a word's place, quoted like it if the row is a list."""
        first = self._text[word.start]
        quote = first if first in "'\"" and self._separator(word, row) != " " else ""
        return Edit(*word.span, f"{quote}{STRONG_FLAG}{quote}")

    def _delete(self, words: list[Word], gone: list[int]) -> None:
        doomed = [words[index] for index in gone]
        for row in self._lists(words):
            self._delete_from(row, [index for index, word in enumerate(row) if word in doomed])

    def _delete_from(self, words: list[Word], gone: list[int]) -> None:
        spans = [word.span for word in words]
        while spans and len(spans) - 1 in gone:
            spans.pop()
        self._findings.edits += without_items(self._text, spans, gone)
        if len(spans) == len(words):
            return
        # The last words take with them the continuation, or comma, that led to them.
        start, end = spans[-1][1] if spans else words[0].start, words[-1].end
        before = before_on_line(self._text, start)
        if not spans and before.rstrip().endswith("="):
            start -= len(before) - len(before.rstrip())
        between = self._text[start:end]
        is_emptied_list = not spans and before.strip() == "-"
        if not (is_emptied_list or re.search(r"\s#", between)):
            self._findings.edits.append(Edit(start, end))
        elif re.search(r"\\\s*\n", between):
            raise UnsafeError("a comment stands before the last flag of a command", end)
        else:
            self._findings.edits += without_items(self._text, [w.span for w in words], gone)

    def _note_unreached(self) -> None:
        """Commands that are stored, written out, or handed to a program that may run them."""
        reached = {a.word.start for words in self._invocations for a in self._arguments(words)}
        rows = [self._script.written]
        rows += [row for row in self._script.commands if may_run_trtexec(row)]
        rows += [row for row in self._script.commands if _runs_named_script(row)]
        stored = (a.words for assignments in self._script.assignments.values() for a in assignments)
        rows += [row for row in stored if any("trtexec" in word.text.lower() for word in row)]
        for row in rows:
            flagged = [
                w
                for w in row
                if REMOVED_FLAG.search(w.text) and w.start not in reached and not w.substituted
            ]
            if flagged and any(_SIGN_OF_TRTEXEC.search(word.text) for word in row):
                problem = "this text holds a trtexec command with a precision flag"
                self._findings.note(flagged[0].start, problem, advice.TRTEXEC)
        self._note_settings(reached)
        neighbours = self._goal.trtexec_neighbours
        for row in self._script.commands:
            if any(PurePath(word.text).stem in neighbours for word in row[:2]):
                for word in (w for w in row if REMOVED_FLAG.search(w.text)):
                    self._findings.note(word.start, _MAY_BE_PASSED, advice.TRTEXEC)

    def _note_settings(self, reached: set[int]) -> None:
        """Flags that are kept for a command in another file, as their name or their file shows."""
        stored = [w for each in self._script.assignments.values() for a in each for w in a.words]
        stray = self._stray_flags()
        unused = self._script.unread() + stray
        is_for_trtexec = self._goal.trtexec_neighbours or (
            not self._invocations and _SECTION.search(self._text)
        )
        for word in stored + stray:
            is_open = word.start not in reached and REMOVED_FLAG.search(word.text)
            if is_open and (
                (is_for_trtexec and word in unused)
                or OWN_FLAG.search(word.text)
                or _NAMED_SETTING.search(before_on_line(self._text, word.start))
            ):
                self._findings.note(word.start, _MAY_BE_PASSED, advice.TRTEXEC)


def _runs_named_script(words: list[Word]) -> bool:
    return any(_NAMED_SCRIPT.fullmatch(word.text) for word in words[:2])


def _removed(words: list[Word]) -> list[int]:
    gone = []
    for index, word in enumerate(words):
        is_value = index and words[index - 1].text in VALUE_FLAGS and not word.text.startswith("-")
        if is_value or word.text.partition("=")[0] in REMOVED_FLAGS:
            gone.append(index)
    return gone
