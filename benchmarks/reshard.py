"""A real model from four row shards to two column shards, beside the machine's limits and gloo.

Every copy goes through the public client, with the token on, from request to completion.
"""

import contextlib
import secrets
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

import numpy as np
import psutil

import tensorway as tw
from benchmarks.peers import gloo, limits
from benchmarks.report import Result, show
from benchmarks.support.weights import Weights, chunk, load_weights, same_bits

MIB = 1 << 20
CLUSTER = """
registers: {count: 4, size: 8MiB}
nodes:
  trainer: {devices: [cpu:0, cpu:1, cpu:2, cpu:3], networks: {east: 25Gbit}}
  gateway: {devices: [cpu:0], networks: {east: 25Gbit, west: 25Gbit}}
  near: {devices: [cpu:0, cpu:1], networks: {east: 25Gbit}}
  far: {devices: [cpu:0, cpu:1], networks: {west: 25Gbit}}
"""
RELAY_REGISTERS = 4 * 8 * MIB
STREAM_COUNTS = (1, 2, 4, 8)
ROUNDS = 15
TIMEOUT = 120

Timer = Callable[[], float]


class Side:
    """A tensor set on one node, split along `dim`."""

    def __init__(self, client: tw.Client, weights: Weights, dim: int, ranks: int) -> None:
        self.name = f"set-{secrets.token_hex(4)}"
        self.ranks, self._shards = [], []
        for rank in range(ranks):
            shards = {}
            for name, whole in weights.items():
                box = chunk(whole.shape, dim, rank, ranks)
                data = client.empty(box.extent, whole.dtype)
                shards[name] = tw.Shard(data, whole.shape, box.offset)
                self._shards.append((data, whole[box.slices]))
            place = {"rank": rank, "world_size": ranks, "device": f"cpu:{rank}"}
            self.ranks.append(client.attach(self.name, shards, **place))

    def fill(self) -> None:
        for data, expected in self._shards:
            data[...] = expected

    def check(self) -> None:
        if not all(same_bits(data, expected) for data, expected in self._shards):
            raise RuntimeError("a destination does not hold the source's bytes")


@contextlib.contextmanager
def resharding(cluster: tw.LocalCluster, weights: Weights, node: str) -> Iterator[Timer]:
    """Yields a timed copy of a new version to `node`. The first, which plans, is done already."""
    with tw.connect(cluster.socket("trainer")) as near, tw.connect(cluster.socket(node)) as far:
        source, destination = Side(near, weights, 0, 4), Side(far, weights, 1, 2)
        source.fill()
        versions = iter(range(1, 1 << 30))

        def copy() -> float:
            version = next(versions)
            for rank in source.ranks:
                with rank.write(version):
                    pass
            time.sleep(0.005)  # for the coordinator to hear of the version
            started = time.perf_counter()
            transfer = far.copy(source.name, destination.name, version)
            transfer.wait(TIMEOUT)
            seconds = time.perf_counter() - started
            if transfer.result.bytes < sum(whole.nbytes for whole in weights.values()):
                raise RuntimeError("the copy did not move every byte")
            return seconds

        copy()
        yield copy
        destination.check()


def timed(run: Callable[..., object], *arguments: object) -> Timer:
    def timer() -> float:
        started = time.perf_counter()
        run(*arguments)
        return time.perf_counter() - started

    return timer


def race(rivals: Mapping[object, Timer], rounds: int = ROUNDS) -> dict[object, float]:
    """Each rival's best time. They take turns, so that all meet the same noise."""
    times = [[timer() for timer in rivals.values()] for _ in range(rounds)]
    return dict(zip(rivals, np.min(times, axis=0).tolist(), strict=True))


def versus(measure: str, ours: float, theirs: float, target: float | None, peer: str) -> Result:
    detail = f"{ours * 1e3:.1f} ms; {peer}: {theirs * 1e3:.1f} ms"
    return Result(measure, theirs / ours, at_least=target, detail=detail)


def against_limits(weights: Weights, local: Timer, remote: Timer) -> list[Result]:
    sizes = [whole.nbytes for whole in weights.values()]
    with limits.memcpy(sizes) as memcpy, limits.raw_tcp(sum(sizes), STREAM_COUNTS) as tcp:
        rivals = {"local": local, "memcpy": timed(memcpy), "remote": remote}
        best = race(rivals | {name: timed(run) for name, run in tcp.items()})
    streams = min(tcp, key=best.__getitem__)
    threads = f"memcpy, {limits.THREADS} threads"
    return [
        versus("Inside one node, to memcpy", best["local"], best["memcpy"], 0.75, threads),
        versus("Between agents, to raw TCP", best["remote"], best[streams], 0.7, streams),
    ]


def against_gloo(local: Timer, remote: Timer) -> list[Result]:
    with gloo.gloo() as run:
        peers = {method: timed(run, method) for method in gloo.METHODS}
        best = race({"local": local, "remote": remote} | peers, ROUNDS // 2)
    every, one, remote_seconds = gloo.ALL_GATHER, gloo.GATHER, best["remote"]
    planned = min(gloo.PLANNED, key=best.__getitem__)
    return [
        versus("Between agents, to gloo all-gather", remote_seconds, best[every], 8, every),
        versus("Between agents, to gloo gather", remote_seconds, best[one], None, one),
        versus("Between agents, to gloo by hand", remote_seconds, best[planned], 1.2, planned),
        versus("Inside one node, to gloo by hand", best["local"], best[planned], 3, planned),
    ]


def small_tensors(cluster: tw.LocalCluster) -> Iterator[Result]:
    values = np.random.default_rng(0).integers(0, 1 << 16, (10_000, 8, 256), np.uint16)
    many = {f"t{number}": tensor for number, tensor in enumerate(values)}
    for node, where in (("trainer", "inside one node"), ("near", "between agents")):
        with (
            resharding(cluster, many, node) as small,
            resharding(cluster, {"t": values.reshape(-1, 256)}, node) as large,
        ):
            best = race({"many": small, "one": large})
        yield Result(
            f"10,000 tensors of 4 KiB, to one, {where}",
            best["many"] / best["one"],
            at_most=3,
            detail=f"{best['many'] * 1e3:.1f} ms; one tensor: {best['one'] * 1e3:.1f} ms",
        )


def peak_memory(cluster: tw.LocalCluster, node: str) -> int:
    """The most that the agent and its worker have each had resident."""
    agent = psutil.Process(cluster.process(node).pid)
    statuses = [Path(f"/proc/{each.pid}/status") for each in (agent, *agent.children(True))]
    return sum(int(path.read_text().split("VmHWM:")[1].split()[0]) << 10 for path in statuses)


def relay_memory(cluster: tw.LocalCluster, weights: Weights) -> Iterator[Result]:
    idle, peaks = peak_memory(cluster, "gateway"), []
    for times in (1, 10):
        copies = {f"{n}.{name}": whole for n in range(times) for name, whole in weights.items()}
        with resharding(cluster, copies, "far") as copy:
            seconds = min(copy() for _ in range(2))
        peaks.append(peak_memory(cluster, "gateway"))
    speed = sum(whole.nbytes for whole in copies.values()) / seconds / 1e9
    idle, once, tenfold = ((peak - RELAY_REGISTERS) / MIB for peak in (idle, *peaks))
    detail = f"beyond its registers: {idle:.1f} MiB idle, {once:.1f} at 1x, {tenfold:.1f} at 10x"
    yield Result("A relay's growth, 1x to 10x the bytes", tenfold - once, "MiB", None, 2, detail)
    yield Result("Through a relay, at 10x", speed, "GB/s")


@contextlib.contextmanager
def local_cluster() -> Iterator[tw.LocalCluster]:
    with tempfile.TemporaryDirectory() as folder:
        (file := Path(folder, "cluster.yaml")).write_text(CLUSTER)
        with tw.LocalCluster(file, env={"TENSORWAY_TOKEN": secrets.token_hex()}) as cluster:
            yield cluster


def main() -> list[Result]:
    weights = load_weights()
    with local_cluster() as cluster:
        with (
            resharding(cluster, weights, "trainer") as local,
            resharding(cluster, weights, "near") as remote,
        ):
            results = against_limits(weights, local, remote) + against_gloo(local, remote)
        return [*results, *small_tensors(cluster), *relay_memory(cluster, weights)]


if __name__ == "__main__":
    show(main())
