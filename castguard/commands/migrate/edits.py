"""Changes to a file as replaced spans, so that all other text stays as it was."""

import itertools
import re
from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple

Span = tuple[int, int]

_BEFORE_ITEM = re.compile(r"[ \t>]*(- +)?")
_AFTER_ITEM = re.compile(r"[ \t]*[,;]?[ \t]*([\\^`]|#.*|//.*[^\\]|/\*((?!\*/).)*\*/)?[ \t]*")
_SEPARATOR = re.compile(r"[ \t]*[,;]?[ \t]*")


class Edit(NamedTuple):
    start: int
    end: int
    text: str = ""


class UnsafeError(Exception):
    """A file cannot be understood, or cannot be rewritten safely, and so is left alone."""

    def __init__(self, problem: str, offset: int = 0) -> None:
        super().__init__(problem)
        self.offset = offset


def settled(edits: Iterable[Edit]) -> list[Edit]:
    """Return the edits sorted and disjoint. One inside another is dropped, and deletions merge."""
    result: list[Edit] = []
    for edit in sorted(set(edits), key=lambda e: (e.start, e.start < e.end, -e.end, e.text)):
        if not result or edit.start >= result[-1].end:
            result.append(edit)
        elif edit.end > result[-1].end:
            if edit.text:
                raise UnsafeError("two rewrites overlap here", edit.start)
            result[-1] = result[-1]._replace(end=edit.end)
    return result


def applied(text: str, edits: Iterable[Edit], span: Span | None = None) -> str:
    """Return the text, or one span of it, with the edits that lie inside it applied."""
    position, end = span or (0, len(text))
    parts = []
    for edit in settled(e for e in edits if position <= e.start and e.end <= end):
        parts += [text[position : edit.start], edit.text]
        position = edit.end
    return "".join([*parts, text[position:end]])


def moved(offset: int, edits: Iterable[Edit]) -> int:
    """Map an offset in the old text to the new one. The edits must be sorted and disjoint."""
    shift = 0
    for edit in edits:
        if edit.end > offset:
            return min(offset, edit.start) + shift
        shift += len(edit.text) - (edit.end - edit.start)
    return offset + shift


def moved_back(offset: int, edits: Iterable[Edit]) -> int:
    """Map an offset in the new text to the old one."""
    for start, end, text in settled(edits):
        if offset < start + len(text):
            return min(offset, start)
        offset += end - start - len(text)
    return offset


def blanked(text: str, pattern: str, fill: str = " ") -> str:
    """Return the text with `fill` over each match, so that offsets and line ends stay."""
    return re.sub(pattern, lambda found: re.sub(r"[^\r\n]", fill, found[0]), text, flags=re.M)


def line_number(text: str, offset: int) -> int:
    return text.count("\n", 0, offset) + 1


def line_start(text: str, offset: int) -> int:
    return text.rfind("\n", 0, offset) + 1


def next_line(text: str, offset: int) -> int:
    return text.find("\n", offset) + 1 or len(text)


def before_on_line(text: str, offset: int) -> str:
    return text[line_start(text, offset) : offset]


def after_on_line(text: str, offset: int) -> str:
    return text[offset : next_line(text, offset)].rstrip("\r\n")


def whole_lines(text: str, start: int, end: int) -> Edit | None:
    """Return an edit that deletes a span's lines, if they have no other code on them."""
    before, after = before_on_line(text, start), after_on_line(text, end)
    if _BEFORE_ITEM.fullmatch(before) and _AFTER_ITEM.fullmatch(after):
        return Edit(line_start(text, start), next_line(text, end))
    return None


def without_items(text: str, items: Sequence[Span], gone: Collection[Span]) -> list[Edit]:
    """Delete some of a row of statements, arguments or words, along with their separators."""

    def gap_before(index: int) -> str:
        # The ends of the row count as line ends.
        return text[items[index - 1][1] : items[index][0]] if 0 < index < len(items) else "\n"

    edits = []
    lines = list(itertools.accumulate("\n" in gap_before(i) for i in range(len(items))))
    runs = itertools.groupby(range(len(items)), lambda i: (items[i] in gone, lines[i]))
    for indices in (list(run) for (is_gone, _), run in runs if is_gone):
        first, last = indices[0], indices[-1]
        start, end = items[first][0], items[last][1]
        before, after = gap_before(first), gap_before(last + 1)
        if whole := whole_lines(text, start, end):
            edits.append(whole)
        elif "\n" not in after:
            edits.append(Edit(start, end + len(after)))
        elif "\n" not in before or before.strip() == ",":
            edits.append(Edit(start - len(before), end))
        elif after.strip() == ",":
            edits.append(Edit(start, end + len(after)))
        else:
            separator = _SEPARATOR.match(text, end)
            edits.append(Edit(start, separator.end() if separator else end))
    return edits
