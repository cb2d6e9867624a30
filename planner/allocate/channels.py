"""Assigns the hops of all flows to channels.

`stripes` and `chunks` call `find_channels`. Hops share a channel if they have the same devices,
ports, stripe and depth, which is the number of channels between them and their source.
"""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from tensorway.core.limits import check_limit
from tensorway.planner.arrays import Ints, distinct, index_within
from tensorway.planner.limits import MAX_CHANNELS
from tensorway.planner.place.devices import NONE
from tensorway.planner.place.flows import NO_CHANNEL, Flows


@dataclass(frozen=True, eq=False)
class Channels:
    """A table with a row for each channel, except that `of_stage` has a row for each stage."""

    of_stage: Ints  # the channel that feeds each stage, or NONE
    sender: Ints
    receiver: Ints
    out_port: Ints
    in_port: Ints
    transport: NDArray[np.uint8]
    stripe: Ints
    depth: Ints
    size: Ints
    feeds_relay: NDArray[np.bool_]
    # False if the channel only sends on what a relay holds in its slots.
    reads_memory: NDArray[np.bool_]


def find_channels(flows: Flows) -> Channels:
    """Return the channels of these flows. Hops at different depths never share one.

    A channel carries its chunks in one order. If an early hop of one tree had to wait behind a late
    hop of another, two trees that run in opposite directions would stall each other's pipelines.
    """
    hops = np.flatnonzero(flows.transport != NO_CHANNEL)
    parents = flows.parent[hops]
    sender, receiver = flows.device[parents], flows.device[hops]
    ends = (sender, receiver, flows.out_port[hops], flows.in_port[hops])
    flow = flows.flow[hops]
    example, channel = distinct(*ends, flows.depth[hops], flows.stripe[flow])
    of_stage = np.full(len(flows.flow), NONE)
    of_stage[hops] = channel
    count = len(example)
    check_limit("MAX_CHANNELS", MAX_CHANNELS, count, "channels")
    size = np.zeros(count, np.int64)
    np.add.at(size, channel, flows.size[flow])
    return Channels(
        of_stage,
        sender[example],
        receiver[example],
        flows.out_port[hops[example]],
        flows.in_port[hops[example]],
        flows.transport[hops[example]],
        index_within(distinct(sender[example], receiver[example])[1]),
        flows.depth[hops[example]],
        size,
        np.bincount(channel, flows.rank[hops] == NONE, count) > 0,
        np.bincount(channel, flows.rank[parents] != NONE, count) > 0,
    )
