"""Turn the budget's flags into criteria."""

import argparse
import importlib
import runpy
from collections.abc import Callable, Iterator
from typing import Any

from castguard.errors import InputError, one_line
from castguard.judge.criteria import Cosine, Criterion, Custom, MaxError, Tolerance, TopK
from castguard.options import flag_of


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


def load_function(text: str) -> Any:
    place, name = text.rsplit(":", 1)
    try:
        is_file = place.endswith(".py")
        return (runpy.run_path(place) if is_file else vars(importlib.import_module(place)))[name]
    except Exception as error:  # The user's module may raise anything.
        cause = f"--criterion {text} does not load: {type(error).__name__}: {one_line(error)}"
        raise InputError(
            cause, "Name a function in a .py file or in an importable module."
        ) from error
