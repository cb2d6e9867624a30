"""Long runs and crowds: nothing leaks, nobody is taken for lost, and nothing deadlocks."""

import contextlib
import itertools
import os
import secrets
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import psutil

import tensorway as tw
from benchmarks.report import Result, show
from rigs.chaos.player import weights
from tensorway.client.control import Control
from tensorway.core.system.access import Access
from tensorway.core.system.address import Address
from tensorway.launch import daemon

# Registers for only a few copies at once, so that the rest are parked.
CLUSTER = """
registers: {count: 2, size: 128KiB}
nodes:
  east: {devices: [cpu:0]}
  west: {devices: [cpu:0]}
"""
SHAPE = (64, 256)
COPIES, CYCLES = 10_000, 500
STAND_INS, STAND_IN_PROCESSES, AGENTS = 256, 4, 8
CLIENTS = 64
TIMEOUT = 120
TOKEN = secrets.token_hex(16)


@contextlib.contextmanager
def local_cluster() -> Iterator[tw.LocalCluster]:
    with tempfile.TemporaryDirectory() as folder:
        (file := Path(folder, "cluster.yaml")).write_text(CLUSTER)
        with tw.LocalCluster(file, env={"TENSORWAY_TOKEN": TOKEN}) as cluster:
            yield cluster


class Held:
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


def footprints(cluster: tw.LocalCluster) -> np.ndarray:
    """MiB, descriptors and threads of this client, the coordinator, each agent and each worker."""
    time.sleep(0.5)
    daemons = [psutil.Process(cluster.process(node).pid) for node in (None, *cluster.nodes)]
    every = [psutil.Process(), *daemons, *(child for d in daemons for child in d.children())]
    return np.array([(p.memory_info().rss / 2**20, p.num_fds(), p.num_threads()) for p in every])


def growth(
    cluster: tw.LocalCluster, label: str, count: int, step: Callable[[int], None]
) -> list[Result]:
    """After a tenth as many steps again, which fill the bounded caches."""
    steps = itertools.count(1)
    for _ in range(count // 10):
        step(next(steps))
    before, started = footprints(cluster), time.monotonic()
    for _ in range(count):
        step(next(steps))
    detail = f"the worst of {len(before)} processes; {time.monotonic() - started:.0f} s"
    memory, descriptors, threads = (footprints(cluster) - before).max(axis=0)
    return [
        Result(f"{label}: memory growth", memory, "MiB", at_most=4, detail=detail),
        Result(f"{label}: more descriptors", descriptors, "", at_most=2),
        Result(f"{label}: more threads", threads, "", at_most=2),
    ]


def leaks(cluster: tw.LocalCluster) -> list[Result]:
    def copy(number: int) -> None:
        if number % 2:
            policy.write(number)
            rollout.set.pull("policy").wait(TIMEOUT)
            require(rollout.read() == number)
            return
        read, written = rng.permuted(np.tile(np.arange(SHAPE[0]), (2, 1)), axis=1)[:, :8].tolist()
        west.copy(prefill.set.select(page=read), decode.set.select(page=written)).wait(TIMEOUT)
        require(np.array_equal(decode.array[written], prefill.array[read]))

    def cycle(_: int) -> None:
        with tw.connect(cluster.socket("west")) as client:
            visitor = Held(client, "visitor")
            visitor.set.pull("policy").wait(TIMEOUT)
            require(visitor.read() == rollout.read())

    with tw.connect(cluster.socket("east")) as east, tw.connect(cluster.socket("west")) as west:
        policy, rollout = Held(east, "policy"), Held(west, "rollout")
        prefill, decode = Held(east, "prefill", False), Held(west, "decode", False)
        prefill.array[...], rng = weights(SHAPE, 0), np.random.default_rng(0)
        return [
            *growth(cluster, f"{COPIES:,} copies", COPIES, copy),
            *growth(cluster, f"{CYCLES} attach and detach cycles", CYCLES, cycle),
        ]


def copy_at_once(cluster: tw.LocalCluster, rounds: int) -> list[Result]:
    """Clients pair up across the two nodes. Each has a connection and a thread of its own."""

    def play(number: int) -> int:
        partner = number ^ 1
        with tw.connect(cluster.socket(cluster.nodes[number % 2])) as client:
            sent, received = Held(client, f"sent-{number}"), Held(client, f"received-{number}")
            for base in range(0, rounds * CLIENTS, CLIENTS):
                sent.write(base + number)
                together.wait()
                received.set.pull(f"sent-{partner}").wait(TIMEOUT)
                require(received.read() == base + partner)
                together.wait()
                # Now each of two sets is the other's source: both want the same two locks.
                sent.set.pull(f"sent-{partner}").wait(TIMEOUT)
                require(sent.read() in (base + number, base + partner))
                together.wait()
        return 1

    together, started = threading.Barrier(CLIENTS, timeout=TIMEOUT), time.monotonic()
    with ThreadPoolExecutor(CLIENTS) as pool:
        correct = sum(pool.map(play, range(CLIENTS)))
    detail = f"{2 * rounds * CLIENTS:,} pulls in {time.monotonic() - started:.1f} s"
    return [Result("Clients copying at once, all correct", correct, "", CLIENTS, detail=detail)]


@contextlib.contextmanager
def planning(cluster: tw.LocalCluster, control: Control) -> Iterator[list[bool]]:
    """Keeps asking for copies that need new plans. Yields samples of whether one is being made."""

    def ask() -> None:
        sizes = itertools.count(4096, 64)
        while not over.wait(0.1):
            queued = sum(each["state"] == "planning" for each in control.status()["transfers"])
            samples.append(queued > 0)
            for size in itertools.islice(sizes, max(8 - queued, 0)):
                # Planned, but never ready to run.
                hints = tw.Hints(chunk_size=size)
                east.copy("rows", "columns", tag=str(size), when_ready=True, hints=hints)

    over, samples = threading.Event(), []
    with tw.connect(cluster.socket("east")) as east, tw.connect(cluster.socket("west")) as west:
        for rank in range(SHAPE[0]):
            for client, name, extent, offset in (
                (east, "rows", (1, SHAPE[1]), (rank, 0)),
                (west, "columns", (SHAPE[0], 4), (0, 4 * rank)),
            ):
                shards = {"w": tw.Shard(client.empty(extent, np.uint32), SHAPE, offset)}
                client.attach(name, shards, rank=rank, world_size=SHAPE[0], versioned=False)
        with ThreadPoolExecutor(1) as pool:
            asking = pool.submit(ask)
            try:
                yield samples
            finally:
                over.set()
                asking.result()


def onboard_a_crowd(cluster: tw.LocalCluster) -> list[Result]:
    env = {"TENSORWAY_TOKEN": TOKEN}
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        control = stack.enter_context(Control(Address.parse(cluster.coordinator), Access(TOKEN)))
        samples = stack.enter_context(planning(cluster, control))
        started, agents, crowds = time.monotonic(), [], []
        stack.callback(daemon.stop, agents)
        for name in (f"agent-{number}" for number in range(AGENTS)):
            arguments = ["agent", f"--coordinator={cluster.coordinator}", f"--name={name}"]
            arguments.append(f"--socket={folder / name}.sock")
            agents.append(daemon.Daemon(name, arguments, folder / f"{name}.log", env=env))
        for number in range(STAND_IN_PROCESSES):
            command = [sys.executable, "-m", "rigs.crowd", cluster.coordinator]
            command += [f"crowd-{number}", str(STAND_INS // STAND_IN_PROCESSES)]
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "env": os.environ | env}
            crowds.append(stack.enter_context(subprocess.Popen(command, **pipes)))
        daemon.wait_ready(agents, TIMEOUT)
        for crowd in crowds:
            crowd.stdout.readline()
        detail = f"in {time.monotonic() - started:.1f} s"
        time.sleep(10)  # a whole deadline
        ready = sum(node["state"] == "ready" for node in control.status()["nodes"])
        lost = cluster.process().log.read_text().count("was lost")
        lost += sum(int(crowd.communicate(timeout=TIMEOUT)[0]) for crowd in crowds)
        busy = 100 * sum(samples) / len(samples)
    onboarded, wanted = ready - len(cluster.nodes), STAND_INS + AGENTS
    return [
        Result("Nodes onboarded during planning", onboarded, "", wanted, detail=detail),
        Result("Nodes taken for lost", lost, "", at_most=0),
        Result("Share of that time with a plan being made", busy, "%", at_least=80),
    ]


def main() -> list[Result]:
    with local_cluster() as cluster:
        return [*leaks(cluster), *copy_at_once(cluster, rounds=10), *onboard_a_crowd(cluster)]


if __name__ == "__main__":
    show(main())
