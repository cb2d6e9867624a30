"""The contents of a cluster file, once it has been parsed."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from tensorway.core.cluster.registers import RegisterSet, registers_for
from tensorway.core.cluster.topology import Topology


@dataclass(frozen=True)
class Cluster:
    """The declared topology, and the registers of each node that declares some.

    A node may list no devices. Its agent then discovers them, and gives each the node's registers.
    """

    topology: Topology
    registers: Mapping[str, RegisterSet] = field(default_factory=dict)  # by node name

    def registers_of(self, node: str, device: str) -> RegisterSet:
        return registers_for(device, self.registers.get(node))
