"""One direction between two GPUs: a communicator, and a socket on which its ends agree."""

import socket
import struct
import time
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from enum import IntEnum
from typing import TYPE_CHECKING, NamedTuple

from tensorway.backends.gpu.nccl.communicator import Communicator
from tensorway.backends.gpu.steps.pace import Pace
from tensorway.core.cluster.topology import DeviceId

if TYPE_CHECKING:
    from tensorway.backends.gpu.nccl.ordering import Turn
    from tensorway.backends.gpu.nccl.steps import NcclStep

_MESSAGE = struct.Struct("<BQiiqq")
StepKey = tuple[int, int, int]  # attempt, flow, edge


class Kind(IntEnum):
    READY = 1  # receiver: the step has room up to `position`
    OFFER = 2  # sender: let us move the step's bytes up to `position`, no sooner than `time`
    ACCEPT = 3  # receiver: the oldest offer is agreed for `time`; neither end may now go back
    REFUSE = 4  # receiver: the oldest offer is for a run that has failed
    VOUCH = 5  # sender: all of the step has been sent, and it was good
    CANCEL = 6  # either: the attempt has failed here
    ALIVE = 7  # the answer to CANCEL
    CROWDED = 8  # receiver: please leave if the link is idle
    LEAVE = 9  # sender: nothing more will come; close once the last bytes have arrived


class Message(NamedTuple):
    kind: int
    attempt: int
    flow: int
    edge: int
    position: int
    time: int


@dataclass(eq=False)
class Link:
    """It has no socket or communicator until it has been set up. Steps may wait on it before."""

    peer: DeviceId
    outgoing: bool
    port: int = 0  # of the peer's worker, which a restart changes
    connection: socket.socket | None = None
    communicator: Communicator | None = None
    steps: dict[StepKey, "NcclStep"] = field(default_factory=dict)
    used_at: float = field(default_factory=time.monotonic)
    heard_at: float = 0.0
    is_joining: bool = False  # NCCL is setting up the communicator
    is_leaving: bool = False
    is_crowded: bool = False
    is_closed: bool = False
    outbox: bytearray = field(default_factory=bytearray)
    _inbox: bytes = b""

    # The sender's alone.
    early_room: dict[int, dict[StepKey, int]] = field(default_factory=dict)  # by attempt
    offers: deque["Turn"] = field(default_factory=deque)
    turns_under_way: int = 0
    bytes_under_way: int = 0
    served: dict[int, int] = field(default_factory=dict)  # attempt -> when it last had a turn
    pace: Pace = field(default_factory=Pace)

    def tell(self, kind: Kind, key: StepKey = (0, 0, 0), position: int = 0, time: int = 0) -> None:
        if self.connection:
            self.outbox += _MESSAGE.pack(kind, *key, position, time)

    def flush(self) -> None:
        assert self.connection
        try:
            del self.outbox[: self.connection.send(self.outbox, socket.MSG_NOSIGNAL)]
        except BlockingIOError:
            return

    def read(self) -> Iterator[Message]:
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
        return map(Message._make, _MESSAGE.iter_unpack(data[:whole]))
