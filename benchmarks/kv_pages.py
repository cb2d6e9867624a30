"""Times copies of KV-cache pages: one page, scattered pages, and a few during a large copy."""

import contextlib
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np

import tensorway as tw
from benchmarks.support.grpc_echo import grpc_echo
from benchmarks.support.kv_shape import DIMS, HEAD_DIM, HEADS, LAYERS, PAGE_BYTES, TOKENS
from benchmarks.support.report import Result, best_seconds, show
from benchmarks.support.timing import medians, timed

CLUSTER = """
nodes:
  prefill: {devices: [cpu:0, cpu:1, cpu:2, cpu:3], networks: {net: 100Gbit}}
  decode: {devices: [cpu:0, cpu:1, cpu:2, cpu:3], networks: {net: 100Gbit}}
"""
WAIT = 120


class KvCache:
    """All ranks of an unversioned cache, split by heads. Values encode their page and head."""

    def __init__(self, client: tw.Client, name: str, ranks: int, pages: int, layers: int = LAYERS):
        self.pages, self.select = pages, client.tensors(name).select
        self.arrays, self._handles = [], []
        own = HEADS // ranks
        for rank in range(ranks):
            array = client.empty((layers, 2, pages, own, TOKENS, HEAD_DIM), np.uint16)
            marks = np.arange(pages)[:, None] * HEADS + np.arange(own) + rank * own
            array[...] = marks[:, :, None, None]
            shape, offset = (2, pages, HEADS, TOKENS, HEAD_DIM), (0, 0, rank * own, 0, 0)
            shards = {f"{n}": tw.Shard(layer, shape, offset, DIMS) for n, layer in enumerate(array)}
            options = {"rank": rank, "world_size": ranks, "device": f"cpu:{rank}"}
            self._handles.append(client.attach(name, shards, versioned=False, **options))
            self.arrays.append(array)

    def check(self, read: np.ndarray, written: np.ndarray) -> None:
        for rank, array in enumerate(self.arrays):
            own = array.shape[3]
            marks = read[:, None] * HEADS + np.arange(own) + rank * own
            if not (array[:, :, written] == marks[:, :, None, None].astype(np.uint16)).all():
                raise AssertionError("the wrong pages arrived")

    def close(self) -> None:
        self.arrays.clear()
        while self._handles:
            self._handles.pop().close()


class PageCopies:
    """Copies pages from two ranks to four, with a new random list of pages each time."""

    def __init__(self, source: tw.Client, destination: tw.Client, name: str, pages: int, **shape):
        self._client, self._random = source, np.random.default_rng(0)
        self._source = KvCache(source, f"{name}-prefill", 2, pages, **shape)
        self._destination = KvCache(destination, f"{name}-decode", 4, pages, **shape)

    def run(self, count: int) -> float:
        self._lists = [self._random.choice(self._source.pages, count, replace=False) for _ in "rw"]
        read, written = (each.tolist() for each in self._lists)
        started = time.perf_counter()
        sides = self._source.select(page=read), self._destination.select(page=written)
        self._client.copy(*sides).wait(WAIT)
        return time.perf_counter() - started

    def close(self) -> None:
        self._destination.check(*self._lists)
        self._source.close()
        self._destination.close()


@contextlib.contextmanager
def contiguous(
    source: tw.Client, destination: tw.Client, name: str, size: int
) -> Iterator[Callable]:
    """Yields a function that starts a copy of one flat tensor."""
    arrays = [client.empty(size, np.uint8) for client in (source, destination)]
    arrays[0][...] = 7
    with (
        source.attach(f"{name}-from", {"flat": arrays[0]}, versioned=False) as read,
        destination.attach(f"{name}-to", {"flat": arrays[1]}, versioned=False) as written,
    ):
        yield lambda: source.copy(read, written)
    if not arrays[1].min() == arrays[1].max() == 7:
        raise AssertionError("the wrong bytes arrived")


def one_page(client: tw.Client) -> Result:
    with contextlib.closing(PageCopies(client, client, "one", 64)) as copies, grpc_echo() as echo:
        page, trip = medians(lambda: copies.run(1), timed(echo), rounds=10, each=100)
    detail = f"{page * 1e3:.2f} ms for 2 MiB; a round trip {trip * 1e3:.2f} ms"
    return Result(
        "One page inside a node, over a gRPC round trip", page / trip, at_most=5, detail=detail
    )


def scattered(source: tw.Client, destination: tw.Client, where: str) -> Result:
    size = 256 * PAGE_BYTES
    with (
        contextlib.closing(PageCopies(source, destination, where, 512)) as copies,
        contiguous(source, destination, where, size) as flat,
    ):
        best = best_seconds({"pages": lambda: copies.run(256), "flat": lambda: flat().wait(WAIT)})
    detail = (
        f"{size / best['pages'] / 1e9:.1f} GB/s; contiguous {size / best['flat'] / 1e9:.1f} GB/s"
    )
    measure = f"256 scattered pages {where}, of a contiguous copy"
    return Result(measure, 100 * best["flat"] / best["pages"], "%", at_least=60, detail=detail)


def beside_a_large_copy(source: tw.Client, destination: tw.Client) -> Result:
    times = []
    with (
        contextlib.closing(PageCopies(source, destination, "small", 64, layers=16)) as copies,
        contiguous(source, destination, "large", 2 << 30) as start_large,
    ):
        copies.run(1)
        while len(times) < 300:
            large = start_large()
            while not large.done():
                times.append(copies.run(1))
            large.wait(0)
    detail = f"median {statistics.median(times) * 1e3:.1f} ms, of {len(times)} copies"
    measure = "1 MiB copies beside a 2 GiB copy, 95th percentile"
    return Result(measure, float(np.percentile(times, 95)) * 1e3, "ms", at_most=50, detail=detail)


def ten_times_the_cache(client: tw.Client) -> Result:
    """Both KV caches are larger than the processor's cache, so neither is in faster memory."""
    with (
        contextlib.closing(PageCopies(client, client, "1x", 128)) as small,
        contextlib.closing(PageCopies(client, client, "10x", 1280)) as large,
    ):
        times = medians(lambda: small.run(16), lambda: large.run(16), rounds=20, each=10)
    detail = f"16 pages: {times[1] * 1e3:.2f} ms of 1,280, {times[0] * 1e3:.2f} ms of 128"
    # Two runs of the same cache differ by up to 5%.
    return Result(
        "Ten times the pages in the cache", times[1] / times[0], at_most=1.05, detail=detail
    )


def main() -> list[Result]:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "cluster.yaml")
        path.write_text(CLUSTER)
        with (
            tw.LocalCluster(path) as cluster,
            tw.connect(cluster.socket("prefill")) as prefill,
            tw.connect(cluster.socket("decode")) as decode,
        ):
            return [
                one_page(prefill),
                scattered(prefill, prefill, "inside a node"),
                scattered(prefill, decode, "between agents"),
                beside_a_large_copy(prefill, decode),
                ten_times_the_cache(prefill),
            ]


if __name__ == "__main__":
    show(main())
