"""Divides the pieces among their routes to make flows, and stores all their stages as columns.

`passes` calls `place_flows`. A flow is a range of the bytes of one group of pieces, with one tree
of devices. Flows are cut only at multiples of SLOT_ALIGNMENT, so no element is ever split.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain, pairwise
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tensorway.core.cluster.registers import SLOT_ALIGNMENT
from tensorway.core.cluster.topology import TransportKind
from tensorway.core.limits import check_limit
from tensorway.planner.arrays import Ints, distinct, ranges, starts_of
from tensorway.planner.limits import MAX_STAGES
from tensorway.planner.match.matching import Matching
from tensorway.planner.model.network import Hop, Network, Tree
from tensorway.planner.model.resources import HOST
from tensorway.planner.place.devices import NONE, Devices, DeviceTree, PlacedRank, Placer, Vertex
from tensorway.planner.place.intranode.choose import TreesByNode, choose_intranode_trees
from tensorway.planner.place.intranode.multi_tree import PARTS
from tensorway.planner.place.intranode.problem import IntranodeDemand
from tensorway.planner.route.demands import Demand, Route, Routing, busy_seconds

# A group of pieces is not cut between two routes if one part would be less than this fraction of
# the smaller route's bytes.
_SMALLEST_SHARE = 0.002
NO_CHANNEL = 0


class _Flow(NamedTuple):
    group: int
    start: int
    stop: int
    supplier: int
    device_tree: int


@dataclass(frozen=True, eq=False)
class Flows:
    # These columns have a row for each flow.
    group: Ints
    start: Ints
    stop: Ints
    stripe: Ints
    first_stage: Ints  # It has one more entry at the end: the number of all stages.
    # These columns have a row for each stage, flow by flow and parents first. See `Vertex`.
    flow: Ints
    parent: Ints
    device: Ints
    rank: Ints
    duplicate: Ints
    out_port: Ints
    in_port: Ints
    depth: Ints
    # The transport of the hop that feeds the stage. It is NO_CHANNEL for a source or a copy.
    transport: NDArray[np.uint8]

    @cached_property
    def size(self) -> Ints:
        return self.stop - self.start


def place_flows(
    matching: Matching,
    network: Network,
    devices: Devices,
    demands: Sequence[Demand],
    routing: Routing,
    max_paths: int | None,
) -> Flows:
    """Return the flows of the whole copy.

    They are first built with one tree inside each node. If some node's own links would then limit
    the copy, they are built again with several trees inside that node.
    """
    check_limit("MAX_STAGES", MAX_STAGES, matching.fewest_stages, "stages")
    flows = _FlowBuilder(matching, network, devices, {}).build(demands, routing)
    if max_paths is not None or not (hops := _inner_hops(flows, devices)):
        return flows
    enough = float(busy_seconds(network, demands, routing).max(initial=0))
    trees_by_node = choose_intranode_trees(matching, network, hops, enough)
    return (
        _FlowBuilder(matching, network, devices, trees_by_node).build(demands, routing)
        if trees_by_node
        else flows
    )


def _inner_hops(flows: Flows, devices: Devices) -> dict[tuple[int, str, str], int]:
    """Return the bytes that cross links inside nodes, by (node, sender, receiver)."""
    moves = flows.depth > flows.depth[flows.parent]
    stages = np.flatnonzero((flows.out_port == NONE) & moves)
    if not len(stages):
        return {}
    sender, receiver = flows.device[flows.parent[stages]], flows.device[stages]
    example, row = distinct(sender, receiver)
    sizes = np.bincount(row, flows.size[flows.flow[stages]]).tolist()
    pairs = zip(sender[example].tolist(), receiver[example].tolist(), sizes, strict=True)
    return {
        (devices.node_of[a], devices.ids[a].name, devices.ids[b].name): int(size)
        for a, b, size in pairs
    }


class _FlowBuilder:
    def __init__(
        self, matching: Matching, network: Network, devices: Devices, trees_by_node: TreesByNode
    ) -> None:
        self._trees_by_node = trees_by_node
        self._flows: list[_Flow] = []
        self._groups = matching.groups
        self._network = network
        self._devices = devices
        self._placer = Placer(matching, network, devices, trees_by_node)
        self._device_trees: list[DeviceTree] = []

    def build(self, demands: Sequence[Demand], routing: Routing) -> Flows:
        self.add_local_flows()
        for demand, routes in zip(demands, routing, strict=True):
            self.add_routed_flows(demand, routes)
        return self.lay_out(self.staggered())

    def add_local_flows(self) -> None:
        """Add the flows for the pieces that a node both holds and needs."""
        placer = self._placer
        by_node: dict[int, list[tuple[int, tuple[int, list[PlacedRank], float]]]] = {}
        divided: dict[tuple[int, IntranodeDemand], list[int]] = {}
        for number, group in enumerate(self._groups):
            holders, sinks = placer.members(group.suppliers), placer.members(group.sinks)
            for node in holders.keys() & sinks.keys():
                if demand := placer.local_demand(group.suppliers, group.sinks, node):
                    divided.setdefault((node, demand), []).append(number)
                for pair in placer.local_sends(group.suppliers, group.sinks, node, group.size):
                    by_node.setdefault(node, []).append((number, (*pair, group.size)))
        for node, found in by_node.items():
            device_trees = placer.trees_within_node(node, [send for _, send in found])
            for (number, (supplier, _, _)), device_tree in zip(found, device_trees, strict=True):
                size = self._groups[number].size
                self._flows.append(_Flow(number, 0, size, supplier, len(self._device_trees)))
                self._device_trees.append(device_tree)
        for (node, demand), numbers in divided.items():
            self._add_divided_flows(node, demand, numbers)

    def _add_divided_flows(self, node: int, demand: IntranodeDemand, numbers: list[int]) -> None:
        trees, ends = zip(*self._trees_by_node[node][demand], strict=True)
        sizes = [self._groups[number].size for number in numbers]
        for position, index, start, stop in _divide(sizes, _shares(ends)):
            number = numbers[position]
            group = self._groups[number]
            for supplier, device_tree in self._placer.trees_from_holders(
                trees[index], group.suppliers, group.sinks, node
            ):
                self._flows.append(_Flow(number, start, stop, supplier, len(self._device_trees)))
                self._device_trees.append(device_tree)

    def add_routed_flows(self, demand: Demand, routes: list[Route]) -> None:
        placer = self._placer
        forests = [_by_root(self._network, tree) for tree, _ in routes]
        device_tree_of: dict[tuple[int, int, int, bool, int], int] = {}
        for number, route, part, start, stop in self._portions(demand, routes):
            group = self._groups[number]
            for root, tree in forests[route].items():
                supplier = placer.pick_supplier(group.suppliers, root, stop - start)
                from_gpu = self._devices.location[placer.device_of[supplier]] != HOST
                key = (route, root, group.sinks, from_gpu, part)
                if key not in device_tree_of:
                    device_tree_of[key] = len(self._device_trees)
                    device_tree = placer.tree_between_nodes(
                        tree, group.sinks, from_gpu, stop - start, part
                    )
                    self._device_trees.append(device_tree)
                self._flows.append(_Flow(number, start, stop, supplier, device_tree_of[key]))

    def _portions(
        self, demand: Demand, routes: list[Route]
    ) -> Iterator[tuple[int, int, int, int, int]]:
        """Divide a demand among its routes, and yield (group, route, part, start, stop).

        A route's bytes are cut again wherever a node with several trees changes to its next tree.
        """
        sizes = [self._groups[number].size for number in demand.groups]
        uncut: dict[tuple[int, int], list[tuple[int, int, int]]] = {}
        for position, route, start, stop in _divide(sizes, [share for _, share in routes]):
            number = demand.groups[position]
            if self._trees_by_node:
                rank_group = self._groups[number].sinks
                uncut.setdefault((route, rank_group), []).append((number, start, stop))
            else:
                yield number, route, PARTS, start, stop
        for (route, rank_group), portions in uncut.items():
            ends = self._placer.part_ends(rank_group)
            sizes = [stop - start for _, start, stop in portions]
            for position, index, start, stop in _divide(sizes, _shares(ends)):
                number, offset, _ = portions[position]
                yield number, route, ends[index], offset + start, offset + stop

    def staggered(self) -> list[_Flow]:
        """Order the flows so that each device starts by sending to a different peer."""
        senders = np.array([self._placer.device_of[flow.supplier] for flow in self._flows])
        receivers = np.array(
            [self._device_trees[flow.device_tree][1].device for flow in self._flows]
        )
        sender, receiver = (np.unique(end, return_inverse=True)[1] for end in (senders, receivers))
        index = (receiver - sender) % (receiver.max(initial=0) + 1)
        return [self._flows[number] for number in np.argsort(index, kind="stable").tolist()]

    def lay_out(self, flows: list[_Flow]) -> Flows:
        group, start, stop, supplier, device_tree = _columns(flows, len(_Flow._fields))
        vertices = _columns(list(chain.from_iterable(self._device_trees)), len(Vertex._fields))
        lengths = np.array([len(each) for each in self._device_trees], np.int64)
        counts = lengths[device_tree]
        first = starts_of(counts)
        check_limit("MAX_STAGES", MAX_STAGES, int(first[-1]), "stages")
        flow = np.repeat(np.arange(len(flows)), counts)
        rows = ranges(starts_of(lengths)[device_tree], counts)
        parent, device, rank, *rest = (column[rows] for column in vertices)
        roots = first[:-1]
        parent += first[flow]
        parent[roots] = NONE
        rank[roots] = supplier
        device[roots] = np.array(self._placer.device_of, np.int64)[supplier]
        duplicate, out_port, in_port, depth = rest
        transport = self._transports(parent, device, rank, out_port, in_port, depth)
        stages = (flow, parent, device, rank, duplicate, out_port, in_port, depth, transport)
        return Flows(group, start, stop, np.zeros_like(group), first, *stages)

    def _transports(
        self, parent: Ints, device: Ints, rank: Ints, out_port: Ints, in_port: Ints, depth: Ints
    ) -> NDArray[np.uint8]:
        network, devices = self._network, self._devices
        moves = (parent != NONE) & (depth != depth[parent])
        between_gpus = moves & devices.is_gpu[device] & devices.is_gpu[device[parent]]
        transport = np.where(moves, TransportKind.TCP, NO_CHANNEL).astype(np.uint8)
        transport[between_gpus] = TransportKind.NCCL

        crossing = np.flatnonzero(between_gpus & (out_port != NONE))
        example, row = distinct(out_port[crossing], in_port[crossing])
        hops = map(Hop, out_port[crossing[example]].tolist(), in_port[crossing[example]].tolist())
        by_nccl = np.array([network.joins_by_nccl(hop) for hop in hops], bool)
        transport[crossing[~by_nccl[row]]] = TransportKind.TCP

        # A sink copies straight from a source on another GPU, if it has peer access to it.
        from_source = between_gpus & (out_port == NONE) & (parent[parent] == NONE)
        inner = np.flatnonzero(from_source & (rank != NONE))
        sender, receiver = device[parent[inner]], device[inner]
        example, row = distinct(sender, receiver)
        are_peers = [
            network.nodes[devices.node_of[a]].has_peer_access(
                devices.location[a], devices.location[b]
            )
            for a, b in zip(sender[example].tolist(), receiver[example].tolist(), strict=True)
        ]
        transport[inner[np.array(are_peers, bool)[row]]] = NO_CHANNEL
        return transport


def _columns(rows: Sequence[tuple[int, ...]], width: int) -> Ints:
    flat = np.fromiter(chain.from_iterable(rows), np.int64, len(rows) * width)
    return flat.reshape(-1, width).T.copy()


def _by_root(network: Network, forest: Tree) -> dict[int, Tree]:
    root_of: dict[int, int] = {}
    trees: dict[int, list[Hop]] = {}
    for hop in forest:
        sender = network.node_of[hop.sender]
        root = root_of[network.node_of[hop.receiver]] = root_of.get(sender, sender)
        trees.setdefault(root, []).append(hop)
    return {root: tuple(hops) for root, hops in trees.items()}


def _shares(ends: Sequence[int]) -> list[float]:
    return [(end - start) / PARTS for start, end in pairwise((0, *ends))]


def _divide(sizes: list[int], shares: list[float]) -> Iterator[tuple[int, int, int, int]]:
    """Lay the groups end to end, cut them by the shares, and yield (group, route, start, stop)."""
    total = sum(sizes)
    route, passed, due = 0, 0, shares[0] * total
    for group, size in enumerate(sizes):
        start = 0
        while route + 1 < len(shares):
            too_small = _SMALLEST_SHARE * total * min(shares[route : route + 2])
            cut = int(due - passed) // SLOT_ALIGNMENT * SLOT_ALIGNMENT
            if cut >= size - too_small:
                break
            if cut > start + too_small:
                yield group, route, start, cut
                start = cut
            route += 1
            due += shares[route] * total
        yield group, route, start, size
        passed += size
