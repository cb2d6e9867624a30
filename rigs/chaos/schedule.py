"""Who takes part, and the faults that a seed stands for."""

import random
from collections.abc import Iterator
from dataclasses import dataclass

CLUSTER = """
registers: {count: 4, size: 256KiB}
nodes:
  train-a: {devices: [cpu:0], networks: {east: 200Mbit}}
  train-b: {devices: [cpu:0], networks: {east: 200Mbit}}
  relay-a: {devices: [cpu:0], networks: {east: 200Mbit, west: 200Mbit}}
  relay-b: {devices: [cpu:0], networks: {east: 200Mbit, west: 200Mbit}}
  serve-a: {devices: [cpu:0], networks: {west: 200Mbit}}
  serve-b: {devices: [cpu:0], networks: {west: 200Mbit}}
"""
NODES = ("train-a", "train-b", "relay-a", "relay-b", "serve-a", "serve-b")
COORDINATOR = "control"
SHAPE = (512, 1024)

# Each player's node, and its rank.
ROLES = {
    "policy-0": ("train-a", {"name": "policy", "rank": 0, "world_size": 2}),
    "policy-1": ("train-b", {"name": "policy", "rank": 1, "world_size": 2, "staged": True}),
    "split-0": ("serve-a", {"name": "split", "rank": 0, "world_size": 2, "dim": 1}),
    "split-1": ("serve-b", {"name": "split", "rank": 1, "world_size": 2, "dim": 1}),
    "staged": ("serve-a", {"name": "staged", "staged": True}),
    "shared": ("serve-b", {"name": "shared"}),
    "prefill": ("train-a", {"name": "prefill", "versioned": False}),
    "decode": ("serve-b", {"name": "decode", "versioned": False}),
}
WRITERS = ("policy-0", "policy-1")
READERS = ("split-0", "split-1", "staged", "shared")

# A node is its agent and its worker at once. A restart is SIGTERM, and a kill SIGKILL.
KINDS = (
    *((act, part) for act in ("kill", "freeze") for part in ("agent", "worker", "node", "client")),
    *(("cut", part) for part in ("node", "control", "data")),
    *((act, "coordinator") for act in ("kill", "freeze", "cut", "restart")),
    ("restart", "agent"),
)


@dataclass(frozen=True)
class Fault:
    act: str
    part: str
    victim: str  # a node, a player or COORDINATOR
    delay: float  # seconds from the start of the transfers
    # In deadlines. With None it lasts until every transfer has ended without its help.
    lasts: float | None
    pushed: bool  # one `copy` fills the replicas of one rank, in place of their own pulls
    verified: bool
    overtaken: bool  # the writers begin the next version meanwhile
    pages: tuple[int, ...]

    def __str__(self) -> str:
        lasts = "for good" if self.lasts is None else f"for {self.lasts:.2f} deadlines"
        return f"{self.act} {self.part} of {self.victim} {lasts}"


def faults(seed: int) -> Iterator[Fault]:
    """Every kind comes once before any comes again."""
    rng = random.Random(seed)
    while True:
        for act, part in rng.sample(KINDS, len(KINDS)):
            victims = {"client": tuple(ROLES), "coordinator": (COORDINATOR,)}.get(part, NODES)
            yield Fault(
                act,
                part,
                rng.choice(victims),
                delay=rng.choice((0.01, 0.15, 0.15)) * rng.random(),
                lasts=rng.random() if rng.random() < 0.5 else None,
                pushed=rng.random() < 0.6,
                verified=rng.random() < 0.2,
                overtaken=rng.random() < 0.2,
                pages=tuple(rng.sample(range(SHAPE[0]), SHAPE[0] // 2)),
            )
