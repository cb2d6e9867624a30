"""Measures a bfloat16 trainer that feeds an fp8 replica, beside a plain sync and beside torch.

`python -m benchmarks.quantized shaped` runs one part. The shaped link needs root and iproute2.
"""

import contextlib
import itertools
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import psutil

import tensorway as tw
from benchmarks.quantized.in_torch import gather_quantize_broadcast
from benchmarks.quantized.model import DESTINATIONS, SOURCES, Weights, weights
from benchmarks.support.report import Result
from benchmarks.support.resharding import local_cluster
from benchmarks.support.shaped_links import node, running
from benchmarks.support.timing import Timer, best_of
from rigs import netns
from rigs.quantized import BLOCKS, quantize
from rigs.quantized_sets import QuantizedSet
from rigs.sets import AttachedSet
from tensorway.core.cluster.topology import Topology

MBITS = 400


class Sync:
    """A trainer of row shards that cut blocks, and replicas of column shards on another node."""

    def __init__(self, trainer: tw.Client, replica: tw.Client, model: Weights) -> None:
        self.model, self.version, self._client = model, 1, replica
        self.bytes = sum(whole.nbytes for whole in model.values())
        self._policy = AttachedSet(trainer, "policy", model, SOURCES)
        self._policy.write(1, model)

    def replica(self, format: str | None) -> Any:
        if format is None:
            return AttachedSet(self._client, "plain", self.model, DESTINATIONS, 1)
        return QuantizedSet(self._client, format, self.model, format, DESTINATIONS, 1)

    def copy(self, replica: Any) -> float:
        """Returns the seconds that it takes to copy a new version."""
        self.version += 1
        for handle in self._policy.handles:
            with handle.write(self.version):
                pass
        time.sleep(0.005)  # for the coordinator to hear of the version
        started = time.perf_counter()
        self._client.copy("policy", replica.name, self.version).wait(120)
        return time.perf_counter() - started

    def timer(self, format: str | None) -> Timer:
        """The copy is planned, and has been compared with quantising the whole tensors."""
        self.copy(replica := self.replica(format))
        replica.check(self.version, self.model)
        return lambda: self.copy(replica)


@contextlib.contextmanager
def syncing(socket: Callable[[str], Any], model: Weights) -> Iterator[Sync]:
    with tw.connect(socket("trainer")) as trainer, tw.connect(socket("near")) as replica:
        yield Sync(trainer, replica, model)


def loopback() -> Iterator[Result]:
    model = weights(6)
    with local_cluster() as cluster, syncing(cluster.socket, model) as sync:
        with gather_quantize_broadcast(6) as in_torch:
            timers = {name: sync.timer(name) for name in (None, "fp8-block")}
            times = best_of({"torch": in_torch, **{str(k): v for k, v in timers.items()}}, 7)
        ours, plain = times["fp8-block"], times["None"]
        detail = (
            f"{ours * 1e3:.0f} ms against {times['torch'] * 1e3:.0f} ms, {sync.bytes / 1e6:.0f} MB"
        )
        measure = "Loopback: to full_tensor(), torch and broadcast"
        yield Result(measure, times["torch"] / ours, at_least=8, detail=detail)
        yield Result("Loopback: to a bfloat16 sync", plain / ours, detail=f"{plain * 1e3:.0f} ms")


def formats() -> Iterator[Result]:
    with local_cluster() as cluster, syncing(cluster.socket, weights(2)) as sync:
        for name, seconds in best_of({name: sync.timer(name) for name in BLOCKS}, 15).items():
            yield Result(f"Loopback: {name}", sync.bytes / seconds / 1e9, "GB/s of bfloat16")


def shaped() -> Iterator[Result]:
    if reason := netns.unavailable():
        print(f"Skipped: {reason}", file=sys.stderr)
        return
    nodes = node("trainer", lan=MBITS), node("near", lan=MBITS)
    with running(Topology(nodes)) as cluster, syncing(cluster.socket, weights(2)) as sync:
        times, sent = {}, {}
        for format in (None, "fp8-block", "mxfp8"):
            timer = sync.timer(format)
            before = cluster.namespaces.sent_bytes("trainer", "lan")
            times[format] = min(timer(), timer())
            sent[format] = cluster.namespaces.sent_bytes("trainer", "lan") - before
    for format in ("fp8-block", "mxfp8"):
        measure, detail = f"{format}: bytes on the wire, to bfloat16's", "the kernel's count"
        yield Result(measure, sent[format] / sent[None], at_most=0.52, detail=detail)
        detail = f"{times[format]:.2f} s against {times[None]:.2f} s"
        measure = f"{format} at {MBITS} Mbit: to a bfloat16 sync"
        yield Result(measure, times[None] / times[format], at_least=1.8, detail=detail)


def memory() -> Iterator[Result]:
    """It measures mxfp8, which has the most scales, once another format has warmed the workers."""
    model = weights(6)
    scales = sum(quantize(whole, "mxfp8")[1].nbytes for whole in model.values())
    with local_cluster() as cluster, syncing(cluster.socket, model) as sync:
        sync.timer("fp8-block")()
        workers = [_worker(cluster, name) for name in ("trainer", "near")]
        replica = sync.replica("mxfp8")
        before = [_private_bytes(worker) for worker in workers]
        for _ in range(3):
            sync.copy(replica)
        trainer, engine = (_private_bytes(w) - b for w, b in zip(workers, before, strict=True))
    share = 100 * engine / replica_bytes(model)
    detail = f"{engine / 1e6:.2f} MB; the allowance is for tables and threads"
    yield Result(
        "The engine's worker grows by", share, "% of its weights", at_most=2, detail=detail
    )
    detail = f"{trainer / 1e6:.2f} MB, for {scales / 1e6:.2f} MB of scales; the same allowance"
    share = 100 * (trainer - scales) / replica_bytes(model)
    yield Result("The trainer's grows by the scales and", share, "%", at_most=2, detail=detail)


def replica_bytes(model: Weights) -> int:
    return sum(whole.size for whole in model.values())


def _worker(cluster: tw.LocalCluster, name: str) -> psutil.Process:
    children = psutil.Process(cluster.process(name).pid).children(recursive=True)
    return next(child for child in children if "workers.main" in " ".join(child.cmdline()))


def _private_bytes(process: psutil.Process) -> int:
    status = Path(f"/proc/{process.pid}/status").read_text()
    return int(status.partition("RssAnon:")[2].split()[0]) * 1024


PARTS = {part.__name__: part for part in (loopback, formats, shaped, memory)}


def main() -> list[Result]:
    return list(itertools.chain.from_iterable(part() for part in PARTS.values()))
