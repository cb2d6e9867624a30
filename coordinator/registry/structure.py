"""All about a set's tensors that decides what a copy from it or into it means."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property

from tensorway.core.tensors.layout import RankLayout, SetLayout, digest_of

Groups = frozenset[tuple[str, ...]]


@dataclass(frozen=True)
class Structure:
    """Equal replicas have equal structures, whatever their names and devices.

    What is worked out from structures can therefore be cached once for all of them.
    """

    layout: SetLayout = field(compare=False)
    digest: bytes
    # Groups of names that are one memory on every rank that holds a part of them.
    ties: Groups
    # Groups of names that share memory in any other way, on some rank.
    overlaps: Groups

    @cached_property
    def names(self) -> frozenset[str]:
        return frozenset(self.layout.tensors)

    @cached_property
    def quantized(self) -> frozenset[str]:
        """The names of the quantised tensors, without those of their scales."""
        return frozenset(n for n, h in self.layout.tensors.items() if h.format and not h.is_scales)

    @cached_property
    def formats(self) -> bytes:
        """A digest that is equal for sets which hold the same tensors quantised in the same way."""
        held = sorted(item for item in self.layout.tensors.items() if item[1].format)
        return digest_of(repr([(n, h.format, h.dtype, h.dims) for n, h in held]).encode())

    @classmethod
    def of(cls, layout: SetLayout, ties: list[Groups], overlaps: Iterable[Groups]) -> "Structure":
        """`ties` and `overlaps` are each rank's own."""
        claimed = frozenset[tuple[str, ...]]().union(*ties)
        everywhere = frozenset(
            group
            for group in claimed
            if all(
                group in own or not _holds_any(rank, group)
                for rank, own in zip(layout.ranks, ties, strict=True)
            )
        )
        digest = digest_of(*(rank.digest for rank in layout.ranks))
        return cls(layout, digest, everywhere, (claimed - everywhere).union(*overlaps))


def _holds_any(rank: RankLayout, names: tuple[str, ...]) -> bool:
    held = (rank.holding(name) for name in names if name in rank.catalog.index)
    return any(box.size for holding in held for box in holding.boxes)
