"""The error with which a command stops."""


class CommandError(Exception):
    """Says what failed, on which input, and what to try. The exit status is 2."""
