"""TorchrunCluster, which runs the daemons as children of the ranks that torchrun or srun started.

The ranks exchange addresses and the token through torch.distributed's store. On a normal exit, no
daemon stops while another rank may still need it.
"""

import atexit
import contextlib
import os
import shutil
import socket
import sys
from pathlib import Path

from tensorway.core.errors import InputError, TensorwayError
from tensorway.core.system.access import Credentials
from tensorway.core.system.address import LOOPBACK, Address
from tensorway.launch.binding import Binding
from tensorway.launch.daemon import Daemon, label_of, log_name
from tensorway.launch.job_cluster import JobCluster
from tensorway.launch.scratch import make_scratch
from tensorway.launch.token import new_token, token_environment
from tensorway.launch.torchrun_store import JobStore

_SOCKET_VARIABLE = "TENSORWAY_AGENT"
# torch raises these once the process that hosts the store has gone.
_STORE_ERRORS = (RuntimeError, OSError)
_CONNECT_SECONDS = 10.0


class TorchrunCluster(JobCluster):
    """Starts the daemons inside a torchrun or srun job, after which `connect()` needs no path.

    Every rank must call it, before or after `init_process_group`. Rank 0 starts the coordinator,
    and each node's first rank starts an agent, named `node0`, `node1` and so on. The daemons stop
    once every rank has called `close` or exited, or after `timeout` seconds of waiting for that. If
    a rank fails or is killed, the daemons that it started stop at once.

    With `coordinator="HOST:PORT"`, the job starts only agents, which join that coordinator.
    """

    _DEFAULT_TIMEOUT = 300.0

    def _open(self) -> None:
        self._owner_pid: int | None = os.getpid()
        self._previous_socket = os.environ.get(_SOCKET_VARIABLE)
        self._scratch: Path | None = None
        self._coordinator: Daemon | None = None
        self._agent: Daemon | None = None
        try:
            self._store = JobStore(self._timeout)
            self._position = self._store.position
            self._start()
        except BaseException as error:
            self._stop()
            if isinstance(error, _STORE_ERRORS) and not isinstance(error, TensorwayError):
                raise TensorwayError(f"TorchrunCluster did not start: {error}") from error
            raise
        atexit.register(self._at_exit)

    def close(self) -> None:
        """Stops this rank's daemons. A node's first rank waits until all ranks have called it."""
        self._close(wait=True)

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        self._close(wait=error is None or (isinstance(error, SystemExit) and not error.code))

    def _at_exit(self) -> None:
        # Python sets `sys.last_value` when the program ends with an uncaught exception.
        self._close(wait=not hasattr(sys, "last_value"))

    def _start(self) -> None:
        store, position = self._store, self._position
        if position.rank == 0:
            store.put("nodes' prefix", self._node_prefix)
        prefix = store.get("nodes' prefix")
        self.node = f"{prefix}node{position.node}"
        bindings = store.gather_on_node("binding", Binding.of_this_process().encode())
        if position.rank == min(bindings):
            try:
                self._start_daemons(Binding.union(map(Binding.decode, bindings.values())))
            except TensorwayError as error:
                store.fail(error)
                raise
        store.await_arrivals("ready", position.nodes, "every node's agent")
        if position.rank == 0:
            store.forget("token")
        self.coordinator = self._coordinator_address()
        os.environ[_SOCKET_VARIABLE] = store.get(f"socket of {self.node}")

    def _start_daemons(self, binding: Binding) -> None:
        self._scratch = make_scratch()
        if self._joins:
            token = Credentials.load().token
        else:
            token = self._agree_on_token()
            self._start_coordinator(token, binding)
        path = self._scratch / "agent.sock"
        arguments = self._agent_command(self._coordinator_address(), self.node, f"--socket={path}")
        self._agent = self._spawn(self.node, arguments, token, binding)
        self._store.put(f"socket of {self.node}", self._agent.wait_ready(self._timeout))
        self._store.arrive("ready")

    def _start_coordinator(self, token: str | None, binding: Binding) -> None:
        """Each node's first rank calls it, and rank 0 starts the coordinator."""
        store, position = self._store, self._position
        if position.rank != 0:
            # Other nodes look up the master's address, because on the master itself that name
            # often resolves to loopback.
            store.put("master's address", _reachable_address(position.master))
            return
        host = LOOPBACK if position.nodes == 1 else store.get("master's address")
        arguments = self._coordinator_command(str(Address(host, 0)))
        self._coordinator = self._spawn(None, arguments, token, binding)
        store.put("coordinator's address", self._coordinator.wait_ready(self._timeout))

    def _coordinator_address(self) -> str:
        return self.coordinator if self._joins else self._store.get("coordinator's address")

    def _agree_on_token(self) -> str | None:
        """Returns the user's token, or else a new one that rank 0 shares through the store.

        Anyone who can reach the store can read it, so the user's own token is never put there.
        """
        own = Credentials.load().token
        if self._position.rank == 0:
            self._store.put("token", "" if own else new_token())
        token = self._store.get("token") or own
        if token is None:
            raise InputError(f"TENSORWAY_TOKEN is set for rank 0 but not on {self.node}")
        return token

    def _spawn(
        self, node: str | None, arguments: list[str], token: str | None, binding: Binding
    ) -> Daemon:
        assert self._scratch is not None
        folder = self._logs or self._scratch
        folder.mkdir(parents=True, exist_ok=True)
        log, env = folder / log_name(node), token_environment(token) | binding.environment()
        with binding.for_children():
            return Daemon(label_of(node), arguments, log, env=env, scratch=self._scratch)

    def _close(self, wait: bool) -> None:
        if self._owner_pid != os.getpid():
            return
        self._owner_pid = None
        atexit.unregister(self._at_exit)
        os.environ.pop(_SOCKET_VARIABLE, None)
        if self._previous_socket is not None:
            os.environ[_SOCKET_VARIABLE] = self._previous_socket
        try:
            with contextlib.suppress(TensorwayError, *_STORE_ERRORS):
                if wait:
                    self._wait_for_other_ranks()
                else:
                    self._store.fail(TensorwayError(f"rank {self._position.rank} has failed"))
        finally:
            self._stop()

    def _wait_for_other_ranks(self) -> None:
        store, position = self._store, self._position
        store.arrive("closed")
        if self._agent is not None:
            store.await_arrivals("closed", position.world_size, "every rank to close")
            self._agent.stop()
            store.arrive("stopped")
        # Rank 0 may host the coordinator and the store, so it leaves last.
        if position.rank == 0:
            store.await_arrivals("stopped", position.nodes, "every agent to stop")

    def _stop(self) -> None:
        for daemon in (self._agent, self._coordinator):
            if daemon is not None:
                daemon.stop()
        if self._scratch is not None:
            shutil.rmtree(self._scratch, ignore_errors=True)


def _reachable_address(master: str) -> str:
    """Returns the one of the master's addresses at which this node reaches the store."""
    try:
        store = (master, int(os.environ["MASTER_PORT"]))
        with socket.create_connection(store, _CONNECT_SECONDS) as connection:
            return str(connection.getpeername()[0])
    except OSError as error:
        raise InputError(f"cannot reach MASTER_ADDR={master}: {error}") from None
