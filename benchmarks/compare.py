"""Times Tensorway, its peers and the machine's limit, and makes one table and one chart.

Each peer runs in every set-up that we know to suit it, is checked bit for bit, and is shown at its
best. A peer that cannot run says why. The fan-out needs root and iproute2.
"""

import argparse
import contextlib
import functools
import signal
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
from rich.console import Console
from rich.table import Table
from rich.text import Text

import tensorway as tw
from benchmarks.peers import gloo, limits
from benchmarks.peers.cases import PagesCase, WeightsCase
from benchmarks.peers.ours import ours
from benchmarks.peers.ranks import CannotRunError, Host, Scenario, best_times, start_ranks
from benchmarks.peers.ray_store import ray_store
from benchmarks.support import shaped_links
from benchmarks.support.compare_chart import LIMIT, OURS, Entry, Panel, draw
from benchmarks.support.report import Result, best_seconds, show
from benchmarks.support.weights import load_weights
from rigs import netns
from tensorway.core.cluster.topology import Topology
from tensorway.launch import daemon

CHART = Path(__file__).parents[1] / "docs/comparison.svg"
BY_HAND, COLLECTIVES = "gloo, planned by hand", "gloo, collectives"
PEERS = {
    BY_HAND: functools.partial(start_ranks, "gloo_plans.ByHandRank"),
    COLLECTIVES: functools.partial(start_ranks, "gloo_plans.CollectivesRank"),
    "torch checkpoint": functools.partial(start_ranks, "checkpoint.CheckpointRank"),
    "Ray object store": ray_store,
    "NIXL": functools.partial(start_ranks, "nixl.NixlRank"),
    "Mooncake": functools.partial(start_ranks, "mooncake.MooncakeRank"),
}
CLUSTER = """
nodes:
  near: {devices: [cpu:0, cpu:1, cpu:2, cpu:3], networks: {net: 100Gbit}}
  far: {devices: [cpu:0, cpu:1, cpu:2, cpu:3], networks: {net: 100Gbit}}
"""
REPLICAS, LINK_MBIT = 8, 200

# The seconds that each set-up took.
Times = dict[str, float]
Runners = dict[str, Callable[[], Times]]


def time_all(scenario: Scenario, runners: Runners, only: list[str] | None) -> Panel:
    """`runners` times the limit and Tensorway. It may also replace how a peer is timed."""
    peers = {name: functools.partial(_time, start, scenario) for name, start in PEERS.items()}
    entries = []
    for name, run in (dict.fromkeys((LIMIT, OURS)) | peers | runners).items():
        if only and not any(word.lower() in name.lower() for word in only):
            continue
        began = time.monotonic()
        try:
            entries.append(Entry(name, run()))
        except (CannotRunError, ImportError, RuntimeError) as error:
            if name == OURS:
                raise
            entries.append(Entry(name, {}, str(error).strip().splitlines()[0]))
        took = time.monotonic() - began
        print(
            f"{scenario.title.partition(':')[0]}, {name}: {took:.0f} s", file=sys.stderr, flush=True
        )
    return Panel(scenario.title, entries)


def _time(start: Callable, scenario: Scenario) -> Times:
    with start(scenario) as implementation:
        return best_times(implementation, link_bound=scenario.case.replicas)


def _memcpy(size: int) -> Times:
    with limits.memcpy([1 << 20] * (size >> 20) + [size % (1 << 20)]) as pieces:
        small = best_seconds({"memcpy, 1 MiB pieces": pieces})
    with limits.memcpy([size // limits.THREADS] * limits.THREADS) as blocks:
        return small | best_seconds({"memcpy, a block a thread": blocks})


def _raw_tcp(size: int) -> Times:
    with limits.raw_tcp(size) as runs:
        return best_seconds({f"raw TCP, {n}": run for n, run in runs.items()}, 5)


@functools.cache
def _gloo_reshard() -> Times:
    """gloo uses TCP inside a node too, so one figure serves both cases."""
    with gloo.gloo() as run:
        methods = {name: functools.partial(run, name) for name in (gloo.GATHER, *gloo.PLANNED)}
        return best_seconds(methods, 5)


@contextlib.contextmanager
def _private_loopback() -> Iterator[str | None]:
    """Yields a network namespace, because some peers listen on every address with no secret."""
    if netns.unavailable():
        yield None
        return
    with netns.Namespaces() as namespaces:
        namespaces.join("peers", "unused")
        yield namespaces.name("peers")


def on_loopback(folder: Path, cases: list[str], only: list[str] | None) -> Iterator[Panel]:
    weights, pages = (
        WeightsCase.of(load_weights(), folder / "weights", 4, 2),
        PagesCase(2, 4, 512, 256),
    )
    (file := folder / "cluster.yaml").write_text(CLUSTER)
    resharding = f"{weights.nbytes / 1e6:.0f} MB of weights, 4 row shards to 2 column shards"
    by_gloo = {
        BY_HAND: lambda: {name: _gloo_reshard()[name] for name in gloo.PLANNED},
        COLLECTIVES: lambda: {gloo.GATHER: _gloo_reshard()[gloo.GATHER]},
    }
    paging = f"256 scattered pages of 32 layers ({pages.nbytes / 1e6:.0f} MB), TP 2 to TP 4"
    known = {
        "one": (f"One node: {resharding}", weights, "near", _memcpy, by_gloo),
        "two": (f"Two nodes: {resharding}", weights, "far", _raw_tcp, by_gloo),
        "kv": (f"KV cache, two nodes: {paging}", pages, "far", _raw_tcp, {}),
    }

    @contextlib.contextmanager
    def start(scenario: Scenario) -> Iterator:
        env = {"TENSORWAY_TOKEN": "benchmark"}
        with (
            tw.LocalCluster(file, env=env) as cluster,
            ours(scenario, cluster.socket) as implementation,
        ):
            yield implementation

    with _private_loopback() as namespace:
        for title, case, target, limit, runners in (known[x] for x in known if x in cases):
            names = ["near"] * case.sources + [target] * case.destinations
            scenario = Scenario(title, case, [Host(name, namespace) for name in names])
            own = {LIMIT: functools.partial(limit, case.nbytes)}
            own[OURS] = functools.partial(_time, start, scenario)
            yield time_all(scenario, own | runners, only)


def fan_out(folder: Path, only: list[str] | None) -> Panel:
    shape = (shaped_links.TENSORS // 2, shaped_links.ROWS, shaped_links.COLUMNS)
    values = np.random.default_rng(0).integers(1 << 16, size=shape, dtype=np.uint16)
    tensors = {f"w{number}": tensor for number, tensor in enumerate(values)}
    case = WeightsCase.of(tensors, folder / "replica", 1, REPLICAS, replicas=True)
    title = f"Fan-out: {case.nbytes / 1e6:.0f} MB to {REPLICAS} nodes, {LINK_MBIT} Mbit links"
    if reason := netns.unavailable():
        return Panel(title, [Entry(name, {}, reason) for name in (LIMIT, OURS, *PEERS)])
    names = [f"n{rank}" for rank in case.ranks]
    topology = Topology(tuple(shaped_links.node(name, lan=LINK_MBIT) for name in names))
    with shaped_links.running(topology) as cluster:
        spaces = cluster.namespaces
        hosts = [
            Host(name, spaces.name(name), spaces.address(name, "lan"), f"p{number}")
            for number, name in enumerate(names)
        ]
        scenario = Scenario(title, case, hosts)

        def limit() -> Times:
            speed = shaped_links.raw_speed(cluster, *names[:2], "lan")
            return {"raw TCP, one copy": case.nbytes / speed}

        def own() -> Times:
            try:
                return _time(lambda scenario: ours(scenario, cluster.socket), scenario)
            # Idle agents would take processor time from the peers.
            finally:
                daemon.stop(cluster.daemons.values())

        return time_all(scenario, {LIMIT: limit, OURS: own}, only)


def print_table(panels: list[Panel]) -> None:
    table = Table("Case", "", "Seconds", "Over Tensorway's", "Best set-up", "Other set-ups")
    for panel in panels:
        for row, entry in enumerate(panel.ranked()):
            cells = ["cannot run", "", entry.problem, ""]
            if entry.times:
                best, *others = sorted(entry.times, key=entry.times.get)
                rest = "; ".join(f"{setup}: {entry.times[setup]:.3g}" for setup in others)
                cells = [f"{entry.seconds:.3g}", panel.ratio(entry), best, rest]
            table.add_row(*map(Text, ["" if row else panel.name, entry.name, *cells]))
        table.add_section()
    console = Console()
    Console(width=console.width if console.is_terminal else 180).print(table)


def versus_best_peer(panel: Panel) -> Iterator[Result]:
    ran = [entry for entry in panel.ranked() if entry.times and entry.name in PEERS]
    if ran and panel.ours:
        detail = f"{panel.ours:.3g} s; {ran[0].name}: {ran[0].seconds:.3g} s"
        if absent := [entry.name for entry in panel.entries if not entry.times]:
            detail += f"; did not run: {', '.join(absent)}"
        measure = f"{panel.name}, to the fastest peer"
        yield Result(measure, ran[0].seconds / panel.ours, at_least=1, detail=detail)


def main(cases: list[str] | None = None, only: list[str] | None = None) -> list[Result]:
    """Writes the chart only if every case and every peer was asked for."""
    # Handle SIGTERM as Ctrl-C, so that the namespaces are removed.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    chosen = cases or ["one", "two", "kv", "fan-out"]
    with tempfile.TemporaryDirectory() as folder:
        panels = list(on_loopback(Path(folder), chosen, only))
        if "fan-out" in chosen:
            panels.append(fan_out(Path(folder), only))
    print_table(panels)
    if not (cases or only):
        CHART.write_text(draw(panels))
    return [result for panel in panels for result in versus_best_peer(panel)]


if __name__ == "__main__":
    parser = argparse.ArgumentParser("python -m benchmarks.compare", description=__doc__)
    parser.add_argument("--case", action="append", choices=["one", "two", "kv", "fan-out"])
    parser.add_argument("--only", action="append", metavar="NAME", help="such as nixl")
    arguments = parser.parse_args()
    show(main(arguments.case, arguments.only))
