"""How an agent is started."""

from dataclasses import dataclass, field
from pathlib import Path

from tensorway.core.cluster.declared import Cluster
from tensorway.core.system.access import Access
from tensorway.core.system.address import Address


@dataclass(frozen=True)
class AgentConfig:
    coordinator: Address
    name: str
    # With none, the coordinator's file describes this node; failing that, it finds its own devices.
    cluster: Cluster | None = None
    socket: Path | None = None
    socket_group: str | None = None
    # Jobs' paths stay inside it. None, for `submit --local`, leaves them the user's own.
    data_dir: Path | None = field(default_factory=Path)
    # Where peers reach it on networks that declare no address. By default, the address that
    # reaches the coordinator.
    address: str | None = None
    http: Address | None = None
    trace: Address | None = None
    access: Access = field(default_factory=Access)
