"""Mooncake's transfer engine over TCP, which is its one transport for host memory with no RDMA."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from benchmarks.peers.one_sided import OneSidedRank, Wait
from benchmarks.peers.ranks import CannotRunError, Scenario

_TUNING = {
    "MC_FORCE_TCP": "1",
    "MC_TCP_ENABLE_CONNECTION_POOL": "1",
    "MC_TCP_MAX_QUEUED_TRANSFERS_PER_PEER": "32768",
    "MC_LOG_LEVEL": "ERROR",
}


class MooncakeRank(OneSidedRank):
    def __init__(self, scenario: Scenario, rank: int, folder: Path) -> None:
        address = scenario.hosts[rank].address
        os.environ.update(_TUNING | {"MC_TCP_BIND_ADDRESS": address} | dict(os.environ))
        from mooncake.engine import TransferEngine

        super().__init__(scenario, rank, folder)
        self._engine = TransferEngine()
        _check(self._engine.initialize(address, "P2PHANDSHAKE", "tcp", ""), "starting")
        _check(
            self._engine.register_memory(self.block.ctypes.data, self.block.nbytes), "registering"
        )

    def address(self) -> str:
        return f"{self.host.address}:{self._engine.get_rpc_port()}"

    def connect(self, addresses: Sequence[str]) -> None:
        self._addresses = addresses

    def post(self, write: bool, peer: int, local: Any, remote: Any, lengths: Any) -> Wait:
        engine = self._engine
        start = engine.batch_transfer_async_write if write else engine.batch_transfer_async_read
        batch = start(self._addresses[peer], local.tolist(), remote.tolist(), lengths.tolist())
        _check(not batch, "posting")
        return lambda: _check(engine.get_batch_transfer_status([batch]), "a transfer")


def _check(status: int, what: str) -> None:
    if status:
        raise CannotRunError(f"{what} failed with status {status}")
