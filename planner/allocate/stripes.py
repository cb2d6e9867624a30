"""Cuts flows into stripes, each of which gets its own TCP connections.

`passes` calls `add_stripes` before channels get their lanes. There are three reasons to stripe:
- One TCP connection cannot fill a fast link.
- TCP shares a busy link equally among connections. A path that is planned to take more of the link
  than another therefore needs more connections, or it falls behind and its other links sit idle.
- That sharing is only roughly equal from moment to moment. If flows arrive on two connections and
  leave on one, that one sits idle whenever the flow whose chunk is next has fallen behind.

Flows that share a channel advance together. A **component** is a set of flows and channels that are
tied together in this way, and all of it gets the same number of stripes.
"""

from dataclasses import fields, replace
from math import ceil
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tensorway.core.cluster.registers import SLOT_ALIGNMENT
from tensorway.core.cluster.topology import TransportKind
from tensorway.core.limits import check_limit
from tensorway.planner import tuning
from tensorway.planner.allocate.channels import Channels, find_channels
from tensorway.planner.arrays import (
    Floats,
    Ints,
    components,
    distinct,
    index_within,
    largest_by,
    ranges,
    starts_of,
)
from tensorway.planner.limits import MAX_STAGES
from tensorway.planner.model.fair_share import Work, finish_times
from tensorway.planner.model.network import Hop, Network
from tensorway.planner.model.resources import TCP_CONNECTION_BANDWIDTH
from tensorway.planner.place.devices import NONE
from tensorway.planner.place.flows import Flows

# A time up to this multiple of the planned time counts as on time.
_TOLERATED_SLOWDOWN = 1.004
# These bound the planning time that `_balance_stripes` takes.
_MAX_TRIES = 60
_MAX_COMPONENTS = 100


def add_stripes(flows: Flows, network: Network, scale: float) -> Flows:
    if (
        not _is_tcp_between_nodes(flows).any()
        or flows.size.sum() * scale < 2 * tuning.SMALLEST_STRIPE
    ):
        return flows
    apart = _keep_apart(flows, scale)
    striped, slowdown = _striped(apart, network, scale)
    if slowdown > _TOLERATED_SLOWDOWN and apart is not flows:
        # Flows that share a connection advance at the planned ratio, which can be worth more than
        # keeping them apart. Try that too.
        together, their_slowdown = _striped(flows, network, scale)
        if their_slowdown * _TOLERATED_SLOWDOWN < slowdown:
            return together
    return striped


def _is_tcp_between_nodes(hops: Flows | Channels) -> NDArray[np.bool_]:
    is_tcp: NDArray[np.bool_] = hops.transport == TransportKind.TCP
    return is_tcp & (hops.out_port != NONE)


def _striped(flows: Flows, network: Network, scale: float) -> tuple[Flows, float]:
    """Return the striped flows, and their time under fair sharing divided by the planned time."""
    channels = find_channels(flows)
    component, flow_component = _find_components(flows, channels)
    count = int(component.max()) + 1
    size = largest_by(component, channels.size, count).astype(np.float64)
    needed = largest_by(component, _connections_needed(channels, network), count)
    needed = np.minimum(needed, _most_stripes(flows, channels, needed[component]))
    most = np.maximum(needed, tuning.MAX_STRIPES)
    affordable = np.clip(size * scale // tuning.SMALLEST_STRIPE, 1, most).astype(int)
    stripes = np.clip(needed, 1, affordable)
    slowdown = 1.0
    if 1 < count <= _MAX_COMPONENTS:
        slowdown, stripes = _balance_stripes(
            channels, network, component, size, stripes, affordable
        )
    if stripes.max() > 1:
        flows = _cut(flows, np.append(stripes, 1)[flow_component], flow_component, scale)
    return flows, slowdown


def _keep_apart(flows: Flows, scale: float) -> Flows:
    """Give different stripes to flows that start on different channels, as far as lanes allow."""
    roots = flows.first_stage[:-1]
    uses_nccl = np.logical_or.reduceat(flows.transport == TransportKind.NCCL, roots)
    goes_on = (np.maximum.reduceat(flows.depth, roots) > 1) & ~uses_nccl
    chosen = np.flatnonzero(goes_on & (flows.size * scale >= tuning.SMALLEST_PART))
    if len(chosen) < 2:
        return flows
    channels = find_channels(flows)
    component = _find_components(flows, channels)[1][chosen]
    first = channels.of_stage[roots[chosen] + 1]
    example, start = distinct(component, first)
    room = max(tuning.MAX_LANES // _lanes(channels, channels.depth > 1), 1)
    stripe = flows.stripe.copy()
    stripe[chosen] = index_within(component[example])[start] % min(
        room, tuning.MAX_PAIR_CONNECTIONS
    )
    return replace(flows, stripe=stripe) if stripe.any() else flows


def _find_components(flows: Flows, channels: Channels) -> tuple[Ints, Ints]:
    """Return the component of each channel, and that of each flow (NONE if it has no channel)."""
    hops = np.flatnonzero(channels.of_stage != NONE)
    channel, count = channels.of_stage[hops], len(channels.size)
    label = components(channel, count + flows.flow[hops])
    component = np.unique(label[:count], return_inverse=True)[1]
    flow_component = np.full(len(flows.group), NONE)
    flow_component[flows.flow[hops]] = component[channel]
    return component, flow_component


def _connections_needed(channels: Channels, network: Network) -> Ints:
    """Return how many connections each channel needs to carry its share of its two NICs."""
    needed = np.ones(len(channels.size), np.int64)
    tcp = _is_tcp_between_nodes(channels)
    size, sent, received = (
        channels.size[tcp],
        2 * channels.out_port[tcp],
        2 * channels.in_port[tcp] + 1,
    )
    shares = [size / np.bincount(nic, size)[nic] for nic in (sent, received)]
    speed = np.minimum(shares[0] * network.bandwidth[sent], shares[1] * network.bandwidth[received])
    wanted = np.minimum(
        speed / tuning.CONNECTION_BANDWIDTH, shares[0] * tuning.MAX_PAIR_CONNECTIONS
    )
    needed[tcp] = np.ceil(wanted - 0.25)
    # A GPU's worker handles every chunk on one thread, so more connections would not help it.
    fast = (speed > TCP_CONNECTION_BANDWIDTH) & (not network.has_gpu_ranks)
    for channel, each in zip(np.flatnonzero(tcp)[fast].tolist(), speed[fast].tolist(), strict=True):
        hop = Hop(int(channels.out_port[channel]), int(channels.in_port[channel]))
        # All of a node's connections on a network share one NIC, and perhaps a slower uplink.
        links = (network.nic(used, "", is_nccl=False).bandwidth for used in network.uses([hop]))
        needed[channel] = max(needed[channel], ceil(min(each, *links) / TCP_CONNECTION_BANDWIDTH))
    return needed


def _most_stripes(flows: Flows, channels: Channels, needed: Ints) -> int:
    """Return a cap on stripes that keeps the plan small, and gives each connection its own lane."""
    most = min(int(needed.max()), tuning.MAX_STRIPED_STAGES // len(flows.flow))
    while most > tuning.MAX_PAIR_CONNECTIONS:
        if _lanes(channels, np.clip(needed, 1, most)) <= tuning.MAX_UNSHARED_LANES:
            return most
        most = min(most - 1, tuning.MAX_UNSHARED_LANES)
    return tuning.MAX_PAIR_CONNECTIONS


def _balance_stripes(
    channels: Channels, network: Network, component: Ints, size: Floats, needed: Ints, most: Ints
) -> tuple[float, Ints]:
    """Choose each component's number of stripes, and return the slowdown and those numbers.

    The first aim is that all components finish in the planned time, which they would if every
    connection carried equally many bytes. So stripes are added one at a time, each to the late
    component with the most bytes for each connection. If none is late, the stripe goes to a
    component that has fewer than `needed`.
    """
    work = _work(channels, network, component)
    planned = np.bincount(work.resource, work.seconds).max()
    shortest = np.maximum(largest_by(work.job, work.seconds, len(size)), planned * 1e-9)
    unstriped = _seconds_on_one_connection(channels, network, component)
    stripes = np.ones_like(needed)
    tried = []
    for _ in range(_MAX_TRIES + int(np.maximum(needed - tuning.MAX_PAIR_CONNECTIONS, 0).sum())):
        finish = finish_times(work, size / stripes, np.maximum(shortest, unstriped / stripes))
        tried.append((float(finish.max() / planned), stripes))
        late = finish > planned * _TOLERATED_SLOWDOWN
        candidates = (late if late.any() else stripes < needed) & (stripes < most)
        stripes = stripes + (np.arange(len(size)) == np.argmax(size / stripes * candidates))
        # Finishing on time, or filling a very fast link, justifies more lanes than usual.
        is_urgent = late.any() or needed.max() > tuning.MAX_PAIR_CONNECTIONS
        room = tuning.MAX_UNSHARED_LANES if is_urgent else tuning.MAX_LANES
        if not candidates.any() or _lanes(channels, stripes[component]) > room:
            break
    least = min(slowdown for slowdown, _ in tried)
    good = [each for each in tried if each[0] <= least * _TOLERATED_SLOWDOWN]
    return min(good, key=lambda each: np.maximum(needed - each[1], 0).sum())


def _seconds_on_one_connection(channels: Channels, network: Network, component: Ints) -> Floats:
    """For each component, return the least time that its largest channel takes unstriped."""
    # As in `_connections_needed`, more connections would not help a GPU's worker.
    size = channels.size * (_is_tcp_between_nodes(channels) & (not network.has_gpu_ranks))
    return largest_by(component, size, int(component.max()) + 1) / TCP_CONNECTION_BANDWIDTH


def _lanes(channels: Channels, stripes: NDArray[Any]) -> int:
    """Return the most channels that any device would have in one direction."""
    return int(max(np.bincount(end, stripes).max() for end in (channels.sender, channels.receiver)))


def _work(channels: Channels, network: Network, component: Ints) -> Work:
    between = np.flatnonzero(channels.out_port != NONE)
    hops = map(Hop, channels.out_port[between].tolist(), channels.in_port[between].tolist())
    uses = [
        (c, r) for c, hop in zip(between.tolist(), hops, strict=True) for r in network.uses([hop])
    ]
    channel, resource = np.array(uses).T
    example, row = distinct(component[channel], resource)
    seconds = np.bincount(row, channels.size[channel] / network.bandwidth[resource])
    return Work(component[channel[example]], resource[example], seconds.astype(float))


def _cut(flows: Flows, stripes: Ints, component: Ints, scale: float) -> Flows:
    """Cut large flows into equal parts, and give small flows whole to the stripes in turn."""
    is_large = (flows.size * scale >= stripes * tuning.SMALLEST_PART) & (
        flows.size >= stripes * SLOT_ALIGNMENT
    )
    parts = np.where(is_large, stripes, 1)
    whole = np.repeat(np.arange(len(parts)), parts)
    part = ranges(np.zeros_like(parts), parts)
    step = (flows.size // parts // SLOT_ALIGNMENT * SLOT_ALIGNMENT)[whole]
    start = flows.start[whole] + part * step
    stop = np.where(part == parts[whole] - 1, flows.stop[whole], start + step)
    turn = np.empty_like(component)
    turn[np.argsort(component, kind="stable")] = np.arange(len(component))
    stripe = np.where(is_large[whole], part, (turn % stripes)[whole])
    stripe += flows.stripe[whole] * tuning.MAX_UNSHARED_LANES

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
