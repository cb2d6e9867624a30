"""Tensorway on the same cases, through the public client, from request to completion."""

import contextlib
import secrets
from collections.abc import Callable, Iterator

import numpy as np

import tensorway as tw
from benchmarks.peers.cases import PagesCase
from benchmarks.peers.ranks import ANSWER_SECONDS, Scenario


class TensorwayRanks:
    """The sets are unversioned, as the peers' buffers are. `reshard` times versioned sets."""

    setups = ("defaults",)

    def __init__(self, scenario: Scenario, clients: dict[str, tw.Client]) -> None:
        self._case = case = scenario.case
        self._client = clients[scenario.hosts[0].name]
        self._memory, self._sets = {}, {}
        suffix = secrets.token_hex(4)
        sides = [case.ranks[: case.sources], case.ranks[case.sources :]]
        if case.replicas:
            sides[1:] = [[rank] for rank in sides[1]]
        for number, side in enumerate(sides):
            name = f"side-{number}-{suffix}"
            for position, rank in enumerate(side):
                client = clients[scenario.hosts[rank].name]
                self._memory[rank] = memory = client.empty(case.size(rank), np.uint16)
                case.reset(rank, memory)
                place = {"rank": position, "world_size": len(side), "device": f"cpu:{position}"}
                client.attach(name, case.shards(rank, memory), versioned=False, **place)
            self._sets[name] = self._client.tensors(name)

    def clear(self) -> None:
        for rank in self._case.ranks[self._case.sources :]:
            self._memory[rank][...] = 0

    def run(self, setup: str, iteration: int) -> None:
        sides = list(self._sets.values())
        if isinstance(self._case, PagesCase):
            lists = zip(sides, self._case.lists(iteration), strict=True)
            sides = [side.select(page=pages.tolist()) for side, pages in lists]
        self._client.copy(sides[0], sides[1:]).wait(ANSWER_SECONDS)

    def is_correct(self, iteration: int) -> bool:
        destinations = self._case.ranks[self._case.sources :]
        return all(
            self._case.is_correct(rank, self._memory[rank], iteration) for rank in destinations
        )


@contextlib.contextmanager
def ours(scenario: Scenario, socket_of: Callable[[str], object]) -> Iterator[TensorwayRanks]:
    with contextlib.ExitStack() as stack:
        names = {host.name for host in scenario.hosts}
        yield TensorwayRanks(
            scenario, {name: stack.enter_context(tw.connect(socket_of(name))) for name in names}
        )
