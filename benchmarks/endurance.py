"""Checks that long runs leak nothing, and that many clients and nodes can be served at once."""

import contextlib
import itertools
import os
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
from benchmarks.support.report import Result, show
from rigs.chaos.checked_rank import weights
from rigs.many_clients import (
    CLIENTS,
    SHAPE,
    TIMEOUT,
    TOKEN,
    SingleRankSet,
    copy_at_once,
    local_cluster,
    require,
)
from tensorway.client.control import CoordinatorSession
from tensorway.core.system.access import Credentials
from tensorway.core.system.address import Address
from tensorway.launch import daemon

COPIES, CYCLES = 10_000, 500
FAKE_AGENTS, FAKE_AGENT_PROCESSES, AGENTS = 256, 4, 8


def resources_used(cluster: tw.LocalCluster) -> np.ndarray:
    """Returns the MiB, descriptors and threads of this client, each daemon and each worker."""
    time.sleep(0.5)
    daemons = [psutil.Process(cluster.process(node).pid) for node in (None, *cluster.nodes)]
    every = [psutil.Process(), *daemons, *(child for d in daemons for child in d.children())]
    return np.array([(p.memory_info().rss / 2**20, p.num_fds(), p.num_threads()) for p in every])


def growth(
    cluster: tw.LocalCluster, label: str, count: int, step: Callable[[int], None]
) -> list[Result]:
    """Measures what `count` steps add, after a warm-up that fills the bounded caches."""
    steps = itertools.count(1)
    for _ in range(count // 10):
        step(next(steps))
    before, started = resources_used(cluster), time.monotonic()
    for _ in range(count):
        step(next(steps))
    detail = f"the worst of {len(before)} processes; {time.monotonic() - started:.0f} s"
    memory, descriptors, threads = (resources_used(cluster) - before).max(axis=0)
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
            short_lived = SingleRankSet(client, "short_lived")
            short_lived.set.pull("policy").wait(TIMEOUT)
            require(short_lived.read() == rollout.read())

    with tw.connect(cluster.socket("east")) as east, tw.connect(cluster.socket("west")) as west:
        policy, rollout = SingleRankSet(east, "policy"), SingleRankSet(west, "rollout")
        prefill, decode = (
            SingleRankSet(east, "prefill", False),
            SingleRankSet(west, "decode", False),
        )
        prefill.array[...], rng = weights(SHAPE, 0), np.random.default_rng(0)
        return [
            *growth(cluster, f"{COPIES:,} copies", COPIES, copy),
            *growth(cluster, f"{CYCLES} attach and detach cycles", CYCLES, cycle),
        ]


def many_clients(cluster: tw.LocalCluster, rounds: int = 10) -> list[Result]:
    started = time.monotonic()
    correct = copy_at_once(cluster, rounds)
    detail = f"{2 * rounds * CLIENTS:,} pulls in {time.monotonic() - started:.1f} s"
    return [Result("Clients copying at once, all correct", correct, "", CLIENTS, detail=detail)]


@contextlib.contextmanager
def planning(cluster: tw.LocalCluster, control: CoordinatorSession) -> Iterator[list[bool]]:
    """Keeps the planner busy. Yields a list of samples, each true if a plan was being made."""

    def ask() -> None:
        sizes = itertools.count(4096, 64)
        while not over.wait(0.1):
            queued = sum(each["state"] == "planning" for each in control.status()["transfers"])
            samples.append(queued > 0)
            for size in itertools.islice(sizes, max(8 - queued, 0)):
                # This copy is planned but never runs, because its tag is never marked ready.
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


def onboard_many_nodes(cluster: tw.LocalCluster) -> list[Result]:
    env = {"TENSORWAY_TOKEN": TOKEN}
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        control = stack.enter_context(
            CoordinatorSession(Address.parse(cluster.coordinator), Credentials(TOKEN))
        )
        samples = stack.enter_context(planning(cluster, control))
        started, agents, fakes = time.monotonic(), [], []
        stack.callback(daemon.stop, agents)
        for name in (f"agent-{number}" for number in range(AGENTS)):
            arguments = ["agent", f"--coordinator={cluster.coordinator}", f"--name={name}"]
            arguments.append(f"--socket={folder / name}.sock")
            agents.append(daemon.Daemon(name, arguments, folder / f"{name}.log", env=env))
        for number in range(FAKE_AGENT_PROCESSES):
            command = [sys.executable, "-m", "rigs.fake_agents", cluster.coordinator]
            command += [f"fake-{number}", str(FAKE_AGENTS // FAKE_AGENT_PROCESSES)]
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "env": os.environ | env}
            fakes.append(stack.enter_context(subprocess.Popen(command, **pipes)))
        daemon.wait_ready(agents, TIMEOUT)
        for fake in fakes:
            fake.stdout.readline()
        detail = f"in {time.monotonic() - started:.1f} s"
        # Wait for a whole deadline, which is how long it takes to declare a node lost.
        time.sleep(10)
        ready = sum(node["state"] == "ready" for node in control.status()["nodes"])
        lost = cluster.process().log.read_text().count("was lost")
        lost += sum(int(fake.communicate(timeout=TIMEOUT)[0]) for fake in fakes)
        busy = 100 * sum(samples) / len(samples)
    onboarded, wanted = ready - len(cluster.nodes), FAKE_AGENTS + AGENTS
    return [
        Result("Nodes onboarded during planning", onboarded, "", wanted, detail=detail),
        Result("Nodes taken for lost", lost, "", at_most=0),
        Result("Share of that time with a plan being made", busy, "%", at_least=80),
    ]


def main() -> list[Result]:
    with local_cluster() as cluster:
        return [*leaks(cluster), *many_clients(cluster), *onboard_many_nodes(cluster)]


if __name__ == "__main__":
    show(main())
