"""Tagged copies of one page, written with the API of release 0.1.0 so that both sides run them."""

import contextlib
import itertools
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import psutil

import tensorway as tw
from benchmarks.support.timing import Timer

CLUSTER = """
nodes:
  prefill: {devices: [cpu:0, cpu:1], networks: {net: 100Gbit}}
  decode: {devices: [cpu:0, cpu:1], networks: {net: 100Gbit}}
"""
PAGE_BYTES, WAITING, PAIRS = 8 << 10, 256, 16
WAIT = 120
_WARM_UP_SECONDS, _METERED_SECONDS = 0.1, 1.5

_tags = map("request-{}".format, itertools.count())


@contextlib.contextmanager
def two_nodes() -> Iterator[tuple[tw.LocalCluster, tw.Client, tw.Client]]:
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, "cluster.yaml")).write_text(CLUSTER)
        with (
            tw.LocalCluster(path) as cluster,
            tw.connect(cluster.socket("prefill")) as prefill,
            tw.connect(cluster.socket("decode")) as decode,
        ):
            yield cluster, prefill, decode


class EnginePair:
    """Two caches of one rank. Decode asks for each page, as vLLM's connectors do."""

    def __init__(self, prefill: tw.Client, decode: tw.Client, name: str) -> None:
        self._client = decode
        self._pages = [
            each.empty((WAITING + 1, PAGE_BYTES // 4), "int32") for each in (prefill, decode)
        ]
        self._source, self._destination = (
            client.attach(
                f"{name}-{role}", {"kv": tw.Shard(pages, dims=("page", "slot"))}, versioned=False
            )
            for client, role, pages in zip((prefill, decode), "pd", self._pages, strict=True)
        )
        self.one_page()

    def ask(self, page: int, tag: str) -> tw.Transfer:
        sides = self._source.select(page=[page]), self._destination.select(page=[page])
        return self._client.copy(*sides, tag=tag, when_ready=True)

    def one_page(self) -> float:
        """Times the request, prefill's `ready` and decode's `arrival` together."""
        computed, received = self._pages
        computed[0] += 1
        tag, started = next(_tags), time.perf_counter()
        copy = self.ask(0, tag)
        self._source.ready(tag)
        self._destination.arrival(tag).wait(WAIT)
        copy.wait(WAIT)
        seconds = time.perf_counter() - started
        if not (received[0] == computed[0]).all():
            raise AssertionError("the page did not arrive")
        return seconds


@contextlib.contextmanager
def page_cases() -> Iterator[dict[str, Timer]]:
    with two_nodes() as (cluster, prefill, decode):
        pairs = [EnginePair(prefill, decode, f"pair-{n}") for n in range(PAIRS)]
        coordinator, waiting = psutil.Process(cluster.process().pid), []
        time.sleep(_WARM_UP_SECONDS)

        def start_waiting() -> float:
            waiting.extend(pairs[0].ask(page + 1, next(_tags)) for page in range(WAITING))
            return pairs[0].one_page()

        def stop_waiting() -> float:
            if any(copy.done() for copy in waiting):
                raise AssertionError("a copy ended that should wait")
            while waiting:
                waiting.pop().cancel()
            return 0.0

        def cpu_per_request(count: int) -> float:
            before, until = sum(coordinator.cpu_times()[:2]), time.monotonic() + _METERED_SECONDS
            for requests, pair in enumerate(itertools.cycle(pairs[:count]), 1):
                pair.one_page()
                if time.monotonic() > until:
                    return (sum(coordinator.cpu_times()[:2]) - before) / requests
            raise AssertionError

        yield {
            "one page": pairs[0].one_page,
            "start waiting": start_waiting,
            "stop waiting": stop_waiting,
            **{f"cpu {count}": lambda count=count: cpu_per_request(count) for count in (1, PAIRS)},
        }
