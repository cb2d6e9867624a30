"""Tensorway on the same cases, through the public client, from request to completion."""

import contextlib
import secrets
from collections.abc import Callable, Iterator

import numpy as np

import tensorway as tw
from benchmarks.peers.cases import Pages
from benchmarks.peers.ranks import ANSWER_SECONDS, Scene


class Ours:
    """The sets are unversioned, as the peers' buffers are. benchmarks/reshard.py has versions."""

    setups = ("defaults",)

    def __init__(self, scene: Scene, clients: dict[str, tw.Client]) -> None:
        self._case = case = scene.case
        self._client = clients[scene.hosts[0].name]
        self._memory, self._sets = {}, {}
        suffix = secrets.token_hex(4)
        sides = [case.ranks[: case.sources], case.ranks[case.sources :]]
        if case.replicas:
            sides[1:] = [[rank] for rank in sides[1]]
        for number, side in enumerate(sides):
            name = f"side-{number}-{suffix}"
            for position, rank in enumerate(side):
                client = clients[scene.hosts[rank].name]
                self._memory[rank] = memory = client.empty(case.size(rank), np.uint16)
                case.reset(rank, memory)
                place = {"rank": position, "world_size": len(side), "device": f"cpu:{position}"}
                client.attach(name, case.shards(rank, memory), versioned=False, **place)
            self._sets[name] = self._client.tensors(name)

    def clear(self) -> None:
        for rank in self._case.ranks[self._case.sources :]:
            self._memory[rank][...] = 0

    def run(self, setup: str, turn: int) -> None:
        sides = list(self._sets.values())
        if isinstance(self._case, Pages):
            lists = zip(sides, self._case.lists(turn), strict=True)
            sides = [side.select(page=pages.tolist()) for side, pages in lists]
        self._client.copy(sides[0], sides[1:]).wait(ANSWER_SECONDS)

    def is_right(self, turn: int) -> bool:
        destinations = self._case.ranks[self._case.sources :]
        return all(self._case.is_right(rank, self._memory[rank], turn) for rank in destinations)


@contextlib.contextmanager
def ours(scene: Scene, socket_of: Callable[[str], object]) -> Iterator[Ours]:
    with contextlib.ExitStack() as stack:
        names = {host.name for host in scene.hosts}
        yield Ours(
            scene, {name: stack.enter_context(tw.connect(socket_of(name))) for name in names}
        )
