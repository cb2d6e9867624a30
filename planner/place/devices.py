"""Turns trees of nodes into trees of devices.

`builder` asks a `Placer` which device sends, receives or relays on each node, and how a piece
reaches the node's other ranks. A piece enters a node once, and enters each location (a GPU, or the
host) once. Ranks at the same location copy it from each other.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from tensorway.core.cluster.topology import DeviceId, Node
from tensorway.planner.arrays import Ints
from tensorway.planner.match.matching import Matching
from tensorway.planner.model.network import Hop, Network, Tree
from tensorway.planner.model.resources import HOST, Resource, inner_resources, location_of
from tensorway.planner.place.intranode.choose import TreesByNode
from tensorway.planner.place.intranode.multi_tree import PARTS, IntranodeTree
from tensorway.planner.place.intranode.problem import IntranodeDemand, IntranodeHop
from tensorway.planner.tuning import MAX_TIME_RATIO

NONE = -1


class Vertex(NamedTuple):
    """A stage of a flow, together with the hop that feeds it."""

    parent: int
    device: int
    rank: int = NONE  # an index into Matching.ranks; NONE for a relay
    duplicate: int = 0
    out_port: int = NONE  # Both ports are NONE for a hop inside a node.
    in_port: int = NONE
    depth: int = 0  # rises with each hop between two locations on the way from the source


# Parents come before their children. The first vertex is a placeholder for the source, so that
# flows from different source ranks can share one tree.
DeviceTree = list[Vertex]
ROOT = Vertex(NONE, NONE)


def graft(device_tree: DeviceTree, parent: int, hop: Hop, inside: DeviceTree) -> None:
    """Append the tree `inside` one node, and feed its root from the vertex `parent` by `hop`."""
    (head, *rest), first, depth = inside, len(device_tree), device_tree[parent].depth + 1
    device_tree.append(Vertex(parent, head.device, head.rank, head.duplicate, *hop, depth))
    device_tree += [
        Vertex(v.parent + first, v.device, v.rank, v.duplicate, NONE, NONE, v.depth + depth)
        for v in rest
    ]


class PlacedRank(NamedTuple):
    """A rank and its device. `duplicate` picks among the rank's shards that contain the piece."""

    rank: int
    duplicate: int
    device: int


class Devices:
    """Numbers the devices of all nodes, node by node."""

    def __init__(self, network: Network) -> None:
        self.ids = [DeviceId(node.name, d.name) for node in network.nodes for d in node.devices]
        self.registers = [device.registers for node in network.nodes for device in node.devices]
        self.number = {device: number for number, device in enumerate(self.ids)}
        self.node_of = [network.number[device.node] for device in self.ids]
        self.location = [location_of(device.name) for device in self.ids]
        self.is_gpu = np.array([location != HOST for location in self.location], bool)
        caps = [network.nodes[node].max_communicators for node in self.node_of]
        self.max_communicators = np.array(caps, np.int64)


class Placer:
    """Picks devices, and counts the bytes given to each so as to balance them."""

    def __init__(
        self, matching: Matching, network: Network, devices: Devices, trees_by_node: TreesByNode
    ) -> None:
        self._trees_by_node = trees_by_node
        self.has_several_trees = bool(trees_by_node)
        self._part_ends: dict[int, list[int]] = {}
        self._rank_groups = matching.rank_groups
        self._network = network
        self._devices = devices
        self.device_of = [devices.number[rank.device] for rank in matching.ranks]
        self._set_of = [rank.set_name for rank in matching.ranks]
        self._members: dict[int, dict[int, list[PlacedRank]]] = {}
        self._single_entries: dict[tuple[int, int, bool], DeviceTree] = {}
        self._sent: defaultdict[int, float] = defaultdict(float)
        self._received: defaultdict[int, float] = defaultdict(float)

    def members(self, rank_group: int) -> dict[int, list[PlacedRank]]:
        """Return the ranks of a rank group, by node."""
        if rank_group not in self._members:
            by_node = self._members[rank_group] = {}
            previous, duplicate = NONE, 0
            for rank in self._rank_groups[rank_group]:
                previous, duplicate = rank, duplicate + 1 if rank == previous else 0
                sink = PlacedRank(rank, duplicate, self.device_of[rank])
                by_node.setdefault(self._devices.node_of[sink.device], []).append(sink)
        return self._members[rank_group]

    def pick_supplier(self, rank_group: int, node: int, size: float) -> int:
        """Choose the rank of this node that sends the pieces.

        It prefers a rank whose device has registers, then one of the first set, then the least
        busy.
        """
        holders = self.members(rank_group)[node]
        first_set = self._set_of[holders[0].rank]
        chosen = min(
            holders,
            key=lambda holder: (
                not self._devices.registers[holder.device].sizes,
                self._set_of[holder.rank] != first_set,
                self._sent[holder.device],
            ),
        )
        self._sent[chosen.device] += size
        return chosen.rank

    def pick_suppliers(self, rank_groups: Ints, nodes: Ints, sizes: Ints) -> Ints:
        """Call `pick_supplier` for each row, unless no row has a choice."""
        only = [ranks[0] if len(ranks) == 1 else NONE for ranks in self._rank_groups]
        suppliers = np.array(only, np.int64)[rank_groups]
        if (suppliers != NONE).all():
            return suppliers
        picked = map(self.pick_supplier, rank_groups.tolist(), nodes.tolist(), sizes.tolist())
        return np.fromiter(picked, np.int64)

    def part_ends(self, rank_group: int) -> list[int]:
        """Return the points, out of PARTS, at which any node of the rank group changes trees."""
        if rank_group not in self._part_ends:
            ends = {
                end
                for node in self.members(rank_group)
                for _, end in self._entry_trees(rank_group, node)
            }
            self._part_ends[rank_group] = sorted(ends | {PARTS})
        return self._part_ends[rank_group]

    def tree_between_nodes(
        self, tree: Tree, rank_group: int, from_gpu: bool, size: float, part: int
    ) -> DeviceTree:
        """Choose the devices for a tree of nodes that has one root and enters each node once."""
        node_of, sinks = self._network.node_of, self.members(rank_group)
        device_tree = [ROOT]
        entry_of = {node_of[tree[0].sender]: 0}
        for hop in tree:
            parent, node = entry_of[node_of[hop.sender]], node_of[hop.receiver]
            on_gpu = self._is_gpu(device_tree[parent].device) if parent else from_gpu
            entry_of[node] = len(device_tree)
            if node in sinks:
                inside = self._entry_for_part(rank_group, node, part)
                inside = inside or self._single_entry(rank_group, node, on_gpu, size)
            else:
                inside = [Vertex(NONE, self._pick_receiver(self._devices_of(node), on_gpu, size))]
            graft(device_tree, parent, hop, inside)
        return device_tree

    def tree_from(self, device: int, rank_group: int) -> DeviceTree:
        """Return a tree from `device` to its node's sinks. If it has no sink, it is a relay."""
        sinks = self.members(rank_group)[self._devices.node_of[device]]
        head = next((sink for sink in sinks if sink.device == device), PlacedRank(NONE, 0, device))
        rest = [sink for sink in sinks if sink is not head]
        return self._single_tree(Vertex(NONE, device, head.rank, head.duplicate), rest, True)

    def local_sends(
        self, suppliers: int, sinks: int, node: int, size: float
    ) -> Iterator[tuple[int, list[PlacedRank]]]:
        """Yield (supplier, the sinks that it serves) for a node that holds the pieces itself.

        On a node with several trees, sinks away from every holder are left to `local_demand`.
        """
        location = self._devices.location
        near: dict[str, int] = {}
        for holder in self.members(suppliers)[node]:
            near.setdefault(location[holder.device], holder.rank)
        served: dict[int, list[PlacedRank]] = {}
        far = []
        for sink in self.members(sinks)[node]:
            if location[sink.device] in near:
                served.setdefault(near[location[sink.device]], []).append(sink)
            else:
                far.append(sink)
        yield from served.items()
        if far and node not in self._trees_by_node:
            yield self.pick_supplier(suppliers, node, size), far

    def local_demand(self, suppliers: int, sinks: int, node: int) -> IntranodeDemand | None:
        """Return the demand that `local_sends` leaves to the node's several trees, if any."""
        if node not in self._trees_by_node:
            return None
        holders = self._locations(suppliers, node)
        destinations = self._locations(sinks, node) - holders
        return IntranodeDemand(holders, destinations) if destinations else None

    def trees_from_holders(
        self, forest: IntranodeTree, suppliers: int, sinks: int, node: int
    ) -> Iterator[tuple[int, DeviceTree]]:
        """Yield (supplier, tree of devices) for each holder that is a root of `forest`."""
        location = self._devices.location
        root_of: dict[str, str] = {}
        for sender, receiver in forest:
            root_of[receiver] = root_of.get(sender, sender)
        for root in dict.fromkeys(root_of.values()):
            holder = next(h for h in self.members(suppliers)[node] if location[h.device] == root)
            served = [
                s for s in self.members(sinks)[node] if root_of.get(location[s.device]) == root
            ]
            hops = [hop for hop in forest if root_of[hop[1]] == root]
            yield holder.rank, self._follow(Vertex(NONE, holder.device), served, hops)

    def trees_within_node(
        self, node: int, sends: Sequence[tuple[int, list[PlacedRank], float]]
    ) -> list[DeviceTree]:
        """Return a tree for each (supplier, sinks, bytes) inside one node.

        Suppliers send directly, unless it is clearly faster for sinks to pass the bytes on.
        """
        roots = [Vertex(NONE, self.device_of[supplier]) for supplier, _, _ in sends]
        sizes = [size for _, _, size in sends]
        direct, passed_on = (
            [self._single_tree(root, d[1], may_pass) for root, d in zip(roots, sends, strict=True)]
            for may_pass in (False, True)
        )
        if direct == passed_on:
            return direct
        seconds = [self._busiest(node, device_trees, sizes) for device_trees in (direct, passed_on)]
        return passed_on if seconds[1] < seconds[0] * MAX_TIME_RATIO else direct

    def _busiest(self, node: int, device_trees: list[DeviceTree], sizes: list[float]) -> float:
        seconds: defaultdict[Resource, float] = defaultdict(float)
        ids = self._devices.ids
        for device_tree, size in zip(device_trees, sizes, strict=True):
            for vertex in device_tree[1:]:
                ends = ids[device_tree[vertex.parent].device].name, ids[vertex.device].name
                for resource in inner_resources(self._network.nodes[node], *ends):
                    seconds[resource] += size / resource.bandwidth
        return max(seconds.values())

    def _locations(self, rank_group: int, node: int) -> frozenset[str]:
        return frozenset(
            self._devices.location[each.device] for each in self.members(rank_group)[node]
        )

    def _entry_trees(self, rank_group: int, node: int) -> list[tuple[IntranodeTree, int]]:
        if node not in self._trees_by_node:
            return []
        return self._trees_by_node[node].get(
            IntranodeDemand(frozenset(), self._locations(rank_group, node)), []
        )

    def _entry_for_part(self, rank_group: int, node: int, part: int) -> DeviceTree | None:
        """Return the tree by which this part enters a node that has several, or else None."""
        tree = next(
            (tree for tree, end in self._entry_trees(rank_group, node) if part <= end), None
        )
        if tree is None:
            return None
        (_, entry), *hops = tree
        sinks = self.members(rank_group)[node]
        head = next(sink for sink in sinks if self._devices.location[sink.device] == entry)
        root = Vertex(NONE, head.device, head.rank, head.duplicate)
        return self._follow(root, [sink for sink in sinks if sink is not head], hops)

    def _single_entry(self, rank_group: int, node: int, from_gpu: bool, size: float) -> DeviceTree:
        """Return a tree in which one sink receives from the network and passes the piece on."""
        key = (rank_group, node, from_gpu)
        if key not in self._single_entries:
            sinks = self.members(rank_group)[node]
            device = self._pick_receiver((sink.device for sink in sinks), from_gpu, size)
            self._single_entries[key] = self.tree_from(device, rank_group)
        return self._single_entries[key]

    def _pick_receiver(self, devices: Iterable[int], from_gpu: bool, size: float) -> int:
        def preference(device: int) -> tuple[bool, bool, float]:
            room = self._devices.registers[device].total
            load = (self._received[device] + size) / max(room, 1)
            return not room, self._is_gpu(device) != from_gpu, load

        chosen = min(devices, key=preference)
        self._received[chosen] += size
        return chosen

    def _single_tree(self, root: Vertex, sinks: list[PlacedRank], may_pass: bool) -> DeviceTree:
        devices = self._devices
        sinks = sorted(sinks, key=lambda sink: not devices.registers[sink.device].sizes)
        home = devices.location[root.device]
        node = self._network.nodes[devices.node_of[root.device]]
        others = [p for p in dict.fromkeys(devices.location[s.device] for s in sinks) if p != home]
        passes_on = may_pass and len(others) > 1
        hops = _fastest_tree(node, home, others) if passes_on else [(home, p) for p in others]
        return self._follow(root, sinks, hops)

    def _follow(
        self, root: Vertex, sinks: list[PlacedRank], hops: Iterable[IntranodeHop]
    ) -> DeviceTree:
        """Build the tree of devices that follows `hops` between locations.

        One sink at each location receives, and the others there copy from it. A GPU that has no
        sink acts as a relay.
        """
        devices = self._devices
        by_location: dict[str, list[PlacedRank]] = {}
        for sink in sinks:
            by_location.setdefault(devices.location[sink.device], []).append(sink)
        device_tree = [root]
        head_of = {devices.location[root.device]: 0}
        for sender, location in hops:
            if location in by_location:
                sink = by_location[location].pop(0)
            else:
                sink = PlacedRank(
                    NONE, 0, devices.number[DeviceId(devices.ids[root.device].node, location)]
                )
            parent = head_of[sender]
            head_of[location] = len(device_tree)
            depth = device_tree[parent].depth + 1
            device_tree.append(Vertex(parent, sink.device, sink.rank, sink.duplicate, depth=depth))
        for location, rest in by_location.items():
            head = head_of[location]
            depth = device_tree[head].depth
            device_tree += [Vertex(head, s.device, s.rank, s.duplicate, depth=depth) for s in rest]
        return device_tree

    def _devices_of(self, node: int) -> list[int]:
        described = self._network.nodes[node]
        return [self._devices.number[DeviceId(described.name, d.name)] for d in described.devices]

    def _is_gpu(self, device: int) -> bool:
        return self._devices.location[device] != HOST


def _fastest_tree(node: Node, home: str, others: list[str]) -> list[tuple[str, str]]:
    """Build a tree over a node's locations by Prim's algorithm. Each use makes a link slower."""
    used: Counter[Resource] = Counter()
    # The order starts just after `home`, so that chains from different roots follow the same ring.
    waiting = sorted(others, key=lambda location: (location < home, location))
    candidates = {(home, location): inner_resources(node, home, location) for location in waiting}
    hops = []
    while waiting:
        hop = min(
            candidates, key=lambda hop: max((used[r] + 1) / r.bandwidth for r in candidates[hop])
        )
        used.update(candidates[hop])
        hops.append(hop)
        joined = hop[1]
        waiting.remove(joined)
        candidates = {
            pair: resources for pair, resources in candidates.items() if pair[1] != joined
        }
        candidates |= {
            (joined, location): inner_resources(node, joined, location) for location in waiting
        }
    return hops
