"""What a cluster file declares."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from tensorway.core.cluster.registers import RegisterSet, registers_for
from tensorway.core.cluster.topology import Topology


@dataclass(frozen=True)
class Cluster:
    """A node with no devices is left to its agent, which gives `registers` to each it finds."""

    topology: Topology
    registers: Mapping[str, RegisterSet] = field(default_factory=dict)  # where declared

    def registers_of(self, node: str, device: str) -> RegisterSet:
        return registers_for(device, self.registers.get(node))
