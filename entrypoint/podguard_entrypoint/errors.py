"""Exceptions for input that cannot be analysed. An incompatible GPU is a finding, not an error."""


class PodguardError(Exception):
    """An error whose message is fit to show to the user as it is."""

    exit_code = 1


class UsageError(PodguardError, ValueError):
    """The user's arguments or files are wrong. Nothing was changed or rented."""

    exit_code = 2


class UnreadableBinaryError(PodguardError):
    """A binary is truncated, corrupt or beyond the reader's limits."""

    exit_code = 2
