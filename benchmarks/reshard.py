"""Times a real model's copy from four row shards to two column shards.

It is compared with the machine's limits, with gloo, and with the released Tensorway. Every copy
goes through the public client with the token on, and is timed from request to completion.
`python -m benchmarks.reshard CASE...` runs only some cases.
"""

import itertools
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import psutil

import tensorway as tw
from benchmarks.peers import gloo, limits
from benchmarks.peers.cases import PagesCase
from benchmarks.peers.ours import ours
from benchmarks.peers.ranks import Host, Scenario
from benchmarks.support.against_release import compare_with_release
from benchmarks.support.report import Result, show
from benchmarks.support.resharding import (
    Weights,
    local_cluster,
    many_small_tensors,
    release_cases,
    resharding,
    save_weights,
)
from benchmarks.support.timing import Timer, best_of, timed
from benchmarks.support.weights import load_weights

MIB = 1 << 20
RELAY_REGISTERS = 4 * 8 * MIB
ROUNDS = 15
LARGE_MODEL_COPIES = 8  # of the real model's tensors, which makes 2.15 GB


def versus(measure: str, ours: float, theirs: float, target: float | None, peer: str) -> Result:
    detail = f"{ours * 1e3:.1f} ms; {peer}: {theirs * 1e3:.1f} ms"
    return Result(measure, theirs / ours, at_least=target, detail=detail)


def to_raw_tcp(name: str, copy: Timer, size: int, rounds: int) -> Result:
    with limits.raw_tcp(size) as tcp:
        best = best_of({"ours": copy} | {name: timed(run) for name, run in tcp.items()}, rounds)
    streams = min(tcp, key=best.__getitem__)
    return versus(f"{name}, to raw TCP", best["ours"], best[streams], 0.75, streams)


def model(
    cluster: tw.LocalCluster, weights: Weights, name: str = "", rounds: int = ROUNDS
) -> Iterator[Result]:
    sizes, threads = [whole.nbytes for whole in weights.values()], f"{limits.THREADS} threads"
    with resharding(cluster, weights, "trainer") as copy, limits.memcpy(sizes) as memcpy:
        best = best_of({"ours": copy, "memcpy": timed(memcpy)}, rounds)
    yield versus(f"{name}Inside one node, to memcpy", best["ours"], best["memcpy"], 0.85, threads)
    with resharding(cluster, weights, "near") as copy:
        yield to_raw_tcp(f"{name}Between agents", copy, sum(sizes), rounds)


def large_model(cluster: tw.LocalCluster, weights: Weights) -> Iterator[Result]:
    yield from model(cluster, repeated(weights, LARGE_MODEL_COPIES), "2 GB: ", 3)


def repeated(weights: Weights, times: int) -> Weights:
    return {f"{n}.{name}": whole for n in range(times) for name, whole in weights.items()}


def pages(cluster: tw.LocalCluster, _: Weights) -> Iterator[Result]:
    """256 scattered KV pages, from two ranks to four, with a new list of pages each time."""
    case, iterations = PagesCase(2, 4, 320, 256), itertools.count()
    hosts = [Host("trainer" if case.is_source(rank) else "decode") for rank in case.ranks]
    with ours(Scenario("", case, hosts), cluster.socket) as ranks:
        copy = timed(lambda: ranks.run("defaults", next(iterations)))
        yield to_raw_tcp("KV pages between agents", copy, case.nbytes, ROUNDS // 2)
        if not ranks.is_correct(next(iterations) - 1):
            raise RuntimeError("the wrong pages arrived")


def against_gloo(cluster: tw.LocalCluster, weights: Weights) -> list[Result]:
    with (
        resharding(cluster, weights, "trainer") as local,
        resharding(cluster, weights, "near") as remote,
        gloo.gloo() as run,
    ):
        peers = {method: timed(run, method) for method in gloo.METHODS}
        best = best_of({"local": local, "remote": remote} | peers, ROUNDS // 2)
    every, one, remote_seconds = gloo.ALL_GATHER, gloo.GATHER, best["remote"]
    planned = min(gloo.PLANNED, key=best.__getitem__)
    return [
        versus("Between agents, to gloo all-gather", remote_seconds, best[every], 8, every),
        versus("Between agents, to gloo gather", remote_seconds, best[one], None, one),
        versus("Between agents, to gloo by hand", remote_seconds, best[planned], 1.2, planned),
        versus("Inside one node, to gloo by hand", best["local"], best[planned], 3, planned),
    ]


def small_tensors(cluster: tw.LocalCluster, _: Weights) -> Iterator[Result]:
    many = many_small_tensors()
    one = {"t": np.concatenate(list(many.values()))}
    for node, where in (("trainer", "inside one node"), ("near", "between agents")):
        with (
            resharding(cluster, many, node) as small,
            resharding(cluster, one, node) as large,
        ):
            best = best_of({"many": small, "one": large}, ROUNDS)
        yield Result(
            f"10,000 tensors of 4 KiB, to one, {where}",
            best["many"] / best["one"],
            at_most=3,
            detail=f"{best['many'] * 1e3:.1f} ms; one tensor: {best['one'] * 1e3:.1f} ms",
        )


def peak_memory(cluster: tw.LocalCluster, node: str) -> int:
    """Adds up the peak resident memory of the agent and of its worker."""
    agent = psutil.Process(cluster.process(node).pid)
    statuses = [Path(f"/proc/{each.pid}/status") for each in (agent, *agent.children(True))]
    return sum(int(path.read_text().split("VmHWM:")[1].split()[0]) << 10 for path in statuses)


def relay_memory(cluster: tw.LocalCluster, weights: Weights) -> Iterator[Result]:
    idle, peaks = peak_memory(cluster, "gateway"), []
    for times in (1, 10):
        copies = repeated(weights, times)
        with resharding(cluster, copies, "far") as copy:
            seconds = min(copy() for _ in range(2))
        peaks.append(peak_memory(cluster, "gateway"))
    speed = sum(whole.nbytes for whole in copies.values()) / seconds / 1e9
    idle, once, tenfold = ((peak - RELAY_REGISTERS) / MIB for peak in (idle, *peaks))
    detail = f"beyond its registers: {idle:.1f} MiB idle, {once:.1f} at 1x, {tenfold:.1f} at 10x"
    yield Result("A relay's growth, 1x to 10x the bytes", tenfold - once, "MiB", None, 2, detail)
    yield Result("Through a relay, at 10x", speed, "GB/s")


def against_release(_: tw.LocalCluster, weights: Weights) -> list[Result]:
    with tempfile.TemporaryDirectory() as folder:
        save_weights(weights, file := f"{folder}/weights.npz")
        return compare_with_release(release_cases, file)


def main(*names: str) -> list[Result]:
    every = (model, large_model, pages, against_gloo, small_tensors, relay_memory, against_release)
    cases, weights = {case.__name__: case for case in every}, load_weights()
    with local_cluster() as cluster:
        return [result for name in names or cases for result in cases[name](cluster, weights)]


if __name__ == "__main__":
    show(main(*sys.argv[1:]))
