"""The pages strand: copies from a cache that detaches, and attaches again under the same name.

Each attachment fills its pages with its own number, so a page shows which cache it came from. A
copy may read the cache that was attached when it was asked for, or the name's first cache. With
`when_ready`, it may read only a cache that has said `ready`, and has not withdrawn that.
"""

import random
from dataclasses import dataclass
from typing import Any

import numpy as np

import tensorway as tw
from rigs.model.strand import Finding, Operation, Strand

DIMS = ("page", "head", "dim")
PAGES, HEADS, WIDTH = 16, 2, 8
SHARES = {"copy": 8, "ready": 4, "attach": 4, "close": 2, "withdraw": 1, "cancel": 1}


@dataclass(eq=False)
class PageCopy:
    transfer: tw.Transfer
    tag: str | None
    when_ready: bool
    may_read: set[int]  # the numbers of the caches
    may_fail: bool


class Pages(Strand):
    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        # The source and the requester share a connection, so their calls keep their order.
        self._client = self.clients["a"]
        self._pool: np.ndarray | None = None
        self._handles: list[tw.TensorSet] = []
        self._cache = 0  # the number of the latest cache
        self._ready: set[str] = set()
        self._unused: set[str] = set()  # the ready tags that no copy can have used up
        self._copies: dict[int, PageCopy] = {}  # by the page that each writes

    @staticmethod
    def draw(rng: random.Random, length: int) -> list[Operation]:
        operations = [Operation("attach_destination", {"node": rng.choice("ab")})]
        for verb in rng.choices(list(SHARES), list(SHARES.values()), k=length):
            tag = {"tag": rng.choice("xy")}
            arguments = {
                "copy": rng.choice([{}, {}, tag, *[tag | {"when_ready": True}] * 3]),
                "attach": {"ranks": rng.choice([1, 2])},
                "close": {},
            }.get(verb, tag)
            operations.append(Operation(verb, arguments, rng.random() < 0.4))
            # Left to chance alone, few tags would meet the call that matters to them.
            if verb == "ready" and rng.random() < 0.4:
                operations.append(Operation("withdraw", tag))
            elif "when_ready" in arguments and rng.random() < 0.4:
                operations.append(Operation("ready", tag))
        return operations

    def attach_destination(self, node: str) -> None:
        self._pool = self.clients[node].empty((PAGES, HEADS, WIDTH), "int32")
        self._pool[...] = 0
        shards = {"kv": tw.Shard(self._pool, dims=DIMS)}
        self.clients[node].attach(self.prefix + "decode", shards, versioned=False)

    def attach(self, ranks: int) -> None:
        self.close()
        self._cache += 1
        name = self.prefix + "prefill"
        for rank in range(ranks):
            array = self._client.empty((PAGES, HEADS // ranks, WIDTH), "int32")
            array[...] = self._cache
            shards = {"kv": tw.Shard(array, (PAGES, HEADS, WIDTH), (0, rank, 0), DIMS)}
            self._handles.append(
                self._client.attach(name, shards, rank=rank, world_size=ranks, versioned=False)
            )

    def close(self) -> None:
        while self._handles:
            self._handles.pop().close()
            for each in self._copies.values():
                each.may_fail = True
        self._ready, self._unused = set(), set()

    def copy(self, tag: str | None = None, when_ready: bool = False) -> None:
        free = set(range(PAGES)) - self._copies.keys()
        if self._pool is None or not free or (tag and self._tagged(tag)):
            return
        page, has_gone = min(free), self._cache > 0 and not self._handles
        may_start = tag in self._ready if when_ready else not has_gone
        source, destination = (
            self._client.tensors(self.prefix + name).select(page=[page])
            for name in ("prefill", "decode")
        )
        transfer = self._client.copy(source, destination, tag=tag, when_ready=when_ready)
        may_read = {max(self._cache, 1)} if may_start else set()
        self._copies[page] = PageCopy(transfer, tag, when_ready, may_read, has_gone)

    def ready(self, tag: str) -> None:
        for handle in self._handles:
            handle.ready(tag)
            self._ready.add(tag)
            self._unused.add(tag)
            for each in self._tagged(tag):
                each.may_read.add(self._cache)

    def withdraw(self, tag: str) -> None:
        if not hasattr(tw.TensorSet, "withdraw"):  # release 0.1.0 has none
            return
        for handle in self._handles:
            handle.withdraw(tag)
            self.counts["withdrawn tags"] += tag in self._ready
            self._ready.discard(tag)
            self._unused.discard(tag)

    def cancel(self, tag: str) -> None:
        for each in self._tagged(tag):
            each.may_fail = True
            each.transfer.cancel()
            self.await_end([each.transfer])

    def settle(self) -> None:
        for each in self._copies.values():
            is_ready = not each.when_ready or each.tag in self._unused
            if self._handles and is_ready and not each.may_fail:
                self.await_end([each.transfer])
        self.pause_for([each.transfer for each in self._copies.values()])
        for page, each in list(self._copies.items()):
            if each.transfer.done():
                self._judge(self._copies.pop(page), self._pool[page])
                self._pool[page] = 0
        for page in set(range(PAGES)) - self._copies.keys():
            if self._pool is not None and self._pool[page].any():
                raise Finding("wrong page", f"page {page} was written, and no copy is pending")

    def _tagged(self, tag: str) -> list[PageCopy]:
        return [each for each in self._copies.values() if each.tag == tag]

    def _judge(self, copy: PageCopy, page: np.ndarray) -> None:
        self._unused.discard(copy.tag)
        (error,) = copy.transfer.result.destinations.values()
        caches = set(np.unique(page).tolist())
        if error and not copy.may_fail:
            raise Finding("needless failure", str(error))
        if not caches <= (copy.may_read | {0} if error else copy.may_read):
            raise Finding("wrong page", f"it is from cache {caches}, not one of {copy.may_read}")
        if not error and len(caches) > 1:
            raise Finding("wrong page", f"it mixes the caches {caches}")
        self.counts["allowed failures" if error else "page copies"] += 1
        self.counts["page copies when ready"] += copy.when_ready and not error
