"""A table of the requests that have been sent and not yet answered, by request id.

The client, the agent and the coordinator each keep one for every kind of request that they send.
An id is never 0, which on the wire means "no reply is wanted", and is never used twice, so a late
reply cannot be taken for the reply to a newer request.
"""

import itertools
from collections.abc import Iterator
from typing import Generic, TypeVar

T = TypeVar("T")


class PendingRequests(Generic[T]):
    """Any thread may call any method, since each one changes or copies the table in one step."""

    def __init__(self, ids: Iterator[int] | None = None) -> None:
        """Tables whose replies arrive on the same stream must be given the same `ids`."""
        self._ids = itertools.count(1) if ids is None else ids
        self._entries: dict[int, T] = {}

    def __len__(self) -> int:
        return len(self._entries)

    def __contains__(self, request_id: int) -> bool:
        return request_id in self._entries

    def add(self, entry: T) -> int:
        """Returns the id to send with the request."""
        request_id = next(self._ids)
        self._entries[request_id] = entry
        return request_id

    def get(self, request_id: int) -> T | None:
        return self._entries.get(request_id)

    def pop(self, request_id: int) -> T | None:
        """Removes a request. Returns None if it was never sent, or has already been removed."""
        return self._entries.pop(request_id, None)

    def values(self) -> list[T]:
        """A copy of the entries, oldest first, so the caller may answer them as it iterates."""
        return list(self._entries.copy().values())

    def pop_all(self) -> list[T]:
        popped = map(self.pop, self._entries.copy())
        return [entry for entry in popped if entry is not None]
