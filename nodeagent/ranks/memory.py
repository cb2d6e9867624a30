"""Checks the memory that a client passes to the agent.

`registry` calls `accept_memory` to check that the descriptors and addresses fit the rank's layout.
Before a copy, `find_overlap` checks that no destination shares bytes with a source, and
`overlapping_names` finds a rank's tensors that share bytes. Nothing here maps or reads the memory.
"""

import itertools
import os
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, partial

import numpy as np

from tensorway.core.errors import InputError
from tensorway.core.tensors.layout import RankLayout
from tensorway.core.tensors.memory_map import MemoryMap, shard_extents, tensor_of_shard
from tensorway.memory.memfd import check_descriptor
from tensorway.protos import local_pb2 as pb
from tensorway.protos import values_pb2
from tensorway.protos.convert.runs import decode_memory_map
from tensorway.protos.worker_pb2 import ToWorker

new_memory_id = itertools.count(1).__next__
# The `max_work` of `np.shares_memory`. Views that are harder to tell apart count as overlapping.
_OVERLAP_EFFORT = 100_000


@dataclass(frozen=True)
class _Footprint:
    """Where a rank's shards lie, either in shared memory or in the client's own arrays."""

    map: MemoryMap
    # Identifies each segment's memory. Two clients that pass the same memory get equal values.
    spaces: list[Hashable]


@dataclass(frozen=True, eq=False)
class ClientMemory:
    id: int
    layout: RankLayout
    message: pb.MemoryMap
    fds: list[int]
    footprints: list[_Footprint]
    history_size: int = 0  # if it is not 0, the last of `fds` is the rank's history
    # The recipe of each quantised view of it that no attempt is using, by id, oldest first.
    idle_views: dict[int, bytes] = field(default_factory=dict)

    def map_command(self, layout: values_pb2.RankLayout) -> ToWorker.Map:
        return ToWorker.Map(
            memory=self.id, layout=layout, map=self.message, history_size=self.history_size
        )


def accept_memory(
    message: pb.Memory, fds: list[int], layout: RankLayout, gpu: bool
) -> list[ClientMemory]:
    """Checks the memory, and returns one entry for each buffer. The caller still owns `fds`."""
    maps = [decode_memory_map(buffer) for buffer in message.banks]
    segments = [segment for described in maps for segment in described.segments]
    if any(segment.on_gpu != gpu for segment in segments):
        raise InputError(f"{'host' if gpu else 'GPU'} memory cannot be attached to this device")
    count = sum(segment.descriptors for segment in segments)
    if len(fds) != count + (len(maps) if message.history_size else 0):
        raise InputError(f"{len(fds)} descriptors were passed for {len(segments)} segments")
    histories = iter(fds[count:])
    originals = []
    if message.HasField("originals"):
        described = decode_memory_map(message.originals)
        described.check(layout)
        originals.append(_Footprint(described, [message.process] * len(described.segments)))
    memories, unused = [], iter(fds)
    for buffer, described in zip(message.banks, maps, strict=True):
        described.check(layout)
        own = list(itertools.islice(unused, sum(each.descriptors for each in described.segments)))
        footprint = _on_gpu(described, message.process) if gpu else _on_host(described, own)
        if size := message.history_size:
            own.append(next(histories))
            check_descriptor(own[-1], size)
        footprints = [footprint, *originals]
        memories.append(ClientMemory(new_memory_id(), layout, buffer, own, footprints, size))
    return memories


def _on_host(described: MemoryMap, fds: list[int]) -> _Footprint:
    for fd, segment in zip(fds, described.segments, strict=True):
        check_descriptor(fd, segment.size)
    return _Footprint(described, [os.fstat(fd).st_ino for fd in fds])


def _on_gpu(described: MemoryMap, process: bytes) -> _Footprint:
    """A VMM descriptor does not show which memory it is for, so the client's addresses are used."""
    starts = np.array([*(each.vmm_address for each in described.segments), 0], np.uint64)
    offset = described.offset + starts.view(np.int64).take(described.segment, mode="clip")
    spaces: list[Hashable] = [each.cuda_handle or process for each in described.segments]
    return _Footprint(replace(described, offset=offset), spaces)


def find_overlap(written: ClientMemory, other: ClientMemory) -> tuple[str, str] | None:
    """The names of two tensors, one from each memory, that share a byte, or None."""
    for ours, theirs in itertools.product(written.footprints, other.footprints):
        for a, b in _candidate_pairs(written.layout, ours, other.layout, theirs):
            if _share_bytes(
                _address_only_array(written.layout, ours.map, a),
                _address_only_array(other.layout, theirs.map, b),
            ):
                return tensor_of_shard(written.layout, a), tensor_of_shard(other.layout, b)
    return None


def overlapping_names(memory: ClientMemory, ties: Iterable[Sequence[str]]) -> list[tuple[str, ...]]:
    """Gives the groups of tensors that share bytes, other than by being in one of `ties`.

    A group may be a single tensor, whose own elements share bytes.
    """
    layout, tie_of = memory.layout, {name: group for group in ties for name in group}
    groups: dict[str, set[str]] = {}
    for footprint in memory.footprints:
        for a, b in _overlapping_shards(layout, footprint):
            first, second = tensor_of_shard(layout, a), tensor_of_shard(layout, b)
            if first == second or second not in tie_of.get(first, ()):
                group = groups.get(first, {first}) | groups.get(second, {second})
                groups.update(dict.fromkeys(group, group))
    return sorted({tuple(sorted(group)) for group in groups.values()})


def _overlapping_shards(layout: RankLayout, footprint: _Footprint) -> Iterator[tuple[int, int]]:
    extents, _ = shard_extents(layout)
    repeats = ((footprint.map.strides == 0) & (extents > 1)).any(axis=1) & (extents > 0).all(axis=1)
    yield from ((shard, shard) for shard in np.flatnonzero(repeats).tolist())
    view = cache(partial(_address_only_array, layout, footprint.map))
    for a, b in _candidate_pairs(layout, footprint, layout, footprint):
        if a < b and _share_bytes(view(a), view(b)):
            yield a, b


def _share_bytes(a: np.ndarray, b: np.ndarray) -> bool:
    try:
        return np.shares_memory(a, b, max_work=_OVERLAP_EFFORT)  # type: ignore[arg-type]
    except np.exceptions.TooHardError:
        return True


def _candidate_pairs(
    layout: RankLayout, ours: _Footprint, other_layout: RankLayout, theirs: _Footprint
) -> Iterator[tuple[int, int]]:
    """The pairs of shards whose address ranges intersect. They may only be interleaved."""
    if not (common := set(ours.spaces) & set(theirs.spaces)):
        return
    low, high, occupied = ours.map.spans(layout)
    other_low, other_high, other_occupied = theirs.map.spans(other_layout)
    our_shards, their_shards = _by_space(ours, occupied), _by_space(theirs, other_occupied)
    for space in common & our_shards.keys() & their_shards.keys():
        mine, others = np.array(our_shards[space]), np.array(their_shards[space])
        others = others[np.argsort(other_low[others])]
        first = np.searchsorted(np.maximum.accumulate(other_high[others]), low[mine], "right")
        last = np.searchsorted(other_low[others], high[mine])
        # A shard always meets itself, which is of no interest.
        for at in np.flatnonzero(first + (ours is theirs) < last):
            yield from ((int(mine[at]), int(b)) for b in others[first[at] : last[at]])


def _by_space(footprint: _Footprint, occupied: np.ndarray) -> dict[Hashable, list[int]]:
    shards: dict[Hashable, list[int]] = {}
    segments = footprint.map.segment.tolist()
    for shard in np.flatnonzero(occupied).tolist():
        shards.setdefault(footprint.spaces[segments[shard]], []).append(shard)
    return shards


class _AddressOnlyArray:
    """Describes an array that has no memory. NumPy compares its addresses and never reads them."""

    def __init__(self, interface: dict[str, object]) -> None:
        self.__array_interface__ = interface


def _address_only_array(layout: RankLayout, memory: MemoryMap, shard: int) -> np.ndarray:
    name = tensor_of_shard(layout, shard)
    holding = layout.holding(name)
    extent = holding.boxes[shard - layout.first_shard[layout.catalog.index[name]]].extent
    interface = {
        "version": 3,
        "data": (int(memory.offset[shard]) + 8, True),  # NumPy refuses address 0
        "typestr": f"|V{holding.dtype.itemsize}",
        "shape": extent,
        "strides": tuple(memory.strides[shard, : len(extent)].tolist()),
    }
    return np.asarray(_AddressOnlyArray(interface))
