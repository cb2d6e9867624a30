"""Compares real agents with raw TCP, on rate-limited links between network namespaces.

It needs root and iproute2. The links are slow, so that they set the time and the processors do not.
`python -m benchmarks.shaped CASE...` runs only some cases.
"""

import json
import sys
from collections.abc import Sequence
from typing import Any

from benchmarks.support.report import Result, show
from benchmarks.support.shaped_links import (
    COLUMNS,
    MBIT,
    MODEL_BYTES,
    ROWS,
    TENSORS,
    node,
    raw_link,
    raw_speed,
    running,
)
from rigs import netns
from tensorway.core.cluster.topology import Topology, Uplink


def main(*names: str) -> list[Result]:
    if reason := netns.unavailable():
        print(f"Skipped: {reason}", file=sys.stderr)
        return []
    cases = {case.__name__: case for case in (chain, gateways, replicas, uplink, shared_nic)}
    return [result for name in names or cases for result in cases[name]()]


def chain() -> list[Result]:
    nodes = node("a", x=400), node("p", x=400, y=400), node("q", y=400, z=400), node("b", z=400)
    with running(Topology(nodes)) as cluster:
        raw, copy = raw_speed(cluster, "a", "p", "x"), submit(cluster, [["b"]])
    return [over_raw("Chain of two relays, over one link", copy, raw), predicted("Chain", copy)]


def gateways() -> list[Result]:
    ends = node("a", east=1000), node("b", west=1000)
    relays = node("wide", east=300, west=300), node("narrow", east=100, west=100)
    with running(Topology(ends + relays)) as cluster:
        raw = sum(raw_speed(cluster, "a", relay.name, "east") for relay in relays)
        copy = submit(cluster, [["b"]])
    return [over_raw("Two gateways, over their sum", copy, raw), predicted("Two gateways", copy)]


def replicas() -> list[Result]:
    names = [f"r{number}" for number in range(8)]
    with running(Topology(tuple(node(name, lan=200) for name in ["a", *names]))) as cluster:
        one = MODEL_BYTES / raw_speed(cluster, "a", "r0", "lan")
        with raw_link(cluster, ["a", *names], "lan") as raw_chain:
            by_hand = min(raw_chain() for _ in range(3))
        copy = submit(cluster, [[name] for name in names])
    detail = f"{seconds(copy):.3f} s against {by_hand:.3f} s"
    to_chain = Result(
        "Eight replicas, over a chain of raw TCP", seconds(copy) / by_hand, "x", None, 1.01, detail
    )
    name, detail = "Eight replicas, over one raw copy", f"{seconds(copy):.2f} s against {one:.2f} s"
    ratio = Result(name, seconds(copy) / one, at_most=1.15, detail=detail)
    return [ratio, to_chain, predicted("Eight replicas", copy)]


def uplink() -> list[Result]:
    names = [f"r{number}" for number in range(4)]
    nodes = node("a", east=600), *(node(name, west=600) for name in names)
    with running(Topology(nodes, (Uplink(("east", "west"), 200 * MBIT),))) as cluster:
        copy = submit(cluster, [[name] for name in names])
        carried = cluster.namespaces.sent_bytes("east", "west") / len(copy["runs"]) / MODEL_BYTES
    name, detail = "Four replicas: copies over the uplink", "the kernel's count, with headers"
    return [Result(name, carried, at_most=1.1, detail=detail), predicted("Uplink", copy)]


def shared_nic() -> list[Result]:
    """If both nodes got half of the source's NIC, `large` would finish late, at 86% speed."""
    nodes = node("a", lan=400), node("large", lan=300), node("small", lan=400)
    with running(Topology(nodes)) as cluster:
        raw = raw_speed(cluster, "a", "small", "lan")
        copy = submit(cluster, [["large", "large", "large", "small"]])
    return [over_raw("Unequal shares of one NIC, over it", copy, raw), predicted("One NIC", copy)]


def submit(cluster: netns.ShapedCluster, replicas: Sequence[Sequence[str]]) -> dict[str, Any]:
    """Copies row shards on node `a` to column shards on each replica's nodes."""
    tensor = {"shape": [ROWS, COLUMNS], "dtype": "bfloat16"}
    source = {
        "name": "source",
        "devices": ["a/cpu:0", "a/cpu:1"] if len(replicas[0]) == 1 else ["a/cpu:0"],
        "tensors": {f"w{number}": tensor for number in range(TENSORS)},
        "layout": {"*": 0},
    }
    destinations = [
        {"name": f"to{number}", "devices": [f"{name}/cpu:0" for name in nodes], "layout": {"*": 1}}
        for number, nodes in enumerate(replicas)
    ]
    job = cluster.folder / "job.yaml"
    job.write_text(json.dumps({"source": source, "destinations": destinations}))
    words = ["submit", job, "--repeat", 3, "--verify", "--json"]
    return json.loads(cluster.run([sys.executable, "-m", "tensorway", *words]))


def seconds(copy: dict[str, Any]) -> float:
    return min(copy["runs"])


def over_raw(name: str, copy: dict[str, Any], raw: float) -> Result:
    speed = MODEL_BYTES / seconds(copy)
    detail = f"{speed / MBIT:.0f} Mbit against {raw / MBIT:.0f} Mbit"
    return Result(name, speed / raw, at_least=0.9, detail=detail)


def predicted(name: str, copy: dict[str, Any]) -> Result:
    guess, measured = copy["predicted_seconds"], seconds(copy)
    detail = f"{guess:.2f} s predicted, {measured:.2f} s measured"
    error = 100 * abs(guess - measured) / measured
    return Result(f"{name}: error of the prediction", error, "%", at_most=15, detail=detail)


if __name__ == "__main__":
    show(main(*sys.argv[1:]))
