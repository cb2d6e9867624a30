"""Lets the ranks of a torchrun or srun job exchange values and wait for each other.

`TorchrunCluster` is the only caller. Everything goes through the key-value store that
`init_process_group` uses too, and every wait has a deadline.
"""

import os
import secrets
import time
from collections.abc import Callable
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

from tensorway.core.errors import InputError, TensorwayError, WaitTimeoutError
from tensorway.core.extras import import_extra

# Each launcher's names for a process's rank, the number of ranks, its node and the number of nodes.
# torchrun comes first, because it is often itself started by srun.
_TORCHRUN = ("RANK", "WORLD_SIZE", "GROUP_RANK", "GROUP_WORLD_SIZE")
_SRUN = ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_NODEID", "SLURM_STEP_NUM_NODES")

# Under srun, rank 0's process hosts the store, until its last reference is dropped. Keeping one
# lets the other ranks start a second TorchrunCluster while rank 0 is still closing the first.
_stores: list[Any] = []


@dataclass(frozen=True)
class RankPosition:
    """This process's position in the job, from the variables that torchrun or srun sets."""

    rank: int
    world_size: int
    node: int
    nodes: int
    master: str

    @classmethod
    def from_environment(cls) -> "RankPosition":
        env = os.environ
        names = _SRUN if "GROUP_RANK" not in env and "SLURM_STEP_NUM_TASKS" in env else _TORCHRUN
        for name in names:
            if not env.get(name, "").isdecimal():
                raise InputError(
                    f"TorchrunCluster runs under srun, or under torchrun, which sets {name}"
                )
        if not (env.get("MASTER_ADDR") and env.get("MASTER_PORT", "").isdecimal()):
            raise InputError(
                "TorchrunCluster needs MASTER_ADDR and MASTER_PORT, as init_process_group does: "
                "set them to the host of rank 0 and a free port"
            )
        rank, world_size, node, nodes = (int(env[name]) for name in names)
        return cls(rank, world_size, node, nodes, env["MASTER_ADDR"])


class JobStore:
    """One rank's view of the store. Every rank must create one.

    It needs no process group, and does not disturb one that exists.
    """

    def __init__(self, timeout: float) -> None:
        dist = import_extra("torch.distributed", "torch", "TorchrunCluster")
        self.position = RankPosition.from_environment()
        self._timeout = timeout
        self._id: str | None = None
        place = (self.position.rank, self.position.world_size)
        store, _, _ = next(dist.rendezvous("env://", *place, timeout=timedelta(seconds=timeout)))
        _stores[:] = [store]
        self._store: Any = dist.PrefixStore("tensorway", store)
        self._id = self._hand_out_id() if self.position.rank == 0 else self._ask_for_id()

    def put(self, key: str, value: str) -> None:
        self._store.set(f"{self._id}/{key}", value)

    def get(self, key: str) -> str:
        """Waits until some rank has put `key`, and returns its value."""
        self._wait(lambda: self._store.check([f"{self._id}/{key}"]), f"the {key}")
        return self._store.get(f"{self._id}/{key}").decode()

    def forget(self, key: str) -> None:
        self._store.delete_key(f"{self._id}/{key}")

    def arrive(self, point: str) -> None:
        """Counts this rank as having reached the named point."""
        self._store.add(f"{self._id}/{point}", 1)

    def await_arrivals(self, point: str, count: int, what: str) -> None:
        """Waits until `count` ranks have reached the point. `what` is for the timeout's message."""
        self._wait(lambda: self._store.add(f"{self._id}/{point}", 0) >= count, what)

    def gather_on_node(self, key: str, value: str) -> dict[int, str]:
        """Returns the value of each rank on this node, in rank order. Every rank must call it.

        LOCAL_RANK cannot tell which ranks those are: `torchrun --virtual-local-rank` sets it to 0
        in all of them.
        """
        counter = f"{key} on node {self.position.node}"
        number = self._store.add(f"{self._id}/{counter}", 1)
        self.put(f"{counter}/{number}", f"{self.position.rank} {value}")
        self.arrive(key)
        self.await_arrivals(key, self.position.world_size, f"every rank's {key}")
        count = self._store.add(f"{self._id}/{counter}", 0)
        entries = (self.get(f"{counter}/{each + 1}").split(" ", 1) for each in range(count))
        return dict(sorted((int(rank), text) for rank, text in entries))

    def fail(self, error: TensorwayError) -> None:
        """Makes the other ranks' waits raise this error too."""
        kind = "input" if isinstance(error, InputError) else "other"
        self.put("failure", f"{kind} {error}")

    # torchrun keeps its store when it restarts the ranks, so keys from an earlier start may still
    # be there. Its restart count cannot tell them apart, because it can differ between nodes.
    # Instead, rank 0 invents an id that prefixes all keys. Every other rank draws a ticket number
    # from a counter that only rises, and rank 0 writes the id under that number, so no rank can
    # read an old id.
    def _hand_out_id(self) -> str:
        new_id, answered = secrets.token_hex(8), 0

        def all_have_it() -> bool:
            nonlocal answered
            for ticket in range(answered + 1, self._store.add("tickets", 0) + 1):
                self._store.set(f"answer/{ticket}", new_id)
                answered = ticket
            return self._store.add(f"{new_id}/joined", 0) >= self.position.world_size - 1

        self._wait(all_have_it, "every rank to call TorchrunCluster")
        return new_id

    def _ask_for_id(self) -> str:
        key = f"answer/{self._store.add('tickets', 1)}"
        self._wait(lambda: self._store.check([key]), "rank 0 to call TorchrunCluster")
        given = self._store.get(key).decode()
        self._store.add(f"{given}/joined", 1)
        return given

    def _wait(self, done: Callable[[], bool], what: str) -> None:
        until, pause = time.monotonic() + self._timeout, 0.005
        while not done():
            if self._id is not None and self._store.check([f"{self._id}/failure"]):
                kind, _, message = self.get("failure").partition(" ")
                raise (InputError if kind == "input" else TensorwayError)(message)
            if time.monotonic() > until:
                rank = self.position.rank
                raise WaitTimeoutError(f"rank {rank} waited {self._timeout:g} s for {what}")
            time.sleep(pause := min(pause * 1.5, 0.25))
