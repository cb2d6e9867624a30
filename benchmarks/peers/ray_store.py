"""Ray's object store: an actor for each rank, and one object for each pair, read without a copy."""

import contextlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.peers.ranks import ANSWER_SECONDS, PeerProcesses, PeerRank, Scenario, start_ranks
from rigs.ray_nodes import RayNodes

_CHAIN, _CHAIN_VALUES = "a hand-written chain", 256 << 10


@contextlib.contextmanager
def ray_store(scenario: Scenario) -> Iterator[PeerProcesses]:
    with RayNodes() as nodes:
        nodes.environment["PYTHONPATH"] = str(Path(__file__).parents[2])
        if scenario.case.replicas:
            # These hosts have addresses of their own, so Ray must not assume loopback.
            del nodes.environment["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"]
        for host in dict.fromkeys(scenario.hosts):
            prefix = ["ip", "netns", "exec", host.namespace] if host.namespace else []
            nodes.add(host.name, host.address, prefix, max(4 * scenario.case.nbytes, 100 << 20))
        with start_ranks("ray_store.Driver", scenario, 1, **nodes.environment) as driver:
            yield driver


class Actor(PeerRank):
    def pack(self, peer: int, iteration: int) -> np.ndarray:
        if self.case.replicas:
            return self.memory
        self.packers[peer](iteration)
        return self.staging[peer]

    def unpack(self, peer: int, iteration: int, flat: np.ndarray) -> None:
        if self.case.replicas:
            self.memory[...] = flat
        else:
            self.case.packer(self.rank, self.memory, peer, flat)(iteration)

    def relay(self, span: slice, flat: np.ndarray | None) -> np.ndarray:
        if flat is not None:
            self.memory[span] = flat
        return self.memory[span]


class Driver:
    def __init__(self, scenario: Scenario, _: int, folder: Path) -> None:
        import ray

        ray.init(_node_ip_address=scenario.hosts[0].address, logging_level="error")
        self._case, self._get = scenario.case, lambda refs: ray.get(refs, timeout=ANSWER_SECONDS)
        self._pairs = [(s, d) for s in range(scenario.case.sources) for d in scenario.case.peers(s)]
        self._actors = [
            ray.remote(Actor)
            .options(num_cpus=0, resources={host.name: 1})
            .remote(scenario, n, folder)
            for n, host in enumerate(scenario.hosts)
        ]

    def contact_info(self) -> None:
        pass

    def connect_peers(self, _: Sequence[Any]) -> list[str]:
        return ["one object for all", _CHAIN] if self._case.replicas else ["an object a pair"]

    def clear(self) -> None:
        self._get([actor.clear.remote() for actor in self._actors])

    def run(self, setup: str, iteration: int) -> None:
        self._get(self._chain() if setup == _CHAIN else self._pair_by_pair(iteration))

    def _chain(self) -> list[Any]:
        for start in range(0, self._case.size(0), _CHAIN_VALUES):
            passed = None
            for actor in self._actors:
                passed = actor.relay.remote(slice(start, start + _CHAIN_VALUES), passed)
        return [actor.contact_info.remote()]  # an actor runs its calls in order

    def _pair_by_pair(self, iteration: int) -> list[Any]:
        done, packed = [], None
        for source, destination in self._pairs:
            if packed is None or not self._case.replicas:
                packed = self._actors[source].pack.remote(destination, iteration)
            done.append(self._actors[destination].unpack.remote(source, iteration, packed))
        return done

    def is_correct(self, iteration: int) -> bool:
        return all(self._get([actor.is_correct.remote(iteration) for actor in self._actors]))
