"""Everything that the Executor can be asked to do."""

import time
from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field

from tensorway.coordinator.peer import Peer
from tensorway.core.cluster.topology import Topology
from tensorway.core.errors import TensorwayError
from tensorway.planner import CachedPlan
from tensorway.protos import coordinator_pb2 as pb


@dataclass(frozen=True)
class Onboard:
    peer: Peer
    request: pb.OnboardNodeAgentRequest
    done: Future[None] = field(default_factory=Future)


@dataclass(frozen=True)
class Leave:
    peer: Peer
    reason: str


@dataclass(frozen=True)
class Reports:
    """Reports from one stream, in the order in which they were sent."""

    peer: Peer
    reports: Sequence[pb.Report]


@dataclass(frozen=True)
class PlanMade:
    """The planning process has made a plan, or has failed to."""

    key: bytes
    topology: Topology
    plan: CachedPlan | TensorwayError


@dataclass(frozen=True)
class Tick:
    """Time has passed, so deadlines must be checked."""

    # When it was queued. Reports that came before this time are ahead of it in the queue, so a busy
    # Executor never finds an answer late that has already arrived.
    now: float = field(default_factory=time.monotonic)


@dataclass(frozen=True)
class Drain:
    """Start nothing more. `done` is set once nothing runs."""

    done: Future[None] = field(default_factory=Future)


@dataclass(frozen=True)
class Stop:
    pass


ExecutorTask = Onboard | Leave | Reports | PlanMade | Tick | Drain | Stop
