"""What a worker process asks of its backend.

A backend reports the end of slow work through a callback, and once it has reported the end of a
run, that run touches no memory again.
"""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Protocol

from tensorway.backends.transport import DataTransport
from tensorway.core.cluster.topology import Node
from tensorway.core.errors import TensorwayError
from tensorway.core.plans.program import NodePlan
from tensorway.core.plans.run import Progress, Run, RunResult
from tensorway.core.system.access import Credentials
from tensorway.core.tensors.layout import RankLayout
from tensorway.core.tensors.memory_map import MemoryMap
from tensorway.core.tensors.region import Region


class Lease:
    """The time until which the worker may write to its clients' memory.

    Each message from the agent extends it. It lapses before the coordinator gives up on a silent
    node, so a worker that was frozen cannot wake up and overwrite memory that has since been
    reused.
    """

    def __init__(self) -> None:
        self.until = float("inf")

    def check(self) -> None:
        """Raises an error if the lease has lapsed. Call it before each write to a destination."""
        if time.monotonic() > self.until:
            raise TensorwayError("the worker lost touch with its agent")


@dataclass(frozen=True)
class BackendConfig:
    node: Node
    devices: tuple[str, ...]  # all of the node's host devices, or one GPU
    # The worker listens on one port at all of these addresses, and always on loopback too.
    listen_hosts: tuple[str, ...] = ("127.0.0.1",)
    # The seconds allowed for connecting, and for a peer's machine to acknowledge data.
    link_timeout: float = 6.0
    token: str | None = field(default=None, repr=False)
    lease: Lease = field(default_factory=Lease)
    data_ports: range = range(0)  # those that the worker may listen on; any, if it is empty
    tls: Credentials | None = None  # with a certificate, its key and a CA


class Backend(Protocol):
    """The thread that calls these methods also answers the agent's pings, so none may take long.

    The exceptions are `map` and `unmap`, which a second thread calls, one at a time.
    """

    @property
    def port(self) -> int: ...

    @property
    def transport(self) -> DataTransport: ...

    def map(
        self, memory_id: int, layout: RankLayout, memory: MemoryMap, fds: Sequence[int]
    ) -> None:
        """Maps a rank's memory. On a GPU, the rank may be a source on one of the GPU's peers.

        `fds` are its segments' descriptors in order, and the caller closes them.
        """

    def unmap(self, memory_id: int) -> None:
        """Unmaps a rank's memory. The caller makes sure that no run is using it."""

    def load(self, plan_id: bytes, plan: NodePlan) -> None:
        """Keeps a node's plan. The backend runs only the programs of its own devices."""

    def unload(self, plan_id: bytes) -> None:
        """Forgets a plan. Runs of it that have already started continue."""

    def start(self, run: Run, done: Callable[[RunResult], None]) -> None:
        """Starts a run beside any others. `done` is called exactly once, from any thread.

        A peer may start its own run sooner or later. A run that waits for a peer ends when their
        connection breaks or on `abort`, which the coordinator sends when no byte has moved within
        its deadline.
        """

    def abort(self, attempt: int) -> None:
        """Asks a run to end, and returns at once. The run's `done` is called when it has ended.

        The agent kills a worker whose run takes too long to end.
        """

    def progress(self) -> dict[int, Progress]:
        """Returns the progress of each run that has not ended, by attempt."""

    def measure(
        self,
        view_id: int,
        memory_id: int,
        recipe: RankLayout,
        done: Callable[[bytes | Exception], None],
    ) -> None:
        """Finds the scales of a memory's quantised view, in the background.

        `done` gets its partial scales: `core.tensors.quantizing` explains these words. Runs and
        checksums then use `view_id` as a memory's id, until it or the memory is unmapped. A view
        keeps the recipe that it was first given, and no run may use it while it is measured.
        """

    def replace_partial_scales(
        self, view_id: int, scales: bytes, done: Callable[[Exception | None], None]
    ) -> None:
        """Gives a view the scales of the whole blocks that its shards cut, in the background."""

    def checksum(
        self,
        memory_id: int,
        regions: Sequence[Region],
        done: Callable[[list[int] | Exception], None],
    ) -> None:
        """Computes the regions' checksums in the background. `done` gets them, or an error."""

    def close(self) -> None: ...
