"""What a backend asks of the transport that carries its chunks to other workers.

`factory.make_backend` hands each backend a `DataTransport`. The backends know only the three
interfaces here, and never the connections, handshake or frames behind them. `tcp` implements them.

Every address is in host memory. A transport touches a buffer only during the call that names it,
whether that call returns or raises.
"""

import socket
from collections.abc import Callable, Sequence
from typing import Protocol

from tensorway.backends.kernel.lane import HostLane
from tensorway.core.cluster.topology import DeviceId
from tensorway.core.plans.program import Channel, Chunk
from tensorway.core.plans.run import Endpoint, Run

ConnectionHandler = Callable[[socket.socket, bytes], None]  # takes a connection and its key


class ChannelEnd(Protocol):
    """One device's end of one channel, for one run.

    One thread at a time calls it, and both ends name the same chunks in the same order. Each call
    blocks. It raises LinkError if the peer is lost, and CancelledError if the run was aborted. A
    receiver writes nothing once the worker's lease has lapsed.
    """

    def send(self, chunk: Chunk, address: int, size: int) -> None:
        """Sends a chunk from the start of a buffer of `size` bytes.

        The buffer may be overwritten once this returns, though the peer may not have the chunk yet.
        """

    def receive(self, chunk: Chunk, address: int, size: int) -> None:
        """Receives a chunk into the start of a buffer of `size` bytes.

        The buffer may be read once this returns. After an error it may hold a part of the chunk.
        """


class RunChannels(Protocol):
    """The channel ends of one run. Any thread may call it."""

    def end(self, device: DeviceId, channel: Channel) -> ChannelEnd:
        """Returns that device's end of the channel, without waiting for the peer."""

    def run_lane(self, device: DeviceId, channels: Sequence[Channel], lane: HostLane) -> None:
        """Runs a whole lane in the copy kernel, on this device's ends of the lane's `channels`.

        It blocks and raises as a `ChannelEnd` does, whose methods the peers may use for the chunks.
        """

    def abort(self) -> None:
        """Makes every send and receive, now or later, raise CancelledError soon.

        A buffer is still in use until the call that names it has raised.
        """

    def close(self, ok: bool) -> None:
        """Call this once, when no end is in use. `ok` says that every chunk has moved."""

    @property
    def moved(self) -> int:
        """The payload bytes sent and received so far, including parts of chunks."""

    @property
    def waiting_for(self) -> tuple[DeviceId, ...]:
        """The peers with which a send or receive is under way."""

    @property
    def sent(self) -> dict[tuple[str, str], int]:
        """The payload bytes sent to other nodes, by the peer's node and the network."""

    @property
    def send_seconds(self) -> dict[tuple[str, str], float]:
        """How long the network took over the bytes in `sent`, where known, after `close`."""


class DataTransport(Protocol):
    """A worker's way to reach other workers. The backend that is handed one also closes it."""

    @property
    def port(self) -> int:
        """The port on which other workers reach this one."""

    def channels(self, run: Run) -> RunChannels:
        """Returns a new run's channels. Its peers may start before or after it."""

    def refuse(self, attempt: int) -> None:
        """Turns away the peers of an attempt that will not run here."""

    def serve(self, kind: str, callback: ConnectionHandler) -> None:
        """Hands `callback` each connection that a peer dials as `kind`. It must not block.

        Such connections carry a backend's own control messages, and never chunks.
        """

    def dial(self, endpoint: Endpoint, peer: DeviceId, kind: str, key: bytes) -> socket.socket:
        """Returns a new, authenticated, blocking connection to what the peer serves as `kind`.

        The caller closes it. Raises LinkError if the peer cannot be reached.
        """

    def close(self) -> None: ...
