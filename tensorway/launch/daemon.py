"""Runs a coordinator or an agent as a child of this process.

LocalCluster, RayCluster and TorchrunCluster all start their daemons here. A daemon never outlives
the process that started it: see `parent_watch`.
"""

import contextlib
import json
import os
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from tensorway.core.errors import InputError, TensorwayError
from tensorway.launch import parent_watch

_ERROR_PREFIX = "tensorway: error: "


def label_of(node: str | None) -> str:
    """Returns what messages call this node's agent, or the coordinator if `node` is None."""
    return "the coordinator" if node is None else f"the agent of {node!r}"


def log_name(node: str | None) -> str:
    if node is None:
        return "coordinator.log"
    # A file's name must fit in 255 bytes.
    return f"agent-{node.encode()[:192].decode(errors='ignore')}.log"


class Daemon:
    """Runs `tensorway ARGUMENTS` in a process group of its own, so that Ctrl-C does not reach it.

    If this process dies, the daemon removes the folder `scratch` and stops. `prefix` is a command
    that execs the rest of the command line, such as `ip netns exec NAME`. `env` is added to the
    environment, and a value of None removes a variable.
    """

    def __init__(
        self,
        label: str,
        arguments: Sequence[str],
        log: Path,
        *,
        env: Mapping[str, str | None] | None = None,
        prefix: Sequence[str] = (),
        scratch: Path | None = None,
    ) -> None:
        self.label = label
        self.log = log
        self._address: str | None = None
        self._child_socket, child_end = socket.socketpair()
        with child_end, log.open("ab") as output:
            self._log_start = output.tell()
            settings = {"fd": child_end.fileno(), "parent": os.getpid()}
            encoded = json.dumps(settings | {"scratch": scratch and str(scratch)})
            self._process = subprocess.Popen(
                [*prefix, sys.executable, "-P", "-m", "tensorway", *arguments],
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                env=_environment(env or {}) | {parent_watch.VARIABLE: encoded},
                pass_fds=[child_end.fileno()],
                process_group=0,
            )

    @property
    def pid(self) -> int:
        return self._process.pid

    @property
    def returncode(self) -> int | None:
        return self._process.poll()

    def wait_ready(self, timeout: float) -> str:
        """Waits until the daemon is ready, which for an agent means that it has onboarded.

        Returns the coordinator's address, or the path of the agent's socket.
        """
        wait_ready([self], timeout)
        assert self._address is not None
        return self._address

    def send_signal(self, number: int) -> None:
        """Signals the daemon, but not its workers."""
        self._process.send_signal(number)

    def stop(self, grace: float = 10.0) -> None:
        stop([self], grace)

    def kill(self) -> None:
        """Sends SIGKILL to the daemon and its workers, as if the machine were lost."""
        if self._child_socket.fileno() < 0:
            return
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.pid, signal.SIGKILL)
        self._process.wait()
        self._child_socket.close()

    def _poll_ready(self) -> bool:
        if self._address is None:
            self._child_socket.settimeout(0.02)
            with contextlib.suppress(TimeoutError):
                line = self._child_socket.recv(8192)
                if not line:
                    raise self._failure()
                self._address = os.fsdecode(line).rstrip("\n")
        return self._address is not None

    def _failure(self) -> TensorwayError:
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(10)
        output = self.last_output()
        _, found, message = output.rpartition(_ERROR_PREFIX)
        reason = message if found else f"exit status {self.returncode}\n{output}"
        kind = InputError if self.returncode == 2 else TensorwayError
        return kind(f"{self.label} did not start: {reason.strip()}")

    def last_output(self) -> str:
        try:
            return self.log.read_bytes()[self._log_start :][-4000:].decode(errors="replace")
        except OSError:
            return ""


def wait_ready(daemons: Sequence[Daemon], timeout: float) -> None:
    """Waits for all the daemons. As soon as one fails, raises that daemon's own error message."""
    deadline = time.monotonic() + timeout
    while unready := [daemon for daemon in daemons if not daemon._poll_ready()]:
        if time.monotonic() > deadline:
            message = (
                f"{unready[0].label} was not ready in {timeout:g} s\n{unready[0].last_output()}"
            )
            raise TensorwayError(message.strip())


def stop(daemons: Iterable[Daemon], grace: float = 10.0) -> None:
    """Sends SIGTERM to all the daemons, and SIGKILL to whatever is left after `grace` seconds."""
    stopping = list(daemons)
    deadline = time.monotonic() + grace
    try:
        for daemon in stopping:
            if daemon.returncode is None:
                daemon.send_signal(signal.SIGTERM)
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(daemon.pid, signal.SIGCONT)
        for daemon in stopping:
            with contextlib.suppress(subprocess.TimeoutExpired):
                daemon._process.wait(max(deadline - time.monotonic(), 0))
    finally:
        for daemon in stopping:
            daemon.kill()


def _environment(extra: Mapping[str, str | None]) -> dict[str, str]:
    # Daemons multiply no matrices, and a BLAS thread pool slows their start.
    wanted = {"OPENBLAS_NUM_THREADS": "1", **os.environ, **extra}
    env = {name: value for name, value in wanted.items() if value is not None}
    # If Tensorway runs from a checkout, the daemon must import that same checkout.
    root = Path(__file__).parents[2]
    if root.name not in ("site-packages", "dist-packages"):
        env["PYTHONPATH"] = os.pathsep.join(filter(None, (env.get("PYTHONPATH"), str(root))))
    return env
