"""How a coordinator is started."""

from dataclasses import dataclass, field

from tensorway.core.cluster.declared import Cluster
from tensorway.core.deadlines import DEFAULT_DEADLINE
from tensorway.core.system.access import Credentials
from tensorway.core.system.address import LOOPBACK, Address

DEFAULT_LISTEN = Address(LOOPBACK, 7450)


@dataclass(frozen=True)
class CoordinatorConfig:
    listen: Address = DEFAULT_LISTEN
    cluster: Cluster | None = None
    http: Address | None = None
    trace: Address | None = None
    deadline: float = DEFAULT_DEADLINE  # agents are told it at onboarding
    access: Credentials = field(default_factory=Credentials)
