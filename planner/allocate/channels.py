"""Gathers the hops of all flows into connections."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from tensorway.core.limits import check_limit
from tensorway.planner.arrays import Ints, distinct, rank_within
from tensorway.planner.limits import MAX_CHANNELS
from tensorway.planner.place.devices import NONE
from tensorway.planner.place.flows import NO_CHANNEL, Flows


@dataclass(frozen=True, eq=False)
class Channels:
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
    reads_memory: NDArray[np.bool_]  # False if it only passes on what a relay holds in slots


def find_channels(flows: Flows) -> Channels:
    """Hops share a connection only if they are equally far from their sources.

    A connection carries its chunks in one order. If a hop early in one tree had to wait behind a
    hop late in another, trees that run in opposite directions would empty each other's pipelines.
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
    check_limit("MAX_CHANNELS", MAX_CHANNELS, count, "connections")
    size = np.zeros(count, np.int64)
    np.add.at(size, channel, flows.size[flow])
    return Channels(
        of_stage,
        sender[example],
        receiver[example],
        flows.out_port[hops[example]],
        flows.in_port[hops[example]],
        flows.transport[hops[example]],
        rank_within(distinct(sender[example], receiver[example])[1]),
        flows.depth[hops[example]],
        size,
        np.bincount(channel, flows.party[hops] == NONE, count) > 0,
        np.bincount(channel, flows.party[parents] != NONE, count) > 0,
    )
