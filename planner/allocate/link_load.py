"""Sums what a plan puts on the links between nodes. The coordinator weighs codecs by it."""

import numpy as np

from tensorway.planner.allocate.channels import Channels
from tensorway.planner.arrays import distinct
from tensorway.planner.model.network import Hop, Network
from tensorway.planner.place.devices import NONE


def link_seconds(network: Network, channels: Channels) -> float:
    """Return how long the busiest port or uplink works."""
    between = channels.out_port != NONE
    out_port, in_port = channels.out_port[between], channels.in_port[between]
    example, row = distinct(out_port, in_port)
    sizes, loads = np.bincount(row, channels.size[between]), np.zeros(len(network.bandwidth))
    hops = map(Hop, out_port[example].tolist(), in_port[example].tolist())
    for hop, size in zip(hops, sizes.tolist(), strict=True):
        for resource in network.uses([hop]):
            loads[resource] += size
    return float((loads / network.bandwidth).max(initial=0))


def busiest_device_bytes(channels: Channels) -> int:
    """Return the most bytes that one device sends from its memory, or receives into it."""
    between = channels.out_port != NONE
    sides = (channels.sender, channels.reads_memory), (channels.receiver, ~channels.feeds_relay)
    return max(
        int(np.bincount(device, channels.size * (between & codes)).max(initial=0))
        for device, codes in sides
    )
