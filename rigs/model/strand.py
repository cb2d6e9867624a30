"""What every strand of the model-based test shares: operations, findings and waiting."""

import contextlib
import random
import time
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import tensorway as tw


@dataclass(frozen=True)
class Waits:
    stall: float = (
        30.0  # A transfer that must end, and has not after this many seconds, is a stall.
    )
    # How long a call that need not end gets to do something wrong. Correct daemons pass with any.
    pause: float = 0.02


@dataclass(frozen=True)
class Operation:
    """A call of the strand's method `verb`. If `hurried`, the next one races with its effects."""

    verb: str
    arguments: dict[str, Any] = field(default_factory=dict)
    hurried: bool = False

    def __str__(self) -> str:
        words = ", ".join(f"{name}={value!r}" for name, value in self.arguments.items())
        return f"{self.verb}({words}){'  # hurried' * self.hurried}"


class Finding(Exception):
    """The daemons did something that the model does not allow."""

    def __init__(self, kind: str, detail: str) -> None:
        super().__init__(f"{kind}: {detail}")
        self.kind = kind


class Strand:
    """Runs one sequence on a cluster, with sets whose names start with `prefix`.

    An operation that does not apply does nothing, so any part of a sequence is a valid sequence.
    """

    seeds_apart = 1  # A run plays it only for the seeds that are multiples of this.

    def __init__(
        self, cluster: tw.LocalCluster, prefix: str, waits: Waits, counts: Counter[str]
    ) -> None:
        self.cluster, self.prefix, self.waits, self.counts = cluster, prefix, waits, counts
        self.clients = {node: tw.connect(cluster.socket(node)) for node in cluster.nodes}

    @staticmethod
    def draw(rng: random.Random, length: int) -> list[Operation]:
        raise NotImplementedError

    def settle(self) -> None:
        """Waits for the transfers that must end, and checks all that have ended."""
        raise NotImplementedError

    def finish(self) -> None:
        for client in self.clients.values():
            with contextlib.suppress(tw.TensorwayError):
                client.close()

    def await_end(self, transfers: Iterable[tw.Transfer]) -> None:
        for transfer in transfers:
            try:
                transfer.wait(self.waits.stall)
            except tw.TensorwayError as error:
                if not transfer.done():
                    raise Finding("stall", str(error)) from None

    def pause_for(self, transfers: list[tw.Transfer]) -> None:
        until = time.monotonic() + self.waits.pause
        while time.monotonic() < until and not all(each.done() for each in transfers):
            time.sleep(0.002)
