"""Cuts flows into stripes, each with connections of its own.

There are three reasons to:

- One TCP connection cannot fill a fast link.
- A busy link is shared equally by connection, so a path that is planned to take more of it than
  another needs more connections. Otherwise the large path starves, and its other links idle.
- That sharing is only roughly equal from moment to moment. If flows from two connections went on
  in one, it would idle whenever the one whose turn it was had fallen behind.
"""

from dataclasses import fields, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tensorway.core.cluster.registers import SLOT_ALIGNMENT
from tensorway.core.cluster.topology import Transport
from tensorway.core.limits import check_limit
from tensorway.planner import tuning
from tensorway.planner.allocate.channels import Channels, find_channels
from tensorway.planner.arrays import (
    Floats,
    Ints,
    components,
    distinct,
    largest_by,
    ranges,
    rank_within,
    starts_of,
)
from tensorway.planner.limits import MAX_STAGES
from tensorway.planner.model.fair_share import Work, finish_times
from tensorway.planner.model.network import Hop, Network
from tensorway.planner.place.devices import NONE
from tensorway.planner.place.flows import Flows

_CLOSE_ENOUGH = 1.004
_MAX_TRIES = 60
_MAX_CONVOYS = 100


def add_stripes(flows: Flows, network: Network, scale: float) -> Flows:
    is_tcp = (flows.transport == Transport.TCP) & (flows.out_port != NONE)
    if not is_tcp.any() or flows.size.sum() * scale < 2 * tuning.SMALLEST_STRIPE:
        return flows
    apart = _keep_apart(flows, scale)
    striped, lateness = _striped(apart, network, scale)
    if lateness > _CLOSE_ENOUGH and apart is not flows:
        # Flows that share a connection keep each other in step, which can matter more.
        together, their_lateness = _striped(flows, network, scale)
        if their_lateness * _CLOSE_ENOUGH < lateness:
            return together
    return striped


def _striped(flows: Flows, network: Network, scale: float) -> tuple[Flows, float]:
    """Also the time that fair sharing then takes, over the time that was planned."""
    channels = find_channels(flows)
    convoy, flow_convoy = _convoys(flows, channels)
    count = int(convoy.max()) + 1
    size = largest_by(convoy, channels.size, count).astype(np.float64)
    affordable = np.clip(size * scale // tuning.SMALLEST_STRIPE, 1, tuning.MAX_WEIGHT).astype(int)
    stripes = np.clip(largest_by(convoy, _streams(channels, network), count), 1, affordable)
    lateness = 1.0
    if 1 < count <= _MAX_CONVOYS:
        lateness, stripes = _weigh(channels, network, convoy, size, stripes, affordable)
    if stripes.max() > 1:
        flows = _cut(flows, np.append(stripes, 1)[flow_convoy], flow_convoy, scale)
    return flows, lateness


def _keep_apart(flows: Flows, scale: float) -> Flows:
    """Flows that start on different connections stay on different ones, while lanes last."""
    roots = flows.first_stage[:-1]
    uses_nccl = np.logical_or.reduceat(flows.transport == Transport.NCCL, roots)
    goes_on = (np.maximum.reduceat(flows.depth, roots) > 1) & ~uses_nccl
    chosen = np.flatnonzero(goes_on & (flows.size * scale >= tuning.SMALLEST_PART))
    if len(chosen) < 2:
        return flows
    channels = find_channels(flows)
    convoy, first = _convoys(flows, channels)[1][chosen], channels.of_stage[roots[chosen] + 1]
    example, start = distinct(convoy, first)
    room = max(tuning.MAX_LANES // _lanes(channels, channels.depth > 1), 1)
    stripe = flows.stripe.copy()
    stripe[chosen] = rank_within(convoy[example])[start] % min(room, tuning.MAX_STREAMS)
    return replace(flows, stripe=stripe) if stripe.any() else flows


def _convoys(flows: Flows, channels: Channels) -> tuple[Ints, Ints]:
    """Flows that share a connection advance as one. Each channel's convoy, and each flow's."""
    hops = np.flatnonzero(channels.of_stage != NONE)
    channel, count = channels.of_stage[hops], len(channels.size)
    label = components(channel, count + flows.flow[hops])
    convoy = np.unique(label[:count], return_inverse=True)[1]
    flow_convoy = np.full(len(flows.group), NONE)
    flow_convoy[flows.flow[hops]] = convoy[channel]
    return convoy, flow_convoy


def _streams(channels: Channels, network: Network) -> Ints:
    """How many connections each channel needs to carry its share of its two NICs."""
    streams = np.ones(len(channels.size), np.int64)
    tcp = (channels.transport == Transport.TCP) & (channels.out_port != NONE)
    size, sent, received = (
        channels.size[tcp],
        2 * channels.out_port[tcp],
        2 * channels.in_port[tcp] + 1,
    )
    shares = [size / np.bincount(nic, size)[nic] for nic in (sent, received)]
    speed = np.minimum(shares[0] * network.bandwidth[sent], shares[1] * network.bandwidth[received])
    wanted = np.minimum(speed / tuning.STREAM_BANDWIDTH, shares[0] * tuning.MAX_STREAMS)
    streams[tcp] = np.ceil(wanted - 0.25)
    return streams


def _weigh(
    channels: Channels, network: Network, convoy: Ints, size: Floats, streams: Ints, most: Ints
) -> tuple[float, Ints]:
    """Stripes for each convoy that keep all to the plan, and come as near as they can to `streams`.

    All would keep to it if each connection had as much to carry as any other. So the next stripe
    goes to the late convoy with the fullest connections, or else to one that lacks streams.
    """
    work = _work(channels, network, convoy)
    planned = np.bincount(work.resource, work.seconds).max()
    shortest = np.maximum(largest_by(work.job, work.seconds, len(size)), planned * 1e-9)
    stripes = np.ones_like(streams)
    tried = []
    for _ in range(_MAX_TRIES):
        finish = finish_times(work, size / stripes, shortest)
        tried.append((float(finish.max() / planned), stripes))
        late = finish > planned * _CLOSE_ENOUGH
        wanting = (late if late.any() else stripes < streams) & (stripes < most)
        stripes = stripes + (np.arange(len(size)) == np.argmax(size / stripes * wanting))
        # Keeping to the plan is worth more lanes than another stream is.
        room = tuning.MAX_OWN_LANES if late.any() else tuning.MAX_LANES
        if not wanting.any() or _lanes(channels, stripes[convoy]) > room:
            break
    least = min(lateness for lateness, _ in tried)
    good = [each for each in tried if each[0] <= least * _CLOSE_ENOUGH]
    return min(good, key=lambda each: np.maximum(streams - each[1], 0).sum())


def _lanes(channels: Channels, stripes: NDArray[Any]) -> int:
    """The most connections that any device would have in one direction."""
    return int(max(np.bincount(end, stripes).max() for end in (channels.sender, channels.receiver)))


def _work(channels: Channels, network: Network, convoy: Ints) -> Work:
    between = np.flatnonzero(channels.out_port != NONE)
    hops = map(Hop, channels.out_port[between].tolist(), channels.in_port[between].tolist())
    uses = [
        (c, r) for c, hop in zip(between.tolist(), hops, strict=True) for r in network.uses([hop])
    ]
    channel, resource = np.array(uses).T
    example, row = distinct(convoy[channel], resource)
    seconds = np.bincount(row, channels.size[channel] / network.bandwidth[resource])
    return Work(convoy[channel[example]], resource[example], seconds.astype(float))


def _cut(flows: Flows, stripes: Ints, convoy: Ints, scale: float) -> Flows:
    """Large flows are cut into equal parts, and small ones are dealt out whole."""
    is_large = (flows.size * scale >= stripes * tuning.SMALLEST_PART) & (
        flows.size >= stripes * SLOT_ALIGNMENT
    )
    parts = np.where(is_large, stripes, 1)
    whole = np.repeat(np.arange(len(parts)), parts)
    part = ranges(np.zeros_like(parts), parts)
    step = (flows.size // parts // SLOT_ALIGNMENT * SLOT_ALIGNMENT)[whole]
    start = flows.start[whole] + part * step
    stop = np.where(part == parts[whole] - 1, flows.stop[whole], start + step)
    turn = np.empty_like(convoy)
    turn[np.argsort(convoy, kind="stable")] = np.arange(len(convoy))
    stripe = np.where(is_large[whole], part, (turn % stripes)[whole])
    stripe += flows.stripe[whole] * tuning.MAX_WEIGHT

    counts = np.diff(flows.first_stage)[whole]
    first = starts_of(counts)
    check_limit("MAX_STAGES", MAX_STAGES, int(first[-1]), "stages")
    rows = ranges(flows.first_stage[whole], counts)
    names = [field.name for field in fields(Flows)]
    stages = {name: getattr(flows, name)[rows] for name in names[names.index("flow") :]}
    moved = np.arange(len(rows)) - rows
    stages["parent"] = np.where(stages["parent"] == NONE, NONE, stages["parent"] + moved)
    stages["flow"] = np.repeat(np.arange(len(whole)), counts)
    return Flows(flows.group[whole], start, stop, stripe, first, **stages)
