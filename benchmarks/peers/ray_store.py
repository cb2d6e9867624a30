"""Ray's object store: an actor for each rank, and one object for each pair, read without a copy."""

import contextlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.peers.ranks import ANSWER_SECONDS, Rank, Ranks, Scene, started
from rigs.ray_nodes import RayNodes

_CHAIN, _CHAIN_VALUES = "a hand-written chain", 256 << 10


@contextlib.contextmanager
def ray_store(scene: Scene) -> Iterator[Ranks]:
    with RayNodes() as nodes:
        nodes.environment["PYTHONPATH"] = str(Path(__file__).parents[2])
        if scene.case.replicas:
            del nodes.environment["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"]  # they have addresses
        for host in dict.fromkeys(scene.hosts):
            prefix = ["ip", "netns", "exec", host.namespace] if host.namespace else []
            nodes.add(host.name, host.address, prefix, max(4 * scene.case.nbytes, 100 << 20))
        with started("ray_store.Driver", scene, 1, **nodes.environment) as driver:
            yield driver


class Actor(Rank):
    def pack(self, peer: int, turn: int) -> np.ndarray:
        if self.case.replicas:
            return self.memory
        self.packers[peer](turn)
        return self.staging[peer]

    def unpack(self, peer: int, turn: int, flat: np.ndarray) -> None:
        if self.case.replicas:
            self.memory[...] = flat
        else:
            self.case.packer(self.rank, self.memory, peer, flat)(turn)

    def relay(self, span: slice, flat: np.ndarray | None) -> np.ndarray:
        if flat is not None:
            self.memory[span] = flat
        return self.memory[span]


class Driver:
    def __init__(self, scene: Scene, _: int, folder: Path) -> None:
        import ray

        ray.init(_node_ip_address=scene.hosts[0].address, logging_level="error")
        self._case, self._get = scene.case, lambda refs: ray.get(refs, timeout=ANSWER_SECONDS)
        self._pairs = [(s, d) for s in range(scene.case.sources) for d in scene.case.peers(s)]
        self._actors = [
            ray.remote(Actor).options(num_cpus=0, resources={host.name: 1}).remote(scene, n, folder)
            for n, host in enumerate(scene.hosts)
        ]

    def card(self) -> None:
        pass

    def meet(self, _: Sequence[Any]) -> list[str]:
        return ["one object for all", _CHAIN] if self._case.replicas else ["an object a pair"]

    def clear(self) -> None:
        self._get([actor.clear.remote() for actor in self._actors])

    def run(self, setup: str, turn: int) -> None:
        self._get(self._chain() if setup == _CHAIN else self._pair_by_pair(turn))

    def _chain(self) -> list[Any]:
        for start in range(0, self._case.size(0), _CHAIN_VALUES):
            passed = None
            for actor in self._actors:
                passed = actor.relay.remote(slice(start, start + _CHAIN_VALUES), passed)
        return [actor.card.remote()]  # an actor runs its calls in order

    def _pair_by_pair(self, turn: int) -> list[Any]:
        done, packed = [], None
        for source, destination in self._pairs:
            if packed is None or not self._case.replicas:
                packed = self._actors[source].pack.remote(destination, turn)
            done.append(self._actors[destination].unpack.remote(source, turn, packed))
        return done

    def is_right(self, turn: int) -> bool:
        return all(self._get([actor.is_right.remote(turn) for actor in self._actors]))
