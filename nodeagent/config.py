"""The settings of an agent, which `tensorway agent` builds from its flags."""

from dataclasses import dataclass, field
from pathlib import Path

from tensorway.core.cluster.declared import Cluster
from tensorway.core.system.access import Credentials
from tensorway.core.system.address import Address


@dataclass(frozen=True)
class AgentConfig:
    coordinator: Address
    name: str
    # Without a cluster file, the agent uses the coordinator's description of this node. If the
    # coordinator has none either, the agent discovers its own devices.
    cluster: Cluster | None = None
    socket: Path | None = None
    socket_group: str | None = None
    # Jobs may read and write only inside this folder. `submit --local` passes None, which allows
    # any path that the user can reach.
    data_dir: Path | None = field(default_factory=Path)
    # The address at which peers reach this node, on networks that declare none. The default is the
    # local address from which the coordinator is reached.
    address: str | None = None
    http: Address | None = None
    trace: Address | None = None
    access: Credentials = field(default_factory=Credentials)
