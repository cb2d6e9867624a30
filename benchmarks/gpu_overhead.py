"""Launches and Python time for each GiB. It runs on the test doubles, not on a GPU.

The doubles move no bytes here, so what is left is the work of the thread that drives a GPU. A real
driver and NCCL add their own time to every launch.
"""

import threading
import time
from dataclasses import replace

from benchmarks.support.report import Result, show
from rigs import doubles
from rigs.conformance.harness import Cluster
from rigs.conformance.tensors import split
from rigs.gpu.machines import on_doubles
from rigs.gpu.platforms import DryPlatform, RemoteBackend
from tensorway.core.cluster.registers import RegisterSet, registers_for
from tensorway.core.plans.problem import CopyProblem, Hints
from tensorway.core.tensors.dtypes import DType

GIB = 1 << 30
ROUNDS = 5
SHAPES = {f"w{number}": (4096, 4096) for number in range(32)}  # 1 GiB of bfloat16
NETWORK = 50e9
REGISTER_MIB = (8, 128)  # four of each, to compare with the default
# name: sources, destinations, the dimension that those split, relays
CASES = {
    "reshard on one GPU": ("a0 a0 a0 a0", "a0 a0", 1, ()),
    "NCCL, contiguous": ("a0", "a1", 0, ()),
    "NCCL, packed": ("a0", "a1 a1", 1, ()),
    "NCCL, packed, to four peers": ("a0", "a1 b0 b1 c0", 1, ()),
    "NCCL, through a relay": ("a0", "b0", 0, ("c",)),
    "host to GPU": ("d0", "a0", 0, ()),
}
LIMITED_BY_SLOTS = ("NCCL, packed", "NCCL, through a relay")


class WithAHost(DryPlatform):
    host_devices = frozenset({"d0"})


def work_so_far():
    """In a worker: (kernel launches and NCCL groups, its engine's processor time)."""
    (engine,) = (thread for thread in threading.enumerate() if thread.name == "gpu-engine")
    counted = doubles.counters()
    seconds = time.clock_gettime(time.pthread_getcpuclockid(engine.ident))
    return counted["launches"] + counted["groups"], seconds


def topology_with(cluster, declared):
    def resized(node):
        devices = (replace(d, registers=registers_for(d.name, declared)) for d in node.devices)
        return replace(node, devices=tuple(devices))

    topology = cluster.topology(bandwidth=NETWORK)
    return replace(topology, nodes=tuple(map(resized, topology.nodes)))


def measure(cluster, name, mib=None):
    sources, destinations, dim, relays = CASES[name]
    declared = RegisterSet.uniform(4, mib << 20) if mib else None
    name += f", 4 x {mib} MiB registers" if mib else ""
    layouts = (
        split(cluster, "from", sources, SHAPES, 0, DType.bfloat16),
        split(cluster, "to", destinations, SHAPES, dim, DType.bfloat16),
    )
    sets = {layout.name: cluster.attach(layout) for layout in layouts}
    problem = CopyProblem(layouts[:1], layouts[1:], hints=Hints(force_relays=relays))
    copy = cluster.plan(problem, topology_with(cluster, declared))
    copy.run(sets)
    workers = [each for each in copy.workers.values() if isinstance(each, RemoteBackend)]
    rounds = []
    for _ in range(ROUNDS):
        before = [worker.remote.call(work_so_far) for worker in workers]
        copy.run(sets)
        after = [worker.remote.call(work_so_far) for worker in workers]
        spent = [(b[1] - a[1], b[0] - a[0]) for a, b in zip(before, after, strict=True)]
        rounds.append(max(spent))
    cluster.clear()
    seconds, launches = (each * GIB / copy.plan.bytes for each in min(rounds))
    detail = f"{launches:.0f} launches; Python alone would allow {GIB / seconds / 1e9:.0f} GB/s"
    return Result(f"On doubles, busiest worker: {name}", seconds * 1e3, "ms/GiB", detail=detail)


def repeated_copy(cluster):
    """Communicators made by repeating a copy, and by another plan between the same GPUs."""

    def run_twice(dim):
        source = split(cluster, "from", "a0 a1", SHAPES, dim, DType.bfloat16)
        destination = split(cluster, "to", "b0 b1", SHAPES, 1 - dim, DType.bfloat16)
        sets = {layout.name: cluster.attach(layout) for layout in (source, destination)}
        problem = CopyProblem((source,), (destination,))
        copy = cluster.plan(problem, topology_with(cluster, None))
        for _ in range(2):
            copy.run(sets)
            yield sum(worker.counters()["communicators_made"] for worker in copy.workers.values())
        cluster.clear()

    first, *_, last = *run_twice(0), *run_twice(1)
    name = "On doubles: communicators made by a repeated copy"
    return Result(name, last - first, "", at_most=0, detail="two plans, each run twice")


def main() -> list[Result]:
    platform = WithAHost(on_doubles(dry=1))
    cluster = Cluster(platform, RegisterSet.uniform(4, max(REGISTER_MIB) << 20))
    try:
        repeated = repeated_copy(cluster)
        return [repeated] + [
            measure(cluster, name, mib)
            for name in CASES
            for mib in (None, *(REGISTER_MIB if name in LIMITED_BY_SLOTS else ()))
        ]
    finally:
        cluster.close()
        platform.close()


if __name__ == "__main__":
    from benchmarks import gpu_overhead  # other processes find its functions by this name

    show(gpu_overhead.main())
