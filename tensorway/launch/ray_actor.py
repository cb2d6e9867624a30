"""The Ray actor that runs one daemon for `RayCluster`.

When the daemon dies, the actor exits too, so that Ray restarts the actor and with it the daemon.
"""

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
_RETRY_SECONDS = 2.0


class DaemonActor:
    """Starts the daemon, and waits in its constructor until the daemon is ready.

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
        self._scratch = make_scratch()
        self._daemon: Daemon | None = None
        self._closing = threading.Event()
        self._address_or_error: str | TensorwayError
        # Ray never restarts an actor whose constructor raises, so an error is kept for `where` to
        # return.
        try:
            if socket_name is not None:
                arguments = [*arguments, f"--socket={default_socket(socket_name)}"]
            log = log or self._scratch / "daemon.log"
            log.parent.mkdir(parents=True, exist_ok=True)
            env = token_environment(access.token)
            self._daemon = Daemon(label, arguments, log, env=env, scratch=self._scratch)
            self._address_or_error = self._daemon.wait_ready(timeout)
        except TensorwayError as error:
            self._address_or_error = error
        except OSError as error:
            self._address_or_error = TensorwayError(f"{label} did not start: {error}")
        if isinstance(self._address_or_error, TensorwayError):
            self._clean_up()
        threading.Thread(target=self._end_with_daemon, daemon=True).start()

    def where(self) -> str | TensorwayError:
        """Returns the daemon's address or socket path, or the error that kept it from starting.

        Clients call this by name, including those of earlier releases.
        """
        if isinstance(self._address_or_error, str) and not self._is_running():
            self._exit()  # Ray restarts the actor and repeats this call.
        return self._address_or_error

    def stop(self) -> None:
        self._closing.set()
        self._clean_up()

    def _is_running(self) -> bool:
        return self._daemon is not None and self._daemon.returncode is None

    def _end_with_daemon(self) -> None:
        if isinstance(self._address_or_error, TensorwayError):
            self._closing.wait(_RETRY_SECONDS)
        else:
            while self._is_running():
                time.sleep(0.1)
        if not self._closing.is_set():
            self._exit()

    def _exit(self) -> None:
        try:
            print(f"tensorway: {self._exit_message()}", file=sys.stderr, flush=True)
            self._clean_up()
        finally:
            os._exit(1)

    def _exit_message(self) -> str:
        if self._daemon is None or isinstance(self._address_or_error, TensorwayError):
            return str(self._address_or_error)
        log_tail = self._daemon.log.read_bytes()[-2000:].decode(errors="replace")
        return f"{self._daemon.label} ended with status {self._daemon.returncode}\n{log_tail}"

    def _clean_up(self) -> None:
        if self._daemon is not None:
            self._daemon.stop()
        shutil.rmtree(self._scratch, ignore_errors=True)
