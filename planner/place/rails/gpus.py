"""Says which GPU of each node is on each rail, and how many peers those GPUs can afford."""

from collections import Counter

from tensorway.core.cluster.topology import DeviceId
from tensorway.planner.model.communicators import network_room
from tensorway.planner.model.network import Network, Tree
from tensorway.planner.place.devices import Devices
from tensorway.planner.route.demands import Routing
from tensorway.planner.tuning import PREFERRED_GPU_SLOT

# A GPU that passes bytes on down a binary tree has this many more peers.
_ONWARD_PEERS = 2


class Rails:
    """The rails of the nodes that a routing uses.

    `seconds` is the time that the routing takes if each node's NICs share its bytes evenly.
    """

    def __init__(
        self, network: Network, devices: Devices, routing: Routing, seconds: float
    ) -> None:
        self.network = network
        self.devices = devices
        self.seconds = seconds
        hops = set().union(*(tree for routes in routing for tree, _ in routes))
        ports = [port for hop in hops if network.joins_by_nccl(hop) for port in hop]
        # How many other nodes each node sends to, plus how many it receives from.
        self._degree = Counter(network.node_of[port] for port in ports)
        self._gpus = {node: gpus for node in self._degree if (gpus := self._able_gpus(node))}
        self.count = max(map(len, self._gpus.values()), default=0)
        self.has_several_nics = any(port in network.gpu_nics for port in ports)

    def _able_gpus(self, node: int) -> list[int]:
        """Return the GPUs of a node that may relay, in the order of their NICs."""
        network, described = self.network, self.network.nodes[node]
        names = [
            device.name
            for device in described.devices
            if device.is_gpu and max(device.registers.sizes, default=0) >= PREFERRED_GPU_SLOT
        ]
        for port in network.ports[node]:
            if network.serves_nccl[port] and port in network.gpu_nics:
                names.sort(key=network.gpu_nics[port].__getitem__)
        gpus = [self.devices.number[DeviceId(described.name, name)] for name in names]
        return gpus if network.may_forward[node] else []

    @property
    def may_help(self) -> bool:
        """Whether there are NICs to share, or GPUs that might have too many peers without rails."""
        crowded = (self._degree[node] * self.count > self._room(node) for node in self._gpus)
        return self.count > 1 and (self.has_several_nics or any(crowded))

    def reaches(self, node: int) -> bool:
        return node in self._gpus

    def carries(self, tree: Tree) -> bool:
        """Return whether a tree uses one port of its root, and NCCL between any of its GPUs."""
        node_of, root = self.network.node_of, tree[0].sender
        return all(
            self.network.joins_by_nccl(hop)
            and all(self.reaches(node_of[port]) for port in hop)
            and (hop.sender == root or node_of[hop.sender] != node_of[root])
            for hop in tree
        )

    def gpu(self, node: int, rail: int) -> int:
        """Return a node's GPU on a rail. A node with fewer GPUs has each on several rails."""
        gpus = self._gpus[node]
        return gpus[rail * len(gpus) // self.count]

    def is_crowded(self, node: int) -> bool:
        """Return whether a node talks to so many others that each pair must keep to one rail."""
        return self._degree[node] > self._room(node)

    def most_peers(self, node: int) -> int:
        """Return how many peers on other nodes a GPU should get while its node has other GPUs."""
        even = -(-self._degree[node] // len(self._gpus[node]))
        return max(self._room(node) - _ONWARD_PEERS, even)

    def _room(self, node: int) -> int:
        return network_room(self.network.nodes[node], len(self._gpus[node]))
