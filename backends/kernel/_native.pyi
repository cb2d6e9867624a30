"""The C extension. A `stream` is a packed tw_stream; addresses are trusted."""

from collections.abc import Callable

ROW_SIZE: int

def copy(
    stream: bytes, start: int, stop: int, packed_from: int, packed_to: int, bypass_cache: bool, /
) -> int:
    """Unpack, pack, or with both addresses 0 copy directly. Returns the bytes written."""

def transfer(
    fd: int,
    outgoing: bool,
    header: bytes,
    stream: bytes,
    start: int,
    stop: int,
    slot: int,
    slot_size: int,
    bypass_cache: bool,
    deadline: float,
    tick: Callable[[int], float],
    frame_ends: int,  # 0, or the address of a double for each frame: when it ended
    /,
) -> int:
    """Send or receive exactly `header`, then a range of `stream` or else the slot's bytes.

    `header` ends in its frame's start and stop. If the range is longer, more such frames follow.
    Once the monotonic clock passes `deadline`, `tick` gets the bytes moved so far, and raises or
    returns the next deadline. Returns the bytes written to the stream's destination.
    """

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
    """`dims` is int64 (extent, stride, stride of the index), innermost first."""

def use_vectors(wanted: bool, /) -> bool:
    """Choose between AVX2 and plain C. Returns whether AVX2 is now in use."""
