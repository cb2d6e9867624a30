"""What a copy can be limited by, and the speeds assumed where the topology states none."""

from typing import NamedTuple

from tensorway.core.cluster.topology import Node

# Bytes a second.
HOST_COPY_BANDWIDTH = 10e9  # into each host device
GPU_COPY_BANDWIDTH = 500e9  # within one GPU
GPU_LINK_BANDWIDTH = 25e9  # each GPU, each direction, where no fabric joins the two
HOST_GPU_BANDWIDTH = 3e9  # each GPU, each direction: these hops are TCP over loopback

# Seconds for a chunk to be noticed and passed on, beside its time on the wire.
HOP_LATENCY = 150e-6
# The least time in which a lane handles a chunk, however small.
CHUNK_OVERHEAD = 15e-6
# What the kernel holds for a TCP connection: waiting to be sent, in flight, and not yet read.
SOCKET_BUFFER = 512 << 10

# All host devices of a node are one place, since one worker copies between them.
HOST = "cpu"


class Resource(NamedTuple):
    """One direction of a NIC, an uplink or a link inside a node; or a memory, for copies."""

    kind: str  # "nic", "uplink", "fabric" or "memory"
    owner: str  # a node or a device; of an uplink, the network that it leaves
    name: str  # a network or a fabric
    direction: str  # "in", "out", or empty
    bandwidth: float
    assumed: bool = False

    def __str__(self) -> str:
        if self.kind == "uplink":
            return f"uplink {self.owner} -> {self.name}"
        if self.kind == "memory":
            return f"{self.owner} memory"
        return f"{'into' if self.direction == 'in' else 'out of'} {self.owner} on {self.name}"


def place_of(device: str) -> str:
    return device if device.startswith("cuda") else HOST


def inner_resources(node: Node, sender: str, receiver: str) -> tuple[Resource, ...]:
    """What a hop between two devices of one node uses."""
    if place_of(sender) == place_of(receiver):
        speed = HOST_COPY_BANDWIDTH if place_of(sender) == HOST else GPU_COPY_BANDWIDTH
        return (Resource("memory", f"{node.name}/{receiver}", "", "", speed, True),)
    ends = [end for end in ((sender, "out"), (receiver, "in")) if place_of(end[0]) != HOST]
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
