"""The errors that Tensorway raises, and helpers for their messages."""

import difflib
import heapq
from collections.abc import Collection, Iterable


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


def nearest_names(missing: Iterable[str], known: Collection[str]) -> str:
    """Format, for a message, the name in `known` that is most like each of the first `missing`."""
    pairs = (f"{_nearest(name, known)!r} for {name!r}" for name in sorted(missing)[:3])
    return ", ".join(pairs)


def _nearest(name: str, known: Collection[str]) -> str:
    # difflib is too slow for a large model, so it sees only the names that share the most parts.
    parts = set(name.split("."))
    likely = heapq.nsmallest(
        100, known, key=lambda other: (-len(parts.intersection(other.split("."))), other)
    )
    return max(
        likely,
        key=lambda other: (
            len(parts.intersection(other.split("."))),
            difflib.SequenceMatcher(None, name, other, autojunk=False).ratio(),
        ),
    )
