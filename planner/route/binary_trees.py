"""Folds long chains into pairs of binary trees, which load no NIC more and fill far sooner.

Each tree carries half of the bytes. A node that sends twice in one is a leaf in the other.
"""

from collections.abc import Collection, Sequence

from tensorway.planner.model.network import Hop, Network, Tree
from tensorway.planner.route.demands import Demand, Route, Routing

# A shorter chain fills soon enough, and takes half the connections.
_LONG_CHAIN = 16


def fold_chains(network: Network, demands: Sequence[Demand], routing: Routing) -> Routing:
    return [
        [
            Route(half, share / len(halves))
            for tree, share in routes
            for halves in [_fold(network, tree, set(demand.needers))]
            for half in halves
        ]
        for demand, routes in zip(demands, routing, strict=True)
    ]


def _fold(network: Network, tree: Tree, needers: Collection[int]) -> list[Tree]:
    chains = [chain for chain in _chains(network, tree, needers) if len(chain) >= _LONG_CHAIN]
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


def _chains(network: Network, tree: Tree, needers: Collection[int]) -> list[list[Hop]]:
    """Runs of hops within one segment, each leaving by the port that the one before came in by."""
    chains: list[list[Hop]] = []
    ending_at: dict[int, list[Hop]] = {}
    for hop in tree:
        is_near = network.segment_of[hop.sender] == network.segment_of[hop.receiver]
        chain = ending_at.pop(hop.sender, []) if is_near else []
        if not chain:
            chains.append(chain)
        chain.append(hop)
        if network.node_of[hop.receiver] in needers:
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
