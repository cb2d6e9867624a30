"""Divides one device's registers among its channels, as lanes of equally large slots.

`chunks` calls `assign_lanes` for each device. Channels get a lane each while the registers have
room, and share lanes when they do not. A lane never mixes transports.
"""

from bisect import bisect_left
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

from tensorway.core.cluster.registers import SLOT_ALIGNMENT, RegisterSet
from tensorway.core.cluster.topology import TransportKind
from tensorway.planner.tuning import (
    MAX_LANES,
    MAX_NCCL_LANES,
    MAX_UNSHARED_LANES,
    PREFERRED_GPU_SLOT,
    PREFERRED_SLOT,
    REGISTER_SHARE,
    SMALLEST_SLOT,
)


class ChannelEnd(NamedTuple):
    """One end of a channel."""

    transport: int
    outgoing: bool
    takes_slots: bool
    feeds_relay: bool
    is_inner: bool  # Its peer is on the same node.


class LaneAssignment(NamedTuple):
    lane_of: list[int]  # the lane of each end
    slot_counts: list[int]  # the number of slots in each lane
    largest_slot: int


class _Arrangement(NamedTuple):
    # The most lanes for each transport and direction. With 0, both directions share one lane.
    lanes: int
    relay_slots: int
    gpu_slots: int = 2


# These are tried in order. The first overlaps the most work, and the last needs the least memory.
_ARRANGEMENTS = (
    _Arrangement(MAX_UNSHARED_LANES, 4),
    *(_Arrangement(lanes, 2) for lanes in (MAX_UNSHARED_LANES, MAX_LANES, 8, 4, 2, 1, 0)),
    _Arrangement(0, 1, 1),
)


def assign_lanes(
    registers: RegisterSet, is_gpu: bool, ends: Sequence[ChannelEnd], wanted: int, exact: bool
) -> LaneAssignment | None:
    """Return lanes whose slots hold up to `wanted` bytes, or None if the registers are too small.

    With `exact`, slots must hold all of `wanted`, because the user chose the chunk size. Ends that
    are adjacent in `ends` are the first to share a lane.
    """
    largest = max(registers.sizes, default=0)
    least = wanted if exact else min(wanted, SMALLEST_SLOT, max(largest // 16, SLOT_ALIGNMENT))
    preferred = PREFERRED_GPU_SLOT if is_gpu else PREFERRED_SLOT
    for arrangement in _ARRANGEMENTS:
        lane_of, slot_counts = _arrange(ends, is_gpu, arrangement)
        count = sum(slot_counts)
        if count == 0:
            return LaneAssignment(lane_of, slot_counts, wanted)
        fitting = _largest_slot(registers, count)
        # A relay gets more than two slots only if that does not make them small.
        required = max(least, min(wanted, preferred)) if arrangement.relay_slots > 2 else least
        if fitting >= required:
            within_share = max(int(registers.total * REGISTER_SHARE) // count, preferred, least)
            return LaneAssignment(lane_of, slot_counts, aligned(min(wanted, fitting, within_share)))
    return None


def aligned(size: int) -> int:
    return size // SLOT_ALIGNMENT * SLOT_ALIGNMENT


def _arrange(
    ends: Sequence[ChannelEnd], is_gpu: bool, arrangement: _Arrangement
) -> tuple[list[int], list[int]]:
    # A lane moves one chunk at a time, so a NIC would sit idle while its lane served NVLink. NCCL
    # channels inside the node therefore get lanes apart from the others, if there are enough.
    kinds: dict[tuple[int, bool, bool], list[int]] = {}
    for number, end in enumerate(ends):
        apart = end.transport == TransportKind.NCCL and end.is_inner and arrangement.lanes > 1
        outgoing = end.outgoing and arrangement.lanes > 0
        kinds.setdefault((end.transport, outgoing, apart), []).append(number)
    lane_of = [0] * len(ends)
    slot_counts: list[int] = []
    plain_slots = arrangement.gpu_slots if is_gpu else 1
    for (transport, outgoing, apart), members in kinds.items():
        most = MAX_UNSHARED_LANES if len(members) <= MAX_UNSHARED_LANES else MAX_LANES
        if transport == TransportKind.NCCL:
            most = MAX_NCCL_LANES // (2 if (transport, outgoing, not apart) in kinds else 1)
        first, count = len(slot_counts), min(len(members), max(arrangement.lanes, 1), most)
        slot_counts += [0] * count
        for position, number in enumerate(members):
            lane = lane_of[number] = first + position * count // len(members)
            if ends[number].takes_slots:
                slots = arrangement.relay_slots if ends[number].feeds_relay else plain_slots
                slot_counts[lane] = max(slot_counts[lane], slots)
    return lane_of, slot_counts


@lru_cache(maxsize=1024)
def _largest_slot(registers: RegisterSet, count: int) -> int:
    """Return the largest slot size of which `count` fit. Any `count` smaller slots fit too."""
    sizes = [size // SLOT_ALIGNMENT for size in registers.sizes]
    choices = range(1, max(sizes, default=0) + 1)
    fitting = bisect_left(choices, True, key=lambda slot: sum(s // slot for s in sizes) < count)
    return fitting * SLOT_ALIGNMENT
