"""Compares each destination shard's checksum with the source's.

It works from the layouts and never looks at the plan, so it also finds the planner's mistakes.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache

from tensorway.coordinator.registry.sets import RankRecord
from tensorway.coordinator.resolve.selection import Names
from tensorway.core.errors import TensorwayError
from tensorway.core.tensors.box import Box
from tensorway.core.tensors.layout import Holding
from tensorway.core.tensors.region import Region
from tensorway.formats.boxes import overlap, subtract

SumIndex = tuple[RankRecord, int]  # a rank, and a position among the checksums asked of it


@dataclass(frozen=True)
class _Check:
    region: Region
    written: SumIndex
    read: list[SumIndex]


class Verification:
    def __init__(
        self, read: Sequence[RankRecord], written: Sequence[RankRecord], names: Names
    ) -> None:
        self.regions: dict[RankRecord, dict[Region, int]] = defaultdict(dict)
        self._checks: list[_Check] = []
        self._suppliers: dict[str, list[tuple[RankRecord, Holding]]] = defaultdict(list)
        for rank in read:
            for name, holding in rank.layout.items():
                self._suppliers[name].append((rank, holding))
        for rank in written:
            for name, holding in rank.layout.items():
                if names is None or name in names:
                    self._add_checks(rank, name, holding)

    def mismatches(self, sums: Mapping[RankRecord, Sequence[int]]) -> dict[str, TensorwayError]:
        """Gives an error for each destination that differs, naming its first wrong shard."""
        found: dict[str, TensorwayError] = {}
        for check in reversed(self._checks):
            rank, number = check.written
            if sums[rank][number] != sum(sums[r][n] for r, n in check.read) % 2**64:
                found[rank.owner.name] = TensorwayError(
                    f"verification failed: shard {check.region.box} of tensor "
                    f"{check.region.tensor!r} on {rank} differs from the source"
                )
        return found

    def _add_checks(self, rank: RankRecord, name: str, holding: Holding) -> None:
        suppliers = self._suppliers[name]
        supplied = tuple(each for _, each in suppliers)
        dims = supplied[0].dims if supplied and holding.dims else ()
        for shard, box in enumerate(holding.boxes):
            if not box.size:
                continue
            order = [holding.dims.index(dim) for dim in dims]
            wanted = Box(*(tuple(side[axis] for axis in order) for side in box)) if dims else box
            read = [
                self._ask(suppliers[supplier][0], Region(name, number, part, holding.dtype, dims))
                for supplier, number, part in _cover(wanted, supplied)
            ]
            region = Region(name, shard, box, holding.dtype, dims)
            self._checks.append(_Check(region, self._ask(rank, region), read))

    def _ask(self, rank: RankRecord, region: Region) -> SumIndex:
        regions = self.regions[rank]
        return rank, regions.setdefault(region, len(regions))


@lru_cache(4096)
def _cover(wanted: Box, supplied: tuple[Holding, ...]) -> list[tuple[int, int, Box]]:
    """Cuts `wanted` into disjoint boxes, each with the supplier and the shard that hold it."""
    parts, left = [], [wanted]
    for supplier, holding in enumerate(supplied):
        for shard, box in enumerate(holding.boxes):
            parts += [(supplier, shard, both) for each in left if (both := overlap(each, box))]
            left = [rest for each in left for rest in subtract(each, box)]
    return parts
