"""`tensorway probe`: each link's real bandwidth, beside what was declared."""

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
from tensorway.cli.jobs.agent_calls import NodeCalls, parts_by_node
from tensorway.cli.views.job import JobView
from tensorway.client.control import Control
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
# A slow link is measured well enough by fewer copies.
_SECONDS_PER_LINK = 2.0


class _Link(NamedTuple):
    sender: str
    receiver: str
    networks: tuple[str, ...]  # two across an uplink
    declared: float | None  # the narrowest on the way; None if a part declares none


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
        help="every pair of a network's nodes, and not just each node to the next",
    )
    parser.add_argument(
        "--timeout",
        type=options.seconds,
        default=120.0,
        metavar="SECONDS",
        help="the most that one copy may take (default: %(default)g)",
    )
    options.add_json(parser)
    options.add_access(parser)


def run(args: argparse.Namespace) -> int:
    if not args.size:
        raise InputError("--size must be above zero")
    view = JobView(args.json)
    rows = args.report["links"] = []
    with options.connect(args) as control, NodeCalls(control, args.timeout) as calls:
        topology = control.topology()
        links = [*_network_links(topology, args.all_pairs), *_uplinks(topology)]
        if not links:
            raise InputError("there is nothing to probe: no two ready nodes share a link")
        prefix = f"probe-{secrets.token_hex(4)}"
        nodes = {node for link in links for node in link[:2]}
        calls.ask({node: _temporary_sets(prefix, node, topology, args.size) for node in nodes})
        for link in links:
            with view.busy(f"Measuring {link.sender} to {link.receiver}"):
                rows.append(_row(link, control, topology, prefix, args))
    view.console.print(_table(rows))
    if failed := [row for row in rows if row["error"]]:
        raise TensorwayError("\n".join(f"{x['from']} to {x['to']}: {x['error']}" for x in failed))
    if args.json:
        print(json.dumps(args.report))
    return 0


def _members(topology: Topology) -> dict[str, dict[str, float | None]]:
    members: dict[str, dict[str, float | None]] = {}
    for node in sorted(topology.nodes, key=lambda node: node.name):
        for member in node.networks:
            members.setdefault(member.network, {})[node.name] = member.bandwidth
    return dict(sorted(members.items()))


def _network_links(topology: Topology, all_pairs: bool) -> Iterator[_Link]:
    """A ring measures every NIC in both directions."""
    for network, members in _members(topology).items():
        nodes = list(members)
        ring = zip(nodes, nodes[1:] + nodes[:1], strict=True)
        for sender, receiver in permutations(nodes, 2) if all_pairs else ring:
            if sender != receiver:
                declared = _narrowest(members[sender], members[receiver])
                yield _Link(sender, receiver, (network,), declared)


def _uplinks(topology: Topology) -> Iterator[_Link]:
    """Between the fastest node of each side that has no other way across."""
    members = _members(topology)
    for uplink in topology.uplinks:
        for near, far in (uplink.between, uplink.between[::-1]):
            here, there = members.get(near, {}), members.get(far, {})
            pairs = product(sorted(here.keys() - there.keys()), sorted(there.keys() - here.keys()))
            links = [
                _Link(a, b, (near, far), _narrowest(here[a], uplink.bandwidth, there[b]))
                for a, b in pairs
            ]
            if links:
                yield max(links, key=lambda link: link.declared or 0)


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


def _row(
    link: _Link, control: Control, topology: Topology, prefix: str, args: argparse.Namespace
) -> dict[str, Any]:
    row: dict[str, Any] = {"from": link.sender, "to": link.receiver, "networks": link.networks}
    row["declared"] = link.declared
    try:
        seconds = _fastest_copy(link, control, topology, prefix, args.timeout)
    except TensorwayError as error:
        return row | {"measured": None, "error": str(error)}
    return row | {"measured": args.size / seconds, "error": None}


def _fastest_copy(
    link: _Link, control: Control, topology: Topology, prefix: str, timeout: float
) -> float:
    """The first copy also plans and connects, so there are always at least two."""
    others = tuple(topology.by_name.keys() - {link.sender, link.receiver})
    hints = Hints(forbid_relays=others, only_networks=link.networks)
    times: list[float] = []
    while len(times) < 2 or (len(times) < _COPIES and sum(times) < _SECONDS_PER_LINK):
        started = time.perf_counter()
        transfer = control.copy(
            f"{prefix}-from-{link.sender}", [f"{prefix}-to-{link.receiver}"], hints=hints
        )
        try:
            transfer.wait(timeout)
        finally:
            if not transfer.done():
                transfer.cancel()
        times.append(time.perf_counter() - started)
        hops = {(hop.sender, hop.receiver) for hop in transfer.result.traffic}
        if hops != {(link.sender, link.receiver)}:
            raise TensorwayError(f"the bytes took another way: {sorted(hops)}")
    return min(times)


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
