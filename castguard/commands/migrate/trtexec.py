"""Migrate the trtexec commands of one file."""

import re
from collections.abc import Callable
from itertools import pairwise
from pathlib import PurePath

from castguard.commands.migrate import advice, edits, spellings
from castguard.commands.migrate.edits import Edit, Span, UnsafeError
from castguard.commands.migrate.findings import UNKNOWN_CACHE, Build, Findings, Request, pins_of
from castguard.commands.migrate.shell import Assignment, Script, Word, may_run_trtexec
from castguard.commands.migrate.spellings import REMOVED_FLAG, REMOVED_FLAGS, STRONG_FLAG
from castguard.commands.migrate.versions import Goal, older_shell_arms
from castguard.commands.migrate.views import make_view

_BUILD_FLAGS = ("--onnx", "--saveEngine", *REMOVED_FLAGS)
_COMPUTED_FLAG = re.compile(r"--([$%]|\{\{|(fp|bf|int)[$%{])")
_OUTSIDE_VALUE = re.compile(r"[$%@].*")
_DLA = re.compile(r"--(useDLACore=(?!-1$)|buildDLAStandalone=|layerDeviceTypes=.*DLA)")
_VARIABLE = re.compile(r"[$%]")
_FUNCTION = re.compile(r"(?<![\w-])([\w-]+) *\(\)|\bfunction +([\w-]+)")
# A variable or key that is named after trtexec, and a script that is.
_NAMED_SETTING = re.compile(r"""(?i)trt_?exec[\w.-]*["']?[ \t]*([:+?]?=|:)""")
_SECTION = re.compile(r"(?im)^[ \t-]*\w*trt_?exec\w*:[ \t\r]*$")
_NAMED_SCRIPT = re.compile(r"(?i).*trt_?exec[\w-]*\.(sh|bash|bat|cmd|ps1)")
_COMPUTED_NAME = re.compile(r"\$[({](!|\{|[\w.-]*\$)")
_READ_NAME, _SET_NAME = re.compile(r"[$%][{(]?(\w+)"), re.compile(r"(\w+)\s*[:+]?=")
# The commands that can run a shell function.
_RUNNERS = re.compile(r"time|eval|parallel|xargs|\w*retry\w*")
_NEXT_KEY = re.compile(r"""(^|,)[ \t]*["']?(args|command)["']? *:""", re.MULTILINE)
_REDIRECTS = re.compile(r"[<>]")
_CASE_LABEL = re.compile(r"[\w|=* -]*\)")


def migrate_commands(text: str, view_of: Callable[[str], str], goal: Goal) -> Findings:
    whole = view = view_of(text)
    is_make = view_of is make_view
    for start, end in older_shell_arms(whole, goal.version):
        view = view[:start] + re.sub(r"[^\n\0]", " ", view[start:end]) + view[end:]
    guarded = [flag for flag in REMOVED_FLAG.finditer(whole) if view[flag.start()] == " "]
    script = Script(view, is_make)
    # The strong flag would clash with an older arm's flags, and TensorRT 11 does without it.
    findings = _Migration(text, script, goal).run(goal.has_weak_typing or not guarded)
    if guarded and not any(spellings.CONVERTER.search(_joined(row)) for row in script.commands):
        _Migration(text, Script(whole, is_make), goal).note_guarded(guarded, findings)
    try:
        view_of(edits.applied(text, findings.edits))
    except UnsafeError as error:
        raise UnsafeError("its rewrite would not parse", findings.edits[0].start) from error
    return findings


class _Migration:
    def __init__(self, text: str, script: Script, goal: Goal) -> None:
        self._text, self._script, self._goal = text, script, goal
        self._findings = Findings()
        self._edits = self._findings.edits
        self._functions = {found[1] or found[2] for found in _FUNCTION.finditer(script.view)}
        self._stray = _flagged(*filter(self._is_stray, script.others))
        # The commands that may be rewritten. The variables of a skipped one are not edited either.
        self._open = script.invocations

    def run(self, adds_strong_flag: bool) -> Findings:
        while skipped := [words for words in self._open if self._must_skip(words)]:
            self._open = [words for words in self._open if words not in skipped]
        for words in self._script.invocations:
            if build := self._build_of(words):
                self._findings.add_build(build)
        for words in self._open:
            self._rewrite(words, adds_strong_flag)
        self._note_unreached()
        return self._findings

    def note_guarded(self, flags: list[re.Match[str]], findings: Findings) -> None:
        """Add to `findings` the precision flags, among these, that reach a trtexec command."""
        for words in self._script.invocations:
            arguments = self._script.expanded(words)
            may_get_any = bool(self._outside_words(arguments))
            for flag in (each for each in flags if each[0] in spellings.PRECISION_FLAGS):
                is_given = may_get_any or any(a.start <= flag.start() < a.end for a in arguments)
                if is_given and (build := self._build_of(words)):
                    asked = map(Request, spellings.PRECISION_FLAGS[flag[0]])
                    build.requests = build.requests or list(asked)
                    findings.note_guarded(flag.start(), build)

    def _is_dla(self, arguments: list[Word]) -> bool:
        return any(_DLA.match(f"{a.flag}={self._script.literal(a.value)}") for a in arguments)

    def _must_skip(self, words: list[Word]) -> bool:
        """Whether to leave a command alone, since a precision flag might remain in it."""
        arguments = self._script.expanded(words)
        if self._goal.keeps_dla and self._is_dla(arguments):
            if not _loads_engine(arguments):
                self._findings.note(words[0].start, advice.DLA_PROBLEM, advice.DLA)
            return True
        obstacles = [*filter(self._is_obstacle, arguments[1:]), *self._hidden_flags(arguments)]
        for word in obstacles:
            problem = "can give trtexec a precision flag, so its command is left alone"
            self._findings.note(word.start, f"`{word.text}` {problem}", advice.TRTEXEC)
        return bool(obstacles)

    def _is_obstacle(self, word: Word) -> bool:
        loses_types = not self._goal.has_weak_typing
        if word.flag in REMOVED_FLAGS or (loses_types and self._types(word)):
            return not word.is_whole or not self._may_edit(word.home)
        if word.flag in spellings.FORMAT_FLAGS and loses_types:
            # The type can be in a variable.
            is_computed = _VARIABLE.search(word.value) is not None
            return is_computed and ":" in self._script.literal(word.value)
        return bool(REMOVED_FLAG.search(word.text) or _COMPUTED_FLAG.match(word.text))

    def _types(self, word: Word) -> dict[Span, str]:
        """Return the types in an I/O format flag, by where each stands with its colon."""
        found = spellings.FORMAT_TYPE.finditer(self._text, *word.span)
        return {each.span(): each[1] for each in found if word.flag in spellings.FORMAT_FLAGS}

    def _outside_words(self, arguments: list[Word]) -> list[Word]:
        """Return words such as "$@", whose values the file does not give."""
        unset = (word for word in arguments[1:] if word.variable not in self._script.assignments)
        others = (word for word in unset if "trtexec" not in word.text.lower())
        return [word for word in others if _OUTSIDE_VALUE.fullmatch(word.text)]

    def _hidden_flags(self, arguments: list[Word]) -> list[Word]:
        """Return the flags that may reach a command other than as words of its own variables."""
        script, (program, *given) = self._script, arguments
        outside = _joined(self._outside_words(arguments))
        names = re.findall(r"[\w-]+", outside)
        # A variable that is only part of a word, as in `--onnx=$JOB` or `${TABLE[$key]}`.
        rows = [script.values(*_READ_NAME.findall(w.text)) for w in given if not w.variable]
        # A variable that another command sets, as in `: ${F:=--fp16}` or PowerShell's `$f = ...`.
        variables = {*names, *(word.variable for word in given)}
        rows += [row for row in script.others if variables & {*_SET_NAME.findall(_joined(row))}]
        if "ENTRYPOINT" in script.view[: program.start]:
            rows += [row for row in script.others if row[0].text == "CMD"]
        # Without arguments, they are elsewhere, as when YAML has `args` above `command`.
        if outside or not given:
            rows += [self._stray, script.tables, script.values(*names)]
        if self._functions.intersection(names):
            rows.append(script.printed)
        if _COMPUTED_NAME.search(outside):
            rows.append(script.unread())
        return _flagged(*rows)

    def _is_stray(self, command: list[Word]) -> bool:
        """Whether a command hands its words to the script's own functions, or is only flags."""
        first = command[0]
        if _RUNNERS.fullmatch(first.text):
            return not self._functions.isdisjoint(word.text for word in command)
        if first.text.startswith("-"):
            return not _CASE_LABEL.match(self._script.view, first.end)
        # `set --` fills "$@", and make and batch files run their functions with `call`.
        return first.text in {*self._functions, "set", "call"}

    def _may_edit(self, home: Assignment | None, seen: frozenset[str] = frozenset()) -> bool:
        """Whether only commands being rewritten use a variable. True if there is no variable."""
        if home is None or home.name in seen:
            return True
        script, name = self._script, home.name
        # `${FLAG:+other}` and `${FLAG:-other}` test whether it is empty.
        is_tested = re.search(rf"\$\{{{re.escape(name)}:?[-+=?](?!\}})", script.view)
        if is_tested or not script.is_plain(name):
            return False
        uses = [
            word
            for words in self._open
            for word in words
            # An emptied "$FLAG" would still be an argument.
            if word is words[0] or not word.quoted or "[@]" in word.text
        ]
        for other in (each for assignments in script.assignments.values() for each in assignments):
            passed = [word for word in other.words if word.variable == name]
            uses += passed if passed and self._may_edit(other, seen | {name}) else []
        harmless = [word for word in uses if word.variable == name] + script.printed
        return all(any(w.start <= at < w.end for w in harmless) for at in script.reads(name))

    def _build_of(self, words: list[Word]) -> Build | None:
        arguments, literal = self._script.expanded(words), self._script.literal
        build = Build(words[0].start, uses_dla=self._is_dla(arguments))
        if (build.uses_dla and self._goal.keeps_dla) or _loads_engine(arguments):
            return None
        for word in arguments:
            flag, value = literal(word.flag), literal(word.value)
            # Each assignment to a variable may be the only one that runs.
            branches = frozenset([word.home] if word.home else [])
            if precisions := spellings.PRECISION_FLAGS.get(flag):
                build.requests += [Request(name, branches) for name in precisions]
            elif flag == "--onnx" and word.is_whole:
                build.model = value.strip('"')
            elif flag == "--calib":
                is_known = word.is_whole and not _VARIABLE.search(value)
                build.calibration_cache = value.strip("\"'") if is_known else UNKNOWN_CACHE
            elif flag in spellings.PIN_FLAGS and _VARIABLE.search(value):
                problem = f"the layers of {flag} are only known at run time"
                self._findings.note(word.start, problem, advice.EXCLUDE)
            elif flag in spellings.PIN_FLAGS:
                build.pins += pins_of(value)
            elif flag in spellings.SHAPE_FLAGS and spellings.SHAPES.fullmatch(value):
                build.shapes[flag] = value
        in_fp16 = {a.flag for a in arguments if {*self._types(a).values()} == {"fp16"}}
        build.has_fp16_io = in_fp16 == set(spellings.FORMAT_FLAGS)
        return build

    def _rewrite(self, words: list[Word], adds_strong_flag: bool) -> None:
        arguments, count = self._script.expanded(words), len(self._edits)
        for word in arguments if not self._goal.has_weak_typing else ():
            self._edits += [Edit(*span) for span in self._types(word)]
            self._retire(word)
        flags = {word.flag for word in arguments}
        is_build = not _loads_engine(arguments) and not flags.isdisjoint(_BUILD_FLAGS)
        gone = _removed(words)
        if is_build and STRONG_FLAG not in flags and adds_strong_flag:
            gone = self._add_strong_flag(words, gone)
        homes = {word.home for word in arguments if word.home}
        gone += [word for home in homes for word in _removed(home.words)]
        for row in [words, *(home.words for home in homes)]:
            for part in self._lists(row):
                self._delete(part, [word.span for word in gone])
        if len(self._edits) <= count:
            return
        for word in arguments:
            if types := {*self._types(word).values()} - {"fp32"}:
                problem = f"{word.flag} asked for {' and '.join(sorted(types))}"
                self._findings.note(word.start, problem, advice.IO_TYPE)
        for word in self._outside_words(arguments):
            problem = f"`{word.text}` is set outside this file"
            self._findings.note(word.start, problem, "Check that it has no precision flag.")

    def _retire(self, word: Word) -> None:
        flag, start = word.flag, self._text.find(word.flag, *word.span)
        if flag == "--weightless" and start >= 0 and self._may_edit(word.home):
            self._edits.append(Edit(start, start + len(flag), "--stripWeights"))
        elif flag in advice.RETIRED_FLAGS:
            self._findings.note(word.start, f"trtexec 11 has no {flag}", advice.RETIRED_FLAGS[flag])

    def _add_strong_flag(self, words: list[Word], gone: list[Word]) -> list[Word]:
        """Add --stronglyTyped, if possible in place of one of `gone`. Return the rest of those."""
        expanded = self._script.expanded
        models = [word for word in expanded(words) if word.flag == "--onnx"]
        # After `bash -c "$COMMAND"` the flag would not reach trtexec, so it goes in the variable.
        is_stored = any(a.home and a.flag.startswith("--") for a in expanded(words[:1]))
        if is_stored and models and all(a.home and self._may_edit(a.home) for a in models):
            places = [(a, a.home.words) for a in models if a.home]
        elif gone:
            self._edits.append(self._respelled(gone[-1], words))
            return gone[:-1]
        else:
            direct = [a for a in models if a.home is None and a.value and a.is_whole]
            places = [(direct[0] if direct else words[0], words)]
        for word, row in places:
            added = self._separator(word, row) + self._respelled(word, row).text
            self._edits.append(Edit(word.end, word.end, added))
        return gone

    def _lists(self, words: list[Word]) -> list[list[Word]]:
        """Split a command's words at each redirection or YAML key, which no edit may span."""
        lists = [words[:1]]
        for previous, word in pairwise(words):
            gap = previous.end, word.start
            if _NEXT_KEY.search(self._text, *gap) or _REDIRECTS.search(self._script.view, *gap):
                lists.append([])
            lists[-1].append(word)
        return lists

    def _separator(self, word: Word, row: list[Word]) -> str:
        """Return what separates a word from the next: a space, or a YAML or JSON list's syntax."""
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
        """Return an edit that replaces a word by --stronglyTyped, quoted alike in a list."""
        first = self._text[word.start]
        quote = first if first in "'\"" and self._separator(word, row) != " " else ""
        return Edit(*word.span, f"{quote}{STRONG_FLAG}{quote}")

    def _delete(self, words: list[Word], gone: list[Span]) -> None:
        spans = [word.span for word in words]
        while spans and spans[-1] in gone:
            spans.pop()
        self._edits += edits.without_items(self._text, spans, gone)
        if len(spans) == len(words):
            return
        # The last words take with them the continuation, or comma, that led to them.
        start, end = spans[-1][1] if spans else words[0].start, words[-1].end
        before = edits.before_on_line(self._text, start)
        if not spans and before.rstrip().endswith("="):
            start -= len(before) - len(before.rstrip())
        between = self._text[start:end]
        is_emptied_list = not spans and before.strip() == "-"
        if not (is_emptied_list or re.search(r"\s#", between)):
            self._edits.append(Edit(start, end))
        elif re.search(r"\\\s*\n", between):
            raise UnsafeError("a comment stands before the last flag of a command", end)
        else:
            self._edits += edits.without_items(self._text, [w.span for w in words], gone)

    def _note_unreached(self) -> None:
        """List the flags that are stored, written out, or handed on, and seem to be trtexec's."""
        script, neighbours = self._script, self._goal.trtexec_neighbours
        stored = [each.words for assignments in script.assignments.values() for each in assignments]
        texts = [script.written, *stored, *filter(may_run_trtexec, script.commands)]
        commands = (row for row in texts if spellings.SIGN_OF_TRTEXEC.search(_joined(row)))
        rows = [[word for word in row if not word.substituted] for row in commands]
        rows += [row for row in script.commands if any(map(self._is_runner, row[:2]))]
        rows.append(list(filter(self._is_named_setting, _flagged(*stored, self._stray))))
        if neighbours or (not script.invocations and _SECTION.search(self._text)):
            rows += [script.unread(), self._stray]
        reached = {word.start for words in script.invocations for word in script.expanded(words)}
        for word in _flagged(*rows):
            if word.start not in reached:
                self._findings.note(word.start, "this may be passed to trtexec", advice.TRTEXEC)

    def _is_runner(self, word: Word) -> bool:
        """Whether a word names another script that runs trtexec."""
        is_neighbour = PurePath(word.text).stem in self._goal.trtexec_neighbours
        return is_neighbour or bool(_NAMED_SCRIPT.fullmatch(word.text))

    def _is_named_setting(self, word: Word) -> bool:
        before = edits.before_on_line(self._text, word.start)
        return bool(spellings.OWN_FLAG.search(word.text) or _NAMED_SETTING.search(before))


def _joined(words: list[Word]) -> str:
    return " ".join(word.text for word in words)


def _flagged(*rows: list[Word]) -> list[Word]:
    """Return the words that contain a removed flag."""
    return [word for row in rows for word in row if REMOVED_FLAG.search(word.text)]


def _loads_engine(arguments: list[Word]) -> bool:
    return any(word.flag == "--loadEngine" for word in arguments)


def _removed(words: list[Word]) -> list[Word]:
    """Return the removed flags, and the values that follow them as words of their own."""
    following = (word for flag, word in pairwise(words) if flag.text in spellings.VALUE_FLAGS)
    values = [word for word in following if not word.text.startswith("-")]
    return [word for word in words if word.flag in REMOVED_FLAGS or word in values]
