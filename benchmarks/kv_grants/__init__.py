"""Times page copies under grants, beside release 0.1.0, a gRPC round trip and NIXL.

`python -m benchmarks.kv_grants pages` or `layers` runs one half.
"""

import contextlib
import statistics
from collections import defaultdict
from collections.abc import Iterator

from benchmarks.kv_grants.layered import REQUESTS, LayeredRequests
from benchmarks.peers.nixl_page import nixl_page_reads
from benchmarks.support.against_release import both_sides
from benchmarks.support.grpc_echo import grpc_echo
from benchmarks.support.kv_shape import LAYERS, TOKENS
from benchmarks.support.page_cases import PAGE_BYTES, PAIRS, WAITING, page_cases, two_nodes
from benchmarks.support.report import Result
from benchmarks.support.timing import medians, timed
from rigs.caches import grants_into
from rigs.commands import eventually
from tensorway.client.control import CoordinatorSession
from tensorway.core.system.access import Credentials
from tensorway.core.system.address import Address

ROUNDS, EACH = 8, 40


def one_page() -> Iterator[Result]:

    times = defaultdict(list)
    with (
        both_sides(page_cases) as (today, release),
        grpc_echo() as echo,
        nixl_page_reads(PAGE_BYTES) as nixl,
    ):
        timers = {"today": today["one page"], "release": release["one page"], "gRPC": timed(echo)}
        for _ in range(ROUNDS):
            for name, timer in timers.items():
                times[name] += [timer() for _ in range(EACH)]
            times["NIXL"] += nixl(EACH)
            today["start waiting"]()
            times["waiting"] += [today["one page"]() for _ in range(EACH)]
            today["stop waiting"]()
        cpu = {n: (today[f"cpu {n}"](), release[f"cpu {n}"]()) for n in (1, PAIRS)}
    ms = {name: 1e3 * statistics.median(taken) for name, taken in times.items()}

    def ratio(measure: str, first: str, second: str, **target: float) -> Result:
        detail = f"{ms[first]:.2f} ms; {ms[second]:.2f} ms"
        return Result(measure, ms[first] / ms[second], detail=detail, **target)

    yield ratio("One tagged page between nodes, to a gRPC round trip", "today", "gRPC", at_most=2)
    yield ratio("The release's time, to that", "release", "today", at_least=4)
    yield ratio("That, to a read with NIXL", "today", "NIXL")
    yield ratio(f"With {WAITING} copies waiting, to none", "waiting", "today", at_most=1.5)
    for pairs, (new, old) in cpu.items():
        measure = f"Coordinator CPU for a request, of the release's; engine pairs: {pairs}"
        detail = f"{new * 1e3:.3f} ms; {old * 1e3:.2f} ms"
        yield Result(measure, 100 * new / old, "%", at_most=5, detail=detail)


def layers() -> Iterator[Result]:

    with (
        two_nodes() as (cluster, prefill, decode),
        CoordinatorSession(Address.parse(cluster.coordinator), Credentials.load()) as control,
    ):
        for pages in (4, 16, 32):
            with contextlib.closing(LayeredRequests(prefill, decode, pages)) as requests:
                timers = (lambda: requests.run(by_layer=True), lambda: requests.run(by_layer=False))
                medians(*timers, rounds=1, each=1)
                eventually(lambda: len(grants_into(control, requests.destination)) == 2)
                medians(*timers, rounds=2, each=1)
                layered, whole = medians(*timers, rounds=7, each=1)
            measure = f"{REQUESTS} requests of {pages * TOKENS} tokens in {LAYERS} layers, to whole"
            detail = f"{layered * 1e3:.0f} ms; {whole * 1e3:.0f} ms"
            yield Result(measure, layered / whole, at_most=2, detail=detail)


def main() -> list[Result]:
    return [*one_page(), *layers()]
