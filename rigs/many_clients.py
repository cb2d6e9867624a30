"""A small cluster on which many clients copy at once, and check every byte that arrives."""

import contextlib
import secrets
import tempfile
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

import tensorway as tw
from rigs.chaos.checked_rank import weights

# There are registers for only a few copies at once, so the rest must wait.
CLUSTER = """
registers: {count: 2, size: 128KiB}
nodes:
  east: {devices: [cpu:0]}
  west: {devices: [cpu:0]}
"""
SHAPE = (64, 256)
CLIENTS = 64
TIMEOUT = 120
TOKEN = secrets.token_hex(16)


@contextlib.contextmanager
def local_cluster() -> Iterator[tw.LocalCluster]:
    with tempfile.TemporaryDirectory() as folder:
        (file := Path(folder, "cluster.yaml")).write_text(CLUSTER)
        with tw.LocalCluster(file, env={"TENSORWAY_TOKEN": TOKEN}) as cluster:
            yield cluster


class SingleRankSet:
    """A set of one rank, with one tensor."""

    def __init__(self, client: tw.Client, name: str, versioned: bool = True) -> None:
        self.array = client.empty(SHAPE, np.uint32)
        shard = tw.Shard(self.array, SHAPE, (0, 0), dims=("page", "slot"))
        self.set = client.attach(name, {"w": shard}, versioned=versioned)

    def write(self, version: int) -> None:
        with self.set.write(version, TIMEOUT):
            self.array[...] = weights(SHAPE, version)

    def read(self) -> int:
        with self.set.read(TIMEOUT) as version:
            require(np.array_equal(self.array, weights(SHAPE, version)))
        return version


def require(correct: bool) -> None:
    if not correct:
        raise RuntimeError("a destination does not hold the source's bytes")


def copy_at_once(cluster: tw.LocalCluster, rounds: int) -> int:
    """Pairs clients across the two nodes, each on its own thread. Returns how many were correct."""

    def run_client(number: int) -> int:
        partner = number ^ 1
        with tw.connect(cluster.socket(cluster.nodes[number % 2])) as client:
            sent, received = (
                SingleRankSet(client, f"sent-{number}"),
                SingleRankSet(client, f"received-{number}"),
            )
            for base in range(0, rounds * CLIENTS, CLIENTS):
                sent.write(base + number)
                together.wait()
                received.set.pull(f"sent-{partner}").wait(TIMEOUT)
                require(received.read() == base + partner)
                together.wait()
                # Now each of two sets is the other's source, so both copies need the same two
                # locks.
                sent.set.pull(f"sent-{partner}").wait(TIMEOUT)
                require(sent.read() in (base + number, base + partner))
                together.wait()
        return 1

    together = threading.Barrier(CLIENTS, timeout=TIMEOUT)
    with ThreadPoolExecutor(CLIENTS) as pool:
        return sum(pool.map(run_client, range(CLIENTS)))
