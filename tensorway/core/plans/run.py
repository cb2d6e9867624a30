"""One attempt at a plan, as a worker sees it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tensorway.core.cluster.registers import Slot
from tensorway.core.cluster.topology import DeviceId


class Endpoint(NamedTuple):
    """Where a worker accepts data connections."""

    host: str
    port: int


@dataclass(frozen=True, eq=False)
class Picks:
    """Turns a plan's boxes into one side's real coordinates, after a `select`."""

    # Dimensions that some rank splits. Position p of a box is really index `fixed[dim][p]`, and no
    # box spans a jump. They never change for a plan id.
    fixed: Mapping[str, NDArray[np.int64]] = field(default_factory=dict)
    # Dimensions that every shard holds whole, in the same order on both sides. Boxes have them as
    # 0:1, and the run repeats each box at every row of `pages`, [page, paged dim].
    paged_dims: tuple[str, ...] = ()
    pages: NDArray[np.int64] = field(default_factory=lambda: np.zeros((1, 0), np.int64))


def page_grid(lists: Sequence[NDArray[np.int64]]) -> NDArray[np.int64]:
    """Every combination of the paged dimensions' indices, as `Picks.pages`."""
    if len(lists) == 1:
        return lists[0][:, None]
    return np.stack(np.meshgrid(*lists, indexing="ij"), axis=-1).reshape(-1, len(lists))


@dataclass(frozen=True, eq=False)
class Run:
    attempt: int  # 64 bits, never reused; attempts start in one order on all workers
    plan_id: bytes
    memories: Mapping[tuple[str, int], int]  # (set, rank) of each binding -> a mapped memory's id
    slots: Mapping[str, list[Slot]]  # device name -> one per `Program.slot_sizes`
    # (peer, the network that it is reached on, or "" inside the node) for every channel's peer
    endpoints: Mapping[tuple[DeviceId, str], Endpoint]
    source: Picks = field(default_factory=Picks)
    destination: Picks = field(default_factory=Picks)
    transfer: str = ""  # for logs and traces

    @property
    def pages(self) -> int:
        return len(self.source.pages)


class Progress(NamedTuple):
    written: int  # bytes written to destinations, in their dtypes
    moved: int  # bytes sent, received or copied; while it rises the run is alive
    waiting_for: tuple[DeviceId, ...] = ()  # peers that a lane is blocked on


@dataclass(frozen=True)
class Outcome:
    """Reported once, when the run will touch no memory or register again."""

    error: Exception | None  # a LinkError names the peer's node
    sent: Mapping[tuple[str, str], int]  # (peer's node, network) -> payload bytes, between nodes
    written: int
