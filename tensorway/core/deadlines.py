"""The cluster's deadline, and the shorter timeouts that are derived from it.

The coordinator sets the deadline, and agents, workers and clients all take it from there. Each
timeout is a fixed share of it. They are ordered so that a fault is noticed, and all writing has
stopped, before the deadline passes.
"""

from dataclasses import dataclass
from numbers import Real

from tensorway.core.errors import InputError

DEFAULT_DEADLINE = 10.0
# The longest pause, in seconds, between an agent's tries at reaching its coordinator.
LONGEST_RETRY_PAUSE = 1.0
# How long a live client may take to copy out its staged arrays and run a pull's `after` function.
FINALIZE_DEADLINE = 1800.0


@dataclass
class Deadlines:
    """Timeouts in seconds. Every transfer that a fault affects ends within `total` of it."""

    total: float = DEFAULT_DEADLINE

    def __post_init__(self) -> None:
        if not (isinstance(self.total, int | float | Real) and 0.5 <= self.total <= 86_400):
            raise InputError(f"a deadline is from 0.5 to 86,400 seconds, not {self.total!r}")
        self.total = float(self.total)

    def update(self, total: float) -> None:
        """Adopt a new deadline. A restarted coordinator may have another, and all must agree."""
        self.total = Deadlines(total).total

    @property
    def heartbeat(self) -> float:
        """The time between two heartbeats."""
        return min(self.total / 20, 0.25)

    @property
    def silence(self) -> float:
        """How long an agent waits for a silent coordinator, worker or client.

        It is also the length of a worker's lease: the worker stops writing this long after the
        coordinator was last heard from.
        """
        return self.total * 0.5

    @property
    def node_lost(self) -> float:
        """How long the coordinator waits for a silent node.

        It is longer than `silence`, so the node has stopped writing by then.
        """
        return self.total * 0.65

    @property
    def stall(self) -> float:
        """How long an attempt may go without moving a byte.

        It is longer than `node_lost`, so that a lost node is reported as such, and not as a stall.
        """
        return self.total * 0.75

    @property
    def give_up(self) -> float:
        """How long a client waits for a silent agent, and an agent for a lost coordinator.

        By then every other node has noticed the fault and stopped, so no more bytes move.
        """
        return self.total * 0.9

    @property
    def reroute(self) -> float:
        """How long each end of a broken connection has to show that another route reaches it."""
        return self.total * 0.25

    @property
    def drain(self) -> float:
        """How long a worker has to stop after an abort, before it is killed."""
        return self.total * 0.2
