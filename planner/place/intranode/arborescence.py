"""Finds the cheapest tree that reaches every vertex of a small directed graph.

This is the algorithm of Chu, Liu and Edmonds. `multi_tree` calls it to find new trees.
"""

from collections.abc import Hashable, Mapping
from typing import TypeVar

V = TypeVar("V", bound=Hashable)
_Edge = tuple[Hashable, Hashable]


def cheapest_arborescence(costs: Mapping[tuple[V, V], float]) -> dict[V, V]:
    """Return each vertex's parent in the cheapest tree.

    The root is the one vertex with no edge into it, and every vertex must be reachable from it.
    """
    best: dict[V, V] = {}
    for (sender, receiver), cost in costs.items():
        if receiver not in best or cost < costs[best[receiver], receiver]:
            best[receiver] = sender
    if not (cycle := _find_cycle(best)):
        return best
    merged = object()
    reduced: dict[_Edge, float] = {}
    original: dict[_Edge, tuple[V, V]] = {}
    for (sender, receiver), cost in costs.items():
        edge = (merged if sender in cycle else sender, merged if receiver in cycle else receiver)
        extra = cost - costs[best[receiver], receiver]
        if edge != (merged, merged) and (edge not in reduced or extra < reduced[edge]):
            reduced[edge], original[edge] = extra, (sender, receiver)
    for child, parent in cheapest_arborescence(reduced).items():
        sender, receiver = original[parent, child]
        best[receiver] = sender
    return best


def _find_cycle(parent: Mapping[V, V]) -> set[V]:
    for vertex in parent:
        visited: list[V] = []
        while vertex in parent and vertex not in visited:
            visited.append(vertex)
            vertex = parent[vertex]
        if vertex in visited:
            return set(visited[visited.index(vertex) :])
    return set()
