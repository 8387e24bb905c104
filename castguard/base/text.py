"""Format names and figures for messages and reports. None becomes the empty string."""

import decimal
import math
import shlex
import subprocess
import sys
from collections.abc import Iterable
from pathlib import Path

_TYPE_LIMITS = (127, -128, 255, 32767, -32768, 65504, -65504, 65535, 2**31 - 1, -(2**31), 2**32 - 1)


def listed(names: Iterable[str], most: int = 6) -> str:
    """Return the names quoted for a message, cut off after `most`."""
    every = list(names)
    rest = f" and {len(every) - most} more" if len(every) > most else ""
    return ", ".join(repr(name) for name in every[:most]) + rest


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def joined(items: Iterable[str]) -> str:
    """Return the items as in "a, b and c"."""
    *others, last = list(items) or [""]
    return f"{', '.join(others)} and {last}" if others else last


def where(backend: str) -> str:
    """Return where a result comes from, as in "in simulation" or "on tensorrt"."""
    return "in simulation" if backend == "simulate" else f"on {backend}"


def one_line(error: BaseException | str, most: int = 600) -> str:
    """Return an error or a text on one line, cut off after `most` characters."""
    text = " ".join(str(error).split()) or type(error).__name__
    return text if len(text) <= most else f"{text[:most]}..."


def printable(text: str) -> str:
    """Escape the characters that do not print, such as a terminal's control codes in a name."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


def printable_lines(text: str) -> str:
    return "\n".join(map(printable, text.splitlines()))


def command_line(words: Iterable[str]) -> str:
    """Return the words quoted for this system's shell."""
    return subprocess.list2cmdline(words) if sys.platform == "win32" else shlex.join(words)


def path_argument(path: Path) -> str:
    """Return the path as a command's argument, which no parser takes for a flag."""
    return f"./{path}" if str(path).startswith("-") else str(path)


def shown(path: Path) -> str:
    """Return an absolute path as an argument, from the working folder if it lies under that."""
    return path_argument(path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path)


def number(value: float | None) -> str:
    if value is None:
        return ""
    return str(value) if isinstance(value, int) else f"{value:.6g}"


def rounded(value: float, mode: str = decimal.ROUND_HALF_EVEN) -> float:
    """Round a value of the user's data to two digits, so that no report gives a sample away.

    A whole number below 100 gets one. It never passes a type's limit,
    so 255 does not seem to overflow a byte.
    """
    if not math.isfinite(value):
        return value
    digits = 1 if value % 1 == 0 and abs(value) < 100 else 2
    result = type(value)(decimal.Context(digits, mode).create_decimal(str(value)))
    passed = (each for each in _TYPE_LIMITS if abs(value) <= abs(each) < abs(result))
    return type(value)(next((each for each in passed if each * value > 0), result))


def outward(low: float, high: float) -> tuple[float, float]:
    """Return the `rounded` ends of a range that contains this one."""
    return rounded(low, decimal.ROUND_FLOOR), rounded(high, decimal.ROUND_CEILING)


def range_text(low: float, high: float) -> str:
    return interval(outward(low, high))


def peak_text(magnitude: float) -> str:
    return number(rounded(magnitude, decimal.ROUND_UP))


def error_text(error: float | None) -> str:
    if error is None:
        return ""
    return "mismatch" if math.isinf(error) else f"{error:.1e}" if error else "0"


def size_text(size: int | None) -> str:
    if size is None:
        return ""
    return f"{size / 1e6:.1f} MB" if size >= 1e6 else f"{size / 1e3:.1f} kB"


def latency_text(milliseconds: float | None) -> str:
    if milliseconds is None:
        return ""
    return f"{milliseconds:.3g} ms" if milliseconds < 100 else f"{milliseconds:.0f} ms"


def percent(share: float | None) -> str:
    """Format a share from 0 to 1 as a percentage, rounded down so that 100% means all."""
    if share is None:
        return ""
    return "<0.1%" if 0 < share < 0.001 else f"{math.floor(share * 1000 + 1e-9) / 10:g}%"


def interval(ends: tuple[float, float] | None) -> str:
    return "" if ends is None else " to ".join(map(number, ends))


def fine_error_text(error: float | None) -> str:
    """Format an error with one digit more than `error_text`, to tell close ones apart."""
    return f"{error:.2e}" if error and math.isfinite(error) else error_text(error)


def hash_text(digest: str) -> str:
    return digest[:12]
