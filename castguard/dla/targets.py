"""What each DLA target allows."""

from castguard.options import Options


def check_target(options: Options) -> None:
    """Refuse options that the target cannot honour."""
