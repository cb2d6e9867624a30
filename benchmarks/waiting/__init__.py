"""Measures the coordinator's CPU time while many requests wait. Waiting should cost it nothing."""

import statistics
import time
from collections.abc import Iterator

from benchmarks.support.report import Result
from benchmarks.waiting.metered import WAITING, Job, MeteredCluster, await_waiting, metered_cluster

RANKS = 512
ROUNDS, IDLE_SECONDS = 5, 5.0


def small_copy(busy: MeteredCluster, empty: MeteredCluster, others: str) -> Result:
    """The two clusters take turns, so that noise affects both alike."""
    rounds = [(busy.cpu_per_copy(), empty.cpu_per_copy()) for _ in range(ROUNDS)]
    beside, alone = map(statistics.median, zip(*rounds, strict=True))
    detail = f"{beside * 1e3:.2f} ms of CPU; with none, {alone * 1e3:.2f} ms"
    measure = f"A small copy while {WAITING:,} {others} wait, to that with none"
    return Result(measure, beside / alone, at_most=1.5, detail=detail)


def idle(cluster: MeteredCluster) -> Result:
    before, started = cluster.cpu_seconds(), time.monotonic()
    time.sleep(IDLE_SECONDS)
    share = 100 * (cluster.cpu_seconds() - before) / (time.monotonic() - started)
    return Result(f"Idle with {WAITING:,} waiting pulls", share, "% of a core", at_most=2)


def beside_waiting_requests() -> Iterator[Result]:
    with metered_cluster() as busy, metered_cluster() as empty:
        pages = range(1, WAITING + 1)
        copies = [busy.copy_page(page, tag=f"request-{page}", when_ready=True) for page in pages]
        await_waiting(copies)
        yield small_copy(busy, empty, "when_ready copies")
        for copy in copies:
            copy.cancel()
        with Job(busy, WAITING, 1).step(pull_first=True):
            yield small_copy(busy, empty, "pulls")
            yield idle(busy)


def early_pulls(replicas: int) -> Result:
    def cpu_of_step(pull_first: bool) -> float:
        before = cluster.cpu_seconds()
        with job.step(pull_first):
            pass
        return cluster.cpu_seconds() - before

    with metered_cluster() as cluster:
        job = Job(cluster, replicas, RANKS // replicas)
        cpu_of_step(True), cpu_of_step(False)  # These make the plans.
        rounds = [(cpu_of_step(True), cpu_of_step(False)) for _ in range(ROUNDS)]
    early, late = map(statistics.mean, zip(*rounds, strict=True))
    detail = f"{early * 1e3:.0f} ms of CPU; after it, {late * 1e3:.0f} ms"
    measure = f"{replicas} x {RANKS // replicas} ranks that pull before the write, to after it"
    return Result(measure, early / late, at_most=2, detail=detail)


def main() -> list[Result]:
    return [*beside_waiting_requests(), early_pulls(1), early_pulls(64)]
