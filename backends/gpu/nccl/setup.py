"""Sets up the control connection and the communicator of a GPU pair.

The sending end dials. The receiver answers with its NCCL version when it has a thread free, the
sender passes NCCL's unique id, and both initialise the communicator. `PairPool` then has NCCL
connect it, by sending one byte. One deadline covers all of that. Pairs connect in turn, so it
starts again for as long as an earlier pair is connecting at either end.

Only a few pairs initialise at once. Dialling and answering have separate threads, so a set-up that
is being answered already has a thread at both ends, and GPUs cannot wait for each other in a cycle.
"""

import contextlib
import json
import socket
import struct
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from tensorway.backends.gpu.device.gpu import CudaDevice, CudaStream
from tensorway.backends.gpu.nccl.aborts import Aborter
from tensorway.backends.gpu.nccl.communicator import (
    NCCL_LOCK,
    UNIQUE_ID_BYTES,
    Communicator,
    NcclError,
    load_nccl,
    make_unique_id,
)
from tensorway.backends.gpu.nccl.launcher import GroupLauncher
from tensorway.backends.gpu.nccl.settings import version_text
from tensorway.backends.transport import DataTransport
from tensorway.core.cluster.topology import DeviceId
from tensorway.core.errors import LinkError, TensorwayError
from tensorway.core.plans.run import Endpoint
from tensorway.memory.cuda_driver import event_completed, poll
from tensorway.telemetry.connection_log import record_failure
from tensorway.telemetry.counters import wait_counter

# Workers of release 0.1.0 serve the kind "nccl", and speak another protocol.
_KIND = "nccl-2"
_VERSION = struct.Struct("<I")
SET_UPS_AT_ONCE = 4  # in each direction
# Set-up may take this many link timeouts, because a process's first communicators take seconds. A
# dead peer is noticed much sooner, when its connection closes.
SET_UP_TIMEOUTS = 6
_SET_UPS = wait_counter("communicator.setup")


class PairSetUp:
    """One end's set-up, from when its connection is open until NCCL has connected."""

    def __init__(
        self,
        device: DeviceId,
        peer: DeviceId,
        connection: socket.socket,
        is_sender: bool,
        seconds: float,
    ) -> None:
        self._device, self._peer, self.connection = device, peer, connection
        self.is_sender, self._seconds = is_sender, seconds
        self.communicator: Communicator | None = None
        self.has_begun = False  # whether this end has posted the byte that connects
        self._wait = _SET_UPS.begin()
        self._event: Any = None
        self.restart_deadline()

    def restart_deadline(self) -> None:
        self._deadline = time.monotonic() + self._seconds

    def check_deadline(self) -> None:
        if time.monotonic() > self._deadline:
            raise TimeoutError(f"NCCL did not set up a communicator in {self._seconds:g} s")

    def connect(
        self, gpu: CudaDevice, launcher: GroupLauncher, address: int, stream: CudaStream
    ) -> Iterator[None]:
        """Sends or receives the byte at `address`. NCCL connects only on a first operation."""
        assert self.communicator
        self.has_begun = True
        yield from launcher.launch(self.communicator, [(address, 1)], stream)
        self._event = gpu.record(stream)

    @property
    def is_in_flight(self) -> bool:
        return self._event is not None

    @property
    def is_connected(self) -> bool:
        return self.is_in_flight and event_completed(self._event)

    def end(self, gpu: CudaDevice) -> None:
        _SET_UPS.end(self._wait)
        if self.is_in_flight:
            gpu.return_events([self._event])

    def record_failure(self, error: Exception) -> LinkError:
        rank = 0 if self.is_sender else 1
        record = record_failure(self._device, self._peer, error, retry_limit=0, rank=rank, size=2)
        return LinkError(str(record), self._peer.node)


SetUpResult = PairSetUp | TensorwayError


class PairConnector:
    """Runs each set-up until its communicator is initialised. Its threads call `done`."""

    def __init__(
        self,
        gpu: CudaDevice,
        device: DeviceId,
        transport: DataTransport,
        timeout: float,
        aborter: Aborter,
    ) -> None:
        self._gpu, self._device, self._transport = gpu, device, transport
        self._seconds, self._aborter = timeout * SET_UP_TIMEOUTS, aborter
        self._version: int = load_nccl().get_version()
        # The engine's thread cannot do this work: before version 2.27, NCCL has room for only one
        # unfinished call in each thread.
        self._dialling = ThreadPoolExecutor(SET_UPS_AT_ONCE, "nccl-dial")
        self._answering = ThreadPoolExecutor(SET_UPS_AT_ONCE, "nccl-answer")
        self._active: set[PairSetUp] = set()
        self.is_closed = False

    @property
    def is_busy(self) -> bool:
        return bool(self._active)

    def dial(
        self, peer: DeviceId, endpoint: Endpoint, done: Callable[[SetUpResult], None]
    ) -> Future[None]:
        def run() -> None:
            key = json.dumps([*self._device, *peer]).encode()
            try:
                connection = self._transport.dial(endpoint, peer, _KIND, key)
            except TensorwayError as error:
                done(error)
            else:
                self._set_up(peer, connection, True, done)

        return self._dialling.submit(run)

    def serve(self, done: Callable[[DeviceId, SetUpResult], None]) -> None:
        def answer(connection: socket.socket, key: bytes) -> None:
            if peer := _caller(key, self._device):
                self._set_up(peer, connection, False, lambda result: done(peer, result))
            else:
                connection.close()

        def queue(connection: socket.socket, key: bytes) -> None:
            self._answering.submit(answer, connection, key)

        self._transport.serve(_KIND, queue)

    def _set_up(
        self,
        peer: DeviceId,
        connection: socket.socket,
        is_sender: bool,
        done: Callable[[SetUpResult], None],
    ) -> None:
        set_up = PairSetUp(self._device, peer, connection, is_sender, self._seconds)
        self._active.add(set_up)
        try:
            self._initialise(set_up)
        except (OSError, TensorwayError) as error:
            connection.close()
            set_up.end(self._gpu)
            if set_up.communicator:
                # An old NCCL's abort uses this thread's storage, so start nothing else before it.
                self._aborter.abort(set_up.communicator).wait(self._seconds)
            failure = set_up.record_failure(error)
            # A sender that hung up before NCCL began has given up on that run. The steps that wait
            # for it now may belong to a later one.
            if is_sender or set_up.communicator:
                done(failure)
        else:
            done(set_up)
        finally:
            self._active.remove(set_up)

    def _initialise(self, set_up: PairSetUp) -> None:
        self._gpu.bind()
        connection = set_up.connection
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        connection.setblocking(False)
        unique_id = self._send_id(set_up) if set_up.is_sender else self._receive_id(set_up)
        communicator = set_up.communicator = Communicator(set_up.is_sender)
        with NCCL_LOCK:
            communicator.join(unique_id)

        def is_initialised() -> bool:
            with NCCL_LOCK:
                if communicator.is_idle():
                    return True
            _waiting_bytes(connection, 1)
            return False

        self._wait_until(set_up, is_initialised)

    def _send_id(self, set_up: PairSetUp) -> bytes:
        (version,) = _VERSION.unpack(self._receive(set_up, _VERSION.size))
        if version != self._version:
            raise NcclError(
                f"it has NCCL {version_text(version)}, and this worker has "
                f"{version_text(self._version)}: install the same version, and restart the agents"
            )
        with NCCL_LOCK:
            unique_id = make_unique_id()
        set_up.connection.sendall(unique_id)
        return unique_id

    def _receive_id(self, set_up: PairSetUp) -> bytes:
        set_up.connection.sendall(_VERSION.pack(self._version))
        return self._receive(set_up, UNIQUE_ID_BYTES)

    def _receive(self, set_up: PairSetUp, size: int) -> bytes:
        self._wait_until(set_up, lambda: _waiting_bytes(set_up.connection, size) == size)
        return set_up.connection.recv(size)

    def _wait_until(self, set_up: PairSetUp, is_ready: Callable[[], bool]) -> None:
        def checked() -> bool:
            if self.is_closed:
                raise TensorwayError("the worker is stopping")
            set_up.check_deadline()
            return is_ready()

        poll(checked, None)


def _waiting_bytes(connection: socket.socket, most: int) -> int:
    """Counts the bytes that have arrived, and leaves them there. Raises if the peer has hung up."""
    with contextlib.suppress(BlockingIOError):
        if data := connection.recv(most, socket.MSG_PEEK):
            return len(data)
        raise ConnectionResetError("it closed the connection while NCCL was setting up")
    return 0


def _caller(key: bytes, own: DeviceId) -> DeviceId | None:
    """Returns the GPU that dialled, or None if it meant to reach another GPU.

    That can happen when a worker has ended and this one has been given its port.
    """
    try:
        node, name, *callee = json.loads(key)
    except (ValueError, TypeError):
        return None
    return DeviceId(str(node), str(name)) if callee == list(own) else None
