"""Requests whose layers become ready one by one, beside the same bytes in whole copies."""

import itertools
import time

import numpy as np

import tensorway as tw
from benchmarks.support.kv_shape import DIMS, HEAD_DIM, HEADS, LAYERS, TOKENS
from benchmarks.support.page_cases import WAIT

REQUESTS = 8
NAMES = [f"layer.{n}" for n in range(LAYERS)]


class LayeredRequests:
    """Two caches of Llama-3.1-8B's shape, of one rank each, and requests of `pages` pages."""

    def __init__(self, prefill: tw.Client, decode: tw.Client, pages: int) -> None:
        shape = (LAYERS, 2, REQUESTS * pages, HEADS, TOKENS, HEAD_DIM)
        self._arrays = [client.empty(shape, np.uint16) for client in (prefill, decode)]
        self._sets = []
        for client, array in zip((prefill, decode), self._arrays, strict=True):
            array[...] = 0
            shards = {
                name: tw.Shard(layer, dims=DIMS) for name, layer in zip(NAMES, array, strict=True)
            }
            self._sets.append(client.attach(f"{client.node}-{pages}", shards, versioned=False))
        self._client, self._random = decode, np.random.default_rng(0)
        self.destination, self._rounds = self._sets[1].name, itertools.count(1)

    def run(self, by_layer: bool) -> float:
        """Every request's layer is announced before any request's next, as in a forward pass."""
        (source, destination), (computed, received) = self._sets, self._arrays
        number = next(self._rounds)
        reads, writes = (self._random.permutation(computed.shape[2]) for _ in "rw")
        computed[:, :, :, 0, 0, 0] = self._random.integers(1, 1 << 16, computed.shape[:3])
        tags = [f"{number}/{request}" for request in range(REQUESTS)]
        lists = zip(tags, reads.reshape(REQUESTS, -1), writes.reshape(REQUESTS, -1), strict=True)
        options = {"when_ready": True, "layers": NAMES} if by_layer else {}
        started = time.perf_counter()
        copies = [
            self._client.copy(source.select(page=r), destination.select(page=w), tag=tag, **options)
            for tag, r, w in lists
        ]
        for layer, tag in itertools.product(range(LAYERS), tags) if by_layer else ():
            source.ready(tag, layer=layer)
        for copy in copies:
            copy.wait(WAIT)
        seconds = time.perf_counter() - started
        if not np.array_equal(received[:, :, writes, 0, 0, 0], computed[:, :, reads, 0, 0, 0]):
            raise AssertionError("the wrong pages arrived")
        return seconds

    def close(self) -> None:
        for each in self._sets:
            each.close()
        self._sets, self._arrays = [], []
