"""The pages strand: copies from a cache that detaches, and attaches again under the same name.

Each attachment fills its pages with its own number, so a page shows which cache it came from. A
copy may read the cache that was attached when it was asked for, or the name's first cache. With
`when_ready`, it may read only a cache that has said `ready`, and has not withdrawn that.

Copies are asked for on the source's node, on the destination's or on a third. With the `grant`
operation, that makes granted copies and the coordinator's share their tags.
"""

import random
import re
import time
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

import tensorway as tw
from rigs.model.strand import Finding, Operation, Strand

DIMS = ("page", "head", "dim")
PAGES, HEADS = 16, 2
WIDTHS = 8, 8, 20_000  # Under a grant, a narrow page travels in a message, and a wide one does not.
SHARES = {"copy": 8, "ready": 4, "attach": 4, "close": 2, "withdraw": 1, "cancel": 1}


@dataclass(eq=False)
class PageCopy:
    transfer: tw.Transfer
    tag: str | None
    when_ready: bool
    may_read: set[int]  # the numbers of the caches
    may_fail: bool
    had_grant: bool


def _with_grants(rng: random.Random, operations: list[Operation]) -> Iterator[Operation]:
    """It draws last, so that a seed keeps the calls with which it finds a fault of the release."""
    for each in operations:
        added = {
            "attach_destination": {"width": rng.choice(WIDTHS)},
            "copy": {"asker": rng.choice("aabbc")},
        }.get(each.verb, {})
        yield replace(each, arguments=each.arguments | added)
        if rng.random() < (0.6 if each.verb == "attach" else 0.05):
            yield Operation("grant")


class Pages(Strand):
    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        # The source and the requester share a connection, so their calls keep their order.
        self._client = self.clients["a"]
        self._pool: np.ndarray | None = None
        self._destination: tw.TensorSet | None = None
        self._width, self._has_grant = WIDTHS[0], False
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
        return list(_with_grants(rng, operations))

    def attach_destination(self, node: str, width: int) -> None:
        self._width = width
        self._pool = self.clients[node].empty((PAGES, HEADS, width), "int32")
        self._pool[...] = 0
        shards = {"kv": tw.Shard(self._pool, dims=DIMS)}
        name = self.prefix + "decode"
        self._destination = self.clients[node].attach(name, shards, versioned=False)

    def attach(self, ranks: int) -> None:
        self.close()
        self._cache += 1
        name = self.prefix + "prefill"
        for rank in range(ranks):
            array = self._client.empty((PAGES, HEADS // ranks, self._width), "int32")
            array[...] = self._cache
            shards = {"kv": tw.Shard(array, (PAGES, HEADS, self._width), (0, rank, 0), DIMS)}
            self._handles.append(
                self._client.attach(name, shards, rank=rank, world_size=ranks, versioned=False)
            )

    def close(self) -> None:
        while self._handles:
            self._handles.pop().close()
            for each in self._copies.values():
                each.may_fail = True
        self._ready, self._unused, self._has_grant = set(), set(), False

    def grant(self) -> None:
        free = set(range(PAGES)) - self._copies.keys()
        if self._pool is None or not (free and self._handles) or not hasattr(tw.Selection, "span"):
            return  # Release 0.1.0 has no grants, nor these modules.
        from rigs.caches import await_grant
        from tensorway.client.control import CoordinatorSession
        from tensorway.core.system.access import Credentials
        from tensorway.core.system.address import Address

        sides = self._sides(page := min(free))
        with CoordinatorSession(
            Address.parse(self.cluster.coordinator), Credentials.load()
        ) as control:
            await_grant(
                control, sides[1].name, lambda: self._client.copy(*sides).wait(self.waits.stall)
            )
        if (self._pool[page] != self._cache).any():
            raise Finding("wrong page", f"a granted copy did not read cache {self._cache}")
        self._pool[page], self._has_grant = 0, True

    def copy(self, tag: str | None = None, when_ready: bool = False, asker: str = "a") -> None:
        free = set(range(PAGES)) - self._copies.keys()
        if self._pool is None or not free or (tag and self._tagged(tag)):
            return
        page, has_gone = min(free), self._cache > 0 and not self._handles
        may_start = tag in self._ready if when_ready else not has_gone
        transfer = self.clients[asker].copy(*self._sides(page), tag=tag, when_ready=when_ready)
        if asker != "a":
            self._await_known(transfer)
        may_read = {max(self._cache, 1)} if may_start else set()
        self._copies[page] = PageCopy(
            transfer, tag, when_ready, may_read, has_gone, self._has_grant and asker != "c"
        )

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

    def _sides(self, page: int) -> list[tw.Selection]:
        names = self.prefix + "prefill", self.prefix + "decode"
        return [self._client.tensors(name).select(page=[page]) for name in names]

    def _await_known(self, transfer: tw.Transfer) -> None:
        """Returns once whoever starts the copy has it, so that the source's calls come after."""
        until = time.monotonic() + self.waits.stall
        while not transfer.done():
            try:
                transfer.wait(0.001)
            except tw.TensorwayError as error:
                if re.search("has not said|attached|detached", str(error)):
                    return
                if time.monotonic() > until:
                    raise Finding("stall", str(error)) from None

    def _check_arrival(self, tag: str, error: Exception | None) -> None:
        self.await_end([arrival := self._destination.arrival(tag)])
        (told,) = arrival.result.destinations.values()
        if (told is None) != (error is None):
            raise Finding("wrong arrival", f"the copy ended with {error}, its arrival with {told}")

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
        if copy.tag:
            self._check_arrival(copy.tag, error)
        self.counts["page copies with a grant"] += copy.had_grant and not error
        self.counts["allowed failures" if error else "page copies"] += 1
        self.counts["page copies when ready"] += copy.when_ready and not error
