"""The error with which a command stops."""


class CommandError(Exception):
    """Its message says what failed, on which input, and what to try. The command exits with status 2."""
