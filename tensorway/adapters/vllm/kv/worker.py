"""The connector's part in each of vLLM's workers: it attaches the cache, and loads pages into it.

As a source, an engine's cache is one set, so decode need not know how prefill is split. As a
destination, each rank is a set of its own, because vLLM collects an outcome from each rank.
"""

import logging
from collections.abc import Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple

from tensorway.adapters.vllm.kv.leases import Lease, LeaseChecker, wait_until_over
from tensorway.client import Client
from tensorway.core.errors import TensorwayError
from tensorway.core.tensors.shard import Shard

_log = logging.getLogger(__name__)
_LOADS_AT_ONCE = 32


class Load(NamedTuple):
    cache: str
    remote_pages: list[int]
    local_pages: list[int]
    lease: Lease


def layer_shard(cache: Any, pages: int, kv_heads: int, rank: int, ranks: int) -> Shard:
    """Describe one tensor-parallel rank's part of a layer's cache.

    vLLM shapes it as [page, head, token, content], whatever its order in memory. Some attention
    kernels divide each of the scheduler's `pages` into several parts.
    """
    data = cache.unflatten(0, (pages, -1))
    local = data.shape[2]
    # With fewer heads than ranks, several ranks hold the same one.
    heads = local * ranks if local > 1 else min(kv_heads, ranks)
    shape = (*data.shape[:2], heads, *data.shape[3:])
    offset = (0, 0, rank * heads // ranks, 0, 0)
    return Shard(data, shape, offset, ("page", "part", "head", "token", "content"))


class KVWorker:
    def __init__(
        self,
        client: Client,
        cache: str,
        shards: Mapping[str, Shard],
        *,
        rank: int,
        world_size: int,
        timeout: float,
    ) -> None:
        self._client, self._timeout = client, timeout
        self._source = client.attach(
            cache, shards, rank=rank, world_size=world_size, versioned=False
        )
        self._destination = client.attach(f"{cache}.rank-{rank}", shards, versioned=False)
        self._checker = LeaseChecker(client, f"{cache}.rank-{rank}.lease", _LOADS_AT_ONCE)
        self._threads = ThreadPoolExecutor(_LOADS_AT_ONCE, "tensorway-load")
        self._running: dict[str, Future[None]] = {}

    def start(self, request: str, load: Load, wait_for_pages: Callable[[], object]) -> None:
        """`wait_for_pages` returns once no queued GPU work can write to the load's pages."""
        self._running[request] = self._threads.submit(self._load, load, wait_for_pages)

    def take_ended(self) -> tuple[set[str], set[str]]:
        """Return the requests whose loads have ended, and those of them that failed."""
        ended = {request for request, load in self._running.items() if load.done()}
        failed = set()
        for request in ended:
            if (error := self._running.pop(request).exception()) is not None:
                _log.error("the pages of request %s were not loaded: %s", request, error)
                failed.add(request)
        return ended, failed

    def suspend(self) -> None:
        self._source.suspend()
        self._destination.suspend()

    def resume(self) -> None:
        self._source.resume()
        self._destination.resume()

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)

    def _load(self, load: Load, wait_for_pages: Callable[[], object]) -> None:
        wait_for_pages()
        source = self._client.tensors(load.cache).select(page=load.remote_pages)
        destination = self._destination.select(page=load.local_pages)
        wait_until_over(self._client.copy(source, destination), self._timeout)
        if not self._checker.is_held(load.lease, self._timeout):
            raise TensorwayError(f"their lease had ended, so {load.cache} may have reused them")
