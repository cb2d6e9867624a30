"""A cluster whose coordinator's CPU time can be read, and the sets that load it."""

import contextlib
import itertools
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import psutil

import tensorway as tw

CLUSTER = "nodes: {east: {devices: [cpu:0]}, west: {devices: [cpu:0]}}"
WAITING = 1024
WIDTH = 256
ROUND_SECONDS = 1.0
TIMEOUT = 300


class MeteredCluster:
    """A cluster with sources in the east and destinations in the west, and a cache on each side."""

    def __init__(self, cluster: tw.LocalCluster, east: tw.Client, west: tw.Client) -> None:
        self.east, self.west = east, west
        self._coordinator = psutil.Process(cluster.process().pid)
        self._pages = [client.empty((WAITING + 1, WIDTH), "int32") for client in (east, west)]
        for client, name, pages in zip(
            (east, west), ("prefill", "decode"), self._pages, strict=True
        ):
            client.attach(name, {"kv": tw.Shard(pages, dims=("page", "slot"))}, versioned=False)
        self.copy_page(0).wait(TIMEOUT)

    def cpu_seconds(self) -> float:
        """Returns the CPU time so far of the coordinator and of its planning processes."""
        processes = [self._coordinator, *self._coordinator.children(recursive=True)]
        return sum(sum(process.cpu_times()[:4]) for process in processes)

    def copy_page(self, page: int, **options: object) -> tw.Transfer:
        """A slice gets no grant, so the copy always goes through the coordinator."""
        pages = slice(page, page + 1)
        sides = (self.east.tensors(name).select(page=pages) for name in ("prefill", "decode"))
        return self.east.copy(*sides, **options)

    def cpu_per_copy(self) -> float:
        source, destination = self._pages
        before, until, copies = self.cpu_seconds(), time.monotonic() + ROUND_SECONDS, 0
        while time.monotonic() < until:
            source[0] += 1
            self.copy_page(0).wait(TIMEOUT)
            require(np.array_equal(destination[0], source[0]), "a page did not arrive")
            copies += 1
        return (self.cpu_seconds() - before) / copies


class Job:
    """A trainer of one rank, and `replicas` sets that each split its rows over `ranks` ranks."""

    def __init__(self, cluster: MeteredCluster, replicas: int, ranks: int) -> None:
        self._name, self._versions = f"policy-{replicas}", itertools.count(1)
        self._written = cluster.east.empty((ranks, WIDTH), "int32")
        self._received = cluster.west.empty((replicas, ranks, WIDTH), "int32")
        self._trainer = cluster.east.attach(self._name, {"w": self._written})
        self._ranks = [
            cluster.west.attach(
                f"{self._name}-replica-{replica}",
                {
                    "w": tw.Shard(
                        self._received[replica, rank : rank + 1], (ranks, WIDTH), (rank, 0)
                    )
                },
                rank=rank,
                world_size=ranks,
            )
            for replica, rank in itertools.product(range(replicas), range(ranks))
        ]

    @contextlib.contextmanager
    def step(self, pull_first: bool) -> Iterator[None]:
        """Writes and pulls one version. The block runs between the two."""
        version = next(self._versions)
        if not pull_first:
            self._write(version)
        pulls = [rank.pull(self._name, version) for rank in self._ranks]
        if pull_first:
            await_waiting(pulls)
        yield
        if pull_first:
            self._write(version)
        for pull in pulls:
            pull.wait(TIMEOUT)
        require((self._received == version).all(), "a version did not arrive")

    def _write(self, version: int) -> None:
        with self._trainer.write(version, TIMEOUT):
            self._written[...] = version


def require(holds: object, otherwise: str) -> None:
    if not holds:
        raise RuntimeError(otherwise)


def await_waiting(transfers: list[tw.Transfer]) -> None:
    """Returns once the coordinator has these requests of one client, which it gets in order."""
    until = time.monotonic() + TIMEOUT
    while time.monotonic() < until:
        require(not any(each.done() for each in transfers), "a request ended that should wait")
        try:
            transfers[-1].wait(0.001)
        except tw.WaitTimeoutError as error:
            if " s: " in str(error):  # only the coordinator can give the reason that follows
                return
    raise RuntimeError("the coordinator did not say what the last request waits for")


@contextlib.contextmanager
def metered_cluster() -> Iterator[MeteredCluster]:
    with tempfile.TemporaryDirectory() as folder:
        (file := Path(folder, "cluster.yaml")).write_text(CLUSTER)
        with (
            tw.LocalCluster(file) as cluster,
            tw.connect(cluster.socket("east")) as east,
            tw.connect(cluster.socket("west")) as west,
        ):
            yield MeteredCluster(cluster, east, west)
