"""Replaces long chains of nodes with pairs of binary trees, whose pipelines fill much sooner.

`choose` calls `fold_chains`. Each tree carries half of the bytes, and a node that sends twice in
one tree is a leaf in the other. So no NIC carries more than it did in the chain.
"""

from collections.abc import Collection, Sequence

from tensorway.planner.model.network import Hop, Network, Tree
from tensorway.planner.route.demands import Demand, Route, Routing

# A chain with fewer hops than this fills quickly enough, and needs half as many connections.
_LONG_CHAIN = 16


def fold_chains(network: Network, demands: Sequence[Demand], routing: Routing) -> Routing:
    return [
        [
            Route(half, share / len(halves))
            for tree, share in routes
            for halves in [_fold(network, tree, set(demand.destinations))]
            for half in halves
        ]
        for demand, routes in zip(demands, routing, strict=True)
    ]


def _fold(network: Network, tree: Tree, destinations: Collection[int]) -> list[Tree]:
    chains = [chain for chain in _chains(network, tree, destinations) if len(chain) >= _LONG_CHAIN]
    if not chains:
        return [tree]
    halves = []
    for direction in (1, -1):
        hops = {hop.receiver: hop for hop in tree}
        for chain in chains:
            # The last node sent nothing along the chain, so it is a leaf of both trees.
            ports = [hop.receiver for hop in (*chain[:-1][::direction], chain[-1])]
            for number, port in enumerate(ports):
                hops[port] = Hop(ports[(number - 1) // 2] if number else chain[0].sender, port)
        halves.append(_parents_first(network, hops.values()))
    return halves


def _chains(network: Network, tree: Tree, destinations: Collection[int]) -> list[list[Hop]]:
    """Split a tree into chains of hops within one segment.

    In a chain, each hop leaves from the port at which the previous hop arrived.
    """
    chains: list[list[Hop]] = []
    ending_at: dict[int, list[Hop]] = {}
    for hop in tree:
        is_near = network.segment_of[hop.sender] == network.segment_of[hop.receiver]
        chain = ending_at.pop(hop.sender, []) if is_near else []
        if not chain:
            chains.append(chain)
        chain.append(hop)
        if network.node_of[hop.receiver] in destinations:
            ending_at[hop.receiver] = chain
    return chains


def _parents_first(network: Network, hops: Collection[Hop]) -> Tree:
    fed = {network.node_of[hop.receiver] for hop in hops}
    leaving: dict[int, list[Hop]] = {}
    for hop in hops:
        leaving.setdefault(network.node_of[hop.sender], []).append(hop)
    ordered = [hop for hop in hops if network.node_of[hop.sender] not in fed]
    for hop in ordered:
        ordered += leaving.get(network.node_of[hop.receiver], [])
    return tuple(ordered)
