"""The settings of an agent, which `tensorway agent` builds from its flags."""

from dataclasses import dataclass, field
from pathlib import Path

from tensorway.core.cluster.declared import Cluster
from tensorway.core.system.access import Credentials
from tensorway.core.system.address import Address
from tensorway.formats.checkpoints.data_dir import DataDir


@dataclass(frozen=True)
class AgentConfig:
    coordinator: Address
    name: str
    # Without a cluster file, the agent uses the coordinator's description of this node. If the
    # coordinator has none either, the agent discovers its own devices.
    cluster: Cluster | None = None
    socket: Path | None = None
    socket_group: str | None = None
    # The folder inside which jobs may read and write, and the URLs that they may read.
    data_dir: DataDir = field(default_factory=lambda: DataDir(Path.cwd()))
    # The address at which peers reach this node, on networks that declare none. The default is the
    # local address from which the coordinator is reached.
    address: str | None = None
    require_gpu: bool = False
    require_rdma: bool = False
    data_ports: range = range(0)  # those that its workers may listen on; any, if it is empty
    http: Address | None = None
    trace: Address | None = None
    access: Credentials = field(default_factory=Credentials)
