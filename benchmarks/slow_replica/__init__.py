"""Measures what one replica on a slow link costs the healthy replicas of the same trainer.

Four replicas are declared at 400 Mbit. At each step the trainer writes a version, and every replica
that is not still busy pulls it. It needs root and iproute2.
"""

import statistics
import sys
import time
from contextlib import ExitStack

import tensorway as tw
from benchmarks.support.report import Result
from benchmarks.support.shaped_links import MBIT, node, running
from rigs import netns
from tensorway.core.cluster.topology import Topology

MBITS, MODEL_BYTES, STEPS = 400, 24 << 20, 8
SLOW, HEALTHY = "r1", ("r0", "r2", "r3")


def main() -> list[Result]:
    if reason := netns.unavailable():
        print(f"Skipped: {reason}", file=sys.stderr)
        return []
    nodes = tuple(node(name, lan=MBITS) for name in ("trainer", SLOW, *HEALTHY))
    with running(Topology(nodes)) as cluster:
        alone = statistics.median(step_seconds(cluster, "first", HEALTHY)[1:])
        cluster.namespaces.shape(SLOW, "lan", MBITS * MBIT / 10)
        first, *later = step_seconds(cluster, "second", (SLOW, *HEALTHY))
    detail = f"{min(later):.2f} s to {max(later):.2f} s, against {alone:.2f} s"
    return [
        Result("The first step beside a slow replica, over a step without", first / alone),
        Result("The slowest later step", max(later) / alone, at_most=1.25, detail=detail),
    ]


def step_seconds(cluster: netns.ShapedCluster, run: str, replicas: tuple[str, ...]) -> list[float]:
    """Gives, for each step, the time from the write until the last healthy replica has it."""
    with ExitStack() as stack:
        sets, arrays = {}, {}
        for name in ("trainer", *replicas):
            client = stack.enter_context(tw.connect(cluster.socket(name)))
            arrays[name] = client.empty((MODEL_BYTES,), "uint8")
            snapshots = 3 if name == "trainer" else 0
            sets[name] = client.attach(f"{run}-{name}", {"w": arrays[name]}, snapshots=snapshots)
        pulls: dict[str, tw.Transfer] = {}
        seconds = []
        for version in range(1, STEPS + 1):
            for name in replicas:
                if name not in pulls or pulls[name].done():
                    pulls[name] = sets[name].pull(f"{run}-trainer", min_version=version)
            time.sleep(0.1)  # so that the pulls all wait for the write, and can share a broadcast
            with sets["trainer"].write(version=version):
                arrays["trainer"][:] = version
            began = time.perf_counter()
            for name in HEALTHY:
                pulls[name].wait(60)
            seconds.append(time.perf_counter() - began)
            assert all((arrays[name] == version).all() for name in HEALTHY)
        return seconds
