"""Every error that Tensorway raises."""

from collections.abc import Iterable


class TensorwayError(Exception):
    """The base of them all, and a failure while running."""


class InputError(TensorwayError):
    """Bad input, or a copy that cannot be planned. No byte has moved."""


class WaitTimeoutError(TensorwayError, TimeoutError):
    """A wait reached its deadline. What it waited for goes on."""


class CancelledError(TensorwayError):
    """The transfer was cancelled."""


class LinkError(TensorwayError):
    """The data connection to `node` could not be made, or broke."""

    def __init__(self, message: str, node: str = "") -> None:
        super().__init__(message)
        self.node = node


def listed(items: Iterable[object], most: int = 8) -> str:
    """Items for a message: quoted if they are text, and cut off after `most`."""
    every = list(items)
    shown = ", ".join(repr(item) for item in every[:most])
    return shown if len(every) <= most else f"{shown} and {len(every) - most} more"
