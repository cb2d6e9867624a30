"""The state of a GPU pair, and the control messages that its two ends exchange.

A pair carries bytes in one direction. It has an NCCL communicator for the bytes, and a TCP
connection on which the ends agree what to post.
"""

import socket
import struct
import time
from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future
from dataclasses import dataclass, field
from enum import IntEnum
from typing import TYPE_CHECKING, NamedTuple

from tensorway.backends.gpu.nccl.communicator import Communicator
from tensorway.backends.gpu.nccl.setup import PairSetUp
from tensorway.backends.gpu.steps.slice_size import SliceSizer
from tensorway.core.cluster.topology import DeviceId

if TYPE_CHECKING:
    from tensorway.backends.gpu.nccl.ordering import NcclBatch
    from tensorway.backends.gpu.nccl.steps import NcclStep

_MESSAGE = struct.Struct("<BQiiqq")
StepKey = tuple[int, int, int]  # attempt, flow, edge


class MessageKind(IntEnum):
    # Each comment names the end that sends the message.
    READY = 1  # receiver: the step has room up to `position`
    OFFER = 2  # sender: offers the step's bytes up to `position`, no sooner than `time`
    ACCEPT = 3  # receiver: the oldest offer is agreed for `time`, and both ends must post it
    REFUSE = 4  # receiver: the oldest offer is for a run that has failed
    CONFIRM = 5  # sender: the whole step was sent, and nothing upstream failed
    CANCEL = 6  # either end: the attempt has failed here
    ALIVE = 7  # either end: answers CANCEL or PING, to show that it is not frozen
    REQUEST_CLOSE = 8  # receiver: it has too many pairs, so close this one if it is idle
    CLOSING = 9  # sender: nothing more will come, so close once the last bytes have arrived
    CONNECT = 10  # sender: offers the byte that makes NCCL connect, no sooner than `time`
    PING = 11  # either end: asks for ALIVE
    QUEUED = 12  # either end: the pair cannot connect until an earlier one here has


class ControlMessage(NamedTuple):
    kind: int
    attempt: int
    flow: int
    edge: int
    position: int
    time: int

    @property
    def step_key(self) -> StepKey:
        return self.attempt, self.flow, self.edge


@dataclass(eq=False)
class GpuPair:
    """This GPU's end of a pair.

    Steps may attach to it at once, but it has no connection or communicator until it is set up.
    """

    peer: DeviceId
    outgoing: bool
    port: int = 0  # the port of the peer's worker; another port means that it has restarted
    connection: socket.socket | None = None
    communicator: Communicator | None = None
    steps: dict[StepKey, "NcclStep"] = field(default_factory=dict)
    used_at: float = field(default_factory=time.monotonic)
    heard_at: float = 0.0
    set_up: PairSetUp | None = None  # only while NCCL is connecting the communicator
    is_closing: bool = False
    is_close_requested: bool = False
    is_closed: bool = False
    outbox: bytearray = field(default_factory=bytearray)
    _inbox: bytes = b""

    # Only the sending end uses the rest. `early_ready` keeps, by attempt, the READY messages that
    # came before their run started here.
    early_ready: dict[int, dict[StepKey, int]] = field(default_factory=dict)
    dialling: Future[None] | None = None
    offers: deque["NcclBatch"] = field(default_factory=deque)
    batches_in_flight: int = 0
    bytes_in_flight: int = 0
    # By attempt, the logical time of its latest offer.
    last_served: dict[int, int] = field(default_factory=dict)
    sizer: SliceSizer = field(default_factory=SliceSizer)

    @property
    def is_ready(self) -> bool:
        return bool(self.connection and not self.set_up)

    @property
    def is_in_flight(self) -> bool:
        """Whether the GPU may have work of this pair that has not completed."""
        if self.set_up:
            return self.set_up.is_in_flight
        return any(step.in_flight for step in self.steps.values())

    def queue_message(
        self, kind: MessageKind, key: StepKey = (0, 0, 0), position: int = 0, time: int = 0
    ) -> None:
        """Queues a message for `flush`. It is dropped if the pair has no connection."""
        if self.connection:
            self.outbox += _MESSAGE.pack(kind, *key, position, time)

    def flush(self) -> None:
        assert self.connection
        try:
            del self.outbox[: self.connection.send(self.outbox, socket.MSG_NOSIGNAL)]
        except BlockingIOError:
            return

    def read(self) -> Iterator[ControlMessage]:
        assert self.connection
        try:
            data = self.connection.recv(1 << 16)
        except BlockingIOError:
            return iter(())
        if not data:
            raise ConnectionResetError("it closed the connection")
        data, self.heard_at = self._inbox + data, time.monotonic()
        whole = len(data) - len(data) % _MESSAGE.size
        self._inbox = data[whole:]
        return map(ControlMessage._make, _MESSAGE.iter_unpack(data[:whole]))
