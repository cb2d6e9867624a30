"""Decides which checksums an attempt must compare, and compares them.

It works from the layouts and never looks at the plan, so it also finds the planner's mistakes.
"""

import itertools
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from collections.abc import Set as AbstractSet
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from tensorway.coordinator.attempt.spec import AttemptSpec
from tensorway.coordinator.registry.sets import RankRecord, SetRecord
from tensorway.coordinator.resolve.selection import selected_boxes
from tensorway.core.errors import TensorwayError, listed
from tensorway.core.tensors.box import Box
from tensorway.core.tensors.layout import Holding
from tensorway.core.tensors.region import Region
from tensorway.formats.boxes import overlap, subtract

SumIndex = tuple[RankRecord, int]  # a rank, and a position among the checksums asked of it


@dataclass(frozen=True)
class _Check:
    """The checksum of `region` on `rank` must be the sum of the checksums in `expected`."""

    rank: RankRecord
    region: Region
    actual: SumIndex
    expected: list[SumIndex]


class Verification:
    def __init__(self, spec: AttemptSpec) -> None:
        self.regions: dict[RankRecord, dict[Region, int]] = defaultdict(dict)
        self._spec = spec
        self._shared = {name: group for group in spec.shared.compared for name in group}
        self._copies: list[_Check] = []  # a destination's shard against the source
        self._replicas: list[_Check] = []  # one source rank against another with the same box
        self._tied_pages: list[_Check] = []  # a source tensor against one that fills the same tie
        names: Iterable[str] = self._shared
        if spec.request.verify:
            wanted = (each.layout.tensors for each in spec.destinations)
            names = set().union(*wanted) if spec.names is None else spec.names
        suppliers = _holdings(spec, spec.read_ranks, set(names))
        if spec.selected is not None:
            self._compare_pages(suppliers)
            return
        for name, holders in _holdings(spec, spec.written_ranks, suppliers.keys()).items():
            for rank, holding in holders:
                self._compare_copy(rank, name, holding, suppliers[name])
            if spec.request.verify:
                self._compare_replicas(name, suppliers[name])

    def mismatches(self, sums: Mapping[RankRecord, Sequence[int]]) -> dict[str, TensorwayError]:
        """Gives an error for each destination that is wrong, naming its first wrong shard."""

        def failed(checks: list[_Check]) -> list[_Check]:
            return [
                check
                for check in reversed(checks)
                if sums[check.actual[0]][check.actual[1]]
                != sum(sums[rank][number] for rank, number in check.expected) % 2**64
            ]

        causes = {c.rank.owner.name: self._describe(c, c.rank.owner) for c in failed(self._copies)}
        for check in failed(self._tied_pages):
            destination = self._spec.destinations[0]
            causes[destination.name] = self._describe(check, destination)
        for check in failed(self._replicas):
            name, other = check.region.tensor, check.expected[0][0]
            cause = (
                f"{other} and rank {check.rank.rank} both hold {check.region.box} of tensor "
                f"{name!r}, so they were taken for replicas, but their values differ. If each "
                "holds its own part of the tensor, say which with tw.Shard"
            )
            causes |= {d.name: cause for d in self._spec.destinations if name in d.layout.tensors}
        return {name: TensorwayError(f"verification failed: {c}") for name, c in causes.items()}

    def _describe(self, check: _Check, destination: SetRecord) -> str:
        name, source = check.region.tensor, self._spec.sources[0].name
        if (group := self._shared.get(name)) is None:
            shard = f"shard {check.region.box} of tensor {name!r} on {check.rank}"
            return f"{shard} differs from the source"
        if any(set(group) <= set(tie) for tie in destination.structure.ties):
            return (
                f"{destination.name} ties the tensors {listed(group)}, but in {source} they differ"
            )
        return (
            f"the tensors {listed(group)} of {destination.name} share memory, but need different "
            f"values there: {name!r} differs from that of {source}"
        )

    def _compare_copy(
        self, rank: RankRecord, name: str, holding: Holding, suppliers: "_Holders"
    ) -> None:
        supplied = tuple(each for _, each in suppliers)
        dims = supplied[0].dims if holding.dims else ()
        for shard, box in enumerate(holding.boxes):
            if not box.size:
                continue
            order = [holding.dims.index(dim) for dim in dims]
            wanted = Box(*(tuple(side[axis] for axis in order) for side in box)) if dims else box
            expected = [
                self._ask(suppliers[supplier][0], Region(name, number, part, holding.dtype, dims))
                for supplier, number, part in _cover(wanted, supplied)
            ]
            region = Region(name, shard, box, holding.dtype, dims)
            self._copies.append(_Check(rank, region, self._ask(rank, region), expected))

    def _compare_replicas(self, name: str, suppliers: "_Holders") -> None:
        supplied = tuple(each for _, each in suppliers)
        for (first, its_shard), (second, shard), box in _shared_boxes(supplied):
            rank, region = suppliers[second][0], Region(name, shard, box, supplied[0].dtype)
            expected = self._ask(suppliers[first][0], region._replace(shard=its_shard))
            self._replicas.append(_Check(rank, region, self._ask(rank, region), [expected]))

    def _compare_pages(self, suppliers: Mapping[str, "_Holders"]) -> None:
        """A checksum depends on the pages' indices, so tied names are compared in the source."""
        assert self._spec.selected is not None
        wanted = self._spec.destinations[0].layout.tensors
        for first, *others in self._spec.shared.compared:
            for rank, holding in suppliers[first]:
                for shard, box in selected_boxes(holding, self._spec.selected.source_picks):
                    region = Region(first, shard, box, wanted[first].dtype)
                    expected = [self._ask(rank, region)]
                    for other in (region._replace(tensor=name) for name in others):
                        self._tied_pages.append(
                            _Check(rank, other, self._ask(rank, other), expected)
                        )

    def _ask(self, rank: RankRecord, region: Region) -> SumIndex:
        regions = self.regions[rank]
        return rank, regions.setdefault(region, len(regions))


_Holders = list[tuple[RankRecord, Holding]]


def _holdings(
    spec: AttemptSpec, ranks: Sequence[RankRecord], names: AbstractSet[str]
) -> dict[str, _Holders]:
    found: dict[str, _Holders] = defaultdict(list)
    for rank in ranks:
        layout = spec.layout_of(rank)
        for name in sorted(layout.catalog.index.keys() & names):
            found[name].append((rank, layout.holding(name)))
    return found


@lru_cache(4096)
def _cover(wanted: Box, supplied: tuple[Holding, ...]) -> list[tuple[int, int, Box]]:
    """Cuts `wanted` into disjoint boxes, each with the supplier and the shard that hold it."""
    parts, left = [], [wanted]
    for supplier, holding in enumerate(supplied):
        for shard, box in enumerate(holding.boxes):
            parts += [(supplier, shard, both) for each in left if (both := overlap(each, box))]
            left = [rest for each in left for rest in subtract(each, box)]
    return parts


@lru_cache(4096)
def _shared_boxes(
    supplied: tuple[Holding, ...],
) -> list[tuple[tuple[int, int], tuple[int, int], Box]]:
    """Finds the boxes that two shards both hold. A shard is given as (supplier, shard)."""
    holders: dict[Box, list[tuple[int, int]]] = defaultdict(list)
    for supplier, holding in enumerate(supplied):
        for shard, box in enumerate(holding.boxes):
            if box.size:
                holders[box].append((supplier, shard))
    found = [(first, other, box) for box, (first, *others) in holders.items() for other in others]
    boxes = list(holders)
    if len(boxes) > 1:
        low = np.array([box.offset for box in boxes])
        high = low + np.array([box.extent for box in boxes])
        for at, box in enumerate(boxes):
            meets = ((low[:at] < high[at]) & (low[at] < high[:at])).all(axis=1)
            for earlier in itertools.compress(boxes, meets):
                if both := overlap(earlier, box):
                    found.append((holders[earlier][0], holders[box][0], both))
    return found
