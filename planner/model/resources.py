"""The resources that can limit a copy, and the speeds assumed where the topology states none.

The passes, the simulator and the lower bound all take their speeds from here, so that their times
can be compared.
"""

from typing import NamedTuple

from tensorway.core.cluster.topology import Node

# Bandwidths are in bytes a second.
HOST_COPY_BANDWIDTH = 10e9  # into each host device
GPU_COPY_BANDWIDTH = 500e9  # within one GPU
GPU_LINK_BANDWIDTH = 25e9  # per GPU and direction, between GPUs that share no fabric
HOST_GPU_BANDWIDTH = 3e9  # per GPU and direction; these hops use TCP over loopback
# The most that one TCP connection carries between nodes, since one core does its work at each end.
TCP_CONNECTION_BANDWIDTH = 2e9
TLS_CONNECTION_BANDWIDTH = 0.5e9

# The seconds that a device takes to notice a chunk and pass it on, apart from its time on the wire.
HOP_LATENCY = 150e-6
# The least time in which a lane handles a chunk, however small.
CHUNK_OVERHEAD = 15e-6
# The bytes that the kernel holds for one TCP connection: unsent, in flight, or not yet read.
SOCKET_BUFFER = 512 << 10

# A **location** is one GPU, or the host. All host devices of a node count as one location, because
# one worker copies directly between them.
HOST = "cpu"

ALL_NICS = -1


class Resource(NamedTuple):
    """One direction of a NIC, an uplink or a link inside a node; or a device's memory."""

    kind: str  # "nic", "uplink", "fabric" or "memory"
    owner: str  # a node or a device; for an uplink, the network that it leaves
    name: str  # a network or a fabric
    direction: str  # "in", "out", or empty
    bandwidth: float
    assumed: bool = False
    nic: int = ALL_NICS  # which NIC, where the node has several on this network

    def __str__(self) -> str:
        if self.kind == "uplink":
            return f"uplink {self.owner} -> {self.name}"
        if self.kind == "memory":
            return f"{self.owner} memory"
        where = self.name if self.nic == ALL_NICS else f"NIC {self.nic} of {self.name}"
        return f"{'into' if self.direction == 'in' else 'out of'} {self.owner} on {where}"


def location_of(device: str) -> str:
    return device if device.startswith("cuda") else HOST


def inner_resources(node: Node, sender: str, receiver: str) -> tuple[Resource, ...]:
    """Return the resources that a hop between two devices of one node uses."""
    if location_of(sender) == location_of(receiver):
        speed = HOST_COPY_BANDWIDTH if location_of(sender) == HOST else GPU_COPY_BANDWIDTH
        return (Resource("memory", f"{node.name}/{receiver}", "", "", speed, True),)
    ends = [end for end in ((sender, "out"), (receiver, "in")) if location_of(end[0]) != HOST]
    shared = [f for f in node.fabrics if sender in f.devices and receiver in f.devices]
    if len(ends) == 1:
        name, speed = "host link", HOST_GPU_BANDWIDTH
    elif shared:
        speed, name = max((fabric.bandwidth, fabric.name) for fabric in shared)
    else:
        name, speed = "GPU link", GPU_LINK_BANDWIDTH
    assumed = len(ends) == 1 or not shared
    return tuple(
        Resource("fabric", f"{node.name}/{gpu}", name, way, speed, assumed) for gpu, way in ends
    )
