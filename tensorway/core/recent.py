"""A mapping that stays bounded."""

from collections import OrderedDict
from typing import TypeVar

K = TypeVar("K")
V = TypeVar("V")


class Recent(OrderedDict[K, V]):
    """Keeps the `capacity` entries that were `put` last."""

    def __init__(self, capacity: int) -> None:
        super().__init__()
        self.capacity = capacity

    def put(self, key: K, value: V) -> list[K]:
        """Returns the keys that had to go."""
        self[key] = value
        self.move_to_end(key)
        return [self.popitem(last=False)[0] for _ in range(len(self) - self.capacity)]
