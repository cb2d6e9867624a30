"""Names one direction of a link between nodes, for which a speed can be learned."""

from typing import NamedTuple


class Link(NamedTuple):
    """A node's NIC on a network, or an uplink, which has no direction of its own."""

    owner: str  # a node; for an uplink, the network that it leaves
    network: str  # for an uplink, the network that it enters
    direction: str = ""  # "in" or "out"

    def __str__(self) -> str:
        if not self.direction:
            return f"uplink {self.owner} -> {self.network}"
        return f"{'into' if self.direction == 'in' else 'out of'} {self.owner} on {self.network}"
