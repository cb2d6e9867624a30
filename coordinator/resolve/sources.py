"""Chooses which of a version's holders the planner may read from."""

from collections.abc import Container, Iterable

from tensorway.coordinator.registry.nodes import Nodes
from tensorway.coordinator.registry.sets import SetRecord
from tensorway.coordinator.resolve.quantizing import must_quantize
from tensorway.coordinator.resolve.readiness import Ready

# Each further source means another plan to make, and more locks that can delay the copy.
_MOST_REPLICAS = 3


def choose_sources(
    batch: list[Ready], origin: str, claimed: Container[SetRecord], busy: bool, nodes: Nodes
) -> list[SetRecord]:
    """Gives the best holder, and the replicas that would help it.

    A replica helps if it is nearer to a destination, or if the best holder is `busy`. It also helps
    if the best holder is itself a replica, which may hold only part of what is wanted. Sets in
    `claimed` are about to be overwritten, and are left out. So are replicas that would have to be
    quantised.
    """
    best, *others = batch[0].holders
    if not others or batch[0].delivery.transfer.request.verify:
        return [best]
    wanted = batch[0].destination.structure, batch[0].names
    if best.name != origin and must_quantize(best.structure, *wanted):
        # It may hold only part of a block. With no help, the planner finds that out.
        return [best]
    others = [
        other
        for other in others
        if other not in claimed
        and all(other in ready.holders for ready in batch)
        and not must_quantize(other.structure, *wanted)
    ]
    unreached = _places((ready.destination for ready in batch), nodes) - _places([best], nodes)
    near = [other for other in others if unreached & _places([other], nodes)]
    spare = others if busy or best.name != origin else []
    return [best, *list(dict.fromkeys(near + spare))[:_MOST_REPLICAS]]


def _places(sets: Iterable[SetRecord], nodes: Nodes) -> set[tuple[str, str]]:
    """Gives the nodes that these sets are on, and those nodes' networks."""
    names = {device.node for record in sets for device in record.layout.devices}
    networks = {member.network for name in names for member in nodes.ready[name].node.networks}
    return {("node", name) for name in names} | {("network", name) for name in networks}
