"""What a device is told to do. docs/planner.md shows the programs of one small plan.

A **flow** is a range of a byte stream that travels down a tree of **stages**. A stream is made from
consecutive rows of the `PieceTable`, in this order:

    for each row:
        for each tensor of the row's class, in name order:
            for each page, if the plan is paged:
                the row's box, in row-major order and in the dtype that travels (`wire`)

Rows come widest dtype first, so every element is aligned.

A flow moves in chunks. Every chunk of every step has a place in one order that all devices agree
on (`chunk_order`), and each **lane** works through its own steps in that order. Whatever a chunk
waits for comes earlier in the order, so no plan deadlocks, even if a send blocks until its receive
is posted, and even if a backend merges lanes.
"""

import heapq
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from enum import IntEnum
from functools import cached_property
from typing import Annotated, NamedTuple, get_type_hints

import numpy as np
from numpy.typing import NDArray

from tensorway.core.cluster.topology import DeviceId, HopOptions, TransportKind


@dataclass(frozen=True, eq=False)
class PieceTable:
    """Boxes of classes of tensors. Tensors share a class when every rank holds them alike."""

    tensor_class: NDArray[np.int32]
    wire: NDArray[np.uint8]  # a DType
    offset: NDArray[np.int64]  # [row, dim] in the global tensor, padded with 0
    extent: NDArray[np.int64]  # [row, dim], padded with 1
    class_size: NDArray[np.int64]  # [class]: how many tensors
    # [class]: the names of the boxes' dimensions. A rank that names them in another order permutes
    # them. If either list of names is empty, dimensions are matched by position.
    class_dims: tuple[tuple[str, ...], ...]
    # [row]: a dimension and a length at which the box is cut in two, or zeros. The sink's rank
    # takes that length of the box, and the next rank of its set takes the rest. Both ranks are on
    # the host of one node, and have the same catalog. Either all of a stream's pieces have a seam,
    # or none has.
    seam: NDArray[np.int64]

    def take(self, rows: NDArray[np.int64]) -> "PieceTable":
        columns = ("tensor_class", "wire", "offset", "extent", "seam")
        return replace(self, **{name: getattr(self, name).take(rows, 0) for name in columns})

    @cached_property
    def parts(self) -> tuple["PieceTable", "PieceTable"]:
        """Two tables: the part of each box below its seam, and the part above it."""
        lower, upper = (self.take(np.arange(len(self.wire))) for _ in range(2))
        rows = np.flatnonzero(self.seam[:, 0])
        dim, length = self.seam[rows].T
        lower.extent[rows, dim] = length
        upper.extent[rows, dim] -= length
        upper.offset[rows, dim] += length
        return lower, upper


@dataclass(frozen=True, eq=False)
class Binding:
    """A rank whose memory a program reads or writes."""

    set_name: str
    rank: int
    is_destination: bool
    # For each tensor of the rank's catalog, its class; -1 if the plan leaves it alone.
    class_of: NDArray[np.int32]


class Role(IntEnum):
    SOURCE = 1  # reads a rank's memory
    SINK = 2  # writes a rank's memory, and passes chunks on by reading them back
    RELAY = 3  # holds each chunk in the slot that it arrived in; fed by RECEIVE, feeds only SEND


class Op(IntEnum):
    SEND = 1
    RECEIVE = 2
    # Fills a sink from a source or sink that the same worker serves, in one pass and with no slot.
    # That applies between any two host devices of a node, and within one GPU. A GPU may also copy
    # from a source on a GPU to which it has peer access. A source is still while it is locked, so
    # the two workers need no signal, as they would for a peer's sink.
    COPY = 3


class Stage(NamedTuple):
    """A place where a flow is read, written or relayed. It is one row of `Program.stages`."""

    flow: Annotated[int, np.int32]  # the same on every device
    role: Annotated[int, np.uint8]  # a Role
    binding: Annotated[int, np.int32]  # an index into Program.bindings; -1 for a relay
    # Several of the rank's shards may contain a piece. This says which of them to use.
    duplicate: Annotated[int, np.int32]
    first_piece: Annotated[int, np.int32]  # a row of the PieceTable; a relay has no pieces
    piece_count: Annotated[int, np.int32]
    # The flow's bytes of the stream. A paged run multiplies both by its number of pages.
    start: Annotated[int, np.int64]
    stop: Annotated[int, np.int64]
    chunk: Annotated[int, np.int64]  # bytes; a multiple of SLOT_ALIGNMENT, as `start` is


class Step(NamedTuple):
    """One device's part in moving a flow between two stages. It is one row of `Program.steps`."""

    op: Annotated[int, np.uint8]  # an Op
    stage: Annotated[int, np.int32]  # read by a SEND, written by a RECEIVE or COPY
    edge: Annotated[int, np.int32]  # numbers the flow's edges, parents first; the same at both ends
    lane: Annotated[int, np.int32]
    channel: Annotated[int, np.int32]  # -1 for a COPY
    # What a COPY reads: an index into NodePlan.programs, and a stage of that program. Else -1.
    from_program: Annotated[int, np.int32]
    from_stage: Annotated[int, np.int32]


def _table_dtype(row: type) -> np.dtype[np.void]:
    columns = get_type_hints(row, include_extras=True)
    return np.dtype([(name, hint.__metadata__[0]) for name, hint in columns.items()])


# The order of the columns is part of the wire format: see `core.release.PLAN_TABLES`.
STAGE = _table_dtype(Stage)
STEP = _table_dtype(Step)


class Channel(NamedTuple):
    """One end of a one-way path between two devices. All its steps are in one lane."""

    peer: DeviceId
    outgoing: bool
    transport: TransportKind
    network: str  # the sender's; empty inside a node
    peer_network: str  # the receiver's, which differs across an uplink
    stripe: int  # tells parallel channels apart
    options: HopOptions = HopOptions.NONE


class Lane(NamedTuple):
    """Steps that run one chunk at a time, with a ring of slots.

    Each RECEIVE, and each SEND from a rank's memory, takes the ring's next slot once its last
    chunk has left it. A backend may bypass the slot where memory is contiguous.
    """

    slot_count: int
    slot_size: int


@dataclass(frozen=True, eq=False)
class Program:
    """Everything that one device does for a plan."""

    device: DeviceId
    bindings: tuple[Binding, ...]
    stages: NDArray[np.void]  # of STAGE
    steps: NDArray[np.void]  # of STEP
    channels: tuple[Channel, ...]
    lanes: tuple[Lane, ...]

    @cached_property
    def stage_rows(self) -> list[Stage]:
        """For code that works row by row. Code that works on columns indexes `stages` by name."""
        return list(map(Stage._make, self.stages.tolist()))

    @cached_property
    def step_rows(self) -> list[Step]:
        return list(map(Step._make, self.steps.tolist()))

    @property
    def slot_sizes(self) -> list[int]:
        """The size of every slot, lane by lane. The coordinator places them for each attempt."""
        return [lane.slot_size for lane in self.lanes for _ in range(lane.slot_count)]


@dataclass(frozen=True, eq=False)
class NodePlan:
    """The part of a plan that one agent is sent: its devices' programs, and their pieces."""

    pieces: PieceTable
    programs: tuple[Program, ...]


class Chunk(NamedTuple):
    """One chunk of one step. Sorting these tuples gives the order that all devices share."""

    turn: int  # how far its flow has come, so that all flows advance in proportion
    flow: int
    edge: int
    step: int
    number: int  # within its flow
    start: int
    stop: int


def chunk_order(program: Program, steps: Iterable[int], pages: int = 1) -> Iterator[Chunk]:
    """The chunks of some of a program's steps, in order, in constant memory."""
    return heapq.merge(*(_chunks(program, step, pages) for step in steps))


def _chunks(program: Program, step: int, pages: int) -> Iterator[Chunk]:
    row = program.step_rows[step]
    stage = program.stage_rows[row.stage]
    flow, edge, size, stop = stage.flow, row.edge, stage.chunk, stage.stop * pages
    starts = range(stage.start * pages, stop, size)
    for number, at in enumerate(starts):
        turn = (number << 48) // len(starts)
        yield Chunk(turn, flow, edge, step, number, at, min(at + size, stop))
