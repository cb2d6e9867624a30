"""Divides one device's registers among its connections."""

from bisect import bisect_left
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

from tensorway.core.cluster.registers import SLOT_ALIGNMENT, RegisterSet
from tensorway.core.cluster.topology import Transport
from tensorway.planner.tuning import (
    CRAMPED_SLOT,
    MAX_LANES,
    MAX_NCCL_LANES,
    MAX_OWN_LANES,
    REGISTER_SHARE,
    ROOMY_GPU_SLOT,
    ROOMY_SLOT,
)


class End(NamedTuple):
    """One end of a channel."""

    transport: int
    outgoing: bool
    takes_slots: bool
    feeds_relay: bool


class Division(NamedTuple):
    lane_of: list[int]  # for each end
    slot_counts: list[int]  # for each lane
    largest_slot: int


class _Style(NamedTuple):
    lanes: int  # for each transport and direction; 0 puts both directions in one lane
    relay_slots: int
    gpu_slots: int = 2


# From the most overlap to the least room.
_STYLES = (
    _Style(MAX_OWN_LANES, 4),
    *(_Style(lanes, 2) for lanes in (MAX_OWN_LANES, MAX_LANES, 8, 4, 2, 1, 0)),
    _Style(0, 1, 1),
)


def divide(
    registers: RegisterSet, is_gpu: bool, ends: Sequence[End], wanted: int, insist: bool
) -> Division | None:
    """Lanes whose slots hold up to `wanted` bytes, or exactly that if the user insists.

    Neighbours in `ends` are the first to share a lane.
    """
    largest = max(registers.sizes, default=0)
    least = wanted if insist else min(wanted, CRAMPED_SLOT, max(largest // 16, SLOT_ALIGNMENT))
    roomy = ROOMY_GPU_SLOT if is_gpu else ROOMY_SLOT
    for style in _STYLES:
        lane_of, slot_counts = _arrange(ends, is_gpu, style)
        count = sum(slot_counts)
        if count == 0:
            return Division(lane_of, slot_counts, wanted)
        fitting = _largest_slot(registers, count)
        if fitting >= (max(least, min(wanted, roomy)) if style.relay_slots > 2 else least):
            modest = max(int(registers.total * REGISTER_SHARE) // count, roomy, least)
            return Division(lane_of, slot_counts, aligned(min(wanted, fitting, modest)))
    return None


def aligned(size: int) -> int:
    return size // SLOT_ALIGNMENT * SLOT_ALIGNMENT


def _arrange(ends: Sequence[End], is_gpu: bool, style: _Style) -> tuple[list[int], list[int]]:
    kinds: dict[tuple[int, bool], list[int]] = {}
    for number, end in enumerate(ends):
        kinds.setdefault((end.transport, end.outgoing and style.lanes > 0), []).append(number)
    lane_of = [0] * len(ends)
    slot_counts: list[int] = []
    plain_slots = style.gpu_slots if is_gpu else 1
    for (transport, _), members in kinds.items():
        most = MAX_OWN_LANES if len(members) <= MAX_OWN_LANES else MAX_LANES
        most = MAX_NCCL_LANES if transport == Transport.NCCL else most
        first, count = len(slot_counts), min(len(members), max(style.lanes, 1), most)
        slot_counts += [0] * count
        for position, number in enumerate(members):
            lane = lane_of[number] = first + position * count // len(members)
            if ends[number].takes_slots:
                slots = style.relay_slots if ends[number].feeds_relay else plain_slots
                slot_counts[lane] = max(slot_counts[lane], slots)
    return lane_of, slot_counts


@lru_cache(maxsize=1024)
def _largest_slot(registers: RegisterSet, count: int) -> int:
    """The largest size of which `count` slots fit. As many smaller ones then fit too."""
    sizes = [size // SLOT_ALIGNMENT for size in registers.sizes]
    choices = range(1, max(sizes, default=0) + 1)
    fitting = bisect_left(choices, True, key=lambda slot: sum(s // slot for s in sizes) < count)
    return fitting * SLOT_ALIGNMENT
