"""Measures how long a replica cannot be read with and without `prefetch`, and the memory it takes.

It needs root and iproute2, for a link of 200 Mbit/s between two network namespaces.
"""

import sys
import time
from pathlib import Path

import numpy as np

import tensorway as tw
from benchmarks.support.report import Result
from benchmarks.support.shaped_links import node, running
from benchmarks.support.timing import best_of, timed
from rigs import netns
from tensorway.core.cluster.topology import Topology

TENSORS, SHAPE = 32, (1024, 1024)
MODEL_BYTES = TENSORS * SHAPE[0] * SHAPE[1] * 4
VERSIONS, ROUNDS = 3, 5


def own_memory() -> int:
    """The bytes of this process's private and shared memory, as the kernel counts them."""
    lines = map(str.split, Path("/proc/self/status").read_text().splitlines())
    return sum(int(words[1]) << 10 for words in lines if words[0] in ("RssAnon:", "RssShmem:"))


def model(client: tw.Client) -> dict[str, np.ndarray]:
    return {f"layer.{number}": client.empty(SHAPE, "float32") for number in range(TENSORS)}


def measure(trainer: tw.Client, server: tw.Client) -> list[Result]:
    def write(version: int) -> None:
        with policy.write(version):
            for array in trained.values():
                array[...] = version

    def pull(version: int) -> None:
        weights.pull("policy", version).wait(60)

    trained, served = model(trainer), model(server)
    policy, weights = trainer.attach("policy", trained), server.attach("replica", served)
    source, target = np.ones(MODEL_BYTES, np.uint8), np.ones(MODEL_BYTES, np.uint8)
    write(1)
    direct = timed(pull, 1)()
    before, used, pauses, longest_read = own_memory(), [], [], 0.0
    for version in range(2, 2 + VERSIONS):
        write(version)
        fetching = weights.prefetch("policy", version)
        while not fetching.done():
            started = time.perf_counter()
            with weights.read():
                longest_read = max(longest_read, time.perf_counter() - started)
            time.sleep(0.01)
        pauses.append(timed(pull, fetching.wait().version)())
        assert all((array == version).all() for array in served.values())
        used.append(own_memory() - before)
    copies = {"memcpy": timed(np.copyto, target, source)}
    memcpy = best_of(copies, ROUNDS)["memcpy"]
    pause, first = min(pauses[1:]), pauses[0]
    times = f"{pause * 1e3:.1f} ms against {memcpy * 1e3:.1f} ms; the first, {first * 1e3:.0f} ms"
    return [
        Result("The pause with prefetch, to a memcpy", pause / memcpy, at_most=2, detail=times),
        Result("The pause without it, to that with it", direct / pause, detail=f"{direct:.1f} s"),
        Result("The longest wait for read during a prefetch", longest_read * 1e3, "ms"),
        Result("Memory that prefetch takes, to the shards", max(used) / MODEL_BYTES, at_most=1.02),
        Result(
            "Memory that later prefetches add, to the shards",
            (max(used) - used[0]) / MODEL_BYTES,
            at_most=0.01,
        ),
    ]


def main() -> list[Result]:
    if reason := netns.unavailable():
        print(f"Skipped: {reason}", file=sys.stderr)
        return []
    with (
        running(Topology((node("trainer", wan=200), node("serve", wan=200)))) as cluster,
        tw.connect(cluster.socket("trainer")) as trainer,
        tw.connect(cluster.socket("serve")) as server,
    ):
        return measure(trainer, server)
