"""Finds the cause of a failed attempt, among all the errors that its nodes report."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

from tensorway.core.errors import InputError, LinkError, TensorwayError


@dataclass(frozen=True)
class Fault:
    """Why an attempt failed, and which sets and links a retry must avoid."""

    error: TensorwayError
    retry: bool = False
    sets: Mapping[str, TensorwayError] = field(default_factory=dict)
    links: frozenset[tuple[str, str]] = frozenset()
    node: str = ""  # a node that is cut off from all others, so that its sets cannot be used


def cut_off(node: str, others: Collection[str]) -> Fault:
    error = TensorwayError(f"node {node} is cut off: no data reaches it, or comes from it")
    links = frozenset((node, other) for other in others if other != node)
    return Fault(error, retry=True, links=links, node=node)


def blame(
    lost: Mapping[str, TensorwayError],
    errors: Mapping[str, TensorwayError],
    sets: Mapping[str, TensorwayError],
    first: str | None,
) -> Fault | None:
    """Picks the cause, given the lost nodes and each node's error. Node `first` failed first.

    A run that fails or is aborted closes its connections, so its peers all report a broken link. A
    link is therefore blamed only if nothing else failed. It is found by following the reports from
    `first`, each of which names the node at the other end.
    """
    if bad_input := [error for error in errors.values() if isinstance(error, InputError)]:
        return Fault(bad_input[0], retry=bool(sets), sets=sets)
    own = [error for error in errors.values() if not isinstance(error, LinkError)]
    if causes := [*lost.values(), *own]:
        return Fault(causes[0], retry=True, sets=sets)
    links = {node: error for node, error in errors.items() if isinstance(error, LinkError)}
    if first not in links:
        return None
    trail = [first]
    while (peer := links[trail[-1]].node) in links and peer not in trail:
        trail.append(peer)
    node = trail[-1]
    pairs = frozenset([(node, peer)] if node != peer else [])
    return Fault(TensorwayError(f"node {node}: {links[node]}"), retry=True, links=pairs)


def stuck_links(waits: Mapping[str, Collection[str]]) -> frozenset[tuple[str, str]]:
    """Finds the links that hold a stalled attempt up, given whom each running node waits for.

    A link is stuck if each end waits for the other, or one waits and the other has finished.
    """
    return frozenset(
        (node, peer)
        for node, peers in waits.items()
        for peer in peers
        if peer != node and node in waits.get(peer, [node])
    )
