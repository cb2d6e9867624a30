"""Says what will make a plan slower than its user expects, and what the user can do about it.

`passes` calls `plan_warnings`. Each warning is a whole sentence or two, for the requester to read.
"""

from collections.abc import Iterator

import numpy as np

from tensorway.core.cluster.topology import TransportKind
from tensorway.core.units import format_size
from tensorway.planner.allocate.channels import Channels
from tensorway.planner.arrays import distinct
from tensorway.planner.model.communicators import Communicators
from tensorway.planner.model.network import Hop, Network
from tensorway.planner.place.devices import Devices


def plan_warnings(
    network: Network, devices: Devices, channels: Channels, communicators: Communicators
) -> tuple[str, ...]:
    return (*_other_versions(network, devices, channels), *_over_cap(devices, communicators))


def _other_versions(network: Network, devices: Devices, channels: Channels) -> Iterator[str]:
    """Yield one warning for each pair of NCCL versions that makes GPUs fall back to TCP."""
    between_gpus = devices.is_gpu[channels.sender] & devices.is_gpu[channels.receiver]
    by_tcp = between_gpus & (channels.transport == TransportKind.TCP)
    out_port, in_port = channels.out_port[by_tcp], channels.in_port[by_tcp]
    example, _ = distinct(out_port, in_port)
    sides: dict[frozenset[str], dict[str, set[int]]] = {}
    for ports in zip(out_port[example].tolist(), in_port[example].tolist(), strict=True):
        is_free = not network.options(Hop(*ports)).is_restricted
        if is_free and all(network.serves_nccl[port] for port in ports):
            ends = {network.nodes[network.node_of[p]].nccl: network.node_of[p] for p in ports}
            for version, node in ends.items():
                sides.setdefault(frozenset(ends), {}).setdefault(version, set()).add(node)
    for nodes_of in sides.values():
        first, second = (
            f"{f'NCCL {version}' if version else 'an unreported version of NCCL'} "
            f"on {network.names(sorted(nodes))}"
            for version, nodes in nodes_of.items()
        )
        yield (
            f"GPUs exchange bytes by TCP, which is slower than NCCL, because there is {first} but "
            f"{second}. Start those agents with the same versions of Tensorway and NCCL."
        )


def _over_cap(devices: Devices, communicators: Communicators) -> Iterator[str]:
    excess = communicators.number - devices.max_communicators
    if count := int((excess > 0).sum()):
        worst = int(np.argmax(excess))
        others = f" It is one of {count:,} GPUs that are over their cap." if count > 1 else ""
        yield (
            f"{devices.ids[worst]} needs {communicators.number[worst]:,} NCCL communicators for "
            f"this copy (an estimated {format_size(int(communicators.memory[worst]))} of GPU "
            f"memory) but keeps only {devices.max_communicators[worst]:,}, so every copy sets the "
            f"rest up again.{others} Raise TENSORWAY_MAX_COMMUNICATORS for the agents, or copy "
            "between fewer nodes at a time."
        )
