"""A mapping of bounded size, for records that would otherwise grow for ever."""

from collections import OrderedDict
from typing import TypeVar

K = TypeVar("K")
V = TypeVar("V")


class BoundedDict(OrderedDict[K, V]):
    """Keeps the `capacity` entries that were `put` most recently. Reading one does not count."""

    def __init__(self, capacity: int) -> None:
        super().__init__()
        self.capacity = capacity

    def put(self, key: K, value: V) -> list[K]:
        """Store the entry, and return the keys that were evicted to make room."""
        self[key] = value
        self.move_to_end(key)
        return [self.popitem(last=False)[0] for _ in range(len(self) - self.capacity)]
