"""Builds the flows of one way to place a copy: straight to the sinks, or along rails.

`choose` calls it for each way that it tries.
"""

from collections.abc import Sequence

import numpy as np

from tensorway.planner.arrays import Ints, columns_of, distinct, distinct_in_order
from tensorway.planner.match.matching import Matching
from tensorway.planner.model.network import Network, Tree
from tensorway.planner.place.devices import NONE, Devices, DeviceTree, PlacedRank, Placer
from tensorway.planner.place.flows import FlowRow, Flows, lay_out
from tensorway.planner.place.intranode.choose import TreesByNode
from tensorway.planner.place.intranode.problem import IntranodeDemand
from tensorway.planner.place.portions import Portions, divide, routed_portions, shares_of
from tensorway.planner.place.rails.assign import assign_rails
from tensorway.planner.place.rails.gpus import Rails
from tensorway.planner.place.rails.trees import RailTrees, without_root
from tensorway.planner.route.demands import Demand, Routing, node_pairs


class FlowBuilder:
    """Collects flows and their trees of devices. It builds only once."""

    def __init__(
        self, matching: Matching, network: Network, devices: Devices, trees_by_node: TreesByNode
    ) -> None:
        self._matching = matching
        self._groups = matching.groups
        self._network = network
        self._devices = devices
        self._trees_by_node = trees_by_node
        self._placer = Placer(matching, network, devices, trees_by_node)
        self._device_of = np.array(self._placer.device_of, np.int64)
        self._local: list[FlowRow] = []
        self._routed: list[Ints] = []  # tables of [column of FlowRow, flow]
        self._device_trees: list[DeviceTree] = []

    def build(
        self, demands: Sequence[Demand], routing: Routing, rails: Rails | None = None
    ) -> Flows:
        self._add_local_flows()
        portions, trees = routed_portions(
            self._matching, self._network, self._placer, demands, routing, rails is not None
        )
        if rails is not None:
            portions = self._add_flows_on_rails(portions, trees, rails)
        self._add_straight_flows(portions, trees)
        table = np.concatenate((columns_of(self._local, len(FlowRow._fields)), *self._routed), 1)
        return lay_out(table, self._device_trees, self._device_of, self._network, self._devices)

    def _add_local_flows(self) -> None:
        """Add the flows for the pieces that a node both holds and needs."""
        placer = self._placer
        pairs, pair = node_pairs(self._matching, self._network)
        is_local = np.array([not set(held).isdisjoint(needed) for held, needed in pairs], bool)
        by_node: dict[int, list[tuple[int, tuple[int, list[PlacedRank], int]]]] = {}
        divided: dict[tuple[int, IntranodeDemand], list[int]] = {}
        for number in np.flatnonzero(is_local[pair]).tolist():
            group = self._groups[number]
            holders, sinks = placer.members(group.suppliers), placer.members(group.sinks)
            for node in holders.keys() & sinks.keys():
                if demand := placer.local_demand(group.suppliers, group.sinks, node):
                    divided.setdefault((node, demand), []).append(number)
                for send in placer.local_sends(group.suppliers, group.sinks, node, group.size):
                    by_node.setdefault(node, []).append((number, (*send, group.size)))
        for node, found in by_node.items():
            device_trees = placer.trees_within_node(node, [send for _, send in found])
            for (number, (supplier, _, size)), device_tree in zip(found, device_trees, strict=True):
                self._local.append(FlowRow(number, 0, size, supplier, len(self._device_trees)))
                self._device_trees.append(device_tree)
        for (node, demand), numbers in divided.items():
            self._add_divided_flows(node, demand, numbers)

    def _add_divided_flows(self, node: int, demand: IntranodeDemand, numbers: list[int]) -> None:
        trees, ends = zip(*self._trees_by_node[node][demand], strict=True)
        sizes = self._groups.size[numbers].tolist()
        for position, index, start, stop in divide(sizes, shares_of(ends)):
            number = numbers[position]
            group = self._groups[number]
            for supplier, device_tree in self._placer.trees_from_holders(
                trees[index], group.suppliers, group.sinks, node
            ):
                self._local.append(FlowRow(number, start, stop, supplier, len(self._device_trees)))
                self._device_trees.append(device_tree)

    def _add_straight_flows(self, portions: Portions, trees: list[Tree]) -> None:
        """Add flows that go from their supplier to a sink of the next node, on whatever rail."""
        sinks = self._groups.sinks[portions.group]
        from_gpu = self._devices.is_gpu[self._device_of[portions.supplier]]
        first, kind = distinct_in_order(portions.tree, sinks, from_gpu, portions.part)
        columns = (portions.tree, sinks, from_gpu, portions.stop - portions.start, portions.part)
        device_trees = [
            self._placer.tree_between_nodes(trees[tree], *rest)
            for tree, *rest in zip(*(column[first].tolist() for column in columns), strict=True)
        ]
        unused = np.full_like(kind, NONE)
        self._add_routed(portions, device_trees, kind, unused, unused)

    def _add_flows_on_rails(self, portions: Portions, trees: list[Tree], rails: Rails) -> Portions:
        """Add flows for the portions that can travel on rails, and return the other portions."""
        (portions, entry, onward), rest = assign_rails(
            portions, trees, self._groups, self._placer, rails
        )
        numbers: dict[Tree, int] = {}
        shape = np.array([numbers.setdefault(without_root(tree), len(numbers)) for tree in trees])
        shapes, rail_trees = list(numbers), RailTrees(rails, self._placer)
        columns = (shape[portions.tree], self._groups.sinks[portions.group], entry, onward)
        example, kind = distinct(*columns)
        device_trees = [
            rail_trees.build(shapes[number], *others)
            for number, *others in zip(*(each[example].tolist() for each in columns), strict=True)
        ]
        port = np.array([tree[0].sender for tree in trees])[portions.tree]
        example, row = distinct(port, entry)
        roots = np.array(self._network.node_of)[port[example]]
        relays = np.fromiter(map(rails.gpu, roots.tolist(), entry[example].tolist()), np.int64)
        self._add_routed(portions, device_trees, kind, relays[row], port)
        return rest

    def _add_routed(
        self,
        portions: Portions,
        device_trees: list[DeviceTree],
        kind: Ints,
        relay: Ints,
        port: Ints,
    ) -> None:
        """Add a flow for each portion. `kind` is its index in `device_trees`."""
        columns = (portions.group, portions.start, portions.stop, portions.supplier)
        self._routed.append(np.stack((*columns, kind + len(self._device_trees), relay, port)))
        self._device_trees += device_trees
