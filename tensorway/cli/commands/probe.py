"""`tensorway probe` measures the bandwidth between nodes, and shows it beside the declared one.

It times real copies of a temporary set, between one pair of nodes at a time and with no relay.
"""

import argparse
import json
import secrets
import time
from collections.abc import Iterator
from itertools import permutations, product
from typing import Any, NamedTuple

from rich.table import Column, Table
from rich.text import Text

from tensorway.cli import options
from tensorway.cli.jobs.agent_calls import JobCalls, parts_by_node
from tensorway.cli.views.job import JobView
from tensorway.client.control import CoordinatorSession
from tensorway.core.cluster.topology import DEFAULT_BANDWIDTH, DeviceId, Node, Topology
from tensorway.core.errors import InputError, TensorwayError
from tensorway.core.plans.problem import Hints
from tensorway.core.tensors.box import Box
from tensorway.core.tensors.dtypes import DType
from tensorway.core.tensors.layout import Holding, RankLayout, SetLayout
from tensorway.core.units import format_bandwidth, parse_size
from tensorway.protos import jobs_pb2 as pb
from tensorway.telemetry.text import printable

_COPIES = 4
# After this long, no further copy is started, because a slow link is measured well enough by fewer.
_SECONDS_PER_PAIR = 2.0


class _NodePair(NamedTuple):
    sender: str
    receiver: str
    networks: tuple[str, ...]  # One network, or the two that an uplink joins.
    # The lowest declared bandwidth on the way, or None if some part of the way declares none.
    declared: float | None


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_coordinator(parser)
    parser.add_argument(
        "--size",
        type=options.checked(parse_size),
        default="64MiB",
        help="bytes in each copy; a node holds twice as many (default: %(default)s)",
    )
    parser.add_argument(
        "--all-pairs",
        action="store_true",
        help="measure every pair of a network's nodes, not just each node to the next",
    )
    options.add_seconds(parser, "--timeout", 120.0, "the most that one copy may take")
    options.add_json(parser)
    options.add_access(parser)


def run(args: argparse.Namespace) -> int:
    if not args.size:
        raise InputError("--size must be above zero")
    view = JobView(args.json)
    rows = args.report["links"] = []
    with options.connect(args) as control, JobCalls(control, args.timeout) as calls:
        topology = control.topology()
        links = [*_network_pairs(topology, args.all_pairs), *_uplink_pairs(topology)]
        if not links:
            raise InputError("there is nothing to probe: no two ready nodes share a link")
        prefix = f"probe-{secrets.token_hex(4)}"
        nodes = {node for pair in links for node in pair[:2]}
        calls.ask({node: _temporary_sets(prefix, node, topology, args.size) for node in nodes})
        for pair in links:
            with view.busy(f"Measuring {pair.sender} to {pair.receiver}"):
                rows.append(_measure(pair, control, topology, prefix, args))
    view.console.print(_table(rows))
    if failed := [row for row in rows if row["error"]]:
        raise TensorwayError("\n".join(f"{x['from']} to {x['to']}: {x['error']}" for x in failed))
    if args.json:
        print(json.dumps(args.report))
    return 0


def _members(topology: Topology) -> dict[str, dict[str, float | None]]:
    """Maps each network to its nodes, and each of those to its declared bandwidth there."""
    members: dict[str, dict[str, float | None]] = {}
    for node in sorted(topology.nodes, key=lambda node: node.name):
        for member in node.networks:
            members.setdefault(member.network, {})[node.name] = member.bandwidth
    return dict(sorted(members.items()))


def _network_pairs(topology: Topology, all_pairs: bool) -> Iterator[_NodePair]:
    """By default, pairs each node with the next in a ring, so every NIC both sends and receives.

    Two nodes that only dial out are instead each paired with a node that accepts connections.
    """
    for network, members in _members(topology).items():
        nodes = list(members)
        ring = zip(nodes, nodes[1:] + nodes[:1], strict=True)
        accepting = [name for name in nodes if _accepts(topology, name, network)]
        pairs = []
        for pair in permutations(nodes, 2) if all_pairs else ring:
            if set(pair).intersection(accepting):
                pairs.append(pair)
            elif accepting:
                pairs += [(pair[0], accepting[0]), (accepting[0], pair[1])]
        for sender, receiver in dict.fromkeys(pairs):
            if sender != receiver:
                declared = _narrowest(members[sender], members[receiver])
                yield _NodePair(sender, receiver, (network,), declared)


def _accepts(topology: Topology, node: str, network: str) -> bool:
    return topology.node(node).membership(network).inbound


def _uplink_pairs(topology: Topology) -> Iterator[_NodePair]:
    """Yields a pair for each direction of each uplink.

    It takes the fastest pair among the nodes that are on only one of the two networks, because a
    node on both would not use the uplink.
    """
    members = _members(topology)
    for uplink in topology.uplinks:
        for near, far in (uplink.between, uplink.between[::-1]):
            here, there = members.get(near, {}), members.get(far, {})
            pairs = product(sorted(here.keys() - there.keys()), sorted(there.keys() - here.keys()))
            links = [
                _NodePair(a, b, (near, far), _narrowest(here[a], uplink.bandwidth, there[b]))
                for a, b in pairs
                if _accepts(topology, a, near) or _accepts(topology, b, far)
            ]
            if links:
                yield max(links, key=lambda pair: pair.declared or 0)


def _narrowest(*bandwidths: float | None) -> float | None:
    return min(bandwidth or 0 for bandwidth in bandwidths) or None


def _temporary_sets(prefix: str, name: str, topology: Topology, size: int) -> pb.Request:
    node: Node = topology.node(name)
    device = DeviceId(name, min(node.devices, key=lambda each: not each.is_gpu).name)
    rank = RankLayout.of({"probe": Holding(DType.uint8, (size,), (Box.whole((size,)),))})
    parts = [
        parts_by_node(SetLayout(f"{prefix}-{role}-{name}", (rank,), (device,)), topology, template)
        for role, template in (("from", pb.Set(pattern=True)), ("to", pb.Set()))
    ]
    return pb.Request(create=pb.Sets(sets=[part[name] for part in parts]))


def _measure(
    pair: _NodePair,
    control: CoordinatorSession,
    topology: Topology,
    prefix: str,
    args: argparse.Namespace,
) -> dict[str, Any]:
    row: dict[str, Any] = {"from": pair.sender, "to": pair.receiver, "networks": pair.networks}
    row["declared"] = pair.declared
    try:
        speed = _best_speed(pair, control, topology, prefix, args.timeout)
    except TensorwayError as error:
        return row | {"measured": None, "error": str(error)}
    return row | {"measured": speed, "error": None}


def _best_speed(
    pair: _NodePair, control: CoordinatorSession, topology: Topology, prefix: str, timeout: float
) -> float:
    """Returns the bytes a second that crossed the link in the fastest copy, after any compression.

    There are always at least two copies, because the first also pays for planning and connecting.
    """
    others = tuple(topology.by_name.keys() - {pair.sender, pair.receiver})
    hints = Hints(forbid_relays=others, only_networks=pair.networks)
    times: list[float] = []
    while len(times) < 2 or (len(times) < _COPIES and sum(times) < _SECONDS_PER_PAIR):
        started = time.perf_counter()
        transfer = control.copy(
            f"{prefix}-from-{pair.sender}", [f"{prefix}-to-{pair.receiver}"], hints=hints
        )
        try:
            transfer.wait(timeout)
        finally:
            if not transfer.done():
                transfer.cancel()
        times.append(time.perf_counter() - started)
        hops = {(hop.sender, hop.receiver) for hop in transfer.result.traffic}
        if hops != {(pair.sender, pair.receiver)}:
            raise TensorwayError(f"the bytes took another way: {sorted(hops)}")
    return sum(hop.bytes for hop in transfer.result.traffic) / min(times)


def _table(rows: list[dict[str, Any]]) -> Table:
    figures = (Column(name, justify="right") for name in ("Declared", "Measured", "Ratio"))
    table = Table("From", "To", "Network", *figures, box=None, pad_edge=False)
    for row in rows:
        expected, measured = row["declared"] or DEFAULT_BANDWIDTH, row["measured"]
        declared = format_bandwidth(expected)
        cells = [row["from"], row["to"], " + ".join(row["networks"])]
        cells.append(declared if row["declared"] else f"none ({declared} assumed)")
        cells += (
            [format_bandwidth(measured), f"{measured / expected:.0%}"] if measured else ["failed"]
        )
        style = "" if measured and measured >= 0.8 * expected else "yellow"
        table.add_row(*(Text(printable(cell)) for cell in cells), style=style)
    return table
