"""The errors that Tensorway raises, and a helper for their messages."""

from collections.abc import Iterable


class TensorwayError(Exception):
    """The base class of Tensorway's errors. It is itself raised for a failure while running."""


class InputError(TensorwayError):
    """The input was bad, or the copy cannot be planned. No byte has moved."""


class WaitTimeoutError(TensorwayError, TimeoutError):
    """A wait reached its timeout. The transfer that it waited for, if any, keeps running."""


class CancelledError(TensorwayError):
    """The transfer was cancelled."""


class LinkError(TensorwayError):
    """The data connection to `node` could not be made, or broke."""

    def __init__(self, message: str, node: str = "") -> None:
        super().__init__(message)
        self.node = node


def listed(items: Iterable[object], most: int = 8) -> str:
    """Format items for a message: their reprs, separated by commas, cut off after `most`."""
    every = list(items)
    shown = ", ".join(repr(item) for item in every[:most])
    return shown if len(every) <= most else f"{shown} and {len(every) - most} more"
