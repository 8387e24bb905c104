"""How figures are written in the reports. A figure that is missing is empty."""

import math

from castguard.report import wording


def percent(share: float | None) -> str:
    if share is None:
        return ""
    # Rounded down, so that 100% means all.
    return "<0.1%" if 0 < share < 0.001 else f"{math.floor(share * 1000 + 1e-9) / 10:g}%"


def interval(ends: tuple[float, float] | None) -> str:
    return "" if ends is None else " to ".join(map(wording.number, ends))


def fine_error_text(error: float | None) -> str:
    """With one digit more than usual, for errors that are to be told apart."""
    return f"{error:.2e}" if error and math.isfinite(error) else wording.error_text(error)


def hash_text(digest: str) -> str:
    return digest[:12]
