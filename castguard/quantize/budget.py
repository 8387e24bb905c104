"""The error that a run may have when the user sets no budget."""

from castguard.options import DEFAULT_MAX_ERROR, Options


def default_max_error(options: Options) -> float:
    return DEFAULT_MAX_ERROR[options.precision]
