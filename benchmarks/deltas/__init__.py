"""Measures deltas and compression on a real model's AdamW steps, from rows to columns.

All cases but `stall` run real agents on rate-limited links, and need root and iproute2.
"""

import contextlib
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np

import tensorway as tw
from benchmarks.deltas.steps import RATES, Step, Weights, load_steps
from benchmarks.support.report import Result
from benchmarks.support.shaped_links import MBIT, node, running
from benchmarks.support.timing import timed
from rigs import netns
from rigs.sets import AttachedSet
from tensorway.core.cluster.topology import Topology, Uplink

REPLICAS = 4
MOST_BYTES = {"1%": 1.5, "3%": 1.25}
WAIT = 120
_PART_BYTES = 40 << 20  # of the model, in the cases that copy it whole several times


def uplink(weights: Weights, steps: list[Step]) -> Iterator[Result]:
    nodes = node("a", east=2000), *(node(f"r{n}", west=2000) for n in range(REPLICAS))
    topology = Topology(nodes, (Uplink(("east", "west"), 100 * MBIT),))
    with running(topology) as cluster, contextlib.ExitStack() as stack:
        trainer, *others = (stack.enter_context(tw.connect(cluster.socket(n.name))) for n in nodes)
        policy = AttachedSet(trainer, "policy", weights, 2, 0, snapshots=2, deltas=True)
        replicas = [_columns(client, client.node, weights) for client in others]

        def copy(version: int) -> tuple[float, int, int]:
            """Returns the seconds, the bytes on the uplink, and the payload of one replica."""
            policy.write(version, weights)
            before, started = cluster.namespaces.sent_bytes("east", "west"), time.perf_counter()
            result = trainer.copy("policy", [each.name for each in replicas], version).wait(WAIT)
            seconds = time.perf_counter() - started
            carried = cluster.namespaces.sent_bytes("east", "west") - before
            return seconds, carried, sum(hop.bytes for hop in result.traffic) // REPLICAS

        whole, _, _ = copy(1)
        copies: dict[str, list[tuple[float, ...]]] = {label: [] for label in RATES}
        for version, step in enumerate(steps, 2):
            step.apply(weights)
            copies[step.label].append((*copy(version), step.count))
        for replica in replicas:
            replica.check(len(steps) + 1, weights)
    for label, rows in copies.items():
        seconds, carried, payload, count = map(statistics.median, zip(*rows, strict=True))
        share = count / sum(each.size for each in weights.values())
        detail = (
            f"{share:.2%} changed; the kernel's count, with headers. Payload: {payload / count:.2f}"
        )
        measure = f"Bytes for each change, at about {label}"
        yield Result(measure, carried / count, "B", at_most=MOST_BYTES[label], detail=detail)
        measure = f"A step of {label} to four replicas at 100 Mbit, over a whole copy"
        detail = f"{seconds:.3f} s against {whole:.1f} s"
        yield Result(
            measure, whole / seconds, at_least=40 if label == "1%" else None, detail=detail
        )
        measure = f"The uplink's bytes at {label}, over one replica's delta"
        yield Result(measure, carried / payload, at_most=1.2, detail="with headers")


def stall(weights: Weights, steps: list[Step]) -> Iterator[Result]:
    import torch

    for dtype in (torch.bfloat16, torch.float32):
        own = {
            n: torch.from_numpy(w.view(np.int16)).view(torch.bfloat16) for n, w in weights.items()
        }
        model = {name: tensor.to(dtype, copy=True) for name, tensor in own.items()}
        with _one_node() as client:
            options = {"snapshots": 2, "snapshot_dtype": torch.bfloat16}
            sets = [client.attach(f"{d}", model, deltas=d, **options) for d in (False, True)]
            times: dict[str, list[list[float]]] = {label: [] for label in RATES}
            for version, step in enumerate([*steps[:2], *steps], 1):
                for name, (indices, bits) in step.changes.items():
                    new = torch.from_numpy(bits.view(np.int16)).view(torch.bfloat16)
                    # The first two writes only touch the snapshots, with other values.
                    model[name].view(-1)[indices] = new.to(dtype) * (1 + (version < 3))
                row = [timed(_write, each, version)() for each in sets]
                times[step.label] += [row] * (version > 2)
        for label, rows in times.items():
            plain, recorded = map(statistics.median, zip(*rows, strict=True))
            measure = f"The stall of a {str(dtype)[6:]} trainer at {label}, over plain snapshots"
            detail = f"{recorded * 1e3:.1f} ms against {plain * 1e3:.1f} ms"
            yield Result(measure, recorded / plain, at_most=2, detail=detail)


def everything(weights: Weights, steps: list[Step]) -> Iterator[Result]:
    part = _part_of(weights)
    with _two_nodes() as (trainer, server):
        options = {"snapshots": 2}
        sources = [
            AttachedSet(trainer, f"{d}", part, 2, deltas=d, **options) for d in (False, True)
        ]
        replicas = [_columns(server, f"to-{each.name}", part) for each in sources]

        def step(source: AttachedSet, replica: AttachedSet, version: int) -> None:
            source.write(version, part)
            replica.pull(source, hints=tw.Hints(only_networks=("plain",)))

        rows = []
        for version in range(1, 4):
            for tensor in part.values():
                tensor.view(np.uint16)[...] ^= version
            pairs = zip(sources, replicas, strict=True)
            rows.append([timed(step, *pair, version)() for pair in pairs])
        replicas[1].check(3, part)
    plain, recorded = map(min, zip(*rows[1:], strict=True))
    detail = f"the write and the pull at 200 Mbit: {recorded:.2f} s against {plain:.2f} s"
    yield Result(
        "Every element changed, over a plain copy", recorded / plain, at_most=1.1, detail=detail
    )


def compress(weights: Weights, steps: list[Step]) -> Iterator[Result]:
    part, times = _part_of(weights), {}
    with _two_nodes() as (trainer, server):
        source, replica = AttachedSet(trainer, "policy", part, 2), _columns(server, "to", part)
        source.write(1, part)
        for network in ("plain", "packed") * 2:
            for arrays in replica.arrays:
                for array in arrays.values():
                    array[...] = 0
            started = time.perf_counter()
            result = replica.pull(source, version=1, hints=tw.Hints(only_networks=(network,)))
            times[network] = time.perf_counter() - started
            replica.check(1, part)
    share = sum(hop.bytes for hop in result.traffic) / result.bytes
    detail = f"{times['packed']:.2f} s against {times['plain']:.2f} s; {share:.3f} of the bytes"
    ratio = times["plain"] / times["packed"]
    yield Result("`compress` at 200 Mbit, over a plain copy", ratio, at_least=1.35, detail=detail)


CASES: dict[str, Callable[[Weights, list[Step]], Iterator[Result]]] = {
    case.__name__: case for case in (stall, uplink, everything, compress)
}


def main(cases: Iterable[str] = CASES, steps_file: Path | None = None) -> list[Result]:
    results: list[Result] = []
    with tempfile.TemporaryDirectory() as folder:
        for case in cases:
            if case != "stall" and (reason := netns.unavailable()):
                print(f"Skipped {case}: {reason}", file=sys.stderr)
                continue
            results += CASES[case](*load_steps(steps_file or Path(folder, "steps.npz")))
    return results


def _columns(client: tw.Client, name: str, weights: Weights) -> AttachedSet:
    return AttachedSet(client, name, weights, ranks=2, dim=1)


def _write(handle: tw.TensorSet, version: int) -> None:
    with handle.write(version):
        pass


def _part_of(weights: Weights) -> Weights:
    layers = {name: tensor for name, tensor in weights.items() if ".layers." in name}
    ends = np.cumsum([tensor.nbytes for tensor in layers.values()])
    return dict(list(layers.items())[: np.searchsorted(ends, _PART_BYTES)])


@contextlib.contextmanager
def _one_node() -> Iterator[tw.Client]:
    with tempfile.TemporaryDirectory() as folder:
        (file := Path(folder, "cluster.yaml")).write_text("nodes: {a: {devices: [cpu:0]}}")
        with tw.LocalCluster(file) as cluster, tw.connect(cluster.socket("a")) as client:
            yield client


@contextlib.contextmanager
def _two_nodes() -> Iterator[tuple[tw.Client, tw.Client]]:
    """They share two networks of 200 Mbit, of which `packed` compresses."""
    first, second = (node(name, plain=200, packed=200) for name in "ab")
    plain, packed = first.networks
    first = replace(first, networks=(plain, replace(packed, compress=True)))
    with (
        running(Topology((first, second))) as cluster,
        tw.connect(cluster.socket("a")) as trainer,
        tw.connect(cluster.socket("b")) as server,
    ):
        yield trainer, server
