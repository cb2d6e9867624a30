"""A rectangular part of a tensor, given by its offset and its extent in each dimension."""

from math import prod
from typing import NamedTuple


class Box(NamedTuple):
    offset: tuple[int, ...]
    extent: tuple[int, ...]

    @classmethod
    def whole(cls, shape: tuple[int, ...]) -> "Box":
        return cls((0,) * len(shape), shape)

    @property
    def size(self) -> int:
        return prod(self.extent)

    @property
    def slices(self) -> tuple[slice, ...]:
        return tuple(slice(at, at + n) for at, n in zip(self.offset, self.extent, strict=True))

    def contains(self, other: "Box") -> bool:
        return all(
            outer.start <= inner.start <= inner.stop <= outer.stop
            for outer, inner in zip(self.slices, other.slices, strict=True)
        )

    def __str__(self) -> str:
        return "[" + ", ".join(f"{span.start}:{span.stop}" for span in self.slices) + "]"
