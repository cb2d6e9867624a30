"""The C extension. A `stream` is a packed `tw_host_stream`, and no address is checked."""

from collections.abc import Callable
from typing import Protocol, TypeAlias

import numpy as np
from numpy.typing import NDArray

_Bytes: TypeAlias = NDArray[np.uint8]

ROW_SIZE: int

def copy(
    stream: bytes, start: int, stop: int, packed_from: int, packed_to: int, bypass_cache: bool, /
) -> int:
    """Unpacks from `packed_from`, packs to `packed_to`, or copies directly if both are 0.

    Returns the bytes written.
    """

class Tunnel(Protocol):
    """A connection whose bytes must pass through Python. The kernel only waits on it."""

    def fileno(self) -> int: ...
    def carry(self, view: memoryview, outgoing: bool, /) -> int:
        """Moves some bytes without waiting. Returns how many, 0 at the end, or -1 for none yet."""

class LaneDriver(Protocol):
    def tick(self, moved: int, /) -> float:
        """As for `transfer`. It must also connect the lane's channel, if that has no descriptor."""

    def carry(self, view: memoryview, outgoing: bool, /) -> int:
        """As a `Tunnel` does, for the lane's channel."""

    def renew_spans(self) -> None:
        """Gives a traced lane room for more spans, once it has filled what it had."""

def run_lane(
    steps: int,
    step_count: int,
    streams: bytes,
    counters: int,
    slots: int,
    first_slot: int,
    slot_count: int,
    freed: int,
    state: int,
    pages: int,
    is_large: bool,
    attempt: int,
    deadline: float,
    driver: LaneDriver,
    /,
) -> bool:
    """Runs a lane of `lane.HostLane`. Returns False if `abort_lanes` stopped it."""

def abort_lanes(counters: int, count: int, /) -> None: ...
def transfer(
    fd: int | Tunnel,
    outgoing: bool,
    header: bytes,
    address: int,
    room: int,
    size: int,
    deadline: float,
    tick: Callable[[int], float],
    /,
) -> None:
    """Sends or receives a frame: exactly `header`, then `size` of the `room` bytes at `address`.

    When the monotonic clock passes `deadline`, `tick` is called with the bytes moved so far, and
    either raises or returns the next deadline. Another header raises ConnectionError.
    """

def measure(stream: bytes, start: int, stop: int, /) -> None:
    """Stores the scales of the blocks that begin in this range of a stream of quantised shards."""

def checksum(
    address: int,
    first_index: int,
    dims: bytes,
    dtype: int,
    itemsize: int,
    as_dtype: int,
    as_itemsize: int,
    /,
) -> int:
    """`dims` has three int64s for each dimension, innermost first.

    They are its extent, its stride in memory, and its stride in the global index.
    """

def use_vectors(wanted: bool, /) -> bool:
    """Chooses between AVX2 and plain C, and returns whether AVX2 is now in use."""

# The codecs. coding.h documents each function, under its name there.

def rewind(
    history: tuple[int, int, int, int, int, int],
    rows: int,
    row_count: int,
    start: int,
    stop: int,
    packed: int,
    /,
) -> bool:
    """`tw_rewind`. `history` has the fields of a `tw_history`."""

def encode_delta(
    old: _Bytes, new: _Bytes, width: int, delta: _Bytes, scratch: _Bytes, /
) -> int: ...
def apply_delta(elements: _Bytes, width: int, delta: _Bytes, scratch: _Bytes, /) -> bool: ...
def split_planes(planes: _Bytes, elements: _Bytes, width: int, /) -> None: ...
def join_planes(elements: _Bytes, planes: _Bytes, width: int, /) -> None: ...
