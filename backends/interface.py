"""What a worker process asks of its backend."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Protocol

from tensorway.core.cluster.topology import Node
from tensorway.core.errors import TensorwayError
from tensorway.core.plans.program import NodePlan
from tensorway.core.plans.run import Outcome, Progress, Run
from tensorway.core.tensors.layout import RankLayout
from tensorway.core.tensors.memory_map import MemoryMap
from tensorway.core.tensors.region import Region


class Lease:
    """The agent's leave to write. It lapses before the coordinator gives a silent node up."""

    def __init__(self) -> None:
        self.until = float("inf")

    def check(self) -> None:
        """Call before each write to a destination, so a worker that was frozen writes no more."""
        if time.monotonic() > self.until:
            raise TensorwayError("the worker lost touch with its agent")


@dataclass(frozen=True)
class BackendConfig:
    node: Node
    devices: tuple[str, ...]  # all of the node's host devices, or one GPU
    listen_hosts: tuple[str, ...] = ("127.0.0.1",)  # on one port; always reachable on loopback
    link_timeout: float = 6.0  # to connect, and for a peer's machine to acknowledge
    token: str | None = field(default=None, repr=False)
    lease: Lease = field(default_factory=Lease)


class Backend(Protocol):
    """One thread calls these, and none may keep it long: it also answers the agent's pings."""

    @property
    def port(self) -> int: ...

    def map(
        self, memory_id: int, layout: RankLayout, memory: MemoryMap, fds: Sequence[int]
    ) -> None:
        """Map a rank's memory. `fds` are its memfd segments in order; the caller closes them."""

    def unmap(self, memory_id: int) -> None:
        """Let the memory go before returning. No run is using it."""

    def load(self, plan_id: bytes, plan: NodePlan) -> None:
        """Keep a plan. Only the programs of this backend's devices are its to run."""

    def unload(self, plan_id: bytes) -> None:
        """Forget a plan. Runs that have started go on."""

    def start(self, run: Run, done: Callable[[Outcome], None]) -> None:
        """Start a run beside any others. `done` is called exactly once, from any thread.

        A peer may start sooner or later. A run that waits for one ends when the link breaks or on
        `abort`, which the coordinator sends when no byte has moved within its deadline.
        """

    def abort(self, attempt: int) -> None:
        """End a run soon; its `done` says when. A worker that takes too long is killed."""

    def progress(self) -> dict[int, Progress]:
        """By attempt, for the runs that have not ended."""

    def checksum(
        self,
        memory_id: int,
        regions: Sequence[Region],
        done: Callable[[list[int] | Exception], None],
    ) -> None:
        """Work out each region's checksum in the background; `done` gets them, or the error."""

    def close(self) -> None: ...
