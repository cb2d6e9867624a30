"""NIXL over UCX: shared memory and cross-memory attach inside a node, TCP between nodes."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.peers.one_sided import OneSidedRank, Wait
from benchmarks.peers.ranks import CannotRunError, Scenario

# Larger segments help in shared memory. Over TCP the defaults did best.
TUNING = {
    "UCX_MM_SEG_SIZE": "64k",
    "UCX_WARN_UNUSED_ENV_VARS": "n",
    "NIXL_LOG_LEVEL": "ERROR",
}


class NixlRank(OneSidedRank):
    def __init__(self, scenario: Scenario, rank: int, folder: Path) -> None:
        transports = "sm,tcp" if scenario.one_node else "tcp"
        settings = {"UCX_TLS": transports, "UCX_NET_DEVICES": scenario.hosts[rank].interface}
        os.environ.update(TUNING | settings | dict(os.environ))
        from nixl_cu12 import nixl_agent, nixl_agent_config

        super().__init__(scenario, rank, folder)
        # NIXL's progress thread spins, and would starve the other ranks. We poll while we wait
        # instead.
        self._agent = nixl_agent(
            str(rank), nixl_agent_config(enable_prog_thread=False, backends=[])
        )
        # UCX does not use shared memory under NIXL's default error handling.
        self._agent.create_backend("UCX", {"ucx_error_handling_mode": "none"})
        self._agent.register_memory([(self.block.ctypes.data, self.block.nbytes, 0, "")], "DRAM")

    def address(self) -> bytes:
        return self._agent.get_agent_metadata()

    def connect(self, addresses: Sequence[bytes]) -> None:
        for rank, address in enumerate(addresses):
            if rank != self.rank:
                self._agent.add_remote_agent(address)

    def progress(self) -> None:
        self._agent.get_new_notifs()
        os.sched_yield()

    def post(self, write: bool, peer: int, local: Any, remote: Any, lengths: Any) -> Wait:
        agent = self._agent
        tables = (np.stack([at, lengths, 0 * at], 1).astype(np.uint64) for at in (local, remote))
        sides = [agent.get_xfer_descs(table, "DRAM") for table in tables]
        handle = agent.initialize_xfer("WRITE" if write else "READ", *sides, str(peer))
        agent.transfer(handle)

        def wait() -> None:
            while (state := agent.check_xfer_state(handle)) == "PROC":
                os.sched_yield()
            handle.release()
            if state != "DONE":
                raise CannotRunError("a transfer failed")

        return wait
