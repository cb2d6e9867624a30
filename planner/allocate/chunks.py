"""Gives each channel a lane and each lane its slots, and chooses each flow's chunk size.

`passes` calls `allocate`. A flow has one chunk size from end to end, so it must fit the smallest
slot on the way. The slots of a device must fit its registers, or the copy is refused.
"""

from dataclasses import dataclass

import numpy as np

from tensorway.core.cluster.registers import SLOT_ALIGNMENT
from tensorway.core.cluster.topology import TransportKind
from tensorway.core.errors import InputError
from tensorway.core.plans.program import Lane
from tensorway.planner import tuning
from tensorway.planner.allocate.channels import Channels, find_channels
from tensorway.planner.allocate.lanes import ChannelEnd, LaneAssignment, aligned, assign_lanes
from tensorway.planner.arrays import Floats, Ints, along_paths, largest_by, starts_of
from tensorway.planner.model.network import Network
from tensorway.planner.model.resources import HOST
from tensorway.planner.place.devices import NONE, Devices
from tensorway.planner.place.flows import Flows


@dataclass(frozen=True, eq=False)
class Allocation:
    chunk: Ints  # the chunk size of each flow
    channels: Channels
    # The sending end of channel c has the number 2c, and the receiving end has 2c + 1.
    ends: dict[int, Ints]  # the channel ends of each device
    lane_of: Ints  # the lane of each end, within its device
    lanes: dict[int, list[Lane]]  # the lanes of each device


def allocate(
    flows: Flows, network: Network, devices: Devices, chunk_size: int | None, scale: float
) -> Allocation:
    channels = find_channels(flows)
    if chunk_size is None:
        chunk = _wanted_chunks(flows, channels, network, devices, scale)
    else:
        chunk = np.full(len(flows.group), aligned(chunk_size))
    if scale == 1:
        chunk = np.minimum(chunk, aligned_up(flows.size))
    hops = np.flatnonzero(channels.of_stage != NONE)
    channel, flow = channels.of_stage[hops], flows.flow[hops]
    ends = _ends_by_device(channels)
    wanted = _largest_by_end(channels, channel, chunk[flow])
    described = _describe_ends(channels)
    assignments = {
        device: _assign_or_refuse(
            devices, device, [described[e] for e in own.tolist()], wanted[own], chunk_size
        )
        for device, own in ends.items()
    }
    # Shrink each chunk to the smallest slot on its way, and then each slot to its largest chunk.
    lane_of, room = np.zeros_like(wanted), np.zeros_like(wanted)
    for device, own in ends.items():
        lane_of[own], room[own] = assignments[device].lane_of, assignments[device].largest_slot
    takes_slots = np.array([end.takes_slots for end in described], bool)
    room = np.where(takes_slots, room, wanted)
    np.minimum.at(chunk, flow, np.minimum(room[2 * channel], room[2 * channel + 1]))
    needed = _largest_by_end(channels, channel, chunk[flow]) * takes_slots
    lanes = {device: _sized(assignments[device], needed[own]) for device, own in ends.items()}
    return Allocation(chunk, channels, ends, lane_of, lanes)


def aligned_up(sizes: Ints) -> Ints:
    return -(-sizes // SLOT_ALIGNMENT) * SLOT_ALIGNMENT


def _wanted_chunks(
    flows: Flows, channels: Channels, network: Network, devices: Devices, scale: float
) -> Ints:
    """Return the chunk size that each flow would have if registers were unlimited.

    It is the best size for the flow's transports, reduced if the pipeline would be slow to fill.
    """
    roots = flows.first_stage[:-1]
    if not len(roots):
        return np.zeros(0, np.int64)
    on_gpu = devices.is_gpu[flows.device]
    meets_gpu = np.logical_or.reduceat(on_gpu, roots)
    best = np.where(on_gpu[roots], tuning.GPU_COPY_CHUNK, tuning.COPY_CHUNK)
    on_hosts = tuning.CODED_CHUNK if network.coded else tuning.HOST_CHUNK
    for transport, size in (
        (TransportKind.NCCL, tuning.NCCL_CHUNK),
        (TransportKind.TCP, np.where(meets_gpu, tuning.GPU_TCP_CHUNK, on_hosts)),
    ):
        best = np.where(np.logical_or.reduceat(flows.transport == transport, roots), size, best)
    # A port of NONE indexes the last entry, so a hop inside a node never limits the speed.
    nic = np.array([*network.nic_bandwidth, np.inf])
    slowest = np.minimum.reduceat(np.minimum(nic[flows.out_port], nic[flows.in_port]), roots)
    speeds, speed = np.unique(slowest, return_inverse=True)
    smallest = np.array([tuning.smallest_chunk(each) for each in speeds.tolist()])[speed]
    filling = tuning.FILL_SHARE * scale / np.maximum(_fill_per_byte(flows, channels), 1e-30)
    # A delta of a full chunk is already small, and each frame has a fixed cost.
    chunk = np.minimum(best, np.maximum(filling, best if network.coded else smallest))
    chunk = chunk.astype(np.int64)
    return chunk // (4 * tuning.KIB) * (4 * tuning.KIB)


def _fill_per_byte(flows: Flows, channels: Channels) -> Floats:
    """For each flow, return the fraction of the copy's time that each byte of chunk size adds.

    The first chunk must cross every hop before the pipeline is full. A channel moves all its bytes
    within the copy's time, so one byte takes at most 1 / (the channel's bytes) of that time.
    """
    crosses = flows.out_port != NONE
    if np.bincount(flows.flow[crosses]).max(initial=0) < 2:  # No flow has a pipeline to fill.
        return np.zeros(len(flows.group))
    own = np.append(1 / channels.size, 0.0)[channels.of_stage] * crosses
    total, slowest = along_paths(flows.parent, own)
    return np.maximum.reduceat(total - slowest, flows.first_stage[:-1])


def _ends_by_device(channels: Channels) -> dict[int, Ints]:
    """Return each device's channel ends, sorted by depth so that equal depths share lanes first."""
    owner = np.column_stack((channels.sender, channels.receiver)).ravel()
    order = np.lexsort((np.repeat(channels.depth, 2), owner))
    owners, counts = np.unique(owner, return_counts=True)
    starts = starts_of(counts).tolist()
    return {device: order[starts[n] : starts[n + 1]] for n, device in enumerate(owners.tolist())}


def _describe_ends(channels: Channels) -> list[ChannelEnd]:
    is_inner = channels.out_port == NONE
    columns = (channels.transport, channels.reads_memory, channels.feeds_relay, is_inner)
    return [
        end
        for kind, reads, feeds, inner in zip(*(column.tolist() for column in columns), strict=True)
        for end in (
            ChannelEnd(kind, True, reads, False, inner),
            ChannelEnd(kind, False, True, feeds, inner),
        )
    ]


def _largest_by_end(channels: Channels, channel: Ints, chunk: Ints) -> Ints:
    return np.repeat(largest_by(channel, chunk, len(channels.sender)), 2)


def _assign_or_refuse(
    devices: Devices, device: int, ends: list[ChannelEnd], wanted: Ints, chunk_size: int | None
) -> LaneAssignment:
    registers, is_gpu = devices.registers[device], devices.location[device] != HOST
    assignment = assign_lanes(registers, is_gpu, ends, int(wanted.max()), chunk_size is not None)
    if assignment is not None:
        return assignment
    name = str(devices.ids[device])
    if not registers.sizes:
        raise InputError(f"device {name!r} has no registers, and needs one to send or receive")
    what = "this copy's connections" if chunk_size is None else f"chunk_size {chunk_size:,}"
    raise InputError(
        f"the registers of device {name!r} are too small for {what}: "
        f"it has {len(registers.sizes)}, of at most {max(registers.sizes):,} bytes"
    )


def _sized(assignment: LaneAssignment, needed: Ints) -> list[Lane]:
    sizes = largest_by(np.array(assignment.lane_of), needed, len(assignment.slot_counts))
    return list(map(Lane, assignment.slot_counts, sizes.tolist()))
