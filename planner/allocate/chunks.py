"""Pass 4: give each connection a lane and each lane its slots, and cut chunks to fit every hop."""

from dataclasses import dataclass

import numpy as np

from tensorway.core.cluster.registers import SLOT_ALIGNMENT
from tensorway.core.cluster.topology import Transport
from tensorway.core.errors import InputError
from tensorway.core.plans.program import Lane
from tensorway.planner import tuning
from tensorway.planner.allocate.channels import Channels, find_channels
from tensorway.planner.allocate.lanes import Division, End, aligned, divide
from tensorway.planner.arrays import Floats, Ints, along_paths, largest_by, starts_of
from tensorway.planner.model.network import Network
from tensorway.planner.model.resources import HOST
from tensorway.planner.place.devices import NONE, Devices
from tensorway.planner.place.flows import Flows


@dataclass(frozen=True, eq=False)
class Allocation:
    chunk: Ints  # for each flow
    channels: Channels
    # Ends are numbered 2 * channel for the sender's, and one more for the receiver's.
    ends: dict[int, Ints]  # by device
    lane_of: Ints  # for each end
    lanes: dict[int, list[Lane]]  # by device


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
    divisions = {
        device: _divide(
            devices, device, [described[e] for e in own.tolist()], wanted[own], chunk_size
        )
        for device, own in ends.items()
    }
    lane_of, room = np.zeros_like(wanted), np.zeros_like(wanted)
    for device, own in ends.items():
        lane_of[own], room[own] = divisions[device].lane_of, divisions[device].largest_slot
    takes_slots = np.array([end.takes_slots for end in described], bool)
    room = np.where(takes_slots, room, wanted)
    np.minimum.at(chunk, flow, np.minimum(room[2 * channel], room[2 * channel + 1]))
    needed = _largest_by_end(channels, channel, chunk[flow]) * takes_slots
    lanes = {device: _sized(divisions[device], needed[own]) for device, own in ends.items()}
    return Allocation(chunk, channels, ends, lane_of, lanes)


def aligned_up(sizes: Ints) -> Ints:
    return -(-sizes // SLOT_ALIGNMENT) * SLOT_ALIGNMENT


def _wanted_chunks(
    flows: Flows, channels: Channels, network: Network, devices: Devices, scale: float
) -> Ints:
    """The best chunk for each flow's transports, made smaller where filling its pipeline costs."""
    roots = flows.first_stage[:-1]
    if not len(roots):
        return np.zeros(0, np.int64)
    on_gpu = np.array([place != HOST for place in devices.place])[flows.device]
    meets_gpu = np.logical_or.reduceat(on_gpu, roots)
    best = np.where(on_gpu[roots], tuning.GPU_COPY_CHUNK, tuning.COPY_CHUNK)
    for transport, size in (
        (Transport.NCCL, tuning.NCCL_CHUNK),
        (Transport.TCP, np.where(meets_gpu, tuning.GPU_TCP_CHUNK, tuning.HOST_CHUNK)),
    ):
        best = np.where(np.logical_or.reduceat(flows.transport == transport, roots), size, best)
    # NONE picks the last entries, which stand for hops inside a node.
    nic = np.append(network.bandwidth[: 2 * len(network.node_of) : 2], np.inf)
    speed = np.minimum.reduceat(np.minimum(nic[flows.out_port], nic[flows.in_port]), roots)
    smallest = np.array([tuning.smallest_chunk(each) for each in speed.tolist()])
    filling = tuning.FILL_SHARE * scale / np.maximum(_fill_per_byte(flows, channels), 1e-30)
    chunk = np.minimum(best, np.maximum(filling, smallest)).astype(np.int64)
    return chunk // (4 * tuning.KIB) * (4 * tuning.KIB)


def _fill_per_byte(flows: Flows, channels: Channels) -> Floats:
    """The share of the copy's time that each byte of a flow's chunk adds by filling its pipeline.

    A connection has the whole time for its bytes, so one byte takes at most 1 / those bytes of it.
    """
    own = np.append(1 / channels.size, 0.0)[channels.of_stage] * (flows.out_port != NONE)
    total, slowest = along_paths(flows.parent, own)
    return np.maximum.reduceat(total - slowest, flows.first_stage[:-1])


def _ends_by_device(channels: Channels) -> dict[int, Ints]:
    """Ends at the same depth are neighbours, so that they are the first to share a lane."""
    owner = np.column_stack((channels.sender, channels.receiver)).ravel()
    order = np.lexsort((np.repeat(channels.depth, 2), owner))
    owners, counts = np.unique(owner, return_counts=True)
    starts = starts_of(counts).tolist()
    return {device: order[starts[n] : starts[n + 1]] for n, device in enumerate(owners.tolist())}


def _describe_ends(channels: Channels) -> list[End]:
    columns = (channels.transport, channels.reads_memory, channels.feeds_relay)
    return [
        end
        for transport, reads, feeds in zip(*(column.tolist() for column in columns), strict=True)
        for end in (End(transport, True, reads, False), End(transport, False, True, feeds))
    ]


def _largest_by_end(channels: Channels, channel: Ints, chunk: Ints) -> Ints:
    return np.repeat(largest_by(channel, chunk, len(channels.sender)), 2)


def _divide(
    devices: Devices, device: int, ends: list[End], wanted: Ints, chunk_size: int | None
) -> Division:
    registers, is_gpu = devices.registers[device], devices.place[device] != HOST
    division = divide(registers, is_gpu, ends, int(wanted.max()), chunk_size is not None)
    if division is not None:
        return division
    name = str(devices.ids[device])
    if not registers.sizes:
        raise InputError(f"device {name!r} has no registers, and needs one to send or receive")
    what = "this copy's connections" if chunk_size is None else f"chunk_size {chunk_size:,}"
    raise InputError(
        f"the registers of device {name!r} are too small for {what}: "
        f"it has {len(registers.sizes)}, of at most {max(registers.sizes):,} bytes"
    )


def _sized(division: Division, needed: Ints) -> list[Lane]:
    sizes = largest_by(np.array(division.lane_of), needed, len(division.slot_counts))
    return list(map(Lane, division.slot_counts, sizes.tolist()))
