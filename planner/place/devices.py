"""Turns routes between nodes into trees of devices, and spreads pieces inside each node."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from tensorway.core.cluster.topology import DeviceId, Node
from tensorway.planner.match.intersect import Matching
from tensorway.planner.model.network import Network, Tree
from tensorway.planner.model.resources import HOST, Resource, inner_resources, place_of
from tensorway.planner.place.intranode.choose import Relief
from tensorway.planner.place.intranode.multi_tree import PARTS, InnerTree
from tensorway.planner.place.intranode.problem import Link, Spread
from tensorway.planner.tuning import WORTHWHILE

NONE = -1


class Vertex(NamedTuple):
    """A stage of a flow, and the hop that feeds it."""

    parent: int
    device: int
    party: int = NONE  # of a relay
    duplicate: int = 0
    out_port: int = NONE  # inside a node
    in_port: int = NONE
    depth: int = 0  # hops over channels from the source


# Parents first. The first vertex stands for the source, which each flow fills in for itself.
Shape = list[Vertex]
_ROOT = Vertex(NONE, NONE)


class Sink(NamedTuple):
    party: int
    duplicate: int
    device: int


class Devices:
    """Numbers the devices of all nodes, node by node."""

    def __init__(self, network: Network) -> None:
        self.ids = [DeviceId(node.name, d.name) for node in network.nodes for d in node.devices]
        self.registers = [device.registers for node in network.nodes for device in node.devices]
        self.number = {device: number for number, device in enumerate(self.ids)}
        self.node_of = [network.number[device.node] for device in self.ids]
        self.place = [place_of(device.name) for device in self.ids]


class Placer:
    def __init__(
        self, matching: Matching, network: Network, devices: Devices, relief: Relief
    ) -> None:
        self._relief = relief
        self._turn_ends: dict[int, list[int]] = {}
        self._crowds = matching.crowds
        self._network = network
        self._devices = devices
        self.device_of = [devices.number[party.device] for party in matching.parties]
        self._set_of = [party.set_name for party in matching.parties]
        self._members: dict[int, dict[int, list[Sink]]] = {}
        self._arrivals: dict[tuple[int, int, bool], Shape] = {}
        self._sent: defaultdict[int, float] = defaultdict(float)
        self._received: defaultdict[int, float] = defaultdict(float)

    def members(self, crowd: int) -> dict[int, list[Sink]]:
        """By node."""
        if crowd not in self._members:
            by_node = self._members[crowd] = {}
            previous, duplicate = NONE, 0
            for party in self._crowds[crowd]:
                previous, duplicate = party, duplicate + 1 if party == previous else 0
                sink = Sink(party, duplicate, self.device_of[party])
                by_node.setdefault(self._devices.node_of[sink.device], []).append(sink)
        return self._members[crowd]

    def pick_supplier(self, crowd: int, node: int, size: float) -> int:
        """Of the node's holders, one that can send, of the first set, and the least busy."""
        holders = self.members(crowd)[node]
        first_set = self._set_of[holders[0].party]
        chosen = min(
            holders,
            key=lambda holder: (
                not self._devices.registers[holder.device].sizes,
                self._set_of[holder.party] != first_set,
                self._sent[holder.device],
            ),
        )
        self._sent[chosen.device] += size
        return chosen.party

    def turn_ends(self, crowd: int) -> list[int]:
        """The parts after which one of the crowd's nodes takes its bytes in by another tree."""
        if crowd not in self._turn_ends:
            ends = {end for node in self.members(crowd) for _, end in self._turns(crowd, node)}
            self._turn_ends[crowd] = sorted(ends | {PARTS})
        return self._turn_ends[crowd]

    def across(self, tree: Tree, crowd: int, from_gpu: bool, size: float, part: int) -> Shape:
        """The devices for a tree with one root, which enters each node once."""
        node_of, sinks = self._network.node_of, self.members(crowd)
        shape = [_ROOT]
        entry_of = {node_of[tree[0].sender]: 0}
        for out_port, in_port in tree:
            parent, node = entry_of[node_of[out_port]], node_of[in_port]
            on_gpu = self._is_gpu(shape[parent].device) if parent else from_gpu
            entry = entry_of[node] = len(shape)
            depth = shape[parent].depth + 1
            if node not in sinks:
                relay = self._pick_receiver(self._devices_of(node), on_gpu, size)
                shape.append(Vertex(parent, relay, NONE, 0, out_port, in_port, depth))
                continue
            head, *rest = self._turn(crowd, node, part) or self._arrival(crowd, node, on_gpu, size)
            shape.append(Vertex(parent, *head[1:4], out_port, in_port, depth))
            shape += [Vertex(v.parent + entry, *v[1:6], v.depth + depth) for v in rest]
        return shape

    def local_deliveries(
        self, suppliers: int, sinks: int, node: int, size: float
    ) -> Iterator[tuple[int, list[Sink]]]:
        """(a supplier, the sinks that it serves) on a node that holds the piece itself."""
        place = self._devices.place
        near: dict[str, int] = {}
        for holder in self.members(suppliers)[node]:
            near.setdefault(place[holder.device], holder.party)
        served: dict[int, list[Sink]] = {}
        far = []
        for sink in self.members(sinks)[node]:
            if place[sink.device] in near:
                served.setdefault(near[place[sink.device]], []).append(sink)
            else:
                far.append(sink)
        yield from served.items()
        if far and node not in self._relief:
            yield self.pick_supplier(suppliers, node, size), far

    def local_spread(self, suppliers: int, sinks: int, node: int) -> Spread | None:
        """What `local_deliveries` leaves to the trees of a relieved node."""
        if node not in self._relief:
            return None
        holders = self._places(suppliers, node)
        needers = self._places(sinks, node) - holders
        return Spread(holders, needers) if needers else None

    def along(
        self, forest: InnerTree, suppliers: int, sinks: int, node: int
    ) -> Iterator[tuple[int, Shape]]:
        """(a supplier, its shape) for each holder that the links start from."""
        place = self._devices.place
        root_of: dict[str, str] = {}
        for sender, receiver in forest:
            root_of[receiver] = root_of.get(sender, sender)
        for root in dict.fromkeys(root_of.values()):
            holder = next(h for h in self.members(suppliers)[node] if place[h.device] == root)
            served = [s for s in self.members(sinks)[node] if root_of.get(place[s.device]) == root]
            links = [link for link in forest if root_of[link[1]] == root]
            yield holder.party, self._follow(Vertex(NONE, holder.device), served, links)

    def within(self, node: int, deliveries: Sequence[tuple[int, list[Sink], float]]) -> list[Shape]:
        """A shape for each (supplier, sinks, bytes): direct sends, unless passing on is faster."""
        roots = [Vertex(NONE, self.device_of[supplier]) for supplier, _, _ in deliveries]
        sizes = [size for _, _, size in deliveries]
        direct, passed_on = (
            [self._spread(root, d[1], may_pass) for root, d in zip(roots, deliveries, strict=True)]
            for may_pass in (False, True)
        )
        if direct == passed_on:
            return direct
        seconds = [self._busiest(node, shapes, sizes) for shapes in (direct, passed_on)]
        return passed_on if seconds[1] < seconds[0] * WORTHWHILE else direct

    def _busiest(self, node: int, shapes: list[Shape], sizes: list[float]) -> float:
        seconds: defaultdict[Resource, float] = defaultdict(float)
        ids = self._devices.ids
        for shape, size in zip(shapes, sizes, strict=True):
            for vertex in shape[1:]:
                ends = ids[shape[vertex.parent].device].name, ids[vertex.device].name
                for resource in inner_resources(self._network.nodes[node], *ends):
                    seconds[resource] += size / resource.bandwidth
        return max(seconds.values())

    def _places(self, crowd: int, node: int) -> frozenset[str]:
        return frozenset(self._devices.place[each.device] for each in self.members(crowd)[node])

    def _turns(self, crowd: int, node: int) -> list[tuple[InnerTree, int]]:
        if node not in self._relief:
            return []
        return self._relief[node].get(Spread(frozenset(), self._places(crowd, node)), [])

    def _turn(self, crowd: int, node: int, part: int) -> Shape | None:
        """How a relieved node takes this part from the network."""
        tree = next((tree for tree, end in self._turns(crowd, node) if part <= end), None)
        if tree is None:
            return None
        (_, entry), *links = tree
        sinks = self.members(crowd)[node]
        head = next(sink for sink in sinks if self._devices.place[sink.device] == entry)
        root = Vertex(NONE, head.device, head.party, head.duplicate)
        return self._follow(root, [sink for sink in sinks if sink is not head], links)

    def _arrival(self, crowd: int, node: int, from_gpu: bool, size: float) -> Shape:
        """One sink takes the piece from the network, and the others get it inside the node."""
        key = (crowd, node, from_gpu)
        if key not in self._arrivals:
            sinks = self.members(crowd)[node]
            device = self._pick_receiver((sink.device for sink in sinks), from_gpu, size)
            head = next(sink for sink in sinks if sink.device == device)
            rest = [sink for sink in sinks if sink is not head]
            root = Vertex(NONE, device, head.party, head.duplicate)
            self._arrivals[key] = self._spread(root, rest, True)
        return self._arrivals[key]

    def _pick_receiver(self, devices: Iterable[int], from_gpu: bool, size: float) -> int:
        def burden(device: int) -> tuple[bool, bool, float]:
            room = self._devices.registers[device].total
            load = (self._received[device] + size) / max(room, 1)
            return not room, self._is_gpu(device) != from_gpu, load

        chosen = min(devices, key=burden)
        self._received[chosen] += size
        return chosen

    def _spread(self, root: Vertex, sinks: list[Sink], may_pass: bool) -> Shape:
        devices = self._devices
        sinks = sorted(sinks, key=lambda sink: not devices.registers[sink.device].sizes)
        home = devices.place[root.device]
        node = self._network.nodes[devices.node_of[root.device]]
        others = [p for p in dict.fromkeys(devices.place[s.device] for s in sinks) if p != home]
        links = _fastest_links(node, home, others) if may_pass else [(home, p) for p in others]
        return self._follow(root, sinks, links)

    def _follow(self, root: Vertex, sinks: list[Sink], links: Iterable[Link]) -> Shape:
        """One hop into each place, and copies within it. A GPU with no sink relays."""
        devices = self._devices
        by_place: dict[str, list[Sink]] = {}
        for sink in sinks:
            by_place.setdefault(devices.place[sink.device], []).append(sink)
        shape = [root]
        head_of = {devices.place[root.device]: 0}
        for sender, place in links:
            if place in by_place:
                sink = by_place[place].pop(0)
            else:
                sink = Sink(NONE, 0, devices.number[DeviceId(devices.ids[root.device].node, place)])
            parent = head_of[sender]
            head_of[place] = len(shape)
            depth = shape[parent].depth + 1
            shape.append(Vertex(parent, sink.device, sink.party, sink.duplicate, depth=depth))
        for place, rest in by_place.items():
            head = head_of[place]
            depth = shape[head].depth
            shape += [Vertex(head, s.device, s.party, s.duplicate, depth=depth) for s in rest]
        return shape

    def _devices_of(self, node: int) -> list[int]:
        described = self._network.nodes[node]
        return [self._devices.number[DeviceId(described.name, d.name)] for d in described.devices]

    def _is_gpu(self, device: int) -> bool:
        return self._devices.place[device] != HOST


def _fastest_links(node: Node, home: str, others: list[str]) -> list[tuple[str, str]]:
    """Prim's tree over a node's places, where a link gets slower each time that it is used."""
    used: Counter[Resource] = Counter()
    # Starting after `home` makes the chains of different roots follow one ring.
    waiting = sorted(others, key=lambda place: (place < home, place))
    offers = {(home, place): inner_resources(node, home, place) for place in waiting}
    links = []
    while waiting:
        link = min(offers, key=lambda link: max((used[r] + 1) / r.bandwidth for r in offers[link]))
        used.update(offers[link])
        links.append(link)
        joined = link[1]
        waiting.remove(joined)
        offers = {pair: resources for pair, resources in offers.items() if pair[1] != joined}
        offers |= {(joined, place): inner_resources(node, joined, place) for place in waiting}
    return links
