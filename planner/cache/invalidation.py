"""Decides which cached plans must be dropped when the topology changes.

`cache.planner` calls it. A plan that can no longer run is always dropped. A plan that still runs is
dropped only if a new node or uplink might make it faster.
"""

from collections.abc import Iterable
from dataclasses import replace
from functools import cached_property

from tensorway.core.cluster.topology import Node, Topology
from tensorway.planner.cache.compiled import CachedPlan


class TopologyChange:
    def __init__(self, before: Topology, after: Topology) -> None:
        self._before = before
        self._after = after
        old, new = before.by_name, after.by_name
        self._altered = {name for name, node in old.items() if _differ(node, new.get(name))}
        self._new_nodes = [
            node
            for name, node in new.items()
            if _differ(node, old.get(name)) and any(d.registers.sizes for d in node.devices)
        ]
        self._lost_uplinks = set(before.uplinks) - set(after.uplinks)
        self._new_uplinks = set(after.uplinks) - set(before.uplinks)

    def invalidates(self, plan: CachedPlan) -> bool:
        """Return whether the plan can no longer run, or a faster one might now exist."""
        if not self._altered.isdisjoint(plan.nodes):
            return True
        if self._lost_uplinks:
            used = {network for share in plan.nodes.values() for _, network in share.peers}
            if any(used.issuperset(uplink.between) for uplink in self._lost_uplinks):
                return True
        if not plan.is_improvable:
            return False
        networks = {m.network for name in plan.nodes for m in self._before.node(name).networks}
        if any(self._reach(networks).intersection(u.between) for u in self._new_uplinks):
            return True
        return any(
            self._could_help(new_node, networks, plan.fans_out) for new_node in self._new_nodes
        )

    def _could_help(self, new_node: Node, networks: set[str], fans_out: bool) -> bool:
        """Return whether a new node could be a useful relay for a plan that uses `networks`.

        It must reach two of the plan's networks, to add a path. One is enough if the plan fans out.
        """
        own = {member.network for member in new_node.networks}
        touched = own.union(*(u.between for u in self._after.uplinks if own & set(u.between)))
        return len(touched & self._reach(networks, without=new_node.name)) >= (1 if fans_out else 2)

    def _reach(self, networks: Iterable[str], without: str = "") -> set[str]:
        """Return the networks that can be reached from these, not counting the node `without`."""
        reached = set(networks)
        bridges = [joined for name, joined in self._bridges if name != without]
        while found := [joined for joined in bridges if joined & reached and joined - reached]:
            reached.update(*found)
        return reached

    @cached_property
    def _bridges(self) -> list[tuple[str | None, frozenset[str]]]:
        """List (node name, networks joined) for each gateway, and (None, ...) for each uplink."""
        return [
            *((None, frozenset(uplink.between)) for uplink in self._after.uplinks),
            *(
                (node.name, frozenset(member.network for member in node.networks))
                for node in self._after.nodes
                if len(node.networks) > 1
            ),
        ]


def _differ(node: Node, other: Node | None) -> bool:
    return node is not other and (other is None or _as_planned(node) != _as_planned(other))


def _as_planned(node: Node) -> object:
    """Return the parts of a node that a plan depends on, which exclude addresses and UUIDs."""
    return (
        [(device.name, device.registers) for device in node.devices],
        [replace(member, address=None) for member in node.networks],
        node.fabrics,
        node.nccl,
        node.peer_access,
        node.max_communicators,
        node.no_tls,
    )
