"""What a worker is given to run its part of an attempt, and what it reports back.

A plan is cached and reused. A `Run` adds what changes from one attempt to the next: the memory, the
slots, the peers' addresses and the selected pages.
"""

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
    binds_proof: bool = False  # whether the worker has the feature `release.BOUND_PROOF`


@dataclass(frozen=True, eq=False)
class Picks:
    """The indices that one side selected, which map a plan's boxes to its real coordinates."""

    # The selected indices of dimensions that some rank splits. Position p in a box stands for index
    # `fixed[dim][p]`, and the indices of one box are always consecutive. They are the same in every
    # run of a plan.
    fixed: Mapping[str, NDArray[np.int64]] = field(default_factory=dict)
    # The selected dimensions that every shard holds whole, in the same order on both sides. A box
    # covers only 0:1 of each, or one unit of a span. The run repeats the box at every row of
    # `pages`, which has one column for each of these dimensions.
    paged_dims: tuple[str, ...] = ()
    pages: NDArray[np.int64] = field(default_factory=lambda: np.zeros((1, 0), np.int64))


def page_grid(lists: Sequence[NDArray[np.int64]]) -> NDArray[np.int64]:
    """Return every combination of the paged dimensions' indices, in the form of `Picks.pages`."""
    if len(lists) == 1:
        return lists[0][:, None]
    return np.stack(np.meshgrid(*lists, indexing="ij"), axis=-1).reshape(-1, len(lists))


class Records(NamedTuple):
    """The part of a source rank's history that leads from the base to the run's version."""

    ring: NDArray[np.uint8]
    extents: Sequence[tuple[int, int]]  # as `History.between` gives them


@dataclass(frozen=True, eq=False)
class Coding:
    """Says that a run's chunks travel as coded frames. Each hop's options say if it compresses."""

    base: int | None = None  # the version that every destination holds, if deltas may be sent
    records: Mapping[tuple[str, int], Records] = field(default_factory=dict)  # by (set, rank)


@dataclass(frozen=True, eq=False)
class Run:
    """One worker's part of an attempt."""

    # A 64-bit id that is never reused. All workers start their attempts in the same order.
    attempt: int
    plan_id: bytes
    memories: Mapping[tuple[str, int], int]  # (set, rank) of each binding -> a mapped memory's id
    slots: Mapping[str, list[Slot]]  # device name -> one per `Program.slot_sizes`
    # Each channel's peer, by its device and the network that reaches it ("" inside the node).
    endpoints: Mapping[tuple[DeviceId, str], Endpoint]
    source: Picks = field(default_factory=Picks)
    destination: Picks = field(default_factory=Picks)
    transfer: str = ""  # for logs and traces
    coding: Coding | None = None

    @property
    def pages(self) -> int:
        return len(self.source.pages)


class Progress(NamedTuple):
    written: int  # bytes written to destinations, in their dtypes
    # Bytes sent, received or copied. As long as this rises, the run has not stalled.
    moved: int
    waiting_for: tuple[DeviceId, ...] = ()  # peers that a lane is blocked on


@dataclass(frozen=True)
class RunResult:
    """How a run ended. It is reported once, when the run will touch no more memory."""

    error: Exception | None  # a LinkError names the peer's node
    sent: Mapping[tuple[str, str], int]  # (peer's node, network) -> payload bytes, between nodes
    written: int
    # For some of `sent`, how long the network took. The coordinator learns links' speeds from it.
    send_seconds: Mapping[tuple[str, str], float] = field(default_factory=dict)
