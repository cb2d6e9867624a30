"""What a cluster file declares."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from tensorway.core.registers import DEFAULT_REGISTERS, RegisterSet
from tensorway.core.topology import Topology


@dataclass(frozen=True)
class Cluster:
    """A node with no devices is left to its agent, which gives `registers` to each it finds."""

    topology: Topology
    registers: Mapping[str, RegisterSet] = field(default_factory=dict)

    def registers_of(self, node: str) -> RegisterSet:
        return self.registers.get(node, DEFAULT_REGISTERS)
