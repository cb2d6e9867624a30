"""Pass 3: merge the pieces of each route into flows, and lay all their stages out as columns."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain, pairwise
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tensorway.core.cluster.registers import SLOT_ALIGNMENT
from tensorway.core.cluster.topology import Transport
from tensorway.core.limits import check_limit
from tensorway.planner.arrays import Ints, distinct, ranges, starts_of
from tensorway.planner.limits import MAX_STAGES
from tensorway.planner.match.intersect import Matching
from tensorway.planner.model.network import Hop, Network, Tree
from tensorway.planner.model.resources import HOST
from tensorway.planner.place.devices import NONE, Devices, Placer, Shape, Sink, Vertex
from tensorway.planner.place.intranode.choose import Relief, relieve
from tensorway.planner.place.intranode.multi_tree import PARTS
from tensorway.planner.place.intranode.problem import Spread
from tensorway.planner.route.demands import Demand, Route, Routing, busy_seconds

# Two routes do not divide a group if one would get less than this much of its own bytes from it.
_SLIVER = 0.002
NO_CHANNEL = 0


class _Flow(NamedTuple):
    group: int
    start: int
    stop: int
    supplier: int
    shape: int


@dataclass(frozen=True, eq=False)
class Flows:
    # A row for each flow.
    group: Ints
    start: Ints
    stop: Ints
    stripe: Ints
    first_stage: Ints  # and last the count of all stages
    # A row for each stage, flow by flow and parents first: the fields of `Vertex`.
    flow: Ints
    parent: Ints
    device: Ints
    party: Ints
    duplicate: Ints
    out_port: Ints
    in_port: Ints
    depth: Ints
    transport: NDArray[np.uint8]  # of the hop that feeds it; NO_CHANNEL for a source or a copy

    @cached_property
    def size(self) -> Ints:
        return self.stop - self.start


def pack(
    matching: Matching,
    network: Network,
    devices: Devices,
    demands: Sequence[Demand],
    routing: Routing,
    max_paths: int | None,
) -> Flows:
    """One tree inside each node; or several, where its links would then hold the copy back."""
    check_limit("MAX_STAGES", MAX_STAGES, matching.fewest_stages, "stages")
    flows = _Packer(matching, network, devices, {}).pack(demands, routing)
    if max_paths is not None or not (hops := _inner_hops(flows, devices)):
        return flows
    enough = float(busy_seconds(network, demands, routing).max(initial=0))
    relief = relieve(matching, network, hops, enough)
    return _Packer(matching, network, devices, relief).pack(demands, routing) if relief else flows


def _inner_hops(flows: Flows, devices: Devices) -> dict[tuple[int, str, str], int]:
    """The bytes of each (node, sender, receiver) that takes a link inside the node."""
    stages = np.flatnonzero((flows.out_port == NONE) & (flows.transport != NO_CHANNEL))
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


class _Packer:
    def __init__(
        self, matching: Matching, network: Network, devices: Devices, relief: Relief
    ) -> None:
        self._relief = relief
        self._flows: list[_Flow] = []
        self._groups = matching.groups
        self._network = network
        self._devices = devices
        self._placer = Placer(matching, network, devices, relief)
        self._shapes: list[Shape] = []

    def pack(self, demands: Sequence[Demand], routing: Routing) -> Flows:
        self.add_local_flows()
        for demand, routes in zip(demands, routing, strict=True):
            self.add_routed_flows(demand, routes)
        return self.lay_out(self.staggered())

    def add_local_flows(self) -> None:
        placer = self._placer
        by_node: dict[int, list[tuple[int, tuple[int, list[Sink], float]]]] = {}
        divided: dict[tuple[int, Spread], list[int]] = {}
        for number, group in enumerate(self._groups):
            holders, sinks = placer.members(group.suppliers), placer.members(group.sinks)
            for node in holders.keys() & sinks.keys():
                if spread := placer.local_spread(group.suppliers, group.sinks, node):
                    divided.setdefault((node, spread), []).append(number)
                for pair in placer.local_deliveries(group.suppliers, group.sinks, node, group.size):
                    by_node.setdefault(node, []).append((number, (*pair, group.size)))
        for node, found in by_node.items():
            shapes = placer.within(node, [delivery for _, delivery in found])
            for (number, (supplier, _, _)), shape in zip(found, shapes, strict=True):
                size = self._groups[number].size
                self._flows.append(_Flow(number, 0, size, supplier, len(self._shapes)))
                self._shapes.append(shape)
        for (node, spread), numbers in divided.items():
            self._add_divided_flows(node, spread, numbers)

    def _add_divided_flows(self, node: int, spread: Spread, numbers: list[int]) -> None:
        trees, ends = zip(*self._relief[node][spread], strict=True)
        sizes = [self._groups[number].size for number in numbers]
        for position, turn, start, stop in _divide(sizes, _shares(ends)):
            number = numbers[position]
            group = self._groups[number]
            for supplier, shape in self._placer.along(
                trees[turn], group.suppliers, group.sinks, node
            ):
                self._flows.append(_Flow(number, start, stop, supplier, len(self._shapes)))
                self._shapes.append(shape)

    def add_routed_flows(self, demand: Demand, routes: list[Route]) -> None:
        placer = self._placer
        forests = [_by_root(self._network, tree) for tree, _ in routes]
        shape_of: dict[tuple[int, int, int, bool, int], int] = {}
        for number, route, part, start, stop in self._portions(demand, routes):
            group = self._groups[number]
            for root, tree in forests[route].items():
                supplier = placer.pick_supplier(group.suppliers, root, stop - start)
                from_gpu = self._devices.place[placer.device_of[supplier]] != HOST
                key = (route, root, group.sinks, from_gpu, part)
                if key not in shape_of:
                    shape_of[key] = len(self._shapes)
                    shape = placer.across(tree, group.sinks, from_gpu, stop - start, part)
                    self._shapes.append(shape)
                self._flows.append(_Flow(number, start, stop, supplier, shape_of[key]))

    def _portions(
        self, demand: Demand, routes: list[Route]
    ) -> Iterator[tuple[int, int, int, int, int]]:
        """(group, route, part, start, stop), cut again wherever a node on the way changes trees."""
        sizes = [self._groups[number].size for number in demand.groups]
        uncut: dict[tuple[int, int], list[tuple[int, int, int]]] = {}
        for position, route, start, stop in _divide(sizes, [share for _, share in routes]):
            number = demand.groups[position]
            if self._relief:
                crowd = self._groups[number].sinks
                uncut.setdefault((route, crowd), []).append((number, start, stop))
            else:
                yield number, route, PARTS, start, stop
        for (route, crowd), portions in uncut.items():
            ends = self._placer.turn_ends(crowd)
            sizes = [stop - start for _, start, stop in portions]
            for position, turn, start, stop in _divide(sizes, _shares(ends)):
                number, offset, _ = portions[position]
                yield number, route, ends[turn], offset + start, offset + stop

    def staggered(self) -> list[_Flow]:
        """The flows in an order that has each device start with a different peer."""
        senders = np.array([self._placer.device_of[flow.supplier] for flow in self._flows])
        receivers = np.array([self._shapes[flow.shape][1].device for flow in self._flows])
        sender, receiver = (np.unique(end, return_inverse=True)[1] for end in (senders, receivers))
        turn = (receiver - sender) % (receiver.max(initial=0) + 1)
        return [self._flows[number] for number in np.argsort(turn, kind="stable").tolist()]

    def lay_out(self, flows: list[_Flow]) -> Flows:
        group, start, stop, supplier, shape = _columns(flows, len(_Flow._fields))
        vertices = _columns(list(chain.from_iterable(self._shapes)), len(Vertex._fields))
        lengths = np.array([len(each) for each in self._shapes], np.int64)
        counts = lengths[shape]
        first = starts_of(counts)
        check_limit("MAX_STAGES", MAX_STAGES, int(first[-1]), "stages")
        flow = np.repeat(np.arange(len(flows)), counts)
        rows = ranges(starts_of(lengths)[shape], counts)
        parent, device, party, *rest = (column[rows] for column in vertices)
        roots = first[:-1]
        parent += first[flow]
        parent[roots] = NONE
        party[roots] = supplier
        device[roots] = np.array(self._placer.device_of, np.int64)[supplier]
        duplicate, out_port, in_port, depth = rest
        transport = self._transports(parent, device, out_port, in_port, depth)
        stages = (flow, parent, device, party, duplicate, out_port, in_port, depth, transport)
        return Flows(group, start, stop, np.zeros_like(group), first, *stages)

    def _transports(
        self, parent: Ints, device: Ints, out_port: Ints, in_port: Ints, depth: Ints
    ) -> NDArray[np.uint8]:
        network = self._network
        is_gpu = np.array([place != HOST for place in self._devices.place], bool)[device]
        # The last entry answers for NONE: inside a node, two GPUs always use NCCL.
        serves_nccl = np.array(
            [
                network.nodes[node].gpu_transport(name) is Transport.NCCL
                for node, name in zip(network.node_of, network.network_of, strict=True)
            ]
            + [True]
        )
        nccl = is_gpu & is_gpu[parent] & serves_nccl[out_port] & serves_nccl[in_port]
        transport = np.where(nccl, Transport.NCCL, Transport.TCP).astype(np.uint8)
        transport[(parent == NONE) | (depth == depth[parent])] = NO_CHANNEL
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
    """Lay the groups end to end and cut them by the shares: (group, route, start, stop)."""
    total = sum(sizes)
    route, passed, due = 0, 0, shares[0] * total
    for group, size in enumerate(sizes):
        start = 0
        while route + 1 < len(shares):
            sliver = _SLIVER * total * min(shares[route : route + 2])
            cut = int(due - passed) // SLOT_ALIGNMENT * SLOT_ALIGNMENT
            if cut >= size - sliver:
                break
            if cut > start + sliver:
                yield group, route, start, cut
                start = cut
            route += 1
            due += shares[route] * total
        yield group, route, start, size
        passed += size
