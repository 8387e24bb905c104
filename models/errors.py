"""The failure that the command line reports in one line."""


class ZooError(Exception):
    """A model could not be built. The message says why and what to do next."""
