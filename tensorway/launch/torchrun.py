"""A coordinator, and an agent on each node, as children of a torchrun job's own ranks."""

import atexit
import contextlib
import os
import shutil
import socket
import sys
from pathlib import Path

from tensorway.core.errors import InputError, TensorwayError
from tensorway.core.system.access import Access
from tensorway.core.system.address import LOOPBACK, Address
from tensorway.launch.daemon import Daemon, label_of, log_name
from tensorway.launch.job_cluster import JobCluster
from tensorway.launch.places import make_scratch
from tensorway.launch.token import new_token, token_environment
from tensorway.launch.torchrun_meeting import Meeting

_SOCKET = "TENSORWAY_AGENT"
_STORE_ERRORS = (RuntimeError, OSError)  # what torch raises once the store's host has gone


class TorchrunCluster(JobCluster):
    """Every rank calls it, before or after `init_process_group`. Then `connect()` needs no path.

    Rank 0 starts the coordinator, and each node's first rank an agent, named `node0`, `node1` and
    so on. They stop at `close` or at exit, once every rank has got there or `timeout` has passed.
    A rank that fails or is killed takes its daemons with it at once.
    """

    _DEFAULT_TIMEOUT = 300.0

    def _open(self) -> None:
        self._owner: int | None = os.getpid()
        self._outer_socket = os.environ.get(_SOCKET)
        self._scratch: Path | None = None
        self._coordinator: Daemon | None = None
        self._agent: Daemon | None = None
        try:
            self._meeting = Meeting(self._timeout)
            self._place = self._meeting.place
            self.node = f"node{self._place.node}"
            self._start()
        except BaseException as error:
            self._stop()
            if isinstance(error, _STORE_ERRORS) and not isinstance(error, TensorwayError):
                raise TensorwayError(f"TorchrunCluster did not start: {error}") from error
            raise
        atexit.register(self._at_exit)

    def close(self) -> None:
        """On a node's first rank, it waits for all the job's ranks to close."""
        self._close(wait=True)

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        self._close(wait=error is None or (isinstance(error, SystemExit) and not error.code))

    def _at_exit(self) -> None:
        self._close(wait=not hasattr(sys, "last_value"))

    def _start(self) -> None:
        meeting = self._meeting
        if self._place.local_rank == 0:
            try:
                self._start_daemons()
            except TensorwayError as error:
                meeting.fail(error)
                raise
        meeting.await_arrivals("ready", self._place.nodes, "every node's agent")
        if self._place.rank == 0:
            meeting.forget("token")
        self.coordinator = meeting.get("coordinator's address")
        os.environ[_SOCKET] = meeting.get(f"socket of {self.node}")

    def _start_daemons(self) -> None:
        meeting, place = self._meeting, self._place
        self._scratch = make_scratch()
        if place.node == 1:
            # On its own machine, the master's name often stands for loopback.
            meeting.put("master's address", _resolve(place.master))
        token = self._agree_on_token()
        if place.rank == 0:
            host = LOOPBACK if place.nodes == 1 else meeting.get("master's address")
            arguments = self._coordinator_command(str(Address(host, 0)))
            self._coordinator = self._spawn(None, arguments, token)
            meeting.put("coordinator's address", self._coordinator.wait_ready(self._timeout))
        address = meeting.get("coordinator's address")
        path = self._scratch / "agent.sock"
        arguments = self._agent_command(address, self.node, f"--socket={path}")
        self._agent = self._spawn(self.node, arguments, token)
        meeting.put(f"socket of {self.node}", self._agent.wait_ready(self._timeout))
        meeting.arrive("ready")

    def _agree_on_token(self) -> str | None:
        """Anyone who reaches the store can read it, so the user's own token never goes there."""
        own = Access.load().token
        if self._place.rank == 0:
            self._meeting.put("token", "" if own else new_token())
        token = self._meeting.get("token") or own
        if token is None:
            raise InputError(f"TENSORWAY_TOKEN is set on node0 but not on {self.node}")
        return token

    def _spawn(self, node: str | None, arguments: list[str], token: str | None) -> Daemon:
        assert self._scratch is not None
        folder = self._logs or self._scratch
        folder.mkdir(parents=True, exist_ok=True)
        log, env = folder / log_name(node), token_environment(token)
        return Daemon(label_of(node), arguments, log, env=env, scratch=self._scratch)

    def _close(self, wait: bool) -> None:
        if self._owner != os.getpid():
            return
        self._owner = None
        atexit.unregister(self._at_exit)
        os.environ.pop(_SOCKET, None)
        if self._outer_socket is not None:
            os.environ[_SOCKET] = self._outer_socket
        try:
            with contextlib.suppress(TensorwayError, *_STORE_ERRORS):
                if wait:
                    self._leave_together()
                else:
                    self._meeting.fail(TensorwayError(f"rank {self._place.rank} has failed"))
        finally:
            self._stop()

    def _leave_together(self) -> None:
        meeting, place = self._meeting, self._place
        meeting.arrive("closed")
        if self._agent is not None:
            meeting.await_arrivals("closed", place.world_size, "every rank to close")
            self._agent.stop()
            meeting.arrive("stopped")
        if self._coordinator is not None:
            meeting.await_arrivals("stopped", place.nodes, "every agent to stop")

    def _stop(self) -> None:
        for daemon in (self._agent, self._coordinator):
            if daemon is not None:
                daemon.stop()
        if self._scratch is not None:
            shutil.rmtree(self._scratch, ignore_errors=True)


def _resolve(host: str) -> str:
    try:
        found = socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)
    except OSError as error:
        raise InputError(f"cannot resolve MASTER_ADDR={host}: {error}") from None
    return str(min(found, key=lambda entry: entry[0] != socket.AF_INET)[4][0])
