"""One deadline, and the shorter waits that add up to it."""

from dataclasses import dataclass
from numbers import Real

from tensorway.core.errors import InputError

DEFAULT_DEADLINE = 10.0
# Between an agent's attempts to reach its coordinator.
LONGEST_RETRY_PAUSE = 1.0


@dataclass
class Deadlines:
    """A fault ends each transfer that it touches within `total` seconds."""

    total: float = DEFAULT_DEADLINE

    def __post_init__(self) -> None:
        if not (isinstance(self.total, int | float | Real) and 0.5 <= self.total <= 86_400):
            raise InputError(f"a deadline is from 0.5 to 86,400 seconds, not {self.total!r}")
        self.total = float(self.total)

    def follow(self, total: float) -> None:
        """A restarted coordinator may have another deadline, and all must count alike."""
        self.total = Deadlines(total).total

    @property
    def heartbeat(self) -> float:
        return min(self.total / 20, 0.25)

    @property
    def silence(self) -> float:
        """An agent gives up on its coordinator, a worker or a client; a worker's lease lapses."""
        return self.total * 0.5

    @property
    def node_lost(self) -> float:
        """Longer than `silence`, so a node has stopped writing by the time it is given up."""
        return self.total * 0.65

    @property
    def stall(self) -> float:
        """No byte of a transfer moves. Longer than `node_lost`, which names the cause better."""
        return self.total * 0.75

    @property
    def give_up(self) -> float:
        """By now every other node has noticed a fault and drained, so no byte moves."""
        return self.total * 0.9

    @property
    def probation(self) -> float:
        """After a link has broken, for each of its ends to show that another way reaches it."""
        return self.total * 0.25

    @property
    def drain(self) -> float:
        """For a worker to stop after an abort, before it is killed."""
        return self.total * 0.2
