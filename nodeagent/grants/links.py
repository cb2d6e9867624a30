"""The connections on which two agents speak of their granted copies.

There is one for each direction in which pages flow. A worker of the source's node dials a data port
of the destination's, and once both have proved the token, each passes the socket to its agent. So
agents need no port of their own.

Each end has a lease, which counts from when it sent the last ping that the other has echoed. An end
whose lease has lapsed acts on no message, and stops its copies. So the source knows when a silent
destination must have stopped writing.
"""

import asyncio
import logging
import socket
import time
from collections.abc import Callable
from typing import Protocol

from tensorway.core.deadlines import Deadlines
from tensorway.core.errors import TensorwayError
from tensorway.core.system import linux
from tensorway.nodeagent.aio.frames import FramedSocket
from tensorway.protos.grants_pb2 import PeerMessage

log = logging.getLogger(__name__)

# Payloads that wait in the socket delay the pings behind them, so few may.
_UNSENT_BYTES = 128 << 10


class LinkEvents(Protocol):
    def received(self, link: "AgentLink", message: PeerMessage) -> None: ...

    def link_lost(self, link: "AgentLink", error: TensorwayError) -> None: ...


class AgentLink:
    """One end. `sends` says whether this node has the sources of the copies on it."""

    def __init__(self, peer: str, sends: bool, deadlines: Deadlines, events: LinkEvents) -> None:
        self.peer, self.sends = peer, sends
        self.heard_at = time.monotonic()
        self._deadlines, self._events = deadlines, events
        self._frames: FramedSocket | None = None
        self._lease_until = self.heard_at + deadlines.silence
        self._echo = 0.0
        self._is_echoed = self._is_lost = False

    @property
    def is_up(self) -> bool:
        return self._is_echoed and not self._is_lost and time.monotonic() < self._lease_until

    @property
    def is_connected(self) -> bool:
        return self._frames is not None

    @property
    def has_room(self) -> bool:
        """Whether a payload would leave at once."""
        return self._frames is not None and not self._frames.is_backed_up

    def connect(self, sock: socket.socket) -> None:
        if self._is_lost:
            sock.close()
            return
        sock.setsockopt(socket.IPPROTO_TCP, linux.TCP_NOTSENT_LOWAT, _UNSENT_BYTES)
        self._frames = FramedSocket(sock, self._on_frame, lambda: self.lose("its connection broke"))
        self._ping()

    def send(self, message: PeerMessage) -> None:
        if self._frames is not None:
            self._frames.send(message)

    def tick(self) -> None:
        if self._check_lease():
            self._ping()

    def lose(self, reason: str) -> None:
        if self._is_lost:
            return
        self._is_lost = True
        if self._frames is not None:
            self._frames.close()
        self._events.link_lost(self, TensorwayError(f"node {self.peer} was lost: {reason}"))

    def _check_lease(self) -> bool:
        if time.monotonic() >= self._lease_until:
            self.lose(f"its agent did not answer for {self._deadlines.silence:g} s")
        return not self._is_lost

    def _ping(self) -> None:
        self.send(PeerMessage(ping=PeerMessage.Ping(sent_at=time.monotonic(), echo=self._echo)))

    def _on_frame(self, body: bytes, _: list[int]) -> None:
        if not self._check_lease():
            return
        message = PeerMessage.FromString(body)
        if message.HasField("ping"):
            self._on_ping(message.ping)
            return
        try:
            self._events.received(self, message)
        except Exception:
            log.exception("a message from node %s could not be handled", self.peer)
            self.lose("its agent sent a message that makes no sense here")

    def _on_ping(self, ping: PeerMessage.Ping) -> None:
        is_first, self._echo, self.heard_at = not self._echo, ping.sent_at, time.monotonic()
        if ping.echo:
            self._is_echoed = True
            self._lease_until = min(ping.echo, self.heard_at) + self._deadlines.silence
        if is_first:
            self._ping()


class LocalLink(AgentLink):
    """Stands in for a connection where both caches are on this node."""

    other_end: Callable[[], AgentLink]

    @property
    def is_up(self) -> bool:
        return True

    @property
    def has_room(self) -> bool:
        return True

    def send(self, message: PeerMessage) -> None:
        asyncio.get_running_loop().call_soon(self._events.received, self.other_end(), message)

    def tick(self) -> None:
        pass


def local_links(node: str, deadlines: Deadlines, events: LinkEvents) -> tuple[AgentLink, AgentLink]:
    sending, receiving = (LocalLink(node, sends, deadlines, events) for sends in (True, False))
    sending.other_end, receiving.other_end = (lambda: receiving), (lambda: sending)
    return sending, receiving
