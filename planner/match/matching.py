"""The result of the match pass, which every later pass reads."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tensorway.core.plans.program import PieceTable
from tensorway.planner.arrays import Ints, columns_of
from tensorway.planner.match.holders import CopyRank

# Indices into `Matching.ranks`, in rising order. A rank that holds a piece in two overlapping
# shards is listed twice.
RankGroup = tuple[int, ...]


class PieceGroup(NamedTuple):
    """Consecutive rows of the piece table that the same ranks hold and the same ranks need."""

    suppliers: int  # the ranks that hold the pieces, as an index into Matching.rank_groups
    sinks: int  # the ranks that need them, likewise
    first_piece: int
    piece_count: int
    size: int  # bytes on the wire


@dataclass(frozen=True, eq=False)
class PieceGroups:
    """A table whose rows are `PieceGroup`s. It is stored as columns, as there can be millions."""

    suppliers: Ints
    sinks: Ints
    first_piece: Ints
    piece_count: Ints
    size: Ints

    @classmethod
    def of(cls, groups: Sequence[PieceGroup]) -> "PieceGroups":
        return cls(*columns_of(groups, len(PieceGroup._fields)))

    def __iter__(self) -> Iterator[PieceGroup]:
        return map(PieceGroup, *(getattr(self, name).tolist() for name in PieceGroup._fields))

    def __getitem__(self, row: int) -> PieceGroup:
        return PieceGroup(*(getattr(self, name).item(row) for name in PieceGroup._fields))


@dataclass(frozen=True, eq=False)
class Matching:
    """What must move, from which ranks, and to which."""

    ranks: list[CopyRank]
    rank_groups: list[RankGroup]
    groups: PieceGroups
    pieces: PieceTable
    class_of: dict[bytes, NDArray[np.int32]]  # each tensor's class, by the catalog's digest
    written: int  # the bytes written to destinations, in their own dtypes

    @property
    def fewest_stages(self) -> int:
        """The stages that any plan needs: a source and its sinks for each group of pieces."""
        ranks = np.array([len(rank_group) for rank_group in self.rank_groups], np.int64)
        return int((ranks[self.groups.sinks] + 1).sum())
