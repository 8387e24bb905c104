"""Turn the budget's flags into criteria."""

import argparse
from collections.abc import Callable, Iterator
from typing import Any

from castguard.base.declare import flag_of
from castguard.base.errors import InputError
from castguard.base.user_code import load_function
from castguard.verify.criteria import Cosine, Criterion, Custom, MaxError, Tolerance, TopK


def criteria_from(arguments: argparse.Namespace) -> Iterator[Criterion]:
    def given(option: str, parse: Callable[[str], Any], example: str) -> dict[str | None, Any]:
        values = {}
        for text in getattr(arguments, option):
            output, _, value = text.rpartition("=")
            try:
                values[output or None] = parse(value)
            except ValueError as error:
                raise InputError(
                    f"{flag_of(option)} cannot be {text!r}",
                    f"Write it like {example} or logits={example}.",
                ) from error
        return values

    for output, limit in given("max_error", float, "1e-2").items():
        yield MaxError(limit, output=output)
    rtols, atols = given("rtol", float, "1e-2"), given("atol", float, "1e-3")
    for output in rtols | atols:
        rtol, atol = (each.get(output, each.get(None, 0.0)) for each in (rtols, atols))
        yield Tolerance(rtol, atol, output=output)
    for output, minimum in given("min_cosine", float, "0.999").items():
        yield Cosine(minimum, output=output)
    for output, (k, share) in given("top_k", _k_and_share, "5:0.99").items():
        yield TopK(k, share, output=output)
    for output, function in given("criterion", load_function, "checks.py:is_close").items():
        yield Custom(function, output=output)


def _k_and_share(text: str) -> tuple[int, float]:
    k, _, share = text.partition(":")
    return int(k), float(share or 1)
