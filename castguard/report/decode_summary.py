"""The summary's lines about a decoder."""

from collections.abc import Iterator, Sequence

from castguard.base.formats.report import Check


def decode_lines(checks: Sequence[Check], advice: str | None = None) -> Iterator[tuple[str, str]]:
    """Each line's label and text."""
    for check in checks:
        if (row := check.decode) is not None:
            text = "Identical tokens over a greedy decode"
            if row.first_difference is not None:
                text = (
                    f"A greedy decode parts from FP32's at step {row.first_difference}, "
                    f"where the two tokens' logits were {row.lead:.2g} apart"
                )
            count = f"{row.agreeing} of {row.tokens} agree on {check.backend}"
            yield "Decode", f"{text}: {count}; the cache reached {row.longest_cache} tokens"
    if advice:
        yield "Caches", advice
