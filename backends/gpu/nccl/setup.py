"""Sets up the control connection and the communicator of a GPU pair.

`PairPool` calls it. The sending end dials, and passes NCCL's unique id over the new connection.
Set-up can take seconds, so each one has a thread of its own.
"""

import contextlib
import json
import socket
import threading
from collections.abc import Callable
from functools import partial

from tensorway.backends.gpu.device.gpu import CudaDevice
from tensorway.backends.gpu.nccl.communicator import UNIQUE_ID_BYTES, Communicator, make_unique_id
from tensorway.backends.gpu.nccl.control import GpuPair
from tensorway.backends.transport import DataTransport
from tensorway.core.cluster.topology import DeviceId
from tensorway.core.errors import LinkError, TensorwayError
from tensorway.core.plans.run import Endpoint
from tensorway.memory.cuda_driver import poll
from tensorway.telemetry.connection_log import record_failure
from tensorway.telemetry.counters import wait_counter

_KIND = "nccl"
# Set-up may take this many link timeouts, because a process's first communicators take seconds. A
# dead peer is noticed much sooner, when its connection closes.
_SET_UP_TIMEOUTS = 6
_SET_UPS = wait_counter("communicator.setup")

PairHandles = tuple[socket.socket, Communicator]


class PairConnector:
    def __init__(
        self, gpu: CudaDevice, device: DeviceId, transport: DataTransport, timeout: float
    ) -> None:
        self._gpu, self._device, self._transport, self._timeout = gpu, device, transport, timeout
        self._this_thread = threading.local()
        self.is_closed = False

    def dial(
        self,
        pair: GpuPair,
        endpoint: Endpoint,
        done: Callable[[PairHandles | TensorwayError], None],
    ) -> None:
        self._in_background(lambda: done(self._dial(pair, endpoint)))

    def serve(self, done: Callable[[DeviceId, PairHandles | TensorwayError], None]) -> None:
        def answer(connection: socket.socket, key: bytes) -> None:
            if peer := _caller(key, self._device):
                done(peer, self._set_up(connection, peer, is_sender=False))
            else:
                connection.close()

        self._transport.serve(_KIND, lambda *call: self._in_background(partial(answer, *call)))

    def _in_background(self, work: Callable[[], None]) -> None:
        def run() -> None:
            work()
            # Before version 2.27, NCCL keeps an unfinished set-up in this thread's storage, and an
            # abort uses that storage. So this thread must outlive the abort.
            if abort := getattr(self._this_thread, "abort", None):
                abort.join()

        threading.Thread(target=run, name="nccl-join", daemon=True).start()

    def _dial(self, pair: GpuPair, endpoint: Endpoint) -> PairHandles | TensorwayError:
        key = json.dumps([*self._device, *pair.peer]).encode()
        try:
            connection = self._transport.dial(endpoint, pair.peer, _KIND, key)
        except TensorwayError as error:
            return error
        pair.is_setting_up = True
        return self._set_up(connection, pair.peer, is_sender=True)

    def _set_up(
        self, connection: socket.socket, peer: DeviceId, is_sender: bool
    ) -> PairHandles | LinkError:
        self._gpu.bind()
        communicator = Communicator(is_sender)
        try:
            with _SET_UPS.waiting():
                self._initialise(connection, communicator, is_sender)
        except (OSError, TensorwayError) as error:
            connection.close()
            self._this_thread.abort = communicator.abort(self._gpu.bind)
            record = record_failure(
                self._device, peer, error, retry_limit=0, rank=communicator.rank, size=2
            )
            return LinkError(str(record), peer.node)
        return connection, communicator

    def _initialise(
        self, connection: socket.socket, communicator: Communicator, is_sender: bool
    ) -> None:
        limit = self._timeout * _SET_UP_TIMEOUTS
        connection.settimeout(limit)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        if is_sender:
            unique_id = make_unique_id()
            connection.sendall(unique_id)
        else:
            unique_id = _receive_unique_id(connection)
        connection.setblocking(False)
        communicator.join(unique_id)

        def is_ready() -> bool:
            if communicator.is_idle():
                return True
            with contextlib.suppress(BlockingIOError):
                if self.is_closed or not connection.recv(1, socket.MSG_PEEK):
                    raise ConnectionResetError("it closed the connection while NCCL was setting up")
            return False

        if not poll(is_ready, limit):
            raise TimeoutError(f"NCCL did not set up a communicator in {limit:g} s")


def _receive_unique_id(connection: socket.socket) -> bytes:
    unique_id = b""
    while len(unique_id) < UNIQUE_ID_BYTES:
        if not (part := connection.recv(UNIQUE_ID_BYTES - len(unique_id))):
            raise ConnectionResetError("it closed the connection before NCCL was set up")
        unique_id += part
    return unique_id


def _caller(key: bytes, own: DeviceId) -> DeviceId | None:
    """Returns the GPU that dialled, or None if it meant to reach another GPU.

    That can happen when a worker has ended and this one has been given its port.
    """
    try:
        node, name, *callee = json.loads(key)
    except (ValueError, TypeError):
        return None
    return DeviceId(str(node), str(name)) if callee == list(own) else None
