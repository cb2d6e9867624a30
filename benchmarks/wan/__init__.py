"""Times copies over links between datacentres: encrypted ones, and ones with delay.

It needs root, iproute2 and openssl. `python -m benchmarks.wan CASE...` runs only some cases.
"""

import contextlib
import sys
import time
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

import tensorway as tw
from benchmarks.support.report import Result
from benchmarks.support.resharding import TIMEOUT, ShardedSet
from benchmarks.support.shaped_links import COLUMNS, MBIT, ROWS, node, raw_link, running
from benchmarks.support.timing import Timer, best_of
from rigs import netns
from tensorway.core.cluster.topology import Topology, Uplink

ROUND_TRIP = 0.040
SMALL_PULLS = 8


@contextlib.contextmanager
def pulling(
    cluster: netns.ShapedCluster, nodes: list[str], tensors: int, rows: int
) -> Iterator[Timer]:
    """Yields a timer that pulls a new version from node `a`, from row shards to column shards."""
    values = np.random.default_rng(0).integers(0, 1 << 16, (tensors, rows, COLUMNS), np.uint16)
    weights = {f"w{number}": tensor for number, tensor in enumerate(values)}
    with contextlib.ExitStack() as stack:
        near, far, *others = (
            stack.enter_context(tw.connect(cluster.socket(n))) for n in ("a", *nodes)
        )
        source, replica = ShardedSet(near, weights, 0, 2), ShardedSet(far, weights, 1, 2, *others)
        source.fill()
        versions = iter(range(1, 1 << 30))

        def pull() -> float:
            version = next(versions)
            for rank in source.ranks:
                with rank.write(version):
                    pass
            started = time.perf_counter()
            for transfer in [rank.pull(source.name, version=version) for rank in replica.ranks]:
                transfer.wait(TIMEOUT)
            return time.perf_counter() - started

        pull()
        yield pull
        replica.check()


def over_raw(cluster: netns.ShapedCluster, name: str, tensors: int) -> Result:
    size = tensors * ROWS * COLUMNS * 2
    with (
        pulling(cluster, ["b"], tensors, ROWS) as ours,
        raw_link(cluster, ["a", "b"], "west", size) as raw,
    ):
        best = best_of({"ours": ours, "raw": raw}, 3)
    speeds = [size / best[each] / MBIT for each in ("ours", "raw")]
    detail = f"{size / 1e6:.0f} MB at {speeds[0]:.0f} Mbit against {speeds[1]:.0f} Mbit"
    return Result(name, speeds[0] / speeds[1], at_least=0.9, detail=detail)


def encrypted() -> list[Result]:
    nodes = node("a", west=1000), node("b", west=1000)
    secured = (replace(n, networks=(replace(n.networks[0], encrypt=True),)) for n in nodes)
    with running(Topology(tuple(secured)), tls=True) as cluster:
        return [over_raw(cluster, "Encrypted at 1 Gbit, over raw TCP", 64)]


def two_sites(*far: str) -> Topology:
    nodes = node("a", east=1000), *(node(name, west=1000) for name in far)
    return Topology(nodes, (Uplink(("east", "west"), 200 * MBIT),))


def delayed() -> list[Result]:
    with running(two_sites("b"), round_trip=ROUND_TRIP, coordinator_on="east") as cluster:
        return [over_raw(cluster, "Plain at 200 Mbit and 40 ms, over raw TCP", 32)]


def round_trips() -> list[Result]:
    """A pull's time is some round trips plus some work, so two delays tell the two apart."""
    cases = [
        ("the coordinator beside the trainer", "east", ["b"], 3),
        ("the coordinator beside the replica", "west", ["b"], 3),
        ("a replica of two nodes", "east", ["b", "c"], None),
    ]
    results = []
    for name, site, nodes, target in cases:
        with (
            running(two_sites(*nodes), round_trip=ROUND_TRIP, coordinator_on=site) as cluster,
            pulling(cluster, nodes, 1, 4) as pull,
        ):
            short = min(pull() for _ in range(SMALL_PULLS))
            cluster.namespaces.set_round_trip(2 * ROUND_TRIP)
            long = min(pull() for _ in range(SMALL_PULLS))
        count = (long - short) / ROUND_TRIP
        detail = f"{count:.2f}: {short * 1e3:.0f} ms at 40 ms, {long * 1e3:.0f} ms at 80 ms"
        results.append(
            Result(f"A small pull, {name}", round(count), "round trips", None, target, detail)
        )
    return results


CASES = {case.__name__: case for case in (encrypted, delayed, round_trips)}


def main(*names: str) -> list[Result]:
    if reason := netns.unavailable():
        print(f"Skipped: {reason}", file=sys.stderr)
        return []
    return [result for name in names or CASES for result in CASES[name]()]
