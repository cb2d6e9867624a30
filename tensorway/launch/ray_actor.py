"""The Ray actors of a `RayCluster`: one for each daemon, and one that stands for the cluster."""

import contextlib
import os
import shutil
import sys
import threading
import time
from collections.abc import Sequence
from pathlib import Path

from tensorway.core.errors import TensorwayError
from tensorway.core.system.access import Credentials
from tensorway.core.system.agent_socket import default_socket
from tensorway.launch.daemon import Daemon
from tensorway.launch.scratch import make_scratch
from tensorway.launch.token import token_environment

ENVIRONMENT = {
    # The actor reserves no GPU, so Ray would hide them all. Its agent must see every one.
    "RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES": "1",
    # Ray would kill the daemon with SIGKILL, which leaves its files behind. Left alone, the daemon
    # cleans up and stops when the actor ends.
    "RAY_kill_child_processes_on_worker_exit": "0",
}
_WATCH_SECONDS = 0.1
_RETRY_SECONDS = 2.0


class ClusterActor:
    """Shows clients that the namespace has a `RayCluster`, and takes their requests for agents."""

    def __init__(self) -> None:
        self._requests: set[str] = set()

    def request_agent(self, node_id: str) -> None:
        self._requests.add(node_id)

    def take_requests(self) -> set[str]:
        taken, self._requests = self._requests, set()
        return taken


class DaemonActor:
    """Runs one daemon, and starts it again whenever it ends. The constructor waits for it.

    The token is an argument rather than part of the runtime_env, because Ray logs a runtime_env and
    puts it on command lines.
    """

    def __init__(
        self,
        label: str,
        arguments: Sequence[str],
        access: Credentials,
        socket_name: str | None,
        log: Path | None,
        timeout: float,
    ) -> None:
        self._label, self._arguments, self._access = label, arguments, access
        self._socket_name, self._log, self._timeout = socket_name, log, timeout
        self._daemon: Daemon | None = None
        self._scratch: Path | None = None
        self._address_or_error: str | TensorwayError
        self._lock = threading.Lock()
        self._stopped = threading.Event()
        _take_parents_oom_score()
        self._start()
        threading.Thread(target=self._supervise, daemon=True).start()

    def where(self) -> str | TensorwayError | None:
        """Returns the daemon's address or socket path, or the error that kept it from starting.

        It returns None once the actor has been stopped. Clients call this by name, including those
        of earlier releases.
        """
        with self._lock:
            if self._stopped.is_set():
                return None
            self._restart_if_ended()
            self._used_at = time.monotonic()
            return self._address_or_error

    def stop_if_idle(self, seconds: float | None) -> bool:
        """Stops an agent that has had no client for so long, and returns whether it did."""
        if seconds is None:
            return False
        if isinstance(path := self._address_or_error, str) and _has_clients(path):
            self._used_at = time.monotonic()
        elif time.monotonic() > self._used_at + seconds:
            self.stop()
        return self._stopped.is_set()

    def stop(self) -> None:
        self._stopped.set()
        with self._lock:
            self._clean_up()

    def _start(self) -> None:
        try:
            self._scratch = scratch = make_scratch()
            arguments = list(self._arguments)
            if self._socket_name is not None:
                arguments.append(f"--socket={default_socket(self._socket_name)}")
            log = self._log or scratch / "daemon.log"
            log.parent.mkdir(parents=True, exist_ok=True)
            env = token_environment(self._access.token)
            self._daemon = Daemon(self._label, arguments, log, env=env, scratch=scratch)
            self._address_or_error = self._daemon.wait_ready(self._timeout)
        except TensorwayError as error:
            self._address_or_error = error
        except OSError as error:
            self._address_or_error = TensorwayError(f"{self._label} did not start: {error}")
        if isinstance(self._address_or_error, TensorwayError):
            _report(str(self._address_or_error))
            self._clean_up()
        self._used_at = time.monotonic()

    def _supervise(self) -> None:
        while not self._stopped.wait(_WATCH_SECONDS if self._daemon else _RETRY_SECONDS):
            with self._lock:
                if self._stopped.is_set():
                    return
                if self._daemon is None:
                    self._start()
                else:
                    self._restart_if_ended()

    def _restart_if_ended(self) -> None:
        if self._daemon is not None and (status := self._daemon.returncode) is not None:
            _report(f"{self._label} ended with status {status}\n{self._daemon.last_output()}")
            self._clean_up()
            self._start()

    def _clean_up(self) -> None:
        if self._daemon is not None:
            self._daemon.stop()
        if self._scratch is not None:
            shutil.rmtree(self._scratch, ignore_errors=True)
        self._daemon = self._scratch = None


def _report(message: str) -> None:
    """Ray passes an actor's output on to the driver."""
    print(f"tensorway: {message}", file=sys.stderr, flush=True)


def _has_clients(socket_path: str) -> bool:
    """Linux lists a listening socket under its path, and also each connection that it accepted."""
    return Path("/proc/net/unix").read_bytes().count(b" %s\n" % os.fsencode(socket_path)) > 1


def _take_parents_oom_score() -> None:
    """Ray marks its workers as the kernel's first victims, and the daemon would inherit that.

    The parent is Ray's own daemon. Linux may refuse, but only if a privileged process set the mark.
    """
    with contextlib.suppress(OSError):
        score = Path(f"/proc/{os.getppid()}/oom_score_adj").read_text()
        Path("/proc/self/oom_score_adj").write_text(score)
