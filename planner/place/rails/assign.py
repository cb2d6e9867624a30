"""Gives each portion an entry rail and an onward rail, and cuts it where it needs several.

Between nodes that have few neighbours, bytes enter on the rail of their sinks, so they are
regrouped only once. Where a node is crowded, all the bytes between two nodes keep to one rail, and
are regrouped at both ends. A GPU then talks to only its share of its node's neighbours.
"""

from collections import Counter
from collections.abc import Collection
from functools import cache, partial
from typing import NamedTuple

import numpy as np

from tensorway.planner.arrays import Ints, distinct
from tensorway.planner.match.matching import PieceGroups
from tensorway.planner.model.network import Hop, Tree
from tensorway.planner.model.resources import Resource, inner_resources
from tensorway.planner.place.devices import NONE, Placer
from tensorway.planner.place.portions import Portions
from tensorway.planner.place.rails.balance import Claim, Links, RailLoads
from tensorway.planner.place.rails.gpus import Rails


class OnRails(NamedTuple):
    portions: Portions
    entry: Ints  # the rail of each portion, as far as its first destination nodes
    onward: Ints  # and from there on


def assign_rails(
    portions: Portions, trees: list[Tree], groups: PieceGroups, placer: Placer, rails: Rails
) -> tuple[OnRails, Portions]:
    """Return the portions that travel on rails, and the rest.

    Rails carry what goes from a GPU to GPUs, by NCCL all the way.
    """
    is_gpu, sinks = rails.devices.is_gpu, groups.sinks[portions.group]
    first, rank_group = distinct(sinks)
    to_gpus = [
        all(any(is_gpu[sink.device] for sink in own) for own in placer.members(each).values())
        for each in sinks[first].tolist()
    ]
    able = is_gpu[np.array(placer.device_of)[portions.supplier]] & np.array(to_gpus)[rank_group]
    able &= np.array([rails.carries(tree) for tree in trees])[portions.tree]
    chosen = portions.take(np.flatnonzero(able))
    on_rails = _Assigner(chosen, trees, groups, placer, rails).assign()
    return on_rails, portions.take(np.flatnonzero(~able))


class _Assigner:
    def __init__(
        self,
        portions: Portions,
        trees: list[Tree],
        groups: PieceGroups,
        placer: Placer,
        rails: Rails,
    ) -> None:
        self._portions = portions
        self._groups = groups
        self._placer = placer
        self._rails = rails
        self._node_of = rails.network.node_of
        self._loads = RailLoads(rails)
        self._root = np.array([self._node_of[tree[0].sender] for tree in trees], np.int64)
        # A **leg** is the hops of a tree up to its first destinations, or all its later hops. Many
        # trees have a leg in common, so legs are numbered.
        numbers: dict[Tree, int] = {}
        self._first_leg, self._later_leg = legs = np.zeros((2, len(trees)), np.int64)
        example, _ = distinct(portions.tree)
        sinks = groups.sinks[portions.group[example]]
        for tree, rank_group in zip(portions.tree[example].tolist(), sinks.tolist(), strict=True):
            own = self._split(trees[tree], placer.members(rank_group))
            legs[:, tree] = [numbers.setdefault(leg, len(numbers)) for leg in own]
        self._legs = list(numbers)
        self._sink_rails = cache(self._find_sink_rails)
        self._holders = cache(self._find_holders)
        self._nic = cache(self._find_nic)
        self._between = cache(self._find_between)

    def assign(self) -> OnRails:
        portions, entry = self._enter(self._portions)
        portions = portions._replace(supplier=self._suppliers_on(portions, entry))
        leg, sinks = self._later_leg[portions.tree], self._groups.sinks[portions.group]
        example, claim = distinct(leg, sinks, entry)
        sizes = np.bincount(claim, portions.stop - portions.start)
        columns = (leg[example], sinks[example], entry[example], sizes)
        claims = list(map(self._onward_claim, *(column.tolist() for column in columns)))
        # Each share's key holds both rails, so that the entry rail survives the cut.
        count = self._rails.count
        shares = [
            {came * count + rail: size for rail, size in own.items()}
            for came, own in zip(entry[example].tolist(), self._loads.balance(claims), strict=True)
        ]
        portions, both = portions.cut(claim, shares)
        return OnRails(portions, *np.divmod(both, count))

    def _enter(self, portions: Portions) -> tuple[Portions, Ints]:
        """Cut the portions among their entry rails."""
        rails, size = self._rails, portions.stop - portions.start
        leg = self._first_leg[portions.tree]
        suppliers, sinks = (
            self._groups.suppliers[portions.group],
            self._groups.sinks[portions.group],
        )
        ends = [[self._node_of[port] for hop in hops for port in hop] for hops in self._legs]
        is_crowded = np.array([any(map(rails.is_crowded, nodes)) for nodes in ends], bool)[leg]
        apart = [np.where(is_crowded, NONE, column) for column in (suppliers, sinks)]
        example, claim = distinct(leg, *apart)
        columns = (
            *(column[example] for column in (leg, *apart)),
            np.bincount(claim, size),
            self._favourites(claim, len(example), sinks, size),
        )
        claims = [
            self._crowded_claim(number, ends[number], total, favourite)
            if needed == NONE
            else self._entry_claim(number, held, needed, total)
            for number, held, needed, total, favourite in zip(
                *(column.tolist() for column in columns), strict=True
            )
        ]
        return portions.cut(claim, self._loads.balance(claims))

    def _favourites(self, claim: Ints, count: int, sinks: Ints, size: Ints) -> Ints:
        """For each claim, return the rail whose GPUs alone need most of its bytes, or NONE."""
        first, rank_group = distinct(sinks)
        found = (self._sink_rails(each) for each in sinks[first].tolist())
        rail = np.array([own[0] if len(own) == 1 else NONE for own in found], np.int64)[rank_group]
        example, row = distinct(claim, rail)
        most = example[np.bincount(row, size) > np.bincount(claim, size)[claim[example]] / 2]
        favourite = np.full(count, NONE)
        favourite[claim[most]] = rail[most]
        return favourite

    def _entry_claim(self, leg: int, suppliers: int, sinks: int, size: float) -> Claim:
        root = self._node_of[self._legs[leg][0].sender]
        holders = self._holders(suppliers, root)

        def links(rail: int) -> Links:
            found = self._links(leg, sinks, rail)
            if rail not in holders:
                holder = self._placer.members(suppliers)[root][0]
                found.update(self._between(holder.device, self._rails.gpu(root, rail)))
            return found

        return Claim(size, self._choices(list(holders), sinks), links)

    def _crowded_claim(self, leg: int, nodes: list[int], size: float, favourite: int) -> Claim:
        # Starting at the sum of the nodes' numbers deals an all-to-all out evenly at both ends.
        rest = self._rails_from(nodes[0] + nodes[-1])
        choices = ((), [favourite] * (favourite != NONE), (), rest)
        return Claim(size, choices, partial(self._links, leg, NONE), nodes)

    def _onward_claim(self, leg: int, sinks: int, entry: int, size: float) -> Claim:
        return Claim(size, self._choices([entry], sinks), partial(self._links, leg, sinks))

    def _choices(self, present: list[int], sinks: int) -> tuple[list[int], ...]:
        """Order the rails for bytes that are on the rails `present`, by the relays they need."""
        every = self._rails_from(present[0] if present else 0)
        needed = [rail for rail in every if rail in self._sink_rails(sinks)]
        return [rail for rail in needed if rail in present], needed, present, every

    def _rails_from(self, first: int) -> list[int]:
        return [(first + step) % self._rails.count for step in range(self._rails.count)]

    def _links(self, leg: int, sinks: int, rail: int) -> Links:
        """Return the NICs of a leg, and the links from its GPUs that only relay to the sinks."""
        found: Links = Counter()
        needing = {} if sinks == NONE else self._placer.members(sinks)
        for out_port, in_port in self._legs[leg]:
            found[self._nic(2 * out_port, rail)] += 1
            found[self._nic(2 * in_port + 1, rail)] += 1
            if own := needing.get(self._node_of[in_port]):
                gpu = self._rails.gpu(self._node_of[in_port], rail)
                if all(sink.device != gpu for sink in own):
                    found.update(self._between(gpu, own[0].device))
        return found

    def _suppliers_on(self, portions: Portions, entry: Ints) -> Ints:
        """Return each portion's supplier: a holder on its entry rail, if there is one."""
        columns = (self._groups.suppliers[portions.group], self._root[portions.tree], entry)
        example, row = distinct(*columns)
        found = [
            self._holders(suppliers, root).get(rail, NONE)
            for suppliers, root, rail in zip(*(c[example].tolist() for c in columns), strict=True)
        ]
        on_rail = np.array(found, np.int64)[row]
        return np.where(on_rail == NONE, portions.supplier, on_rail)

    def _split(self, tree: Tree, sinks: Collection[int]) -> tuple[Tree, Tree]:
        first: list[Hop] = []
        later: list[Hop] = []
        served = set()
        for hop in tree:
            is_later = self._node_of[hop.sender] in served
            (later if is_later else first).append(hop)
            if is_later or self._node_of[hop.receiver] in sinks:
                served.add(self._node_of[hop.receiver])
        return tuple(first), tuple(later)

    def _find_holders(self, rank_group: int, node: int) -> dict[int, int]:
        """Return the first rank of a rank group on each rail of a node that has one."""
        ranks = {each.device: each.rank for each in self._placer.members(rank_group)[node][::-1]}
        gpus = (self._rails.gpu(node, rail) for rail in range(self._rails.count))
        return {rail: ranks[gpu] for rail, gpu in enumerate(gpus) if gpu in ranks}

    def _find_sink_rails(self, sinks: int) -> list[int]:
        """Return the rails on which the most nodes have a sink."""
        nodes = filter(self._rails.reaches, self._placer.members(sinks))
        counts = Counter(rail for node in nodes for rail in self._find_holders(sinks, node))
        return [rail for rail, count in counts.items() if count == max(counts.values())]

    def _find_nic(self, resource: int, rail: int) -> Resource:
        gpu = self._rails.gpu(self._node_of[resource // 2], rail)
        return self._rails.network.nic(resource, self._rails.devices.ids[gpu].name, True)

    def _find_between(self, sender: int, receiver: int) -> tuple[Resource, ...]:
        devices = self._rails.devices
        node = self._rails.network.nodes[devices.node_of[sender]]
        return inner_resources(node, devices.ids[sender].name, devices.ids[receiver].name)
