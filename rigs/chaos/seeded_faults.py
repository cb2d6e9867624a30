"""The chaos cluster's nodes and clients, and the sequence of faults that a seed gives."""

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

# Each client's node, and its rank.
ROLES = {
    "policy-0": ("train-a", {"name": "policy", "rank": 0, "world_size": 2}),
    "policy-1": ("train-b", {"name": "policy", "rank": 1, "world_size": 2, "staged": True}),
    "split-0": ("serve-a", {"name": "split", "rank": 0, "world_size": 2, "dim": 1}),
    "split-1": ("serve-b", {"name": "split", "rank": 1, "world_size": 2, "dim": 1}),
    "staged": ("serve-a", {"name": "staged", "staged": True}),
    "shared": ("serve-b", {"name": "shared"}),
    "tuned": ("train-b", {"name": "tuned", "sparse": True, "snapshots": 2}),
    "patched": ("serve-a", {"name": "patched", "sparse": True}),
    "prefill": ("train-a", {"name": "prefill", "versioned": False}),
    "decode": ("serve-b", {"name": "decode", "versioned": False}),
    # It needs no relay to reach prefill, so its copies go under a grant.
    "neighbour": ("train-b", {"name": "neighbour", "versioned": False}),
}
WRITERS = ("policy-0", "policy-1", "tuned")
READERS = ("split-0", "split-1", "staged", "shared", "patched")

# A fault on a node hits its agent and its worker at once. A restart sends SIGTERM, and a kill sends
# SIGKILL.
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
    target: str  # a node, a client or COORDINATOR
    delay: float  # seconds from the start of the transfers
    # How many deadlines the fault lasts. With None, it lasts until every transfer has ended.
    lasts: float | None
    # If true, one `copy` fills the single-rank replicas. Otherwise they pull.
    pushed: bool
    verified: bool
    # If true, the writers begin the next version while the transfers run.
    writes_meanwhile: bool
    pages: tuple[int, ...]

    def __str__(self) -> str:
        lasts = "for good" if self.lasts is None else f"for {self.lasts:.2f} deadlines"
        return f"{self.act} {self.part} of {self.target} {lasts}"


def faults(seed: int) -> Iterator[Fault]:
    """Yields faults without end. Every kind comes once before any comes again."""
    rng = random.Random(seed)
    while True:
        for act, part in rng.sample(KINDS, len(KINDS)):
            targets = {"client": tuple(ROLES), "coordinator": (COORDINATOR,)}.get(part, NODES)
            yield Fault(
                act,
                part,
                rng.choice(targets),
                delay=rng.choice((0.01, 0.15, 0.15)) * rng.random(),
                lasts=rng.random() if rng.random() < 0.5 else None,
                pushed=rng.random() < 0.6,
                verified=rng.random() < 0.2,
                writes_meanwhile=rng.random() < 0.2,
                pages=tuple(rng.sample(range(SHAPE[0]), SHAPE[0] // 2)),
            )
